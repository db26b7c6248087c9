"""The base class of the rejection samplers' results, and the reporting of their failures."""

from typing import Self

import jax
import numpy as np
from jax import Array

from jaxsample.core.checks import Failure
from jaxsample.core.errors import Result, SamplingError, check_conditions
from jaxsample.core.pytree import pytree_dataclass
from jaxsample.core.trace_state import is_traced


@pytree_dataclass
class RejectionResult(Result):
    """The fields that the results of all rejection samplers have.

    Attributes:
        acceptance_rate: The fraction of proposals that were accepted.
        ok: Whether every check passed.
        failure: The first check that failed.
    """

    acceptance_rate: Array
    ok: Array
    failure: Failure

    def check_if_concrete(self) -> Self:
        """Like `check`, but if the result is traced, mark its checks and return it."""
        check_failure(self.failure)
        return self

    def _format_failure(self) -> str:
        return _format_first_failure(self.failure)


def check_failure(failure: Failure) -> None:
    """Raise `SamplingError` if `failure` records one. If it is traced, mark its checks instead."""
    if is_traced(failure.code):
        check_conditions(failure.to_checks())
    elif jax.device_get(failure.code).any():
        raise SamplingError(_format_first_failure(failure))


def _format_first_failure(failure: Failure) -> str:
    """Return the message of the first failed entry of a record that `vmap` may have batched."""
    index = tuple(np.argwhere(jax.device_get(failure.code))[0])
    return f"{failure.format_message(index)}."
