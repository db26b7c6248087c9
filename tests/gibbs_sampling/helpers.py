"""Ways to run a Gibbs kernel that trace and compile its blocks fewer times than `js.sample`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample.core.errors import check_conditions
from jaxsample.core.pytree import select_tree
from jaxsample.core.validation import as_arrays
from jaxsample.random.streams import make_stream
from tests.helpers import KEY


def apply_first_block(kernel, variables, chain_count=500):
    """Return the variables of many chains after one update. Raise if a check fails."""
    result = _apply_first_block(kernel, as_arrays(variables, "variables"), chain_count)
    check_conditions(result.checks)
    return jax.device_get(result.variables)


def run_sweeps(kernel, start, burn_in, sweep_count=0, chain_count=3000):
    """Return the positions after `burn_in` adaptive and `sweep_count` non-adaptive sweeps.

    Both phases share one loop, so only the checks of burn-in apply. Raise if one fails.
    """
    starts = jax.tree.map(
        lambda leaf: np.broadcast_to(leaf, (chain_count, *leaf.shape)), as_arrays(start, "start")
    )
    positions, checks = _run_sweeps(kernel.warming_up(), starts, burn_in, sweep_count)
    check_conditions(checks)
    return jax.device_get(positions)


@functools.partial(jax.jit, static_argnums=2)
def _apply_first_block(kernel, variables, chain_count):
    keys = jax.random.split(KEY, chain_count)
    return jax.vmap(lambda key: kernel.update_block(0, key, variables))(keys)


@jax.jit
def _run_sweeps(kernel, starts, burn_in, sweep_count):
    chains = jnp.arange(len(jax.tree.leaves(starts)[0]), dtype=jnp.uint32)

    def apply_sweep(index, state):
        new_state = kernel.step(make_stream(KEY).fold_in(index), chains, state)
        tunings = select_tree(index < burn_in, new_state.tunings, state.tunings)
        return new_state._replace(tunings=tunings)

    state = lax.fori_loop(0, burn_in + sweep_count, apply_sweep, kernel.init(starts))
    return kernel.position(state), kernel.get_failure(state).to_checks()
