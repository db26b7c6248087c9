"""Convert 64-bit host parameters: preserve the information that float32 would lose, or raise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.validation import NumericInput, as_array, as_floats

_REMEDY = "Turn on jax_enable_x64 and draw in float64"
# Below this, float32 represents 1 - p to a relative error of 3e-5.
_NEAR_ONE = 0.999
_MIN_VALUES_IN_INTERVAL = 64


def as_positive_floats(value: NumericInput, name: str, dtype: Any) -> Array:
    """Like `as_floats`, for a parameter that must not underflow to 0 in `dtype`."""
    _check_underflow(_get_host64_values(value), name, dtype)
    return as_floats(value, name)


def as_matrices(value: NumericInput, name: str, dtype: Any) -> Array:
    """Return a square matrix, or a stack of them, whose diagonal does not underflow in `dtype`."""
    matrices = as_floats(value, name)
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2] or not matrices.shape[-1]:
        raise ValueError(
            f"{name} must be a square matrix, or a stack of them, but has shape {matrices.shape}."
        )
    if (host64 := _get_host64_values(value)) is not None:
        _check_underflow(np.diagonal(host64, axis1=-2, axis2=-1), f"The diagonal of {name}", dtype)
    return matrices


def as_interval_bounds(dtype: Any, **bounds: NumericInput) -> dict[str, Array]:
    """Return the lower and upper bound as floats. Raise if `dtype` cannot resolve the interval."""
    low, high = map(_get_host64_values, bounds.values())
    if low is not None and high is not None and dtype != jnp.float64:
        limits = jnp.finfo(dtype)
        # A 16-bit float has few values in any interval.
        min_count = min(_MIN_VALUES_IN_INTERVAL, 2.0**limits.nmant / _MIN_VALUES_IN_INTERVAL)
        low, high = low.astype(float), high.astype(float)
        with np.errstate(invalid="ignore"):
            spacing = float(limits.eps) * np.maximum(abs(low), abs(high))
            is_unresolved = (low < high) & (
                high - low < min_count * np.maximum(spacing, limits.tiny)
            )
        if is_unresolved.any():
            bad_low, bad_high = (
                np.broadcast_to(x, is_unresolved.shape)[is_unresolved][0] for x in (low, high)
            )
            raise ValueError(
                f"The interval between {' and '.join(bounds)}, from {bad_low} to {bad_high}, is "
                f"too narrow for {dtype} to resolve. {_REMEDY}, or shift and scale the variable."
            )
    return {name: as_floats(value, name) for name, value in bounds.items()}


def as_probabilities(p: NumericInput) -> dict[str, Array]:
    """Return `p` as floats, and its `complement` 1 - p too if rounding `p` would change that."""
    host64 = _get_host64_values(p)
    if host64 is None or not ((host64 > _NEAR_ONE) & (host64 != 1)).any():
        return {"p": as_floats(p, "p")}
    return {"p": as_floats(p, "p"), "complement": as_floats(1 - host64, "p")}


def as_logits(logits: NumericInput, axis: int) -> tuple[Array, Array | None]:
    """Return `logits` as an array, and their rounding error if they were 64-bit host values.

    64-bit logits are shifted along `axis` so that the maximum is 0. Integers of up to 32 bits
    remain integers, for `split_logits`.
    """
    host64 = _get_host64_values(logits)
    if host64 is None or not host64.size:
        array = as_array(logits, "logits")
        is_integer = jnp.issubdtype(array.dtype, jnp.integer)
        return array if is_integer else as_floats(array, "logits"), None
    host64, dtype = np.atleast_1d(host64), jnp.result_type(float)
    maximum = host64.max(axis, keepdims=True)
    with np.errstate(invalid="ignore", over="ignore"):
        if host64.dtype.kind == "f":
            shifted = host64 - np.where(np.isfinite(maximum), maximum, 0)
        else:
            shifted = -(maximum.astype(np.uint64) - host64.astype(np.uint64)).astype(float)
        is_finite = np.isfinite(shifted)
        shifted = np.where(is_finite, np.maximum(shifted, np.finfo(dtype).min), shifted)
        rounded: Any = shifted.astype(dtype)
        residual: Any = np.where(is_finite, shifted - rounded, 0).astype(dtype)
    return rounded, residual


def split_logits(logits: Array, residual: Array | None, axis: int) -> tuple[Array, Array]:
    """Return two float arrays that sum to the result of `as_logits`, with `axis` moved last."""
    if jnp.issubdtype(logits.dtype, jnp.integer):
        unsigned = jnp.dtype(f"uint{8 * logits.dtype.itemsize}")
        logits = jnp.atleast_1d(logits)
        differences = logits.max(axis, keepdims=True).astype(unsigned) - logits.astype(unsigned)
        low_bits = differences & 0xFF  # The other 24 bits are exact in float32.
        parts = -(differences - low_bits).astype(float), -low_bits.astype(float)
    else:
        parts = logits, jnp.zeros_like(logits) if residual is None else residual
    high, low = (jnp.moveaxis(jnp.atleast_1d(part), axis, -1) for part in parts)
    return high, low


def _check_underflow(host64: np.ndarray | None, name: str, dtype: Any) -> None:
    if host64 is not None and (underflows := (host64 > 0) & (host64 < jnp.finfo(dtype).tiny)).any():
        raise ValueError(
            f"{name} contains {host64[underflows].min():.7g}, which underflows to 0 in {dtype}. "
            f"{_REMEDY}."
        )


def _get_host64_values(value: Any) -> np.ndarray | None:
    """Return real host values of more than 32 bits as an array, and None for any other value."""
    if not isinstance(value, int | float):
        leaves = jax.tree.leaves(value)
        if any(isinstance(leaf, jax.Array) or np.ma.is_masked(leaf) for leaf in leaves):
            return None
    try:
        array = np.asarray(value)
    except ValueError:  # `as_array` names the argument.
        return None
    return array if array.dtype.kind in "fiu" and array.dtype.itemsize > 4 else None
