"""The abstract value of the fault checks: an array, its provenance and its faulty elements."""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsample.core.checks import VALUE_PLACEHOLDER
from jaxsample.core.errors import check_condition


class SourceKind(enum.IntEnum):
    """The kind of an input. A message names the input whose kind has the highest value."""

    STATE = 0
    CONSTANT = 1
    DATA = 2


class Source(NamedTuple):
    """An input of a user-defined function."""

    kind: SourceKind
    name: str


class Fault(NamedTuple):
    """One cause of failure."""

    message: str
    is_nan: bool = False
    """Whether the faulty elements hold NaN, which a later check finds even without the shadow."""


type Shadows = dict[Fault, Array]
"""For each fault, a float32 for each element: 0, or the magnitude of the offending value."""


@dataclasses.dataclass(frozen=True, eq=False)
class TrackedArray:
    """An intermediate value of a user-defined function, with what is known about it."""

    array: Any
    source: Source | None = None
    """An input that it depends on."""
    is_direct: bool = False
    """Whether its elements are those of `source`, at most rearranged, cast, shifted or scaled."""
    is_invariant: bool = True
    """Whether it is the same in every sweep."""
    bound: float = math.inf
    """An upper bound on the magnitude of its elements."""
    shadows: Shadows = dataclasses.field(default_factory=dict)
    primitive: str = ""
    """The name of the primitive that computed it from `operands`, or "" for an input."""
    operands: tuple[TrackedArray, ...] = ()

    @property
    def name(self) -> str:
        """The name of its source in a message."""
        return self.source.name if self.source else "the function"

    @property
    def is_data(self) -> bool:
        """Whether its elements come directly from `params` or a bound argument."""
        return self.is_direct and self.source is not None and self.source.kind == SourceKind.DATA


def merge_shadows(shadow_maps: Iterable[Shadows]) -> Shadows:
    """Return the elementwise union of shadows that broadcast together."""
    grouped: dict[Fault, dict[int, Array]] = {}
    for shadows in shadow_maps:
        for fault, shadow in shadows.items():
            grouped.setdefault(fault, {})[id(shadow)] = shadow
    return {fault: functools.reduce(jnp.maximum, grouped[fault].values()) for fault in grouped}


def make_shadow(is_faulty: Array, value: Any = 1) -> Array:
    """Return the shadow that holds the magnitude of `value` where `is_faulty`."""
    return jnp.where(is_faulty, jnp.abs(jnp.float32(value)), jnp.float32(0))


def check_no_faults(shadows: Shadows, include_nan: bool = True) -> None:
    """Mark a check for each fault, which fails if any element has it."""
    for fault, shadow in shadows.items():
        if include_nan or not fault.is_nan:
            largest = shadow.max(initial=0)
            check_condition(
                largest == 0, fault.message, largest if VALUE_PLACEHOLDER in fault.message else None
            )
