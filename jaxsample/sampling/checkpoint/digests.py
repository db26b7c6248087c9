"""Digests of buffers and of array values."""

import hashlib
import itertools
import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample.core.sharding import to_host

_MAX_TEXT_LENGTH = 80
_CHUNK_SIZE = 2**20


def compute_digest(buffers: Iterable[Any]) -> str:
    """Return the SHA-256 of the concatenated buffers."""
    hasher = hashlib.sha256()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.hexdigest()


def get_bytes(array: np.ndarray) -> np.ndarray:
    """Return the bytes of an array in row-major order, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def shorten_text(text: str) -> str:
    """Return a short text as it is, so that an error can show it, and a digest of a long one."""
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return "sha256:" + compute_digest([text.encode(errors="backslashreplace")])


def format_object(value: Any) -> str:
    """Return `repr(value)` without memory addresses, which differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def format_array(value: Any) -> str:
    """Return a text that is equal for arrays of equal shape and values, whatever their dtypes."""
    array = to_numpy(value)
    if 0 < array.size <= _MAX_TEXT_LENGTH // 4:
        return shorten_text(repr(_widen_array(array).tolist()))
    chunks = np.array_split(array.reshape(-1), 1 + array.size // _CHUNK_SIZE)
    buffers = (get_bytes(_widen_array(chunk)) for chunk in chunks)
    return "sha256:" + compute_digest(itertools.chain([repr(array.shape).encode()], buffers))


def _widen_array(array: np.ndarray) -> np.ndarray:
    """Return an array of real numbers as float64, unless that changes a value."""
    if array.dtype.kind in "bc":
        return array
    with np.errstate(invalid="ignore"):
        widened = array.astype(np.float64)
        is_nan = np.isnan(widened)
        is_exact = ((widened.astype(array.dtype) == array) | is_nan).all()
    # The sign and payload of a NaN depend on the processor.
    return np.where(is_nan, np.nan, widened) if is_exact else array


def to_numpy(value: Any) -> np.ndarray:
    """Return a numeric host array: the data of a PRNG key, or the bytes of a non-numeric array."""
    is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    array = np.asarray(to_host(jax.random.key_data(value) if is_key else value))
    if array.dtype.kind in "OSTUMm" or array.dtype.names:
        return np.frombuffer(format_object(array.tolist()).encode(), np.uint8)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
