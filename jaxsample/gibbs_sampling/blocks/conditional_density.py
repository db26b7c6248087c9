"""A block's log density in unconstrained coordinates, and the checks of its evaluations.

The unconstrained coordinate u of x is x itself, the log of its distance from the only finite
bound, or its logit between two. The unconstrained log density is log π(x) + log |dx/du|.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.errors import check_condition
from jaxsample.numerics.supports import Interval
from jaxsample.tracing.compilation import prevent_cpu_fusion, reduce_any_over_vmap

# The mass within a distance d of a bound must be O(d ** _MIN_MASS_EXPONENT).
_MIN_MASS_EXPONENT = 0.4
# The step in u of the finite difference that estimates that exponent.
_FINITE_DIFFERENCE_STEP = 3

IMPROPER_DENSITY_MESSAGE = (
    "its value diverged to {value}, so its density is improper: it does not decay toward an "
    "infinite bound of its support. Add a proper prior, or bound the support."
)


class DensityEvaluation(NamedTuple):
    """A position, and its log density without and with the log Jacobian."""

    position: Array
    log_density: Array
    unconstrained_log_density: Array


class ConditionalDensity(NamedTuple):
    """The log density of one array: a scalar, or one value for each independent element."""

    log_density: Callable[[Array], Array]
    support: Interval
    is_burn_in: bool

    def evaluate_proposal(self, position: Array) -> Array:
        """Return the log density. Burn-in maps NaN and +inf to -inf, as untuned steps overflow."""
        log_density = self.log_density(position)
        if not self.is_burn_in:
            return log_density
        return jnp.where(log_density < jnp.inf, log_density, -jnp.inf)

    def center_at(
        self, position: Array
    ) -> tuple[DensityEvaluation, Callable[[Array], DensityEvaluation]]:
        """Return the evaluation at `position`, and a function that evaluates at a step in u."""
        unconstrained = prevent_cpu_fusion(self.support.to_unconstrained(position))

        def evaluate_step(step: Array) -> DensityEvaluation:
            x, log_jacobian = prevent_cpu_fusion(
                self.support.apply_step(position, unconstrained, step)
            )
            return self._add_log_jacobian(x, self.evaluate_proposal(x), log_jacobian)

        log_jacobian = self.support.to_constrained(unconstrained)[1]
        current = self._add_log_jacobian(position, self.log_density(position), log_jacobian)
        return prevent_cpu_fusion(current), evaluate_step

    def has_boundary_singularity(self, position: Array) -> Array:
        """Return whether `position` is next to a bound, with much mass beyond the last float."""
        direction = self.support.get_inward_direction(position)

        def has_small_exponent() -> Array:
            current, evaluate_step = self.center_at(position)
            inner = evaluate_step(_FINITE_DIFFERENCE_STEP * direction)
            log_ratio = inner.unconstrained_log_density - current.unconstrained_log_density
            exponent = log_ratio / _FINITE_DIFFERENCE_STEP
            is_at_bound = direction != 0
            if exponent.shape != position.shape:
                is_at_bound = is_at_bound.any()
            return (is_at_bound & (exponent < _MIN_MASS_EXPONENT)).any()

        is_any_at_bound = reduce_any_over_vmap((direction != 0).any())
        return lax.cond(is_any_at_bound, has_small_exponent, lambda: jnp.array(False))

    def _add_log_jacobian(
        self, position: Array, log_density: Array, log_jacobian: Array
    ) -> DensityEvaluation:
        # For a large |u|, the position rounds to a bound of the support.
        is_inside = self.support.contains(position)
        if log_density.shape != position.shape:
            is_inside, log_jacobian = is_inside.all(), log_jacobian.sum()
        unconstrained = jnp.where(is_inside, log_density + log_jacobian, -jnp.inf)
        return DensityEvaluation(position, log_density, unconstrained)


def check_current_log_density(log_density: Array) -> None:
    """Check that the log density is finite before a transition."""
    message = "its log density is {value} at its current value. Start where it is finite."
    check_condition(jnp.isfinite(log_density), message, log_density)


def check_proposal(is_valid: Array, log_density: Array) -> None:
    """Check `is_valid`, which is False where the log density of a proposal was NaN or +inf."""
    message = (
        "its log density was {value} at a proposed point. Pass a support, or return -inf where "
        "the density is 0."
    )
    check_condition(is_valid, message, log_density)


def check_gradient(is_valid: Array, gradient: Array) -> None:
    """Check `is_valid`, which is False where a finite log density had a non-finite gradient."""
    message = (
        "the gradient of its log density is {value} where the log density is finite. A jnp.where "
        "that masks NaN does not mask its gradient: replace the NaN before the formula reads it. "
        "Or use js.slice, which needs no gradient."
    )
    check_condition(is_valid, message, gradient)
