"""Adaptive rejection sampling of many draws from one log-concave density."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample.core.checks import VALUE_PLACEHOLDER, Check, Failure, all_checks_pass
from jaxsample.core.errors import fill_invalid, is_tree_finite
from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.pytree import format_array, format_tree, pytree_dataclass, select_tree
from jaxsample.core.validation import as_count, as_floats, as_scalar, check_callable
from jaxsample.numerics.supports import Interval, as_interval
from jaxsample.random.lanes import Lanes
from jaxsample.random.rejection_loop import draw_until_accepted, mark_rejected
from jaxsample.random.streams import Stream, as_key, make_stream
from jaxsample.random.transforms import to_uniform_and_complement
from jaxsample.rejection.adaptive_single_draw import (
    ACCEPTED,
    NON_FINITE,
    NOT_CONCAVE,
    AdaptiveRejectionState,
    sample_log_concave,
)
from jaxsample.rejection.envelope import NOT_DIFFERENTIABLE_MESSAGE
from jaxsample.rejection.exact_count import MAX_DRAWS
from jaxsample.rejection.hull import (
    LOG_DENSITY_TOLERANCE,
    NEGLIGIBLE_LOG_RATIO,
    HullPiece,
    Knot,
    choose_by_weight,
)
from jaxsample.rejection.hull_refinement import (
    KNOT_COUNT,
    build_hull,
    compute_squeezes,
    index_knots,
    refine_knots,
)
from jaxsample.rejection.precision_checks import (
    make_cancellation_checks,
    make_finite_magnitude_check,
)
from jaxsample.rejection.result import RejectionResult
from jaxsample.tracing.compilation import jit_entry_point, prevent_cpu_fusion
from jaxsample.tracing.faults.rounding_error import MAX_ROUNDING_ERRORS
from jaxsample.tracing.faults.tracking import collect_fault_checks
from jaxsample.tracing.gradients import forbid_differentiation
from jaxsample.tracing.partial_evaluation import partially_evaluate

_PILOT_SIZE = 1024
_MAX_BATCH_SIZE = 2**18
# The points that test for a second mode or a heavy tail, in standard deviations of the hull.
_PROBE_OFFSETS = np.outer([-1, 1], np.geomspace(0.1, 1e4, 128)).ravel()

_NOT_CONCAVE_MESSAGE = (
    "log_target is not concave. Use js.slice, or js.rejection.fit_envelope with "
    "js.rejection.sample."
)
_NO_ACCEPTANCE_MESSAGE = (
    "Adaptive rejection accepted none of its proposals for a draw. Use js.slice."
)


def adaptive(
    key: Array,
    log_target: Callable[[Any], ArrayLike],
    num_draws: int,
    *,
    support: Any = "real",
    start: ArrayLike | None = None,
) -> AdaptiveDraws:
    """Return independent draws from a univariate log-concave density (Gilks and Wild, 1992).

    With g = `log_target` and up to 32 knots xₖ, the envelope is the hull of the tangents,

        exp(minₖ g(xₖ) + g′(xₖ) (x − xₖ)).

    Args:
        key: A JAX PRNG key.
        log_target: The unnormalized log density of a scalar. JAX must be able to differentiate it.
        num_draws: The number of draws, at most 2³⁰.
        support: `"real"`, `"positive"` or `(low, high)`.
        start: Any point at which the density is positive, at any distance from the mode. The
            default is 0 on the real line, the midpoint of a bounded support, or else 1 from its
            finite end.

    Returns:
        The draws and the acceptance rate.

    Raises:
        SamplingError: An evaluated point shows that `log_target` is not concave, not integrable,
            NaN or too large for its dtype. Under `jit` or `vmap`, every draw is NaN instead, and
            `.check()` raises.

    Examples:
        >>> log_target = jax.scipy.stats.norm.logpdf
        >>> result = js.rejection.adaptive(key, log_target, 100, support=(3, np.inf))
        >>> result.draws.shape, bool(np.min(result.draws) > 3)
        ((100,), True)
    """
    check_callable(log_target, "log_target", ("x",))
    interval = as_interval(support)
    if isinstance(
        support, str
    ):  # An implicit transfer of these bounds would fail a transfer guard.
        interval = jax.device_put(interval)
    start = None if start is None else as_floats(start, "start")
    if any(leaf.shape for leaf in jax.tree.leaves((start, interval))):
        raise ValueError(
            "start and the bounds of support must be scalars, but start is "
            f"{format_tree(start)} and support is {format_tree(interval)}."
        )
    num_draws = as_count(num_draws, "num_draws", maximum=MAX_DRAWS)
    target = partition_function(log_target)
    result = _sample_adaptive(as_key(key), target, interval, start, num_draws=num_draws)
    return result.check_if_concrete()


@pytree_dataclass
class AdaptiveDraws(RejectionResult):
    """The result of `js.rejection.adaptive`.

    Attributes:
        draws: Independent draws from the target, with shape `(num_draws,)`.
        acceptance_rate: The mean of density / hull over 1,024 proposals from the final hull.
        ok: Whether every check passed. If not, `check()` raises.

    Examples:
        >>> log_target = jax.scipy.stats.norm.logpdf
        >>> result = js.rejection.adaptive(key, log_target, 100, support=(3, np.inf))
        >>> isinstance(result, js.rejection.AdaptiveDraws), bool(result.acceptance_rate > 0.95)
        (True, True)
    """

    draws: Array

    def __repr__(self) -> str:
        rate = format_array(self.acceptance_rate)
        return f"AdaptiveDraws(draws={format_tree(self.draws)}, acceptance_rate={rate})"


@jit_entry_point
def _sample_adaptive(
    key: Array,
    log_target: PartitionedPyTree,
    support: Interval,
    start: Array | None,
    *,
    num_draws: int,
) -> AdaptiveDraws:
    point = support.to_constrained(jnp.zeros(()))[0] if start is None else start
    point = point.astype(jnp.result_type(float))

    def run_sampler() -> AdaptiveDraws:
        log_density_fn = partially_evaluate(
            lambda x: as_scalar(log_target(x), "log_target(x)"), point
        )
        fault_checks = collect_fault_checks(log_target, "log_target", x=point)
        return _sample_and_check(
            make_stream(key), jax.jit(log_density_fn), support, point, num_draws, fault_checks
        )

    return forbid_differentiation(run_sampler, NOT_DIFFERENTIABLE_MESSAGE)


def _sample_and_check(
    stream: Stream,
    log_density_fn: Callable[[Array], Array],
    support: Interval,
    start: Array,
    num_draws: int,
    fault_checks: list[Check],
) -> AdaptiveDraws:
    # A first draw, which is discarded, leaves three knots near the mode.
    state = sample_log_concave(stream.fold_in(0), log_density_fn, support, start)
    initial_knots = jax.tree.map(lambda *fields: jnp.stack(fields), *state.knots)
    knots, hull_support, last_knot = refine_knots(log_density_fn, initial_knots, state.support)
    pieces, edges = build_hull(knots, hull_support)
    areas = pieces.compute_area(pieces.max_log_density.max())
    cumulative_areas = prevent_cpu_fusion(jnp.cumsum(areas))
    table = prevent_cpu_fusion((pieces, compute_squeezes(knots, pieces, edges)))
    not_concave_marker = jnp.finfo(start.dtype).max

    def evaluate_points(x: Array) -> Knot:
        return jax.vmap(functools.partial(Knot.evaluate, log_density_fn, support))(x)

    def propose_points(lanes: Lanes) -> tuple[Array, Array, HullPiece, Array]:
        """Return points from the hull, uniforms to test them, and their pieces and squeezes."""
        piece_words, x_words, test_words = lanes.draw_words(3, start.dtype)
        indices = list(np.arange(KNOT_COUNT, dtype=np.uint32))
        index = prevent_cpu_fusion(choose_by_weight(piece_words, list(cumulative_areas), indices))
        piece, squeeze = prevent_cpu_fusion(
            jax.tree.map(lambda column: column.at[index].get(mode="promise_in_bounds"), table)
        )
        return piece.sample(x_words), to_uniform_and_complement(test_words)[0], piece, squeeze

    def run_squeeze_test(lanes: Lanes) -> Array:
        x, uniform, _, squeeze = propose_points(lanes)
        return mark_rejected(uniform >= squeeze, x)

    def run_rejection_test(lanes: Lanes) -> Array:
        x, uniform, piece, squeeze = propose_points(lanes)
        ratio, is_out_of_bounds = _compare_with_hull(evaluate_points(x), piece, squeeze)
        is_out_of_bounds |= jnp.isnan(ratio)
        return jnp.where(is_out_of_bounds, not_concave_marker, mark_rejected(uniform >= ratio, x))

    # A pilot sample estimates the acceptance rate. It and the probes test for concavity.
    pilot, _, piece, squeeze = propose_points(Lanes.from_shape(stream.fold_in(1), (_PILOT_SIZE,)))
    probes = pilot.mean() + pilot.std() * _PROBE_OFFSETS.astype(pilot.dtype)
    points = evaluate_points(jnp.append(pilot, probes))
    pilot_points = index_knots(points, slice(_PILOT_SIZE))
    ratios, is_out_of_bounds = _compare_with_hull(pilot_points, piece, squeeze)
    acceptance_rate = ratios.clip(max=1).mean()
    is_non_concave = _detect_non_concavity(points, is_out_of_bounds, knots, hull_support)
    is_accepted = state.status == ACCEPTED
    is_concave = jnp.where(is_accepted, ~is_non_concave, state.status != NOT_CONCAVE)
    # The first point at which the log density or its gradient was not finite, if there is one.
    checked_point = index_knots(points, jnp.argmax(jnp.isnan(ratios)))
    checked_point = select_tree(last_knot.is_non_finite, last_knot, checked_point)
    checked_point = select_tree(is_accepted, checked_point, state.candidate)
    refined_mode = index_knots(knots, jnp.argmax(knots.log_density))
    mode = select_tree(is_accepted, refined_mode, state.knots[1])
    # A rounding error below the usual limit can already make a concave function appear convex.
    max_error = jnp.where(is_concave, MAX_ROUNDING_ERRORS[1], LOG_DENSITY_TOLERANCE / 2)
    checks = [
        *fault_checks,
        *_make_finiteness_checks(
            state, Knot.evaluate(log_density_fn, support, start), checked_point
        ),
        make_finite_magnitude_check("log_target", mode.log_density),
        *make_cancellation_checks(log_density_fn, mode.x, MAX_ROUNDING_ERRORS | {1: max_error}),
        Check(_NOT_CONCAVE_MESSAGE, is_concave),
        Check(_NO_ACCEPTANCE_MESSAGE, is_accepted & ~jnp.isnan(acceptance_rate)),
    ]

    batch_count = math.ceil(num_draws / _MAX_BATCH_SIZE)
    batch_size = math.ceil(num_draws / batch_count)

    def sample_batch(batch_index: Array) -> Array:
        lanes = Lanes.from_shape(stream.fold_in(2 + batch_index), (batch_size,))
        return draw_until_accepted(run_rejection_test, lanes, squeeze_attempt=run_squeeze_test)

    draws = lax.cond(
        all_checks_pass(checks),
        lambda: lax.map(sample_batch, jnp.arange(batch_count)).ravel()[:num_draws],
        lambda: jnp.zeros(num_draws, start.dtype),
    )
    checks += (
        Check(_NOT_CONCAVE_MESSAGE, (draws != not_concave_marker).all()),
        Check(_NO_ACCEPTANCE_MESSAGE, is_tree_finite(draws)),
    )
    failure = Failure.create([]).extend(checks)
    ok = failure.code == 0
    return AdaptiveDraws(fill_invalid(ok, acceptance_rate), ok, failure, fill_invalid(ok, draws))


def _compare_with_hull(point: Knot, piece: HullPiece, squeeze: Array) -> tuple[Array, Array]:
    """Return density / hull, and whether the density is above the hull or below the squeeze."""
    ratio = jnp.exp(piece.compute_log_ratio(point.x, point.log_density))
    is_above = point.is_above_tangent(Knot(piece.mode, piece.max_log_density, -piece.rate))
    return ratio, is_above | (ratio < squeeze * math.exp(-2 * LOG_DENSITY_TOLERANCE))


def _detect_non_concavity(
    points: Knot, is_out_of_bounds: Array, knots: Knot, hull_support: Interval
) -> Array:
    """Return whether the knots, or the `points` of non-negligible density, violate concavity."""
    max_log_density = knots.log_density.max()
    knot_columns = jax.tree.map(lambda field: field[:, None], knots)
    has_mass = points.log_density > max_log_density - NEGLIGIBLE_LOG_RATIO / 2
    is_violation = points.violates_concavity(knot_columns).any(axis=0)
    is_violation |= ~hull_support.contains(points.x)
    return (has_mass & is_violation).any() | (
        is_out_of_bounds.any()
        | knots.violates_concavity(knot_columns).any()
        | ~hull_support.contains(knots.x).all()
    )


def _make_finiteness_checks(state: AdaptiveRejectionState, start: Knot, point: Knot) -> list[Check]:
    """Return the checks of `start`, of integrability, and of the values at `point`."""
    return [
        Check(
            f"log_target is -inf at the start, x = {VALUE_PLACEHOLDER}. Pass a `support`, and a "
            "`start` inside it at which the density is positive.",
            start.log_density != -jnp.inf,
            start.x,
        ),
        Check(
            f"log_target does not decrease toward x = {VALUE_PLACEHOLDER}, so the density is not "
            "integrable. Pass a bounded `support`.",
            (state.status != NON_FINITE) | jnp.isfinite(state.candidate.x),
            state.candidate.x,
        ),
        Check(
            f"log_target is NaN at x = {VALUE_PLACEHOLDER}. Pass a `support`, or return -inf "
            "outside it.",
            ~jnp.isnan(point.log_density),
            point.x,
        ),
        Check(
            f"log_target is +inf at x = {VALUE_PLACEHOLDER}, so it is not concave. Use js.slice.",
            point.log_density != jnp.inf,
            point.x,
        ),
        Check(
            f"The gradient of log_target is not finite at x = {VALUE_PLACEHOLDER}. Pass another "
            "`start`, or use js.slice, which needs no gradient.",
            ~point.is_non_finite,
            point.x,
        ),
    ]
