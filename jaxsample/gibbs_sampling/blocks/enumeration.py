"""Single-site Gibbs updates of a discrete array, by enumerating the values of each element."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample.core.errors import check_condition
from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.pytree import format_tree, option, pytree_dataclass
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import NumericInput, as_array, as_scalar, check_callable
from jaxsample.gibbs_sampling.blocks.base import Block, BlockInput, BlockOutput, check_magnitude
from jaxsample.gibbs_sampling.factory import Scan, is_random_scan
from jaxsample.random.streams import make_stream
from jaxsample.random.transforms import draw_categorical, draw_permutation
from jaxsample.tracing.faults.rounding_error import require_small_rounding_error
from jaxsample.tracing.partial_evaluation import partially_evaluate


def enumeration(
    energy: Callable[[Any, Mapping[str, Any], Any], ArrayLike],
    values: NumericInput,
    *,
    scan: Scan = "systematic",
) -> Block:
    """Return a block that draws each element of a discrete array from its exact conditional.

    For each element i in turn, `P(xᵢ = v) ∝ exp(−energy(x with xᵢ = v, rest, params))` for v in
    `values`. An update of n elements with k values evaluates `energy` n(k − 1) + 1 times.

    Args:
        energy: `energy(value, rest, params)` returns a scalar for an array `value` of any shape.
            +inf forbids a value.
        values: The distinct values that each element can take, such as `[-1, 1]` or `range(3)`.
        scan: "systematic" updates the elements in order. "random" permutes them, independently
            for every chain and sweep.

    Returns:
        A block for `js.gibbs`.

    Raises:
        TypeError: If `energy` does not take `(value, rest, params)`.
        ValueError: If `values` is not a non-empty vector of distinct values, or `scan` is unknown.

    Examples:
        >>> block = js.enumeration(lambda level, rest, params: level / 20, [10, 20, 30])
        >>> run = js.sample(key, js.gibbs({"level": block}), {"level": 10}, num_draws=100)
        >>> np.unique(run.draws["level"]).tolist()
        [10, 20, 30]
    """
    check_callable(energy, "energy", ("value", "rest", "params"))
    return EnumerationBlock(partition_function(energy), as_values(values), is_random_scan(scan))


def as_values(values: NumericInput) -> Array:
    """Validate the `values` argument, and return it as a vector."""
    values = as_array(values, "values")
    if values.ndim != 1 or values.size == 0:
        raise ValueError(
            "values must be a non-empty vector of the values of one element, such as [-1, 1] or "
            f"range(3), but has shape {values.shape}."
        )
    if not is_traced(values) and len(np.unique(values)) < len(values):
        raise ValueError(f"values must be distinct, but got {values}.")
    return values


def check_membership(elements: Array, values: Array) -> None:
    """Check that each of `elements` equals exactly one of `values`."""
    is_member = (elements.reshape(-1, 1) == values).sum(axis=1) == 1
    message = "it has the element {value}, which is not one of its values. Start at listed values."
    check_condition(is_member, message, elements.ravel())


@pytree_dataclass
class EnumerationBlock(Block):
    """The block of `js.enumeration`."""

    energy: PartitionedPyTree
    values: Array
    random_scan: bool = option("random_scan")

    def check_start(self, value: Array) -> None:
        check_membership(value, self.values)

    def update(self, inputs: BlockInput) -> BlockOutput:
        value = inputs.value
        if not isinstance(value, jax.Array):
            raise ValueError(
                f"The value of a js.enumeration block must be one array, but got "
                f"{format_tree(value)}."
            )
        values, stream = jnp.asarray(self.values), make_stream(inputs.key)
        value_count, elements = len(values), value.ravel().astype(values.dtype)
        check_membership(value, values)
        inputs.call_with_checks(self.energy, lambda: self._compute_energy(inputs, elements))
        energy = partially_evaluate(functools.partial(self._compute_energy, inputs), elements)

        def draw_site(carry: tuple[Array, Array, Array], site: Array) -> tuple[Any, None]:
            elements, current_energy, min_energy = carry
            # The current value is the first candidate. Its energy is already known, which halves
            # the cost for binary variables.
            current_index = jnp.argmax(values == elements[site])
            candidates = values[(current_index + jnp.arange(value_count)) % value_count]
            mask = jnp.arange(value.size) == site
            energies = jax.vmap(lambda x: energy(jnp.where(mask, x, elements)))(candidates[1:])
            energies = jnp.append(current_energy, energies)
            index, _ = draw_categorical(stream.fold_in(1).fold_in(site), (), -energies)
            # The first non-finite minimum is kept for the error message.
            min_energy = jnp.where(jnp.isfinite(min_energy), energies.min(), min_energy)
            return (jnp.where(mask, candidates[index], elements), energies[index], min_energy), None

        if self.random_scan:
            sites = draw_permutation(stream.fold_in(0), value.size)
        else:
            sites = jnp.arange(value.size)
        initial_energy = energy(elements)
        carry = elements, initial_energy, jnp.zeros_like(initial_energy)
        (elements, _, min_energy), _ = lax.scan(draw_site, carry, sites)
        message = (
            "the lowest energy among the values of an element is {value}. It must be finite: "
            "return +inf only to forbid a position, and start at a position with finite energy."
        )
        check_condition(jnp.isfinite(min_energy), message, min_energy)
        return BlockOutput(elements.reshape(value.shape))

    def check_final_value(self, inputs: BlockInput) -> None:
        elements = inputs.value.ravel().astype(self.values.dtype)
        energy = partially_evaluate(functools.partial(self._compute_energy, inputs), elements)
        check_magnitude(energy(elements), "energy")
        require_small_rounding_error(energy, elements, "energy")

    def _compute_energy(self, inputs: BlockInput, elements: Array) -> Array:
        value = elements.reshape(inputs.value.shape)
        return as_scalar(self.energy(value, inputs.rest, inputs.params), "energy")
