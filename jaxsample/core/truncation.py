"""Turn JAX's warning about a truncating indexed update into an exception."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxsample.core.pytree import PyTree


def eval_shape_without_truncation(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Like `jax.eval_shape`, but raise `FutureWarning` if `x.at[i].set(0.5)` would truncate."""
    thread_ids = {threading.get_ident()}

    # `warnings.catch_warnings` is not thread-safe. This filter matches only during this call.
    class MatchesInThisCall(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return threading.get_ident() in thread_ids

    category: Any = MatchesInThisCall("Truncation", (FutureWarning,), {})
    warnings.filterwarnings("error", "scatter inputs have incompatible types", category)
    filters: Any = warnings.filters
    entries = [entry for entry in filters if entry[2] is category]
    try:
        return jax.eval_shape(function, *arguments)
    finally:
        thread_ids.clear()
        for entry in entries:
            filters.remove(entry)
