"""The protocol of a block: an update of some variables of one chain."""

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample.core.errors import check_condition, check_conditions, is_sentinel
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.precision import make_magnitude_check
from jaxsample.core.pytree import PyTree, pytree_dataclass, static
from jaxsample.tracing.faults.tracked import SourceKind
from jaxsample.tracing.faults.tracking import (
    Sources,
    call_with_fault_checks,
    draw_with_fault_checks,
    name_bound_arrays,
    name_sources,
)


@pytree_dataclass
class Rest(Mapping[str, Any]):
    """The `rest` argument of a user's function: the variables that its block does not update."""

    variables: dict[str, Any]
    excluded_names: tuple[str, ...] = static()
    """The names of the variables that the block updates."""

    def __getitem__(self, name: str) -> Any:
        if name in self.excluded_names:
            raise ValueError(
                f"rest[{name!r}] is the variable being drawn. A Gibbs conditional depends only on "
                f"the other variables: {list(self)}. If this update needs the current value, as a "
                "Metropolis step does, use js.transition(update), with "
                "update(key, value, rest, params)."
            )
        if name not in self.variables:
            raise KeyError(f"rest has no variable {name!r}; it has {list(self)}.")
        return self.variables[name]

    def __contains__(self, name: object) -> bool:
        return name in self.variables

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)


class BlockInput(NamedTuple):
    """The inputs of one block update, for one chain."""

    key: Array
    value: PyTree
    rest: Rest
    params: Any
    tuning: PyTree
    is_burn_in: bool
    chain_index: Array
    """The global index of the chain."""

    def call_with_checks[T](
        self,
        function: PartitionedPyTree,
        compute: Callable[[], T],
        *,
        detects_nan: bool = True,
        **arguments: PyTree,
    ) -> T:
        """Return `compute()`, with checks for invalid indices, integer overflow and NaN data.

        Args:
            function: The user's function. Its bound arrays count as data, like `params`.
            compute: Calls `function`, and reads its arguments from a closure.
            detects_nan: Whether a result that depends on NaN data fails a check.
            arguments: The arguments of `function` other than `value`, `rest` and `params`, by
                their names in error messages.
        """
        sources = self._get_sources(function, arguments)
        return call_with_fault_checks(compute, sources, detects_nan=detects_nan)

    def draw_with_checks[T](
        self,
        function: PartitionedPyTree,
        draw: Callable[[Array], T],
        is_conditional: bool,
        **arguments: PyTree,
    ) -> T:
        """Like `call_with_checks` for `draw(self.key)`, and raise on PRNG key misuse."""
        sources = self._get_sources(function, arguments)
        return draw_with_fault_checks(draw, self.key, self.params, sources, is_conditional)

    def _get_sources(self, function: PartitionedPyTree, arguments: dict[str, PyTree]) -> Sources:
        sources = name_bound_arrays(function)
        state = {"rest": self.rest.variables, "its value": self.value} | arguments
        for name, tree in state.items():
            sources |= name_sources(SourceKind.STATE, name, tree)
        return sources | name_sources(SourceKind.DATA, "params", self.params)


class BlockOutput(NamedTuple):
    """The value and the tuning state after one block update."""

    value: PyTree
    tuning: PyTree = None


class Block(abc.ABC):
    """An update of some variables that leaves their conditional distribution invariant.

    Functions such as `js.slice` return blocks, which `js.gibbs` combines into a kernel. A block
    reports a failure through `check_condition`, with one message per cause. Its checks during
    burn-in must be a subset of its checks after burn-in, which define the status codes.
    """

    has_burn_in = False
    """Whether `update` depends on `BlockInput.is_burn_in`."""
    chains_together = 1
    """As `Kernel.chains_together`."""

    @abc.abstractmethod
    def update(self, inputs: BlockInput) -> BlockOutput:
        """Return the new value and tuning state of one chain."""

    def check_start(self, value: PyTree) -> None:
        """Mark the checks of an initial value that do not depend on the other variables."""
        return

    def check_final_value(self, inputs: BlockInput) -> None:
        """Mark the checks that run once, at the end of a run."""
        return

    def init_tuning(self, value: PyTree) -> PyTree:
        """Return the tuning state before burn-in, or None if the block does not adapt."""
        return None


def check_finite_result(result: PyTree, subject: str) -> None:
    """Check that a user's function, called `subject` in messages, returned no sentinel."""
    for path, leaf in jax.tree.leaves_with_path(result):
        location = f" in result{jax.tree_util.keystr(path)}" if path else ""
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            invalid = "NaN or an infinity"
        else:
            invalid = "the minimum integer, which marks a failed draw"
        message = f"{subject} returned {invalid}{location}. Check its formula."
        check_condition(~is_sentinel(leaf), message)


def check_magnitude(value: Array, name: str) -> None:
    """Check that a log density or an energy is small enough for the precision of its dtype."""
    remedy = "Increase burn_in, or subtract a constant from each term"
    check_conditions([make_magnitude_check(f"its {name}", value, remedy)])
