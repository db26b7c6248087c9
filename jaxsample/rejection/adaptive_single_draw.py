"""Adaptive rejection sampling of one draw from each of many log-concave densities.

The hull has three knots, of which the middle one has the largest log density. Each rejected point
replaces a knot, so the knots converge toward the mode from any start.
"""

import functools
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsample.core.pytree import select_tree
from jaxsample.numerics.supports import Interval
from jaxsample.random.bounded_loop import repeat_while
from jaxsample.random.lanes import Lanes
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import RandomWords, exponential_quantile
from jaxsample.rejection.hull import (
    HullPiece,
    Knot,
    add_rounding_margin,
    build_piece,
    choose_by_weight,
    intersect_tangents,
)
from jaxsample.tracing.compilation import prevent_cpu_fusion

_MAX_ITERATIONS = 500
# A candidate whose log density is this far below the middle knot's is followed by a bisection.
_OVERSHOOT_LOG_RATIO = 20

RUNNING, ACCEPTED, NOT_CONCAVE, NON_FINITE = range(4)


class AdaptiveRejectionState(NamedTuple):
    """The loop state. All fields but `iteration_count` have an entry for each density."""

    iteration_count: Array
    status: Array
    knots: tuple[Knot, Knot, Knot]
    support: Interval
    """Shrunk to exclude each evaluated point at which the density is 0."""
    step_size: Array
    """The next step of the expansion that brackets the mode."""
    candidate: Knot
    """The last evaluated point. It is the draw if `status` is ACCEPTED."""


def sample_log_concave(
    stream: Stream, log_density_fn: Callable[[Array], Array], support: Interval, start: Array
) -> AdaptiveRejectionState:
    """Draw each element, and return the final state. The distribution is independent of `start`."""
    shape, dtype = start.shape, start.dtype
    lanes = Lanes.from_shape(stream.fold_in(0), shape)
    first = Knot.evaluate(log_density_fn, support, start)

    def run_iteration(state: AdaptiveRejectionState) -> AdaptiveRejectionState:
        iteration_count, status, knots, support, step_size, previous = state
        left, middle, right = knots
        piece_words, x_words, test_words = lanes.skip_attempts(iteration_count).draw_words(3, dtype)
        piece = prevent_cpu_fusion(_choose_piece(piece_words, knots, support))
        # Until the hull decays toward each distant end of the support, expand instead of proposing.
        expands_left = (left.x - step_size > support.low) & (left.gradient <= 0)
        expands_right = (right.x + step_size < support.high) & (right.gradient >= 0)
        is_expanding = expands_left | expands_right
        proposal = piece.sample(x_words)
        expansion = jnp.where(expands_left, left.x - step_size, right.x + step_size)
        x = jnp.where(is_expanding, expansion, proposal)
        # After an overshoot into a very steep tail, the hull's proposals would converge slowly.
        is_bisecting = ~is_expanding & (
            previous.log_density < middle.log_density - _OVERSHOOT_LOG_RATIO
        )
        x = jnp.where(is_bisecting, middle.x / 2 + previous.x / 2, x)
        new = Knot.evaluate(log_density_fn, support, prevent_cpu_fusion(x))
        new = prevent_cpu_fusion(new.mask_negligible_tail(left, middle.log_density, right))

        exponential = exponential_quantile(test_words)
        is_proposal = ~(is_expanding | is_bisecting)
        is_accepted = is_proposal & (piece.compute_log_ratio(x, new.log_density) > -exponential)
        is_zero = new.log_density == -jnp.inf
        is_non_concave = is_zero & (x > left.x) & (x < right.x)
        for knot in knots:
            is_non_concave |= new.violates_concavity(knot)
        is_non_finite = new.is_non_finite | ~jnp.isfinite(x)
        new_status = jnp.where(is_accepted, ACCEPTED, RUNNING)
        new_status = jnp.where(is_non_concave, NOT_CONCAVE, new_status)
        new_status = jnp.where(is_non_finite, NON_FINITE, new_status)
        support = support.shrink_to(is_zero, x, middle.x)
        knots = select_tree(is_zero, knots, _replace_knot(knots, new))
        updated = (
            new_status.astype(jnp.int32),
            knots,
            support,
            jnp.where(is_expanding, 3 * step_size, step_size),
            new,
        )
        return AdaptiveRejectionState(
            iteration_count + 1, *select_tree(status == RUNNING, updated, state[1:])
        )

    def should_continue(state: AdaptiveRejectionState) -> Array:
        return (state.iteration_count < _MAX_ITERATIONS) & (state.status == RUNNING).any()

    status = jnp.where(first.is_non_finite | (first.log_density == -jnp.inf), NON_FINITE, RUNNING)
    # In the bulk of a Gaussian, 1 / gradient is about one standard deviation.
    max_step_size = jnp.maximum(jnp.abs(start), 1)
    step_size = jnp.clip(
        1 / jnp.abs(first.gradient), 4 * jnp.finfo(dtype).eps * jnp.abs(start), max_step_size
    )
    bounds = Interval(*(jnp.broadcast_to(bound, shape).astype(dtype) for bound in support))
    initial_state = AdaptiveRejectionState(
        jnp.int32(0), status.astype(jnp.int32), (first,) * 3, bounds, step_size, first
    )
    return repeat_while(should_continue, run_iteration, initial_state)


def _choose_piece(
    words: RandomWords, knots: tuple[Knot, Knot, Knot], support: Interval
) -> HullPiece:
    """Return one of the hull's three pieces, with probability proportional to its area."""
    raised_knots = [add_rounding_margin(knot, knots[1].log_density) for knot in knots]
    intersections = [intersect_tangents(*pair) for pair in pairwise(raised_knots)]
    edges = [support.low, *prevent_cpu_fusion(intersections), support.high]
    pieces = prevent_cpu_fusion(
        [build_piece(knot, *ends) for knot, ends in zip(raised_knots, pairwise(edges), strict=True)]
    )
    log_scale = functools.reduce(jnp.maximum, (piece.max_log_density for piece in pieces))
    areas = prevent_cpu_fusion([piece.compute_area(log_scale) for piece in pieces])
    return choose_by_weight(words, list(accumulate(areas)), pieces)


def _replace_knot(knots: tuple[Knot, Knot, Knot], new: Knot) -> tuple[Knot, Knot, Knot]:
    """Return three sorted knots that include `new`, with the largest log density in the middle."""
    left, middle, right = knots
    is_higher, is_left = new.log_density > middle.log_density, new.x < middle.x
    # A new middle knot that lies beyond an outer knot replaces that knot too.
    new_left = select_tree(is_higher, select_tree(left.x < new.x, left, new), new)
    new_right = select_tree(is_higher, select_tree(right.x > new.x, right, new), new)
    return (
        select_tree(is_left, new_left, select_tree(is_higher, middle, left)),
        select_tree(is_higher, new, middle),
        select_tree(is_left, select_tree(is_higher, middle, right), new_right),
    )
