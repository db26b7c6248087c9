"""The hull and the squeeze of one density, refined to a fixed number of knots."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.core.pytree import select_tree
from jaxsample.numerics.supports import Interval
from jaxsample.rejection.hull import (
    HullPiece,
    Knot,
    add_rounding_margin,
    build_piece,
    intersect_tangents,
)

KNOT_COUNT = 32


def index_knots(knots: Knot, index: Array | int | slice | np.ndarray) -> Knot:
    """Return `knots` with each field indexed by `index`."""
    return jax.tree.map(operator.itemgetter(index), knots)


def build_hull(knots: Knot, support: Interval) -> tuple[HullPiece, Array]:
    """Return the piece of each sorted knot, and the edges of the pieces."""
    raised_knots = add_rounding_margin(knots, knots.log_density.max())
    left, right = (index_knots(raised_knots, side) for side in np.s_[:-1, 1:])
    edges = jnp.hstack([support.low, intersect_tangents(left, right), support.high])
    return build_piece(raised_knots, edges[:-1], edges[1:]), edges


def refine_knots(
    log_density_fn: Callable[[Array], Array], knots: Knot, support: Interval
) -> tuple[Knot, Interval, Knot]:
    """Extend three sorted knots to `KNOT_COUNT`, by greedy insertion where the hull is loosest.

    Returns:
        The knots, the support without the regions found to have zero density, and the first new
        knot that is non-finite, or else the last new knot.
    """

    def insert_knot(_: Array, carry: tuple[Knot, Interval, Knot]) -> tuple[Knot, Interval, Knot]:
        knots, support, previous = carry
        new = Knot.evaluate(log_density_fn, support, _choose_next_abscissa(knots, support))
        left, right = index_knots(knots, 0), index_knots(knots, -1)
        new = new.mask_negligible_tail(left, knots.log_density.max(), right)
        is_zero = new.log_density == -jnp.inf
        is_before = knots.x <= new.x
        # The padding, on the right, repeats the last knot.
        is_padding = (knots.x == knots.x[-1]) & (knots.x == jnp.append(-jnp.inf, knots.x[:-1]))
        is_new = jnp.where(is_before[-1], is_padding, jnp.arange(KNOT_COUNT) == is_before.sum())

        def insert_value(values: Array, value: Array) -> Array:
            return jnp.where(is_new, value, jnp.where(is_before, values, jnp.roll(values, 1)))

        extended = jax.tree.map(insert_value, knots, new)
        return (
            select_tree(is_zero, knots, extended),
            support.shrink_to(is_zero, new.x, knots.x[0]),
            select_tree(previous.is_non_finite, previous, new),
        )

    padded = jax.tree.map(lambda field: jnp.pad(field, (0, KNOT_COUNT - 3), "edge"), knots)
    return lax.fori_loop(3, KNOT_COUNT, insert_knot, (padded, support, index_knots(knots, 1)))


def _choose_next_abscissa(knots: Knot, support: Interval) -> Array:
    """Return the midpoint of the interval with the largest area between the hull and the chords."""
    knots = knots._replace(log_density=knots.log_density - knots.log_density.max())
    x, edges = knots.x, build_hull(knots, support)[1]
    hull_values = jnp.maximum(
        knots.evaluate_tangent(edges[1:])[:-1], knots.evaluate_tangent(edges[:-1])[1:]
    )
    inner_areas = jnp.diff(x) * (
        jnp.exp(hull_values.clip(max=50)) - jnp.exp(_evaluate_chords(knots, edges[1:-1]))
    )
    # There is no chord beyond the outer knots, so the candidates there are a bounded step away.
    outer = index_knots(knots, np.array([0, -1]))
    max_steps = jnp.abs(edges[np.array([0, -1])] - outer.x) / 2
    steps = jnp.minimum(jnp.minimum(max_steps, 1.5 / jnp.abs(outer.gradient)), x[-1] - x[0])
    areas = jnp.append(inner_areas, 2 * steps * jnp.exp(outer.log_density))
    candidates = jnp.append(x[:-1] + jnp.diff(x) / 2, outer.x + np.array([-1, 1]) * steps)
    return candidates[jnp.argmax(areas)]


def _evaluate_chords(knots: Knot, points: Array) -> Array:
    """Return the chord between each pair of adjacent knots, at one point for each pair."""
    x, log_density, widths = knots.x, knots.log_density, jnp.diff(knots.x)
    return log_density[:-1] + jnp.diff(log_density) * jnp.where(
        widths > 0, (points - x[:-1]) / widths, 0
    )


def compute_squeezes(knots: Knot, pieces: HullPiece, edges: Array) -> Array:
    """Return a lower bound on density / hull over each piece's interval, from the chords."""
    lowered_knots = knots._replace(log_density=knots.log_density - knots.rounding_error)
    chords = jnp.pad(_evaluate_chords(lowered_knots, edges[1:-1]), 1, constant_values=-jnp.inf)
    log_ratios = (pieces.compute_log_ratio(edges[side], chords[side]) for side in np.s_[:-1, 1:])
    return jnp.nan_to_num(jnp.exp(jnp.minimum(*log_ratios))).clip(max=1)
