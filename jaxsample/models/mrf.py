"""The pairwise Markov random field with general tables, and its Gibbs sweep."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsample.core.float64_parameters import as_precise_floats
from jaxsample.core.pytree import PyTree, derived, pytree_dataclass, require_factory_methods
from jaxsample.core.validation import NumericInput
from jaxsample.graphs import parsing
from jaxsample.graphs.graph import Graph
from jaxsample.graphs.tiling import gather_rows, sum_over_slots
from jaxsample.models.categorical import (
    CategoricalModel,
    CategoricalSweep,
    build_categorical_model,
    measure_peaks,
)
from jaxsample.models.model_sweep import Conditions, ModelSweep
from jaxsample.models.split_sums import Rounding
from jaxsample.tracing.compilation import prevent_cpu_fusion


@require_factory_methods
@pytree_dataclass
class MRF(CategoricalModel):
    """A pairwise Markov random field: p(s) ∝ exp(-β E(s)), with sites in 0, …, `num_states` - 1.

        E(s) = -Σ tables[e, sᵢ, sⱼ] - Σ fields[i, sᵢ]

    Edge e is (i, j), in that order, so a table's rows are the states of the first endpoint. At
    β = 1, the tables and fields are log potentials. Build it with `lattice` or `from_edges`.

    Attributes:
        tables: One (state, state) table for all edges, or an (edge, state, state) array.
        fields: An array of shape (*shape, state). An entry of -∞ forbids that state at that site.
        beta: The inverse temperature.

    Examples:
        >>> table = [[0, 1], [2, 3]]
        >>> js.MRF.from_edges([(0, 1)], table).energy([1, 0]).item()
        -2.0
        >>> js.MRF.lattice(2, table, periodic=False).energy([0, 1]).item()
        -1.0
    """

    graph: Graph
    tables: Array
    fields: Array
    beta: Array
    rounding: Rounding | None = derived()

    @staticmethod
    def lattice(
        shape: int | Sequence[int],
        table: NumericInput,
        field: NumericInput = 0.0,
        *,
        beta: NumericInput = 1.0,
        periodic: bool | Sequence[bool] = True,
    ) -> MRF:
        """Build an MRF on a rectangular lattice, with edges from each site to its successors.

        Args:
            shape: The length of each axis, or an integer for one axis. Positions have this shape.
            table: One (state, state) table, one for each axis, one for each of `model.edges`, or
                an (axis, *shape, state, state) array. There are 2 to 4,096 states.
            field: A scalar, or an array of shape (state,) or (*shape, state). -∞ forbids a state.
            beta: The inverse temperature: a non-negative scalar, or one for each chain.
            periodic: Whether the boundaries are periodic: one Boolean, or one for each axis. A
                periodic axis of length 2 has two edges between its sites.

        Returns:
            The model.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: A shape, site index or label does not match the graph.
            SamplingError: A weight is not finite (other than a field of -∞), a site has no allowed
                state, or `beta` is negative.
        """
        edge_list, edge_mask = parsing.build_lattice(shape, periodic)
        table = as_precise_floats(table, "table")
        tables = parsing.parse_lattice_weights(
            table, "table", edge_mask, entry_shape=table.shape[-2:]
        )
        return _build_mrf(edge_list, tables, field, beta)

    @staticmethod
    def from_edges(
        edges: Any,
        tables: NumericInput,
        fields: NumericInput = 0.0,
        *,
        beta: NumericInput = 1.0,
        num_sites: int | None = None,
    ) -> MRF:
        """Build an MRF from an edge list. The tables of repeated edges add.

        Args:
            edges: An (edge, 2) array of zero-based site indices, which cannot be traced. Or a
                NetworkX graph: its nodes become `labels`, and its attributes are ignored.
            tables: One (state, state) table, or one for each edge. There are 2 to 4,096 states.
            fields: A scalar, or an array of shape (state,) or (site, state). -∞ forbids a state.
            beta: The inverse temperature: a non-negative scalar, or one for each chain.
            num_sites: Defaults to the length of 2-D `fields`, or else to the largest index plus 1.

        Returns:
            The model.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: A shape, site index or label does not match the graph.
            SamplingError: A weight is not finite (other than a field of -∞), a site has no allowed
                state, or `beta` is negative.
        """
        edge_list = parsing.parse_edges(
            edges, num_sites, as_precise_floats(fields, "fields").shape[:-1]
        )
        return _build_mrf(edge_list, as_precise_floats(tables, "tables"), fields, beta)

    @property
    def params(self) -> dict[str, Array]:
        """The trainable arrays `"tables"` and `"fields"`."""
        return {"tables": self.tables, "fields": self.fields}

    @property
    def _stacked_tables(self) -> Array:
        return self.tables.reshape(-1, self.num_states, self.num_states)

    @property
    def _table_of_edge(self) -> Array:
        return jnp.arange(len(self.edges)) * (self.tables.ndim == 3)

    def _sum_edge_terms(self, first: Array, second: Array) -> Array:
        entries = self._stacked_tables.at[self._table_of_edge[:, None], first, second]
        return entries.get(mode="clip").sum(axis=0)

    def _compute_pair_ranges(self) -> Array:
        return jnp.ptp(self._stacked_tables, axis=(1, 2))[self._table_of_edge]

    def _count_terms(self) -> tuple[int, int, int]:
        return *super()._count_terms()[:2], 1 if self.tables.ndim == 3 else len(self.edges) + 1

    def _measure_pair_peaks(self) -> tuple[Array, Array]:
        peaks, is_peaked = measure_peaks(self._oriented_tables)
        return peaks[self._table_of_edge], is_peaked[self._table_of_edge]

    @property
    def _oriented_tables(self) -> Array:
        """The tables with axes (table, endpoint, neighbor's state, site's state)."""
        return jnp.stack([self._stacked_tables.swapaxes(1, 2), self._stacked_tables], axis=1)

    def _build_sweep(self, conditions: Conditions) -> ModelSweep:
        tables, rows = zip(*(part._build_tables() for part in self._split_for_sweep()), strict=True)
        return MRFSweep(self, conditions, tuple(zip(*tables, strict=True)), rows)

    def _build_tables(self) -> tuple[PyTree, Array]:
        """Return each group's table offsets and fields, and the table rows that they index."""
        assert self.graph.tiling
        stack, size, self_loops = self._stacked_tables, self.num_states, self.graph.self_loops
        diagonals = jnp.diagonal(stack, axis1=1, axis2=2)[self._table_of_edge[self_loops]]
        fields = self._fields_by_site.at[self.edges[self_loops, 0]].add(diagonals)
        # Padding slots index the first table, which is all zeros.
        rows = jnp.pad(self._oriented_tables.reshape(-1, size), [(size, 0), (0, 0)])
        first_rows = size * (1 + 2 * self._table_of_edge[:, None] + jnp.arange(2)).ravel()
        return self.graph.tiling.gather_tables(first_rows, fields), rows


@pytree_dataclass
class MRFSweep(CategoricalSweep):
    """Scores the states by summing one table row for each neighbor."""

    rows: tuple[Array, ...] = derived()
    """For each part of the weights, the rows of `MRF._oriented_tables`."""

    def _sum_pair_potentials(self, neighbors: Array, weights: Array, part_index: int) -> Array:
        scores = prevent_cpu_fusion(
            gather_rows(self.rows[part_index], weights[..., None] + neighbors)
        )
        return jnp.moveaxis(prevent_cpu_fusion(sum_over_slots(lambda score: score, scores)), -1, 0)


def _build_mrf(edge_list: parsing.EdgeList, tables: Array, fields: Any, beta: Any) -> MRF:
    table_shape = tables.shape[-1:] * 2
    if not table_shape or tables.shape not in (table_shape, (len(edge_list.edges), *table_shape)):
        raise ValueError(
            f"tables must be one square table, or one for each of the {len(edge_list.edges):,} "
            f"edges, but has shape {tables.shape}."
        )
    return build_categorical_model(MRF, edge_list, table_shape[0], tables, fields, beta)
