"""Value-dependent failures: an exception in an eager call, and a sentinel in a traced one."""

import abc
from collections.abc import Callable, Iterable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxsample.core.checks import Check, format_message, mark_check
from jaxsample.core.pytree import PyTree, select_tree
from jaxsample.core.trace_state import is_traced

UNKNOWN_CAUSE_MESSAGE = (
    "A jaxsample function got an invalid argument. Call it eagerly to see which."
)


class SamplingError(ValueError):
    """The `ValueError` for values from which no correct draw can be made.

    An eager call raises it. Under `jit`, `vmap` or `scan`, a sampler instead fills its output with
    a sentinel (NaN, or the extreme integer) and sets its result's `ok` to False. The result's
    `check` method then raises this error outside the transformation.

    Examples:
        >>> try:
        ...     js.random.bernoulli(key, 1.25)
        ... except js.SamplingError as error:
        ...     print(error)
        bernoulli needs p from 0 to 1, but got 1.25.
    """


class Result(abc.ABC):
    """Base class of a sampler's results, which carry a validity flag.

    Attributes:
        ok: False if the sampler failed. Under `jit` it replaces the exception.
    """

    ok: Array

    def check(self) -> Self:
        """Raise if the sampler failed.

        Returns:
            This result, so that calls can be chained.

        Raises:
            SamplingError: An entry of `ok` is False. The message names the cause.
            TypeError: The result is traced, as under `jit`, `vmap` or `scan`.
        """
        if is_traced(self.ok):
            raise TypeError(
                "This method reads values, so it cannot run under jit, vmap or scan. Return the "
                "result and call the method outside; inside, use the result's `ok` attribute."
            )
        return self.check_if_concrete()

    def check_if_concrete(self) -> Self:
        """Raise if the sampler failed, unless the result is traced.

        Returns:
            This result.

        Raises:
            SamplingError: `ok` is concrete and has a False entry.
        """
        check_condition(self.ok, self._format_failure)
        return self

    @abc.abstractmethod
    def _format_failure(self) -> str:
        """Return the error message, which names the cause and the remedy."""


def check_condition(
    is_valid: ArrayLike, message: str | Callable[[], str], value: ArrayLike | None = None
) -> None:
    """Raise `SamplingError` if an entry of `is_valid` is False, or mark the check if it is traced.

    A marked check fails the chain of the Gibbs block that it is in. Elsewhere under `jit` it has
    no effect, so the caller must also fill its output with the sentinel.

    Args:
        is_valid: Boolean array.
        message: Names the cause. A function is called only if `is_valid` is concrete and False.
        value: Broadcasts with `is_valid`. One of its invalid entries replaces "{value}" in
            `message`. `checks.reduce_check` reduces both to scalars inside a compiled function.
    """
    if is_traced(is_valid):
        mark_check(is_valid, message if isinstance(message, str) else UNKNOWN_CAUSE_MESSAGE, value)
        return
    mask = np.asarray(jax.device_get(is_valid))
    if mask.all():
        return
    text = message if isinstance(message, str) else message()
    if value is not None:
        mask, values = np.broadcast_arrays(mask, jax.device_get(value))
        text = format_message(text, values[~mask][0])
    raise SamplingError(text)


def check_conditions(checks: Iterable[Check], prefix: str = "") -> None:
    """Call `check_condition` on each check, with `prefix` before its message."""
    for check in checks:
        check_condition(check.is_valid, prefix + check.message, check.value)


def get_sentinel(dtype: DTypeLike) -> Array:
    """Return the scalar that marks an invalid entry of `dtype`.

    It is NaN for floats, the minimum for signed integers, the maximum for unsigned integers, and
    False for Booleans.
    """
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.array(jnp.nan, dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return jnp.array(limits.min or limits.max, dtype)
    return jnp.zeros((), dtype)


def fill_invalid(is_valid: ArrayLike, tree: PyTree) -> PyTree:
    """Replace the entries of `tree` where `is_valid` is False with the dtype's sentinel.

    `is_valid` matches the leading axes of every leaf. The derivative of a replaced entry is 0.
    """
    return select_tree(is_valid, tree, jax.tree.map(lambda leaf: get_sentinel(leaf.dtype), tree))


def fill_invalid_with_gradient(is_valid: ArrayLike, array: Array) -> Array:
    """Like `fill_invalid` for one array, but the derivative of a replaced entry is NaN.

    `is_valid` broadcasts with `array` by NumPy's rule, along the trailing axes.
    """
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array * jnp.where(is_valid, 1, get_sentinel(array.dtype))
    return jnp.where(is_valid, array, get_sentinel(array.dtype))


def is_sentinel(array: Array) -> Array:
    """Return a mask of the non-finite floats, or of the int32 or int64 sentinels.

    In other dtypes the sentinel can be a valid value, so the mask is False.
    """
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return ~jnp.isfinite(array)
    if array.dtype in (jnp.int32, jnp.int64):
        return array == get_sentinel(array.dtype)
    return jnp.zeros(array.shape, bool)


def is_tree_finite(tree: PyTree) -> Array:
    """Return whether `is_sentinel` is False for every entry of every leaf."""
    is_finite = jnp.array(True)
    for leaf in jax.tree.leaves(tree):
        is_finite &= ~is_sentinel(leaf).any()
    return is_finite
