"""Transform random words to variates by inverting each CDF. No argument checks."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsample.random.packed_bernoulli import WORD_BITS, unpack_bits
from jaxsample.random.special import evaluate_polynomial, negative_log
from jaxsample.random.streams import Stream
from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.rewriting import mark_opaque

Shape = tuple[int, ...]
RandomWords = tuple[Array, ...]
"""The bits of uniform variates u: two uint32 arrays for float64, upper first, and otherwise one."""

# Up to this many entries, selecting among them is faster than a gather.
_MAX_SELECT_SIZE = 16

# Minimax fits, highest power first.
# √2·erfinv(v)/v as a ratio in w = -log(1 - v²) for w ≤ 21.6, relative error 1e-8:
_QUANTILE_NUMERATOR = (
    1.91614101e-07, 5.93779018e-05, 0.00113837584, 0.0125251985, 0.0910108051,
    0.447453447, 1.25331413,
)  # fmt: skip
_QUANTILE_DENOMINATOR = (
    3.74405998e-06, 0.000248592611, 0.00231206655, 0.0346577514, 0.0952165258, 1.0,
)  # fmt: skip
# The same for float64, where w ≤ 44, relative error 6e-17:
_DOUBLE_NUMERATOR = (
    5.450928426256406e-20, 1.227897485553366e-16, 3.042379724252223e-14, 1.8515448636616823e-12,
    4.8297408605145775e-11, 1.3200422680099442e-09, 2.6641659642475343e-08,
    4.465154660711051e-07, 6.275072005280678e-06, 7.291363952894194e-05, 0.0006917427938873652,
    0.00531460627493726, 0.032662891641023886, 0.1545706961165247, 0.5302952580506433,
    1.2533141373155003,
)  # fmt: skip
_DOUBLE_DENOMINATOR = (
    2.710464610745929e-18, 1.6768066925702318e-15, 1.9761648158773194e-13,
    7.159142232071692e-12, 1.8298707452152438e-10, 4.55448570557494e-09, 8.135649001236012e-08,
    1.252501284374255e-06, 1.6766998064281075e-05, 0.0001620011204937091, 0.0016258161219112317,
    0.008774363226538342, 0.06806536384178057, 0.16131501126643732, 1.0,
)  # fmt: skip


def draw_uniform_words(stream: Stream, shape: Shape, dtype: DTypeLike) -> RandomWords:
    """Return the random words for uniform variates of `shape` and `dtype`."""
    if dtype != jnp.float64:
        return (stream.draw_words(shape),)
    upper, lower = stream.draw_double_words((math.prod(shape),))
    # Materialized so that the consumer is one flat loop, and as one array so that each block is
    # computed once.
    joined = prevent_cpu_fusion(upper.astype(jnp.uint64) << 32 | lower).reshape(shape)
    return (joined >> 32).astype(jnp.uint32), joined.astype(jnp.uint32)


def standard_uniform(stream: Stream, shape: Shape, dtype: DTypeLike) -> Array:
    """Return draws from the open interval (0, 1), in float32 or float64."""
    return uniform_quantile(draw_uniform_words(stream, shape, dtype))


def uniform_quantile(words: RandomWords) -> Array:
    """Return u, which is strictly between 0 and 1."""
    u, _ = to_uniform_and_complement(words)
    return jnp.minimum(u, 1 - jnp.finfo(u.dtype).epsneg)


def draw_uniform(stream: Stream, shape: Shape, low: Array, high: Array) -> Array:
    """Return draws from [low, high), in the dtype of the bounds."""
    u = standard_uniform(stream, shape, low.dtype)
    u = prevent_underflow(u, low.dtype)
    draws = (low + u * (high.astype(u.dtype) - low)).astype(low.dtype)
    # Rounding can reach the upper bound. The correction is a constant for derivatives.
    fixed_low, fixed_high = lax.stop_gradient((low, high))
    return jnp.minimum(draws, high - (fixed_high - jnp.nextafter(fixed_high, fixed_low)))


def prevent_underflow(draws: Array, dtype: DTypeLike) -> Array:
    """Clip `draws`, which are at least 2⁻⁶⁵, so that a cast to `dtype` does not give 0."""
    smallest = float(jnp.finfo(dtype).smallest_subnormal)
    return jnp.maximum(draws, smallest) if smallest > 2.0**-65 else draws


def standard_exponential(stream: Stream, shape: Shape, dtype: DTypeLike) -> Array:
    """Return positive Exponential(1) draws, in float32 or float64."""
    return exponential_quantile(draw_uniform_words(stream, shape, dtype))


def exponential_quantile(words: RandomWords) -> Array:
    """Return -log(u)."""
    u, complement = to_uniform_and_complement(words)
    # Near 1, `u` is rounded. `complement` has the low-order bits that correct it.
    return jnp.where(u > 0.5, (u - 1) + complement, 0) - jnp.log(u)


def standard_normal(stream: Stream, shape: Shape, dtype: DTypeLike) -> Array:
    """Return N(0, 1) draws, in float32 or float64."""
    return normal_quantile(draw_uniform_words(stream, shape, dtype))


@mark_opaque
def normal_quantile(words: RandomWords) -> Array:
    """Return Φ⁻¹(u), several times faster than `lax.erf_inv`."""
    if len(words) == 2:
        u, complement = to_uniform_and_complement(words)
        return central_normal_quantile(u - complement, negative_log(4 * u * complement))
    # Signed words convert to floats in one instruction.
    signed = lax.bitcast_convert_type(words[0], jnp.int32)
    v = 2 * _to_bin_midpoint(signed ^ jnp.int32(-(2**31)))
    # 1 - v² is computed from the smaller tail, 1 - |v|, which is precise for extreme words.
    tail = 2 * _to_bin_midpoint(signed ^ (signed >> 31))
    return central_normal_quantile(v, negative_log(tail * (2 - tail)))


def central_normal_quantile(v: Array, w: Array) -> Array:
    """Return √2·erfinv(v), given w = -log(1 - v²) ≤ 21.6, or 44 in float64."""
    if v.dtype == jnp.float64:
        return (
            v
            * evaluate_polynomial(_DOUBLE_NUMERATOR, w)
            / evaluate_polynomial(_DOUBLE_DENOMINATOR, w)
        )
    return (
        v
        * evaluate_polynomial(_QUANTILE_NUMERATOR, w)
        / evaluate_polynomial(_QUANTILE_DENOMINATOR, w)
    )


def to_logistic_bernoulli(words: Array, logits: Array) -> Array:
    """Return True with probability σ(logit), to within 2⁻³², from one random word each."""
    signed = lax.bitcast_convert_type(words, jnp.int32)
    # With twice the probability of the rarer outcome, draw a fair bit. Otherwise, take the mode.
    is_fair_draw = _to_bin_midpoint(signed ^ (signed >> 31)) * (1 + jnp.exp(jnp.abs(logits))) <= 1
    return jnp.where(is_fair_draw, signed < 0, logits > 0)


def logistic_quantile(words: Array) -> Array:
    """Return log(u / (1 - u)), never zero: a logit exceeds it with probability σ(logit)."""
    signed = lax.bitcast_convert_type(words, jnp.int32)
    tail = _to_bin_midpoint(signed ^ (signed >> 31))
    magnitude = jnp.maximum(negative_log(tail / (1 - tail)), 2.0**-32)
    return jnp.where(signed < 0, -magnitude, magnitude)


@mark_opaque
def to_small_categorical(words: Array, scores: Array, beta: Array) -> Array:
    """Return indices into the first axis with p ∝ exp(β · score), from one random word each.

    The mode is last in the cumulative sum, so that rare categories map to small uniforms, which
    have full precision.
    """

    def fold_categories(step: Callable[..., Any], carry: Any) -> Any:
        items = jnp.arange(len(scores), dtype=jnp.int32), scores
        return lax.scan(lambda c, x: (step(c, *x), None), carry, items, unroll=_MAX_SELECT_SIZE)[0]

    def find_mode(best: tuple[Array, Array], index: Array, score: Array) -> tuple[Array, Array]:
        return jnp.where(score > best[1], index, best[0]), jnp.maximum(score, best[1])

    def compute_weight(index: Array, score: Array) -> Array:
        return jnp.where(
            (index == mode) | (score == -jnp.inf), 0, jnp.exp(beta * (score - max_score))
        )

    def subtract_weight(
        carry: tuple[Array, Array], index: Array, score: Array
    ) -> tuple[Array, Array]:
        category, remaining = carry
        next_remaining = remaining - compute_weight(index, score)
        return jnp.where((remaining >= 0) & (next_remaining < 0), index, category), next_remaining

    mode, max_score = fold_categories(find_mode, (jnp.zeros(words.shape, jnp.int32), scores[0]))
    total = fold_categories(
        lambda total, *item: total + compute_weight(*item), jnp.ones_like(max_score)
    )
    return fold_categories(subtract_weight, (mode, _to_bin_midpoint(words, scores.dtype) * total))[
        0
    ]


def draw_fair_bits(stream: Stream, size: int) -> Array:
    """Return Booleans that are each true with probability ½."""
    return unpack_bits(stream.draw_words((math.ceil(size / WORD_BITS),)), size)


def draw_bernoulli(
    stream: Stream, shape: Shape, p: Array, complement: Array | None = None
) -> Array:
    """Return True with probability `p`, to within 2⁻⁶⁴; False where `p` is NaN.

    `complement` is 1 - p, for a `p` near 1 that was rounded.
    """
    upper, lower = stream.draw_double_words(shape)
    if complement is None:
        return _is_below(upper, lower, p)
    return jnp.where(p > 0.5, ~_is_below(~upper, ~lower, complement), _is_below(upper, lower, p))


def _is_below(upper: Array, lower: Array, p: Array) -> Array:
    """Return whether the 64-bit binary fraction 0.(upper)(lower) is less than `p`."""
    scaled = p * 2.0**32
    integer_part = jnp.floor(scaled)
    upper_limit = integer_part.astype(jnp.uint32)
    lower_limit = ((scaled - integer_part) * 2.0**32).astype(jnp.uint32)
    is_below = (upper < upper_limit) | ((upper == upper_limit) & (lower < lower_limit))
    return (p > 0) & (is_below | (p >= 1))


def draw_categorical(stream: Stream, shape: Shape, logits: Array) -> tuple[Array, Array]:
    """Return indices into the last axis of `logits`, and whether each row of it is valid.

    It descends a binary tree of partial sums. Unlike a cumulative sum, this preserves the relative
    accuracy of every probability, and unlike the Gumbel-max method it needs only log₂(n) draws.
    """
    max_logit = logits.max(axis=-1, keepdims=True)
    depth = (logits.shape[-1] - 1).bit_length()
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, 2**depth - logits.shape[-1])]
    weights = jnp.pad(jnp.exp(logits - max_logit), padding)
    levels = []
    for _ in range(depth):
        half = weights.shape[-1] // 2
        left, right = weights[..., :half], weights[..., half:]
        weights = left + right
        # Store the smaller child's fraction, which has full precision. The sign identifies the
        # child.
        levels.append(jnp.where(right < left, right, -left) / weights)

    index = jnp.zeros(shape, jnp.int32)
    for level, signed_fractions in enumerate(reversed(levels)):
        signed_fraction = take_last_axis(signed_fractions, index)
        is_rarer_child = draw_bernoulli(stream.fold_in(level), shape, jnp.abs(signed_fraction))
        index = prevent_cpu_fusion(
            index + ((is_rarer_child ^ jnp.signbit(signed_fraction)).astype(jnp.int32) << level)
        )
    return index, jnp.isfinite(max_logit[..., 0]) & ~jnp.isnan(weights[..., 0])


def draw_permutation(stream: Stream, size: int) -> Array:
    """Return 0, …, size - 1 in a random order."""
    return lax.sort((*stream.draw_double_words((size,)), jnp.arange(size)), num_keys=2)[2]


def take_last_axis(table: Array, index: Array) -> Array:
    """Return `table[..., index]` elementwise. The leading axes broadcast with `index`."""
    if (size := table.shape[-1]) <= _MAX_SELECT_SIZE:
        entries = [
            table[..., entry_index % size] for entry_index in range(2 ** (size - 1).bit_length())
        ]
        while len(entries) > 1:
            half = len(entries) // 2
            pairs = zip(entries[:half], entries[half:], strict=True)
            entries = [jnp.where(index & half, high, low) for low, high in pairs]
        return entries[0]
    table = jnp.expand_dims(table, range(index.ndim + 1 - table.ndim))
    return jnp.take_along_axis(table, index[..., None], axis=-1, mode="promise_in_bounds")[..., 0]


def to_uniform_and_complement(words: RandomWords) -> tuple[Array, Array]:
    """Return u and 1 - u, each to full relative precision and never 0."""

    def to_fraction(upper: Array, lower: Array | None = None) -> Array:
        if lower is None:
            return _to_bin_midpoint(upper)
        return (upper.astype(jnp.float64) + _to_bin_midpoint(lower, jnp.float64)) * 2.0**-32

    return to_fraction(*words), to_fraction(*(~word for word in words))


def _to_bin_midpoint(words: Array, dtype: DTypeLike = jnp.float32) -> Array:
    return words.astype(dtype) * 2.0**-32 + 2.0**-33
