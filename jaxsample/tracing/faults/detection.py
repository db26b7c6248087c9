"""Detecting faults at their origin: out-of-bounds indices, integer overflow and NaN data."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.core.precision import MIN_OFFSET, check_float32_resolution
from jaxsample.tracing.faults.propagation import SHAPE_PRIMITIVES
from jaxsample.tracing.faults.tracked import (
    Fault,
    Shadows,
    TrackedArray,
    make_shadow,
    merge_shadows,
)
from jaxsample.tracing.interpreter import CONTROL_FLOW

_ELEMENTWISE_ARITHMETIC = {"add", "sub", "mul", "integer_pow", "square", "pow"}
_ACCUMULATIONS = {"cumprod", "cumsum", "dot_general", "reduce_prod", "reduce_sum", "scatter-add"}
_FLOAT_ARITHMETIC = CONTROL_FLOW | {"add", "div", "dot_general", "mul", "reduce_sum", "sub"}
_REARRANGEMENTS = SHAPE_PRIMITIVES | {"", "convert_element_type", "gather"}
_NAN_DATA_MESSAGE = (
    "holds NaN, and the result depends on it. Fill or drop those entries, or mask them with "
    "jnp.where(jnp.isnan(...), ...)."
)
_MASKING_REMEDY = "If the index is padding, mask what it selects with jnp.where or a weight of 0."


def detect_nan(data: TrackedArray) -> Shadows:
    """Return the shadow of the NaN entries of `data`."""
    message = f"{data.name} {_NAN_DATA_MESSAGE}"
    return {Fault(message, is_nan=True): make_shadow(jnp.isnan(block_constant_folding(data)))}


def detect_negative_index(index: TrackedArray) -> Shadows:
    """Return the shadow of the negative entries of an index array."""
    message = (
        f"{index.name} gives the negative index -{{value}}. pandas codes a missing label as -1: "
        f"drop those rows. To count from the end, use index % size. {_MASKING_REMEDY}"
    )
    values = block_constant_folding(index)
    return {Fault(message): make_shadow(values < 0, values)}


def detect_invalid_index(index: TrackedArray, size: int, window: int = 1) -> Shadows:
    """Return the shadows of the indices at which a window does not fit in an axis of `size`."""
    if index.bound <= size - window:
        return {}
    message = (
        f"{index.name} gives the index {{value}}, which is out of bounds for an axis of size "
        f"{size}{f' and a slice of size {window}' * (window > 1)}. Indices and labels start at 0. "
        f"{_MASKING_REMEDY}"
    )
    values = block_constant_folding(index)
    max_index = size - window
    if jnp.issubdtype(values.dtype, jnp.integer):
        max_index = min(max_index, jnp.iinfo(values.dtype).max)
    # One fault covers both bounds, unless a negative index can come from the data.
    if not index.is_data:
        return {Fault(message): make_shadow((values < 0) | (values > max_index), values)}
    return {Fault(message): make_shadow(values > max_index, values)} | detect_negative_index(index)


def detect_invalid_positions(
    indices: TrackedArray, sizes: list[int], windows: list[int]
) -> Shadows:
    """Return the shadows of a gather's or a scatter's indices, without their last axis."""
    columns = list(indices.operands) if indices.primitive == "concatenate" else [indices]
    if len(columns) != len(sizes):
        columns = [_take_column(indices, axis) for axis in range(len(sizes))]
    shadows = merge_shadows(map(detect_invalid_index, columns, sizes, windows, strict=True))
    return {fault: shadow[..., 0] for fault, shadow in shadows.items()}


def detect_overflow(equation: Any, result: TrackedArray) -> Shadows:
    """Return the shadow of the integers that wrapped, by repeating the operation in float32."""
    name, dtype, operands = equation.primitive.name, result.array.dtype, result.operands
    if not (result.source and jnp.issubdtype(dtype, jnp.integer) and _can_overflow(name, result)):
        return {}
    limits, values = jnp.iinfo(dtype), list(map(block_constant_folding, operands))
    if name == "scatter-add":
        unwrapped = _add_at_indices(equation.params, values, result.array)
    elif name == "convert_element_type":
        unwrapped = jnp.float32(values[0])
    else:
        params = equation.params
        changes = {key: None for key in ("out_dtype", "preferred_element_type") if key in params}
        unwrapped = equation.primitive.bind(*map(jnp.float32, values), **params | changes)
    remedy = "Turn on jax_enable_x64" if dtype.itemsize == 4 else "Use a wider integer dtype"
    message = (
        f"an integer that is computed from {result.name} has the magnitude {{value}}, and "
        f"overflows {dtype}. {remedy}, or convert the integers to floats first."
    )
    is_overflow = (unwrapped > np.float32(limits.max)) | (unwrapped < np.float32(limits.min))
    return {Fault(message): make_shadow(is_overflow, unwrapped)}


def check_precision(equation: Any, operands: list[TrackedArray]) -> None:
    """Check that float32 resolves the variation of the data that an equation computes with."""
    name = equation.primitive.name
    for operand in operands:
        is_raw_data = operand.is_direct and operand.primitive in _REARRANGEMENTS
        if not (is_raw_data and operand.is_invariant and operand.array.size > 1):
            continue
        dtype, get_values = operand.array.dtype, functools.partial(block_constant_folding, operand)
        if name in _FLOAT_ARITHMETIC and dtype == jnp.float32:
            is_centering = name == "sub" and all(x.is_invariant for x in operands)
            # Subtracting a variable cancels an offset of any size.
            min_magnitude = 0 if name == "sub" and not is_centering else MIN_OFFSET
            check_float32_resolution(get_values(), operand.name, min_magnitude, not is_centering)
        is_cast = name == "convert_element_type" and equation.params["new_dtype"] == jnp.float32
        if is_cast and jnp.issubdtype(dtype, jnp.integer) and operand.bound > 2**24:
            check_float32_resolution(get_values(), operand.name, 2**24, is_averaged=False)


def compute_bound(equation: Any, operands: list[TrackedArray]) -> float:
    """Return a bound on the magnitude of an equation's results, to omit most checks."""
    name, result = equation.primitive.name, equation.outvars[0].aval
    bounds = [operand.bound for operand in operands]
    if getattr(result, "dtype", None) == np.bool:
        return 1
    match name:
        case "iota":
            return result.shape[equation.params["dimension"]] - 1
        case "argmax" | "argmin":
            return operands[0].array.shape[equation.params["axes"][0]] - 1
        case "add" | "sub":
            return sum(bounds)
        case "mul":
            return math.prod(bounds) if all(bounds) else 0
        case "reduce_sum":
            return bounds[0] * max(operands[0].array.size // max(result.size, 1), 1)
        case "cumsum":
            return bounds[0] * max(result.shape[equation.params["axis"]], 1)
        case "select_n":
            return max(bounds[1:])
        case "max" | "min" | "concatenate":
            return max(bounds)
        case "rem":
            return bounds[1] - 1
        case (
            "broadcast_in_dim" | "convert_element_type" | "dynamic_slice" | "gather" | "neg"
            | "reshape" | "rev" | "slice" | "squeeze" | "transpose"
        ):  # fmt: skip
            return bounds[0]
    return math.inf


def _can_overflow(name: str, result: TrackedArray) -> bool:
    dtype, operands = result.array.dtype, result.operands
    max_value = jnp.iinfo(dtype).max
    if result.bound <= max_value:
        return False
    # Hash functions and PRNGs rely on unsigned wraparound.
    if name not in _ACCUMULATIONS and dtype.kind == "u" and dtype.itemsize >= 4:
        return False
    if name == "convert_element_type":
        input_dtype = operands[0].array.dtype
        is_checked = operands[0].is_data or input_dtype.kind == dtype.kind == "i"
        return is_checked and not np.can_cast(input_dtype, dtype)
    # A counter would take too many small increments to reach the limit.
    increments = [operand.bound for operand in operands] if name in ("add", "sub") else []
    if name == "scatter-add":
        increments = [operands[2].bound * max(math.prod(operands[1].array.shape[:-1]), 1)]
    if any(increment <= max_value >> 15 for increment in increments):
        return False
    return name in _ELEMENTWISE_ARITHMETIC or name in _ACCUMULATIONS


def _add_at_indices(params: dict[str, Any], operands: list[Array], result: Array) -> Array:
    """Return a scatter's sums in float32. For one index, return only the sums that it changes."""
    table, indices, updates = operands
    axes = params["dimension_numbers"]
    if indices.ndim > 1 or axes.operand_batching_dims:
        return lax.scatter_add(jnp.float32(table), indices, jnp.float32(updates), axes)
    # A collapsed sampler updates a large table in place, and must not copy it.
    sizes = iter(updates.shape)
    window = [1 if axis in axes.inserted_window_dims else next(sizes) for axis in range(table.ndim)]
    gather_axes = lax.GatherDimensionNumbers(
        axes.update_window_dims, axes.inserted_window_dims, axes.scatter_dims_to_operand_dims
    )
    previous = lax.gather(result, indices, gather_axes, window, mode="clip") - updates
    return jnp.float32(previous) + jnp.float32(updates)


def _take_column(indices: TrackedArray, axis: int) -> TrackedArray:
    column = indices.array[..., axis : axis + 1]
    return TrackedArray(column, indices.source, indices.is_direct, indices.is_invariant)


def block_constant_folding(tracked: TrackedArray) -> Array:
    """Return the array, behind a barrier if it is large: constant folding of a check is slow."""
    is_large = tracked.is_invariant and tracked.array.size > 1000
    return lax.optimization_barrier(tracked.array) if is_large else tracked.array
