"""Comparing a call with the `call-0` entry of a checkpoint of format 1.

That entry holds two lists of arrays without names: the `given` arguments, then the values that
functions read. The traversals here reproduce their order and the digest `source`, and so must not
change. A field that was added to the library later has to be `derived()` or in `ADDED_FIELDS`.
"""

import ast
import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from jaxsample.core.partition import (
    PartitionedPyTree,
    find_custom_nodes,
    find_partitioned_trees,
    is_traceable,
)
from jaxsample.core.pytree import PyTree, get_options
from jaxsample.distributions.gaussian import Gaussian
from jaxsample.kernel import Kernel
from jaxsample.models.base import EnergyModel
from jaxsample.models.gaussian_field import GaussianField
from jaxsample.models.graph_model import GraphModel
from jaxsample.models.ising.model import Ising
from jaxsample.sampling.checkpoint.arguments import are_close
from jaxsample.sampling.checkpoint.digests import compute_digest, to_numpy
from jaxsample.sampling.checkpoint.storage import Entry
from jaxsample.sampling.checkpoint.trees import (
    find_computed_keys,
    get_children,
    get_derived_keys,
    is_library_node,
    is_node,
)
from jaxsample.sampling.program import SamplingProgram
from jaxsample.tracing.references import ReferenceWalk, get_referenced_values, is_user_function

ADDED_FIELDS = set(map(GetAttrKey, ("deviations", "divergence_count", "field_error", "rounding")))
"""Fields of kernels, models and states that format 1 lacks. Those of a state start at zero."""

_OPTIONS = "names", "random_scan", "elementwise", "num_steps", "order", "tunes", "records_all"


class _Derived(NamedTuple):
    """An array that the library computed, which is compared with a tolerance."""

    array: Any


class _FlattenedModel(NamedTuple):
    """A model that was stored with all the arrays of its internal representation."""

    model: Gaussian | GraphModel


_LEAF_TYPES = str, int, float, np.generic, np.ndarray, jax.Array, _Derived, _FlattenedModel


def find_difference(program: SamplingProgram, start: PyTree, entry: Entry) -> str | None:
    """Return how the call in `entry` differs from this one, or None. Settings are not compared."""
    inputs, argument_count = (
        (program.kernel, program.record, start, program.streaming),
        entry.metadata["given"],
    )
    if not _match_arrays(_iterate_argument_leaves(inputs), entry.arrays[:argument_count]):
        return "the model, the data or the start has changed"
    static_leaves = [
        leaf.value for part in find_partitioned_trees(inputs) for leaf in part.static_leaves if leaf
    ]
    options = [
        option for node in find_custom_nodes(program.kernel) for option in _get_option_values(node)
    ]
    items = list(_iterate_reachable([options, static_leaves]))
    floats = np.array([item for item in items if isinstance(item, float)])
    arrays = [item for item in items if not isinstance(item, str | int | float)]
    if not _match_arrays([floats, *arrays], entry.arrays[argument_count:]):
        return "a global or closure variable that a function reads has changed"
    source = compute_digest(f"{item};".encode() for item in items if isinstance(item, str | int))
    if source != entry.metadata["source"]:
        return "the source of a function, an option, or an integer or string it reads has changed"
    return None


def _get_option_values(node: Any) -> list[Any]:
    declared = get_options(node)
    values = (
        declared.get(name) if is_library_node(node) else getattr(node, name, None)
        for name in _OPTIONS
    )
    return [value for value in values if value is not None]


def _iterate_argument_leaves(node: PyTree, is_partitioned: bool = False) -> Iterator[Any]:
    """Yield the leaves of a pytree. In a `PartitionedPyTree`, derived arrays were stored too."""
    if isinstance(node, PartitionedPyTree):
        yield from _iterate_argument_leaves(node.value, is_partitioned=True)
    elif is_partitioned and isinstance(node, Gaussian | GraphModel):
        yield _FlattenedModel(node)
    elif isinstance(node, EnergyModel) and not is_partitioned:
        edges = node.edges if isinstance(node, GraphModel) else None
        yield from jax.tree.leaves((node.params, node.beta, edges, list(node.values or ())))
    elif isinstance(node, Gaussian):
        covariance = np.atleast_2d(to_numpy(node.covariance))
        scales = np.sqrt(np.diag(covariance))
        yield from (
            node.mean,
            _Derived(scales),
            _Derived(covariance / np.outer(scales, scales) + 2),
        )
    elif (
        isinstance(node, Kernel)
        and hasattr(node, "model")
        and not (is_partitioned or is_library_node(node))
    ):
        yield from _iterate_argument_leaves([node.model, getattr(node, "conditions", None)])
    elif is_node(node):
        derived_keys, computed_keys = get_derived_keys(node), find_computed_keys(node)
        for key, child in get_children(node):
            if key in ADDED_FIELDS and is_library_node(node):
                continue
            if key in computed_keys:
                yield _Derived(child)
            elif key not in derived_keys:
                yield from _iterate_argument_leaves(child, is_partitioned)
            elif is_partitioned:
                yield from map(_Derived, jax.tree.leaves(child))
    elif not is_partitioned or is_traceable(node):
        yield node


def _iterate_reachable(items: Iterable[Any]) -> Iterator[Any]:
    """Yield the texts and the numbers that `items` hold or read."""
    walk = ReferenceWalk(items)
    for item in walk:
        if isinstance(item, _LEAF_TYPES):
            yield item
        elif walk.is_visited(item):
            continue
        elif is_user_function(item):
            walk.mark_visited(item)
            with contextlib.suppress(OSError):  # A function from `exec` has no source.
                yield _get_source(item.__code__)
            walk.push(get_referenced_values(item))
        elif isinstance(item, functools.partial):
            walk.push([item.func, *item.args, *item.keywords.values()])
        elif is_user_function(getattr(item, "__wrapped__", None)):
            walk.push([item.__wrapped__])
        elif isinstance(item, dict | frozendict | list | tuple):
            walk.mark_visited(item)
            elements = item.values() if isinstance(item, Mapping) else item
            walk.push(elements)
        elif is_node(item):
            walk.push(_iterate_argument_leaves(item))
        elif callable(item) and not (name := getattr(item, "__name__", "_")).startswith("_"):
            yield name


def _get_source(code: types.CodeType) -> str:
    if code.co_name != "<lambda>":
        return inspect.getsource(code)
    nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    lambdas = (n for n in nodes if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno)
    return ", ".join(map(ast.unparse, lambdas))


def _match_arrays(expected: Iterable[Any], arrays: list[np.ndarray]) -> bool:
    stored = collections.deque(arrays)
    try:
        return all(_consume_item(item, stored) for item in expected) and not stored
    except IndexError:  # Fewer arrays were stored than expected.
        return False


def _consume_item(item: Any, stored: collections.deque[np.ndarray]) -> bool:
    """Remove the arrays of one item from the front of `stored`, and return whether they match."""
    if isinstance(item, _Derived):
        return are_close(to_numpy(item.array), stored.popleft())
    if not isinstance(item, _FlattenedModel):
        return _are_equal(item, stored.popleft())
    if isinstance(model := item.model, GraphModel):
        return _consume_graph_model(model, stored)
    mean, precision, covariance, _, _ = [stored.popleft() for _ in range(5)]
    is_same_matrix = _are_equal(model.precision, precision) or _are_equal(
        model.covariance, covariance
    )
    return _are_equal(model.mean, mean) and is_same_matrix


def _consume_graph_model(model: GraphModel, stored: collections.deque[np.ndarray]) -> bool:
    """Compare the edges, the parameters and beta, and skip the stored layout of the graph."""
    if not _are_equal(model.edges, stored.popleft()):
        return False
    integers = []
    while stored[0].dtype.kind in "iu":
        integers.append(stored.popleft())
    if isinstance(model, Ising):
        return _consume_ising_weights(model, integers, stored)
    if not all(_are_equal(x, stored.popleft()) for x in (*model.params.values(), model.beta)):
        return False
    if isinstance(model, GaussianField):
        stored.popleft()  # The connected components.
        if stored and stored[0].dtype == bool and stored[0].ndim == 0:
            stored.popleft()  # Whether the precision matrix is positive definite.
    return True


def _consume_ising_weights(
    model: Ising, integers: list[np.ndarray], stored: collections.deque[np.ndarray]
) -> bool:
    """Decode couplings, fields, scale, an optional shared field and matrix, offset and beta."""
    is_integral = stored[0].ndim == 0
    couplings, fields = integers[-2:] if is_integral else (stored.popleft(), stored.popleft())
    scale, constants = stored.popleft(), (model.offset, model.beta)
    couplings, fields = (scale * array.astype(scale.dtype) for array in (couplings, fields))
    is_followed_by_constants = len(stored) > 2 and all(
        _are_equal(constant, stored[index]) for index, constant in enumerate(constants, 1)
    )
    if stored[0].ndim == 0 and (stored[1].ndim == 2 or is_followed_by_constants):
        fields = fields + stored.popleft()
    if stored[0].ndim == 2:
        stored.popleft()
    return (
        _are_equal(model.couplings, couplings)
        and _are_equal(model.fields.ravel(), fields.ravel())
        and all(_are_equal(constant, stored.popleft()) for constant in constants)
    )


def _are_equal(value: Any, stored: np.ndarray) -> bool:
    return np.array_equal(to_numpy(value), stored, equal_nan=True)
