"""Reshaping of a tile of packed words, so that it vectorizes on a CPU for any chain count."""

import math

import jax.numpy as jnp
from jax import Array

from jaxsample.tracing.compilation import prevent_cpu_fusion

_VECTOR_WIDTH = 16


class WordGrid:
    """A tile's (row, word) plane, with rows merged until the last axis fills SIMD vectors."""

    def __init__(self, row_count: int, word_count: int) -> None:
        self.shape = row_count, word_count
        self.merged_rows = (
            math.gcd(row_count, 4 * _VECTOR_WIDTH // math.gcd(word_count, _VECTOR_WIDTH))
            if word_count % _VECTOR_WIDTH
            else 1
        )

    def to_grid(self, array: Array) -> Array:
        """Reshape to the grid an array whose last axes are (row, word) or (row, 1)."""
        if self.merged_rows == 1:
            return prevent_cpu_fusion(array)
        leading = array.shape[:-2]
        full = prevent_cpu_fusion(jnp.broadcast_to(array, leading + self.shape))
        return prevent_cpu_fusion(full.reshape(*leading, -1, self.merged_rows * self.shape[1]))

    def tile_words(self, array: Array) -> Array:
        """Tile along the grid's last axis an array whose last axis is (word,) or broadcasts."""
        return (
            prevent_cpu_fusion(jnp.tile(array, self.merged_rows))
            if math.prod(array.shape[-1:]) > 1
            else array
        )

    def from_grid(self, array: Array) -> Array:
        """Invert `to_grid`."""
        return array if self.merged_rows == 1 else prevent_cpu_fusion(array).reshape(self.shape)
