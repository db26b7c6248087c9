"""Detecting that a value which a user-defined function reads has changed since compilation.

`jit` freezes the globals and closure variables of a function when it first traces it. A user who
edits `mu = 3` in a notebook and samples again has not called `jit`, and expects the new value.
"""

import gc
import types
import weakref
import zlib
from typing import Any

import jax
import numpy as np

from jaxsample.tracing.references import (
    ReferenceWalk,
    get_referenced_values,
    is_user_function,
    is_user_module,
)

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, np.generic, types.NoneType)


def compute_fingerprint(value: Any) -> list[Any]:
    """Return a list that compares unequal once anything reachable from `value` has changed.

    The walk follows all data and user-defined code, but not the code of installed packages.
    """
    tokens: list[Any] = []
    walk = ReferenceWalk([value])
    for item in walk:
        if isinstance(item, _SCALAR_TYPES):
            tokens.append(repr(item))
        elif walk.is_visited(item):
            tokens.append(walk.get_label(item))
        else:
            walk.mark_visited(item, label=len(tokens))
            children = _get_children(item)
            tokens.append(_make_token(item, children))
            walk.push(children)
    return tokens


def find_reachable_arrays(value: Any) -> list[jax.Array]:
    """Return the JAX arrays that `compute_fingerprint` visits, and those in any closure."""
    arrays = []
    walk = ReferenceWalk([value])
    for item in walk:
        if isinstance(item, _SCALAR_TYPES) or walk.is_visited(item):
            continue
        walk.mark_visited(item)
        walk.push(_get_children(item))
        if isinstance(item, types.FunctionType):
            walk.push(item.__closure__ or ())
        elif isinstance(item, jax.Array):
            arrays.append(item)
    return arrays


def _make_token(item: Any, children: list[Any]) -> Any:
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return item.shape, item.dtype.str, zlib.crc32(item.tobytes())
    try:
        # The weak reference distinguishes a reused id from the original, and keeps nothing alive.
        return id(item), weakref.ref(item)
    except TypeError:
        return type(item), len(children) or repr(item)


def _get_children(item: Any) -> list[Any]:
    if isinstance(item, jax.Array | types.ModuleType):
        return []
    if isinstance(item, np.ndarray):
        return list(item.flat) if item.dtype.hasobject else []
    if isinstance(item, dict):
        return [type(item), *item, *item.values()]
    if isinstance(item, type):
        return [*item.__bases__, *vars(item).values()] if is_user_module(item.__module__) else []
    if isinstance(item, types.FunctionType):
        return get_referenced_values(item) if is_user_function(item) else [vars(item)]
    return gc.get_referents(item)
