"""Positive definiteness tests for a sparse precision matrix with off-diagonal entries -J."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.optional_imports import import_optional
from jaxsample.graphs.coloring import find_connected_components
from jaxsample.graphs.graph import Graph

_MAX_DENSE_SITES = 2000
_TOLERANCE = 4  # Machine epsilons.


def has_dominant_diagonal(
    graph: Graph, components: Array, couplings: Array, diagonal: Array, is_clamped: Array
) -> Array:
    """Test irreducible diagonal dominance, a traceable sufficient condition for definiteness.

    `is_clamped` has shape (site,) or (chain, site), and the result has shape () or (chain,).
    """
    margin = 1 - graph.sum_incident_edges(abs(couplings)) / diagonal
    tolerance = _TOLERANCE * jnp.finfo(diagonal.dtype).eps
    is_strict = is_clamped | (margin > tolerance)
    # One clamped or strictly dominant site suffices for its connected component, unless a zero
    # coupling disconnects the component.
    has_strict = jax.ops.segment_max(is_strict.T.astype(jnp.int8), components, len(components))
    reaches_strict = has_strict[components].T > 0
    reaches_strict = is_strict | (reaches_strict & (couplings != 0).all())
    return (is_clamped | ((diagonal > 0) & (margin >= -tolerance) & reaches_strict)).all(axis=-1)


def is_positive_definite(
    edges: np.ndarray, couplings: np.ndarray, diagonal: np.ndarray, is_free: np.ndarray
) -> bool:
    """Test the submatrix of the free sites on the host, with a margin for rounding error."""
    size, tolerance = len(diagonal), _TOLERANCE * np.finfo(couplings.dtype).eps
    is_retained = (edges[:, 0] != edges[:, 1]) & (couplings != 0) & is_free[edges].all(axis=1)
    edges, couplings = edges[is_retained], couplings[is_retained].astype(np.float64)
    if not (np.isfinite(diagonal) & (diagonal > 0))[is_free].all():
        return False

    # Weak diagonal dominance, strict at one site of each component, needs no factorization.
    margin = diagonal - np.bincount(edges.ravel(), np.repeat(abs(couplings), 2), size)
    if (margin >= -tolerance * diagonal)[is_free].all():
        components = find_connected_components(size, edges)
        is_strict = is_free & (margin > tolerance * diagonal)
        if np.isin(components[is_free], components[is_strict]).all():
            return True

    first, second = (np.cumsum(is_free) - 1)[edges].T
    scaled = -couplings / np.sqrt(diagonal[edges]).prod(axis=1)
    return _has_eigenvalues_above(tolerance, int(is_free.sum()), first, second, scaled)


def _has_eigenvalues_above(
    threshold: float, size: int, first: np.ndarray, second: np.ndarray, entries: np.ndarray
) -> bool:
    """Test the symmetric matrix with a unit diagonal and `entries` at (`first`, `second`)."""
    if size <= _MAX_DENSE_SITES:
        one_sided = np.zeros((size, size))
        np.add.at(one_sided, (first, second), entries)
        return bool(np.linalg.eigvalsh(one_sided + one_sided.T + np.eye(size))[0] > threshold)
    sparse = import_optional("scipy.sparse", "scipy")
    one_sided = sparse.coo_array((entries, (first, second)), shape=(size, size))
    matrix = (one_sided + one_sided.T + (1 - threshold) * sparse.eye_array(size)).tocsc()
    # Without row exchanges this is LDLᵀ, whose pivots have the signs of the eigenvalues.
    factors = sparse.linalg.splu(
        matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    return bool((factors.U.diagonal() > 0).all() and (factors.perm_r == factors.perm_c).all())
