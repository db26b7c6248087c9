"""Checks on traced values: marked in the jaxpr where they arise, and collected by a caller."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from jaxsample.core.pytree import pytree_dataclass, static

VALUE_PLACEHOLDER = "{value}"
"""In a check's message, the placeholder for the offending value."""

_FLOAT32_MAX = np.finfo(np.float32).max

# The operands are the condition and, optionally, its values. Unless collected, it is a no-op.
check_p = Primitive("jaxsample_check")
check_p.multiple_results = True
check_p.def_impl(lambda *operands, message: [])
check_p.def_abstract_eval(lambda *operands, message: [])
mlir.register_lowering(check_p, lambda context, *operands, message: [])


def _batch_check(axis_data: Any, operands: Any, axes: Any, *, message: str) -> Any:
    if any(axis is not None for axis in axes):
        pairs = zip(operands, axes, strict=True)
        operands = jnp.broadcast_arrays(
            *(x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
        )
    return check_p.bind(*operands, message=message), []


batching.fancy_primitive_batchers[check_p] = _batch_check


@pytree_dataclass
class Check:
    """The outcome of one condition."""

    message: str = static()
    is_valid: Array
    value: Array | None = None
    """An offending value as float32, if `is_valid` is False and `message` has the placeholder."""

    def apply_if(self, condition: Array) -> Check:
        """Return a check that passes where `condition` is False."""
        return dataclasses.replace(self, is_valid=self.is_valid | ~condition)


@pytree_dataclass
class Failure:
    """The first failed check of each chain, or of a single computation."""

    messages: tuple[str, ...] = static()
    code: Array
    """0 if no check has failed, and otherwise the one-based index into `messages`."""
    value: Array | None = None
    """The offending value, or 0. None if no message has the placeholder."""

    @staticmethod
    def create(messages: Iterable[str], shape: tuple[int, ...] = ()) -> Failure:
        """Return a record with no failure, and with a code for each distinct message."""
        messages = tuple(dict.fromkeys(messages))
        has_value = any(VALUE_PLACEHOLDER in message for message in messages)
        value = jnp.zeros(shape, jnp.float32) if has_value else None
        return Failure(messages, jnp.zeros(shape, jnp.int32), value)

    def update(self, checks: Iterable[Check]) -> Failure:
        """Return the record after applying `checks` in order. An earlier failure is kept."""
        code, value = jnp.int32(0), jnp.float32(0)
        for check in reversed(list(checks)):
            code = jnp.where(check.is_valid, code, self.messages.index(check.message) + 1)
            if check.value is not None:
                value = jnp.where(check.is_valid, value, check.value)
        is_first = self.code == 0
        return dataclasses.replace(
            self,
            code=jnp.where(is_first, code, self.code),
            value=None if self.value is None else jnp.where(is_first, value, self.value),
        )

    def add_messages(self, messages: Iterable[str]) -> Failure:
        """Return the record with a code for each new message."""
        added = Failure.create((x for x in messages if x not in self.messages), self.code.shape)
        value = added.value if self.value is None else self.value
        return Failure(self.messages + added.messages, self.code, value)

    def extend(self, checks: list[Check]) -> Failure:
        """Like `update`, for checks whose messages may be new."""
        return self.add_messages(check.message for check in checks).update(checks)

    def format_message(self, index: Any = ()) -> str:
        """Return the message of the failed entry at `index`, with its value and no final period."""
        code, value = jax.device_get((self.code, self.value))
        message = self.messages[code[index] - 1].removesuffix(".")
        if value is None:
            return message.replace(VALUE_PLACEHOLDER, "<not recorded>")
        return format_message(message, value[index])

    def to_checks(self) -> list[Check]:
        """Return one check for each message, of which at most one fails."""
        return [
            Check(message, self.code != code, self.value if VALUE_PLACEHOLDER in message else None)
            for code, message in enumerate(self.messages, 1)
        ]


def mark_check(is_valid: ArrayLike, message: str, value: ArrayLike | None = None) -> None:
    """Mark a condition in the program that is being traced, for `collect_checks`."""
    operands: Any = [is_valid]
    if value is not None:
        operands = jnp.broadcast_arrays(is_valid, lax.stop_gradient(jnp.float32(value)))
    check_p.bind(*operands, message=message)


def all_checks_pass(checks: Iterable[Check]) -> Array:
    """Return whether every check is valid."""
    return functools.reduce(jnp.logical_and, (check.is_valid for check in checks), jnp.array(True))


def reduce_check(is_valid: Array, value: Array) -> tuple[Array, Array]:
    """Return `is_valid.all()` and one invalid entry of `value` as float32, from one reduction."""
    if is_valid.size == value.size == 1:
        return is_valid.reshape(()), value.astype(jnp.float32).reshape(())
    # NaN and -inf are encoded as finite values, since -inf denotes a valid entry.
    value = value.astype(jnp.float32)
    encoded = jnp.where(jnp.isnan(value), _FLOAT32_MAX, jnp.maximum(value, -_FLOAT32_MAX))
    maximum = jnp.where(is_valid, -jnp.inf, lax.stop_gradient(encoded)).max(initial=-jnp.inf)
    decoded = jnp.where(
        maximum == _FLOAT32_MAX, jnp.nan, jnp.where(maximum == -_FLOAT32_MAX, -jnp.inf, maximum)
    )
    return maximum == -jnp.inf, decoded


def format_message(message: str, value: Any) -> str:
    """Return `message` with the placeholder replaced by `value`."""
    if VALUE_PLACEHOLDER not in message:
        return message
    number = float(value)
    return message.replace(VALUE_PLACEHOLDER, "NaN" if np.isnan(number) else f"{number:.7g}")
