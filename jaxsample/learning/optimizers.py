"""Optax optimizers whose evaluation params differ from those at which gradients are taken."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
lazy import optax  # type: ignore[import-untyped]

from jaxsample.core.pytree import PyTree


class OptimizerState(NamedTuple):
    """The state of an Optax optimizer, with the slow params if it is `optax.lookahead`."""

    optax_state: PyTree
    slow_params: PyTree
    """None for any other optimizer."""


def init_optimizer(optimizer: Any, params: PyTree) -> OptimizerState:
    """Return the initial state of `optimizer`."""
    slow_params = params if _is_lookahead(optimizer, params) else None
    optax_params = _zero_forbidden_fields(_pair_params(params, slow_params))
    return OptimizerState(optimizer.init(optax_params), slow_params)


def apply_gradient(
    optimizer: Any, gradient: PyTree, state: OptimizerState, params: PyTree
) -> tuple[PyTree, OptimizerState]:
    """Return the params and the state after one update."""
    optax_params = _pair_params(params, state.slow_params)
    try:
        updates, optax_state = optimizer.update(
            gradient, state.optax_state, _zero_forbidden_fields(optax_params)
        )
    except TypeError as error:
        error.add_note(
            "Only the gradient of this loss is meaningful, so optimizer.update gets no loss value "
            "for a line search or a plateau schedule. Use an optimizer such as optax.adam."
        )
        raise
    updated = optax.apply_updates(optax_params, updates)
    fast_params, slow_params = (updated, None) if state.slow_params is None else updated
    return fast_params, OptimizerState(optax_state, slow_params)


def get_evaluation_params(state: OptimizerState, params: PyTree) -> PyTree:
    """Return lookahead's slow params, a schedule-free optimizer's average, or else `params`."""
    if state.slow_params is not None:
        return state.slow_params
    for schedule_free in _find_states(state.optax_state, optax.contrib.ScheduleFreeState):

        def average_params(z: Any, subtree: PyTree, state: Any = schedule_free) -> PyTree:
            if _is_masked(z):  # optax.partition assigned these params to another optimizer.
                return subtree
            return optax.contrib.schedule_free_eval_params(state._replace(z=z), subtree)

        params = jax.tree.map(average_params, schedule_free.z, params, is_leaf=_is_masked)
    return params


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _find_states(optax_state: PyTree, state_type: type) -> list[Any]:
    nodes = jax.tree.leaves(optax_state, is_leaf=lambda node: isinstance(node, state_type))
    return [node for node in nodes if isinstance(node, state_type)]


def _is_lookahead(optimizer: Any, params: PyTree) -> bool:
    # An optimizer that depends on the structure of `params` may raise any error for a pair.
    with contextlib.suppress(Exception):
        optax_state = jax.eval_shape(optimizer.init, _pair_params(params, params))
        return bool(_find_states(optax_state, optax.LookaheadState))
    return False


def _pair_params(params: PyTree, slow_params: PyTree) -> PyTree:
    return params if slow_params is None else optax.LookaheadParams(params, slow_params)


def _zero_forbidden_fields(params: PyTree) -> PyTree:
    """Replace fields of -inf, which forbid a state, so that the updates stay finite."""
    return jax.tree.map(lambda leaf: jnp.where(jnp.isneginf(leaf), 0, leaf), params)
