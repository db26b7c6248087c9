"""Stream compaction: find the indices of the true entries of a long mask.

A cumulative sum and a scatter over the whole mask would cost more than drawing the candidates. With
the mask packed into 32-bit words, the cost is proportional to the number of true entries.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.pytree import PyTree, select_tree
from jaxsample.tracing.compilation import dispatch_by_platform, prevent_cpu_fusion

WORD_BITS = 32


class MaskIndex(NamedTuple):
    """A select index over a packed mask. The order of the ranks depends only on the mask."""

    words: Array
    cumulative_counts: Array

    @staticmethod
    def from_mask(mask: Array) -> MaskIndex:
        """Pack a mask whose length is a multiple of `WORD_BITS`."""
        rows = mask.reshape(WORD_BITS, -1)
        bits = (jnp.where(rows[bit], jnp.uint32(1 << bit), 0) for bit in range(WORD_BITS))
        words = functools.reduce(operator.or_, bits)
        counts = lax.population_count(words).astype(jnp.int32)
        return MaskIndex(words, jnp.cumsum(counts, dtype=jnp.int32))

    @property
    def true_count(self) -> Array:
        return self.cumulative_counts[-1]

    def find_indices(self, ranks: Array) -> Array:
        """Return the mask index of the true entry with each of the consecutive `ranks`."""
        words, cumulative_counts = self
        # A histogram of the ranks at which words end is faster than a binary search.
        ends = jnp.zeros_like(ranks).at[cumulative_counts - ranks[0]]
        end_counts = ends.add(1, mode="drop", wrap_negative_indices=False)
        preceding_words = (cumulative_counts < ranks[0]).sum(dtype=jnp.int32) + jnp.cumsum(
            end_counts
        )
        word_index = preceding_words.clip(max=len(words) - 1)
        bit_index = _find_set_bit(words[word_index], cumulative_counts[word_index] - 1 - ranks)
        return prevent_cpu_fusion(bit_index * len(words) + word_index)


def append_accepted(
    buffer: PyTree, filled_count: Array, points: PyTree, is_accepted: Array
) -> tuple[PyTree, Array]:
    """Copy accepted `points` to `buffer[filled_count:]`, up to its capacity.

    The length of `is_accepted` is a multiple of `WORD_BITS`. Returns the buffer, and the number of
    accepted points including those that did not fit.
    """
    capacity = len(jax.tree.leaves(buffer)[0])
    mask_index = MaskIndex.from_mask(is_accepted)
    copy_count = jnp.minimum(mask_index.true_count, capacity - filled_count)

    def copy_windows(size: int, buffer: PyTree) -> PyTree:
        width = min(capacity, max(size, 16))

        def copy_window(window_index: Array, buffer: PyTree) -> PyTree:
            # The last window may overlap slots that are already filled, and preserves them.
            start = jnp.minimum(filled_count + window_index * width, capacity - width)
            ranks = start - filled_count + jnp.arange(width, dtype=jnp.int32)
            source_indices = mask_index.find_indices(ranks)

            def update_leaf(stored: Array, proposed: Array) -> Array:
                old = lax.dynamic_slice_in_dim(stored, start, width)
                new = select_tree(ranks >= 0, proposed.at[source_indices].get(mode="clip"), old)
                return lax.dynamic_update_slice_in_dim(stored, new, start, 0)

            return jax.tree.map(update_leaf, buffer, points)

        return lax.fori_loop(jnp.int32(0), -(-copy_count // width), copy_window, buffer)

    # On a CPU the cost is per slot of a window, and on an accelerator per window.
    narrow, wide = (functools.partial(copy_windows, len(is_accepted) // n) for n in (128, 4))
    return dispatch_by_platform(buffer, cpu=narrow, accelerator=wide), mask_index.true_count


def _find_set_bit(words: Array, skip_count: Array) -> Array:
    """Return the position of each word's highest set bit, after skipping `skip_count` of them."""
    position = jnp.zeros_like(words)
    for stride in (16, 8, 4, 2, 1):
        count_above = lax.population_count(words >> (position + stride)).astype(jnp.int32)
        position = jnp.where(count_above > skip_count, position + stride, position)
    return position.astype(jnp.int32)
