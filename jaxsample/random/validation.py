"""Compile a variate together with the checks of its parameters."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.checks import VALUE_PLACEHOLDER, Check
from jaxsample.core.errors import check_conditions
from jaxsample.core.trace_state import is_traced
from jaxsample.tracing.compilation import jit_entry_point

_MAX_PARAMETER = 1e30  # Above this, sums of draws overflow in float32.


def compile_variate(function: Callable[..., tuple[Array, list[Check]]]) -> Callable[..., Array]:
    """Compile a function that returns draws and elementwise checks into one that returns draws.

    An eager call raises `SamplingError` for the first failed check, and a traced call marks the
    checks. A valid eager call reads one flag: only a second program finds the offending value.
    """

    @functools.wraps(function)
    def draw_and_mark(*arguments: Any, **options: Any) -> tuple[Array, Array]:
        draws, checks = function(*arguments, **options)
        check_conditions(checks)
        return draws, jnp.all(combine_checks(checks, reduce=jnp.all))

    @jit_entry_point
    def compute_checks(*arguments: Any, **options: Any) -> list[Check]:
        return lax.stop_gradient(function(*arguments, **options)[1])

    jitted_draw = jit_entry_point(draw_and_mark, is_elementwise=True)

    def draw_checked(*arguments: Any, **options: Any) -> Array:
        draws, is_valid = jitted_draw(*arguments, **options)
        if not is_traced(is_valid) and not jax.device_get(is_valid):
            check_conditions(compute_checks(*arguments, **options))
        return draws

    return draw_checked


def make_check(name: str, requirement: str, is_valid: Array, value: Array | None = None) -> Check:
    """Return a check with the message "<name> needs <requirement>, but got <value>"."""
    suffix = (
        ""
        if value is None or VALUE_PLACEHOLDER in requirement
        else f", but got {VALUE_PLACEHOLDER}"
    )
    return Check(f"{name} needs {requirement}{suffix}.", is_valid, value)


def check_positive(name: str, parameter_name: str, value: Array) -> Check:
    """Return the check of a shape, a concentration, a scale or degrees of freedom."""
    return make_check(name, f"{parameter_name} > 0, up to 1e30", is_positive(value), value)


def is_positive(value: Array) -> Array:
    """Return a mask of the entries in (0, 1e30]."""
    return (value > 0) & (value <= _MAX_PARAMETER)


def combine_checks(
    checks: Iterable[Check], reduce: Callable[[Array], Array] = jnp.asarray
) -> Array:
    """Return where all checks pass, after applying `reduce` to each condition."""
    return functools.reduce(jnp.logical_and, (reduce(check.is_valid) for check in checks))
