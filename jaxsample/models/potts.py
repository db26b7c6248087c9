"""The Potts model and its Gibbs sweep."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample.core.float64_parameters import as_precise_floats
from jaxsample.core.pytree import derived, pytree_dataclass, require_factory_methods
from jaxsample.core.validation import NumericInput
from jaxsample.graphs import parsing
from jaxsample.graphs.graph import Graph
from jaxsample.graphs.tiling import sum_over_slots
from jaxsample.models.arguments import broadcast_argument
from jaxsample.models.categorical import CategoricalModel, CategoricalSweep, build_categorical_model
from jaxsample.models.model_sweep import Conditions, ModelSweep
from jaxsample.models.split_sums import Rounding
from jaxsample.numerics.reductions import sum_over_rows
from jaxsample.tracing.compilation import prevent_cpu_fusion


@require_factory_methods
@pytree_dataclass
class Potts(CategoricalModel):
    """A Potts model: p(s) ∝ exp(-β E(s)), with sites in 0, …, `num_states` - 1.

        E(s) = -Σ Jᵢⱼ [sᵢ = sⱼ] - Σ fields[i, sᵢ]

    Each edge (i, j) is counted once. Build it with `lattice`, `from_edges` or `from_matrix`.

    Attributes:
        couplings: J, for each of `edges`.
        fields: An array of shape (*shape, state). An entry of -∞ forbids that state at that site.
        beta: The inverse temperature.

    Examples:
        >>> models = [
        ...     js.Potts.lattice(2, num_states=3, periodic=False),
        ...     js.Potts.from_edges([(0, 1)], num_states=3),
        ...     js.Potts.from_matrix([[0, 1], [1, 0]], num_states=3),
        ... ]
        >>> [model.energy([2, 2]).item() for model in models]
        [-1.0, -1.0, -1.0]
    """

    graph: Graph
    couplings: Array
    fields: Array
    beta: Array
    rounding: Rounding | None = derived()

    @staticmethod
    def lattice(
        shape: int | Sequence[int],
        num_states: int,
        coupling: NumericInput = 1.0,
        field: NumericInput = 0.0,
        *,
        beta: NumericInput = 1.0,
        periodic: bool | Sequence[bool] = True,
    ) -> Potts:
        """Build a Potts model on a rectangular lattice with nearest-neighbor edges.

        Args:
            shape: The length of each axis, or an integer for one axis. Positions have this shape.
            num_states: The number of states of a site, from 2 to 4,096.
            coupling: J: a scalar, one for each axis, one for each of `model.edges`, or an
                (axis, *shape) array whose entries join a site to its successor along that axis.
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
        couplings = parsing.parse_lattice_weights(coupling, "coupling", edge_mask)
        return _build_potts(edge_list, num_states, couplings, field, beta)

    @staticmethod
    def from_edges(
        edges: Any,
        num_states: int,
        couplings: NumericInput = 1.0,
        fields: NumericInput = 0.0,
        *,
        beta: NumericInput = 1.0,
        num_sites: int | None = None,
    ) -> Potts:
        """Build a Potts model from an edge list. The couplings of repeated edges add.

        Args:
            edges: An (edge, 2) array of zero-based site indices, which cannot be traced. Or a
                NetworkX graph: its nodes become `labels`, and its attributes are ignored.
            num_states: The number of states of a site, from 2 to 4,096.
            couplings: J: a scalar, or one for each edge.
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
        return _build_potts(edge_list, num_states, couplings, fields, beta)

    @staticmethod
    def from_matrix(
        couplings: Any, num_states: int, fields: NumericInput = 0.0, *, beta: NumericInput = 1.0
    ) -> Potts:
        """Build a Potts model from a symmetric matrix of couplings.

        Args:
            couplings: J: a symmetric array, SciPy sparse matrix or DataFrame.
            num_states: The number of states of a site, from 2 to 4,096.
            fields: A scalar, or an array of shape (state,) or (site, state). -∞ forbids a state.
            beta: The inverse temperature: a non-negative scalar, or one for each chain.

        Returns:
            The model.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: A shape, site index or label does not match the graph.
            SamplingError: A weight is not finite (other than a field of -∞), a site has no allowed
                state, the matrix is not symmetric, or `beta` is negative.
        """
        edge_list, weights = parsing.parse_symmetric_matrix(couplings, "couplings")
        return _build_potts(edge_list, num_states, weights, fields, beta)

    @property
    def params(self) -> dict[str, Array]:
        """The trainable arrays `"couplings"` and `"fields"`."""
        return {"couplings": self.couplings, "fields": self.fields}

    def _sum_edge_terms(self, first: Array, second: Array) -> Array:
        return sum_over_rows(
            lambda is_equal, coupling: jnp.where(is_equal, coupling, 0),
            prevent_cpu_fusion(first == second),
            self.couplings,
        )

    def _compute_pair_ranges(self) -> Array:
        return abs(self.couplings)

    def _measure_pair_peaks(self) -> tuple[Array, Array]:
        return jnp.stack([jax.nn.relu(self.couplings)] * 2, axis=1), jnp.array(True)

    def _build_sweep(self, conditions: Conditions) -> ModelSweep:
        assert self.graph.tiling
        tables = (
            self.graph.tiling.gather_tables(jnp.repeat(part.couplings, 2), part._fields_by_site)
            for part in self._split_for_sweep()
        )
        return PottsSweep(self, conditions, tuple(zip(*tables, strict=True)))


@pytree_dataclass
class PottsSweep(CategoricalSweep):
    """Scores each state by the couplings of the neighbors that are in that state."""

    def _sum_pair_potentials(self, neighbors: Array, weights: Array, part_index: int) -> Array:
        states = jnp.arange(self.model.num_states, dtype=neighbors.dtype)[:, None, None]
        return sum_over_slots(
            lambda neighbor, coupling: jnp.where(neighbor == states, coupling[:, None], 0),
            neighbors,
            weights,
        )


def _build_potts(
    edge_list: parsing.EdgeList, num_states: Any, couplings: Any, fields: Any, beta: Any
) -> Potts:
    couplings = broadcast_argument(
        edge_list.parse_edge_weights(couplings, "couplings"), (len(edge_list.edges),), "couplings"
    )
    return build_categorical_model(Potts, edge_list, num_states, couplings, fields, beta)
