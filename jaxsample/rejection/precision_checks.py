"""Checks that the rounding error of a log density is too small to bias the draws."""

import dataclasses
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxsample.core.checks import Check
from jaxsample.core.precision import make_magnitude_check
from jaxsample.core.pytree import PyTree
from jaxsample.tracing.check_collection import collect_checks
from jaxsample.tracing.faults.rounding_error import (
    MAX_ROUNDING_ERRORS,
    require_small_rounding_error,
)
from jaxsample.tracing.unrolling import unroll_small_reductions


def make_finite_magnitude_check(name: str, log_density: Array) -> Check:
    """Return `make_magnitude_check` for a finite `log_density`. Other checks report the rest."""
    check = make_magnitude_check(name, log_density, "Subtract a constant from it")
    return check.apply_if(jnp.isfinite(log_density))


def make_cancellation_checks(
    log_target: Callable[[PyTree], Array],
    point: PyTree,
    max_errors: Mapping[int, Array | float] = MAX_ROUNDING_ERRORS,
) -> list[Check]:
    """Return the checks that `log_target(point)` is not a sum of large terms that cancel."""
    flat_point, unravel = ravel_pytree(point)

    def evaluate_inlined(x: Array) -> Array:
        return unroll_small_reductions(log_target, unravel(x))

    _, checks = collect_checks(
        lambda: require_small_rounding_error(evaluate_inlined, flat_point, "formula", max_errors)
    )
    # Earlier checks are those of the functions that `log_target` calls.
    return [
        dataclasses.replace(check, message=f"In log_target, {check.message}")
        for check in checks[-len(max_errors) :]
    ]
