"""Unrolling small reductions, so that a function of one small point vectorizes across points.

XLA compiles `jnp.sum(x**2)` over three coordinates as a reduction: a separate pass, and on a CPU
up to thirty times the cost of `x[0]**2 + x[1]**2 + x[2]**2`, which fuses with adjacent operations.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxsample.tracing.rewriting import rewrite_jaxpr
from jaxsample.tracing.scatter_sums import is_long_scatter_sum, scatter_add_in_chunks

MAX_UNROLLED_TERMS = 8

_BINARY_OPERATORS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


def unroll_small_reductions[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, with small reductions and matrix products made elementwise.

    The same pass splits long scatter sums into chunks.
    """
    return rewrite_jaxpr(_unroll_equation, function, *arguments)


def split_terms(array: Array, axes: tuple[int, ...]) -> list[Array]:
    """Return the slices of `array` at each index of `axes`, in row-major order."""
    transposed = jnp.moveaxis(array, axes, range(len(axes)))
    return [transposed[index] for index in np.ndindex(transposed.shape[: len(axes)])]


def multiply_terms(left_terms: list[Array], right_terms: list[Array]) -> Array:
    """Return the sum of the outer products of corresponding terms: an unrolled contraction."""
    pairs = zip(left_terms, right_terms, strict=True)
    outer_products = (a.reshape(a.shape + (1,) * b.ndim) * b for a, b in pairs)
    return functools.reduce(lax.add, outer_products)


def _unroll_equation(
    equation: JaxprEqn, operands: list[Array], evaluate_default: Callable[[], list[Array]]
) -> list[Array]:
    name, params = equation.primitive.name, equation.params
    if name in _BINARY_OPERATORS and _is_unrollable(equation.invars[0].aval, params["axes"]):
        return [functools.reduce(_BINARY_OPERATORS[name], split_terms(operands[0], params["axes"]))]
    if name == "dot_general" and _is_small_product(equation):
        contracted_axes = params["dimension_numbers"][0]
        return [multiply_terms(*map(split_terms, operands, contracted_axes, strict=True))]
    if is_long_scatter_sum(equation):
        return [scatter_add_in_chunks(equation, *operands)]
    return evaluate_default()


def _is_unrollable(aval: Any, axes: tuple[int, ...]) -> bool:
    # JAX can reduce over an axis that is sharded on an explicit mesh axis, but cannot index it.
    is_sharded = any(aval.sharding.spec[axis] for axis in axes)
    return 0 < math.prod(aval.shape[axis] for axis in axes) <= MAX_UNROLLED_TERMS and not is_sharded


def _is_small_product(equation: Any) -> bool:
    (left_axes, right_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    left, right, result = (atom.aval for atom in (*equation.invars, *equation.outvars))
    return (
        len(left_axes) == 1
        and not batch_axes
        and _is_unrollable(left, left_axes)
        and _is_unrollable(right, right_axes)
        and result.size <= MAX_UNROLLED_TERMS
        and left.dtype == right.dtype == result.dtype != bool
    )
