"""Rejection sampling in batches, until exactly `num_draws` points are accepted."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample.core.checks import VALUE_PLACEHOLDER, Check, Failure, all_checks_pass
from jaxsample.core.errors import fill_invalid
from jaxsample.core.pytree import (
    PyTree,
    count_tree_bytes,
    format_array,
    format_tree,
    pytree_dataclass,
)
from jaxsample.core.validation import MAX_COUNT, as_count
from jaxsample.numerics.compaction import WORD_BITS, append_accepted
from jaxsample.random.streams import Stream, as_key, make_stream
from jaxsample.rejection.envelope import Envelope, Proposal, ProposalBatch, as_envelope
from jaxsample.rejection.result import RejectionResult
from jaxsample.tracing.compilation import dispatch_by_platform, jit_entry_point

MAX_DRAWS = 2**30  # The accepted count, with the surplus of the last batch, must fit in int32.


def sample(
    key: Array,
    log_target: Callable[[Any], ArrayLike],
    proposal: Proposal,
    log_bound: ArrayLike,
    num_draws: int,
    *,
    max_proposals: int | None = None,
) -> Draws:
    """Return exactly `num_draws` independent draws from the target.

    Points are proposed in batches whose size does not depend on the acceptance rate. With
    f = exp(log_target) and M = exp(log_bound), a draw takes M / ∫ f proposals on average.

    Args:
        key: A JAX PRNG key.
        log_target: The unnormalized log density of one point.
        proposal: Has `sample(key, shape)` and `log_prob(x)`. The target is restricted to its
            support.
        log_bound: A scalar such that `log_target(x) <= log_bound + proposal.log_prob(x)` for all x.
        num_draws: The number of draws, at most 2³⁰.
        max_proposals: The sampler fails after the batch that reaches this many proposals. The
            default is 10⁶ + 1,000 · `num_draws`.

    Returns:
        The draws and the acceptance rate.

    Raises:
        SamplingError: A proposed point is above the envelope, a log density is NaN or too large
            for its dtype, or `max_proposals` is reached. Under `jit` or `vmap`, every draw is the
            sentinel instead, and `.check()` raises.

    Examples:
        >>> log_target = jax.scipy.stats.norm.logpdf
        >>> result = js.rejection.sample(key, log_target, js.Uniform(-5, 5), np.log(4), 1000)
        >>> result.draws.shape
        (1000,)
        >>> bool(0.2 < result.acceptance_rate < 0.3)
        True
    """
    envelope = as_envelope(log_target, proposal, log_bound)
    num_draws = as_count(num_draws, "num_draws", maximum=MAX_DRAWS)
    if max_proposals is None:
        max_proposals = 1_000_000 + 1000 * num_draws
    max_proposals = as_count(max_proposals, "max_proposals", minimum=num_draws, maximum=10**15)
    result = _sample(as_key(key), envelope, num_draws=num_draws, max_proposals=max_proposals)
    return result.check_if_concrete()


@pytree_dataclass
class Draws(RejectionResult):
    """The result of `js.rejection.sample`.

    Attributes:
        draws: Independent draws from the target, with a leading axis of `num_draws`.
        num_proposals: The number of proposed points, as a float.
        acceptance_rate: The fraction of those that was accepted, including the surplus of the
            last batch.
        ok: Whether every check passed. If not, `check()` raises.

    Examples:
        >>> log_target = jax.scipy.stats.norm.logpdf
        >>> result = js.rejection.sample(key, log_target, js.Uniform(-5, 5), np.log(4), 1000)
        >>> isinstance(result, js.rejection.Draws), bool(result.num_proposals >= 1000)
        (True, True)
    """

    draws: PyTree
    num_proposals: Array

    def __repr__(self) -> str:
        rate = format_array(self.acceptance_rate)
        return f"Draws(draws={format_tree(self.draws)}, acceptance_rate={rate})"


class _BatchLoopState(NamedTuple):
    batch_count: Array
    accepted_count: Array
    last_batch: ProposalBatch
    """Without its per-point arrays."""
    draws: PyTree


@jit_entry_point
def _sample(key: Array, envelope: Envelope, *, num_draws: int, max_proposals: int) -> Draws:
    run = functools.partial(_run_batches, make_stream(key), envelope, num_draws, max_proposals)
    # On a CPU, a batch should fit in the cache. An accelerator synchronizes with the host after
    # each batch, so its batches are larger.
    return dispatch_by_platform(
        cpu=lambda: run(batch_bytes=2**20), accelerator=lambda: run(batch_bytes=2**26)
    )


def _run_batches(
    stream: Stream, envelope: Envelope, num_draws: int, max_proposals: int, batch_bytes: int
) -> Draws:
    template = jax.eval_shape(lambda: envelope.sample_batch(stream, 1))
    preferred_size = batch_bytes // (count_tree_bytes(template.points) + 4)
    batch_size = _choose_batch_size(num_draws, preferred_size, max_proposals)
    max_batches = min(math.ceil(max_proposals / batch_size), MAX_COUNT)

    def should_continue(state: _BatchLoopState) -> Array:
        is_within_budget = state.batch_count < max_batches
        return (state.accepted_count < num_draws) & ~state.last_batch.is_violated & is_within_budget

    def drop_points(batch: Any) -> ProposalBatch:
        return batch._replace(points=None, is_accepted=None)

    def run_batch(state: _BatchLoopState) -> _BatchLoopState:
        batch = envelope.sample_batch(stream.fold_in(state.batch_count), batch_size)
        draws, count = append_accepted(
            state.draws, state.accepted_count, batch.points, batch.is_accepted
        )
        return _BatchLoopState(
            state.batch_count + 1, state.accepted_count + count, drop_points(batch), draws
        )

    buffer = jax.tree.map(lambda x: jnp.zeros((num_draws, *x.shape[1:]), x.dtype), template.points)
    empty_batch = jax.tree.map(jnp.zeros_like, drop_points(template))
    state = _BatchLoopState(jnp.int32(0), jnp.int32(0), empty_batch, buffer)
    state = lax.while_loop(should_continue, run_batch, state)

    num_proposals = state.batch_count * float(batch_size)
    acceptance_rate = state.accepted_count / num_proposals
    envelope_checks = envelope.make_checks(state.last_batch)
    budget_checks = [
        Check(
            f"None of the {max_proposals:,} proposals was accepted. Check that the proposal "
            "covers the target and that log_bound is not far too high.",
            state.accepted_count > 0,
        ),
        Check(
            f"max_proposals={max_proposals:,} was reached before num_draws={num_draws:,}, which "
            f"needs about {VALUE_PLACEHOLDER} proposals. Raise max_proposals, or use a tighter "
            "envelope.",
            state.accepted_count >= num_draws,
            jnp.ceil(num_draws / acceptance_rate),
        ),
    ]
    failure = Failure.create([]).extend(envelope_checks + budget_checks)
    ok = failure.code == 0
    return Draws(
        acceptance_rate=fill_invalid(all_checks_pass(envelope_checks), acceptance_rate),
        ok=ok,
        failure=failure,
        draws=fill_invalid(ok, state.draws),
        num_proposals=num_proposals,
    )


def _choose_batch_size(num_draws: int, preferred_size: int, max_proposals: int) -> int:
    """Return a batch size from the arguments alone, so that memory is independent of acceptance."""
    # Under vmap each batch rewrites the whole output, so a large `num_draws` gets larger batches.
    size = max(min(16 * num_draws, preferred_size, max_proposals), num_draws / 8)
    return WORD_BITS * math.ceil(size / WORD_BITS)
