"""Disabling FMA contraction, so that a sweep rounds identically in a run of any length.

A compiler may contract `a * b + c` into a fused multiply-add (FMA), which rounds once. Whether it
does depends on the enclosing loops, and so on `num_draws`, `burn_in` and `thin`. A continued run
would then differ from an uninterrupted one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.interpreter import iterate_equations
from jaxsample.tracing.rewriting import mark_opaque, rewrite_jaxpr

# XLA rewrites powers and division by a constant as products.
_PRODUCTS = {"mul", "div", "integer_pow", "pow", "square"}
# XLA expands these into products that the jaxpr does not show, so each gets a separate fusion.
_EXPANDED_PRIMITIVES = {"digamma", "lgamma"}
_ACCUMULATIONS = {
    "conv_general_dilated", "cumlogsumexp", "cumprod", "cumsum", "dot_general", "fft",
    "reduce_prod", "reduce_sum", "reduce_window_sum", "scatter-add", "triangular_solve",
}  # fmt: skip


def disable_fma_contraction[T](function: Callable[..., T]) -> Callable[..., T]:
    """Return `function` with every floating-point product rounded before it is used."""
    return functools.partial(rewrite_jaxpr, _insert_barriers, function)


@mark_opaque
def apply_fma_barrier(product: Array) -> Array:
    """Return `product` through a selection, which a compiler cannot contract into an FMA."""
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def has_float_accumulation(equation: JaxprEqn) -> bool:
    """Return whether an equation accumulates floats, in an order that batching could change."""
    return any(map(_is_float_accumulation, iterate_equations([equation])))


def _is_float_accumulation(equation: Any) -> bool:
    is_accumulation = equation.primitive.name in _ACCUMULATIONS
    return is_accumulation and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)


def _insert_barriers(
    equation: JaxprEqn, operands: list[Array], evaluate_default: Callable[[], list[Array]]
) -> list[Array]:
    if equation.primitive.name in _EXPANDED_PRIMITIVES:
        return [prevent_cpu_fusion(equation.primitive.bind(*prevent_cpu_fusion(operands)))]
    results = evaluate_default()
    if equation.primitive.name in _PRODUCTS and jnp.issubdtype(results[0].dtype, jnp.floating):
        return [apply_fma_barrier(results[0])]
    return results
