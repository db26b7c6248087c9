"""Simulated annealing, parallel tempering and annealed importance sampling."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxsample as js
from benchmarks import peers, spins
from benchmarks.cases import Case, Contender, make_eager_and_jit, make_plain_jax
from benchmarks.data import find_data_directory
from benchmarks.results import Role
from jaxsample.experiments import Estimate, estimate_mean

# For each graph: the mean cut of dwave-samplers after 1,000 sweeps, and the number of sweeps with
# which `js.anneal` exceeds it.
GSET = {"G1": (11604, 1000), "G11": (558, 2500), "G14": (3045, 1000), "G22": (13326, 1000)}
# Of the periodic 16 × 16 lattice at the critical point, from Kaufman's formula.
CRITICAL_LOG_PARTITION = 238.64226


def sum_neighbors(lattice):
    return sum(jnp.roll(lattice, shift, axis) for shift in (1, -1) for axis in (0, 1))


def make_checkerboard_masks(side):
    is_even = np.indices((side, side)).sum(0) % 2 == 0
    return is_even, ~is_even


def update_color(key, lattice, mask, local_fields, beta):
    """Apply a heat-bath update to the spins under `mask`."""
    is_up = jax.random.bernoulli(key, jax.nn.sigmoid(2 * beta * local_fields))
    return jnp.where(mask, 2.0 * is_up - 1, lattice)


def build_annealing_case(num_chains, num_sweeps, side=8):
    """A ferromagnet in a field, whose ground state has every spin up."""
    ising, betas = js.Ising.lattice((side, side), field=1.0), jnp.linspace(0.1, 3, num_sweeps)

    def run_jaxsample(key):
        return js.anneal(key, ising, betas, num_chains=num_chains).best_energy

    def run_sweep(carry, inputs):
        (lattice, best_lattice, best_energy), (keys, beta) = carry, inputs
        for key, mask in zip(keys, make_checkerboard_masks(side), strict=True):
            lattice = update_color(key, lattice, mask, sum_neighbors(lattice) + 1, beta)
        energy = -(lattice * (sum_neighbors(lattice) / 2 + 1)).sum()
        best_lattice = jnp.where(energy < best_energy, lattice, best_lattice)
        return (lattice, best_lattice, jnp.minimum(energy, best_energy)), None

    def run_chain(key):
        keys = jax.random.split(key, (num_sweeps + 1, 2))
        start = spins.draw_random_spins(keys[0, 0], (side, side))
        carry, _ = lax.scan(run_sweep, (start, start, jnp.inf), (keys[1:], betas))
        _, best_lattice, best_energy = carry
        return best_energy, best_lattice

    def check_energies(energies):
        return [Estimate("best energy", float(np.median(energies)), 0.0, -3.0 * side**2)]

    run_plain_jax = peers.vmap_over_chains(run_chain, num_chains)
    contenders = [
        *make_eager_and_jit("js.anneal", run_jaxsample),
        make_plain_jax(run_plain_jax, extract_result=operator.itemgetter(0)),
    ]
    title = f"Annealing Ising {side} × {side}, {num_chains:,} chains × {num_sweeps:,} sweeps"
    return Case(title, num_chains * num_sweeps * side**2, "spin", contenders, check_energies)


def build_max_cut_case(name, num_reads=256):
    rows = np.loadtxt(find_data_directory("gset") / f"{name}.txt", skiprows=1)
    edges, weights = rows[:, :2].astype(int) - 1, rows[:, 2]
    ising, (target_cut, num_sweeps) = js.Ising.from_edges(edges, -weights), GSET[name]

    def run_jaxsample(key):
        return js.anneal(key, ising, num_chains=num_reads, num_sweeps=num_sweeps).best_position

    def run_dimod_sampler(seed):
        from jaxsample.interop.dimod import AnnealingSampler

        options = {"num_reads": num_reads, "num_sweeps": num_sweeps, "seed": seed}
        sample_set = AnnealingSampler().sample(peers.convert_to_bqm(ising), **options)
        return peers.extract_spins(sample_set)

    def check_positions(positions):
        positions = np.asarray(positions)
        cuts = (positions[:, edges[:, 0]] != positions[:, edges[:, 1]]) @ weights
        estimate = estimate_mean("mean cut", cuts, target_cut)
        return [estimate._replace(value=min(estimate.value, target_cut))]  # A one-sided test.

    peer_reads = spins.DWAVE_READ_COUNT
    contenders = [
        *make_eager_and_jit("js.anneal", run_jaxsample),
        Contender(
            "AnnealingSampler",
            run_dimod_sampler,
            Role.EAGER,
            is_traceable=False,
            requirement="dimod",
        ),
        peers.make_dwave_peer(
            ising, peer_reads, 1000, peer_reads / num_reads, has_fixed_beta=False
        ),
    ]
    title = f"Max-cut {name} to a mean cut of {target_cut:,}, {num_reads} reads"
    return Case(title, num_reads, "read", contenders, check_positions)


def build_tempering_case(title, ising, num_chains, num_replicas, num_sweeps):
    """The peer runs one untempered chain for each replica, so the ratio shows the overhead."""
    kernel = js.tempering(ising, num_replicas=num_replicas)

    def run_tempering(key, **sizes):
        return js.sample(key, kernel, num_chains=num_chains, num_draws=1, **sizes).state.position

    run_untempered = spins.make_sweep_runner(ising, num_chains * num_replicas, num_sweeps)
    run_tuning = functools.partial(run_tempering, burn_in=num_sweeps - 1)
    contenders = [
        *make_eager_and_jit("js.tempering", functools.partial(run_tempering, thin=num_sweeps)),
        Contender("while tuning", run_tuning, Role.EAGER),
        Contender("our untempered sweep", run_untempered, Role.PEER),
    ]
    sizes = f"{num_chains:,} chains × {num_replicas} replicas × {num_sweeps:,} sweeps"
    work = num_chains * num_replicas * num_sweeps * ising.num_sites
    check = spins.make_callen_check(ising)
    return Case(f"Tempering {title}, {sizes}", work, "spin", contenders, check)


def build_lattice_tempering_case(side, *sizes):
    ising = js.Ising.lattice((side, side), beta=0.3)
    return build_tempering_case(f"Ising {side} × {side}", ising, *sizes)


def build_log_partition_case(num_chains, num_steps):
    ising = js.Ising.lattice((16, 16), beta=np.log(1 + 2**0.5) / 2)
    betas = jnp.linspace(0, ising.beta, num_steps + 1)

    def run_jaxsample(key):
        return js.log_partition(key, ising, num_chains=num_chains, num_steps=num_steps).log_weights

    def run_step(carry, inputs):
        (lattice, log_weight), (keys, beta, beta_increment) = carry, inputs
        for key, mask in zip(keys, make_checkerboard_masks(16), strict=True):
            local_fields = sum_neighbors(lattice)
            lattice = update_color(key, lattice, mask, local_fields, beta)
        return (lattice, log_weight + beta_increment * (lattice * local_fields).sum() / 2), None

    def run_chain(key):
        inputs = jax.random.split(key, (num_steps, 2)), betas[:-1], jnp.diff(betas)
        return lax.scan(run_step, (jnp.ones((16, 16)), 0.0), inputs)[0][1] + 256 * jnp.log(2)

    def check_log_weights(log_weights):
        ratios = np.exp(np.asarray(log_weights, float) - CRITICAL_LOG_PARTITION)
        return [estimate_mean("Z", ratios, 1.0)]

    contenders = [
        *make_eager_and_jit("js.log_partition", run_jaxsample),
        make_plain_jax(peers.vmap_over_chains(run_chain, num_chains // 8), work_fraction=1 / 8),
    ]
    title = f"log Z of Ising 16 × 16, {num_chains:,} chains × {num_steps:,} steps"
    return Case(title, num_chains * num_steps * 256, "spin", contenders, check_log_weights)


CASES = {
    "tempering": lambda: build_lattice_tempering_case(64, 32, 32, 500),
    "tempering-small": lambda: build_lattice_tempering_case(16, 4, 24, 5000),
    "tempering-graph": lambda: build_tempering_case(
        "Ising of degree 6", spins.make_regular_ising(2000), 16, 32, 200
    ),
    "log-partition": lambda: build_log_partition_case(1024, 2000),
}
if find_data_directory("gset"):
    CASES |= {name: functools.partial(build_max_cut_case, name) for name in GSET}
