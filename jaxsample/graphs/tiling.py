"""The memory layout in which a sparse graph is swept.

Sites of similar degree form a *group*, so that a hub does not add padding to low-degree sites. Each
group is colored, and each color class is a *tile*: consecutive rows of the state that have no edge
between them and are updated in parallel. A group's tiles have one shape, so they are scanned, and
compile time does not depend on the number of colors. A *slot* is one entry of a row's padded
neighbor list.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample.core.pytree import PyTree, pytree_dataclass
from jaxsample.graphs.coloring import color_graph
from jaxsample.numerics.indexing import write_slice
from jaxsample.numerics.reductions import sum_over_rows
from jaxsample.tracing.compilation import dispatch_by_platform, prevent_cpu_fusion

# The costs of one site's random number and of one group's loop, in units of a neighbor read.
_SITE_COST, _GROUP_COST = 12, 500
_MAX_PADDED_COST = 1.3
# The largest number of neighbors that are summed in one unrolled expression.
_CHUNK_SIZE = 16
_MAX_UNROLLED_TILES = 12


class TileGroup(NamedTuple):
    """Tiles of one shape. The padding index is the site count, or the half-edge count."""

    sites: Array
    """(tile, row): the site index."""
    neighbors: Array
    """(tile, slot, row): the neighbor's row in the state."""
    half_edges: Array
    """(tile, slot, row): 2e at the first endpoint of edge e, and 2e + 1 at the second."""


class Tile(NamedTuple):
    """The input of one tile's update."""

    group_index: int
    first_row: Array
    neighbors: Array
    """(slot, row, ...): the neighbors' values."""

    @property
    def rows(self) -> Array:
        return self.first_row + jnp.arange(self.neighbors.shape[1], dtype=jnp.int32)

    def slice_rows(self, array: Array) -> Array:
        """Return this tile's rows of `array`."""
        size = self.neighbors.shape[1]
        return lax.dynamic_slice_in_dim(array, self.first_row, size, allow_negative_indices=False)


@pytree_dataclass
class Tiling:
    """The groups of a graph, and the permutation between sites and rows of the state."""

    groups: tuple[TileGroup, ...]
    site_of_row: Array
    """Padding rows map to site 0."""
    row_of_site: Array

    def gather_tables(
        self, per_half_edge: Array, per_site: Array
    ) -> tuple[tuple[Array, Array], ...]:
        """Gather each group's edge and site weights, with rows last and zeros as padding."""
        return tuple(
            (
                _append_zero_row(per_half_edge)[group.half_edges],
                jnp.moveaxis(_append_zero_row(per_site)[group.sites], 1, -1),
            )
            for group in self.groups
        )

    def sweep(
        self,
        update: Callable[[Tile, PyTree, PyTree], Array],
        tables: Sequence[PyTree],
        shared: PyTree,
        values: Array,
    ) -> Array:
        """Replace each tile's rows in turn by `update(tile, its slice of tables, shared)`."""
        first_rows = _compute_first_rows(self.groups)
        steps = [
            (starts, group.neighbors, table)
            for starts, group, table in zip(first_rows, self.groups, tables, strict=True)
        ]

        @functools.partial(jax.jit, static_argnums=0)
        def compute_rows(group_index: int, values: Array, step: PyTree, shared: PyTree) -> Array:
            first_row, neighbors, table = step
            return update(
                Tile(group_index, first_row, gather_rows(values, neighbors)), table, shared
            )

        def update_tile(group_index: int, values: Array, step: PyTree) -> tuple[Array, None]:
            rows = prevent_cpu_fusion(compute_rows(group_index, values, step, shared))
            return write_slice(values, rows, step[0], 0), None

        def sweep_in_place(values: Array) -> Array:
            for group_index, stacked in enumerate(steps):
                values = lax.scan(functools.partial(update_tile, group_index), values, stacked)[0]
            return values

        def sweep_unrolled(values: Array) -> Array:
            """Keep each tile's result in a separate array, to save the write-back kernel."""
            values, shared_copy = lax.optimization_barrier((values, shared))
            end = sum(group.sites.size for group in self.groups)
            segments = jnp.split(
                values, [*np.concatenate(first_rows)[1:], *[end][: len(values) - end]]
            )
            for tile_index, (group_index, index) in enumerate(tiles):
                step = jax.tree.map(operator.itemgetter(index), steps[group_index])
                # A tile never reads its own rows.
                segments[tile_index] = jnp.zeros_like(segments[tile_index])
                segments[tile_index] = compute_rows(
                    group_index, jnp.concatenate(segments), step, shared_copy
                )
                if tile_index < len(tiles) - 1:  # The last tile's kernel also concatenates.
                    # Without the barrier, subexpressions common to tiles become separate kernels.
                    segments[tile_index], shared_copy = lax.optimization_barrier(
                        (segments[tile_index], shared_copy)
                    )
            return jnp.concatenate(segments)

        tiles = [
            (group_index, index)
            for group_index, rows in enumerate(first_rows)
            for index in range(len(rows))
        ]
        if len(tiles) > _MAX_UNROLLED_TILES:
            return sweep_in_place(values)
        return dispatch_by_platform(values, cpu=sweep_in_place, accelerator=sweep_unrolled)


def gather_rows(array: Array, indices: ArrayLike) -> Array:
    """Return `array[indices]`, for indices that are known to be in bounds."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sum_over_slots(term: Callable[..., Array], *arrays: Array) -> Array:
    """Sum `term` over the first axis of `arrays`. Short sums are unrolled, so that they fuse."""
    chunk_count = math.ceil(len(arrays[0]) / _CHUNK_SIZE)
    if chunk_count == 1:
        return functools.reduce(jnp.add, map(term, *map(jnp.unstack, arrays), strict=True))
    return prevent_cpu_fusion(
        sum_over_rows(term, *arrays, term_count=len(arrays[0]) // chunk_count)
    )


def build_tiling(
    num_sites: int, edges: Any, colors: np.ndarray | None = None, skipped_sites: Any = ()
) -> Tiling:
    """Tile a graph, and color it unless `colors` is given. Self-loops get no slot.

    `skipped_sites` occupy the last rows, which no sweep updates.
    """
    skipped_sites = np.asarray(skipped_sites, np.int32)
    swept_sites = np.delete(np.arange(num_sites), skipped_sites)
    is_loop = edges[:, 0] == edges[:, 1]
    endpoints = np.where(is_loop[:, None], num_sites, edges).ravel()
    degree = np.bincount(endpoints, minlength=num_sites)[:num_sites]
    proper_edges = edges[~is_loop]
    tiles: list[Any] = [
        _build_tiles(members, _color_subgraph(members, num_sites, proper_edges, colors), num_sites)
        for members in (swept_sites[group] for group in _group_by_degree(degree[swept_sites]))
    ]
    site_of_row: Any = np.concatenate([*(sites.ravel() for sites in tiles), skipped_sites])
    row_of_site: Any = np.zeros(num_sites + 1, np.int32)
    row_of_site[site_of_row] = np.arange(len(site_of_row))

    order = np.append(np.argsort(endpoints, kind="stable"), len(endpoints)).astype(np.int32)
    neighbor_row = np.append(row_of_site[edges[:, ::-1].ravel()], np.int32(0))
    degree = np.append(degree, 0)
    first_half_edge = np.cumsum(degree) - degree
    groups = []
    for sites in tiles:
        width = max(degree[sites].max(), 1)
        chunk_count = -(-width // _CHUNK_SIZE)
        slot = np.arange(chunk_count * -(-width // chunk_count))[:, None]
        is_used = slot < degree[sites][:, None]
        ranks = np.where(is_used, first_half_edge[sites][:, None] + slot, len(endpoints))
        half_edges = order[ranks]
        groups.append(TileGroup(sites, neighbor_row[half_edges], half_edges))
    return Tiling(tuple(groups), site_of_row % num_sites, row_of_site[:-1])


def _group_by_degree(degree: np.ndarray) -> list[np.ndarray]:
    """Group the sites by decreasing degree, with a bound on the cost of each group's padding."""
    degrees, counts = (array[::-1] for array in np.unique(degree, return_counts=True))
    groups = []
    while len(degrees):
        cost = _SITE_COST + degrees
        padded_cost, unpadded_cost = cost[0] * np.cumsum(counts), np.cumsum(cost * counts)
        is_within_bound = padded_cost <= _MAX_PADDED_COST * unpadded_cost + _GROUP_COST
        # High-degree groups span a factor of at least four, which bounds the compile time.
        degree_count = np.count_nonzero(
            is_within_bound | (degrees > max(degrees[0] / 4, 2 * _CHUNK_SIZE))
        )
        groups.append(
            np.flatnonzero((degrees[degree_count - 1] <= degree) & (degree <= degrees[0]))
        )
        degrees, counts = degrees[degree_count:], counts[degree_count:]
    return groups


def _color_subgraph(
    members: np.ndarray, num_sites: int, edges: np.ndarray, colors: np.ndarray | None
) -> list[np.ndarray]:
    """Return the color classes of the subgraph on `members`, as indices into `members`."""
    if colors is not None:
        return [np.flatnonzero(colors[members] == color) for color in np.unique(colors[members])]
    local_index = np.full(num_sites, -1, np.int32)
    local_index[members] = np.arange(len(members))
    local_edges = local_index[edges]
    return color_graph(len(members), local_edges[(local_edges >= 0).all(axis=1)])


def _build_tiles(members: np.ndarray, color_classes: list[np.ndarray], padding: int) -> np.ndarray:
    """Return the (tile, row) site indices, with `padding` in unused rows."""
    size = max(map(len, color_classes))
    # Multiples of a power of two fill SIMD vectors and divide evenly among CPU cores.
    multiple = min(2 ** (size // 8).bit_length(), 64 if size > 1024 else 16)
    tiles = np.full((len(color_classes), size + -size % multiple), padding, np.int32)
    for tile, sites in zip(tiles, color_classes, strict=True):
        tile[: len(sites)] = members[sites]
    return tiles


def _compute_first_rows(groups: Sequence[TileGroup]) -> list[np.ndarray]:
    """Return, for each group, the first row of each tile."""
    starts, row = [], 0
    for group in groups:
        starts.append(np.arange(row, row + group.sites.size, group.sites.shape[1], dtype=np.int32))
        row += group.sites.size
    return starts


def _append_zero_row(array: Array) -> Array:
    return jnp.concatenate([array, jnp.zeros((1, *array.shape[1:]), array.dtype)])
