"""Graph coloring, and the tiling that a sweep reads."""

import networkx as nx
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsample.graphs.coloring import color_graph
from jaxsample.graphs.parsing import build_lattice
from jaxsample.graphs.tiling import build_tiling

DETERMINISTIC = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def assert_valid_tiling(tiling, size, edges):
    tiles = [np.asarray(tile) for group in tiling.groups for tile in group.sites]
    site_of_row = np.concatenate(tiles)
    assert sorted(site_of_row[site_of_row < size]) == list(range(size))
    tile_of_site = np.repeat(np.arange(len(tiles)), list(map(len, tiles)))[tiling.row_of_site]
    is_proper_edge = edges[:, 0] != edges[:, 1]
    assert (tile_of_site[edges[:, 0]] != tile_of_site[edges[:, 1]])[is_proper_edge].all()

    visited = []
    for sites, neighbors, half_edges in (map(np.asarray, group) for group in tiling.groups):
        is_used = half_edges < edges.size
        slot_sites = np.broadcast_to(sites[:, None], is_used.shape)[is_used]
        assert (edges.ravel()[half_edges[is_used]] == slot_sites).all()
        assert (edges.ravel()[half_edges[is_used] ^ 1] == site_of_row[neighbors[is_used]]).all()
        visited += half_edges[is_used].tolist()
    assert sorted(visited) == np.flatnonzero(np.repeat(is_proper_edge, 2)).tolist()


@DETERMINISTIC
@given(st.integers(1, 200), st.integers(0, 1500), st.integers(1, 4), st.integers(0, 99))
def test_tiling_covers_graph_with_independent_sets(size, count, skew, seed):
    edges = (size * np.random.default_rng(seed).random((count, 2)) ** skew).astype(np.int32)
    assert_valid_tiling(build_tiling(size, edges), size, edges)


@DETERMINISTIC
@given(st.lists(st.integers(1, 8), min_size=1, max_size=3), st.booleans())
def test_lattice_has_at_most_three_colors(shape, periodic):
    graph = build_lattice(shape, periodic)[0]
    tiling = build_tiling(np.prod(shape), graph.edges, graph.colors)
    assert_valid_tiling(tiling, np.prod(shape), graph.edges)
    assert graph.colors.max() < (3 if periodic else 2)


def test_bipartite_graph_has_two_colors():
    graph = nx.convert_node_labels_to_integers(nx.hexagonal_lattice_graph(9, 9))
    shuffled = np.random.default_rng(0).permutation(len(graph))[np.array(graph.edges)]
    assert len(color_graph(len(graph), shuffled)) == 2


def test_hub_adds_no_padding_to_other_sites():
    spokes = np.stack([np.zeros(10_000, int), np.arange(1, 10_001)], axis=1)
    edges = np.vstack([spokes, np.stack([spokes[1:, 1], spokes[:-1, 1]], axis=1)])
    assert (
        sum(group.neighbors.size for group in build_tiling(10_001, edges).groups) < 1.1 * edges.size
    )
