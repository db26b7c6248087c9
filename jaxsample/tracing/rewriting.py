"""Running a traced function with a rewrite rule applied to each of its equations."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from jaxsample.tracing.interpreter import (
    bind_equation,
    interpret_jaxpr,
    rebuild_control_flow,
    trace_function,
)

type RewriteRule = Callable[[JaxprEqn, list[Array], Callable[[], list[Array]]], list[Array]]
"""Maps (equation, operands, a function that evaluates it by default) to the equation's results."""

_OPAQUE_PREFIX = "jaxsample_opaque_"
# For each higher-order primitive, the parameter that holds the jaxprs to rewrite.
_BODY_PARAMETERS = {
    "scan": "jaxpr",
    "while": "body_jaxpr",
    "cond": "branches",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def rewrite_jaxpr[T](rule: RewriteRule, function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, with `rule` applied to each equation, nested ones included."""
    jaxpr, unflatten = trace_function(function, *arguments)
    return unflatten(_evaluate_with_rule(rule, jaxpr, *jax.tree.leaves(arguments)))


def mark_opaque[F: Callable[..., Any]](function: F) -> F:
    """Make a function of arrays trace to one equation, whose body no rule is applied to."""

    def call_function(*arguments: Any) -> Any:
        return function(*arguments)

    call_function.__name__ = _OPAQUE_PREFIX + function.__name__
    return cast(F, jax.jit(call_function))


def is_inlinable_call(equation: JaxprEqn) -> bool:
    """Return whether an equation calls a jitted function that is not marked opaque."""
    is_jit = equation.primitive.name == "jit"
    return is_jit and not equation.params["name"].startswith(_OPAQUE_PREFIX)


def is_call_of(equation: JaxprEqn, opaque_function: Callable[..., Any]) -> bool:
    """Return whether an equation calls `opaque_function`, a result of `mark_opaque`."""
    return equation.params.get("name") == opaque_function.__name__


def _evaluate_with_rule(rule: RewriteRule, jaxpr: Jaxpr, *inputs: Array) -> list[Array]:
    def evaluate_body(body: Jaxpr, indices: range, inputs: list[Array], state: None) -> Any:
        return _evaluate_with_rule(rule, body, *inputs), None

    def evaluate_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        if is_inlinable_call(equation):
            return _evaluate_with_rule(rule, equation.params["jaxpr"], *operands)
        if equation.primitive.name == "remat2":
            return rebuild_control_flow(equation, operands, evaluate_body, None)[0]
        return rule(
            equation, operands, lambda: bind_equation(_rewrite_bodies(rule, equation), operands)
        )

    return interpret_jaxpr(jaxpr, inputs, evaluate_equation)


def _rewrite_bodies(rule: RewriteRule, equation: JaxprEqn) -> JaxprEqn:
    parameter = _BODY_PARAMETERS.get(equation.primitive.name)
    if parameter is None or equation.effects:
        return equation

    def rewrite_body(body: Jaxpr) -> Jaxpr:
        return jax.make_jaxpr(functools.partial(_evaluate_with_rule, rule, body))(*body.in_avals)

    bodies = jax.tree.map(rewrite_body, equation.params[parameter])
    return equation.replace(params=equation.params | {parameter: bodies})
