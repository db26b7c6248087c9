"""Chunked float32 scatter sums, which bound the accumulated rounding error.

A scatter adds its updates sequentially, so a sum of a million terms is wrong in its third digit.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

_TERMS_PER_CHUNK = 256


def is_long_scatter_sum(equation: Any) -> bool:
    """Return whether an equation adds many float32 updates to each element, on average."""
    if equation.primitive.name != "scatter-add":
        return False
    table, _, updates = (atom.aval for atom in equation.invars)
    return table.dtype == jnp.float32 and updates.size > 4 * _TERMS_PER_CHUNK * table.size > 0


def scatter_add_in_chunks(equation: Any, table: Array, indices: Array, updates: Array) -> Array:
    """Return the result of a `scatter-add` equation, with a separate table for each chunk."""
    axes, shape = equation.params["dimension_numbers"], (*indices.shape[:-1], 1)
    chunk_count = updates.size // (_TERMS_PER_CHUNK * table.size)
    positions = lax.iota(jnp.int32, math.prod(shape)).reshape(shape)
    chunk_indices = positions // math.ceil(positions.size / chunk_count)

    def shift_axes(dimensions: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis + 1 for axis in dimensions)

    chunked_axes = axes._replace(
        inserted_window_dims=(0, *shift_axes(axes.inserted_window_dims)),
        scatter_dims_to_operand_dims=(0, *shift_axes(axes.scatter_dims_to_operand_dims)),
        operand_batching_dims=shift_axes(axes.operand_batching_dims),
    )
    partial_sums = lax.scatter_add(
        jnp.zeros((chunk_count, *table.shape), table.dtype),
        jnp.concatenate([chunk_indices, indices], axis=-1),
        updates,
        chunked_axes,
        mode=equation.params["mode"],
    )
    return table + partial_sums.sum(axis=0)
