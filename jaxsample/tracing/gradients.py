"""Raising an error where automatic differentiation would give a biased derivative."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxsample.tracing.interpreter import trace_function

_ESTIMATOR_REMEDY = (
    "Use the covariance (score-function) estimator: make the draws with jax.lax.stop_gradient(θ), "
    "and differentiate js.expectation(function, log_density, draws)."
)


def forbid_differentiation[T](compute: Callable[[], T], message: str) -> T:
    """Return `compute()`, or raise `TypeError` with `message` if an input is being differentiated.

    The guard is on the inputs, which are the tracers that `compute` closes over. A Boolean or
    integer output has no tangent, so a guard on it would not run and its derivative would be 0.
    """

    @jax.custom_jvp
    def guard_input(value: Any) -> Any:
        return value

    @guard_input.defjvp
    def raise_type_error(primals: Any, tangents: Any) -> NoReturn:
        raise TypeError(f"{message} {_ESTIMATOR_REMEDY}")

    jaxpr, unflatten = trace_function(compute)
    constants = [
        guard_input(value)
        if isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.inexact)
        else value
        for value in jaxpr.consts
    ]
    return unflatten(jax.core.eval_jaxpr(jaxpr, constants))
