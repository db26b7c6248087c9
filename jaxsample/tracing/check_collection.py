"""Collecting the checks that a traced function marks, including those in loops and branches."""

from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxsample.core.checks import Check, Failure, check_p, reduce_check
from jaxsample.tracing.interpreter import (
    bind_equation,
    evaluate_jaxpr,
    interpret_jaxpr,
    is_rebuildable,
    iterate_equations,
    rebuild_control_flow,
    trace_function,
)


def collect_checks[T](compute: Callable[[], T]) -> tuple[T, list[Check]]:
    """Return `compute()` and the checks that it marks, in program order."""
    jaxpr, unflatten = trace_function(compute)
    outputs, checks = _evaluate_with_checks(jaxpr, [])
    return unflatten(outputs), checks


def _evaluate_with_checks(jaxpr: Jaxpr, inputs: list[Array]) -> tuple[list[Array], list[Check]]:
    if not _find_messages(jaxpr.eqns):
        return evaluate_jaxpr(jaxpr, inputs), []
    checks: list[Check] = []

    def evaluate_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        results, new_checks = _evaluate_equation(equation, operands)
        checks.extend(new_checks)
        return results

    return interpret_jaxpr(jaxpr, inputs, evaluate_equation), checks


def _evaluate_equation(
    equation: JaxprEqn, operands: list[Array]
) -> tuple[list[Array], list[Check]]:
    name, params = equation.primitive.name, equation.params
    if equation.primitive is check_p:
        if len(operands) == 1:
            return [], [Check(params["message"], jnp.all(operands[0]))]
        return [], [Check(params["message"], *reduce_check(*map(jnp.asarray, operands)))]
    if not (messages := _find_messages([equation])):
        return bind_equation(equation, operands), []
    if name == "jit":
        return _evaluate_with_checks(params["jaxpr"], operands)
    if is_rebuildable(equation):
        no_failure = Failure.create(messages)
        results, failure = rebuild_control_flow(equation, operands, _evaluate_body, no_failure)
        return results, failure.to_checks()
    checks: list[Check] = []
    if "call_jaxpr" in params:  # The call is bound as well, to keep its custom derivative.
        checks = _evaluate_with_checks(params["call_jaxpr"], lax.stop_gradient(operands))[1]
    return bind_equation(equation, operands), checks


def _evaluate_body(
    body: Jaxpr, indices: range, inputs: list[Array], failure: Failure
) -> tuple[list[Array], Failure]:
    outputs, checks = _evaluate_with_checks(body, inputs)
    return outputs, failure.update(checks)


def _find_messages(equations: Iterable[JaxprEqn]) -> list[str]:
    return [x.params["message"] for x in iterate_equations(equations) if x.primitive is check_p]
