"""Detection of the few chains that differ from the rest, which R-hat averages away.

Chains are independent replicates, so the other chains are each chain's null distribution. The
tests read only the means and sds of segments of the chains, which streaming runs have too.
"""

import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample.diagnostics.gaps import find_scores_above_gap, find_separated_groups

FALSE_ALARM_RATE = 0.01
"""The nominal probability that the summary of a correct sampler has any outlier chain."""

_MAX_SEGMENTS = 8
# From this many chains on, their halves are a large enough sample.
_LARGE_CHAIN_COUNT = 64
# m effective draws are all unusual with probability exp(-O(m)), so a score's tail has a scale of at
# least a constant over m. The constants are calibrated on heavy tails and on two-valued draws.
_DISTANCE_SCALE, _SPREAD_SCALE = 1.25, 2.0
_MIN_SEGMENT_ESS = 4
_MAX_LOG_SD_RATIO, _MIN_STABLE_FRACTION = 1.0, 0.85
_MIN_SD_RATIO = 1.5
# The fraction of the pooled variance above which a long excursion is reported, and a short one.
_MIN_EXCURSION_ESS, _MIN_EXCURSION_FRACTION, _MIN_SPIKE_FRACTION = 8, 0.5, 0.999
_NORMAL_MAD = 0.6745
_CHAIN_SCALARS_PER_CHUNK = 2**18


class OutlierKind(enum.IntEnum):
    NONE = 0
    CONSTANT = 1
    DISTANT = 2
    LARGE_SPREAD = 3
    SMALL_SPREAD = 4


class SegmentMoments(NamedTuple):
    """The moments of each chain's segments, shaped (chain, segment, ...), about a common origin."""

    means: Any
    sds: Any


class ChainStatistics(NamedTuple):
    """The inputs of the tests for one variable. Streaming runs have only the first two."""

    lengths: Any
    """(segment, ...): the number of draws in each segment, the same for all scalars."""
    moments: SegmentMoments
    rank_moments: SegmentMoments | None = None
    """The moments of the normal scores."""
    move_counts: Any = None
    """(chain, ...): the number of draws that differ from the previous draw."""


def count_segments(chain_count: int, num_draws: int) -> int:
    """Return the even number of segments, of at least two draws, into which to split each chain."""
    return 2 if chain_count >= _LARGE_CHAIN_COUNT else min(_MAX_SEGMENTS, num_draws // 4 * 2)


def classify_chains(statistics: ChainStatistics, scalar_count: int) -> np.ndarray:
    """Return the `OutlierKind` of each chain of one variable, with shape (scalar, chain).

    Args:
        statistics: NumPy arrays. A scalar with a non-finite mean has no outliers.
        scalar_count: The number of scalars in the whole summary, which share `FALSE_ALARM_RATE`.
    """
    chain_count, _, *shape = statistics.moments.means.shape
    size = math.prod(shape)
    columns = jax.tree.map(
        lambda x: np.moveaxis(x.reshape(*x.shape[: x.ndim - len(shape)], size), -1, 0), statistics
    )
    kinds = np.zeros((size, chain_count), np.int8)
    chunk_size = max(_CHAIN_SCALARS_PER_CHUNK // chain_count, 1)
    for start in range(0, size, chunk_size):
        rows = slice(start, start + chunk_size)
        chunk = jax.tree.map(lambda x, rows=rows: x[rows].astype(float, order="C"), columns)
        # Division by a zero spread gives NaN, which excludes a score from its test.
        with np.errstate(all="ignore"):
            kinds[rows] = _OutlierTests(chunk).classify_chains(FALSE_ALARM_RATE / scalar_count)
    return kinds


class _GapTest(NamedTuple):
    kind: OutlierKind
    scores: np.ndarray
    """(scalar, chain, segment), with an upper tail that is at most exponential."""
    min_scales: np.ndarray


class _OutlierTests:
    """The outlier tests for a chunk of scalars. Arrays have shape (scalar, chain, segment)."""

    def __init__(self, statistics: ChainStatistics) -> None:
        lengths = statistics.lengths[0]
        # An interrupted run ends in a partial segment and in empty ones.
        segment_count = np.count_nonzero(2 * lengths > lengths.max())
        self.num_draws, self.move_counts = lengths[:segment_count].sum(), statistics.move_counts
        self.moment_sets = [
            SegmentMoments(moments.means[..., :segment_count], moments.sds[..., :segment_count])
            for moments in (statistics.moments, statistics.rank_moments)
            if moments is not None
        ]

    def classify_chains(self, rate: float) -> np.ndarray:
        gap_tests = list(self._generate_gap_tests())
        rate /= len(gap_tests) + 2
        segments = _merge_segments(self.moment_sets[-1], _MAX_SEGMENTS)
        typical_sds = np.sort(segments.sds)[..., (segments.sds.shape[2] - 1) // 2]
        is_typically_wide = typical_sds > _MIN_SD_RATIO * _compute_median(typical_sds)

        kinds = np.zeros(typical_sds.shape, np.int8)
        for kind, scores, min_scales in gap_tests:
            # The outliers of earlier tests must not mask those of this one.
            remaining = np.where(kinds[..., None] == OutlierKind.NONE, scores, np.nan)
            is_extreme = find_scores_above_gap(remaining.reshape(len(kinds), -1), rate, min_scales)
            is_extreme = is_extreme.reshape(scores.shape)
            is_outlier = is_extreme.any(axis=2)
            if kind == OutlierKind.LARGE_SPREAD:
                # A rare, large value also increases an sd, but usually in one half of a chain.
                is_persistent = is_extreme.all(axis=2) & is_typically_wide
                is_majority = 2 * is_persistent.sum(axis=1) > is_outlier.sum(axis=1)
                is_dominant = self._dominates_variance(is_extreme)
                is_outlier = (is_persistent & is_majority[:, None]) | is_dominant
            kinds[is_outlier] = kind

        if kinds.shape[1] < _LARGE_CHAIN_COUNT:
            # Too few scores to estimate a tail from, but each chain has more segments.
            is_eligible = (kinds == OutlierKind.NONE) & self._check_independence(segments)[:, None]
            is_narrow, is_wide = find_separated_groups(segments.sds, rate)
            _, is_distant = find_separated_groups(_compute_distances(segments), rate)
            kinds[is_eligible & is_narrow] = OutlierKind.SMALL_SPREAD
            kinds[is_eligible & is_wide] = OutlierKind.LARGE_SPREAD
            kinds[is_eligible & is_distant] = OutlierKind.DISTANT

        is_constant = np.all(
            [_merge_segments(moments, 1).sds[..., 0] == 0 for moments in self.moment_sets], 0
        )
        kinds[(kinds != OutlierKind.NONE) & is_constant] = OutlierKind.CONSTANT
        kinds[~np.isfinite(self.moment_sets[0].means).all(axis=(1, 2))] = OutlierKind.NONE
        return kinds

    def _generate_gap_tests(self) -> Iterator[_GapTest]:
        halves, chains = (
            [_merge_segments(moments, n) for moments in self.moment_sets] for n in (2, 1)
        )
        half_ess, chain_ess = self._estimate_ess(halves[-1]), self._estimate_ess(chains[-1])
        for moments in halves:
            yield _GapTest(
                OutlierKind.DISTANT, _score_distance(moments), _DISTANCE_SCALE / half_ess
            )
        # Not on a log scale, on which a chain that happens to miss a rare value is infinitely far.
        for moment_sets, ess in ((chains, chain_ess), (halves, half_ess)):
            for moments in moment_sets:
                scores = -_divide_by_median(moments.sds)
                yield _GapTest(OutlierKind.SMALL_SPREAD, scores, _SPREAD_SCALE / ess)
        if self.move_counts is not None:
            scores = -np.sqrt(_divide_by_median(self.move_counts))[..., None]
            min_scales = _SPREAD_SCALE / np.median(self.move_counts, axis=1)
            yield _GapTest(OutlierKind.SMALL_SPREAD, scores, min_scales)
        for moments in halves:
            # A constant half scores -inf, so no gap is significant with it in the tail below.
            scores = np.log(_divide_by_median(moments.sds))
            yield _GapTest(OutlierKind.LARGE_SPREAD, scores, _SPREAD_SCALE / half_ess)

    def _dominates_variance(self, is_extreme: np.ndarray) -> np.ndarray:
        """Return a mask of the chains whose extreme halves dominate the pooled variance."""
        halves = _merge_segments(self.moment_sets[0], 2)
        squared_distances = _compute_distances(halves) ** 2
        squares = squared_distances + halves.sds**2
        fraction = (squares * is_extreme).sum(axis=(1, 2)) / squares.sum(axis=(1, 2))
        # This is k if k draws are at one distant value, and so about 1 for a rare, large value.
        distant_count = self.num_draws / 2 * squared_distances / squares
        is_long = distant_count * self._estimate_ess(halves)[:, None, None] >= (
            _MIN_EXCURSION_ESS * self.num_draws / 2
        )
        min_fraction = np.where(is_long, _MIN_EXCURSION_FRACTION, _MIN_SPIKE_FRACTION)
        # With tails like a Cauchy's, a single draw often dominates the variance.
        is_excursion = is_extreme & (distant_count >= 2)
        is_dominant = (is_excursion & (fraction[:, None, None] > min_fraction)).any(axis=2)
        return is_dominant & (is_extreme.shape[1] >= _LARGE_CHAIN_COUNT)

    def _check_independence(self, segments: SegmentMoments) -> np.ndarray:
        """Return, for each scalar, whether its segments are long enough to be independent."""
        # The ESS is overestimated if segments are constant or tie, or if their sds are unstable.
        chain_medians = np.median(segments.sds, axis=2, keepdims=True)
        is_stable = np.abs(np.log(segments.sds / chain_medians)) < _MAX_LOG_SD_RATIO
        varying_count = (segments.sds > 0).any(axis=2).sum(axis=1)
        return (
            (self._estimate_ess(segments) >= _MIN_SEGMENT_ESS)
            & (_compute_median(_compute_distances(segments)).ravel() > 0)
            & ((segments.sds > 0).all(axis=2).sum(axis=1) == varying_count)
            & (2 * varying_count >= segments.sds.shape[1])
            & (is_stable.mean(axis=2).sum(axis=1) >= _MIN_STABLE_FRACTION * varying_count)
        )

    def _estimate_ess(self, moments: SegmentMoments) -> np.ndarray:
        """Return each scalar's effective draws per segment, from medians, which ignore outliers."""
        standard_error = _compute_median(_compute_distances(moments)) / _NORMAL_MAD
        ess = (_compute_median(moments.sds) / standard_error).ravel() ** 2
        return np.fmin(np.maximum(ess, 1), self.num_draws / moments.means.shape[2])


def _merge_segments(moments: SegmentMoments, max_count: int) -> SegmentMoments:
    """Return the moments of at most `max_count` longer segments."""
    if moments.means.shape[2] <= max_count:
        return moments
    means, sds = [], []
    groups = (np.array_split(moment, max_count, axis=2) for moment in moments)
    for group_means, group_sds in zip(*groups, strict=True):
        # Offsets from the first mean make the sd of a constant chain exactly 0.
        between = (group_means - group_means[..., :1]).var(axis=2)
        means.append(group_means.mean(axis=2))
        sds.append(np.sqrt((group_sds**2).mean(axis=2) + between))
    return SegmentMoments(np.stack(means, axis=2), np.stack(sds, axis=2))


def _compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median for each scalar, with the other axes kept for broadcasting."""
    return np.median(values, axis=tuple(range(1, values.ndim)), keepdims=True)


def _divide_by_median(spreads: np.ndarray) -> np.ndarray:
    median = np.quantile(
        spreads, 0.5, tuple(range(1, spreads.ndim)), method="higher", keepdims=True
    )
    return spreads / np.where(median > 0, median, np.nan)


def _compute_distances(moments: SegmentMoments) -> np.ndarray:
    return np.abs(moments.means - _compute_median(moments.means))


def _score_distance(moments: SegmentMoments) -> np.ndarray:
    """Return log(1 + z), where z is the distance from the median of the means, in sds.

    The sd includes the segment's, so that one draw among n gives z <= 1 / sqrt(n) however far it
    is. If most segments are constant, z is the root of the fraction of draws at another value.
    """
    distances = _compute_distances(moments)
    # The median sd of a very skewed distribution is orders of magnitude below most distances.
    upper_sd = np.quantile(moments.sds, 0.8, axis=(1, 2), keepdims=True, method="lower")
    is_mostly_constant = _compute_median(moments.sds) == 0
    reference_sd = np.where(is_mostly_constant, np.maximum(distances, upper_sd), upper_sd)
    return np.log1p(distances / np.hypot(moments.sds, reference_sd))
