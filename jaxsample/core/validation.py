"""Convert and validate user arguments. Each error names the argument."""

import inspect
import numbers
import operator
import types
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsample.core.precision import check_variation_after_cast
from jaxsample.core.pytree import PyTree

MAX_COUNT = 2**31 - 1
# Parameter names with a single meaning. In contrast, "params" or "beta" may denote a position.
_UNAMBIGUOUS_NAMES = frozenset({"key", "rest", "site", "statistics"})

type NumericInput = ArrayLike | Sequence[Any]
"""An array, a number, or nested lists of numbers."""


def as_count(value: Any, name: str, minimum: int = 1, maximum: int = MAX_COUNT) -> int:
    """Return `value` as an int from `minimum` to `maximum`. A float such as 1e4 is accepted."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} determines array shapes, so it cannot be traced. "
            "Pass a Python int, through static_argnames if it is an argument of a jitted function."
        )
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    count = operator.index(value)
    if not minimum <= count <= maximum:
        raise ValueError(f"{name} must be from {minimum:,} to {maximum:,}, but got {count:,}.")
    return count


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    """Return `shape` as a tuple. An int is the length of a vector."""
    sizes = shape if isinstance(shape, tuple | list) else np.atleast_1d(shape).tolist()
    return tuple(as_count(size, "each size in shape", minimum=0) for size in sizes)


def as_array(value: Any, name: str) -> Array:
    """Return `value` as a strongly typed array, so that 0.8 and float32(0.8) compile once."""
    if isinstance(value, jax.Array):
        return value.astype(value.dtype) if getattr(value, "weak_type", False) else value
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return as_array(jnp.asarray(value), name)
    array = as_host_array(value, name)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} must be numeric, but got {type(value).__name__}: {value!r:.80}")
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    if array.dtype.kind in "iu" and not np.array_equal(narrowed, array):
        raise ValueError(
            f"{name} contains {array[narrowed != array][0]}, too large for {narrowed.dtype}. "
            "Pass floats, or turn on jax_enable_x64."
        )
    # Kept on the host: a compiled call transfers it several times faster than `device_put` does.
    return cast(Array, narrowed)


def as_host_array(value: Any, name: str) -> np.ndarray:
    """Return `np.asarray(value)`, or raise an error that names the argument."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Fill or drop them first.")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error


def as_floats(value: Any, name: str) -> Array:
    """Return a real `value` as an array of float32 or wider."""
    if isinstance(value, int):
        value = float(value)
    array = as_array(value, name)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, but got {array.dtype}.")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(jnp.result_type(float))
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def as_arrays(tree: PyTree, name: str, keep_non_numeric: bool = False) -> PyTree:
    """Convert the leaves of `tree` to arrays. A list of Python numbers becomes one array.

    `keep_non_numeric` is for user data. It preserves non-numeric leaves, and ints and bools inside
    custom nodes, and raises if the cast to float32 would erase the variation of the data.
    """
    if keep_non_numeric:
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_number_list):
            is_on_host = _is_numeric(leaf) and not isinstance(leaf, jax.Array)
            if is_on_host and (data := as_host_array(leaf, name)).dtype == np.float64:
                check_variation_after_cast(data, name + jax.tree_util.keystr(path))

    def convert_leaf(leaf: Any) -> Any:
        return leaf if keep_non_numeric and not _is_numeric(leaf) else as_array(leaf, name)

    def is_static_int(leaf: Any) -> bool:
        return keep_non_numeric and isinstance(leaf, int)

    return map_numeric_leaves(
        convert_leaf, lambda leaf: leaf if is_static_int(leaf) else convert_leaf(leaf), tree
    )


def map_numeric_leaves(
    function: Callable[[Any], Any], custom_node_function: Callable[[Any], Any], tree: PyTree
) -> PyTree:
    """Map `function` over leaves and number lists, and the second function in custom nodes."""

    def is_custom_node(node: Any) -> bool:
        is_builtin = isinstance(node, dict | list | tuple | types.NoneType)
        return not is_builtin and jax.tree_util.is_tree_node(type(node))

    def map_node(node: Any) -> Any:
        if is_custom_node(node):
            return jax.tree.map(custom_node_function, node, is_leaf=is_number_list)
        return function(node)

    return jax.tree.map(
        map_node, tree, is_leaf=lambda node: is_number_list(node) or is_custom_node(node)
    )


def _is_numeric(value: Any) -> bool:
    if isinstance(value, numbers.Number | jax.Array) or is_number_list(value):
        return True
    return hasattr(value, "__array__") and np.asarray(value).dtype.kind not in "OSU"


def is_number_list(value: Any) -> bool:
    """Return whether `value` is a non-empty, possibly nested list of scalar numbers."""
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(
            isinstance(item, numbers.Number | np.bool_) or is_number_list(item) for item in value
        )
    )


def check_callable(function: Any, name: str, arguments: Sequence[str]) -> None:
    """Raise `TypeError` unless `function` accepts the positional `arguments`, in that order."""
    requirement = f"{name} must be a function of ({', '.join(arguments)})"
    if not callable(function):
        raise TypeError(f"{requirement}, but got {function!r:.80}.")
    try:
        # An annotation may name what is imported only for type checkers.
        signature = inspect.signature(function, annotation_format=Format.STRING)
    except ValueError:  # Some extension functions have no signature.
        return
    try:
        bound = signature.bind(*arguments)
    except TypeError:
        raise TypeError(f"{requirement}, but it takes {signature}.") from None
    for actual, expected in zip(bound.arguments, arguments, strict=False):
        if expected in _UNAMBIGUOUS_NAMES.intersection(bound.arguments) and actual not in (
            expected,
            "_",
        ):
            raise TypeError(f"{requirement}, in that order, but it takes {signature}.")


def as_scalar(value: Any, name: str) -> Array:
    """Return a real `value` of size 1, such as a log density or an energy, with shape ()."""
    array = as_floats(value, name)
    if array.size != 1:
        raise ValueError(
            f"{name} must be a scalar, but has shape {array.shape}. "
            "Write it for a single point, and sum over that point's coordinates."
        )
    return array.reshape(())


def as_points(value: Any, point_shape: tuple[int, ...]) -> Array:
    """Return an array of points, each with `point_shape` on the trailing axes."""
    points = as_floats(value, "x")
    if points.shape[max(points.ndim - len(point_shape), 0) :] != point_shape:
        raise ValueError(
            f"x must end in the shape of one point, {point_shape}, but has shape {points.shape}."
        )
    return points
