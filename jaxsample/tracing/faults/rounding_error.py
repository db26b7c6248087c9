"""Detecting a log density or an energy whose terms are so large that rounding biases the draws.

Its value alone does not show this, because large terms may cancel.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsample.core.errors import check_condition
from jaxsample.tracing.faults.propagation import SHAPE_PRIMITIVES
from jaxsample.tracing.interpreter import (
    bind_equation,
    interpret_jaxpr,
    trace_function,
    wrap_scalar,
)

# Limits on the machine epsilon times a norm of the terms, by the norm's order. The 2-norm
# estimates independent errors, and the 1-norm those of a factor that all the terms share. With
# sums of Poisson terms, a bias left showed at a 1-norm error of 21.
MAX_ROUNDING_ERRORS = {1: 8.0, 2: 0.25}

_LINEAR_PRIMITIVES = SHAPE_PRIMITIVES | {"convert_element_type", "cumsum", "reduce_sum"}


class _Term(NamedTuple):
    array: Array
    is_varying: bool = False
    powers: Array | None = None
    """If it is a sum, the sum of a power of its terms' magnitudes."""


def require_small_rounding_error(
    function: Callable[[Array], Array],
    x: Array,
    name: str,
    max_errors: Mapping[int, Array | float] = MAX_ROUNDING_ERRORS,
) -> None:
    """Mark a check that the terms of `function(x)` are small enough for their dtype.

    Args:
        function: A log density or an energy, without its constant terms or nested calls of `jit`.
        x: A typical argument.
        name: Names the function in the message.
        max_errors: As `MAX_ROUNDING_ERRORS`.
    """
    jaxpr, _ = trace_function(function, x)
    for order, max_error in max_errors.items():
        evaluate = functools.partial(_evaluate_equation, order)
        (result,) = interpret_jaxpr(
            jaxpr, [_Term(x, True)], evaluate, lambda c: _Term(wrap_scalar(c))
        )
        norm, dtype = _get_powers(order, result) ** (1 / order), result.array.dtype
        message = (
            f"the terms of its {name} add up to a magnitude of {{value}}, so {dtype} rounding "
            "would bias the draws. Write it with smaller terms, such as differences from a "
            f"typical value{', or turn on jax_enable_x64' * (dtype == jnp.float32)}."
        )
        # A power can overflow where its term does not, and a scale then leaves it infinite.
        is_too_large = (norm * jnp.finfo(dtype).eps > max_error) & jnp.isfinite(norm)
        check_condition(~is_too_large, message, norm)


def _evaluate_equation(order: int, equation: Any, operands: list[_Term]) -> list[_Term]:
    arrays = bind_equation(equation, [operand.array for operand in operands])
    is_varying = any(operand.is_varying for operand in operands)
    if is_varying and len(arrays) == 1 and _is_float(arrays[0]):
        return [_Term(arrays[0], True, _sum_powers(order, equation, operands, arrays[0]))]
    return [_Term(array, is_varying) for array in arrays]


def _sum_powers(order: int, equation: Any, operands: list[_Term], result: Array) -> Array | None:
    """Apply a linear operation to the powers of the terms. Any other result is a single term."""
    name, left = equation.primitive.name, operands[0]
    get_powers = functools.partial(_get_powers, order)
    if name == "select_n":
        return bind_equation(equation, [left.array, *map(get_powers, operands[1:])])[0]
    if not all(_is_float(operand.array) for operand in operands):
        return None
    if name in ("add", "sub"):
        powers = get_powers(left) + get_powers(operands[1])
        # A difference of indicators is exact, however large a penalty then scales it.
        is_exact = (left.array % 1 == 0) & (operands[1].array % 1 == 0) & (powers <= 1024)
        return jnp.where(is_exact, jnp.abs(result) ** order, powers)
    if name == "neg":
        return left.powers
    if name in ("dot_general", "mul") and all(operand.is_varying for operand in operands):
        return bind_equation(equation, [get_powers(_Term(x.array)) for x in operands])[0]
    is_scaled = name in ("dot_general", "mul") or (name == "div" and not operands[1].is_varying)
    if is_scaled or name in _LINEAR_PRIMITIVES:
        return bind_equation(equation, list(map(get_powers, operands)))[0]
    return None


def _get_powers(order: int, term: _Term) -> Array:
    return jnp.abs(term.array) ** order if term.powers is None else term.powers


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
