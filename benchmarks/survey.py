"""Each sampler with 1 to 100,000 chains: called eagerly, inside `jit` and under `vmap`."""

import dataclasses
import functools

import jax

from benchmarks import blocks, gibbs, graphs, rejection, spins, temperature, variates
from benchmarks.cases import Contender, remove_host_peers
from benchmarks.results import Role

CHAIN_COUNTS = 1, 4, 1000, 100_000
VMAP_BATCH_SIZE = 3
# The sweep count by chain count. With fewer chains it is the one in `SAMPLERS`.
SWEEP_COUNTS = {1000: 200, 100_000: 20}

# For each sampler, a function of (num_chains, num_sweeps), and the sweep count for few chains.
SAMPLERS = {
    "bivariate": (
        lambda num_chains, num_draws: gibbs.build_bivariate_case(num_chains, max(num_draws, 100)),
        20_000,
    ),
    "gaussian": (functools.partial(gibbs.build_dense_gaussian_case, 13), 2000),
    "energy": (functools.partial(gibbs.build_ring_case, 11), 2000),
    "ising": (functools.partial(spins.build_lattice_case, 9, libraries=()), 4000),
    "graph": (functools.partial(spins.build_regular_graph_case, 75, libraries=()), 4000),
    "dense": (functools.partial(spins.build_dense_case, 37), 2000),
    "potts": (functools.partial(graphs.build_potts_case, 10, 3), 2000),
    "gaussian-field": (functools.partial(graphs.build_gaussian_field_case, 10), 2000),
    "rbm": (functools.partial(graphs.build_rbm_case, 50, 21), 2000),
    "anneal": (temperature.build_annealing_case, 2000),
    **{name: (build, 4000) for name, build in blocks.BUILDERS.items()},
}


def build_survey_case(build_case, *arguments):
    """Return a case with its first call made eagerly, in `jit` and in `vmap`, and plain JAX."""
    case = remove_host_peers(build_case(*arguments))
    eager, jitted, *others = case.contenders

    @jax.jit
    def run_vmapped(key):
        return jax.vmap(eager.run)(jax.random.split(key, VMAP_BATCH_SIZE))

    vmapped = Contender(
        eager.name,
        run_vmapped,
        Role.VMAP,
        work_fraction=VMAP_BATCH_SIZE,
        extract_result=lambda result: jax.tree.map(lambda leaf: leaf[0], result),
    )
    plain_jax = [other for other in others if other.role is Role.PLAIN_JAX]
    return dataclasses.replace(case, contenders=[eager, jitted, vmapped, *plain_jax])


CASES = {
    f"{name}-{num_chains}": functools.partial(
        build_survey_case, build, num_chains, SWEEP_COUNTS.get(num_chains, num_sweeps)
    )
    for name, (build, num_sweeps) in SAMPLERS.items()
    for num_chains in CHAIN_COUNTS
}
for size in 1000, 100_000:
    for name, build in rejection.BUILDERS.items():
        CASES[f"{name}-{size}"] = functools.partial(build_survey_case, build, size)
    for name, build in variates.BUILDERS.items():
        CASES[f"{name}-{size}"] = lambda build=build, size=size: remove_host_peers(build(size))
