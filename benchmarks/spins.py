"""Sweeps of Ising models at a fixed temperature."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxsample as js
from benchmarks import peers
from benchmarks.cases import Case, Contender, make_eager_and_jit, make_plain_jax
from benchmarks.results import Role
from jaxsample.experiments import estimate_mean

DWAVE_READ_COUNT = 16
# On a CPU, THRML can be faster with a batch of chains that fits the cache.
THRML_BATCH_SIZE = 32


def make_sweep_runner(model, num_chains, num_sweeps):
    """Return a function of a key that runs `model.gibbs()` and returns the final positions."""
    kernel = model.gibbs()

    def run_sweeps(key):
        run = js.sample(key, kernel, num_chains=num_chains, num_draws=1, thin=num_sweeps)
        return run.state.position

    return run_sweeps


def make_recording_contender(ising, num_chains, num_sweeps):
    """Return the contender that records the energy and magnetization after every sweep."""
    kernel, record = ising.gibbs(), {"e": ising.energy, "m": ising.magnetization}

    def run_sweeps(seed):
        key = jax.random.key(seed)
        run = js.sample(key, kernel, num_chains=num_chains, num_draws=num_sweeps, record=record)
        return jax.block_until_ready(run).state.position

    # Not traceable, since `jit` would eliminate the unused records.
    return Contender("recording E and M", run_sweeps, Role.EAGER, is_traceable=False)


def estimate_residual_mean(name, residuals):
    """Estimate a mean of 0 over sites. Each edge enters twice, which doubles the variance."""
    estimate = estimate_mean(name, np.ravel(residuals), 0.0)
    return estimate._replace(standard_error=estimate.standard_error * 2**0.5)


def make_callen_check(ising):
    """Return a check of Callen's identity: a spin's conditional mean is tanh(β · local field)."""
    first, second = np.asarray(ising.edges).T
    couplings, fields = np.asarray(ising.couplings), np.ravel(ising.fields)
    max_chains = max(2**18 // ising.num_sites, 4)

    def compute_residuals(spins):
        local_fields = fields + sum(
            np.bincount(targets, couplings * spins[sources], len(spins))
            for targets, sources in ((first, second), (second, first))
        )
        return (spins - np.tanh(float(ising.beta) * local_fields)) * local_fields

    def check_positions(positions):
        chains = np.asarray(positions[:max_chains])
        residuals = np.array([compute_residuals(spins.ravel()) for spins in chains])
        return [estimate_residual_mean("Callen's identity", residuals)]

    return check_positions


def draw_random_spins(key, shape):
    return jax.random.rademacher(key, shape, float)


def make_chromatic_peer(ising, *sizes):
    """Return a plain JAX heat-bath sampler that updates one color at a time."""

    def draw_sites(key, sites, neighbor_values, couplings):
        local_fields = (neighbor_values * couplings).sum(1) + ising.fields.ravel()[sites]
        is_up = jax.random.bernoulli(key, jax.nn.sigmoid(2 * ising.beta * local_fields))
        return jnp.where(is_up, 1.0, -1.0)

    def draw_start(key):
        return draw_random_spins(key, (ising.num_sites,))

    return peers.make_chromatic_plain_jax(ising, draw_sites, draw_start, *sizes)


def make_sequential_peer(ising, num_chains, num_sweeps, work_fraction):
    """Return a plain JAX heat-bath sampler that updates one site at a time."""
    matrix = ising.graph.to_adjacency_matrix(ising.couplings)

    def update_site(spins, inputs):
        site, row, field, noise = inputs
        logit = 2 * ising.beta * (jnp.dot(row, spins, precision="highest") + field)
        return spins.at[site].set(jnp.where(logit > noise, 1.0, -1.0)), None

    def run_sweep(spins, key):
        noise = jax.random.logistic(key, spins.shape)
        return lax.scan(update_site, spins, (jnp.arange(len(spins)), matrix, ising.fields, noise))

    def run_chain(key):
        start_key, key = jax.random.split(key)
        keys = jax.random.split(key, num_sweeps)
        return lax.scan(run_sweep, draw_random_spins(start_key, ising.shape), keys)[0]

    run_plain_jax = peers.vmap_over_chains(run_chain, num_chains)
    return make_plain_jax(run_plain_jax, work_fraction=work_fraction)


def build_ising_case(
    title,
    ising,
    num_chains,
    num_sweeps,
    make_plain_peer=make_chromatic_peer,
    libraries=("THRML", "dwave"),
):
    peer_sweeps = peers.get_peer_sweep_count(num_chains, num_sweeps)

    def make_peer(make_contender, chain_count, sweep_count):
        work_fraction = chain_count * sweep_count / (num_chains * num_sweeps)
        return make_contender(ising, chain_count, sweep_count, work_fraction)

    contenders = [
        *make_eager_and_jit("Ising.gibbs", make_sweep_runner(ising, num_chains, num_sweeps)),
        make_recording_contender(ising, num_chains, num_sweeps),
        make_peer(make_plain_peer, num_chains, peer_sweeps),
    ]
    if "THRML" in libraries:
        contenders.append(make_peer(peers.make_thrml_peer, num_chains, peer_sweeps))
        if num_chains >= 1024 and jax.default_backend() == "cpu":
            contenders.append(make_peer(peers.make_thrml_peer, THRML_BATCH_SIZE, 5 * peer_sweeps))
    if "dwave" in libraries:
        sizes = min(num_chains, DWAVE_READ_COUNT), min(num_sweeps, 10 * peer_sweeps)
        contenders.append(make_peer(peers.make_dwave_peer, *sizes))
    title = f"{title}, {num_chains:,} chains × {num_sweeps:,} sweeps"
    work = num_chains * num_sweeps * ising.num_sites
    return Case(title, work, "spin", contenders, make_callen_check(ising))


def build_lattice_case(side, *sizes, **options):
    ising = js.Ising.lattice((side, side), beta=0.3)
    return build_ising_case(f"Ising {side} × {side}", ising, *sizes, **options)


def build_glass_case(side, *sizes, **options):
    couplings = np.random.default_rng(0).choice([-1, 1], (3, side, side, side))
    ising = js.Ising.lattice((side,) * 3, couplings, beta=0.3)
    return build_ising_case(f"±J glass {side}³", ising, *sizes, **options)


def make_gaussian_weighted_ising(edges):
    """Return an Ising model on `edges` with standard normal couplings and fields."""
    generator = np.random.default_rng(0)
    couplings, fields = generator.normal(size=len(edges)), generator.normal(size=edges.max() + 1)
    return js.Ising.from_edges(edges, couplings, fields, beta=0.2)


def make_regular_ising(num_sites):
    """Return a model of degree 6, on the union of three random Hamiltonian cycles."""
    cycles = [np.random.default_rng(seed).permutation(num_sites) for seed in range(3)]
    edges = np.vstack([np.stack([cycle, np.roll(cycle, 1)], axis=1) for cycle in cycles])
    return make_gaussian_weighted_ising(edges)


def build_regular_graph_case(num_sites, *sizes, **options):
    title = f"Ising of degree 6, real weights, {num_sites:,} spins"
    return build_ising_case(title, make_regular_ising(num_sites), *sizes, **options)


def build_power_law_case(num_sites, *sizes, **options):
    """Preferential attachment: each new site links to three others, in proportion to degree."""
    generator, endpoints = np.random.default_rng(0), [0, 1]
    for site in range(2, num_sites):
        for target in {endpoints[index] for index in generator.integers(len(endpoints), size=3)}:
            endpoints += [site, target]
    ising = make_gaussian_weighted_ising(np.reshape(endpoints, (-1, 2)))
    title = f"Ising on a power-law graph, real weights, {num_sites:,} spins"
    return build_ising_case(title, ising, *sizes, **options)


def build_dense_case(num_sites, *sizes):
    generator = np.random.default_rng(0)
    upper = np.triu(generator.normal(size=(num_sites, num_sites)), 1) / num_sites**0.5
    ising = js.Ising.from_matrix(upper + upper.T, generator.normal(size=num_sites) / 4, beta=0.7)
    title = f"Dense Ising, {num_sites} spins"
    return build_ising_case(title, ising, *sizes, make_sequential_peer, libraries=("dwave",))


CASES = {
    "ising": lambda: build_lattice_case(64, 1024, 1000),
    "ising-odd": lambda: build_ising_case(
        "Ising 45 × 31", js.Ising.lattice((45, 31), beta=0.3), 300, 1000
    ),
    "ising-one-chain": lambda: build_lattice_case(512, 1, 40, libraries=()),
    "ising-four-chains": lambda: build_lattice_case(16, 4, 5000),
    "glass": lambda: build_glass_case(16, 1024, 500),
    "graph": lambda: build_regular_graph_case(2000, 1024, 200),
    "graph-one-chain": lambda: build_regular_graph_case(2000, 1, 2000),
    "power-law": lambda: build_power_law_case(2000, 256, 200),
    "dense": lambda: build_dense_case(128, 1024, 200),
    "dense-one-chain": lambda: build_dense_case(128, 1, 2000),
    "dense-four-chains": lambda: build_dense_case(128, 4, 2000),
}
