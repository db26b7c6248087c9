"""Finding typical states at which to test the blocks, using a kernel that may be incorrect."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample.checking.block_under_test import compute_joint_log_density
from jaxsample.checking.statistics import MAX_LOG_DENSITY_ERROR, estimate_rounding_error
from jaxsample.core.errors import SamplingError, is_tree_finite
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import PyTree
from jaxsample.gibbs_sampling.kernel import UNNAMED_VARIABLE, GibbsKernel, Variables
from jaxsample.random.streams import make_stream
from jaxsample.sampling.sample import sample
from jaxsample.sampling.start import make_initial_state, normalize_start
from jaxsample.tracing.compilation import jit_entry_point

NUM_STATES = 4
# An incorrect kernel may diverge, so the fallbacks are a shorter run and then the start itself.
_SWEEP_COUNTS = (100, 2, 0)


class ChainSnapshot(NamedTuple):
    """The state of one chain, with its joint log density."""

    variables: Variables
    tuning: tuple[PyTree, ...] | None
    log_density: Array
    is_valid: Array


def find_states(
    key: Array, kernel: GibbsKernel, log_density: PartitionedPyTree, start: Any
) -> list[ChainSnapshot]:
    """Return up to `NUM_STATES` states at which the joint log density is finite."""
    start, num_chains = normalize_start(start, None, kernel)

    def iterate_candidates() -> Iterator[ChainSnapshot]:
        for sweep_count in _SWEEP_COUNTS:
            chains = _run_chains(
                key, kernel, log_density, start, num_chains=num_chains, sweep_count=sweep_count
            )
            leaves, treedef = jax.tree.flatten(jax.device_get(chains))
            yield from (jax.tree.unflatten(treedef, rows) for rows in zip(*leaves, strict=True))

    precise_states, imprecise_states = [], []
    for state in iterate_candidates():
        if state.is_valid and math.isfinite(state.log_density):
            if estimate_rounding_error(state.log_density) > MAX_LOG_DENSITY_ERROR / 2:
                imprecise_states.append(state)
                continue
            precise_states.append(state)
            if len(precise_states) == min(NUM_STATES, num_chains):
                break
    if not precise_states and not imprecise_states:
        raise SamplingError(
            "log_density is NaN or infinite at the start, and at every state that the kernel "
            "reached from it. Check its formula, and pass a start at which it is finite."
        )
    imprecise_states.sort(key=lambda state: abs(float(state.log_density)))
    return precise_states or imprecise_states[:NUM_STATES]


@jit_entry_point
def _run_chains(
    key: Array,
    kernel: GibbsKernel,
    log_density: PartitionedPyTree,
    start: PyTree,
    *,
    num_chains: int,
    sweep_count: int,
) -> ChainSnapshot:
    start_key, run_key = jax.random.split(key)
    chains = jnp.arange(num_chains, dtype=jnp.uint32)
    state = make_initial_state(start, kernel, make_stream(start_key), chains)
    if sweep_count:
        state = sample(run_key, kernel, state, num_draws=1, burn_in=sweep_count - 1).state
        is_unnamed = kernel.names == (UNNAMED_VARIABLE,)
        variables = {UNNAMED_VARIABLE: state.position} if is_unnamed else state.position
    else:
        variables = kernel.init(state.position).variables
    log_densities = jax.vmap(lambda x: compute_joint_log_density(kernel, log_density, x))(variables)
    is_valid = (state.status == 0) & jax.vmap(is_tree_finite)(variables)
    return ChainSnapshot(variables, state.tuning, log_densities, is_valid)
