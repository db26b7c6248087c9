"""Running a user-defined function with checks for invalid indices, integer overflow and NaN data.

A fault is attached to the elements that it affects, and propagates through the program. It
fails a check only if it reaches a result, a loop, a scatter, or an unsupported primitive.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr

from jaxsample.core.checks import Check, check_p
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import PyTree
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import as_arrays
from jaxsample.tracing.check_collection import collect_checks
from jaxsample.tracing.compilation import LIBRARY_SCOPE
from jaxsample.tracing.faults import detection, propagation
from jaxsample.tracing.faults.key_reuse import trace_with_key_checks
from jaxsample.tracing.faults.tracked import (
    Shadows,
    Source,
    SourceKind,
    TrackedArray,
    check_no_faults,
    merge_shadows,
)
from jaxsample.tracing.interpreter import (
    CONTROL_FLOW,
    bind_equation,
    find_carry_indices,
    interpret_jaxpr,
    is_rebuildable,
    rebuild_control_flow,
    trace_function,
    wrap_scalar,
)
from jaxsample.tracing.rewriting import is_inlinable_call

type Sources = Mapping[int, Source]
"""Maps the `id` of each array that a function closes over to its source."""

_CONSTANT = Source(SourceKind.CONSTANT, "an array in a global or a closure")
_STATE = Source(SourceKind.STATE, "the chain's state")
_DIRECT_PRIMITIVES = propagation.SHAPE_PRIMITIVES | {
    "add", "ceil", "convert_element_type", "floor", "mul", "neg", "round", "stop_gradient", "sub",
}  # fmt: skip


def name_sources(kind: SourceKind, name: str, tree: PyTree) -> dict[int, Source]:
    """Return a source for each leaf of `tree`, named by `name` and the leaf's key path."""
    leaves = jax.tree.leaves_with_path(tree)
    return {id(leaf): Source(kind, name + jax.tree_util.keystr(path)) for path, leaf in leaves}


def name_bound_arrays(function: PartitionedPyTree) -> dict[int, Source]:
    """Return a source for each array of a `Partial`, or of the owner of a method."""
    source = Source(SourceKind.DATA, "an array that is bound to the function")
    return dict.fromkeys(map(id, function.dynamic_leaves), source)


def call_with_fault_checks[T](
    compute: Callable[[], T], sources: Sources, *, detects_nan: bool = True
) -> T:
    """Return `compute()`, and mark the checks of its faults: of NaN data only if `detects_nan`."""
    jaxpr, unflatten = trace_function(compute)
    return unflatten(_evaluate_with_fault_checks(jaxpr, [], sources, detects_nan))


def draw_with_fault_checks[T](
    draw: Callable[[Array], T], key: Array, params: PyTree, sources: Sources, is_conditional: bool
) -> T:
    """Like `call_with_fault_checks` for `draw(key)`, and raise as `trace_with_key_checks` does."""
    jaxpr, unflatten = trace_with_key_checks(draw, key, params, is_conditional)
    return unflatten(_evaluate_with_fault_checks(jaxpr, [key], sources))


def collect_fault_checks(
    function: PartitionedPyTree, name: str, **arguments: PyTree
) -> list[Check]:
    """Return the checks of `function(*arguments.values())`, prefixed with `name`."""
    sources, values = name_bound_arrays(function), lax.stop_gradient(list(arguments.values()))
    for argument_name, value in zip(arguments, values, strict=True):
        sources |= name_sources(SourceKind.STATE, argument_name, value)

    def compute() -> PyTree:
        return as_arrays(function(*values), f"the result of {name}")

    checks = collect_checks(lambda: call_with_fault_checks(compute, sources))[1]
    return [dataclasses.replace(x, message=f"{name} failed: {x.message}") for x in checks]


def _evaluate_with_fault_checks(
    jaxpr: Jaxpr, inputs: Sequence[Array], sources: Sources, detects_nan: bool = True
) -> list[Array]:
    """Return the outputs of `jaxpr`, and mark the checks of its faults."""
    tracked = [TrackedArray(array, is_invariant=False) for array in inputs]
    return _check_and_unwrap(_FaultTracker(sources, detects_nan).evaluate_jaxpr(jaxpr, tracked))


@dataclasses.dataclass(frozen=True)
class _FaultTracker:
    """The equation rules of the fault checks."""

    sources: Sources
    detects_nan: bool
    is_library: bool = False
    """Whether the equations are the library's, in which faults propagate but are not detected."""

    def evaluate_jaxpr(self, jaxpr: Jaxpr, inputs: list[TrackedArray]) -> list[TrackedArray]:
        return interpret_jaxpr(jaxpr, inputs, self._evaluate_equation, self._track_constant)

    def _track_constant(self, constant: Any) -> TrackedArray:
        array = wrap_scalar(constant)
        if is_traced(constant):
            input_source = self.sources.get(id(constant), _STATE)
            tracked = TrackedArray(array, input_source, True, input_source.kind == SourceKind.DATA)
            return _add_nan_shadow(tracked) if self.detects_nan and tracked.is_data else tracked
        if self.is_library or not jnp.issubdtype(array.dtype, jnp.number):
            return TrackedArray(array, bound=1 if array.dtype == bool else math.inf)
        values = np.asarray(jax.device_get(constant))
        source = self.sources.get(id(constant), _CONSTANT) if values.ndim else None
        tracked = TrackedArray(array, source, is_direct=bool(source))
        if values.dtype.kind in "iu":
            bound = max(-int(values.min(initial=0)), int(values.max(initial=0)))
            return dataclasses.replace(tracked, bound=bound)
        if values.size <= 1:
            return dataclasses.replace(tracked, bound=float(np.abs(values).sum()))
        return _add_nan_shadow(tracked) if self.detects_nan and np.isnan(values).any() else tracked

    def _evaluate_equation(self, equation: Any, operands: list[TrackedArray]) -> list[TrackedArray]:
        name = equation.primitive.name
        if not self.is_library and LIBRARY_SCOPE in str(equation.source_info.name_stack).split("/"):
            return dataclasses.replace(self, is_library=True)._evaluate_equation(equation, operands)
        if is_inlinable_call(equation):
            return self._evaluate_call(equation, operands)
        if not self.is_library:
            detection.check_precision(equation, operands)
        if name == "remat2" or (name in CONTROL_FLOW and not self.is_library):
            return self._evaluate_control_flow(equation, operands)
        if equation.primitive is check_p:
            _check_and_unwrap(operands)
        arrays = bind_equation(equation, [operand.array for operand in operands])
        if not arrays:
            return []
        if name == "select_n" and _is_index_normalization(operands):
            return [self._track_normalized_index(arrays[0], operands[1])]
        results = _track_results(equation, operands, arrays)
        if name.startswith("scatter"):
            return [self._track_scatter(equation, results[0])]
        shadows = self._propagate_shadows(equation, operands)
        if not self.is_library:
            if not jnp.issubdtype(results[0].array.dtype, jnp.inexact):
                shadows[0] = propagation.promote_nan_faults(shadows[0])
            faults = _detect_faults(equation, results[0], self.detects_nan)
            shadows[0] = merge_shadows([shadows[0], faults])
        return [dataclasses.replace(x, shadows=y) for x, y in zip(results, shadows, strict=True)]

    def _propagate_shadows(self, equation: Any, operands: list[TrackedArray]) -> list[Shadows]:
        if (shadows := propagation.propagate_shadows(equation, operands)) is not None:
            return shadows
        if "call_jaxpr" in equation.params and not equation.effects:  # A custom derivative.
            inputs = [dataclasses.replace(x, array=lax.stop_gradient(x.array)) for x in operands]
            results = dataclasses.replace(self, is_library=True).evaluate_jaxpr(
                equation.params["call_jaxpr"], inputs
            )
            return [result.shadows for result in results]
        _check_and_unwrap(operands, include_nan=False)
        return [{} for _ in equation.outvars]

    def _evaluate_call(self, equation: Any, operands: list[TrackedArray]) -> list[TrackedArray]:
        name, body = equation.params["name"], equation.params["jaxpr"]
        if name == "_where":  # A user-written `where(x < 0, x + n, x)` may not be an index.
            operands = [dataclasses.replace(operands[0], primitive=""), *operands[1:]]
        if self.is_library or not (operands and operands[0].is_direct):
            return self.evaluate_jaxpr(body, operands)
        # These two functions of JAX hide an invalid label before any primitive indexes with it.
        labels, shadows = operands[0], {}
        if name == "_one_hot" and labels.array.dtype != bool:
            (iota,) = (inner for inner in body.eqns if inner.primitive.name == "iota")
            shadows = detection.detect_invalid_index(labels, iota.outvars[0].aval.size)
        is_bincount = name == "clip" and _is_called_from(equation, "bincount")
        if is_bincount and labels.is_data:
            shadows = detection.detect_negative_index(labels)
        labels = dataclasses.replace(labels, shadows=merge_shadows([labels.shadows, shadows]))
        results = self.evaluate_jaxpr(body, [labels, *operands[1:]] if shadows else operands)
        return [dataclasses.replace(results[0], is_direct=True)] if is_bincount else results

    def _evaluate_control_flow(
        self, equation: Any, operands: list[TrackedArray]
    ) -> list[TrackedArray]:
        carry_indices = find_carry_indices(equation)

        def track_input(array: Array, index: int) -> TrackedArray:
            outer = operands[index]
            bound = math.inf if index in carry_indices and array.dtype != bool else outer.bound
            return TrackedArray(array, outer.source, outer.is_direct, False, bound)

        def evaluate_body(body: Jaxpr, indices: range, inputs: list[Array], state: None) -> Any:
            # The predicate of a while loop reads its constants, and then the carries.
            all_indices = [*indices, *carry_indices][: len(inputs)]
            tracked = list(map(track_input, inputs, all_indices, strict=True))
            return _check_and_unwrap(self.evaluate_jaxpr(body, tracked), include_nan=False), None

        arrays = _check_and_unwrap(operands, include_nan=False)
        if not is_rebuildable(equation) or equation.params.get("branches_platforms"):
            arrays = bind_equation(equation, arrays)
        else:
            arrays = rebuild_control_flow(equation, arrays, evaluate_body, None)[0]
        return _track_results(equation, operands, arrays) if arrays else []

    def _track_normalized_index(self, array: Array, index: TrackedArray) -> TrackedArray:
        shadows = index.shadows
        if index.is_data and not self.is_library:
            shadows = merge_shadows([shadows, detection.detect_negative_index(index)])
        return dataclasses.replace(index, array=array, shadows=shadows, primitive="", operands=())

    def _track_scatter(self, equation: Any, result: TrackedArray) -> TrackedArray:
        """Check a scatter immediately: a shadow of its table would cost a copy for each update."""
        name, axes = equation.primitive.name, equation.params["dimension_numbers"]
        table, indices, updates = result.operands
        shadows = propagation.reduce_shadows(indices.shadows, -1)
        # JAX functions, such as jnp.repeat, drop computed indices on purpose.
        is_clipped = equation.params["mode"] == lax.GatherScatterMode.CLIP
        if indices.is_direct and not (self.is_library or is_clipped):
            sizes = [table.array.shape[axis] for axis in axes.scatter_dims_to_operand_dims]
            invalid = detection.detect_invalid_positions(indices, sizes, [1] * len(sizes))
            shadows = merge_shadows([shadows, invalid])
        if name == "scatter-add" and shadows:
            has_weight = (updates.array != 0).any(axes.update_window_dims)
            shadows = {fault: jnp.where(has_weight, x, 0) for fault, x in shadows.items()}
        check_no_faults(shadows)
        _check_and_unwrap([table, updates], include_nan=False)
        if not self.is_library:
            check_no_faults(detection.detect_overflow(equation, result))
        if not indices.is_invariant:
            return result
        return dataclasses.replace(
            result, shadows=propagation.propagate_scatter_nan(equation, result)
        )


def _check_and_unwrap(values: list[TrackedArray], include_nan: bool = True) -> list[Array]:
    """Mark the checks of the values' faults, and return their arrays."""
    for value in values:
        check_no_faults(value.shadows, include_nan)
    return [value.array for value in values]


def _track_results(
    equation: Any, operands: list[TrackedArray], arrays: list[Array]
) -> list[TrackedArray]:
    name = equation.primitive.name
    if name in ("dynamic_slice", "gather"):
        direct = [operand for operand in operands[:1] if operand.is_direct]
    else:
        direct = [x for x in operands if x.is_direct and name in _DIRECT_PRIMITIVES]
    sources = [operand.source for operand in direct or operands if operand.source]
    template = TrackedArray(
        None,
        source=max(sources, key=lambda source: source.kind, default=None),
        is_direct=bool(direct),
        is_invariant=all(operand.is_invariant for operand in operands),
        bound=detection.compute_bound(equation, operands) if len(arrays) == 1 else math.inf,
        primitive=name,
        operands=tuple(operands),
    )
    return [dataclasses.replace(template, array=wrap_scalar(array)) for array in arrays]


def _detect_faults(equation: Any, result: TrackedArray, detects_nan: bool) -> Shadows:
    """Return the shadows of the faults that arise in an equation other than a scatter."""
    name = equation.primitive.name
    if name in ("dynamic_slice", "gather"):
        shadows = propagation.broadcast_over_gather(
            _detect_invalid_reads(equation, result), equation
        )
        indices = result.operands[1:]
        reads_one_row = all(index.array.ndim <= 1 for index in indices)
        is_varying = not all(x.is_invariant for x in indices)
        if detects_nan and result.is_data and reads_one_row and is_varying:
            shadows |= _add_nan_shadow(result).shadows
        return shadows
    if name == "dynamic_update_slice":
        table, update, *starts = result.operands
        shapes = table.array.shape, update.array.shape
        invalid = map(detection.detect_invalid_index, starts, *shapes, strict=True)
        check_no_faults(merge_shadows(invalid))
    return detection.detect_overflow(equation, result)


def _detect_invalid_reads(equation: Any, result: TrackedArray) -> Shadows:
    (table, *indices), params = result.operands, equation.params
    shape, windows = table.array.shape, params["slice_sizes"]
    if equation.primitive.name == "dynamic_slice":
        invalid = map(detection.detect_invalid_index, indices, shape, windows, strict=True)
        return merge_shadows(invalid)
    # `vmap` turns a dynamic slice into a gather that clips, and that collapses no axis.
    is_clipped = params["mode"] == lax.GatherScatterMode.CLIP
    if is_clipped and params["dimension_numbers"].collapsed_slice_dims:
        return {}
    if not is_clipped and _has_explicit_fill_value(equation):
        return {}
    axes = params["dimension_numbers"].start_index_map
    return detection.detect_invalid_positions(
        indices[0], [shape[axis] for axis in axes], [windows[axis] for axis in axes]
    )


def _has_explicit_fill_value(equation: Any) -> bool:
    """Return whether a gather's fill value differs from JAX's: NaN, an integer limit or True."""
    value, dtype = equation.params["fill_value"], equation.outvars[0].aval.dtype
    if value is None or value != value:
        return False
    limits = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else None
    return not (limits and value == (limits.min or limits.max))


def _is_index_normalization(operands: list[TrackedArray]) -> bool:
    """Return whether a selection is `where(index < 0, index + size, index)`, as `jnp` makes it."""
    predicate, index, shifted = operands[0], operands[1], operands[-1]
    return (
        (predicate.primitive, shifted.primitive) == ("lt", "add")
        and predicate.operands[0] is index is shifted.operands[0]
        and predicate.operands[1].bound == 0
    )


def _is_called_from(equation: Any, function_name: str) -> bool:
    traceback = equation.source_info.traceback
    return any(
        frame.function_name == function_name for frame in (traceback and traceback.frames) or ()
    )


def _add_nan_shadow(data: TrackedArray) -> TrackedArray:
    if not jnp.issubdtype(data.array.dtype, jnp.floating):
        return data
    return dataclasses.replace(data, shadows=detection.detect_nan(data))
