"""Adaptive rejection sampling within Gibbs: Gilks and Wild (1992)."""

import jax.numpy as jnp
from jax import Array

from jaxsample.core.errors import check_condition
from jaxsample.core.pytree import pytree_dataclass
from jaxsample.gibbs_sampling.blocks.base import Block
from jaxsample.gibbs_sampling.blocks.conditional_density import (
    IMPROPER_DENSITY_MESSAGE,
    ConditionalDensity,
    check_current_log_density,
    check_gradient,
    check_proposal,
)
from jaxsample.gibbs_sampling.blocks.density import (
    DensityBlock,
    LogDensity,
    Support,
    TransitionResult,
    make_density_fields,
    update_elements,
)
from jaxsample.random.streams import Stream
from jaxsample.rejection.adaptive_single_draw import (
    ACCEPTED,
    NON_FINITE,
    NOT_CONCAVE,
    sample_log_concave,
)
from jaxsample.rejection.hull import LOG_DENSITY_TOLERANCE
from jaxsample.tracing.faults.rounding_error import require_small_rounding_error


def log_concave(
    log_density: LogDensity, support: Support = "real", *, elementwise: bool = False
) -> Block:
    """Return a block that draws each element exactly from a log-concave conditional.

    Each draw is by adaptive rejection sampling from `π(x) ∝ exp(log_density(x))`, under an upper
    hull of three tangents. It needs no tuning and no change of variables. A chain fails if the
    block finds that the log density is not concave.

    Args:
        log_density: `log_density(value, rest, params)` is the block's conditional log density, up
            to a constant. It must be differentiable, and concave in each element.
        support: As for `js.slice`.
        elementwise: As for `js.slice`.

    Returns:
        A block for `js.gibbs`.

    Raises:
        TypeError: If `log_density` or a callable `support` has other parameters.
        ValueError: If `support` is invalid.

    Examples:
        The Gamma(3) distribution, whose mean is 3:

        >>> block = js.log_concave(lambda x, rest, params: 2 * jnp.log(x) - x, "positive")
        >>> run = js.sample(key, js.gibbs({"x": block}), {"x": 1.0}, num_draws=1000)
        >>> round(float(np.mean(run.draws["x"])))
        3
    """
    return LogConcaveBlock(*make_density_fields(log_density, support), elementwise)


@pytree_dataclass
class LogConcaveBlock(DensityBlock):
    """The block of `js.log_concave`."""

    def apply_transition(
        self, stream: Stream, density: ConditionalDensity, position: Array, tuning: None
    ) -> TransitionResult:
        return update_elements(_draw_element, self.elementwise, stream, density, position, None)


def _draw_element(
    stream: Stream, density: ConditionalDensity, position: Array, tuning: None
) -> TransitionResult:
    check_current_log_density(density.log_density(position))
    state = sample_log_concave(stream, density.evaluate_proposal, density.support, position)
    (x, log_density, gradient), status = state.candidate, state.status
    check_condition(jnp.isfinite(x), IMPROPER_DENSITY_MESSAGE, x)
    check_gradient((status != NON_FINITE) | ~jnp.isfinite(log_density), gradient)
    check_proposal(status != NON_FINITE, log_density)
    # Rounding error can fail the concavity test, so it is reported first.
    max_error = jnp.where(status == ACCEPTED, jnp.inf, LOG_DENSITY_TOLERANCE / 2)
    require_small_rounding_error(density.log_density, position, "log density", {1: max_error})
    check_condition(
        status != NOT_CONCAVE, "its log density is not concave near {value}. Use js.slice.", x
    )
    check_condition(
        status == ACCEPTED, "adaptive rejection accepted none of its proposals. Use js.slice."
    )
    return TransitionResult(x, log_density)
