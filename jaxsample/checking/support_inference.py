"""Inferring the support of a block from pilot draws, so that the user need not declare it."""

from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample.core.pytree import PyTree

AnyArray = Any
"""A NumPy array on the host, and a JAX array inside a compiled function."""

# Smaller floats may have been clamped or flushed to zero, and so do not follow the density.
MIN_MAGNITUDE = 1e-30
# The number of these quantiles below a value approximates its normal score.
_KNOT_PROBABILITIES = np.array([NormalDist().cdf(z) for z in np.linspace(-2.2, 2.2, 12)])


class InferredSupport(NamedTuple):
    """The pilot draws, and for each element its range and the proposals that apply to it."""

    pilot: AnyArray
    minimum: AnyArray
    maximum: AnyArray
    atom: AnyArray
    """The value at which a continuous element has a point mass, or NaN."""
    epsilon: AnyArray
    """The machine epsilon of the element's dtype, or 0 if that is not a float."""
    knots: AnyArray
    """(knot, element): quantiles of the distinct values in the pilot draws."""
    group_index: AnyArray
    """Equal for elements that share a linear constraint."""
    group_size: AnyArray
    is_categorical: AnyArray
    """Whether the element moves only between values in the pilot draws."""
    is_count: AnyArray
    """Whether it is an integer with many distinct values."""
    is_continuous: AnyArray
    is_scalable: AnyArray
    """Whether it is positive, and either unconstrained or part of a simplex."""
    movable_indices: AnyArray
    """Element indices to sample from, in which every movable element is about equally frequent."""


def infer_support(pilot: AnyArray, value: PyTree) -> InferredSupport:
    """Infer the support from a (draw, element) array of flattened pytrees like `value`."""
    points = pilot.astype(np.float64)
    leaves = jax.tree.leaves(value)
    epsilon = np.concatenate([np.full(leaf.size, _get_epsilon(leaf.dtype)) for leaf in leaves])
    is_discrete, is_count, is_continuous, atom, knots = map(
        np.array, zip(*map(_classify_element, points.T, epsilon, strict=True), strict=True)
    )
    group_index, constraint_count = _find_linear_groups(points)
    group_size = np.bincount(group_index)[group_index]

    def reduce_all_in_group(mask: AnyArray) -> AnyArray:
        return np.bincount(group_index, mask)[group_index] == group_size

    # The indicator of a spike-and-slab variable cannot change independently of that variable.
    is_discrete = reduce_all_in_group(is_discrete) & np.isnan(atom[is_continuous]).all()
    is_count &= is_discrete & (group_size == 1)
    is_continuous = reduce_all_in_group(is_continuous) & ~_is_on_sphere(points, leaves)
    sums = np.stack([np.bincount(group_index, point)[group_index] for point in points[:64]])
    is_simplex = (constraint_count == 1) & (np.ptp(sums, axis=0) < 1e-4 * np.abs(sums[0]))
    minimum, maximum = pilot.min(axis=0), pilot.max(axis=0)
    is_positive = reduce_all_in_group(minimum >= 0)
    movable_indices = np.flatnonzero((is_discrete | is_continuous) & (minimum < maximum))
    return InferredSupport(
        pilot=pilot,
        minimum=minimum,
        maximum=maximum,
        atom=atom.astype(pilot.dtype),
        epsilon=epsilon.astype(pilot.dtype),
        knots=knots.T.astype(pilot.dtype),
        group_index=group_index.astype(np.int32),
        group_size=group_size.astype(pilot.dtype),
        is_categorical=is_discrete & ~is_count,
        is_count=is_count,
        is_continuous=is_continuous,
        is_scalable=is_continuous & is_positive & ((group_size == 1) | is_simplex),
        movable_indices=np.resize(movable_indices, 4 * len(minimum)).astype(np.int32),
    )


def _get_epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0


def _classify_element(draws: AnyArray, epsilon: float) -> tuple[AnyArray, ...]:
    """Return whether an element is discrete, a count and continuous, its atom, and its knots."""
    values, frequencies = np.unique(draws, return_counts=True)
    singleton_count, repeated_count = np.sum(frequencies == 1), np.sum(frequencies > 1)
    magnitudes = np.abs(values)
    # Continuous values also repeat, where they are clamped or only a few ULPs apart.
    min_spacing = (16 * epsilon or _get_epsilon(jnp.result_type(float))) * magnitudes[1:]
    has_underflow = ((magnitudes > 0) & (magnitudes < MIN_MAGNITUDE)).any()
    is_separated = (np.diff(values) > min_spacing).all() and not has_underflow
    is_integer = (values == np.round(values)).all()
    is_discrete = is_separated and (is_integer or repeated_count >= max(2, singleton_count / 10))
    is_contiguous = len(values) > np.ptp(values) / 2 or singleton_count > repeated_count
    is_count = is_discrete and is_integer and is_contiguous and len(values) > 16
    is_continuous = not is_discrete and epsilon > 0 and singleton_count >= 32
    atom = values[frequencies.argmax()] if frequencies.max() > 4 else np.nan
    knots = values[(_KNOT_PROBABILITIES * len(values)).astype(int)]
    return is_discrete, is_count, is_continuous, atom, knots


def _find_linear_groups(points: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return each element's group index, and the number of linear constraints on that group."""
    is_varying = np.ptp(points, axis=0) > 0
    scaled = (points - points[0]) / np.where(is_varying, np.ptp(points, axis=0), 1)
    standardized = (scaled - scaled.mean(axis=0)) / np.where(is_varying, scaled.std(axis=0), 1)
    correlation = standardized.T @ standardized / len(points) + np.diag(~is_varying)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    null_space = eigenvectors[:, eigenvalues < 1e-6]
    projector = null_space @ null_space.T
    is_adjacent = (np.abs(projector) > 1e-5) | np.eye(len(is_varying), dtype=bool)
    # The groups are the connected components, found by label propagation.
    labels = np.arange(len(is_varying))
    while ((merged := np.where(is_adjacent, labels, len(labels)).min(axis=1)) != labels).any():
        labels = merged[merged]
    return labels, np.round(np.bincount(labels, np.diag(projector))[labels])


def _is_on_sphere(points: AnyArray, leaves: list[AnyArray]) -> AnyArray:
    """Mark the leaves with rows or columns of constant norm, which no linear move preserves."""
    masks = []
    parts = np.split(points, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
    for leaf, part in zip(leaves, parts, strict=True):
        squares = part.reshape(len(points), *leaf.shape) ** 2
        axes = [*range(-leaf.ndim, 0), tuple(range(-leaf.ndim, 0))] if leaf.size > 1 else []
        ranges = np.ptp(squares, axis=0)
        has_constant_norm = any(
            (np.ptp(squares.sum(axis), axis=0) < 1e-3 * ranges.max(axis)).any() for axis in axes
        )
        masks.append(np.full(leaf.size, has_constant_norm))
    return np.concatenate(masks)
