"""Sums and small matrix products, unrolled so that a CPU vectorizes them."""

import functools
import itertools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.unrolling import MAX_UNROLLED_TERMS, multiply_terms, split_terms

MAX_MATRIX_COLUMNS = 4


def apply_matrix(matrix: Array, *parts: Array) -> Array:
    """Multiply `matrix` by each vector in the concatenation of `parts` along their last axis."""
    if matrix.shape[1] > MAX_MATRIX_COLUMNS:
        return jnp.inner(jnp.concatenate(parts, axis=-1), matrix, precision=lax.Precision.HIGHEST)
    return multiply_terms(
        [x for part in parts for x in split_terms(part, (-1,))], split_terms(matrix, (1,))
    )


def compute_partial_sums(
    compute_term: Callable[..., Array], *arrays: Array, term_count: int = 16
) -> list[Array]:
    """Return stacks of partial sums of `compute_term` over rows, which cover each row once.

    Each sum has at most `term_count` terms. XLA's CPU backend vectorizes an unrolled sum, but not a
    reduction into which its terms are fused.
    """
    divisible_count = len(arrays[0]) // term_count * term_count
    stacks = []
    for start, stop, count in (
        (0, divisible_count, term_count),
        (divisible_count, len(arrays[0]), len(arrays[0]) - divisible_count),
    ):
        if stop > start:
            size = (stop - start) // count
            parts = (
                [x[offset : offset + size] for x in arrays] for offset in range(start, stop, size)
            )
            stacks.append(
                functools.reduce(lax.add, (jax.vmap(compute_term)(*part) for part in parts))
            )
    return prevent_cpu_fusion(stacks) or [jax.vmap(compute_term)(*arrays)]


def sum_over_rows(
    compute_term: Callable[..., Array], *arrays: Array, term_count: int = 16
) -> Array:
    """Return the sum of `compute_term` over the rows of `arrays`."""
    return sum_stacks(compute_partial_sums(compute_term, *arrays, term_count=term_count))


def sum_stacks(stacks: Iterable[Array]) -> Array:
    """Return the sum of the rows of all `stacks`."""
    parts = (
        stack if 0 < len(stack) <= MAX_UNROLLED_TERMS else [stack.sum(axis=0)] for stack in stacks
    )
    return functools.reduce(lax.add, itertools.chain(*parts))


def sum_weighted_rows(weights: Array, rows: Array) -> Array:
    """Return `weights @ rows`, several times faster on a CPU."""
    return sum_over_rows(jnp.multiply, weights, rows)


def sum_outer_products(weights: Array, rows: Array) -> Array:
    """Return `weights.T @ rows`, for weights with a few columns."""
    return sum_over_rows(jnp.outer, weights, rows)
