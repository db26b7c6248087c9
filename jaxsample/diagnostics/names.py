"""Unique names for the variables and scalars of a pytree of draws."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxsample.core.pytree import format_key_path


def name_variables(paths: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[str]:
    """Return a name for each variable, such that no two variables or scalars share a name.

    A name is the variable's key path joined by dots. Variables whose dotted names collide are
    named in subscript notation instead: `['a']['b']` and `['a.b']`.

    Args:
        paths: The key path of each variable.
        shapes: The shape of one draw of each variable.
    """
    names = [format_key_path(path) for path in paths]
    while True:
        labels = [
            {name, *name_scalars(name, shape)} for name, shape in zip(names, shapes, strict=True)
        ]
        counts = collections.Counter(label for group in labels for label in group)
        duplicates = {label for label, count in counts.items() if count > 1}
        if not duplicates:
            return names
        renamed = [
            jax.tree_util.keystr(path) if group & duplicates else name
            for path, name, group in zip(paths, names, labels, strict=True)
        ]
        if renamed == names:
            raise ValueError(
                f"Several variables have the key path {min(duplicates)}. Give them distinct keys."
            )
        names = renamed


def name_scalars(name: str, shape: tuple[int, ...]) -> list[str]:
    """Return the names of a variable's scalars in row-major order, such as "beta[0, 2]"."""
    if not shape:
        return [name]
    return [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)]
