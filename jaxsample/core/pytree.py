"""Frozen dataclasses that are pytrees, and functions that compare, select and format pytrees."""

import dataclasses
import functools
import math
import weakref
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

type PyTree = Any

_MAX_PRINTED_SIZE = 8
_CLASSES_WITH_CUSTOM_REPR: weakref.WeakSet[type] = weakref.WeakSet()


def static(**options: Any) -> Any:
    """Declare a field of a `pytree_dataclass` as static metadata instead of a pytree child.

    A static value is never traced, so it can determine shapes and Python control flow. It must be
    hashable, and each new value causes a recompilation.

    Args:
        **options: Passed to `dataclasses.field`, such as `default`.

    Returns:
        The field specifier.

    Examples:
        >>> @js.pytree_dataclass
        ... class Leapfrog:
        ...     step_size: float
        ...     step_count: int = js.static(default=10)
        >>> jax.tree.leaves(Leapfrog(0.1))
        [0.1]
    """
    return dataclasses.field(metadata={"static": True}, **options)


def option(name: str, **options: Any) -> Any:
    """Declare a static field of a kernel or block whose value changes the draws.

    Checkpoints store the value under `name`. Keep `name` when the field is renamed.
    """
    return dataclasses.field(metadata={"static": True, "option": name}, **options)


def derived(*, is_static: bool = False, **options: Any) -> Any:
    """Declare a field that checkpoints do not compare, since the other fields determine the draws.

    Checkpoints compare every array field that is not `derived`. Every static field of a kernel or
    block is either an `option` or `derived`.
    """
    return dataclasses.field(metadata={"static": is_static, "derived": True}, **options)


def get_options(node: Any) -> dict[str, Any]:
    """Return the values of a node's `option` fields, by the names that checkpoints use."""
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return {
        field.metadata["option"]: getattr(node, field.name)
        for field in fields
        if "option" in field.metadata
    }


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(static, option, derived)
)
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Turn a class into a frozen dataclass, and register it as a pytree.

    Each field is a pytree child unless it is declared with `js.static`, so new array or float
    values do not cause a recompilation. Instances compare by identity. JAX calls the constructor
    with tracers and placeholders, so validate arguments in a factory function.

    Args:
        cls: A class with annotated fields. A `__repr__` that it defines, or inherits from a class
            that is not a dataclass, is kept.

    Returns:
        The same class.

    Examples:
        >>> @js.pytree_dataclass
        ... class Prior:
        ...     scale: float
        ...     family: str = js.static()
        >>> jax.tree.map(lambda leaf: 2 * leaf, Prior(1.5, "normal"))
        Prior(scale=3.0, family='normal')
    """
    has_custom_repr = "__repr__" in vars(cls) or any(
        "__repr__" in vars(base) and not dataclasses.is_dataclass(base)
        for base in cls.__mro__[1:-1]
    )
    if has_custom_repr:
        _CLASSES_WITH_CUSTOM_REPR.add(cls)
    return jax.tree_util.register_dataclass(
        dataclasses.dataclass(frozen=True, eq=False, repr=not has_custom_repr)(cls)
    )


def require_factory_methods[T](cls: type[T]) -> type[T]:
    """Make a constructor call with wrong arguments raise an error that lists the static methods."""
    dataclass_init = cls.__init__
    factories = [name for name, member in vars(cls).items() if isinstance(member, staticmethod)]
    calls = ", ".join(f"js.{cls.__name__}.{name}(...)" for name in factories)

    @functools.wraps(dataclass_init)
    def initialize(*arguments: Any, **keywords: Any) -> None:
        try:
            dataclass_init(*arguments, **keywords)
        except TypeError:
            raise TypeError(f"js.{cls.__name__} is not called directly. Use {calls}.") from None

    cls.__init__ = initialize  # type: ignore[method-assign]
    return cls


def count_tree_bytes(tree: PyTree) -> int:
    """Return the total size in bytes of a pytree of arrays or `ShapeDtypeStruct`s."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def count_rows(tree: PyTree) -> int:
    """Return the common length of the leaves' first axis, or 0 if there is none."""
    lengths = {leaf.shape[0] if leaf.ndim else 0 for leaf in jax.tree.leaves(tree)}
    return lengths.pop() if len(lengths) == 1 else 0


def get_structure_and_shapes(tree: PyTree) -> tuple[Any, list[tuple[int, ...]]]:
    """Return the treedef and the leaves' shapes, to compare pytrees regardless of dtype."""
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]


def get_tree_signature(tree: PyTree) -> tuple[Any, list[tuple[tuple[int, ...], Any]]]:
    """Return the treedef and each leaf's shape and dtype, to compare pytrees.

    Weak types and shardings are ignored. For a leaf that is not an array, its type is the dtype.
    """
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, [(getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves]


def select_tree(condition: ArrayLike, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Apply `jnp.where` to each pair of leaves, with `condition` matched to the leading axes."""

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        trailing_axes = range(jnp.ndim(condition), true_leaf.ndim)
        return jnp.where(jnp.expand_dims(condition, trailing_axes), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)


def format_tree(tree: PyTree) -> str:
    """Format a pytree with each array as its dtype and shape, such as {'x': float32[4,2]}.

    A `pytree_dataclass` with a custom `__repr__`, which may read its arrays, is formatted by that.
    """
    return repr(jax.tree.map(_LeafLabel, tree, is_leaf=_has_custom_repr))


def format_array(array: Any) -> str:
    """Format a small array as its values, and a larger one as its dtype and shape."""
    return str(array) if getattr(array, "size", 1) <= _MAX_PRINTED_SIZE else format_tree(array)


def format_key_path(path: tuple[Any, ...]) -> str:
    """Return the dotted name of the variable at a key path, or "x" for the root."""
    return jax.tree_util.keystr(path, simple=True, separator=".") or "x"


def _has_custom_repr(node: Any) -> bool:
    return type(node) in _CLASSES_WITH_CUSTOM_REPR


class _LeafLabel:
    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf

    def __repr__(self) -> str:
        if _has_custom_repr(self.leaf) or not hasattr(self.leaf, "dtype"):
            return repr(self.leaf)
        return f"{self.leaf.dtype}[{','.join(map(str, self.leaf.shape))}]"
