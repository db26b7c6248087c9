"""Partition user-defined functions and objects into dynamic and static leaves, for `jit`."""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsample.core.pytree import pytree_dataclass, static
from jaxsample.core.validation import as_arrays


class StaticLeaf:
    """A leaf that JAX cannot trace. It compares by value if hashable, and otherwise by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self._key = (type(value), value)
        except TypeError:
            self._key = (type(value), id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticLeaf) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self.value)

    def to_weak_leaf(self) -> StaticLeaf:
        """Return a cache key with a weak reference, if no other object can equal the value."""
        value_type: Any = type(self.value)
        is_unique = value_type.__eq__ is object.__eq__ or self._key[1] is not self.value
        return WeakStaticLeaf(self.value) if is_unique and value_type.__weakrefoffset__ else self


class WeakStaticLeaf(StaticLeaf):
    """A weakly referenced `StaticLeaf`, which equals no other once its value is freed."""

    def __init__(self, value: Any) -> None:
        self._reference, self._hash = weakref.ref(value), id(value)

    @property
    def value(self) -> Any:
        return self._reference()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeakStaticLeaf) and self.value is other.value is not None


@pytree_dataclass
class PartitionedPyTree:
    """Any Python value, as dynamic leaves (arrays and floats) and static leaves (all others)."""

    dynamic_leaves: tuple[Any, ...]
    static_leaves: tuple[StaticLeaf | None, ...] = static()
    treedef: Any = static()
    node_types: tuple[type, ...] = static()
    node_attributes: tuple[tuple[int, str, bool | str], ...] = static()
    """(node index, name, value) of each attribute that a flatten-unflatten round trip loses."""

    @property
    def value(self) -> Any:
        """The original value, recombined from its leaves."""
        dynamic = iter(self.dynamic_leaves)
        leaves = [next(dynamic) if leaf is None else leaf.value for leaf in self.static_leaves]
        value = jax.tree.unflatten(self.treedef, leaves)
        for node_index, name, attribute in self.node_attributes:
            vars(find_custom_nodes(value)[node_index])[name] = attribute
        return value

    def __call__(self, *arguments: Any) -> Any:
        """Call a function that `partition_function` partitioned."""
        return _call_bound(self.value, *arguments)

    def wrap_with_adapter(self, adapter: Callable[..., Any]) -> PartitionedPyTree:
        """Return the partitioned function `lambda *arguments: adapter(self, *arguments)`."""
        return partition_tree((_call_adapter, (adapter, self.value), {}))


def _call_bound(bound_function: Any, *arguments: Any) -> Any:
    function, bound_arguments, keywords = bound_function
    return function(*bound_arguments, *arguments, **keywords)


def _call_adapter(adapter: Callable[..., Any], bound_function: Any, *arguments: Any) -> Any:
    return adapter(functools.partial(_call_bound, bound_function), *arguments)


def partition_tree(value: Any, arrays_only: bool = False) -> PartitionedPyTree:
    """Partition `value`, so that new arrays and floats inside it do not cause a recompilation.

    With `arrays_only`, Python floats are static.
    """

    def is_dynamic(leaf: Any) -> bool:
        return is_traceable(leaf) and not (arrays_only and isinstance(leaf, float))

    leaves, treedef = jax.tree.flatten(value)
    dynamic_leaves = tuple(filter(is_dynamic, leaves))
    static_leaves = tuple(None if is_dynamic(leaf) else StaticLeaf(leaf) for leaf in leaves)
    nodes = find_custom_nodes(value)
    copies = find_custom_nodes(jax.tree.unflatten(treedef, leaves)) if nodes else []
    # For example, a NumPyro distribution loses `_validate_args`, which changes its density.
    attributes = tuple(
        (node_index, name, attribute)
        for node_index, (node, copy) in enumerate(zip(nodes, copies, strict=True))
        for name, copied_attribute in getattr(copy, "__dict__", {}).items()
        if copied_attribute is None
        and isinstance(attribute := inspect.getattr_static(node, name, None), bool | str)
    )
    node_types = tuple(map(type, nodes))
    return PartitionedPyTree(dynamic_leaves, static_leaves, treedef, node_types, attributes)


def partition_function(function: Callable[..., Any]) -> PartitionedPyTree:
    """Partition a function. The arrays in a `Partial` or in a method's instance are dynamic."""
    if isinstance(function, PartitionedPyTree):
        return function
    if isinstance(function, jax.tree_util.Partial):
        bound = as_arrays((function.args, function.keywords), "an argument", keep_non_numeric=True)
        return partition_tree((function.func, *bound))
    if inspect.ismethod(function):
        return partition_tree((function.__func__, (function.__self__,), {}))
    return partition_tree((function, (), {}))


def find_partitioned_trees(tree: Any) -> list[PartitionedPyTree]:
    """Return the `PartitionedPyTree` nodes of `tree`."""
    return list(filter(_is_partitioned, jax.tree.leaves(tree, is_leaf=_is_partitioned)))


def weaken_references(tree: Any) -> Any:
    """Return a pytree whose treedef, as a cache key, keeps no user-defined function alive."""
    return _map_static_leaves(StaticLeaf.to_weak_leaf, tree)


def restore_references(tree: Any) -> Any:
    """Undo `weaken_references`, while the original pytree is alive."""
    return _map_static_leaves(lambda leaf: StaticLeaf(leaf.value), tree)


def _map_static_leaves(function: Callable[[StaticLeaf], StaticLeaf], tree: Any) -> Any:
    def replace_leaves(node: Any) -> Any:
        if not _is_partitioned(node):
            return node
        leaves = tuple(leaf and function(leaf) for leaf in node.static_leaves)
        return dataclasses.replace(node, static_leaves=leaves)

    return jax.tree.map(replace_leaves, tree, is_leaf=_is_partitioned)


def _is_partitioned(node: Any) -> bool:
    return isinstance(node, PartitionedPyTree)


def find_custom_nodes(tree: Any) -> list[Any]:
    """Return the internal nodes of `tree` that are not built-in containers."""
    nodes = []

    def collect_node(node: Any) -> bool:
        if type(node).__module__ != "builtins" and jax.tree_util.is_tree_node(type(node)):
            nodes.append(node)
        return False

    jax.tree.leaves(tree, is_leaf=collect_node)
    return nodes


def is_traceable(leaf: Any) -> bool:
    """Return whether a leaf is an argument of a compiled program, rather than a static value."""
    # Python integers stay static: inside an object they are usually sizes.
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | float)
