"""Tests for a few scores that are separated from the rest of an exchangeable sample."""

import math

import numpy as np

# Scores closer than this are ties. It also bounds the tail's scale from below, so that a
# difference that is significant but small is no gap.
_SCORE_RESOLUTION = 0.025
_TAIL_COUNT = 32
# A few discrete scores can be equal by chance, so k scores imply a scale of at least this / k.
_MIN_TAIL_SUM = 0.5
# Two groups of similar size can be two common values of a discrete score.
_SCALE_PER_SIZE_RATIO = 0.15
# The lowest scores may be outliers in the opposite direction.
_REFERENCE_FRACTION = 0.9
_MIN_SEPARATION_RATIO = 1.5


def find_scores_above_gap(scores: np.ndarray, rate: float, min_scales: np.ndarray) -> np.ndarray:
    """Return a mask of the scores above the lowest significant gap in each row's upper half.

    If the upper tail is exponential, and s is the mean excess of the k scores below the top one,
    the top gap exceeds t * s with probability (1 + t / k) ** -k. Lower gaps, and the gaps of
    lighter tails, are smaller.

    Args:
        scores: (row, score). NaN entries are ignored.
        rate: The false-alarm rate for each row.
        min_scales: (row,): lower bounds on s.
    """
    min_scales = np.maximum(min_scales, _SCORE_RESOLUTION)
    descending = -np.sort(-scores, axis=1)
    counts = np.count_nonzero(~np.isnan(scores), axis=1)
    gaps = descending[:, :-1] - descending[:, 1:]
    is_in_upper_half = np.arange(gaps.shape[1]) < counts[:, None] // 2
    # The critical t decreases to -log(rate) as k grows.
    is_candidate = is_in_upper_half & (gaps > -math.log(rate) * min_scales[:, None])
    thresholds = np.full((len(scores), 1), np.nan)
    for row, index in np.argwhere(is_candidate):
        reference = descending[row, index + 1 : round(_REFERENCE_FRACTION * counts[row])]
        size_ratio = (index + 1) / max(len(reference), 1)
        min_scale = max(min_scales[row], _SCALE_PER_SIZE_RATIO * size_ratio)
        if gaps[row, index] > _compute_critical_gap(reference, rate, min_scale):
            thresholds[row] = descending[row, index]
    return scores >= thresholds


def _compute_critical_gap(reference: np.ndarray, rate: float, min_scale: float) -> float:
    """Return the gap above the descending `reference` that a score exceeds at `rate`."""
    tail_count = min(_TAIL_COUNT, len(reference) - 1)
    if tail_count < 1:
        return math.inf
    # The tail extends past ties, so that its scale is at least the step of discrete scores.
    end = int(np.searchsorted(-reference, _SCORE_RESOLUTION - reference[tail_count]))
    end = min(end, len(reference) - 1)
    if reference[end] == -math.inf:
        return math.inf
    scale = max(reference[:end].mean() - reference[end], min_scale, _MIN_TAIL_SUM / tail_count)
    return scale * tail_count * (rate ** (-1 / tail_count) - 1)


def find_separated_groups(values: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Find the minority of groups whose values are all far below, or all far above, the others'.

    For any distribution of exchangeable values, one of g groups of n has the n lowest with
    probability at most g / C(g * n, n). Both masks are False if that is too high for `rate`.

    Args:
        values: (row, group, value), not negative.
        rate: The false-alarm rate for each row.

    Returns:
        The (row, group) masks of the low groups and of the high groups.
    """
    _, group_count, group_size = values.shape
    is_low, is_high = np.zeros((2, *values.shape[:2]), bool)
    if 2 * group_count / math.comb(group_count * group_size, group_size) > rate:
        return is_low, is_high
    minima, maxima = values.min(axis=2), values.max(axis=2)
    sorted_maxima = np.sort(maxima, axis=1)
    for low_count in range(1, group_count):
        is_above = minima > _MIN_SEPARATION_RATIO * sorted_maxima[:, low_count - 1, None]
        is_separated = is_above.sum(axis=1, keepdims=True) == group_count - low_count
        if 2 * low_count <= group_count:
            is_low |= is_separated & ~is_above
        else:
            is_high |= is_separated & is_above
    return is_low, is_high
