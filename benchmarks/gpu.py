"""Every sampler at a size that suits a GPU, with the peers that run on one."""

import functools

from benchmarks import (
    blocks,
    gibbs,
    graphs,
    learning,
    long_runs,
    rejection,
    spins,
    temperature,
    variates,
)
from benchmarks.cases import remove_host_peers

_VARIATE_DRAW_COUNT = 2 * 10**7


def _defer_case(build_case, *arguments, **options):
    return lambda: remove_host_peers(build_case(*arguments, **options))


_defer_without_thrml = functools.partial(_defer_case, libraries=())

# In descending order of compile time, so that the cases of one batch of workers take equally long.
CASES = {
    "power-law": _defer_without_thrml(spins.build_power_law_case, 2000, 1024, 500),
    "tempering": _defer_case(temperature.build_lattice_tempering_case, 64, 128, 32, 1000),
    "boltzmann-step": _defer_case(learning.build_boltzmann_step_case, 2000, 512, 20),
    "bivariate": _defer_case(gibbs.build_bivariate_case, 4096, 1000),
    "bivariate-many": _defer_case(gibbs.build_bivariate_case, 100_000, 1000),
    "bivariate-four": _defer_case(gibbs.build_bivariate_case, 4, 10_000),
    "streaming": _defer_case(long_runs.build_streaming_case, 10**6, 2000, 1),
    "ising-large": _defer_without_thrml(spins.build_lattice_case, 256, 4096, 2000),
    "ising-one-chain": _defer_without_thrml(spins.build_lattice_case, 1024, 1, 1000),
    "ising": _defer_case(spins.build_lattice_case, 64, 1024, 2000),
    "glass": _defer_without_thrml(spins.build_glass_case, 32, 1024, 1000),
    "graph-large": _defer_case(spins.build_regular_graph_case, 20_000, 4096, 500),
    "graph": _defer_case(spins.build_regular_graph_case, 2000, 1024, 1000),
    "dense": _defer_case(spins.build_dense_case, 128, 4096, 200),
    "potts": _defer_case(graphs.build_potts_case, 64, 3, 1024, 500),
    "gaussian-field": _defer_case(graphs.build_gaussian_field_case, 64, 1024, 500),
    "rbm": _defer_case(graphs.build_rbm_case, 784, 128, 4096, 800),
    "anneal": _defer_case(temperature.build_annealing_case, 4096, 1000, side=32),
    "log-partition": _defer_case(temperature.build_log_partition_case, 4096, 2000),
    "rbm-epoch": _defer_case(learning.build_rbm_epoch_case, 784, 128, 128, 200),
    "with-gradients": _defer_case(learning.build_gibbs_with_gradients_case, 256, 64, 4096, 1000),
    "gaussian-100": _defer_case(gibbs.build_dense_gaussian_case, 100, 4096, 100),
    "energy": _defer_case(gibbs.build_ring_case, 32, 4096, 100),
    **{name: _defer_case(build, 4096, 200) for name, build in blocks.BUILDERS.items()},
    "masked": _defer_case(rejection.build_masked_case, 5 * 10**7),
    "exact-count": _defer_case(rejection.build_exact_count_case, 10**6),
    **{name: _defer_case(build, _VARIATE_DRAW_COUNT) for name, build in variates.BUILDERS.items()},
}
