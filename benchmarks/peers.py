"""Peers that several cases share. Each library is imported and set up on its first call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.cases import make_host_peer, make_jax_peer, make_plain_jax
from jaxsample.graphs.coloring import color_graph


def make_numpy_generator(seed):
    """Return a generator on SFC64, the fastest of NumPy's bit generators."""
    return np.random.Generator(np.random.SFC64(seed))


def make_philox_key(key):
    """Derive a key for Philox, the fastest of JAX's generators on a CPU."""
    return jax.random.key(jax.random.bits(key), impl="philox4x32")


def vmap_over_chains(run_chain, num_chains):
    """Return a function of one key that maps `run_chain` over `num_chains` Philox keys."""
    return lambda key: jax.vmap(run_chain)(jax.random.split(make_philox_key(key), num_chains))


def get_peer_sweep_count(num_chains, num_sweeps):
    """Return the number of sweeps that a slow peer runs: enough to amortize a call's overhead."""
    limit = 20 if jax.default_backend() == "cpu" else 200
    return num_sweeps if num_chains < 16 else min(num_sweeps, limit)


def find_color_classes(model):
    """Return the site indices of each color in jaxsample's coloring of the model's graph."""
    return color_graph(model.num_sites, np.asarray(model.edges))


def convert_to_bqm(ising):
    import dimod

    first, second = np.asarray(ising.edges).T
    quadratic = first, second, -np.asarray(ising.couplings, float)
    return dimod.BQM.from_numpy_vectors(-np.ravel(ising.fields).astype(float), quadratic, 0, "SPIN")


def extract_spins(sample_set):
    """Return the samples of a dimod `SampleSet`, with the columns in site order."""
    return sample_set.record.sample[:, np.argsort(list(sample_set.variables))]


def make_dwave_peer(ising, num_reads, num_sweeps, work_fraction, has_fixed_beta=True):
    """Return dwave-samplers' Metropolis sweeps, which are faster than its Gibbs sweeps."""
    get_bqm = functools.cache(lambda: convert_to_bqm(ising))
    options = {"beta_range": [float(ising.beta)] * 2} if has_fixed_beta else {}

    def run_dwave(seed):
        from dwave.samplers import SimulatedAnnealingSampler

        sample_set = SimulatedAnnealingSampler().sample(
            get_bqm(), num_reads=num_reads, num_sweeps=num_sweeps, seed=seed, **options
        )
        return extract_spins(sample_set)

    return make_host_peer(
        "dwave-samplers", run_dwave, requirement="dwave", work_fraction=work_fraction
    )


def make_thrml_peer(model, num_chains, num_sweeps, work_fraction):
    """Return THRML's block Gibbs sampler, with Philox keys, for an Ising or a Potts model."""
    is_ising, edges = not hasattr(model, "num_states"), np.asarray(model.edges)
    color_classes, couplings = find_color_classes(model), model.beta * model.couplings
    fields = model.beta * model.fields.reshape(model.num_sites, -1)

    @functools.cache
    @jax.ensure_compile_time_eval()
    def get_sampler():
        import thrml
        from thrml import models

        nodes = [(thrml.SpinNode if is_ising else thrml.CategoricalNode)() for _ in fields]
        all_sites, first, second, *blocks = (
            thrml.Block([nodes[site] for site in sites])
            for sites in (range(len(nodes)), *edges.T, *color_classes)
        )
        if is_ising:
            conditional = models.SpinGibbsConditional()
            factors = [
                models.SpinEBMFactor([all_sites], fields[:, 0]),
                models.SpinEBMFactor([first, second], couplings),
            ]
        else:
            conditional = models.CategoricalGibbsConditional(model.num_states)
            tables = couplings[:, None, None] * jnp.eye(model.num_states)
            factors = [models.SquareCategoricalEBMFactor([first, second], tables)]
        spec = thrml.BlockGibbsSpec(blocks, [])
        program = thrml.FactorSamplingProgram(spec, [conditional] * len(blocks), factors, [])
        schedule = thrml.SamplingSchedule(num_sweeps, 1, 1)
        return lambda key, start: thrml.sample_states(
            key, program, schedule, start, [], [all_sites]
        )

    def run_chain(key):
        start_key, key = jax.random.split(key)
        states = jax.random.randint(start_key, (model.num_sites,), 0, len(model.values))
        start = [states[sites].astype(bool if is_ising else jnp.uint8) for sites in color_classes]
        final_states = get_sampler()(key, start)[0][0]
        return 2 * final_states.astype(jnp.int8) - 1 if is_ising else final_states

    return make_jax_peer(
        f"THRML, batch of {num_chains:,}",
        vmap_over_chains(run_chain, num_chains),
        requirement="thrml",
        work_fraction=work_fraction,
    )


def make_chromatic_plain_jax(model, draw_sites, draw_start, num_chains, num_sweeps, work_fraction):
    """Return a sampler that updates one color at a time, from padded neighbor tables.

    `draw_sites(key, sites, neighbor_values, couplings)` returns the new values of one color.
    """
    edges = np.asarray(model.edges)
    order = np.argsort(edges.ravel())
    degrees = np.bincount(edges.ravel(), minlength=model.num_sites)
    neighbors, offsets = edges[:, ::-1].ravel()[order], degrees.cumsum() - degrees
    couplings = np.repeat(np.asarray(model.couplings), 2)[order]
    tables = []
    for sites in find_color_classes(model):
        columns = np.arange(degrees[sites].max())
        is_edge = columns < degrees[sites, None]
        indices = (offsets[sites, None] + columns) * is_edge
        tables.append((sites, neighbors[indices], couplings[indices] * is_edge))

    def run_sweep(x, key):
        color_keys = jax.random.split(key, len(tables))
        for (sites, neighbor_table, weights), color_key in zip(tables, color_keys, strict=True):
            x = x.at[sites].set(draw_sites(color_key, sites, x[neighbor_table], weights))
        return x, None

    def run_chain(key):
        start_key, key = jax.random.split(key)
        return lax.scan(run_sweep, draw_start(start_key), jax.random.split(key, num_sweeps))[0]

    return make_plain_jax(vmap_over_chains(run_chain, num_chains), work_fraction=work_fraction)
