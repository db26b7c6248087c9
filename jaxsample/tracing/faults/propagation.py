"""Propagating shadows through a primitive. A faulty element that a mask discards is cleared."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, jaxprs_in_params

from jaxsample.tracing.faults.tracked import Fault, Shadows, SourceKind, TrackedArray, merge_shadows

SHAPE_PRIMITIVES = frozenset(
    {
        "broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "rev", "slice", "split",
        "squeeze", "stack", "tile", "transpose", "unstack",
    }
)  # fmt: skip
_AXIS_PARAMETERS = {"axes", "axis", "dimension", "dimension_numbers", "fft_type", "window_strides"}
# The absorbing element of each operator, which makes the other operand irrelevant.
_ABSORBING_VALUES = {"and": False, "mul": 0, "or": True}


def propagate_shadows(equation: Any, operands: list[TrackedArray]) -> list[Shadows] | None:
    """Return the shadows of an equation's results, or None if its primitive is not known."""
    name, params = equation.primitive.name, equation.params
    faults = list(dict.fromkeys(fault for operand in operands for fault in operand.shadows))
    if not faults:
        return [{} for _ in equation.outvars]
    if name in SHAPE_PRIMITIVES:
        return _propagate_rearrangement(equation, operands, faults)
    shape = equation.outvars[0].aval.shape if len(equation.outvars) == 1 else None
    if name == "select_n":
        shadows = _propagate_selection(operands[0], operands[1:], faults)
    elif name in _ABSORBING_VALUES:
        pairs = operands, operands[::-1]
        shadows = merge_shadows(_mask_shadows(name, *pair) for pair in pairs)
    elif _is_finiteness_test(equation):
        shadows = remove_nan_faults(merge_shadows(operand.shadows for operand in operands))
    elif name.startswith(("reduce_", "argm")) and "axes" in params:
        shadows = reduce_shadows(operands[0].shadows, params["axes"])
    elif name.startswith("cum") and "axis" in params:
        accumulate = functools.partial(lax.cummax, axis=params["axis"], reverse=params["reverse"])
        shadows = {fault: accumulate(shadow) for fault, shadow in operands[0].shadows.items()}
    elif name == "dot_general":
        shadows = _propagate_contraction(
            operands, params["dimension_numbers"], equation.outvars[0].aval.shape
        )
    elif name in ("dynamic_slice", "gather"):
        shadows = _propagate_gather(equation, operands)
    elif _is_elementwise(equation):
        shadows = merge_shadows(operand.shadows for operand in operands)
    else:
        return None
    return [broadcast_shadows(shadows, shape)]


def broadcast_shadows(shadows: Shadows, shape: Any, axes: Any = None) -> Shadows:
    """Return the shadows with `shape`. Their axes map to `axes`, or to the trailing axes."""
    if axes is not None:
        return {fault: lax.broadcast_in_dim(x, shape, axes) for fault, x in shadows.items()}
    return {
        fault: shadow if shadow.shape == shape else jnp.broadcast_to(shadow, shape)
        for fault, shadow in shadows.items()
    }


def reduce_shadows(shadows: Shadows, axes: Any) -> Shadows:
    """Return the union of each shadow over `axes`."""
    return {fault: shadow.max(axes, initial=0) for fault, shadow in shadows.items()}


def remove_nan_faults(shadows: Shadows) -> Shadows:
    """Return the shadows of the faults other than NaN."""
    return {fault: shadow for fault, shadow in shadows.items() if not fault.is_nan}


def promote_nan_faults(shadows: Shadows) -> Shadows:
    """Return the shadows of a Boolean or an integer, which cannot itself propagate NaN."""
    return merge_shadows({Fault(fault.message): shadow} for fault, shadow in shadows.items())


def broadcast_over_gather(shadows: Shadows, equation: Any) -> Shadows:
    """Return shadows of a gather's or a dynamic slice's positions as those of its result."""
    shape, axes = equation.outvars[0].aval.shape, equation.params.get("dimension_numbers")
    batch_axes = [axis for axis in range(len(shape)) if axes and axis not in axes.offset_dims]
    return broadcast_shadows(shadows, shape, batch_axes)


def propagate_scatter_nan(equation: Any, result: TrackedArray) -> Shadows:
    """Return the NaN shadows of a scatter's result. An update that sets an element clears it."""
    (table, indices, updates), params = result.operands, equation.params
    scatter = lax.scatter if equation.primitive.name == "scatter" else lax.scatter_max
    return {
        fault: scatter(
            _get_shadow(table, fault),
            indices.array,
            _get_shadow(updates, fault),
            params["dimension_numbers"],
            mode=params["mode"],
        )
        for fault in table.shadows | updates.shadows
        if fault.is_nan
    }


def _get_shadow(operand: TrackedArray, fault: Fault) -> Array:
    if fault in operand.shadows:
        return operand.shadows[fault]
    return jnp.zeros(operand.array.shape, jnp.float32)


def _propagate_rearrangement(
    equation: Any, operands: list[TrackedArray], faults: list[Fault]
) -> list[Shadows]:
    results: list[Shadows] = [{} for _ in equation.outvars]
    for fault in faults:
        inputs = (_get_shadow(operand, fault) for operand in operands)
        outputs = equation.primitive.bind(*inputs, **equation.params)
        outputs = outputs if equation.primitive.multiple_results else [outputs]
        for shadows, output in zip(results, outputs, strict=True):
            shadows[fault] = output
    return results


def _propagate_selection(
    predicate: TrackedArray, cases: list[TrackedArray], faults: list[Fault]
) -> Shadows:
    selected = {}
    for fault in faults:
        case_shadows = [case.shadows[fault] for case in cases if fault in case.shadows]
        if fault.is_nan and not predicate.is_invariant:
            # A shadow for each chain would be costly. A selected NaN propagates by itself.
            if len(case_shadows) == len(cases):
                selected[fault] = functools.reduce(jnp.minimum, case_shadows)
        elif case_shadows:
            shadows = (_get_shadow(case, fault) for case in cases)
            selected[fault] = lax.select_n(predicate.array, *shadows)
    return merge_shadows([selected, predicate.shadows])


def _mask_shadows(name: str, operand: TrackedArray, other: TrackedArray) -> Shadows:
    """Return an operand's shadows, cleared where the other operand alone decides the result."""
    shadows = dict(operand.shadows)
    for mask in _find_masks(other) if shadows else ():
        for fault, shadow in shadows.items():
            # A shadow for each chain would be costly, and NaN times 0 is still NaN.
            if mask.is_invariant or not fault.is_nan:
                is_masked = mask.array == _ABSORBING_VALUES[name]
                if fault in mask.shadows:
                    is_masked &= mask.shadows[fault] == 0
                shadows[fault] = jnp.where(is_masked, 0, shadow)
    return shadows


def _find_masks(value: TrackedArray) -> list[TrackedArray]:
    """Return the factors of a product that may be padding weights: data and Booleans."""
    if value.primitive == "mul" and not value.is_invariant:
        return [mask for factor in value.operands for mask in _find_masks(factor)]
    if value.is_invariant:
        is_scalar_mask = value.array.dtype == bool or (value.primitive and value.bound <= 1)
        return [value] if value.array.size > 1 or is_scalar_mask else []
    is_from_data = value.is_direct and value.source and value.source.kind != SourceKind.STATE
    return [value] if value.bound <= 1 or is_from_data else []


def _propagate_contraction(
    operands: list[TrackedArray], dimensions: Any, shape: tuple[int, ...]
) -> Shadows:
    operand_shadows, start = [], len(dimensions[1][0])
    for index, (operand, contracted, batched) in enumerate(zip(operands, *dimensions, strict=True)):
        remaining_axes = [axis for axis in range(operand.array.ndim) if axis not in contracted]
        order = [*batched, *(axis for axis in remaining_axes if axis not in batched)]
        reduced = reduce_shadows(operand.shadows, contracted)
        ordered = {
            f: x.transpose([remaining_axes.index(axis) for axis in order])
            for f, x in reduced.items()
        }
        stop = start + len(remaining_axes) - len(batched)
        shadows = broadcast_shadows(ordered, shape, [*range(len(batched)), *range(start, stop)])
        if _find_masks(other := operands[1 - index]):
            for fault, shadow in remove_nan_faults(operand.shadows).items():
                factors = [shadow, jnp.float32(other.array != 0)][:: -1 if index else 1]
                is_used = lax.dot_general(factors[0], factors[1], dimensions) > 0
                shadows[fault] = jnp.where(is_used, shadows[fault], 0)
        operand_shadows.append(shadows)
        start = stop
    return merge_shadows(operand_shadows)


def _propagate_gather(equation: Any, operands: list[TrackedArray]) -> Shadows:
    table, *indices = operands
    shadows, params = table.shadows, equation.params
    if not all(index.is_invariant for index in indices):
        shadows = remove_nan_faults(shadows)
    index_shadows = merge_shadows(index.shadows for index in indices)
    if equation.primitive.name == "gather":
        params = params | {"mode": lax.GatherScatterMode.CLIP, "fill_value": None}
        index_shadows = reduce_shadows(index_shadows, -1)
    arrays = [index.array for index in indices]
    gathered = {f: equation.primitive.bind(x, *arrays, **params) for f, x in shadows.items()}
    return merge_shadows([gathered, broadcast_over_gather(index_shadows, equation)])


def _is_finiteness_test(equation: Any) -> bool:
    """Return whether an equation implements `jnp.isnan`, `jnp.isinf` or `jnp.isfinite`."""
    name, atoms = equation.primitive.name, equation.invars
    if name not in ("eq", "gt", "lt", "ne"):
        return name == "is_finite"
    literals = [atom.val for atom in atoms if isinstance(atom, Literal)]
    return atoms[0] is atoms[1] or any(np.isinf(literal).all() for literal in literals)


def _is_elementwise(equation: Any) -> bool:
    if len(equation.outvars) != 1 or _AXIS_PARAMETERS.intersection(equation.params):
        return False
    shape = equation.outvars[0].aval.shape

    def is_broadcastable(operand_shape: tuple[int, ...]) -> bool:
        sizes = zip(operand_shape, shape, strict=False)
        return len(operand_shape) in (0, len(shape)) and all(a in (1, b) for a, b in sizes)

    has_body = any(jaxprs_in_params(equation.params))
    is_special = has_body or equation.primitive.name == "dynamic_update_slice"
    return not is_special and all(is_broadcastable(atom.aval.shape) for atom in equation.invars)
