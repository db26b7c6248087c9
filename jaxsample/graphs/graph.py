"""The graph structure of a model, independent of its weights."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.pytree import pytree_dataclass, static
from jaxsample.core.trace_state import is_traced
from jaxsample.graphs.labels import Labels
from jaxsample.graphs.tiling import Tiling, build_tiling, gather_rows


@pytree_dataclass
class Graph:
    """The edges as given, including repeated edges and self-loops, and their tiling."""

    edges: Array
    self_loops: Array
    """The indices of the edges that are self-loops."""
    tiling: Tiling | None
    """None if the graph is swept as a dense matrix."""
    shape: tuple[int, ...] = static()
    labels: Labels | None = static()

    @property
    def num_sites(self) -> int:
        return math.prod(self.shape)

    @property
    def max_degree(self) -> int:
        """An upper bound on the degree; an estimate if a dense graph has repeated edges."""
        if self.tiling is None:
            return max(self.num_sites, 2 * len(self.edges) // self.num_sites) + len(self.self_loops)
        return max(group.neighbors.shape[1] for group in self.tiling.groups) + len(self.self_loops)

    def gather_endpoints(self, per_site: Array) -> tuple[Array, Array]:
        """Return the rows of `per_site` at the first and at the second endpoint of each edge."""
        return gather_rows(per_site, self.edges[:, 0]), gather_rows(per_site, self.edges[:, 1])

    def reduce_half_edges(self, reduce: Callable[..., Array], per_half_edge: Array) -> Array:
        """Apply a segment reduction by site to an (edge, endpoint) array. Self-loops give 0."""
        without_loops = per_half_edge.at[self.self_loops].set(0)
        return reduce(without_loops.ravel(), self.edges.ravel(), self.num_sites)

    def sum_self_loops(self, per_edge: Array) -> Array:
        """Return, for each site, the sum of `per_edge` over its self-loops."""
        return jax.ops.segment_sum(
            per_edge[self.self_loops], self.edges[self.self_loops, 0], self.num_sites
        )

    def sum_incident_edges(self, per_edge: Array) -> Array:
        """Return, for each site, the sum of `per_edge` over its edges, excluding self-loops."""
        return self.reduce_half_edges(jax.ops.segment_sum, jnp.stack([per_edge] * 2, axis=1))

    def to_adjacency_matrix(self, per_edge: Array) -> Array:
        """Return the symmetric weighted adjacency matrix, with a zero diagonal."""
        one_sided = jnp.zeros((self.num_sites,) * 2, per_edge.dtype)
        one_sided = one_sided.at[self.edges[:, 0], self.edges[:, 1]].add(
            per_edge.at[self.self_loops].set(0)
        )
        return one_sided + one_sided.T

    def with_skipped_sites(self, sites: np.ndarray) -> Graph:
        """Return a graph whose sweeps skip `sites`, or this one if it is dense or traced."""
        if self.tiling is None or is_traced(self.edges):
            return self
        tiling = build_tiling(self.num_sites, np.asarray(self.edges), skipped_sites=sites)
        return dataclasses.replace(self, tiling=jax.device_put(tiling))

    def get_site_index(self, site: Any) -> int:
        """Return the flat index of the site with this label, index or coordinates."""
        try:
            if self.labels:
                return self.labels.index_of_label[site]
            shape = self.shape if np.ndim(site) else (self.num_sites,)
            return int(np.ravel_multi_index(tuple(np.atleast_1d(site)), shape))
        except KeyError, TypeError, ValueError:
            description = (
                f"labels {self.labels.names[:5]!r}…" if self.labels else f"shape {self.shape}"
            )
            raise ValueError(f"The model has no site {site!r}; it has {description}.") from None


def build_graph(
    shape: tuple[int, ...],
    edges: np.ndarray,
    labels: Sequence[Hashable] | None = None,
    colors: np.ndarray | None = None,
    *,
    is_dense: bool = False,
) -> Graph:
    """Return a graph on the device. Unless `is_dense`, it is tiled, by `colors` if given."""
    graph = Graph(
        edges=edges,  # type: ignore[arg-type]
        self_loops=np.flatnonzero(edges[:, 0] == edges[:, 1]).astype(np.int32),  # type: ignore[arg-type]
        tiling=None if is_dense else build_tiling(math.prod(shape), edges, colors),
        shape=shape,
        labels=None if labels is None else Labels(tuple(labels)),
    )
    with jax.ensure_compile_time_eval():
        return jax.device_put(graph)
