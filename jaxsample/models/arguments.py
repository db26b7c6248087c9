"""Parsing of the arguments that all models accept: weights, positions, clamps and β."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.errors import check_condition
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import as_array, as_floats
from jaxsample.graphs.labels import align_sites
from jaxsample.models.model_sweep import Clamp


def parse_masked_clamp(
    clamp: Any, shape: tuple[int, ...], labels: Sequence[Hashable] | None = None
) -> Clamp:
    """Parse a `(mask, values)` clamp for positions of `shape`."""
    if not isinstance(clamp, tuple | list) or len(clamp) != 2:
        raise TypeError(f"clamp must be (mask, values) or a dict, but got {clamp!r:.80}.")
    mask, values = (
        as_array(align_sites(value, labels, name), name)
        for value, name in zip(clamp, ("clamp's mask", "clamp's values"), strict=True)
    )
    if mask.dtype != bool:
        raise TypeError(
            f"clamp's mask must be Boolean, but got {mask.dtype}. To list sites, pass a dict."
        )
    flattened = []
    for array, name in ((mask, "clamp's mask"), (values, "clamp's values")):
        flattened.append(
            flatten_sites(
                array if array.ndim else broadcast_argument(array, shape, name), shape, name
            )
        )
        if flattened[-1].ndim > 2:
            raise ValueError(
                f"{name} must have shape {shape}, optionally after a chain axis, "
                f"but has shape {array.shape}."
            )
    return Clamp(*flattened)


def flatten_sites(value: Any, shape: tuple[int, ...], name: str) -> Array:
    """Check that the trailing axes of `value` are `shape`, and flatten them."""
    if isinstance(value, Mapping):
        raise TypeError(f"{name} must be an array with an entry for each site, but got a dict.")
    array = as_array(value, name)
    if array.shape[max(array.ndim - len(shape), 0) :] != shape:
        raise ValueError(f"{name} must end in shape {shape}, but has shape {array.shape}.")
    if jnp.issubdtype(array.dtype, jnp.unsignedinteger):  # Otherwise uint8 255 == -1.
        array = array.astype(jnp.float32)
    return array.reshape(*array.shape[: array.ndim - len(shape)], math.prod(shape))


def broadcast_argument(
    array: Array, shape: tuple[int, ...], name: str, entry_shape: tuple[int, ...] = ()
) -> Array:
    """Broadcast to `shape` an array of that shape, a scalar, or one entry of `entry_shape`."""
    if array.shape not in (shape, (), entry_shape):
        requirement = f"have shape {entry_shape}" if entry_shape else "be a scalar"
        raise ValueError(
            f"{name} must {requirement} or have shape {shape}, but has shape {array.shape}."
        )
    return (jnp if is_traced(array) else np).broadcast_to(array, shape)


def as_beta(value: Any, name: str = "beta", axes: tuple[str, ...] = ()) -> Array:
    """Validate inverse temperatures in [0, ∞] with the named `axes` and an optional chain axis."""
    beta = as_floats(value, name)
    if beta.ndim - len(axes) not in (0, 1) or beta.size == 0:
        shapes = " or ".join(f"({', '.join(names)})" for names in (axes, (*axes, "chain")))
        raise ValueError(f"{name} must have shape {shapes}, but has shape {beta.shape}.")
    check_condition(beta >= 0, f"{name} must be zero or more, but holds {{value}}.", beta)
    return beta
