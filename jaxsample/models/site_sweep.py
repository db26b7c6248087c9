"""The sweep of a graph model whose state is a (row, chain) array of site values."""

import abc

import jax.numpy as jnp
from jax import Array

from jaxsample.core.pytree import PyTree, derived, pytree_dataclass
from jaxsample.graphs.tiling import Tile, gather_rows
from jaxsample.models.model_sweep import ModelSweep, SweepState
from jaxsample.random.streams import Stream
from jaxsample.tracing.compilation import prevent_cpu_fusion


@pytree_dataclass
class SiteSweep(ModelSweep):
    """A sweep over the tiles of the graph. Subclasses draw one tile."""

    tables: tuple[PyTree, ...] = derived()
    """The weights that each group of the tiling reads."""

    def _encode(self, sites: Array) -> Array:
        return gather_rows(sites.T, self.model.graph.tiling.site_of_row)

    def _decode(self, state: SweepState) -> Array:
        return prevent_cpu_fusion(gather_rows(state.values, self.model.graph.tiling.row_of_site))

    def _update_values(self, stream: Stream, chains: Array, state: SweepState) -> Array:
        def update_tile(tile: Tile, table: PyTree, streams: Stream) -> Array:
            tile = tile._replace(neighbors=prevent_cpu_fusion(tile.neighbors))
            new_values = self._draw_tile(streams, tile, table, state.beta_terms)
            if state.is_clamped is None:
                return new_values.astype(state.values.dtype)
            old_values = tile.slice_rows(state.values)
            return jnp.where(
                tile.slice_rows(state.is_clamped), old_values, new_values.astype(old_values.dtype)
            )

        return self.model.graph.tiling.sweep(
            update_tile, self.tables, stream.for_chain_pairs(chains), state.values
        )

    @abc.abstractmethod
    def _draw_tile(self, streams: Stream, tile: Tile, table: PyTree, beta: Array) -> Array:
        """Return a (row, chain) array of draws from the tile's conditionals."""
