"""Offsets that keep the low digits of draws, and detection of draws that have too few digits."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxsample.core.validation import as_floats

# In units of eps * |mean|, which is 1 to 2 ulp. At the limit, rounding adds up to 1% to a variance.
_MIN_RELATIVE_SD = 3


def select_origin(values: Array) -> Array:
    """Return the median of three entries along the first axis, which one outlier cannot move."""
    first, second, third = (values[len(values) * sixths // 6] for sixths in (1, 3, 5))
    return jnp.clip(third, jnp.minimum(first, second), jnp.maximum(first, second))


def count_excess_bits(dtype: DTypeLike) -> int:
    """Return how many low bits of an integer dtype the conversion to the default float can lose."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return 0
    return max(jnp.iinfo(dtype).bits - jnp.finfo(jnp.result_type(float)).nmant - 1, 0)


def subtract_origin(values: Array, origin: Array) -> Array:
    """Return `values - origin` as floats, without first rounding integer `values` to floats."""
    excess_bits = count_excess_bits(values.dtype)
    if not excess_bits:
        return as_floats(values, "draws") - origin
    low_bits = values & (2**excess_bits - 1)
    return ((values - low_bits).astype(origin.dtype) - origin) + low_bits.astype(origin.dtype)


def detect_quantization(means: Array, sds: Array, dtype: DTypeLike) -> Array:
    """Return whether rounding to `dtype` is comparable to the spread of the draws.

    Args:
        means: The mean of each segment of each chain, with shape (chain, segment, ...).
        sds: The corresponding standard deviations.
        dtype: The dtype of the draws.

    Returns:
        A Boolean for each scalar: whether the sd is a few ulp in most of the segments that vary.
        If none varies, whether the spacing of floats is so wide that it could hide an sd of 1.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        return jnp.zeros(means.shape[2:], bool)
    spacing = float(jnp.finfo(dtype).eps) * jnp.abs(means)
    varying_count = (sds > 0).sum(axis=(0, 1))
    quantized_count = ((sds > 0) & (sds < _MIN_RELATIVE_SD * spacing)).sum(axis=(0, 1))
    is_coarse = (spacing > 2).all(axis=(0, 1))
    return jnp.where(varying_count > 0, 2 * quantized_count > varying_count, is_coarse)
