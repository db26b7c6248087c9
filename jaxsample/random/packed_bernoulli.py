"""Bit-sliced Bernoulli sampling: 32 independent draws in the lanes of one word.

Each lane reads fair bits up to the first 1. If that is the n-th bit, the draw is the n-th binary
digit pₙ of p, so it is 1 with probability Σ 2⁻ⁿ pₙ = p. The first `PARALLEL_BITS` bits come from
whole words, one bit for each lane. The rare lanes that have read only zeros then continue serially
from one shared word. A lane that would exceed `MAX_SERIAL_LANES` or exhaust that word draws 0,
which lowers its probability by less than 2⁻³².
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.random.streams import Stream

WORD_BITS = 32
ALL_ONES = np.uint32(2**32 - 1)
PARALLEL_BITS, MAX_SERIAL_LANES = 7, 7


class ProbabilityBits(NamedTuple):
    """The binary digits of probabilities below 1."""

    masks: Array
    """(probability, digit, word): one bit for each lane, or one word that all lanes share."""
    trailing_bits: Array | None
    """(probability,): the next 32 digits, if all lanes share them."""


def to_probability_bits(p: Array) -> ProbabilityBits:
    """Expand probabilities with shape (probability,) or (probability, lane) into binary digits."""
    count = PARALLEL_BITS + WORD_BITS * (p.ndim > 1)
    scaled = p.reshape(len(p), 1, -1) * np.ldexp(np.ones((count, 1), p.dtype), np.c_[1 : count + 1])
    digits = jnp.floor(scaled) > 2 * jnp.floor(scaled / 2)
    if p.ndim > 1:
        return ProbabilityBits(pack_bits(digits), None)
    last = scaled[:, -1, 0]
    return ProbabilityBits(
        to_word_mask(digits), ((last - jnp.floor(last)) * 2.0**32).astype(jnp.uint32)
    )


def sample_packed_bernoulli(
    stream: Stream, counter: Array, probabilities: ProbabilityBits
) -> tuple[Array, list[Array]]:
    """Return a word of fair bits, and a word of Bernoulli draws for each probability.

    The results share random bits, so use only one of them in each lane. This reads the block at
    `counter` from each of the streams `stream.for_chain(0)` to `stream.for_chain(3)`.
    """
    masks, trailing_bits = probabilities
    *words, shared_word = (
        word
        for index in range((PARALLEL_BITS + 1) // 2)
        for word in stream.for_chain(jnp.uint32(index)).draw_block(counter)
    )
    undecided, stopped_at = jnp.full_like(shared_word, ALL_ONES), []
    for word in words:
        stopped_at.append(undecided & word)
        undecided &= ~word

    serial_reads = list(_read_serially(undecided, shared_word))
    if trailing_bits is None:
        resolved = _reduce_or(jnp.where(zeros < WORD_BITS, lane, 0) for lane, zeros in serial_reads)
        depth_bits = [
            _reduce_or(jnp.where(zeros & 1 << digit, lane, 0) for lane, zeros in serial_reads)
            for digit in range(WORD_BITS.bit_length() - 1)
        ]
        serial_draws = [
            resolved & look_up_bits(depth_bits, jnp.unstack(mask[PARALLEL_BITS:])) for mask in masks
        ]
    else:
        digit_masks = [(lane, np.uint32(2**31) >> zeros) for lane, zeros in serial_reads]
        serial_draws = [
            _reduce_or(jnp.where(bits & digit_mask, lane, 0) for lane, digit_mask in digit_masks)
            for bits in trailing_bits
        ]
    return words[0], [
        draws | _reduce_or(lanes & mask[n] for n, lanes in enumerate(stopped_at))
        for mask, draws in zip(masks, serial_draws, strict=True)
    ]


def _read_serially(undecided: Array, shared_word: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the mask of the lowest undecided lane, and the count of zeros that it reads."""
    for _ in range(MAX_SERIAL_LANES):
        lane, zeros = undecided & -undecided, lax.clz(shared_word)
        yield lane, zeros
        undecided, shared_word = undecided ^ lane, shared_word << zeros << 1


def look_up_bits(index_bits: Sequence[Array], table: Sequence[Array]) -> Array:
    """Return `table[index]` in each lane, given the index's bits, least significant first."""
    for digit in index_bits:
        pairs = [table[start : start + 2] for start in range(0, len(table), 2)]
        table = [
            select_bits(digit, pair[1], pair[0]) if len(pair) > 1 else pair[0] for pair in pairs
        ]
    return table[0]


def select_bits(mask: Array, on_true: Array, on_false: Array) -> Array:
    """Return the bits of `on_true` where `mask` is set, and those of `on_false` elsewhere."""
    return on_false ^ (mask & (on_true ^ on_false))


def to_word_mask(condition: Array) -> Array:
    """Return words that are all ones where `condition` is True, and zero elsewhere."""
    return jnp.where(condition, ALL_ONES, np.uint32(0))


def pack_bits(bits: Array) -> Array:
    """Pack each 32 Booleans along the last axis into a word, least significant bit first."""
    *leading, count = bits.shape
    lanes = min(count, WORD_BITS)
    padded = jnp.pad(bits, [(0, 0)] * len(leading) + [(0, -count % lanes)])
    shifted = padded.reshape(*leading, -(-count // lanes), lanes) * make_lane_masks(lanes)
    return shifted.sum(axis=-1, dtype=jnp.uint32)


def unpack_bits(words: Array, count: int) -> Array:
    """Invert `pack_bits`, for a last axis of `count` Booleans."""
    bits = (words[..., None] & make_lane_masks(min(count, WORD_BITS))) != 0
    return lax.collapse(bits, -2)[..., :count]


def make_lane_masks(count: int) -> Array:
    """Return the single-bit words 1, 2, 4, … of the first `count` lanes."""
    return np.uint32(1) << jnp.arange(count, dtype=jnp.uint32)


def _reduce_or(words: Iterator[Array]) -> Array:
    return functools.reduce(operator.or_, words)
