"""Detect whether a call or a value is inside a JAX transformation."""

from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Return whether this call is outside all JAX transformations."""
    return get_opaque_trace_state() == _EAGER


def is_traced(tree: Any) -> bool:
    """Return whether any leaf of `tree` is a tracer, as under `jit`, `vmap` or `scan`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
