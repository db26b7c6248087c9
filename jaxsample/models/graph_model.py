"""The base class of the models whose sites are the nodes of a graph."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.pytree import format_array
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import as_array, as_floats
from jaxsample.graphs.graph import Graph
from jaxsample.graphs.labels import align_edges, align_sites
from jaxsample.models.arguments import flatten_sites, parse_masked_clamp
from jaxsample.models.base import EnergyModel
from jaxsample.models.model_sweep import Clamp


class GraphModel(EnergyModel):
    """A model whose position is one array, with an entry for each site of a graph."""

    graph: Graph

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one position: the lattice's shape, or `(num_sites,)`."""
        return self.graph.shape

    @property
    def num_sites(self) -> int:
        """The number of nodes of the graph."""
        return self.graph.num_sites

    @property
    def edges(self) -> Array:
        """The int32 (edge, 2) array of site indices, in the order of the per-edge weights.

        The sites of a lattice are indexed in the order of the flattened position.
        """
        return self.graph.edges

    @property
    def labels(self) -> Sequence[Hashable]:
        """The label of each site, in the order of a position.

        It is `range(num_sites)` unless the model is built from a NetworkX graph, a QUBO, a BQM or
        a DataFrame.
        """
        return self._site_labels or range(self.num_sites)

    def __repr__(self) -> str:
        edge_count, beta = self.graph.edges.shape[-2], format_array(self.beta)
        return f"{type(self).__name__}(shape={self.shape}, edges={edge_count}, beta={beta})"

    def _flatten_position(self, position: Any) -> Array:
        position = align_sites(position, self._site_labels, "the position")
        return flatten_sites(position, self.shape, "A position")

    @property
    def _site_labels(self) -> Sequence[Hashable] | None:
        return self.graph.labels.names if self.graph.labels else None

    def _align_param(self, name: str, value: Any) -> Any:
        if name == "couplings":
            return align_edges(value, self._site_labels, self.edges, name)
        return value if name == "tables" else align_sites(value, self._site_labels, name, 0)

    def _count_terms(self) -> tuple[int, int, int]:
        return len(self.edges) + self.num_sites, self.graph.max_degree + 1, 1

    def _unflatten_position(self, sites: Array) -> Array:
        return sites.reshape(*sites.shape[:-1], *self.shape)

    def _parse_clamp(self, clamp: Any) -> Clamp:
        if not isinstance(clamp, Mapping):
            return parse_masked_clamp(clamp, self.shape, self._site_labels)
        sites = np.array([self.graph.get_site_index(name) for name in clamp], int)
        site_values = [as_floats(value, "A clamped value") for value in clamp.values()]
        shapes = {value.shape for value in site_values} - {()}
        if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
            raise ValueError(
                "Each value in clamp must be a scalar, or have one entry for each chain, "
                f"but got shapes {shapes}."
            )
        xp = jnp if is_traced(site_values) else np
        mask = np.isin(np.arange(self.num_sites), sites)
        column = np.zeros(self.num_sites, int)
        column[sites] = np.arange(len(sites))
        values = xp.stack(xp.broadcast_arrays(*site_values or [jnp.zeros(())]), axis=-1)[
            ..., column
        ]
        return Clamp(as_array(mask, "mask"), as_array(values, "values"))
