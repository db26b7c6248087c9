"""Test statistics that are symmetric about zero if a block's draws follow the joint density.

A correct draw x and its image x' under a reversible move are exchangeable. Given the unordered
pair, the sign of D = f(x) - f(x') is therefore a Rademacher variable, and Hoeffding's inequality
over independent draws gives

    P(|ΣD| / sqrt(ΣD²) > t) ≤ 2·exp(-t²/2).

If log density ratios have errors of up to δ, the mean of the sign is within tanh(δ/2) of zero, and
the same bound holds after subtracting tanh(δ/2)·Σ|D| from |ΣD|.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.checking.block_under_test import BlockUnderTest
from jaxsample.checking.moves import apply_reversible_moves
from jaxsample.checking.support_inference import MIN_MAGNITUDE, AnyArray, InferredSupport
from jaxsample.tracing.compilation import jit_entry_point, prevent_cpu_fusion

MAX_LOG_DENSITY_ERROR = 0.1
_NUM_NOISE_PROBES = 64


class StatisticSums(NamedTuple):
    """Sums over draws. ΣD, Σ|D| and ΣD² have one entry for each of `make_statistic_labels`."""

    signed_sum: AnyArray
    absolute_sum: AnyArray
    square_sum: AnyArray
    moved_count: AnyArray
    """For each leaf of the block, the number of draws in which it moved."""
    zero_density_fraction: AnyArray
    """The fraction of draws whose log density is -inf or NaN."""
    ascent_fraction: AnyArray
    """The net fraction of draws whose log density increased by far more than its rounding error."""
    rounding_error: AnyArray
    """An estimate of δ, the error in a difference of log densities."""


class StatisticLabel(NamedTuple):
    """The reason to report if a statistic is significantly positive, and if negative."""

    positive: str
    negative: str
    priority: float
    """A factor on the score that favors the most specific of several significant statistics."""


def estimate_rounding_error(log_density: AnyArray) -> AnyArray:
    """Return the rounding error to allow in a log density, given only its magnitude."""
    return 4 * jnp.finfo(log_density.dtype).eps * abs(log_density)


def make_statistic_labels(block: BlockUnderTest) -> list[StatisticLabel]:
    """Return the label of each statistic of `compute_sums`."""
    leaf_names = [f"{name} as a whole" for name in block.get_leaf_names()]
    element_names = block.get_element_names()
    location, spread = ("too large", "too small"), ("too spread out", "too concentrated")
    return [
        StatisticLabel(
            f"draws of {name} are {positive}", f"draws of {name} are {negative}", priority
        )
        for names, (positive, negative), priority in [
            (element_names, location, 1.0),
            (element_names, spread, 0.9),
            (leaf_names, location, 0.8),
            (leaf_names, spread, 0.7),
            (leaf_names, ("too far from zero", "too close to zero"), 0.6),
            (["the block"], ("too often at high density", "too often at low density"), 0.3),
        ]
        for name in names
    ]


@jit_entry_point
def compute_sums(
    key: Array, block: BlockUnderTest, support: InferredSupport, points: Array
) -> StatisticSums:
    """Apply reversible moves to a batch of independent draws, and sum each statistic."""
    log_densities = jax.vmap(block.compute_log_density)(points)
    images, image_log_densities = apply_reversible_moves(key, block, support, points, log_densities)
    log_ratios = jnp.where(jnp.isfinite(log_densities), image_log_densities - log_densities, 0)

    def sum_by_leaf(values: Array) -> Array:
        parts = jnp.split(values, np.cumsum(block.leaf_sizes)[:-1], axis=1)
        return jnp.stack([part.sum(axis=1) for part in parts], axis=1)

    # Integer values keep D exactly antisymmetric. The score is scale invariant, so it would detect
    # any systematic rounding error.
    before, after = prevent_cpu_fusion(
        (_compute_rank_scores(support, points), _compute_rank_scores(support, images))
    )
    location, spread = before - after, before**2 - after**2
    # A missing prior moves the elements of a vector away from zero, in both directions.
    magnitude = location * jnp.sign(support.knots[len(support.knots) // 2])
    density = jnp.round(jnp.clip(-2 * log_ratios, -8, 8)).astype(points.dtype)
    by_leaf = map(sum_by_leaf, (location, spread, magnitude))
    differences = [location, spread, *by_leaf, density[:, None]]

    noise = _measure_noise(block, support, points[:_NUM_NOISE_PROBES], images[:_NUM_NOISE_PROBES])
    error = _average_finite(estimate_rounding_error(log_densities)) + 2 * _average_finite(noise)
    has_zero_density = ~(log_densities > -jnp.inf) & ~_has_extreme_value(support, points)
    return StatisticSums(
        signed_sum=jnp.concatenate([d.sum(axis=0) for d in differences]),
        absolute_sum=jnp.concatenate([abs(d).sum(axis=0) for d in differences]),
        square_sum=jnp.concatenate([(d**2).sum(axis=0) for d in differences]),
        moved_count=(sum_by_leaf(location != 0) > 0).sum(axis=0),
        zero_density_fraction=jnp.mean(has_zero_density),
        ascent_fraction=jnp.mean(jnp.sign(log_ratios) * (abs(log_ratios) > 50 + 20 * error)),
        rounding_error=error,
    )


def combine_sums(batches: list[StatisticSums]) -> StatisticSums:
    """Pool batches of equal size: add the sums, and average the fractions and the error."""
    fields = zip(*batches, strict=True)
    sums = StatisticSums(*(np.sum(field, axis=0, dtype=np.float64) for field in fields))
    return sums._replace(
        zero_density_fraction=sums.zero_density_fraction / len(batches),
        ascent_fraction=sums.ascent_fraction / len(batches),
        rounding_error=sums.rounding_error / len(batches),
    )


def compute_scores(state_sums: list[StatisticSums]) -> AnyArray:
    """Return each statistic's signed t, pooled over states, after the allowance for rounding."""
    total = sum(sums.signed_sum for sums in state_sums)
    allowance = sum(np.tanh(sums.rounding_error / 2) * sums.absolute_sum for sums in state_sums)
    scale = np.sqrt(sum(sums.square_sum for sums in state_sums))
    return np.sign(total) * np.maximum(abs(total) - allowance, 0) / np.where(scale > 0, scale, 1)


def _compute_rank_scores(support: InferredSupport, points: Array) -> Array:
    """Return a bounded, increasing function of each element, which is robust to heavy tails."""
    return jnp.asarray(sum(jnp.sign(points - knot) for knot in support.knots))


def _average_finite(values: Array) -> Array:
    is_finite = jnp.isfinite(values)
    return jnp.sum(values, where=is_finite) / jnp.maximum(is_finite.sum(), 1)


def _has_extreme_value(support: InferredSupport, points: Array) -> Array:
    """Mark the draws that may have been rounded to a boundary of the support, or may overflow."""
    magnitudes = abs(points)
    is_extreme = (
        (magnitudes < MIN_MAGNITUDE) | (magnitudes == 1) | (magnitudes > MIN_MAGNITUDE**-0.5)
    )
    return (is_extreme & (support.epsilon > 0)).any(axis=1)


def _measure_noise(
    block: BlockUnderTest, support: InferredSupport, points: Array, images: Array
) -> Array:
    """Measure rounding errors that the log density's magnitude does not show, as in cancellation.

    A fourth difference over short steps removes the smooth component and leaves the noise.
    """

    def compute_fourth_difference(point: Array, image: Array) -> Array:
        step = jnp.where(support.is_continuous, image - point, 0)
        stencil = point + (0.5 + jnp.arange(-2, 3)[:, None] / 16) * step
        log_densities = jax.vmap(block.compute_log_density)(stencil.astype(point.dtype))
        return jnp.where(step.any(), abs(jnp.diff(log_densities, 4)[0]), jnp.nan)

    return jax.vmap(compute_fourth_difference)(points, images)
