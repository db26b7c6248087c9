"""Sums of large weights that preserve small terms, such as an objective of 1 with a 1e8 penalty.

Energies and local fields are linear in the weights. The weights are therefore split into parts, and
each part is summed separately. Every part but the last holds multiples of one power of two, large
enough that no sum of them is rounded. See Ozaki, Ogita, Oishi and Rump (2012), "Error-free
transformations of matrix multiplication by using fast routines of matrix multiplication".
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.core.pytree import pytree_dataclass, static
from jaxsample.core.trace_state import is_traced

MAX_PARTS = 6
MAX_ROUNDING_ERROR = 2**-6
"""The largest accepted error in a log probability, or in a location in standard deviations."""
SPLIT_THRESHOLD = MAX_ROUNDING_ERROR / 4
"""The estimated rounding error of a sum above which its weights are split."""
_SPLIT_TARGET = 2**-16

UNSPLIT_WEIGHTS_MESSAGE = (
    "the weights are so large that rounding hides differences between energies. Build the model "
    "outside jit, so that they are summed exactly, or turn on jax_enable_x64"
)

type Params = dict[str, Array]


@pytree_dataclass
class Rounding:
    """The residuals and part counts with which a discrete model recovers float64 weights."""

    residuals: Params
    """The given float64 weights minus the stored ones."""
    num_energy_parts: int = static(default=1)
    num_sweep_parts: int = static(default=1)


class WeightSum(NamedTuple):
    """The weights of an energy or of a local field. Arrays may be on the host or traced."""

    weights: Params
    residuals: Params
    term_count: int
    """An upper bound on the number of terms in one sum."""
    repeat_count: int
    """An upper bound on how often one weight occurs in one sum."""

    def estimate_error(self) -> Array:
        """Return the approximate rounding error of a sum of the unsplit weights."""
        dtype = jnp.result_type(*self.weights.values())
        largest = functools.reduce(
            self._xp.maximum, (abs(x).max(initial=0) for x in self._finite_weights.values())
        )
        return largest * (jnp.finfo(dtype).eps * math.sqrt(self.term_count))

    def is_exact(self) -> Array:
        """Return whether no sum of the unsplit weights is rounded."""
        remainder = next(self._iterate_parts())[1]
        return functools.reduce(operator.and_, (~x.any() for x in remainder.weights.values()))

    def count_parts(self, beta: float) -> int:
        """Return how many parts keep `beta` times the rounding error negligible.

        Traced weights are assumed to be small and not exactly summable.
        """
        names = [
            name for name, x in self.weights.items() if not is_traced((x, self.residuals[name]))
        ]
        if not names:
            return 1
        weights, residuals = (
            {name: jax.device_get(arrays[name]) for name in names}
            for arrays in (self.weights, self.residuals)
        )
        on_host = self._replace(weights=weights, residuals=residuals)
        if not beta * float(on_host.estimate_error()) > SPLIT_THRESHOLD:
            return 1
        if len(names) == len(self.weights) and on_host.is_exact():
            return 1
        remainders = (remainder for _, remainder in on_host._iterate_parts())
        for count, remainder in zip(range(2, MAX_PARTS), remainders, strict=False):
            if beta * float(remainder.estimate_error()) <= _SPLIT_TARGET:
                return count
        return MAX_PARTS

    def split(self, num_parts: int) -> list[Params]:
        """Return two or more parts that add up to the weights, largest first.

        The first part holds any infinite weights, and the last part carries the derivatives.
        """
        splits = list(itertools.islice(self._iterate_parts(), num_parts - 1))
        parts = [part for part, _ in splits]
        parts[0] = jax.tree.map(
            lambda part, weight: jnp.where(jnp.isfinite(weight), part, lax.stop_gradient(weight)),
            parts[0],
            self.weights,
        )
        return [*parts, splits[-1][1].weights]

    @property
    def _xp(self) -> Any:
        return jnp if is_traced(self.weights) else np

    @property
    def _finite_weights(self) -> Params:
        xp = self._xp
        return {name: xp.where(xp.isfinite(x), x, 0) for name, x in self.weights.items()}

    def _iterate_parts(self) -> Iterator[tuple[Params, WeightSum]]:
        """Yield each exactly summable part, with the remainder after it."""
        xp, weights, residuals = self._xp, self._finite_weights, self.residuals
        while True:
            constants = weights if xp is np else lax.stop_gradient(weights)
            bound: Any = sum(
                xp.minimum(self.term_count * x.max(initial=0), self.repeat_count * x.sum())
                for x in map(abs, constants.values())
            )
            # Three spare bits: rounding can double a weight, and a dense energy halves its sums.
            quantum = xp.maximum(8 * (xp.nextafter(bound, np.inf) - bound), xp.finfo(bound).tiny)
            part = {name: xp.rint(x / quantum) * quantum for name, x in constants.items()}
            sums = {name: add_exactly(weights[name] - part[name], residuals[name]) for name in part}
            weights, residuals = ({name: sums[name][index] for name in sums} for index in (0, 1))
            yield part, self._replace(weights=weights, residuals=residuals)


def add_exactly(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the rounded sum and its rounding error, by Knuth's TwoSum."""
    total = first + second
    second_rounded = total - first
    return total, (first - (total - second_rounded)) + (second - second_rounded)


def add_parts(parts: Iterable[Array]) -> Array:
    """Add the sums of the parts, largest first, so that cancellation precedes rounding."""
    return functools.reduce(operator.add, parts)


def compute_residual(unrounded: Array, stored: Array) -> Array:
    """Return `unrounded - stored` in the dtype of `stored`; 0 if either is traced or infinite."""
    if is_traced((unrounded, stored)) or unrounded.dtype == stored.dtype:
        return np.zeros(stored.shape, stored.dtype)  # type: ignore[return-value]
    with np.errstate(invalid="ignore", over="ignore"):
        residual = (np.asarray(unrounded) - np.asarray(stored)).astype(stored.dtype)
    return np.where(np.isfinite(residual), residual, 0)


def get_reference_beta(beta: Array) -> Array:
    """Return the factor that converts an energy error to the error that is compared with a limit.

    That is `beta`, or 1 for an infinite `beta`, at which values that agree to rounding are ties.
    """
    xp = jnp if is_traced(beta) else np
    return xp.where(xp.isfinite(beta), beta, 1)


def get_largest_beta(beta: Array) -> float:
    """Return the β for which to split the weights: at least 1, and 1 if `beta` is traced."""
    return 1.0 if is_traced(beta) else float(np.max(get_reference_beta(beta), initial=1))


def has_sufficient_resolution(location: Array, scale: Array) -> Array:
    """Return where the float spacing at `location` resolves a standard deviation of `scale`."""
    return ~(jnp.finfo(location.dtype).eps / 2 * abs(location) > MAX_ROUNDING_ERROR * scale)


def format_resolution_failure(subject: str, dtype: Any) -> str:
    """Return the cause and the remedy for a `subject` that fails `has_sufficient_resolution`."""
    return (
        f"the {subject} is so far from 0 that {dtype} cannot resolve the spread of the draws. "
        "Shift the variable by its approximate mean, or turn on jax_enable_x64"
    )
