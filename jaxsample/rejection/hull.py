"""The piecewise exponential upper hull that the tangents of a concave log density form.

Gilks and Wild (1992), "Adaptive rejection sampling for Gibbs sampling". All functions are
elementwise: an array holds either the sorted knots of one density, or one knot of each of many
densities. Knots may repeat.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample.core.pytree import select_tree
from jaxsample.numerics.supports import Interval
from jaxsample.random.special import x_minus_log1p
from jaxsample.random.transforms import RandomWords, to_uniform_and_complement

LOG_DENSITY_TOLERANCE = 0.1
"""The amount by which a log density may exceed a tangent, beyond its rounding error."""
NEGLIGIBLE_LOG_RATIO = 50
"""A log density that is this far below the maximum counts as -inf."""

_GRADIENT_TOLERANCE = 1e-3
_MIN_DECAY = 1e-18


class Knot(NamedTuple):
    """An abscissa, with the log density and its derivative there."""

    x: Array
    log_density: Array
    gradient: Array

    @staticmethod
    def evaluate(log_density_fn: Callable[[Array], Array], support: Interval, x: Array) -> Knot:
        """Return the knot at `x`. Its log density is -inf outside `support`."""
        log_density, vjp = jax.vjp(log_density_fn, x)
        (gradient,) = vjp(jnp.ones_like(log_density))
        return Knot(x, jnp.where(support.contains(x), log_density, -jnp.inf), gradient)

    @property
    def rounding_error(self) -> Array:
        """An estimate of the error of `log_density`, capped at 1 to keep acceptance likely."""
        return jnp.minimum(2 * jnp.finfo(self.x.dtype).eps * jnp.abs(self.log_density), 1)

    @property
    def is_non_finite(self) -> Array:
        """Whether the log density is not -inf, and it or its gradient is not finite."""
        is_nonzero = self.log_density != -jnp.inf
        return is_nonzero & ~(jnp.isfinite(self.log_density) & jnp.isfinite(self.gradient))

    def evaluate_tangent(self, x: Array) -> Array:
        return self.log_density + self.gradient * (x - self.x)

    def violates_concavity(self, other: Knot) -> Array:
        """Return whether no concave function has both knots."""
        # With cancellation in the formula, gradients are far more accurate than log densities.
        is_convex = (self.gradient - other.gradient) * (self.x - other.x) > _GRADIENT_TOLERANCE
        is_comparable = jnp.abs(self.log_density - other.log_density) < NEGLIGIBLE_LOG_RATIO
        return (
            (is_convex & is_comparable)
            | self.is_above_tangent(other)
            | other.is_above_tangent(self)
        )

    def is_above_tangent(self, other: Knot) -> Array:
        """Return whether this knot exceeds the tangent at `other` by more than the tolerance."""
        magnitude = (
            jnp.abs(self.log_density)
            + jnp.abs(other.log_density)
            + jnp.abs(other.gradient * other.x)
        )
        tolerance = LOG_DENSITY_TOLERANCE + 32 * jnp.finfo(self.x.dtype).eps * magnitude
        excess = self.log_density - other.evaluate_tangent(self.x)
        return (excess > tolerance) & (other.log_density > -jnp.inf)

    def mask_negligible_tail(self, left: Knot, max_log_density: Array, right: Knot) -> Knot:
        """Set the log density to -inf if it is negligible or NaN, and outside [left, right].

        Users' formulas overflow or have inaccurate gradients in the far tails.
        """
        is_outside = (self.x < left.x) | (self.x > right.x)
        # Far from the mode, log densities are so coarse that only the gradient shows its direction.
        is_increasing_outward = (self.gradient * (self.x - left.x) > 0) & jnp.isfinite(
            self.log_density + self.gradient
        )
        is_negligible = (
            is_outside
            & ~is_increasing_outward
            & ~(self.log_density > max_log_density - NEGLIGIBLE_LOG_RATIO)
        )
        return self._replace(log_density=jnp.where(is_negligible, -jnp.inf, self.log_density))


class HullPiece(NamedTuple):
    """The part of the hull under one tangent: a truncated exponential density."""

    mode: Array
    """The endpoint at which the piece is largest."""
    max_log_density: Array
    """The log of the hull at `mode`."""
    rate: Array
    """The decay rate, which is negative if the piece decays to the left."""
    mass: Array
    """The probability of the piece's interval under the untruncated exponential distribution."""

    def sample(self, words: RandomWords) -> Array:
        """Return a draw from the piece, by inversion."""
        uniform, complement = to_uniform_and_complement(words)
        cdf = uniform * self.mass
        exponential = cdf + x_minus_log1p(-cdf, complement + uniform * (1 - self.mass))
        return self.mode + exponential / self.rate

    def compute_area(self, log_scale: Array) -> Array:
        """Return the integral of the piece, divided by exp(log_scale)."""
        return jnp.exp(self.max_log_density - log_scale) * self.mass / jnp.abs(self.rate)

    def compute_log_ratio(self, x: Array, log_density: Array) -> Array:
        """Return `log_density` minus the log of the hull at `x`."""
        return (log_density - self.max_log_density) + self.rate * (x - self.mode)


def add_rounding_margin(knot: Knot, max_log_density: Array) -> Knot:
    """Raise a knot by its rounding error, so that its tangent remains an upper bound."""
    # A tangent loses precision when it is extrapolated from far below the maximum.
    extrapolation_error = 16 * jnp.finfo(knot.x.dtype).eps * (max_log_density - knot.log_density)
    return knot._replace(log_density=knot.log_density + (knot.rounding_error + extrapolation_error))


def intersect_tangents(left: Knot, right: Knot) -> Array:
    """Return the abscissa at which two tangents intersect, clipped to lie between the knots.

    Each tangent is an upper bound, so an inaccurate result only lowers the acceptance rate.
    """
    width = right.x - left.x
    difference = (right.log_density - left.log_density) - right.gradient * width
    offset = difference / (left.gradient - right.gradient)
    return left.x + jnp.where(jnp.isnan(offset), width / 2, jnp.clip(offset, 0, width))


def build_piece(knot: Knot, low: Array, high: Array) -> HullPiece:
    """Return the piece of a knot's tangent on [low, high]. It must decay toward an infinite end."""
    width, abs_gradient = high - low, jnp.abs(knot.gradient)
    is_increasing = (knot.gradient > 0) | ((knot.gradient == 0) & (low == -jnp.inf))
    mode = jnp.where(is_increasing, high, low)
    # A constant piece is represented as an exponential one whose decay is below any rounding error.
    decay = jnp.maximum(jnp.where(abs_gradient == 0, 0, abs_gradient * width), _MIN_DECAY)
    rate = jnp.where(decay > _MIN_DECAY, abs_gradient, decay / width)
    return HullPiece(
        mode, knot.evaluate_tangent(mode), jnp.where(is_increasing, -rate, rate), -jnp.expm1(-decay)
    )


def choose_by_weight[T](
    words: RandomWords, cumulative_weights: Sequence[Array], entries: Sequence[T]
) -> T:
    """Return one of `entries`, with probability proportional to its weight."""
    threshold, chosen = to_uniform_and_complement(words)[0] * cumulative_weights[-1], entries[0]
    for cumulative_weight, entry in zip(cumulative_weights[:-1], entries[1:], strict=True):
        chosen = select_tree(threshold > cumulative_weight, entry, chosen)
    return chosen
