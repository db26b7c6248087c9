"""Graph coloring and connected components, in vectorized NumPy."""

import math

import numpy as np

# Every color class is padded to the largest, so rebalance if that exceeds the mean by this factor.
_MAX_IMBALANCE = 1.15


def color_graph(num_sites: int, edges: np.ndarray) -> list[np.ndarray]:
    """Return the color classes of a proper coloring: few independent sets of similar size."""
    bipartition = _find_bipartition(num_sites, edges)
    if bipartition is None:
        color_classes = _partition_into_independent_sets(num_sites, edges, capacity=num_sites)
    else:
        color_classes = [np.flatnonzero(bipartition == color) for color in np.unique(bipartition)]
    mean_size = math.ceil(num_sites / len(color_classes))
    if max(map(len, color_classes)) > _MAX_IMBALANCE * mean_size:
        return _partition_into_independent_sets(num_sites, edges, capacity=mean_size)
    return color_classes


def find_connected_components(num_sites: int, edges: np.ndarray) -> np.ndarray:
    """Return, for each site, the lowest site index in its connected component."""
    root = np.arange(num_sites, dtype=edges.dtype)
    first, second = edges.T
    while len(first):
        np.minimum.at(root, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(grandparent := root[root], root):
            root = grandparent
        first, second = root[first], root[second]
        is_unmerged = first != second
        first, second = first[is_unmerged], second[is_unmerged]
    return root


def _find_bipartition(num_sites: int, edges: np.ndarray) -> np.ndarray | None:
    """Return the Boolean color of each site, or None if the graph is not bipartite."""
    # In the bipartite double cover, a site is connected to its copy only through an odd cycle.
    copy_offset = np.array([0, num_sites], edges.dtype)
    roots, copy_roots = find_connected_components(
        2 * num_sites, np.vstack([edges + copy_offset, edges + copy_offset[::-1]])
    ).reshape(2, -1)
    if (roots == copy_roots).any():
        return None
    return roots > copy_roots


def _partition_into_independent_sets(
    num_sites: int, edges: np.ndarray, capacity: int
) -> list[np.ndarray]:
    """Remove independent sets of at most `capacity` sites, highest remaining degree first."""
    # Random tie-breaking gives a logarithmic number of rounds (Luby, 1986).
    tie_break = np.random.default_rng(0).permutation(num_sites) / num_sites
    sites, (first, second) = np.arange(num_sites), edges.T
    independent_sets = []
    while size := len(sites):
        degree = np.bincount(first, minlength=size) + np.bincount(second, minlength=size)
        priority = degree + tie_break[sites]
        selected = _find_maximal_independent_set(priority, first, second)
        selected = np.sort(selected[np.argsort(-priority[selected])[:capacity]])
        independent_sets.append(sites[selected])
        is_remaining = np.ones(size, bool)
        is_remaining[selected] = False
        is_edge_remaining, new_index = (
            is_remaining[first] & is_remaining[second],
            np.cumsum(is_remaining, dtype=edges.dtype) - 1,
        )
        sites, first, second = (
            sites[is_remaining],
            new_index[first[is_edge_remaining]],
            new_index[second[is_edge_remaining]],
        )
    return independent_sets


def _find_maximal_independent_set(
    priority: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return the independent set that a greedy pass in order of decreasing `priority` selects."""
    is_first_higher = priority[first] > priority[second]
    higher, lower = (
        np.where(is_first_higher, first, second),
        np.where(is_first_higher, second, first),
    )
    is_candidate = np.ones(len(priority), bool)
    while len(higher):
        has_higher_neighbor = np.zeros(len(priority), bool)
        has_higher_neighbor[lower] = True
        is_candidate[lower[~has_higher_neighbor[higher]]] = False
        is_conflict = is_candidate[higher] & is_candidate[lower]
        higher, lower = higher[is_conflict], lower[is_conflict]
    return np.flatnonzero(is_candidate)
