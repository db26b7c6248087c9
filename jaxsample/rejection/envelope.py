"""The accept-reject step for one batch of proposals, and the checks of its envelope."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.checks import VALUE_PLACEHOLDER, Check
from jaxsample.core.partition import PartitionedPyTree, partition_function, partition_tree
from jaxsample.core.pytree import PyTree, format_tree
from jaxsample.core.validation import as_arrays, as_floats, as_scalar, check_callable
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import standard_uniform
from jaxsample.rejection.precision_checks import (
    make_cancellation_checks,
    make_finite_magnitude_check,
)
from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.faults.rounding_error import MAX_ROUNDING_ERRORS
from jaxsample.tracing.faults.tracking import collect_fault_checks
from jaxsample.tracing.gradients import forbid_differentiation
from jaxsample.tracing.unrolling import unroll_small_reductions

# Rounding alone makes the log ratio exceed a tight bound. The tolerance is a few ulp of its terms,
# capped at a value whose bias is negligible.
_TOLERANCE_ULPS = 8
_MAX_TOLERANCE = 1e-3

# The status of a proposed point. 0 is rejected.
_ACCEPTED, _VIOLATED = 1, 2
_REDUCTION_ROW_COUNT = 32

NOT_DIFFERENTIABLE_MESSAGE = (
    "Differentiating through rejection sampling misses how acceptance depends on the parameters."
)


class Proposal(Protocol):
    """The protocol of a proposal distribution q. A point may be any pytree of arrays.

    `js.Uniform`, `js.Gaussian` and NumPyro's distributions implement it.

    Examples:
        >>> proposal: js.rejection.Proposal = js.Uniform(-5, 5)
        >>> proposal.sample(key, (3,)).shape
        (3,)
    """

    def sample(self, key: Array, shape: tuple[int, ...], /) -> Any:
        """Draw independent points from q.

        Args:
            key: A JAX PRNG key.
            shape: The batch shape.

        Returns:
            The points, with `shape` as the leading axes of every leaf.
        """

    def log_prob(self, x: Any, /) -> Any:
        """Evaluate the log density of q.

        Args:
            x: One point.

        Returns:
            log q(x), as one number.
        """


class ProposalBatch(NamedTuple):
    """A batch of proposed points after the accept-reject step."""

    points: PyTree
    is_accepted: Array
    accepted_count: Array
    is_violated: Array
    """Whether any point is above the envelope, or has a NaN density."""
    checked_point: PyTree
    """The point with the largest log ratio if `is_violated`, and otherwise an accepted point."""


class Envelope(NamedTuple):
    """A target, and the scaled proposal that bounds it from above."""

    log_target: PartitionedPyTree
    proposal: PartitionedPyTree
    log_bound: Array

    def sample_batch(self, stream: Stream, size: int) -> ProposalBatch:
        """Propose `size` points, and accept or reject each."""
        return forbid_differentiation(
            lambda: self._sample_batch(stream, size), NOT_DIFFERENTIABLE_MESSAGE
        )

    def make_checks(self, batch: ProposalBatch) -> list[Check]:
        """Return a check for each cause that invalidates `batch`, in order of priority."""
        return forbid_differentiation(lambda: self._make_checks(batch), NOT_DIFFERENTIABLE_MESSAGE)

    def _make_checks(self, batch: ProposalBatch) -> list[Check]:
        log_target, log_proposal = self._evaluate_log_densities(batch.checked_point)
        is_bounded = ~batch.is_violated
        has_point = batch.is_violated | (batch.accepted_count > 0)
        max_errors = {
            key: jnp.where(has_point, limit, jnp.inf) for key, limit in MAX_ROUNDING_ERRORS.items()
        }
        fault_checks = collect_fault_checks(self.log_target, "log_target", x=batch.checked_point)
        return [
            *(check.apply_if(has_point) for check in fault_checks),
            Check(
                f"log_bound must be finite, but is {VALUE_PLACEHOLDER}.",
                jnp.isfinite(self.log_bound),
                self.log_bound,
            ),
            Check(
                f"proposal.log_prob is {VALUE_PLACEHOLDER} at a point that proposal.sample "
                "returned. It must be finite there.",
                is_bounded | jnp.isfinite(log_proposal),
                log_proposal,
            ),
            Check(
                "log_target is NaN at a proposed point. Outside its support, it must return -inf.",
                is_bounded | ~jnp.isnan(log_target),
            ),
            Check(
                "log_target is +inf at a proposed point, so no log_bound is valid. Transform the "
                "variable so that its density is bounded.",
                is_bounded | (log_target != jnp.inf),
            ),
            make_finite_magnitude_check("log_target", jnp.where(has_point, log_target, 0)),
            make_finite_magnitude_check("proposal.log_prob", jnp.where(has_point, log_proposal, 0)),
            *make_cancellation_checks(self._evaluate_target, batch.checked_point, max_errors),
            Check(
                "The envelope is below the target: the proposals show that log_bound must be at "
                f"least {VALUE_PLACEHOLDER}. Points that were not proposed may need more.",
                is_bounded,
                log_target - log_proposal,
            ),
        ]

    def _sample_batch(self, stream: Stream, size: int) -> ProposalBatch:
        points = prevent_cpu_fusion(self._propose_points(stream.fold_in(0).as_key(), size))
        log_ratios, is_bounded = self._compute_log_ratios(points)
        uniforms = standard_uniform(stream.fold_in(1), (size,), log_ratios.dtype)
        is_accepted = uniforms < jnp.exp(log_ratios)
        # Both masks are packed into one byte, so that the densities are evaluated in one pass.
        statuses = jnp.where(is_bounded, is_accepted.astype(jnp.uint8), _VIOLATED)
        statuses = prevent_cpu_fusion(statuses)
        accepted_count, index = _reduce_statuses(statuses)
        is_violated = statuses[index] == _VIOLATED
        # `argmax` treats NaN as the largest value.
        index = lax.cond(
            is_violated, lambda: jnp.argmax(self._compute_log_ratios(points)[0]), lambda: index
        )
        point = jax.tree.map(lambda leaf: leaf[index], points)
        return ProposalBatch(points, statuses == _ACCEPTED, accepted_count, is_violated, point)

    def _compute_log_ratios(self, points: PyTree) -> tuple[Array, Array]:
        """Return log(target / envelope) at each point, and whether it is ≤ 0 within tolerance."""
        evaluate = functools.partial(unroll_small_reductions, self._evaluate_log_densities)
        log_target, log_proposal = jax.vmap(evaluate)(points)
        is_zero = (log_target == -jnp.inf) & ~jnp.isnan(log_proposal)
        log_ratios = jnp.where(is_zero, -jnp.inf, log_target - log_proposal) - self.log_bound
        ulp = jnp.finfo(log_target.dtype).eps * (1 + jnp.abs(log_target) + jnp.abs(log_proposal))
        return log_ratios, log_ratios <= jnp.minimum(_TOLERANCE_ULPS * ulp, _MAX_TOLERANCE)

    def _propose_points(self, key: Array, size: int) -> PyTree:
        points = as_arrays(self.proposal.value.sample(key, (size,)), "proposal.sample's result")
        if {leaf.shape[:1] for leaf in jax.tree.leaves(points)} != {(size,)}:
            raise ValueError(
                f"proposal.sample(key, ({size},)) must return {size} points along its first axis, "
                f"but returned {format_tree(points)}."
            )
        return points

    def _evaluate_log_densities(self, point: PyTree) -> tuple[Array, Array]:
        """Return the log densities of the target and of the proposal at one point."""
        log_proposal = as_floats(self.proposal.value.log_prob(point), "proposal.log_prob(x)")
        if log_proposal.size != 1:
            raise ValueError(
                "proposal.log_prob must return a scalar for each point, but returned shape "
                f"{log_proposal.shape} for the point {format_tree(point)}. For a NumPyro "
                "distribution, call .to_event(1) on it."
            )
        return self._evaluate_target(point), log_proposal.reshape(())

    def _evaluate_target(self, point: PyTree) -> Array:
        return as_scalar(self.log_target(point), "log_target(x)")


def _reduce_statuses(statuses: Array) -> tuple[Array, Array]:
    """Return the sum of `statuses`, which is the accepted count if valid, and an argmax."""
    # Reductions over bytes are slow on a CPU, so first combine the rows of a matrix elementwise.
    width = len(statuses) // _REDUCTION_ROW_COUNT
    matrix_size = _REDUCTION_ROW_COUNT * width
    rows = list(statuses[:matrix_size].reshape(_REDUCTION_ROW_COUNT, -1))
    remainder = statuses[matrix_size:]
    sums, maxima = prevent_cpu_fusion(
        [functools.reduce(operation, rows) for operation in (jnp.add, jnp.maximum)]
    )
    candidates = jnp.arange(matrix_size, len(statuses))
    if width:
        column_indices = jnp.argmax(maxima) + width * jnp.arange(_REDUCTION_ROW_COUNT)
        candidates = jnp.append(candidates, column_indices)
    index = candidates[jnp.argmax(statuses[candidates])]
    return jnp.append(sums, remainder).sum(dtype=jnp.int32), index


def as_envelope(log_target: Callable[[Any], Any], proposal: Proposal, log_bound: Any) -> Envelope:
    """Validate the three arguments that `sample` and `masked` share."""
    check_callable(log_target, "log_target", ("x",))
    if not all(callable(getattr(proposal, method, None)) for method in ("sample", "log_prob")):
        raise TypeError(
            "proposal must have sample(key, shape) and log_prob(x), as js.Uniform, js.Gaussian "
            f"and NumPyro's distributions do, but got {proposal!r:.80}."
        )
    log_bound = as_floats(log_bound, "log_bound")
    if log_bound.shape != ():
        raise ValueError(f"log_bound must be a scalar, but has shape {log_bound.shape}.")
    return Envelope(partition_function(log_target), partition_tree(proposal), log_bound)
