"""Pólya-Gamma draws for any b > 0, and inverse Gaussian draws. No argument checks.

J = 4·PG(b, 2c) has the Laplace transform (cosh c / cosh √(c² + 2t))ᵇ: see Polson, Scott and Windle
(2013), "Bayesian inference for logistic models using Pólya-Gamma latent variables". Its density is
an alternating series whose first term is an inverse Gaussian, and bounds it. Where the acceptance
rate is high, J is drawn by rejection. Elsewhere, Lambert's continued fraction for tanh approximates
the transform by that of a sum of six gamma variates and a constant.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.random.gamma_sampling import clip_to_positive, draw_marsaglia_tsang
from jaxsample.random.lanes import Lanes
from jaxsample.random.rejection_loop import draw_until_accepted, mark_rejected, select_sampler
from jaxsample.random.transforms import RandomWords, normal_quantile, to_uniform_and_complement

_SERIES_TERMS = 14
# For b ≤ 1, the series over its first term stays below _TILT_BOUND · exp(-_TILT · x).
_TILT, _TILT_BOUND = 0.3, 1.2816
# From this c up, J is its first term to a relative 3e-8.
_MIN_FIRST_TERM_C = 9.0


def _expand_lambert_fraction(depth: int) -> tuple[float, np.ndarray, np.ndarray]:
    """Return d, w and m such that tanh(r)/r ≈ d + Σ w / (1 + m r²), for an odd depth."""
    off_diagonal = np.diag((4.0 * np.arange(1, depth) ** 2 - 1) ** -0.5, 1)
    roots, vectors = np.linalg.eigh(off_diagonal + off_diagonal.T)
    weights, half = vectors[0] ** 2, depth // 2
    return float(weights[half]), 2 * weights[:half], roots[:half] ** 2


_CONSTANT, _WEIGHTS, _SCALES = _expand_lambert_fraction(13)


def draw_polya_gamma(lanes: Lanes, b: Array, z: Array) -> Array:
    """Return a PG(b, z) draw for each lane."""
    c = jnp.abs(z) / 2
    uses_rejection = (b <= 1) | (b * jnp.exp(-2 * c) < 0.1) | (c > _MIN_FIRST_TERM_C)
    draws = select_sampler(
        uses_rejection,
        lambda: draw_until_accepted(
            _attempt_polya_gamma, lanes, b, jnp.where(uses_rejection, c, 2 * _MIN_FIRST_TERM_C)
        ),
        lambda: _draw_gamma_sum(lanes, jnp.maximum(b, 1), c),
    )
    return clip_to_positive(draws / 4)


def draw_wald(lanes: Lanes, mean: Array, scale: Array) -> Array:
    """Return an inverse Gaussian draw for each lane, with variance mean³/scale."""
    barrier = jnp.sqrt(scale)
    normal_words, root_words = lanes.draw_words(2, mean.dtype)
    return clip_to_positive(
        _compute_passage_time(normal_words, root_words, barrier, barrier / mean)
    )


def _compute_passage_time(
    normal_words: RandomWords, root_words: RandomWords, barrier: Array, drift: Array
) -> Array:
    """Return the first passage time of a Brownian motion (Michael, Schucany and Haas, 1976)."""
    half_square = normal_quantile(normal_words) ** 2 / (2 * barrier)
    speed = drift + half_square + jnp.sqrt(half_square) * jnp.sqrt(2 * drift + half_square)
    is_larger_root = to_uniform_and_complement(root_words)[0] * (speed + drift) < drift
    return barrier / jnp.where(is_larger_root, drift * (drift / speed), speed)


def _attempt_polya_gamma(lanes: Lanes, b: Array, c: Array) -> Array:
    normal_words, root_words, test_words = lanes.draw_words(3, b.dtype)
    # Exponential tilting raises the acceptance rate of PG(1, 0) from 50% to 85%.
    tilted_drift = jnp.sqrt(c * c + 2 * _TILT)
    is_tilted = (b <= 1) & (c < 2) & (b * (tilted_drift - c) > math.log(_TILT_BOUND))
    x = _compute_passage_time(normal_words, root_words, b, jnp.where(is_tilted, tilted_drift, c))
    bound = jnp.where(is_tilted, _TILT_BOUND * jnp.exp(-_TILT * x), 1)
    is_accepted = to_uniform_and_complement(test_words)[0] * bound < _evaluate_series(b, x)
    return mark_rejected(~(is_accepted | ((b > 1) & (c > _MIN_FIRST_TERM_C))), x)


def _evaluate_series(b: Array, x: Array) -> Array:
    """Return the density of J divided by its first term, or 0 where the sum has not converged."""
    inverse = 1 / x
    factor, decay = -jnp.exp(-2 * (1 + b) * inverse), jnp.exp(-4 * inverse)
    term, total = factor, 1 + factor * (2 + b)
    for n in range(2, _SERIES_TERMS + 1):
        factor *= decay
        term *= factor * ((b + (n - 1)) * (1 / n))
        total += term * (b + 2 * n)
    return jnp.where(jnp.abs(term) * (b + 2 * _SERIES_TERMS) < 1e-8, total, 0)


def _draw_gamma_sum(lanes: Lanes, b: Array, c: Array) -> Array:
    # Every gamma shape is at least b, up to rounding.
    shapes, scales = (jnp.asarray(x, b.dtype) for x in (_WEIGHTS / _SCALES / 2, _SCALES))

    def add_gamma(index: Array, total: Array) -> Array:
        draws = draw_marsaglia_tsang(lanes.skip_loops(index + 1), b * shapes[index])
        return total + draws * (2 / (1 / scales[index] + c * c))

    start = jnp.broadcast_to(b * _CONSTANT, lanes.counter.shape)
    return lax.fori_loop(jnp.int32(0), len(shapes), add_gamma, start)
