"""The Gibbs sweep of a truncated Gaussian.

Along any line the distribution is a truncated normal, so a sweep draws exactly along each of a
fixed set of directions. The coordinate axes mix well in a narrow box, the whitened axes under
strong correlation, and directions that change one constraint at a time in a thin slab or a cone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.errors import is_tree_finite
from jaxsample.core.pytree import PyTree, derived, pytree_dataclass
from jaxsample.distributions.gaussian_sweep import INVALID_GAUSSIAN_MESSAGE, as_coordinates
from jaxsample.kernel import Kernel
from jaxsample.models.model_sweep import find_first_failure
from jaxsample.models.split_sums import format_resolution_failure, has_sufficient_resolution
from jaxsample.random.streams import Stream, as_key
from jaxsample.random.transforms import standard_uniform
from jaxsample.random.truncated import standard_truncated_normal
from jaxsample.tracing.compilation import jit_entry_point
from jaxsample.tracing.gradients import forbid_differentiation
lazy from jaxsample.distributions.truncated_gaussian import TruncatedGaussian

_INVALID_GAUSSIAN, _INVALID_BOUNDS, _LOW_PRECISION, _INFEASIBLE_START, _ZERO_WIDTH = range(1, 6)
_TOLERANCE_ULPS = 8

_NOT_DIFFERENTIABLE_MESSAGE = "The sweep of a truncated Gaussian cannot be differentiated."


class _TruncatedSweepState(NamedTuple):
    points: Array
    """(coordinate, chain)."""
    status: Array


@pytree_dataclass
class TruncatedSweep(Kernel):
    """Exact draws along fixed directions, each scaled so that the Gaussian has sd 1 along it."""

    model: TruncatedGaussian
    directions: Array = derived()
    """For each direction d: d, followed by matrix @ d if there is a matrix."""
    mean_weights: Array = derived()
    """For each direction d: Q d, whose product with mean - x is the mean of the step."""

    def random_start(self, key: Array) -> Array:
        if self.model.matrix is not None:
            raise ValueError(
                "Linear constraints need a start. Pass a point with lower ≤ matrix @ x ≤ upper "
                "as the third argument of js.sample."
            )
        draw = self.model.gaussian._sample_unchecked(as_key(key))
        return jnp.clip(draw.ravel(), self.model.lower, self.model.upper).reshape(draw.shape)

    def init(self, positions: PyTree) -> _TruncatedSweepState:
        model, mean = self.model, self.model.gaussian.mean
        points = as_coordinates(positions, mean).T
        conditions = {
            _INVALID_GAUSSIAN: is_tree_finite((mean, model.gaussian.scale)),
            _INVALID_BOUNDS: (model.lower < model.upper).all() & is_tree_finite(self.mean_weights),
            _LOW_PRECISION: self._is_resolved(points),
            _INFEASIBLE_START: self._is_feasible(points, _TOLERANCE_ULPS),
        }
        return _TruncatedSweepState(points, find_first_failure(conditions))

    def step(
        self, stream: Stream, chains: Array, state: _TruncatedSweepState
    ) -> _TruncatedSweepState:
        return forbid_differentiation(
            lambda: self._run_sweep(stream, chains, state), _NOT_DIFFERENTIABLE_MESSAGE
        )

    def position(self, state: _TruncatedSweepState) -> Array:
        return state.points.T.reshape(len(state.status), *self.model.gaussian.mean.shape)

    def status(self, state: _TruncatedSweepState) -> Array:
        return state.status

    @property
    def failures(self) -> tuple[str, ...]:
        return (
            INVALID_GAUSSIAN_MESSAGE,
            "the truncated Gaussian's constraints are not valid. Build it outside jit for an error "
            "that names the cause",
            format_resolution_failure("truncated Gaussian", self.model.gaussian.mean.dtype),
            "the start is outside the constraints of the truncated Gaussian",
            "the feasible interval of a coordinate has zero width in every direction. Start "
            "strictly inside the constraints, and check that they do not imply an equality",
        )

    def _run_sweep(
        self, stream: Stream, chains: Array, state: _TruncatedSweepState
    ) -> _TruncatedSweepState:
        matrix, mean = self.model.matrix, self.model.gaussian.mean.reshape(-1, 1)
        lower, upper = self.model.lower[:, None], self.model.upper[:, None]
        size, constraint_count = len(mean), len(lower)
        constrained = slice(-constraint_count, None)

        def step_along_direction(carry: tuple[Array, Array], inputs: PyTree) -> PyTree:
            (values, could_move), (index, direction, weights) = carry, inputs
            low, high = _compute_step_bounds(
                direction[constrained, None],
                lower - values[constrained],
                upper - values[constrained],
            )
            step_mean = (weights[:, None] * (mean - values[:size])).sum(axis=0)
            streams = jax.vmap(stream.fold_in(index).for_chain)(chains)
            step = jax.vmap(_sample_truncated_normal)(streams, step_mean, low, high)
            values += direction[:, None] * step
            could_move |= (low < high) & (direction[:, None] != 0)
            return (values, could_move), None

        # matrix @ x is updated together with x, so that a step needs no matrix product.
        values = state.points
        if matrix is not None:
            values = jnp.concatenate([values, matrix @ values])
        inputs = jnp.arange(len(self.directions)), self.directions, self.mean_weights
        # Each coordinate and constraint must be able to move, unless no direction changes it.
        is_constant = jnp.broadcast_to((self.directions == 0).all(axis=0)[:, None], values.shape)
        (values, could_move), _ = lax.scan(step_along_direction, (values, is_constant), inputs)
        if matrix is None:
            points = jnp.clip(values, lower, upper)
        else:  # The tolerance is below that of `init`, so that any position can resume a run.
            is_feasible = self._is_feasible(values[:size], _TOLERANCE_ULPS / 2)
            points = jnp.where(is_feasible, values[:size], state.points)
        is_finite = jnp.isfinite(values).all(axis=0)
        status = jnp.where(is_finite, _ZERO_WIDTH * ~could_move.all(axis=0), _INVALID_GAUSSIAN)
        status = jnp.where(state.status == 0, status.astype(jnp.int32), state.status)
        return _TruncatedSweepState(points, status)

    def _is_resolved(self, points: Array) -> Array:
        """Return whether floats resolve the standard deviations near each chain's draws."""
        gaussian = self.model.gaussian
        mean, sds = gaussian.mean.ravel(), gaussian._conditional_sds
        if self.model.matrix is not None:  # The draws may be near the mean or near the start.
            is_resolved = has_sufficient_resolution(points, sds[:, None]).all(axis=0)
            return is_resolved & gaussian._is_resolved().all()
        location = jnp.clip(mean, self.model.lower, self.model.upper)
        tail_sds = jnp.diag(jnp.atleast_2d(gaussian.covariance)) / abs(location - mean)
        return has_sufficient_resolution(location, jnp.minimum(sds, tail_sds)).all()

    def _is_feasible(self, points: Array, tolerance_ulps: float) -> Array:
        values, magnitudes = points, jnp.abs(points)
        if self.model.matrix is not None:
            values, magnitudes = self.model.matrix @ values, jnp.abs(self.model.matrix) @ magnitudes
        excess = jnp.maximum(self.model.lower[:, None] - values, values - self.model.upper[:, None])
        return (excess <= tolerance_ulps * jnp.finfo(points.dtype).eps * magnitudes).all(axis=0)


@jit_entry_point
def build_truncated_sweep(model: TruncatedGaussian) -> TruncatedSweep:
    """Return the Gibbs kernel of `model`."""

    def build_kernel() -> TruncatedSweep:
        whitener, matrix = model.gaussian.whitener, model.matrix
        directions = _choose_directions(model.gaussian.scale, matrix)
        whitened = directions @ whitener.T
        norms = jnp.linalg.norm(whitened, axis=1, keepdims=True)
        directions /= norms
        if matrix is not None:
            directions = jnp.concatenate([directions, directions @ matrix.T], axis=1)
        return TruncatedSweep(model, directions, whitened / norms @ whitener)

    return forbid_differentiation(build_kernel, _NOT_DIFFERENTIABLE_MESSAGE)


def _choose_directions(scale: Array, matrix: Array | None) -> Array:
    """Return the unnormalized directions of a sweep, as rows."""
    axes = jnp.eye(len(scale), dtype=scale.dtype)
    if len(scale) == 1:
        return axes
    if matrix is None or len(matrix) > len(scale):
        return jnp.concatenate([axes, scale.T])
    # Complete the constraint normals to a basis. A vector of the dual basis changes at most one.
    normals = matrix @ scale
    normals /= jnp.linalg.norm(normals, axis=1, keepdims=True)
    null_space = jnp.linalg.qr(normals.T, mode="complete")[0][:, len(matrix) :]
    dual_basis = jnp.linalg.inv(jnp.concatenate([normals, null_space.T]))
    is_full_rank = jnp.abs(dual_basis).max() < 1 / jnp.finfo(scale.dtype).eps
    return jnp.concatenate([axes, scale.T, (scale @ jnp.where(is_full_rank, dual_basis, axes)).T])


def _compute_step_bounds(rates: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return the interval of t with lower ≤ t · rates ≤ upper in all rows, widened to contain 0."""
    is_nonzero = jnp.abs(rates) >= jnp.finfo(rates.dtype).tiny
    bounds = jnp.minimum(lower, 0) * (1 / rates), jnp.maximum(upper, 0) * (1 / rates)
    low = jnp.where(is_nonzero, jnp.minimum(*bounds), -jnp.inf).max(axis=0)
    return low, jnp.where(is_nonzero, jnp.maximum(*bounds), jnp.inf).min(axis=0)


def _sample_truncated_normal(stream: Stream, mean: Array, low: Array, high: Array) -> Array:
    """Return a draw from N(mean, 1) truncated to [low, high]."""
    normal_draw = mean + standard_truncated_normal(stream.fold_in(0), (), low - mean, high - mean)
    # Adding `mean` rounds away a draw whose sd is tiny. The density is then exponential, with a
    # relative error of about that sd squared, so draw the offset from the bound nearer to `mean`.
    eps = jnp.finfo(mean.dtype).eps
    is_low_nearer = mean - low < high - mean
    rate, width = jnp.where(is_low_nearer, low - mean, mean - high), high - low
    decay = jnp.maximum(rate * width, eps)
    uniform = standard_uniform(stream.fold_in(1), (), mean.dtype)
    exponential = -jnp.log1p(uniform * jnp.expm1(-decay))
    offset = exponential * jnp.where(decay > 1, 1 / rate, width / decay)
    min_sd = eps ** (1 / 3)
    is_narrow = (width < min_sd) | (rate > 1 / min_sd)
    draw = jnp.where(is_narrow, jnp.where(is_low_nearer, low + offset, high - offset), normal_draw)
    return jnp.clip(draw, low, high)
