"""A mixing diagnostic for the chains of a block that reads its current value."""

import numpy as np

from jaxsample.checking.support_inference import AnyArray

_MAX_CORRELATION = 0.1
_MAX_Z_SCORE = 4.5


def have_mixed(earlier: AnyArray, later: AnyArray) -> bool:
    """Return whether two (chain, element) arrays appear independent and equally distributed."""
    chain_count = len(earlier)
    pooled = np.concatenate([earlier, later]).astype(np.float64)
    ranks = np.stack([_compute_midranks(column) for column in pooled.T], axis=1)
    # Ranks are robust to heavy tails, while raw values detect a few chains in a distant mode.
    for feature in (pooled, ranks, abs(ranks - chain_count)):
        first, second = feature[:chain_count], feature[chain_count:]
        change = second - first
        has_drift = abs(change.sum(axis=0)) > _MAX_Z_SCORE * np.sqrt((change**2).sum(axis=0))
        covariance = ((first - first.mean(axis=0)) * (second - second.mean(axis=0))).mean(axis=0)
        limit = (_MAX_CORRELATION + _MAX_Z_SCORE / np.sqrt(chain_count)) * feature.var(axis=0)
        if has_drift.any() or (abs(covariance) > limit).any():
            return False
    return True


def _compute_midranks(column: AnyArray) -> AnyArray:
    ordered = np.sort(column)
    return (np.searchsorted(ordered, column) + np.searchsorted(ordered, column, "right")) / 2
