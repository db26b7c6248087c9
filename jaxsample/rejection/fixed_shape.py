"""Rejection sampling with a fixed number of proposals, and a mask of the accepted ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsample.core.checks import Check, Failure, all_checks_pass
from jaxsample.core.errors import fill_invalid
from jaxsample.core.pytree import PyTree, format_array, format_tree, pytree_dataclass
from jaxsample.core.validation import as_count
from jaxsample.random.streams import as_key, make_stream
from jaxsample.rejection.envelope import Envelope, Proposal, as_envelope
from jaxsample.rejection.result import RejectionResult
from jaxsample.tracing.compilation import jit_entry_point


def masked(
    key: Array,
    log_target: Callable[[Any], ArrayLike],
    proposal: Proposal,
    log_bound: ArrayLike,
    num_proposals: int,
) -> Masked:
    """Propose a fixed number of points, and return them with a mask of the accepted ones.

    A point x is accepted with probability exp(log_target(x) − log_bound − proposal.log_prob(x)).

    Args:
        key: A JAX PRNG key.
        log_target: The unnormalized log density of one point.
        proposal: Has `sample(key, shape)` and `log_prob(x)`. The target is restricted to its
            support.
        log_bound: A scalar such that `log_target(x) <= log_bound + proposal.log_prob(x)` for all x.
        num_proposals: The number of points to propose.

    Returns:
        The points, the mask, and an estimate of the target's normalizing constant.

    Raises:
        SamplingError: A proposed point is above the envelope, a log density is NaN or too large
            for its dtype, or no point is accepted. Under `jit` or `vmap`, the mask is all False
            instead, and `.check()` raises.

    Examples:
        >>> log_target = jax.scipy.stats.norm.logpdf
        >>> result = js.rejection.masked(key, log_target, js.Uniform(-5, 5), np.log(4), 1000)
        >>> result.proposals.shape, result.mask.shape
        ((1000,), (1000,))
    """
    envelope = as_envelope(log_target, proposal, log_bound)
    num_proposals = as_count(num_proposals, "num_proposals")
    return _sample_masked(as_key(key), envelope, num_proposals=num_proposals).check_if_concrete()


@pytree_dataclass
class Masked(RejectionResult):
    """The result of `js.rejection.masked`: n proposed points, of which k were accepted.

    Attributes:
        proposals: All n points. Only those where `mask` is True follow the target.
        mask: Whether each point was accepted.
        acceptance_rate: k / n.
        log_normalizer: log_bound + log(k / n). If the proposal is normalized, this estimates
            log ∫ exp(log_target) over its support. Unlike `normalizer`, it does not overflow.
        log_normalizer_error: Its binomial standard error, √((n − k + 1) / ((n + 1) k)).
        ok: Whether every check passed. If not, `check()` raises.

    Examples:
        >>> log_target = jax.scipy.stats.norm.logpdf
        >>> result = js.rejection.masked(key, log_target, js.Uniform(-5, 5), np.log(4), 1000)
        >>> len(result.accepted()) == int(np.count_nonzero(result.mask))
        True
        >>> bool(abs(result.normalizer - 1) < 5 * result.normalizer_error)
        True
    """

    proposals: PyTree
    mask: Array
    log_normalizer: Array
    log_normalizer_error: Array

    @property
    def normalizer(self) -> Array:
        """exp(log_bound) · k / n, an unbiased estimate of ∫ exp(log_target)."""
        return jnp.exp(self.log_normalizer)

    @property
    def normalizer_error(self) -> Array:
        """The standard error of `normalizer`: its product with `log_normalizer_error`."""
        return self.normalizer * self.log_normalizer_error

    def accepted(self) -> PyTree:
        """Select the accepted points.

        Returns:
            `proposals[mask]`, for each leaf.

        Raises:
            TypeError: It is called under `jit`, where the shape k is unknown.
            ValueError: `vmap` has batched the result.
            SamplingError: The sampler failed.
        """
        mask = jax.device_get(self.check().mask)
        if mask.ndim != 1:
            raise ValueError(
                f"accepted() needs an unbatched result, but jax.vmap gave mask the shape "
                f"{mask.shape}. Select one result with jax.tree.map(lambda x: x[i], result)."
            )
        # Indexing in JAX would recompile for every count.
        return jax.tree.map(lambda x: jax.device_put(jax.device_get(x)[mask]), self.proposals)

    def __repr__(self) -> str:
        rate = format_array(self.acceptance_rate)
        return f"Masked(proposals={format_tree(self.proposals)}, acceptance_rate={rate})"


@jit_entry_point
def _sample_masked(key: Array, envelope: Envelope, *, num_proposals: int) -> Masked:
    batch = envelope.sample_batch(make_stream(key), num_proposals)
    count = batch.accepted_count
    envelope_checks = envelope.make_checks(batch)
    acceptance_check = Check(
        f"None of the {num_proposals:,} proposals was accepted. Check that the proposal covers "
        "the target and that log_bound is not far too high, or raise num_proposals.",
        count > 0,
    )
    failure = Failure.create([]).extend([*envelope_checks, acceptance_check])
    ok = failure.code == 0
    acceptance_rate = count.astype(float) / num_proposals
    # The binomial error with one rejection added, so that it is positive at a rate of 1.
    relative_error = jnp.sqrt((num_proposals - count + 1) / (num_proposals + 1.0) / count)
    return Masked(
        acceptance_rate=fill_invalid(all_checks_pass(envelope_checks), acceptance_rate),
        ok=ok,
        failure=failure,
        proposals=batch.points,
        mask=batch.is_accepted & ok,
        log_normalizer=fill_invalid(ok, envelope.log_bound + jnp.log(acceptance_rate)),
        log_normalizer_error=fill_invalid(ok, relative_error),
    )
