"""A user-defined family of distributions, with a kernel and a log density at each β."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample.core.checks import Check, Failure
from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.precision import has_sufficient_precision
from jaxsample.core.pytree import PyTree, derived, pytree_dataclass
from jaxsample.core.validation import as_scalar, check_callable
from jaxsample.kernel import Kernel, as_kernel
from jaxsample.random.packed_bernoulli import WORD_BITS
from jaxsample.random.streams import Stream
from jaxsample.tracing.faults.tracking import collect_fault_checks
from jaxsample.tracing.gradients import forbid_differentiation
from jaxsample.tracing.unrolling import unroll_small_reductions

_NOT_DIFFERENTIABLE_MESSAGE = "Chains that change temperature cannot be differentiated."
_NON_FINITE_MESSAGE = (
    "log_density(x, beta) was {value} at a position that make_kernel(beta) sampled. Both must "
    "define the same distribution."
)
_LOW_PRECISION_MESSAGE = (
    "log_density(x, beta) was {value}, which is too large to resolve: rounding would bias the "
    "draws. Subtract a constant from it, or turn on jax_enable_x64."
)


class PathState(NamedTuple):
    """The state of an `AnnealingPath`."""

    beta: Array
    position: PyTree
    tuning: PyTree
    failure: Failure


@pytree_dataclass
class AnnealingPath(Kernel):
    """A kernel that sweeps at the β in its state, with the β-related methods of `ModelSweep`."""

    make_kernel: PartitionedPyTree
    log_density: PartitionedPyTree
    initial_beta: Array
    is_burn_in: bool = derived(is_static=True)

    # The inner kernel is unknown until it is traced, so assume that it packs chains into words.
    chains_together = WORD_BITS

    def random_start(self, key: Array) -> PyTree:
        return self._build_kernel(self.initial_beta).random_start(key)

    def warming_up(self) -> AnnealingPath:
        return dataclasses.replace(self, is_burn_in=True)

    def init(self, positions: PyTree) -> PathState:
        kernel = self._build_kernel(self.initial_beta)
        kernel_state = kernel.init(positions)
        messages = [_NON_FINITE_MESSAGE, _LOW_PRECISION_MESSAGE]
        failure = kernel.get_failure(kernel_state).add_messages(messages)
        position, tuning = kernel.position(kernel_state), kernel.tuning(kernel_state)
        return PathState(self.initial_beta, position, tuning, failure)

    def set_beta(self, beta: Array, state: PathState) -> PathState:
        """Return `state` with a different β."""
        return state._replace(beta=beta)

    def step(self, stream: Stream, chains: Array, state: PathState) -> PathState:
        def run_sweep() -> PathState:
            # The inner state is rebuilt, because it may cache values that depend on β.
            kernel = self._build_kernel(state.beta)
            kernel_state = kernel.with_tuning(kernel.init(state.position), state.tuning)
            step_kernel = kernel.warming_up() if self.is_burn_in else kernel
            kernel_state = step_kernel.step(stream, chains, kernel_state)
            position = kernel.position(kernel_state)
            checks = kernel.get_failure(kernel_state).to_checks()
            checks += self._check_log_density(position, state.beta)
            tuning = kernel.tuning(kernel_state)
            return PathState(state.beta, position, tuning, state.failure.update(checks))

        return forbid_differentiation(run_sweep, _NOT_DIFFERENTIABLE_MESSAGE)

    def compute_log_ratio(self, state: PathState, beta: Array, other_beta: Array) -> Array:
        """Return each chain's log density at `other_beta` minus its log density at `beta`."""
        other_log_density = self._compute_log_density(state.position, other_beta)
        return other_log_density - self._compute_log_density(state.position, beta)

    def estimate_rounding_variance(self, state: PathState) -> Array:
        """Return about twice the typical variance that rounding adds to `compute_log_ratio`."""
        log_density = self._compute_log_density(state.position, state.beta)
        return (jnp.finfo(log_density.dtype).eps * log_density) ** 2 / 5

    def position(self, state: PathState) -> PyTree:
        return state.position

    def status(self, state: PathState) -> Array:
        return state.failure.code

    def get_failure(self, state: PathState) -> Failure:
        return state.failure

    def check_final_state(self, state: PathState) -> list[Check]:
        kernel = self._build_kernel(state.beta)

        def check_log_density(x: PyTree) -> list[Check]:
            return collect_fault_checks(self.log_density, "log_density", x=x, beta=state.beta)

        checks = kernel.check_final_state(kernel.init(state.position))
        return checks + jax.vmap(check_log_density)(state.position)

    def _check_log_density(self, positions: PyTree, beta: Array) -> list[Check]:
        log_density = self._compute_log_density(positions, beta)
        value = log_density.astype(jnp.float32)
        is_precise = self.is_burn_in | has_sufficient_precision(log_density)
        return [
            Check(_NON_FINITE_MESSAGE, jnp.isfinite(log_density), value),
            Check(_LOW_PRECISION_MESSAGE, is_precise, value),
        ]

    def _build_kernel(self, beta: Array) -> Kernel:
        kernel = as_kernel(self.make_kernel(beta), "make_kernel's result")
        if kernel.num_chains is not None:
            raise ValueError(
                "make_kernel must use the same beta and clamp for all chains, but its result has "
                f"values for {kernel.num_chains} chains."
            )
        return kernel

    def _compute_log_density(self, positions: PyTree, beta: Array) -> Array:
        def evaluate_chain(x: PyTree) -> Array:
            return as_scalar(unroll_small_reductions(self.log_density, x, beta), "log_density")

        return forbid_differentiation(
            lambda: jax.vmap(evaluate_chain)(positions), _NOT_DIFFERENTIABLE_MESSAGE
        )


def build_path(
    make_kernel: Any, log_density: Callable[..., Any] | None, initial_beta: Array
) -> AnnealingPath:
    """Validate the user's two functions, and return the path that they define."""
    if not callable(make_kernel):
        raise TypeError(
            "model must be a built-in model, such as js.Ising, or a function make_kernel(beta) "
            f"followed by log_density(x, beta), but got {make_kernel!r:.80}."
        )
    check_callable(make_kernel, "make_kernel", ("beta",))
    check_callable(log_density, "log_density", ("x", "beta"))
    assert log_density
    functions = partition_function(make_kernel), partition_function(log_density)
    return AnnealingPath(*functions, initial_beta, is_burn_in=False)
