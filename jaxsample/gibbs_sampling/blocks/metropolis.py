"""Random-walk Metropolis with an adaptive Gaussian proposal."""

import jax.numpy as jnp
from jax import Array

from jaxsample.core.pytree import PyTree, pytree_dataclass
from jaxsample.gibbs_sampling.blocks.base import Block
from jaxsample.gibbs_sampling.blocks.conditional_density import (
    ConditionalDensity,
    check_current_log_density,
    check_proposal,
)
from jaxsample.gibbs_sampling.blocks.density import (
    DensityBlock,
    LogDensity,
    Support,
    TransitionResult,
    flatten_value,
    make_density_fields,
)
from jaxsample.gibbs_sampling.blocks.step_sizes import StepSizeState
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import standard_exponential, standard_normal
from jaxsample.tracing.compilation import prevent_cpu_fusion


def metropolis(
    log_density: LogDensity, support: Support = "real", *, elementwise: bool = False
) -> Block:
    """Return a block that takes one random-walk Metropolis step.

    With the unconstrained value u and its density f as in `js.slice`, the block proposes
    `u′ = u + scale · z` with `z ~ N(0, I)`, and accepts with probability `min(1, f(u′) / f(u))`.
    Burn-in adapts the scale of each element, for an acceptance rate from 0.44 in one dimension to
    0.234 in many.

    Args:
        log_density: `log_density(value, rest, params)` is the block's conditional log density, up
            to a constant.
        support: As for `js.slice`.
        elementwise: Declares that the elements are independent given `rest`. `log_density` then
            returns one value per element, and each is accepted separately. Otherwise all elements
            are accepted or rejected together.

    Returns:
        A block for `js.gibbs`.

    Raises:
        TypeError: If `log_density` or a callable `support` has other parameters.
        ValueError: If `support` is invalid.

    Examples:
        >>> block = js.metropolis(lambda x, rest, params: -(x**2) / 2, elementwise=True)
        >>> run = js.sample(key, js.gibbs({"x": block}), {"x": [0.0, 0.0]}, num_draws=10)
        >>> run.draws["x"].shape
        (4, 10, 2)
    """
    return MetropolisBlock(*make_density_fields(log_density, support), elementwise)


@pytree_dataclass
class MetropolisBlock(DensityBlock):
    """The block of `js.metropolis`."""

    def init_tuning(self, value: PyTree) -> StepSizeState:
        return StepSizeState.init_state(flatten_value(value)[0], self.elementwise)

    def apply_transition(
        self, stream: Stream, density: ConditionalDensity, position: Array, tuning: StepSizeState
    ) -> TransitionResult:
        dtype, dimension = position.dtype, 1 if self.elementwise else position.size
        scale = tuning.step_size * (tuning.relative_scales if dimension > 1 else 1)
        current, evaluate_step = density.center_at(position)
        check_current_log_density(current.unconstrained_log_density)
        step = scale * standard_normal(stream.fold_in(0), position.shape, dtype)
        proposal = evaluate_step(step)
        log_ratio = prevent_cpu_fusion(
            proposal.unconstrained_log_density - current.unconstrained_log_density
        )
        check_proposal(log_ratio < jnp.inf, log_ratio)
        is_accepted = log_ratio > -standard_exponential(stream.fold_in(1), log_ratio.shape, dtype)

        # Interpolates the optimal rates for Gaussian targets: Gelman, Roberts and Gilks (1996).
        target_acceptance = 0.234 + 0.206 / dimension
        displacement = jnp.where(is_accepted, step, 0)
        acceptance_rate = jnp.exp(jnp.minimum(log_ratio, 0))
        tuning = tuning.update_state(displacement, acceptance_rate, target_acceptance)
        log_density = jnp.where(is_accepted, proposal.log_density, current.log_density)
        new_position = jnp.where(is_accepted, proposal.position, position)
        return TransitionResult(new_position, log_density, tuning)
