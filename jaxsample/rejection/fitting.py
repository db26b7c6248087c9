"""`fit_envelope`: a Student-t proposal for a target, its bound, and the checks of both."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsample.core.checks import VALUE_PLACEHOLDER, Check, Failure, reduce_check
from jaxsample.core.errors import fill_invalid
from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.validation import NumericInput, as_floats, as_scalar, check_callable
from jaxsample.distributions.gaussian import Gaussian
from jaxsample.distributions.student_t import StudentT
from jaxsample.numerics.triangular import invert_lower_triangular
from jaxsample.random.streams import Stream, as_key, make_stream
from jaxsample.random.transforms import standard_normal
from jaxsample.rejection.maximization import (
    CANDIDATE_COUNT,
    LocationScale,
    Objective,
    evaluate_in_batches,
    maximize_multistart,
)
from jaxsample.rejection.precision_checks import (
    make_cancellation_checks,
    make_finite_magnitude_check,
)
from jaxsample.rejection.proposal_optimization import (
    compute_log_proposal,
    fit_laplace_approximation,
    minimize_max_log_ratio,
)
from jaxsample.rejection.result import check_failure
from jaxsample.tracing.compilation import jit_entry_point
from jaxsample.tracing.gradients import forbid_differentiation

_LOG_BOUND_MARGIN = 0.02
_MIN_ACCEPTANCE_RATE = 1e-6

_NOT_DIFFERENTIABLE_MESSAGE = "fit_envelope runs a random search, which has no useful derivative."


def fit_envelope(
    key: Array,
    log_target: Callable[[Any], ArrayLike],
    start: NumericInput,
    *,
    degrees_of_freedom: ArrayLike = 5.0,
) -> tuple[StudentT, Array]:
    """Fit a Student-t proposal to a target, and search for its bound.

    In d dimensions and with ν degrees of freedom, the proposal is

        q(x) ∝ (1 + (x − μ)ᵀ Σ⁻¹ (x − μ) / ν)^(−(ν + d) / 2),

    with μ and Σ optimized to minimize the maximum of log_target − log q. The bound is the largest
    value that a search found, plus 0.02 and a rounding margin. It is not proved: the search can
    miss a narrow or distant mode, and so can the samplers' check of the bound.

    Args:
        key: A JAX PRNG key.
        log_target: The unnormalized log density of one point. JAX must be able to differentiate
            it. It may have non-differentiable points, and be -inf outside its support.
        start: A scalar or a vector at which the density is positive, away from any corner of its
            support.
        degrees_of_freedom: ν, at least 1. A smaller value bounds heavier tails; a larger one
            gives a higher acceptance rate for a Gaussian target.

    Returns:
        `(proposal, log_bound)`, to pass to `js.rejection.sample` or `js.rejection.masked`.

    Raises:
        SamplingError: `start` or `degrees_of_freedom` is invalid, the log density is NaN or too
            large for its dtype, its tails are heavier than the proposal's, or the acceptance rate
            is below 10⁻⁶. Under `jit` or `vmap`, both results are NaN instead, which makes the
            samplers fail.

    Examples:
        >>> proposal, log_bound = js.rejection.fit_envelope(key, lambda x: -(x**2) / 2, 1.0)
        >>> bool(0 <= log_bound + proposal.log_prob(0.0) < 0.5)
        True
    """
    key = as_key(key)
    check_callable(log_target, "log_target", ("x",))
    start = as_floats(start, "start")
    degrees_of_freedom = as_floats(degrees_of_freedom, "degrees_of_freedom")
    if start.ndim > 1 or start.size == 0:
        raise ValueError(
            f"start must be one point, a scalar or a vector, but has shape {start.shape}."
        )
    if degrees_of_freedom.shape != ():
        raise ValueError(
            f"degrees_of_freedom must be a scalar, but has shape {degrees_of_freedom.shape}."
        )
    target = partition_function(log_target)
    envelope, failure = _fit_envelope(key, target, start, degrees_of_freedom)
    check_failure(failure)
    return envelope


@jit_entry_point
def _fit_envelope(
    key: Array, log_target: PartitionedPyTree, start: Array, degrees_of_freedom: Array
) -> tuple[tuple[StudentT, Array], Failure]:
    fit = functools.partial(
        _fit_and_check, make_stream(key), log_target, start, degrees_of_freedom.astype(start.dtype)
    )
    return forbid_differentiation(fit, _NOT_DIFFERENTIABLE_MESSAGE)


def _fit_and_check(
    stream: Stream, log_target: PartitionedPyTree, start: Array, degrees_of_freedom: Array
) -> tuple[tuple[StudentT, Array], Failure]:
    @jax.jit  # So that all stages share one trace.
    def flat_log_target(point: Array) -> Array:
        value = log_target(point.reshape(start.shape))
        return as_scalar(value, "log_target(x)").astype(start.dtype)

    laplace = fit_laplace_approximation(stream.fold_in(0), flat_log_target, start.ravel())
    transform, maximizers = minimize_max_log_ratio(
        stream.fold_in(1), flat_log_target, laplace, degrees_of_freedom
    )
    proposal = _build_proposal(transform, degrees_of_freedom, (start.size,))

    def compute_log_ratio(point: Array) -> Array:
        return flat_log_target(point) - proposal.log_prob(point)

    points = proposal.sample(stream.fold_in(2).as_key(), 4 * CANDIDATE_COUNT)
    log_ratios = evaluate_in_batches(compute_log_ratio, points)
    candidates = jnp.concatenate([maximizers, points[jnp.argmax(log_ratios)][None]])
    _, maximizers, maxima = maximize_multistart(
        stream.fold_in(3), compute_log_ratio, transform, candidates, start_count=32, step_count=300
    )
    magnitude = jnp.abs(flat_log_target(maximizers[jnp.argmax(maxima)]))
    rounding_margin = 8 * jnp.finfo(start.dtype).eps * magnitude
    log_bound = maxima.max() + _LOG_BOUND_MARGIN + rounding_margin

    start_log_density = flat_log_target(start.ravel())
    # A diverged fit is not an error in `log_target`. It fails the check of the acceptance rate.
    has_diverged = ~jnp.isfinite(proposal.log_prob(points)).all()
    acceptance_rate = jnp.nan_to_num(jnp.exp(log_ratios - log_bound).mean())
    checks = [
        Check(
            f"degrees_of_freedom must be finite and at least 1, but is {VALUE_PLACEHOLDER}.",
            (degrees_of_freedom >= 1) & jnp.isfinite(degrees_of_freedom),
            degrees_of_freedom,
        ),
        Check(
            f"start must be finite, but contains {VALUE_PLACEHOLDER}.",
            *reduce_check(jnp.isfinite(start), start),
        ),
        Check(
            f"log_target(start) is {VALUE_PLACEHOLDER}. Pass a start at which it is finite.",
            jnp.isfinite(start_log_density),
            start_log_density,
        ),
        Check(
            "log_target is NaN at a draw of the fitted proposal. Outside its support, it must "
            "return -inf.",
            has_diverged | ~jnp.isnan(log_ratios).any(),
        ),
        Check(
            "log_target is +inf at a draw of the fitted proposal, so no bound exists. Transform "
            "the variables so that their density is bounded.",
            has_diverged | (log_ratios != jnp.inf).all(),
        ),
        Check(
            "The target's tails are heavier than the proposal's, so no bound exists. Lower "
            f"degrees_of_freedom, which is {VALUE_PLACEHOLDER}, or transform the variables.",
            ~_has_heavier_tails(stream.fold_in(4), flat_log_target, laplace, degrees_of_freedom),
            degrees_of_freedom,
        ),
        make_finite_magnitude_check("log_target", flat_log_target(laplace.location)),
        *make_cancellation_checks(flat_log_target, laplace.location),
        Check(
            f"The fitted envelope has an acceptance rate of {VALUE_PLACEHOLDER}, below "
            f"{_MIN_ACCEPTANCE_RATE:g}. Lower degrees_of_freedom, transform the variables, or run "
            "a Markov chain with js.sample.",
            acceptance_rate >= _MIN_ACCEPTANCE_RATE,
            acceptance_rate,
        ),
    ]
    failure = Failure.create([]).extend(checks)
    envelope = _build_proposal(transform, degrees_of_freedom, start.shape), log_bound
    return fill_invalid(failure.code == 0, envelope), failure


def _build_proposal(
    transform: LocationScale, degrees_of_freedom: Array, point_shape: tuple[int, ...]
) -> StudentT:
    whitener = invert_lower_triangular(transform.scale)
    precision, covariance = (
        (factor @ factor.T).reshape(point_shape * 2) for factor in (whitener.T, transform.scale)
    )
    mean = transform.location.reshape(point_shape)
    gaussian = Gaussian(mean, precision, covariance, transform.scale, whitener)
    return StudentT(gaussian, degrees_of_freedom)


def _has_heavier_tails(
    stream: Stream, log_target: Objective, transform: LocationScale, degrees_of_freedom: Array
) -> Array:
    """Return whether the log ratio grows from 10⁶ to 10⁸ scales along an axis or a random ray."""
    location, scale = transform
    random_rays = standard_normal(stream, (64, len(location)), location.dtype) @ scale.T
    rays = jnp.concatenate([jnp.diag(jnp.diag(scale)), random_rays])
    points = jnp.concatenate([location + distance * rays for distance in (1e6, -1e6, 1e8, -1e8)])
    log_targets = evaluate_in_batches(log_target, points)
    log_ratios = log_targets - compute_log_proposal(transform, degrees_of_freedom, points)
    near, far = log_ratios.reshape(2, -1)
    # `log_target` may overflow at these distances, so non-finite differences are ignored.
    return (jnp.isfinite(far - near) & (far - near > _LOG_BOUND_MARGIN)).any()
