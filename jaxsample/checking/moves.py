"""Metropolis moves that are reversible for the joint density, with proposals from pilot draws.

A move stays reversible under any additional rejection rule that is symmetric in the current point
and the proposal.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.checking.block_under_test import BlockUnderTest
from jaxsample.checking.support_inference import MIN_MAGNITUDE, InferredSupport
from jaxsample.random.variates import uniform
from jaxsample.tracing.compilation import prevent_cpu_fusion

# A sequence of i.i.d. reversible moves is also reversible, and has a larger displacement than one.
NUM_MOVES = 8


def apply_reversible_moves(
    key: Array, block: BlockUnderTest, support: InferredSupport, points: Array, log_densities: Array
) -> tuple[Array, Array]:
    """Return each point and its log density after `NUM_MOVES` moves."""

    def move_point(point: Array, log_density: Array, uniforms: Array) -> tuple[Array, Array]:
        proposal, log_jacobian = prevent_cpu_fusion(_propose_move(support, point, uniforms[1:]))
        proposal_log_density = block.compute_log_density(proposal)
        log_ratio = proposal_log_density - log_density
        is_accepted = (
            (jnp.log(uniforms[0]) < log_ratio + log_jacobian)
            & jnp.isfinite(log_ratio)
            & _is_move_valid(support, point, proposal)
            & (_check_constraints(block, point) == _check_constraints(block, proposal)).all()
        )
        return (
            jnp.where(is_accepted, proposal, point),
            jnp.where(is_accepted, proposal_log_density, log_density),
        )

    def move_points(carry: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        return jax.vmap(move_point, (0, 0, 1))(*carry, uniform(key, (6, len(points)))), None

    return lax.scan(move_points, (points, log_densities), jax.random.split(key, NUM_MOVES))[0]


def _propose_move(support: InferredSupport, point: Array, uniforms: Array) -> tuple[Array, Array]:
    """Return a proposal and its log Jacobian. Exchanging the two pilot draws inverts the move."""

    def select_row(array: Array, fraction: Array) -> Array:
        return array[jnp.minimum((fraction * len(array)).astype(int), len(array) - 1)]

    first, second = select_row(support.pilot, uniforms[0]), select_row(support.pilot, uniforms[1])
    index = select_row(support.movable_indices, uniforms[2])
    move_selector, step_size = uniforms[3], 0.3 + 1.7 * uniforms[4]
    is_in_group = support.group_index == support.group_index[index]

    def replace_group(source: Array, target: Array, default: Array) -> Array:
        """Return `target` in the group if `point` equals `source` there, and else `default`."""
        return jnp.where((~is_in_group | (point == source)).all() & is_in_group, target, default)

    swapped = replace_group(first, second, replace_group(second, first, point))

    # Strongly correlated elements can only move jointly.
    is_joint_shift = support.is_continuous[index] & (move_selector < 0.2)
    is_shifted = jnp.where(is_joint_shift, support.is_continuous, is_in_group)
    shift_scale = jnp.where(support.is_count[index], 1, step_size / jnp.sqrt(is_shifted.sum()))
    shifted = jnp.where(is_shifted, point + shift_scale * (first - second), point)

    # A skewed element spans many orders of magnitude, so scale it. A simplex is then renormalized.
    log_pilots = jnp.log(jnp.maximum(jnp.stack([first[index], second[index]]), MIN_MAGNITUDE))
    log_factor = step_size * (log_pilots[0] - log_pilots[1])
    scaled = jnp.where(jnp.arange(len(point)) == index, point * jnp.exp(log_factor), point)
    group_size = support.group_size[index]
    sum_ratio = jnp.sum(point, where=is_in_group) / jnp.sum(scaled, where=is_in_group)
    normalizer = jnp.where(group_size > 1, sum_ratio, 1)
    scaled = jnp.where(is_in_group, scaled * normalizer, point)

    is_scaled = support.is_scalable[index] & (move_selector > jnp.where(group_size > 1, 0.3, 0.6))
    proposal = jnp.where(
        support.is_categorical[index], swapped, jnp.where(is_scaled, scaled, shifted)
    )
    is_movable = (support.is_categorical | support.is_count | support.is_continuous)[index]
    log_jacobian = jnp.where(is_scaled, log_factor + group_size * jnp.log(normalizer), 0)
    return jnp.where(is_movable, proposal, point), log_jacobian


def _is_move_valid(support: InferredSupport, point: Array, proposal: Array) -> Array:
    def is_in_support(x: Array) -> Array:
        # Clamping creates point masses at the ends of the range, which the density does not have.
        is_interior = (support.minimum < x) & (x < support.maximum)
        has_density = is_interior & (x != support.atom) & (abs(x) > MIN_MAGNITUDE)
        is_in_range = (support.minimum <= x) & (x <= support.maximum)
        return jnp.where(support.is_continuous, has_density, is_in_range)

    # Within a few ULPs, the probability of a float is not proportional to its density.
    min_relative_step = jnp.where(support.is_continuous, 64 * support.epsilon, 0)
    is_resolved = abs(proposal - point) > min_relative_step * jnp.maximum(abs(point), abs(proposal))
    is_allowed = (proposal == point) | (is_in_support(point) & is_in_support(proposal))
    return is_allowed.all() & is_resolved.any()


def _check_constraints(block: BlockUnderTest, point: Array) -> Array:
    """Return whether each leaf is ordered, and positive definite. Densities often omit both."""
    flags = [jnp.array(True)]
    for leaf in jax.tree.leaves(block.unflatten(point)):
        if leaf.ndim and leaf.size > 1 and jnp.issubdtype(leaf.dtype, jnp.floating):
            flags.append((jnp.diff(leaf) > 0).all())
            if leaf.ndim > 1 and leaf.shape[-1] == leaf.shape[-2]:
                flags.append(jnp.isfinite(jnp.linalg.cholesky(leaf.astype(point.dtype))).all())
    return jnp.stack(flags)
