"""Bit-sliced integer arithmetic on the 32 lanes of a word, with one chain in each lane.

A bit-sliced integer is a list of words, the *bit planes*, with the least significant first.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.numerics.reductions import compute_partial_sums, sum_stacks
from jaxsample.random.packed_bernoulli import WORD_BITS, to_word_mask
from jaxsample.tracing.compilation import prevent_cpu_fusion

# The largest count that a nibble holds.
_MAX_NIBBLE = 15
_NIBBLES_IN_BYTE = 255 // _MAX_NIBBLE


def add_columns(columns: Sequence[Sequence[Array]], bit_count: int) -> list[Array]:
    """Return the lowest `bit_count` planes of a sum. Words in `columns[n]` have weight 2ⁿ."""
    result: list[Array] = []
    carries: list[Array] = []
    for bit_index in range(bit_count):
        addends, carries = [*(columns[bit_index] if bit_index < len(columns) else ()), *carries], []
        while len(addends) > 1:
            a, b, *c = addends[:3]
            half_sum = a ^ b
            carries.append(a & b | half_sum & c[0] if c else a & b)
            addends = [*addends[3:], half_sum ^ c[0] if c else half_sum]
        result.append(addends[0] if addends else jnp.uint32(0))
    return result


def to_bit_planes(integers: Array, bit_count: int) -> list[Array]:
    """Return the bit planes of non-negative `integers`, with the same value in every lane."""
    return [to_word_mask(integers >> bit_index & 1) for bit_index in range(bit_count)]


def get_lane_indices(num_chains: int) -> Array:
    """Return the lanes in use as a (4, 8, 1) array or part of it, with lane 4j + i at [i, j]."""
    lanes = np.arange(min(num_chains, 4))[:, None] + np.arange(0, min(num_chains, WORD_BITS), 4)
    return jnp.asarray(lanes[..., None].astype(np.uint32))


def mask_by_weight_bits(words: Array, weights: Array, bit_count: int) -> list[Array]:
    """Return, for each bit of |weights|, the lanes of each row in which that bit is counted.

    `count_ones` of the result is Σ weight · bit, minus the sum of the negative weights.
    """
    signed = words ^ to_word_mask(weights < 0)[..., None]
    return [signed & mask[..., None] for mask in to_bit_planes(abs(weights), bit_count)]


def count_ones(planes: Sequence[Array], lanes: Array) -> Array:
    """Count the set bits of each lane over the first axis, with weight 2ⁿ in `planes[n]`.

    The result has the first two axes of `lanes` before the last axis.
    """

    def extract_nibbles(words: Array) -> Array:
        return words[..., None, None, :] >> lanes[:, :1] & np.uint32(0x11111111)

    def widen_nibbles(nibbles: Array) -> list[Array]:
        if len(nibbles) < 2 * _NIBBLES_IN_BYTE or lanes.size < WORD_BITS:
            return [(nibbles >> lanes[:1]).astype(jnp.int32) & _MAX_NIBBLE]
        # With many rows, accumulate the nibbles in bytes before widening to 32 bits.
        stacks = compute_partial_sums(
            lambda x: x >> lanes[:1, :2] & np.uint32(0x0F0F0F0F),
            nibbles,
            term_count=_NIBBLES_IN_BYTE,
        )
        shifts = lanes[0, ::2, None]
        counts = ((x[..., None, :, :] >> shifts).astype(jnp.int32) & 255 for x in stacks)
        return [lax.collapse(x, -3, -1) for x in counts]

    counts = jnp.int32(0)
    for bit_index, words in enumerate(planes):
        nibbles = compute_partial_sums(
            extract_nibbles, prevent_cpu_fusion(words), term_count=_MAX_NIBBLE
        )
        counts += (
            sum_stacks(wide for stack in nibbles for wide in widen_nibbles(stack)) << bit_index
        )
    return counts
