"""Sorting the draws of one scalar, for quantiles and rank normalization."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri


class SortedDraws(NamedTuple):
    """Draws in ascending order, with their flat indices in the original array and its shape."""

    values: Array
    indices: Array
    shape: tuple[int, ...]

    def compute_quantile(self, probability: float) -> Array:
        """Return the quantile, interpolated linearly."""
        index, fraction = divmod(probability * (self.values.size - 1), 1)
        low, high = self.values[int(index)], self.values[math.ceil(index + fraction)]
        return low + fraction * (high - low)

    def compute_normal_scores(self) -> Array:
        """Return Φ⁻¹((rank - ⅜) / (n + ¼)) in the original order. Ties get their mean rank."""
        return self._convert_counts_to_scores(*_count_smaller_and_larger(self.values))

    def compute_folded_normal_scores(self) -> Array:
        """Return the normal scores of |draw - median|, without a second sort."""
        offsets, size = self.values - self.compute_quantile(0.5), self.values.size
        below, above = _count_smaller_and_larger(offsets)
        # The same counts for the reflection of each offset about 0.
        below_negated = jnp.searchsorted(offsets, -offsets)
        is_negated_tied = offsets[below_negated] == -offsets
        above_negated = jnp.where(is_negated_tied, above[below_negated], size - below_negated)
        farther = jnp.where(offsets < 0, below + above_negated, above + below_negated)
        nearer = jnp.where(offsets < 0, above + below_negated, below + above_negated) - size
        return self._convert_counts_to_scores(jnp.maximum(nearer, 0), farther)

    def _convert_counts_to_scores(self, smaller_counts: Array, larger_counts: Array) -> Array:
        size = self.values.size
        tie_counts = (size - smaller_counts - larger_counts).astype(self.values.dtype)
        # Ranks are counted from the nearer end, so that those in both tails are exact as floats.
        ranks = jnp.minimum(smaller_counts, larger_counts) + (tie_counts + 1) / 2
        scores = ndtri((ranks - 3 / 8) / (size + 1 / 4)) * jnp.sign(larger_counts - smaller_counts)
        unsorted = jnp.zeros_like(scores).at[self.indices].set(scores, unique_indices=True)
        return unsorted.reshape(self.shape)


def _count_smaller_and_larger(ascending: Array) -> tuple[Array, Array]:
    """Return how many values are smaller than each value, and how many are larger."""
    indices = jnp.arange(ascending.size, dtype=jnp.int32)
    is_step = ascending[1:] != ascending[:-1]
    smaller = lax.cummax(jnp.where(jnp.append(True, is_step), indices, 0))
    larger = lax.cummax(jnp.where(jnp.append(is_step, True), indices[::-1], 0), reverse=True)
    return smaller, larger


def sort_draws(draws: Array) -> SortedDraws:
    """Sort finite draws of any shape."""
    # XLA sorts integers about twice as fast as floats, so sort integer keys with the same order.
    key_dtype = jnp.dtype(f"int{8 * draws.dtype.itemsize}")

    def flip_negatives(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(key_dtype).max, bits)

    keys = flip_negatives(lax.bitcast_convert_type(draws.ravel(), key_dtype))
    keys, indices = lax.sort_key_val(keys, jnp.arange(keys.size, dtype=jnp.int32), is_stable=False)
    values = lax.bitcast_convert_type(flip_negatives(keys), draws.dtype)
    return SortedDraws(values, indices, draws.shape)
