"""Computing the test statistics of one block at one state."""

import itertools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsample.checking.block_under_test import BlockUnderTest, replace_invalid_starts, sample_block
from jaxsample.checking.mixing import have_mixed
from jaxsample.checking.report import BlockTestResult
from jaxsample.checking.statistics import (
    MAX_LOG_DENSITY_ERROR,
    StatisticSums,
    combine_sums,
    compute_sums,
)
from jaxsample.checking.support_inference import AnyArray, infer_support
from jaxsample.core.checks import Failure
from jaxsample.gibbs_sampling.kernel import Variables

_LAGS = (2, 4, 8, 16, 32, 64, 128, 256)
_MIN_PILOT_SIZE = 1024
_MAX_ZERO_DENSITY_FRACTION = 0.01
_MAX_ASCENT_FRACTION = 0.2


class DrawBudget(NamedTuple):
    """The number of draws at each state."""

    batch_size: int
    batch_count: int


def run_block_test(
    key: Array, block: BlockUnderTest, starts: Variables, budget: DrawBudget
) -> StatisticSums | BlockTestResult:
    """Return the sums over independent draws, or a result that says why they are unavailable."""
    keys = (jax.random.fold_in(key, index) for index in itertools.count())
    if not block.is_exact:
        starts = replace_invalid_starts(block, starts)

    def sample_pilot(lag: int) -> tuple[AnyArray, AnyArray, Failure]:
        # Detecting linear constraints requires more draws than elements.
        size = max(_MIN_PILOT_SIZE, 2 * sum(block.leaf_sizes))
        batches = [
            sample_block(next(keys), block, starts, lag, chain_count=budget.batch_size)
            for _ in range(math.ceil(size / budget.batch_size))
        ]
        midpoints, endpoints, failures = zip(*jax.device_get(batches), strict=True)
        failure = max(failures, key=lambda failure: failure.code != 0)
        return np.concatenate(midpoints)[:size], np.concatenate(endpoints)[:size], failure

    for lag in _LAGS:
        midpoints, pilot, failure = sample_pilot(lag)
        if failure.code:
            return BlockTestResult("wrong", failure.format_message())
        if block.is_exact or have_mixed(midpoints, pilot):
            break
    else:
        return BlockTestResult("inconclusive", f"its chains do not mix in {2 * lag} updates")

    support = jax.device_put(infer_support(pilot, block.value))
    batches = []
    for _ in range(budget.batch_count):
        # Doubling the lag reduces any dependence on the start that the pilot could not detect.
        _, points, failure = sample_block(
            next(keys), block, starts, 2 * lag, chain_count=budget.batch_size
        )
        batches.append(jax.device_get(compute_sums(next(keys), block, support, points)))
        if failure.code:
            return BlockTestResult("wrong", failure.format_message())
    return _validate_sums(combine_sums(batches))


def _validate_sums(sums: StatisticSums) -> StatisticSums | BlockTestResult:
    if (fraction := sums.zero_density_fraction) > _MAX_ZERO_DENSITY_FRACTION:
        reason = f"log_density is -inf or NaN at {fraction:.0%} of its draws"
        return BlockTestResult("wrong", reason)
    if sums.ascent_fraction > _MAX_ASCENT_FRACTION:
        # The draws are far in the tails. That is the cause of their large rounding errors, which
        # must therefore not reduce the score.
        return sums._replace(rounding_error=0.0)
    if sums.rounding_error > MAX_LOG_DENSITY_ERROR:
        return BlockTestResult(
            "inconclusive",
            f"rounding changes log_density by about {sums.rounding_error:,.1f}. Use less data, "
            "drop constant terms, or turn on jax_enable_x64",
        )
    return sums
