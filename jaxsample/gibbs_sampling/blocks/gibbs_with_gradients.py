"""Gibbs with gradients: Grathwohl, Swersky, Hashemi, Duvenaud and Maddison (2021).

A first-order Taylor expansion estimates the energy difference ΔE of every single-site change. One
change is proposed with probability q ∝ exp(−ΔE / 2), and a Metropolis–Hastings test corrects it.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample.core.errors import check_condition
from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.pytree import format_tree, option, pytree_dataclass, select_tree
from jaxsample.core.validation import NumericInput, as_count, as_scalar, check_callable
from jaxsample.gibbs_sampling.blocks.base import Block, BlockInput, BlockOutput, check_magnitude
from jaxsample.gibbs_sampling.blocks.enumeration import as_values, check_membership
from jaxsample.gibbs_sampling.factory import gibbs
from jaxsample.gibbs_sampling.kernel import UNNAMED_VARIABLE
from jaxsample.kernel import Kernel
from jaxsample.random.streams import Stream, make_stream
from jaxsample.random.transforms import draw_categorical, standard_exponential, take_last_axis
from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.faults.rounding_error import require_small_rounding_error
from jaxsample.tracing.partial_evaluation import partially_evaluate

# Bounds every proposal probability away from 0, however inaccurate the Taylor estimate is.
_MAX_LOGIT = 6.0


def gibbs_with_gradients(
    energy: Callable[[Any, Any], ArrayLike],
    values: NumericInput | Literal["one-hot"],
    params: Any = None,
    *,
    num_steps: int = 10,
) -> Kernel:
    """Return a kernel for `p(x) ∝ exp(−E(x))` over a discrete array, with gradient-based proposals.

    Each step proposes an x′ that differs from x in at most one element, and accepts it with
    probability A (Grathwohl et al., 2021):

        q(x′ | x) ∝ exp(clip(−∇E(x)·(x′ − x) / 2, −6, 6))
        A = min(1, exp(E(x) − E(x′)) q(x | x′) / q(x′ | x))

    Args:
        energy: `energy(x, params)` is E for one chain's float array `x`. It should be
            differentiable in `x`. +inf forbids a position.
        values: The values that each element can take, such as `[0, 1]`; or "one-hot", if each row
            along the last axis of `x` is a one-hot vector.
        params: Passed to `energy`. Its numeric leaves are traced, so new values do not recompile.
        num_steps: The number of proposals per sweep. Each costs one gradient evaluation.

    Returns:
        A kernel for `js.sample`, whose position is `x` as floats.

    Raises:
        TypeError: If `energy` does not take two arguments, or `num_steps` is not an integer.
        ValueError: If `values` is neither "one-hot" nor two or more distinct values, or
            `num_steps` is not positive.

    Examples:
        >>> def energy(spins, coupling):
        ...     return -coupling * spins[1:] @ spins[:-1]
        >>> kernel = js.gibbs_with_gradients(energy, [-1, 1], params=0.5, num_steps=3)
        >>> np.unique(js.sample(key, kernel, [1, 1, 1], num_draws=10).draws).tolist()
        [-1.0, 1.0]
    """
    check_callable(energy, "energy", ("x", "params"))
    if isinstance(values, str) and values != "one-hot":
        raise ValueError(f"values must list numbers, or be 'one-hot', but got {values!r}.")
    value_array = None if isinstance(values, str) else as_values(values)
    if value_array is not None and len(value_array) < 2:
        raise ValueError(f"values must list two or more numbers, but got {values!r}.")
    block = GradientProposalBlock(
        partition_function(energy), value_array, as_count(num_steps, "num_steps")
    )
    return gibbs({UNNAMED_VARIABLE: block}, params)


class _GradientProposalState(NamedTuple):
    """A position x, with E(x) and the proposal distribution q(· | x)."""

    indices: Array
    """For each site, the index of its value."""
    energy: Array
    logits: Array
    """Entry [shift - 1, site] is for adding `shift` to that index, modulo the number of values."""
    log_normalizer: Array
    """Includes a weight of 1 for proposing x itself, without which a chain can have period 2."""


@pytree_dataclass
class GradientProposalBlock(Block):
    """The only block of a `js.gibbs_with_gradients` kernel."""

    energy: PartitionedPyTree
    values: Array | None
    """None for one-hot rows."""
    num_steps: int = option("num_steps")

    def check_start(self, value: Array) -> None:
        check_membership(value, jnp.arange(2) if self.values is None else self.values)
        if self.values is None:
            row_sums = value.sum(axis=-1)
            message = "a one-hot row of its start holds {value} ones, but must hold exactly one."
            check_condition(row_sums == 1, message, row_sums)

    def update(self, inputs: BlockInput) -> BlockOutput:
        x, values = inputs.value, self.values
        if not isinstance(x, jax.Array) or x.size == 0 or (values is None and x.ndim == 0):
            raise ValueError(
                "The position of js.gibbs_with_gradients must be one non-empty array, with at "
                f"least one axis if values='one-hot', but got {format_tree(x)}."
            )
        one_hot = x.reshape(-1, x.shape[-1]) == 1 if values is None else x.reshape(-1, 1) == values
        site_count, value_count = one_hot.shape
        shifts = jnp.arange(1, value_count, dtype=jnp.int32)[:, None]
        compute_energy = partially_evaluate(
            functools.partial(self._compute_energy, inputs), x.astype(float)
        )

        def decode_indices(indices: Array) -> Array:
            if values is None:
                return jax.nn.one_hot(indices, value_count, dtype=float).reshape(x.shape)
            return take_last_axis(values.astype(float), indices).reshape(x.shape)

        def shift_indices(indices: Array, shift: Array) -> Array:
            return jnp.where(
                indices + shift < value_count, indices + shift, indices + shift - value_count
            )

        def make_state(indices: Array) -> _GradientProposalState:
            position = prevent_cpu_fusion(decode_indices(indices))
            energy, gradient = prevent_cpu_fusion(jax.value_and_grad(compute_energy)(position))
            neighbors = shift_indices(indices, shifts)
            if values is None:
                rows = gradient.reshape(site_count, value_count)
                differences = take_last_axis(rows, neighbors) - take_last_axis(rows, indices)
            else:
                differences = gradient.ravel() * (
                    take_last_axis(values.astype(float), neighbors) - position.ravel()
                )
            logits = jnp.where(jnp.isfinite(differences), -differences / 2, 0)
            logits = prevent_cpu_fusion(jnp.clip(logits, -_MAX_LOGIT, _MAX_LOGIT))
            return _GradientProposalState(indices, energy, logits, jnp.log1p(jnp.exp(logits).sum()))

        def compute_log_q(state: _GradientProposalState, row: Array, site: Array) -> Array:
            return state.logits.at[row, site].get(mode="clip") - state.log_normalizer

        def apply_step(current: _GradientProposalState, stream: Stream) -> tuple[Any, None]:
            flat_index, _ = draw_categorical(stream.fold_in(0), (), jnp.append(current.logits, 0))
            row, site = jnp.divmod(flat_index, site_count)
            # The appended logit gives a shift by `value_count`, which proposes x itself.
            shifted = shift_indices(current.indices, row + 1)
            mask = jnp.arange(site_count) == site
            proposal = make_state(jnp.where(mask, shifted, current.indices))
            log_q_forward = compute_log_q(current, row, site)
            log_q_reverse = compute_log_q(proposal, value_count - 2 - row, site)
            log_ratio = current.energy - proposal.energy + log_q_reverse - log_q_forward
            is_accepted = log_ratio > -standard_exponential(stream.fold_in(1), (), jnp.float32)
            message = "its energy was {value} at a proposed position. Return +inf to forbid one."
            check_condition(proposal.energy > -jnp.inf, message, proposal.energy)
            return select_tree(is_accepted, proposal, current), None

        indices = one_hot.argmax(axis=1).astype(jnp.int32)
        position = decode_indices(indices)
        inputs.call_with_checks(self.energy, lambda: self._compute_energy(inputs, position))
        state = make_state(indices)
        message = "its energy is {value} at its current value. Start where it is finite."
        check_condition(jnp.isfinite(state.energy), message, state.energy)
        streams = make_stream(inputs.key).fold_in(jnp.arange(self.num_steps))
        state, _ = lax.scan(apply_step, state, streams)
        check_magnitude(state.energy, "energy")
        return BlockOutput(decode_indices(state.indices))

    def check_final_value(self, inputs: BlockInput) -> None:
        x = inputs.value.astype(float)
        energy = partially_evaluate(functools.partial(self._compute_energy, inputs), x)
        require_small_rounding_error(energy, x, "energy")

    def _compute_energy(self, inputs: BlockInput, x: Array) -> Array:
        return as_scalar(self.energy(x, inputs.params), "energy")
