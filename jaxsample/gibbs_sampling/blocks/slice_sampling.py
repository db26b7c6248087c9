"""Univariate slice sampling with stepping out and shrinkage: Neal (2003), "Slice sampling".

In the paper's notation, with g = log f the unconstrained log density and x₀ the current point:

1. Draw e ~ Exponential(1). The slice is {x : g(x) > g(x₀) − e}.
2. Stepping out. Position an interval (L, R) of width w at random around x₀. Extend L by w at
   most J times and R at most K times, until they are outside the slice. J + K = m − 1.
3. Shrinkage. Draw x₁ ~ Uniform(L, R). Accept it if it is in the slice. Otherwise replace the end
   on its side of x₀ with x₁, and repeat.

Here L, R and x₁ are stored as offsets from x₀, which preserves the precision of x₀.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsample.core.errors import check_condition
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
    update_elements,
)
from jaxsample.numerics.supports import Interval
from jaxsample.random.bounded_loop import repeat_while
from jaxsample.random.lanes import Lanes
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import exponential_quantile, uniform_quantile
from jaxsample.tracing.compilation import prevent_cpu_fusion

# Neal's m: the maximum size of the interval, in multiples of w.
_MAX_STEPS = 32
# Enough to shrink an interval from the largest float32 to the smallest.
_MAX_ITERATIONS = 1000
# Adaptation sets w to this multiple of the mean of |x₁ − x₀|.
_WIDTH_MULTIPLIER = 4
# On a log or logit scale, a larger w would evaluate points at which typical formulas overflow.
_MAX_LOG_SCALE_WIDTH = 8


def slice(
    log_density: LogDensity, support: Support = "real", *, elementwise: bool = False
) -> Block:
    """Return a block that updates each element by slice sampling (Neal, 2003).

    The block works on the unconstrained value u, which is x itself, the log of its distance from
    the only finite bound, or its logit. Its density is `f(u) = exp(log_density(x)) |dx/du|`. For
    each element, the block draws a level `y ~ Uniform(0, f(u))`, steps out an interval around u
    while f > y at its ends, up to 32 widths in total, and draws u′ uniformly from the interval,
    shrinking it, until `f(u′) > y`. Burn-in adapts the width of each element.

    Args:
        log_density: `log_density(value, rest, params)` is the block's conditional log density, up
            to a constant and without a Jacobian. `value` is an array or a pytree of floats.
        support: "real", "positive", or an open interval `(low, high)` whose bounds may be infinite
            or arrays. For a joint block, a dict of these by variable name, with "real" as the
            default. Or a function of `(rest, params)` that returns any of these. The start must be
            strictly inside the support.
        elementwise: Declares that the elements are independent given `rest`. `log_density` then
            returns one value per element, and all elements are updated in parallel.

    Returns:
        A block for `js.gibbs`.

    Raises:
        TypeError: If `log_density` or a callable `support` has other parameters.
        ValueError: If `support` is invalid.

    Examples:
        The Gamma(3) distribution, whose mean is 3:

        >>> block = js.slice(lambda x, rest, params: 2 * jnp.log(x) - x, "positive")
        >>> run = js.sample(key, js.gibbs({"x": block}), {"x": 1.0}, num_draws=1000)
        >>> round(float(np.mean(run.draws["x"])))
        3
    """
    return SliceBlock(*make_density_fields(log_density, support), elementwise)


class SliceWidthState(NamedTuple):
    """The adaptation state of each element: Neal's w, and its number of updates."""

    width: Array
    update_count: Array

    @property
    def step_size(self) -> Array:
        return self.width


@pytree_dataclass
class SliceBlock(DensityBlock):
    """The block of `js.slice`."""

    def init_tuning(self, value: PyTree) -> SliceWidthState:
        position = flatten_value(value)[0]
        return SliceWidthState(jnp.ones_like(position), jnp.zeros_like(position))

    def apply_transition(
        self, stream: Stream, density: ConditionalDensity, position: Array, tuning: SliceWidthState
    ) -> TransitionResult:
        return update_elements(_sample_slice, self.elementwise, stream, density, position, tuning)


class _SliceLoopState(NamedTuple):
    iteration: Array
    left: Array
    """L − x₀."""
    right: Array
    """R − x₀."""
    left_steps: Array
    """J: the remaining number of steps of L."""
    right_steps: Array
    """K: the remaining number of steps of R."""
    accepted_step: Array
    """x₁ − x₀. NaN until a point is accepted, and +inf after an invalid log density."""
    log_density: Array
    """The log density at the point that ended the loop."""


def _sample_slice(
    stream: Stream, density: ConditionalDensity, position: Array, tuning: SliceWidthState
) -> TransitionResult:
    """Update a scalar, or each element of an array of independent elements."""
    dtype, width = position.dtype, tuning.width
    lanes = Lanes.from_shape(stream.fold_in(0), position.shape)
    current, evaluate_step = density.center_at(position)
    check_current_log_density(current.unconstrained_log_density)
    level_words, interval_words, step_words = lanes.draw_words(3, dtype)
    exponential_variate = exponential_quantile(level_words)
    left = -width * uniform_quantile(interval_words)
    left_steps = (_MAX_STEPS * uniform_quantile(step_words)).astype(jnp.int32)

    # One loop steps out to the left, steps out to the right, and shrinks, so that chains in
    # different phases share each vectorized evaluation of the log density.
    def step_out_or_shrink(state: _SliceLoopState) -> _SliceLoopState:
        iteration, left, right, left_steps, right_steps, accepted_step, log_density = state
        is_stepping_left = left_steps > 0
        is_stepping_right = ~is_stepping_left & (right_steps > 0)
        is_shrinking = ~is_stepping_left & ~is_stepping_right
        fraction = uniform_quantile(*lanes.skip_attempts(1 + iteration).draw_words(1, dtype))
        candidate = left + (right - left) * fraction
        step = prevent_cpu_fusion(
            jnp.where(is_stepping_left, left, jnp.where(is_stepping_right, right, candidate))
        )
        proposal = evaluate_step(step)
        log_ratio = prevent_cpu_fusion(
            proposal.unconstrained_log_density - current.unconstrained_log_density
        )
        is_in_slice = (log_ratio > -exponential_variate) | (step == 0)
        is_invalid = ~(log_ratio < jnp.inf)
        is_final = jnp.isnan(accepted_step) & (is_invalid | (is_shrinking & is_in_slice))
        return _SliceLoopState(
            iteration=iteration + 1,
            left=jnp.where(
                is_shrinking & (step < 0),
                step,
                left - jnp.where(is_stepping_left & is_in_slice, width, 0),
            ),
            right=jnp.where(
                is_shrinking & (step > 0),
                step,
                right + jnp.where(is_stepping_right & is_in_slice, width, 0),
            ),
            left_steps=jnp.where(is_stepping_left & is_in_slice, left_steps - 1, 0),
            right_steps=jnp.where(
                is_stepping_right, jnp.where(is_in_slice, right_steps - 1, 0), right_steps
            ),
            accepted_step=jnp.where(is_final, jnp.where(is_invalid, jnp.inf, step), accepted_step),
            log_density=jnp.where(is_final, proposal.log_density, log_density),
        )

    def should_continue(state: _SliceLoopState) -> Array:
        return (state.iteration < _MAX_ITERATIONS) & jnp.isnan(state.accepted_step).any()

    # An element with a non-finite current log density has already failed, and needs no iteration.
    unset = jnp.where(jnp.isfinite(current.unconstrained_log_density), jnp.nan, jnp.inf)
    unset = unset.astype(dtype)
    right_steps = _MAX_STEPS - 1 - left_steps
    state = _SliceLoopState(jnp.int32(0), left, left + width, left_steps, right_steps, unset, unset)
    *_, step, log_density = repeat_while(should_continue, step_out_or_shrink, state)
    check_proposal(step != jnp.inf, log_density)
    check_condition(
        ~jnp.isnan(step),
        f"slice sampling accepted no point in {_MAX_ITERATIONS:,} evaluations of its log density.",
    )

    support = density.support
    new_position = support.apply_step(position, support.to_unconstrained(position), step)[0]
    return TransitionResult(new_position, log_density, _adapt_width(tuning, step, support))


def _adapt_width(tuning: SliceWidthState, step: Array, support: Interval) -> SliceWidthState:
    """Update a running mean of the step lengths, in which recent steps have more weight."""
    target_width = _WIDTH_MULTIPLIER * jnp.abs(step) + jnp.finfo(step.dtype).tiny
    weight = 3 / (tuning.update_count + 4)
    width = (1 - weight) * tuning.width + weight * target_width
    is_bounded = (support.low > -jnp.inf) | (support.high < jnp.inf)
    width = jnp.where(is_bounded, width.clip(max=_MAX_LOG_SCALE_WIDTH), width)
    return SliceWidthState(width, tuning.update_count + 1)
