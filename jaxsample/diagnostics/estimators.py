"""The statistics of one scalar's (chain, draw) matrix.

Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), "Rank-normalization, folding, and
localization"; Margossian et al. (2024), "Nested R-hat".
"""

import math
from functools import cached_property

import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.errors import is_sentinel
from jaxsample.core.validation import as_floats
from jaxsample.diagnostics.outliers import ChainStatistics, SegmentMoments, count_segments
from jaxsample.diagnostics.precision import (
    count_excess_bits,
    detect_quantization,
    select_origin,
    subtract_origin,
)
from jaxsample.diagnostics.ranks import SortedDraws, sort_draws

MIN_DRAWS = 4
_TAIL_PROBABILITIES = (0.05, 0.95)


class ScalarDraws:
    """One scalar's draws. The statistics share one sort, and are NaN where they are undefined."""

    def __init__(self, draws: Array) -> None:
        self.is_finite = ~is_sentinel(draws).any()
        self.is_constant = (draws == draws[0, 0]).all()
        self.is_every_chain_constant = (draws == draws[:, :1]).all() & (draws.shape[1] > 1)
        self._dtype = draws.dtype
        values = as_floats(draws, "draws")
        self.origin = center = select_origin(values.ravel())
        if count_excess_bits(draws.dtype):
            values = jnp.where(is_sentinel(draws), jnp.nan, subtract_origin(draws, self.origin))
            center = jnp.zeros_like(center)
        self._draws = values
        # Scaled by a power of two and then shifted, so that squares neither overflow nor cancel.
        # XLA flushes subnormals to zero, so the scale and its reciprocal must both be normal.
        max_exponent = jnp.finfo(values.dtype).maxexp - 2
        exponent = jnp.clip(jnp.frexp(jnp.abs(values).max())[1], -max_exponent, max_exponent)
        self._scale = jnp.ldexp(jnp.ones((), values.dtype), exponent)
        self._scaled = values / self._scale - center / self._scale

    def compute_mean_offset(self) -> Array:
        """Return the mean minus `origin`. Their sum can need more digits than the dtype has."""
        return jnp.where(self.is_finite, self._scale * self._scaled.mean(axis=1).mean(), jnp.nan)

    def compute_sd(self) -> Array:
        squares = (self._scaled - self._scaled.mean(axis=1).mean()) ** 2
        return self._scale * jnp.sqrt(squares.sum(axis=1).sum() / (squares.size - 1))

    def compute_rhat(self) -> Array:
        folded = self._sorted.compute_folded_normal_scores()
        # Two-valued draws can fold to a constant, whose R-hat is NaN and is ignored.
        return self._mask_undefined(
            jnp.fmax(_compute_rhat(self._normal_scores), _compute_rhat(folded))
        )

    def compute_nested_rhat(self, num_superchains: int) -> Array:
        chain_count, length = self._scaled.shape
        if chain_count % num_superchains or chain_count * length == num_superchains:
            raise ValueError(
                f"num_superchains must divide the number of chains, {chain_count}, and leave more "
                f"than one draw in each superchain, but is {num_superchains}."
            )
        nested = self._scaled.reshape(num_superchains, -1, length)
        chain_means = nested.mean(axis=2)
        within = (
            _compute_variance(nested, axis=2).mean() + _compute_variance(chain_means, axis=1).mean()
        )
        return self._mask_undefined(jnp.sqrt(1 + chain_means.mean(axis=1).var(ddof=1) / within))

    def compute_ess_bulk(self) -> Array:
        return self._mask_undefined(_compute_ess(self._normal_scores))

    def compute_ess_tail(self) -> Array:
        sorted_draws = sort_draws(self._draws) if self._draws.shape[1] % 2 else self._sorted
        # Comparing with the draw just below the quantile is equivalent, and has no rounding error.
        indices = [math.floor(p * (self._draws.size - 1)) for p in _TAIL_PROBABILITIES]
        indicators = [_split_chains(self._draws) <= sorted_draws.values[index] for index in indices]
        sizes = (_compute_ess(indicator.astype(self._draws.dtype)) for indicator in indicators)
        return self._mask_undefined(jnp.minimum(*sizes))

    def compute_mcse(self) -> Array:
        return self._mask_undefined(
            self.compute_sd() / jnp.sqrt(_compute_ess(_split_chains(self._scaled)))
        )

    def compute_autocorrelation(self) -> Array:
        covariance = _compute_autocovariance(self._scaled)
        return self._mask_undefined(covariance / covariance[0])

    def compute_chain_statistics(self) -> ChainStatistics:
        segments = self._segment_halves(self._normal_scores)
        lengths = jnp.full(segments.shape[1], segments.shape[2])
        move_counts = (self._draws[:, 1:] != self._draws[:, :-1]).sum(axis=1)
        return ChainStatistics(lengths, self._moments, _compute_moments(segments), move_counts)

    def detect_quantization(self) -> Array:
        if not jnp.issubdtype(self._dtype, jnp.floating):
            return jnp.array(False)
        offsets, sds = self._moments
        means = self.origin + self._scale * offsets
        # A discrete variable that is stored as floats skips the floats between its values.
        ascending = self._sorted.values
        steps = jnp.diff(ascending)
        spacing = float(jnp.finfo(self._dtype).eps) * jnp.abs(ascending[1:])
        has_adjacent_floats = ((steps > 0) & (steps <= spacing)).any()
        is_quantized = detect_quantization(means, self._scale * sds, self._dtype)
        return is_quantized & (has_adjacent_floats | self.is_constant)

    @cached_property
    def _moments(self) -> SegmentMoments:
        return _compute_moments(self._segment_halves(_split_chains(self._scaled)))

    def _segment_halves(self, halves: Array) -> Array:
        """Return the result of `_split_chains` as (chain, segment, draw), without remainders."""
        chain_count, num_draws = self._draws.shape
        count = count_segments(chain_count, num_draws)
        length = num_draws // count
        segments = halves[:, : count // 2 * length].reshape(2, chain_count, count // 2, length)
        return segments.swapaxes(0, 1).reshape(chain_count, count, length)

    @cached_property
    def _sorted(self) -> SortedDraws:
        return sort_draws(_split_chains(self._draws))

    @cached_property
    def _normal_scores(self) -> Array:
        return self._sorted.compute_normal_scores()

    def _mask_undefined(self, statistic: Array) -> Array:
        is_defined = self.is_finite & ~self.is_constant & ~self.is_every_chain_constant
        return jnp.where(is_defined, statistic, jnp.nan)


def _split_chains(draws: Array) -> Array:
    """Split each chain into two. If its length is odd, omit the middle draw."""
    half = draws.shape[1] // 2
    return jnp.concatenate([draws[:, :half], draws[:, -half:]])


def _compute_moments(segments: Array) -> SegmentMoments:
    """Return the moments along the last axis. A constant segment has an sd of exactly 0."""
    offsets = segments - segments[..., :1]
    return SegmentMoments(segments[..., 0] + offsets.mean(axis=2), offsets.std(axis=2, ddof=1))


def _compute_variance(values: Array, axis: int) -> Array:
    return values.var(axis=axis, ddof=int(values.shape[axis] > 1))


def compute_rhat_from_moments(length: int | Array, means: Array, variances: Array) -> Array:
    """Return the classical R-hat of chains of `length` draws, with chains on the first axis."""
    between, within = means.var(axis=0, ddof=1), variances.mean(axis=0)
    return jnp.sqrt(between / within + (length - 1) / length)


def _compute_rhat(chains: Array) -> Array:
    return compute_rhat_from_moments(
        chains.shape[1], chains.mean(axis=1), chains.var(axis=1, ddof=1)
    )


def _compute_autocovariance(chains: Array) -> Array:
    """Return the mean over chains of each one's autocovariance, at every lag."""
    length = chains.shape[1]
    fft_size = 2 ** (2 * length - 1).bit_length()
    spectrum = jnp.fft.rfft(chains - chains.mean(axis=1, keepdims=True), fft_size)
    # The transform is linear, so average first and invert once.
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=0)
    return jnp.fft.irfft(power, fft_size)[:length] / length


def _compute_ess(chains: Array) -> Array:
    """Return the effective sample size, by Geyer's initial monotone sequence."""
    length, size = chains.shape[1], float(chains.size)
    covariance = _compute_autocovariance(chains)
    within = covariance[0] * length / (length - 1)
    pooled = covariance[0] + chains.mean(axis=1).var(ddof=1)
    correlation = (1 - (within - covariance) / pooled).at[0].set(1)

    pair_count = max((length - 1) // 2, 1)
    even = correlation[0 : 2 * pair_count : 2]
    pairs = even + correlation[1 : 2 * pair_count : 2]
    end = jnp.argmax((pairs <= 0).at[-1].set(True))
    pair_sum = jnp.where(jnp.arange(pair_count) < end, lax.cummin(pairs), 0).sum()
    # Half of the last pair reduces the variance of the estimate for antithetic chains.
    last_term = jnp.where((even[end] > 0) | (pairs[end] >= 0), even[end], 0)
    autocorrelation_time = jnp.maximum(2 * pair_sum + last_term - 1, 1 / math.log10(size))
    # A tail indicator of discrete draws can be constant; its ESS is then the number of draws.
    return jnp.where((chains == chains[0, 0]).all(), size, size / autocorrelation_time)
