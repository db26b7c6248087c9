"""Local and multistart maximization of a function that may be non-smooth, -inf or NaN."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
lazy import optax  # type: ignore[import-untyped]

from jaxsample.core.pytree import select_tree
from jaxsample.numerics.triangular import invert_lower_triangular
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import standard_normal

Objective = Callable[[Array], Array]
"""Maps one vector to a scalar."""

CANDIDATE_COUNT = 4096
_EVALUATION_BATCH_SIZE = 256


class LocationScale(NamedTuple):
    """The affine map x = location + scale @ z from whitened coordinates z. Points are rows."""

    location: Array
    scale: Array
    """Lower triangular."""

    def unwhiten(self, whitened: Array) -> Array:
        return self.location + whitened @ self.scale.T

    def whiten(self, points: Array) -> Array:
        return (points - self.location) @ invert_lower_triangular(self.scale).T


def maximize_multistart(
    stream: Stream,
    objective: Objective,
    transform: LocationScale,
    extra_candidates: Array,
    start_count: int,
    step_count: int,
) -> tuple[Array, Array, Array]:
    """Run `maximize_locally` from the best of some multivariate Cauchy and extra candidates.

    Returns:
        All the candidates, the `start_count` local maximizers, and `objective` at those.
    """
    shape = CANDIDATE_COUNT, len(transform.location) + 1
    normals = standard_normal(stream.fold_in(0), shape, extra_candidates.dtype)
    cauchy_points = normals[:, 1:] / normals[:, :1]
    candidates = jnp.concatenate([transform.unwhiten(cauchy_points), extra_candidates])
    values = replace_nan_with_neginf(evaluate_in_batches(objective, candidates))
    # Start at the best candidate of each group. The best overall would share one local maximum.
    group_indices = jnp.arange(len(candidates)) * start_count // len(candidates)
    is_in_group = group_indices == jnp.arange(start_count)[:, None]
    starts = candidates[jnp.where(is_in_group, values, -jnp.inf).argmax(axis=1)]
    streams = jax.vmap(stream.fold_in(1).fold_in)(jnp.arange(start_count))

    def maximize_from(stream: Stream, start: Array) -> tuple[Array, Array]:
        return maximize_locally(stream, objective, transform, start, step_count)

    maximizers, maxima = jax.vmap(maximize_from)(streams, starts)
    return candidates, maximizers, maxima


def maximize_locally(
    stream: Stream, objective: Objective, transform: LocationScale, start: Array, step_count: int
) -> tuple[Array, Array]:
    """Return the best point after `step_count` steps from `start`, and `objective` there.

    Each step takes the best of several step sizes along the L-BFGS direction and 16 random steps.
    A line search alone would stop at the boundary of the support; random steps can move along it.
    """
    lbfgs, size, dtype = optax.scale_by_lbfgs(memory_size=8), len(start), start.dtype
    # Negative step sizes are for convex regions, where the L-BFGS direction decreases `objective`.
    step_sizes = jnp.array([16, 4, 2, 1, 0.5, 0.2, 0.03, 1e-3, -0.1, -1], dtype)[:, None]
    # Boundaries are often aligned with the coordinate axes. These have unit whitened length.
    axes = jnp.diag(1 / jnp.linalg.norm(invert_lower_triangular(transform.scale), axis=0))

    def take_step(step_index: Array, state: Any) -> Any:
        point, value, lbfgs_state = state
        gradient = jnp.nan_to_num(jax.grad(objective)(point) @ transform.scale, posinf=0, neginf=0)
        direction, lbfgs_state = lbfgs.update(-gradient, lbfgs_state, transform.whiten(point))
        noise = standard_normal(stream.fold_in(step_index), (16, size + 1), dtype)
        # Log-normal lengths, from about 1e-4 to 10 in whitened units.
        lengths, directions = jnp.exp(2.5 * noise[:, :1] - 3), noise[:, 1:]
        isotropic, axial = directions[:8], directions[8:]
        is_largest = jnp.abs(axial) == jnp.abs(axial).max(axis=1, keepdims=True)
        steps = [
            -step_sizes * (transform.scale @ jnp.asarray(direction)),
            lengths[:8] * isotropic @ transform.scale.T,
            lengths[8:] * jnp.where(is_largest, axial, 0) @ axes,
        ]
        candidates = point + jnp.concatenate(steps)
        values = replace_nan_with_neginf(jax.vmap(objective)(candidates))
        best = jnp.argmax(values)
        incumbent = select_tree(values[best] > value, (candidates[best], values[best]), state[:2])
        return *incumbent, lbfgs_state

    initial_state = start, replace_nan_with_neginf(objective(start)), lbfgs.init(start)
    return lax.fori_loop(0, step_count, take_step, initial_state)[:2]


def evaluate_in_batches(objective: Objective, points: Array) -> Array:
    """Return `objective` at each row. Batches bound the memory, which is O(data) for each point."""
    batch_count = math.ceil(len(points) / _EVALUATION_BATCH_SIZE)
    batches = jnp.resize(points, (batch_count, _EVALUATION_BATCH_SIZE, points.shape[1]))
    return lax.map(jax.vmap(objective), batches).ravel()[: len(points)]


def replace_nan_with_neginf(values: Array) -> Array:
    """Return `values` with -inf for NaN, which `max` and `argmax` would otherwise select."""
    return jnp.where(jnp.isnan(values), -jnp.inf, values)
