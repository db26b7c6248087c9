"""Traversing pytrees one level at a time, and storing their structure as JSON."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import jax
from jax.tree_util import DictKey, GetAttrKey, keystr

from jaxsample.core.pytree import PyTree


@runtime_checkable
class HasComputedFields(Protocol):
    """A pytree node with array fields that either the user supplies or the library computes."""

    def find_computed_fields(self) -> Sequence[str]:
        """Return the names of the computed fields, which are compared with a tolerance."""


def is_library_node(node: Any) -> bool:
    """Return whether `node` is a pytree node of a class that jaxsample defines."""
    return type(node).__module__.startswith("jaxsample.") and is_node(node)


def is_node(value: Any) -> bool:
    """Return whether `value` is a pytree node rather than a leaf."""
    return jax.tree_util.is_tree_node(type(value))


def get_children(node: PyTree) -> list[tuple[Any, Any]]:
    """Return the key and the value of each direct child of a pytree node."""
    if node is None:
        return []
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(key, child) for (key,), child in children]


def get_derived_keys(node: PyTree) -> set[Any]:
    """Return the keys of the children that are declared with `derived()`."""
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return {GetAttrKey(field.name) for field in fields if field.metadata.get("derived")}


def find_computed_keys(node: PyTree) -> set[Any]:
    """Return the keys of the children that `HasComputedFields.find_computed_fields` names."""
    names = node.find_computed_fields() if isinstance(node, HasComputedFields) else ()
    return set(map(GetAttrKey, names))


def encode_structure(tree: PyTree) -> Any:
    """Return the structure of `tree` as JSON data, with each leaf replaced by its index."""
    indices = itertools.count()

    def encode_node(node: PyTree) -> Any:
        if node is None:
            return None
        if not is_node(node):
            return next(indices)
        children = get_children(node)
        keys, values = [key for key, _ in children], [encode_node(child) for _, child in children]
        names: list[Any] = [keystr((key,), simple=True) for key in keys]
        if type(node) in (list, tuple):
            kind = type(node).__name__
        elif isinstance(node, dict) and all(_has_json_key(key) for key in keys):
            kind = "OrderedDict" if isinstance(node, collections.OrderedDict) else "dict"
            names = [key.key for key in keys]
        elif all(isinstance(key, GetAttrKey) and key.name[0] != "_" for key in keys):
            kind = "namedtuple"
        else:
            kind = "OrderedDict"
        return {"type": kind, "keys": names, "children": values}

    return encode_node(tree)


def decode_structure(structure: Any, leaves: Sequence[Any]) -> PyTree:
    """Invert `encode_structure`. A user-defined node becomes a namedtuple or an OrderedDict."""
    if structure is None:
        return None
    if isinstance(structure, int):
        return leaves[structure]
    keys = structure["keys"]
    children = [decode_structure(child, leaves) for child in structure["children"]]
    match structure["type"]:
        case "list":
            return children
        case "tuple":
            return tuple(children)
        case "dict":
            return dict(zip(keys, children, strict=True))
        case "namedtuple":
            return collections.namedtuple("Variables", keys, rename=True)(*children)
    return collections.OrderedDict(zip(keys, children, strict=True))


def _has_json_key(key: Any) -> bool:
    return isinstance(key, DictKey) and type(key.key) in (str, int, float, bool)
