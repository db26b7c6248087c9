"""Optimization of the location and scale of a Student-t proposal.

The acceptance rate is ∫ target / bound, so the best proposal minimizes the maximum of the log ratio
log target − log proposal. Starting from a Laplace approximation, each round finds local maxima of
the log ratio, and then updates the proposal to reduce them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy import optax  # type: ignore[import-untyped]

from jaxsample.core.pytree import select_tree
from jaxsample.distributions.student_t import compute_unnormalized_log_prob
from jaxsample.random.streams import Stream
from jaxsample.rejection.maximization import (
    LocationScale,
    Objective,
    evaluate_in_batches,
    maximize_locally,
    maximize_multistart,
    replace_nan_with_neginf,
)

_MODE_ROUNDS, _MODE_STEPS = 4, 60
_MINIMAX_ROUNDS = 16
_SEARCH_STARTS, _SEARCH_STEPS = 16, 25
_ADAM_STEPS, _LEARNING_RATE = 60, 0.1
_INVERSE_TEMPERATURE = 10  # Of the log-sum-exp that stands for the maximum in the loss.


def fit_laplace_approximation(stream: Stream, log_target: Objective, start: Array) -> LocationScale:
    """Return a mode, with a scale from the Hessian there, or else from the axis widths."""

    def run_round(round_index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        point, widths = state
        transform = LocationScale(point, jnp.diag(widths))
        point, _ = maximize_locally(
            stream.fold_in(round_index), log_target, transform, point, _MODE_STEPS
        )
        new_widths, is_truncated = _measure_axis_widths(log_target, point)
        # In a corner of the support, the distance to the boundary is not the target's scale.
        return point, jnp.where(is_truncated, widths, new_widths)

    initial_state = start, _measure_axis_widths(log_target, start)[0]
    mode, widths = lax.fori_loop(0, _MODE_ROUNDS, run_round, initial_state)
    hessian = jax.jacrev(jax.grad(lambda z: log_target(mode + widths * z)))(jnp.zeros_like(mode))
    precision = -hessian
    factor = jnp.linalg.cholesky(jnp.linalg.inv(precision))
    # At a non-differentiable or flat mode, the Hessian is inconsistent with the widths.
    is_valid = jnp.isfinite(factor).all() & (jnp.abs(jnp.log(jnp.diag(precision))) < 3).all()
    identity = jnp.eye(len(mode), dtype=mode.dtype)
    return LocationScale(mode, widths[:, None] * jnp.where(is_valid, factor, identity))


def _measure_axis_widths(log_target: Objective, point: Array) -> tuple[Array, Array]:
    """Find, for each axis, the power of 2 at which `log_target` is 0.4 lower in both directions.

    Returns:
        Those distances, and whether `log_target` is -inf at them.
    """
    distances = jnp.asarray(2.0 ** np.arange(-50, 50), point.dtype)
    value = log_target(point)
    threshold = value - 0.4 - 8 * jnp.finfo(point.dtype).eps * jnp.abs(value)

    def measure_width(axis: Array) -> tuple[Array, Array]:
        points = point + jnp.concatenate([distances, -distances])[:, None] * axis
        values = replace_nan_with_neginf(jax.vmap(log_target)(points)).reshape(2, -1).max(axis=0)
        index = jnp.argmax(values < threshold)
        return jnp.where(values[index] < threshold, distances[index], 1), values[index] == -jnp.inf

    return lax.map(measure_width, jnp.eye(len(point), dtype=point.dtype))


def minimize_max_log_ratio(
    stream: Stream, log_target: Objective, initial: LocationScale, degrees_of_freedom: Array
) -> tuple[LocationScale, Array]:
    """Return the best location and scale of all rounds, and all their local maximizers."""
    size = len(initial.location)

    def run_round(
        state: tuple[LocationScale, Array], round_index: Array
    ) -> tuple[Any, LocationScale]:
        transform, maximizers = state

        def compute_log_ratio(point: Array) -> Array:
            return log_target(point) - compute_log_proposal(transform, degrees_of_freedom, point)

        previous_maximizers = maximizers.reshape(-1, size)
        candidates, new_maximizers, _ = maximize_multistart(
            stream.fold_in(round_index),
            compute_log_ratio,
            transform,
            previous_maximizers,
            _SEARCH_STARTS,
            _SEARCH_STEPS,
        )
        points = jnp.concatenate([candidates, new_maximizers])
        log_targets = replace_nan_with_neginf(evaluate_in_batches(log_target, points))
        updated = _update_proposal(transform, degrees_of_freedom, points, log_targets)
        return (updated, maximizers.at[round_index].set(new_maximizers)), transform

    maximizers = jnp.broadcast_to(initial.location, (_MINIMAX_ROUNDS, _SEARCH_STARTS, size))
    (_, maximizers), transforms = lax.scan(
        run_round, (initial, maximizers), jnp.arange(_MINIMAX_ROUNDS)
    )
    maximizers = maximizers.reshape(-1, size)
    # All rounds are compared on the same points, so that missing a maximum is no advantage.
    log_ratios = evaluate_in_batches(log_target, maximizers) - jax.vmap(
        lambda transform: compute_log_proposal(transform, degrees_of_freedom, maximizers)
    )(transforms)
    best_round = jnp.argmin(replace_nan_with_neginf(log_ratios).max(axis=1))
    return jax.tree.map(lambda leaf: leaf[best_round], transforms), maximizers


def _update_proposal(
    transform: LocationScale, degrees_of_freedom: Array, points: Array, log_targets: Array
) -> LocationScale:
    """Return `transform` after Adam steps that reduce the largest log ratios at `points`."""
    whitened, size = transform.whiten(points), len(transform.location)
    log_targets -= log_targets.max()

    def to_correction(parameters: tuple[Array, Array]) -> LocationScale:
        # Adam updates all entries at the same rate, so the shift and the off-diagonal entries are
        # divided by the square root of their count.
        shift, matrix = parameters
        scale = jnp.tril(matrix, -1) / size + jnp.diag(jnp.exp(jnp.diag(matrix)))
        return LocationScale(shift / math.sqrt(size), scale)

    def compute_loss(parameters: tuple[Array, Array]) -> Array:
        correction = to_correction(parameters)
        log_ratios = log_targets - compute_log_proposal(correction, degrees_of_freedom, whitened)
        return jax.nn.logsumexp(_INVERSE_TEMPERATURE * log_ratios) / _INVERSE_TEMPERATURE

    optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _ADAM_STEPS))

    def take_step(_: Array, state: Any) -> Any:
        parameters, optimizer_state = state
        gradients = jax.grad(compute_loss)(parameters)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state

    zeros = jnp.zeros_like(transform.location), jnp.zeros_like(transform.scale)
    parameters, _ = lax.fori_loop(0, _ADAM_STEPS, take_step, (zeros, optimizer.init(zeros)))
    shift, scale = to_correction(parameters)
    updated = LocationScale(transform.unwhiten(shift), transform.scale @ scale)
    return select_tree(jnp.isfinite(updated.scale).all(), updated, transform)


def compute_log_proposal(
    transform: LocationScale, degrees_of_freedom: Array, points: Array
) -> Array:
    """Return the Student-t log density, up to a constant that is independent of `transform`."""
    log_prob = compute_unnormalized_log_prob(transform.whiten(points), degrees_of_freedom)
    return log_prob - jnp.log(jnp.diag(transform.scale)).sum()
