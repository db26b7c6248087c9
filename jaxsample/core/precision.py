"""Detect data and log densities that their dtype cannot resolve."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.checks import VALUE_PLACEHOLDER, Check
from jaxsample.core.errors import check_condition
from jaxsample.core.trace_state import is_traced

# Nearly constant data below this magnitude is usually a rounded constant, such as a row sum.
MIN_OFFSET = 2**20
# The mean of n values needs a resolution of their range over √n, here in float32 spacings.
_MIN_SPACINGS = 16
# Float64 values that differ by less than this many float64 spacings are a rounded constant.
_NOISE_SPACINGS = 1024


def has_sufficient_precision(log_density: Array) -> Array:
    """Return a mask of the log densities whose rounding error, |log_density| · eps, is below ⅛."""
    return jnp.abs(log_density) * jnp.finfo(log_density.dtype).eps < 1 / 8


def check_float32_resolution(
    data: Any, name: str, min_magnitude: float = MIN_OFFSET, is_averaged: bool = True
) -> None:
    """Check that float32 resolves the variation of `data`, or of each column of a matrix.

    Args:
        data: Float32 values, or integers that are cast to float32.
        name: Names the data in the message.
        min_magnitude: Data of a smaller magnitude always passes.
        is_averaged: Whether float32 must also resolve the standard error of the mean.
    """
    xp: Any = jnp if is_traced(data) else np
    rows = _to_rows(data if is_traced(data) else jax.device_get(data))
    low, high = _find_ranges(xp, rows)
    with np.errstate(all="ignore"):
        spread, magnitude = (high - low) * 1.0, xp.maximum(abs(low * 1.0), abs(high * 1.0))
        min_spacings = _MIN_SPACINGS * math.sqrt(len(rows) if is_averaged else min(len(rows), 16))
        is_unresolved = (spread > 0) & (
            spread < min_spacings * float(np.finfo(np.float32).eps) * magnitude
        )
    check_condition(~(is_unresolved & (magnitude >= min_magnitude)), _format_message(name), high)


def check_variation_after_cast(data: np.ndarray, name: str) -> None:
    """Check that no column of large float64 values becomes constant in the default dtype."""
    if data.size < 2 or jnp.result_type(float) == np.float64:
        return
    low, high = _find_ranges(np, _to_rows(data))
    with np.errstate(all="ignore"):
        varies = high - low > _NOISE_SPACINGS * np.spacing(abs(high))
        becomes_constant = (low.astype(np.float32) == high.astype(np.float32)) & varies
    check_condition(~(becomes_constant & (abs(high) >= MIN_OFFSET)), _format_message(name), high)


def _to_rows(data: Any) -> Any:
    """Return a matrix with its longer axis first, and any other array as one column."""
    if data.ndim != 2:
        return data.reshape(-1, 1)
    return data.T if len(data) < data.shape[1] else data


def _find_ranges(xp: Any, rows: Any) -> tuple[Any, Any]:
    if jnp.issubdtype(rows.dtype, jnp.integer):
        return rows.min(axis=0), rows.max(axis=0)
    is_finite = xp.isfinite(rows)
    return (
        rows.min(axis=0, where=is_finite, initial=np.inf),
        rows.max(axis=0, where=is_finite, initial=-np.inf),
    )


def _format_message(name: str) -> str:
    return (
        f"{name} has values near {{value}} that differ by too little for float32 to resolve. "
        "Subtract an offset from them before passing them, or turn on jax_enable_x64."
    )


def make_magnitude_check(name: str, log_density: Array, remedy: str) -> Check:
    """Return the check that the rounding of a log density or an energy cannot bias the draws."""
    dtype = log_density.dtype
    if dtype != jnp.float64:
        remedy += ", or enable jax_enable_x64"
    message = f"{name} is {VALUE_PLACEHOLDER}, so {dtype} rounding would bias the draws. {remedy}."
    return Check(message, has_sufficient_precision(log_density), log_density)
