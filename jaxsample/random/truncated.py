"""The truncated normal, by an inversion that is accurate in the far tails. No argument checks.

A draw x has erf(x/√2) = (1 - u) erf(lower/√2) + u erf(upper/√2), which is precise near 0. Far from
0, the same interpolation applies to the tail probability, scaled so that it cannot underflow.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.random.lanes import Lanes, draw_lanes
from jaxsample.random.special import evaluate_polynomial, negative_log, scaled_normal_tail
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import Shape, central_normal_quantile, to_uniform_and_complement
from jaxsample.tracing.compilation import prevent_cpu_fusion, use_standard_config

# A bound of this magnitude is effectively infinite, and its square is still finite in float32.
_MAX_BOUND = 1e18
_CENTRAL_LIMIT = 21.0
# A minimax fit to x² - 2w + (1 - 1/2w) log(w), in 1/w, for w ≥ 21. The relative error of x is 1e-9.
_TAIL_QUANTILE = (1.855636809, 0.3953373902, -1.115668574, 0.2415579531)


def standard_truncated_normal(stream: Stream, shape: Shape, lower: Array, upper: Array) -> Array:
    """Return N(0, 1) draws given lower ≤ x ≤ upper, with pathwise derivatives in the bounds."""
    return _draw_truncated(shape, stream, lower, upper)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _draw_truncated(shape: Shape, stream: Stream, lower: Array, upper: Array) -> Array:
    return draw_lanes(lambda *arguments: _invert_cdf(*arguments).x, stream, shape, lower, upper)


@_draw_truncated.defjvp
@use_standard_config()
def _draw_truncated_jvp(
    shape: Shape, primals: tuple[Stream, Array, Array], tangents: tuple[Stream, Array, Array]
) -> tuple[Array, Array]:
    stream, lower, upper = primals
    x = _draw_truncated(shape, *primals)
    _, *derivatives = draw_lanes(_invert_cdf, stream, shape, lower, upper)
    # Each derivative is a constant times φ(bound)/φ(x). This factor gives the higher derivatives.
    output_tangents = []
    for bound, derivative, tangent in zip((lower, upper), derivatives, tangents[1:], strict=True):
        exponent = (
            x.clip(-_MAX_BOUND, _MAX_BOUND) ** 2 - bound.clip(-_MAX_BOUND, _MAX_BOUND) ** 2
        ) / 2
        output_tangents.append(
            derivative * jnp.exp(exponent - lax.stop_gradient(exponent)) * tangent
        )
    return x, output_tangents[0] + output_tangents[1]


class _DrawWithDerivatives(NamedTuple):
    x: Array
    lower_derivative: Array
    upper_derivative: Array


def _invert_cdf(lanes: Lanes, lower: Array, upper: Array) -> _DrawWithDerivatives:
    u, complement = to_uniform_and_complement(*prevent_cpu_fusion(lanes.draw_words(1, lower.dtype)))
    a, b = lower.clip(-_MAX_BOUND, _MAX_BOUND), upper.clip(-_MAX_BOUND, _MAX_BOUND)
    v = prevent_cpu_fusion(
        complement * lax.erf(a * math.sqrt(0.5)) + u * lax.erf(b * math.sqrt(0.5))
    )
    min_magnitude = jnp.maximum(jnp.maximum(a, -b), 0)

    def compute_scaled_density(bound: Array) -> Array:
        return jnp.exp((min_magnitude - jnp.abs(bound)) * (min_magnitude + jnp.abs(bound)) / 2)

    def compute_scaled_tail(bound: Array) -> Array:
        outer_tail = scaled_normal_tail(jnp.abs(bound)) * compute_scaled_density(bound)
        return jnp.where(jnp.where(v < 0, bound > 0, bound < 0), 2 - outer_tail, outer_tail)

    # The tail probability beyond x, times exp(min_magnitude²/2).
    tail = complement * compute_scaled_tail(a) + u * compute_scaled_tail(b)
    x = _compute_quantile(
        v,
        prevent_cpu_fusion(
            min_magnitude * min_magnitude / 2 + negative_log(tail * (1 + jnp.abs(v)))
        ),
    )
    inverse_density = scaled_normal_tail(jnp.abs(x)) / tail
    derivatives = (
        complement * compute_scaled_density(a) * inverse_density,
        u * compute_scaled_density(b) * inverse_density,
    )
    return _DrawWithDerivatives(
        jnp.clip(x, jnp.nextafter(lower, upper), jnp.nextafter(upper, lower)), *derivatives
    )


def _compute_quantile(v: Array, w: Array) -> Array:
    """Return √2·erfinv(v), given w = -log(1 - v²) of any size."""
    inverse = 1 / w
    square = 2 * w + (
        negative_log(w) * (1 - inverse / 2) + evaluate_polynomial(_TAIL_QUANTILE, inverse)
    )
    tail_quantile = jnp.sqrt(square)
    if v.dtype == jnp.float64:  # One Newton step doubles the number of correct digits.
        tail = scaled_normal_tail(tail_quantile)
        tail_quantile -= (
            math.sqrt(math.pi / 2) * (square / 2 - w + negative_log(tail * (1 + jnp.abs(v)))) * tail
        )
    x = jnp.where(w < _CENTRAL_LIMIT, central_normal_quantile(jnp.abs(v), w), tail_quantile)
    return jnp.where(v < 0, -x, x)
