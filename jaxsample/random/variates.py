"""Replacements for the basic `jax.random` functions, with validated arguments and Philox bits."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from numpy.lib.array_utils import normalize_axis_index

from jaxsample.core.checks import VALUE_PLACEHOLDER, Check
from jaxsample.core.errors import fill_invalid, get_sentinel
from jaxsample.core.validation import NumericInput, as_shape
from jaxsample.random import transforms
from jaxsample.random.arguments import ShapeLike, as_dtype, draw_without_gradient, get_result_shape
from jaxsample.random.host_parameters import (
    as_interval_bounds,
    as_logits,
    as_probabilities,
    split_logits,
)
from jaxsample.random.lanes import draw_by_inversion
from jaxsample.random.streams import Stream, as_key, make_stream
from jaxsample.random.transforms import Shape
from jaxsample.random.validation import combine_checks, compile_variate, make_check
from jaxsample.tracing.compilation import jit_entry_point, reduce_any_over_vmap

_NORMAL = functools.partial(draw_by_inversion, transforms.normal_quantile)
# Above this rounding error, Gumbel scores are ranked as pairs of floats.
_MAX_SCORE_ERROR = 1e-4


def bits(key: Array, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Draw uniformly distributed unsigned integers: P(k) = 2⁻ʷ for a dtype of w bits.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        shape: Shape of the result.
        dtype: An unsigned integer dtype. By default, JAX's default unsigned integer.

    Returns:
        An array of `shape` and `dtype`.

    Raises:
        TypeError: `dtype` is not an unsigned integer.
        ValueError: `shape` needs more than 2³² words of 32 bits.

    Examples:
        >>> js.random.bits(key, dtype="uint8").dtype
        dtype('uint8')
    """
    dtype = as_dtype(jnp.uint if dtype is None else dtype, jnp.unsignedinteger)
    return _draw_transformed(
        as_key(key), transform=_draw_unsigned, shape=as_shape(shape), dtype=dtype
    )


def normal(key: Array, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Draw from the standard normal distribution: p(x) ∝ exp(−x² / 2).

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        shape: Shape of the result.
        dtype: A floating-point dtype. By default, JAX's default float.

    Returns:
        Draws that reach ±6.3 in float32 and ±9.1 in float64.

    Raises:
        TypeError: `dtype` is not a floating-point dtype.
        ValueError: `shape` needs more than 2³² words of 32 bits.

    Examples:
        >>> round(float(np.asarray(js.random.normal(key, 10_000)).std()), 1)
        1.0
    """
    return _draw_transformed(
        as_key(key), transform=_NORMAL, shape=as_shape(shape), dtype=as_dtype(dtype)
    )


def exponential(key: Array, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Draw from the exponential distribution with rate 1: p(x) = exp(−x) for x > 0.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        shape: Shape of the result.
        dtype: A floating-point dtype. By default, JAX's default float.

    Returns:
        Draws that are positive in every dtype, and reach 22.9 in float32.

    Raises:
        TypeError: `dtype` is not a floating-point dtype.
        ValueError: `shape` needs more than 2³² words of 32 bits.

    Examples:
        >>> waiting_time = js.random.exponential(key) / 3  # With rate 3.
        >>> bool(waiting_time > 0)
        True
    """
    return _draw_transformed(
        as_key(key), transform=_draw_exponential, shape=as_shape(shape), dtype=as_dtype(dtype)
    )


def uniform(
    key: Array,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
    minval: NumericInput = 0.0,
    maxval: NumericInput = 1.0,
) -> Array:
    """Draw from the uniform distribution: p(x) = 1 / (maxval − minval) on [minval, maxval).

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        shape: Shape of the result. The bounds must broadcast to it.
        dtype: A floating-point dtype. By default, JAX's default float.
        minval: Inclusive lower bound.
        maxval: Exclusive upper bound, at least `minval`.

    Returns:
        Draws that are differentiable in the bounds. With the default bounds, they are never 0.

    Raises:
        SamplingError: A bound is not finite, or minval > maxval. Under `jit`, those elements are
            NaN instead.
        ValueError: A bound does not broadcast to `shape`, or `dtype` cannot resolve the interval.
        TypeError: `dtype` is not a floating-point dtype.

    Examples:
        >>> bool(2 <= js.random.uniform(key, minval=2, maxval=3) < 3)
        True
    """
    dtype = as_dtype(dtype)
    low, high = as_interval_bounds(dtype, minval=minval, maxval=maxval).values()
    shape = get_result_shape(shape, minval=low.shape, maxval=high.shape)
    return _draw_uniform(as_key(key), low, high, shape=shape, dtype=dtype)


def bernoulli(key: Array, p: NumericInput = 0.5, shape: ShapeLike | None = None) -> Array:
    """Draw Booleans with P(True) = p, to within 2⁻⁶⁴.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        p: Probability, from 0 to 1.
        shape: Shape of the result. `p` must broadcast to it. By default, the shape of `p`.

    Returns:
        A Boolean array.

    Raises:
        SamplingError: `p` is NaN or outside [0, 1]. Under `jit`, `p` is clipped instead and NaN
            gives False, since Booleans have no distinct sentinel.
        ValueError: `p` does not broadcast to `shape`.
        TypeError: `p` is being differentiated.

    Examples:
        >>> js.random.bernoulli(key, [0, 1]).tolist()
        [False, True]
    """
    probabilities = as_probabilities(p)
    shape = get_result_shape(shape, p=probabilities["p"].shape)
    return _draw_bernoulli(as_key(key), *probabilities.values(), shape=shape)


def categorical(
    key: Array,
    logits: NumericInput,
    axis: int = -1,
    shape: ShapeLike | None = None,
    replace: bool = True,
) -> Array:
    """Draw category indices with P(k) ∝ exp(logitsₖ) along `axis`.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        logits: Unnormalized log probabilities. −∞ excludes a category.
        axis: The category axis of `logits`. Its other axes are the batch.
        shape: Shape of the result. The batch shape must broadcast to it, and is the default.
        replace: If False, the draws along the extra leading axes of `shape` are without
            replacement: each is from the remaining categories.

    Returns:
        An int32 array.

    Raises:
        SamplingError: A row of `logits` has NaN or +∞, or too few entries above −∞. Under `jit`,
            its draws are −2³¹ instead.
        ValueError: The shapes are inconsistent, or `replace` is False and `shape` has more draws
            than there are categories.
        TypeError: `logits` is being differentiated.

    Examples:
        >>> int(js.random.categorical(key, [-np.inf, 0]))
        1
    """
    logits, residual = as_logits(logits, axis)
    batch_shape = list(logits.shape or (1,))
    if not batch_shape.pop(normalize_axis_index(axis, len(batch_shape))):
        raise ValueError(
            f"logits needs at least one entry on axis {axis}, but has shape {logits.shape}."
        )
    shape = get_result_shape(shape, logits=tuple(batch_shape))
    return _draw_categorical(as_key(key), logits, residual, axis=axis, shape=shape, replace=replace)


@jit_entry_point
def _draw_transformed(
    key: Array, *, transform: Callable[[Stream, Shape, Any], Array], shape: Shape, dtype: Any
) -> Array:
    return transform(make_stream(key), shape, dtype).astype(dtype)


def _draw_exponential(stream: Stream, shape: Shape, dtype: Any) -> Array:
    draws = draw_by_inversion(transforms.exponential_quantile, stream, shape, dtype)
    return transforms.prevent_underflow(draws, dtype)


def _draw_unsigned(stream: Stream, shape: Shape, dtype: Any) -> Array:
    if dtype != jnp.uint64:
        return stream.draw_words(shape)
    upper, lower = stream.draw_double_words(shape)
    return upper.astype(dtype) << 32 | lower


@compile_variate
def _draw_uniform(
    key: Array, low: Array, high: Array, *, shape: Shape, dtype: Any
) -> tuple[Array, list[Check]]:
    low, high = low.astype(dtype), high.astype(dtype)
    compute_dtype = dtype if dtype.itemsize >= 4 else jnp.float32
    width = high.astype(compute_dtype) - low.astype(compute_dtype)
    checks = [
        make_check("uniform", f"a finite minval ≤ maxval, in {dtype}", jnp.isfinite(low), low),
        make_check(
            "uniform",
            "minval ≤ maxval and a finite width, but maxval - minval is "
            f"{VALUE_PLACEHOLDER} in {dtype}",
            (low <= high) & jnp.isfinite(width),
            width,
        ),
    ]
    draws = transforms.draw_uniform(make_stream(key), shape, low, high)
    return jnp.where(combine_checks(checks), draws, get_sentinel(dtype)), checks


@compile_variate
def _draw_bernoulli(
    key: Array, p: Array, *complement: Array, shape: Shape
) -> tuple[Array, list[Check]]:
    draws = draw_without_gradient(
        "bernoulli", lambda: transforms.draw_bernoulli(make_stream(key), shape, p, *complement)
    )
    return draws, [make_check("bernoulli", "p from 0 to 1", (p >= 0) & (p <= 1), p)]


@compile_variate
def _draw_categorical(
    key: Array, logits: Array, residual: Array | None, *, axis: int, shape: Shape, replace: bool
) -> tuple[Array, list[Check]]:
    is_integer = jnp.issubdtype(logits.dtype, jnp.integer)
    high, low = split_logits(logits, residual, axis)

    def draw_indices() -> tuple[Array, Array]:
        if not replace:
            return _draw_without_replacement(make_stream(key), shape, high, low)
        index, is_valid = transforms.draw_categorical(
            make_stream(key), shape, high + low if is_integer else high
        )
        return jnp.where(is_valid, index, get_sentinel(index.dtype)), is_valid

    draws, is_valid = draw_without_gradient("categorical", draw_indices)
    max_logit = high.max(axis=-1)
    requirement = "a logit above -inf " + ("in each row" if replace else "for each draw of a row")
    return draws, [
        make_check("categorical", "logits with no NaN or +inf", max_logit < jnp.inf, max_logit),
        make_check("categorical", requirement, is_valid),
    ]


def _draw_without_replacement(
    stream: Stream, shape: Shape, high: Array, low: Array
) -> tuple[Array, Array]:
    """Rank the logits `high + low` with Gumbel noise. Also return whether each row is valid."""
    sample_ndim = len(shape) - (high.ndim - 1)
    count, batch_shape, size = (
        int(np.prod(shape[:sample_ndim])),
        shape[sample_ndim:],
        high.shape[-1],
    )
    if count > size:
        raise ValueError(
            f"Cannot draw {count} of {size} categories with replace=False. Pass a smaller shape."
        )
    noise = low - jnp.log(transforms.standard_exponential(stream, (*batch_shape, size), high.dtype))
    scores = high - high.max(axis=-1, keepdims=True) + noise
    top_scores, index = lax.top_k(scores, count)

    def rank_exactly() -> Array:
        total = lax.optimization_barrier(high + noise)
        error = noise - (total - high)
        indices = lax.broadcasted_iota(index.dtype, total.shape, total.ndim - 1)
        return lax.sort((-total, -error, indices), num_keys=2)[2][..., :count]

    # Far below the maximum logit, rounding erases the noise.
    is_rounded = (top_scores * jnp.finfo(top_scores.dtype).eps < -_MAX_SCORE_ERROR).any()
    index = lax.cond(reduce_any_over_vmap(is_rounded), rank_exactly, lambda: index)
    is_valid = ((high > -jnp.inf).sum(axis=-1) >= count) & (high < jnp.inf).all(axis=-1)
    index = fill_invalid(jnp.broadcast_to(is_valid, batch_shape), index)
    return jnp.moveaxis(index, -1, 0).reshape(shape), is_valid
