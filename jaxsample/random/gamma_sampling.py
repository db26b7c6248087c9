"""Gamma draws of any shape a > 0, and their reparameterized derivatives. No argument checks.

Marsaglia and Tsang (2000), "A simple method for generating gamma variables".
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma

from jaxsample.random.lanes import Lanes, draw_lanes
from jaxsample.random.rejection_loop import draw_until_accepted, mark_rejected, select_sampler
from jaxsample.random.special import negative_log, x_minus_log1p
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import (
    Shape,
    exponential_quantile,
    normal_quantile,
    to_uniform_and_complement,
)
from jaxsample.tracing.compilation import use_standard_config

Concentrations = tuple[Array, ...]


class FactoredGamma(NamedTuple):
    """The draw mantissa · exp(log_factor), factored because it underflows for small `a`."""

    mantissa: Array
    log_factor: Array

    def to_value(self) -> Array:
        """Return the draw, or the smallest normal float if it underflows."""
        return clip_to_positive(self.mantissa * jnp.exp(self.log_factor))

    def to_log(self) -> Array:
        """Return the logarithm of the draw."""
        return jnp.log(self.mantissa) + self.log_factor


def standard_gamma(stream: Stream, shape: Shape, a: Array) -> Array:
    """Return Gamma(a) draws with scale 1."""
    return transform_gammas(FactoredGamma.to_value, stream, shape, a)


def transform_gammas[T](
    transform: Callable[..., T], stream: Stream, shape: Shape, *concentrations: Array
) -> T:
    """Return an elementwise `transform` of one `FactoredGamma` draw for each concentration."""
    return _transform_gammas(transform, shape, stream, concentrations)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _transform_gammas[T](
    transform: Callable[..., T], shape: Shape, stream: Stream, concentrations: Concentrations
) -> T:
    def draw_transformed(lanes: Lanes, *concentrations: Array) -> T:
        noise = _draw_boosted_gammas(lanes, *concentrations)
        return transform(*map(_apply_boost, concentrations, noise, strict=True))

    return draw_lanes(draw_transformed, stream, shape, *concentrations)


@_transform_gammas.defjvp
@use_standard_config()
def _transform_gammas_jvp[T](
    transform: Callable[..., T], shape: Shape, primals: tuple[Stream, Concentrations], tangents: Any
) -> tuple[T, T]:
    stream, concentrations = primals
    noise = draw_lanes(_draw_boosted_gammas, stream, shape, *concentrations)

    def apply_transform(*concentrations: Array) -> T:
        gammas = (
            _apply_boost(a, (_attach_derivative(_boost_concentration(a), mantissa), exponential))
            for a, (mantissa, exponential) in zip(concentrations, noise, strict=True)
        )
        return transform(*gammas)

    return jax.jvp(apply_transform, concentrations, tangents[1])


def draw_marsaglia_tsang(lanes: Lanes, a: Array) -> Array:
    """Return a Gamma(a) draw for each lane, for a ≥ 1."""
    return draw_until_accepted(_attempt_marsaglia_tsang, lanes, a)


def clip_to_positive(x: Array) -> Array:
    """Return the nearest float that is positive and finite."""
    limits = jnp.finfo(x.dtype)
    return jnp.clip(x, limits.tiny, limits.max)


def _boost_concentration(a: Array) -> Array:
    return jnp.where(a < 1, a + 1, a)


def _draw_boosted_gammas(lanes: Lanes, *concentrations: Array) -> list[tuple[Array, Array]]:
    """Return (G, E) for each a. For a < 1, G ~ Gamma(a + 1) and G · exp(-E / a) ~ Gamma(a).

    E is a standard exponential variate. For a ≥ 1, G ~ Gamma(a) and E = 0.
    """

    def draw_pair(lanes: Lanes, a: Array) -> tuple[Array, Array]:
        mantissa = draw_marsaglia_tsang(lanes, _boost_concentration(a))
        exponential = select_sampler(
            a < 1,
            lambda: exponential_quantile(*lanes.skip_loops(1).draw_words(1, a.dtype)),
            lambda: jnp.zeros_like(mantissa),
        )
        return mantissa, exponential

    return [draw_pair(lanes.skip_loops(2 * index), a) for index, a in enumerate(concentrations)]


def _apply_boost(a: Array, noise: tuple[Array, Array]) -> FactoredGamma:
    mantissa, exponential = noise
    return FactoredGamma(mantissa, jnp.maximum(-exponential / a, jnp.finfo(a.dtype).min))


def _attempt_marsaglia_tsang(lanes: Lanes, a: Array) -> Array:
    normal_words, test_words = lanes.draw_words(2, a.dtype)
    d = a - 1 / 3
    t = normal_quantile(normal_words) * (1 / (3 * jnp.sqrt(d)))
    # The paper's acceptance test, rearranged to avoid cancellation for large a.
    negative_log_ratio = d * (3 * x_minus_log1p(t, 1 + t) + t * t * (t - 1.5))
    draws = jnp.where(t < -0.25, d * (1 + t) ** 3, d + d * (t * (3 + t * (3 + t))))
    return mark_rejected(
        (t <= -1) | (negative_log(to_uniform_and_complement(test_words)[0]) < negative_log_ratio),
        draws,
    )


@jax.custom_jvp
def _attach_derivative(a: Array, draws: Array) -> Array:
    return draws


@_attach_derivative.defjvp
@use_standard_config()
def _attach_derivative_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a, draws = primals[0], _attach_derivative(*primals)
    return draws, tangents[0] * _compute_implicit_derivative(a[..., None], draws[..., None])[..., 0]


def _compute_implicit_derivative(a: Array, x: Array) -> Array:
    """Return dx/da at a fixed quantile, for a ≥ 1. JAX's is inaccurate for large a.

    It is x ∫ |log(s) - ψ(a)| s f(s) / (x f(x)) dy, along s = x exp(±y) away from exp(ψ(a)).
    """
    offset = jnp.where(x > a / 2, jnp.log1p((x - a) / a), jnp.log(x / a)) + _log_minus_digamma(a)
    direction = jnp.where(offset > 0, 1, -1)

    def compute_log_decay(y: Array) -> Array:
        expm1_y = jnp.expm1(direction * y)
        return (x - a) * direction * y + x * x_minus_log1p(expm1_y, jnp.exp(direction * y))

    max_log_decay = 2 - np.log(jnp.finfo(x.dtype).eps)
    # The integrand is negligible beyond this limit: an estimate, refined by Newton's method on the
    # convex negative log integrand.
    upper_limit = jnp.log1p(jnp.sqrt(2 * max_log_decay / x) + max_log_decay / x)
    for _ in range(4):
        upper_limit -= (compute_log_decay(upper_limit) - max_log_decay) / (
            direction * (x - a + x * jnp.expm1(direction * upper_limit))
        )
    upper_limit = jax.lax.stop_gradient(upper_limit)
    rule = np.polynomial.legendre.leggauss(24 if x.dtype == jnp.float32 else 64)
    nodes, weights = (part.astype(x.dtype) for part in rule)
    y = upper_limit * (nodes + 1) / 2
    terms = weights * (direction * offset + y) * jnp.exp(-compute_log_decay(y))
    return x * upper_limit / 2 * terms.sum(axis=-1, keepdims=True)


def _log_minus_digamma(a: Array) -> Array:
    inverse = 1 / a
    series = inverse / 2 + inverse**2 / 12 - inverse**4 / 120 + inverse**6 / 252
    return jnp.where(a < (8 if a.dtype == jnp.float32 else 64), jnp.log(a) - digamma(a), series)
