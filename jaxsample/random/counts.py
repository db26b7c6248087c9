"""Poisson and binomial draws: by inversion below a mean of 10, and by rejection above it.

Hörmann (1993), "The transformed rejection method for generating Poisson random variables" and
"The generation of binomial random variates". The probabilities take the form of Loader (2000),
"Fast and accurate computation of binomial probabilities", which avoids cancellation.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsample.random.lanes import Lanes
from jaxsample.random.rejection_loop import draw_until_accepted, mark_rejected, select_sampler
from jaxsample.random.special import stirling_error, x_minus_log1p
from jaxsample.random.transforms import RandomWords, to_uniform_and_complement

MAX_COUNT_PARAMETER = 2e9  # Low enough that the draws fit in an int32.
_MIN_REJECTION_MEAN = 10.0
# With the paper's constants, the Poisson probabilities exceed the envelope by up to 0.58%.
_POISSON_MARGIN = 1.007


class Hat(NamedTuple):
    """Hörmann's hat function: k = ⌊(2a / (½ - |u|) + b) u + mean + shift⌋ for u uniform in ±½.

    It is an upper bound if `scaled_pmf(k, k - mean)` · (a / (½ - |u|)² + b) ≤ 1 for every u.
    """

    mean: Array
    shift: float
    a: Array
    b: Array
    scaled_pmf: Callable[[Array, Array], Array]


def draw_poisson(lanes: Lanes, mean: Array) -> Array:
    """Return a Poisson draw for each lane."""
    return select_sampler(
        mean < _MIN_REJECTION_MEAN,
        lambda: _draw_by_inversion(lanes, lambda k: mean * (1 / k), mean.dtype),
        lambda: draw_until_accepted(
            _attempt_poisson, lanes, jnp.maximum(mean, _MIN_REJECTION_MEAN)
        ),
    )


def draw_binomial(lanes: Lanes, n: Array, p: Array, complement: Array | None = None) -> Array:
    """Return a binomial draw for each lane, given integers n and optionally a precise 1 - p."""
    min_p = jnp.minimum(p, 1 - p if complement is None else complement)
    trials, odds = n.astype(p.dtype), min_p / (1 - min_p)
    is_small = trials * min_p < _MIN_REJECTION_MEAN

    def draw_by_rejection() -> Array:
        safe_parameters = jnp.where(is_small, 1000, trials), jnp.where(is_small, 0.5, min_p)
        return draw_until_accepted(_attempt_binomial, lanes, *safe_parameters)

    def draw_by_inversion() -> Array:
        return _draw_by_inversion(lanes, lambda k: (trials - (k - 1)) * (odds * (1 / k)), p.dtype)

    count = select_sampler(is_small, draw_by_inversion, draw_by_rejection)
    return jnp.where(p > 0.5, n - count, count)


def _draw_by_inversion(lanes: Lanes, ratio: Callable[[int], Array], dtype: jnp.dtype) -> Array:
    """Return counts with p(k)/p(k - 1) = ratio(k), truncated at the uniform's resolution."""
    max_count = 36 if dtype == jnp.float32 else 50
    weights = list(itertools.accumulate(map(ratio, range(1, max_count + 1)), jnp.multiply))
    # Summed from the largest count, so that rare counts map to small uniforms, which are precise.
    tails = list(itertools.accumulate(reversed(weights), jnp.add))
    threshold = to_uniform_and_complement(*lanes.draw_words(1, dtype))[0] * (1 + tails[-1])
    return sum((threshold < tail for tail in tails), jnp.zeros(threshold.shape, int))


def _attempt_poisson(lanes: Lanes, mean: Array) -> Array:
    return _attempt_transformed_rejection(lanes, make_poisson_hat(mean))


def _attempt_binomial(lanes: Lanes, n: Array, p: Array) -> Array:
    return _attempt_transformed_rejection(lanes, make_binomial_hat(n, p))


def make_poisson_hat(mean: Array) -> Hat:
    """Return the envelope for a mean of at least 10."""
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    hat_scale = _POISSON_MARGIN * (1.1239 + 1.1328 / (b - 3.4))

    def scaled_pmf(k: Array, excess: Array) -> Array:
        return _compute_poisson_product((k, excess, mean)) / hat_scale

    return Hat(mean, 0.43, -0.059 + 0.02483 * b, b, scaled_pmf)


def make_binomial_hat(n: Array, p: Array) -> Hat:
    """Return the envelope for p ≤ ½ and a mean of at least 10."""
    mean = n * p
    std = jnp.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * std

    def compute_relative_pmf(k: Array, excess: Array) -> Array:
        return _compute_poisson_product((k, excess, mean), (n - k, -excess, n - mean))

    mode = jnp.floor(mean + p)
    hat_scale = (2.83 + 5.1 / b) * std * compute_relative_pmf(mode, mode - mean)

    def scaled_pmf(k: Array, excess: Array) -> Array:
        return jnp.where(k <= n, compute_relative_pmf(k, excess) / hat_scale, 0)

    return Hat(mean, 0.5, -0.0873 + 0.0248 * b + 0.01 * p, b, scaled_pmf)


def _attempt_transformed_rejection(lanes: Lanes, hat: Hat) -> Array:
    mean, shift, a, b, scaled_pmf = hat
    proposal_words, test_words = lanes.draw_words(2, mean.dtype)
    centered, margin = _center_uniform(proposal_words)
    # The offset is separate, since float32 cannot represent every integer near a large mean.
    base = jnp.floor(mean)
    offset = jnp.floor((2 * a / margin + b) * centered + (mean - base + shift))
    k = base + offset
    accept_probability = scaled_pmf(k, offset - (mean - base)) * (a / (margin * margin) + b)
    is_accepted = (k >= 0) & (to_uniform_and_complement(test_words)[0] < accept_probability)
    return mark_rejected(~is_accepted, base.astype(int) + offset.astype(int))


def _center_uniform(words: RandomWords) -> tuple[Array, Array]:
    """Return u - ½ and min(u, 1 - u)."""
    u, complement = to_uniform_and_complement(words)
    return u - 0.5, jnp.minimum(u, complement)


def _compute_poisson_product(*factors: tuple[Array, Array, Array]) -> Array:
    """Return the product of Poisson probabilities, each given as (k, k - mean, mean)."""
    scale, exponent = jnp.ones_like(factors[0][0]), jnp.zeros_like(factors[0][0])
    for k, excess, mean in factors:
        k_plus_one = k + 1  # Stirling's formula fails at 0.
        deviance = x_minus_log1p(-(excess + 1) / k_plus_one, mean / k_plus_one)
        exponent = exponent + k_plus_one * deviance + stirling_error(k_plus_one)
        scale = scale * k_plus_one / (2 * math.pi * mean * mean)
    return jnp.sqrt(scale) * jnp.exp(-exponent)
