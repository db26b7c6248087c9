"""Blocks that call a user-defined exact conditional or transition."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.pytree import PyTree, option, pytree_dataclass
from jaxsample.core.validation import as_arrays, check_callable
from jaxsample.gibbs_sampling.blocks.base import Block, BlockInput, BlockOutput, check_finite_result


def transition(update: Callable[[Array, Any, Mapping[str, Any], Any], Any]) -> Block:
    """Return a block for a user-defined Markov transition, which reads its current value.

    The new value is `x′ = update(key, x, rest, params)`. The caller must ensure that `x ~ π`
    implies `x′ ~ π`, where π is the block's conditional distribution given `rest`.

    Args:
        update: `update(key, value, rest, params)` returns the new value for one chain.

    Returns:
        A block for `js.gibbs`.

    Raises:
        TypeError: If `update` does not take `(key, value, rest, params)`.

    Examples:
        An autoregressive step that leaves the standard normal distribution invariant:

        >>> def update(key, x, rest, params):
        ...     return 0.6 * x + 0.8 * js.random.normal(key)
        >>> kernel = js.gibbs({"x": js.transition(update)})
        >>> js.sample(key, kernel, {"x": 0.0}, num_draws=10).draws["x"].shape
        (4, 10)
    """
    check_callable(update, "update", ("key", "value", "rest", "params"))
    return UserBlock(partition_function(update), reads_current_value=True)


def as_block(update: Any, label: str) -> Block:
    """Return a block unchanged, or wrap the exact conditional of the variables in `label`."""
    if isinstance(update, Block):
        return update
    check_callable(update, f"The conditional of {label}", ("key", "rest", "params"))
    return UserBlock(partition_function(update), reads_current_value=False)


@pytree_dataclass
class UserBlock(Block):
    """Calls `function(key, rest, params)`, or `function(key, value, rest, params)`."""

    function: PartitionedPyTree
    reads_current_value: bool = option("sees_own_value")

    def update(self, inputs: BlockInput) -> BlockOutput:
        value_arguments = (inputs.value,) if self.reads_current_value else ()

        def draw_value(key: Array) -> PyTree:
            result = self.function(key, *value_arguments, inputs.rest, inputs.params)
            if result is None:
                raise TypeError("The function returned None; it must return the block's new value.")
            if isinstance(result, list) and isinstance(inputs.value, jax.Array):
                result = jnp.asarray(result)
            return as_arrays(result, "the new value")

        new_value = inputs.draw_with_checks(
            self.function, draw_value, is_conditional=not self.reads_current_value
        )
        check_finite_result(new_value, "it")
        return BlockOutput(new_value)
