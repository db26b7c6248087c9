"""Convert a model's parameters in float64, so that their rounding error can be measured."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.validation import as_floats


def as_precise_floats(value: Any, name: str) -> Array:
    """Like `as_floats`, but keep host values in float64 even if `jax_enable_x64` is off."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return as_floats(value, name)
    with jax.enable_x64():
        return as_floats(value, name)


def narrow_floats(*arrays: Array) -> tuple[Array, ...]:
    """Cast results of `as_precise_floats` to their common canonical dtype."""
    dtype = jnp.result_type(*(jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays))
    with np.errstate(over="ignore"):  # The caller's validation reports infinities.
        return tuple(array if array.dtype == dtype else array.astype(dtype) for array in arrays)
