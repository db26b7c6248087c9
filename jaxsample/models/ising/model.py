"""Ising models and Boltzmann machines."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.float64_parameters import as_precise_floats, narrow_floats
from jaxsample.core.pytree import derived, pytree_dataclass, require_factory_methods, static
from jaxsample.core.validation import NumericInput
from jaxsample.graphs import parsing
from jaxsample.graphs.graph import Graph, build_graph
from jaxsample.models.arguments import as_beta, broadcast_argument
from jaxsample.models.base import finalize_model
from jaxsample.models.graph_model import GraphModel
from jaxsample.models.ising.dense import build_dense_sweep
from jaxsample.models.ising.sparse import SparseIsingSweep
from jaxsample.models.ising.weights import IsingWeights, make_real_weights, quantize_weights
from jaxsample.models.model_sweep import Conditions, ModelSweep
from jaxsample.models.split_sums import (
    MAX_ROUNDING_ERROR,
    SPLIT_THRESHOLD,
    Params,
    Rounding,
    get_largest_beta,
    get_reference_beta,
)
from jaxsample.numerics.reductions import sum_over_rows, sum_weighted_rows
from jaxsample.random.streams import as_key, make_stream
from jaxsample.random.transforms import draw_fair_bits
from jaxsample.tracing.compilation import prevent_cpu_fusion

SPINS, BITS = (-1, 1), (0, 1)


@require_factory_methods
@pytree_dataclass
class Ising(GraphModel):
    """An Ising model or Boltzmann machine: p(s) ∝ exp(-β E(s)), with ±1 spins or 0/1 units.

        E(s) = offset - Σ Jᵢⱼ sᵢ sⱼ - Σ hᵢ sᵢ
        P(sᵢ = 1 | other sites) = σ(c β (hᵢ + Σⱼ Jᵢⱼ sⱼ))

    Here c is 2 for spins and 1 for units. Each edge (i, j) is counted once, and the couplings of
    repeated edges add. A self-loop is a constant for spins, and a linear term for units. Build the
    model with `lattice` or one of the `from_*` methods.

    Attributes:
        offset: The constant term of the energy.
        beta: The inverse temperature.

    Examples:
        >>> import dimod, networkx
        >>> models = [
        ...     js.Ising.lattice(2, periodic=False),
        ...     js.Ising.from_edges([(0, 1)]),
        ...     js.Ising.from_matrix([[0, 1], [1, 0]]),
        ...     js.Ising.from_networkx(networkx.path_graph(2)),
        ...     js.Ising.from_qubo({(0, 1): -1}),
        ...     js.Ising.from_bqm(dimod.BQM.from_ising({}, {(0, 1): -1})),
        ... ]
        >>> [model.energy([1, 1]).item() for model in models]
        [-1.0, -1.0, -1.0, -1.0, -1.0, -1.0]
    """

    graph: Graph
    weights: IsingWeights
    offset: Array
    beta: Array
    rounding: Rounding | None = derived()
    low: int = static()
    """The lower of a site's two values: -1 or 0."""

    @staticmethod
    def lattice(
        shape: int | Sequence[int],
        coupling: NumericInput = 1.0,
        field: NumericInput = 0.0,
        *,
        beta: NumericInput = 1.0,
        periodic: bool | Sequence[bool] = True,
        values: Sequence[int] = SPINS,
    ) -> Ising:
        """Build an Ising model on a rectangular lattice with nearest-neighbor edges.

        Args:
            shape: The length of each axis, or an integer for one axis. Positions have this shape.
            coupling: J: a scalar, one for each axis, one for each of `model.edges`, or an
                (axis, *shape) array whose entries join a site to its successor along that axis.
            field: h: a scalar, or an array of `shape`.
            beta: The inverse temperature: a non-negative scalar, or one for each chain.
            periodic: Whether the boundaries are periodic: one Boolean, or one for each axis. A
                periodic axis of length 2 has two edges between its sites.
            values: `(-1, 1)` for spins, or `(0, 1)` for binary units.

        Returns:
            The model.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: A shape, site index or label does not match the graph.
            SamplingError: A weight is NaN or infinite, or `beta` is negative.
        """
        edge_list, edge_mask = parsing.build_lattice(shape, periodic)
        couplings = parsing.parse_lattice_weights(coupling, "coupling", edge_mask)
        return _build_ising(edge_list, couplings, field, beta, values)

    @staticmethod
    def from_edges(
        edges: Any,
        couplings: NumericInput = 1.0,
        fields: NumericInput = 0.0,
        *,
        beta: NumericInput = 1.0,
        num_sites: int | None = None,
        values: Sequence[int] = SPINS,
        offset: float = 0.0,
    ) -> Ising:
        """Build an Ising model from an edge list.

        Args:
            edges: An (edge, 2) array of zero-based site indices, which cannot be traced. Or a
                NetworkX graph: its nodes become `labels`, and its attributes are ignored.
            couplings: J: a scalar, or one for each edge.
            fields: h: a scalar, or one for each site.
            beta: The inverse temperature: a non-negative scalar, or one for each chain.
            num_sites: Defaults to the length of `fields`, or else to the largest index plus 1.
            values: `(-1, 1)` for spins, or `(0, 1)` for binary units.
            offset: The constant term of the energy.

        Returns:
            The model.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: A shape, site index or label does not match the graph.
            SamplingError: A weight is NaN or infinite, or `beta` is negative.
        """
        edge_list = parsing.parse_edges(edges, num_sites, as_precise_floats(fields, "fields").shape)
        return _build_ising(edge_list, couplings, fields, beta, values, offset)

    @staticmethod
    def from_matrix(
        couplings: Any,
        fields: NumericInput = 0.0,
        *,
        beta: NumericInput = 1.0,
        values: Sequence[int] = SPINS,
        offset: float = 0.0,
    ) -> Ising:
        """Build the Ising model with E(s) = offset - ½ sᵀJs - hᵀs.

        The zeros of a dense matrix are dropped if that leaves a sparse graph with at least one
        edge. Otherwise every pair of sites is an edge, and so has a trainable coupling.

        Args:
            couplings: J: a symmetric array, SciPy sparse matrix or DataFrame.
            fields: h: a scalar, or one for each site.
            beta: The inverse temperature: a non-negative scalar, or one for each chain.
            values: `(-1, 1)` for spins, or `(0, 1)` for binary units.
            offset: The constant term of the energy.

        Returns:
            The model.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: A shape, site index or label does not match the graph.
            SamplingError: A weight is NaN or infinite, the matrix is not
                symmetric, or `beta` is negative.
        """
        edge_list, weights = parsing.parse_symmetric_matrix(couplings, "couplings")
        return _build_ising(edge_list, weights, fields, beta, values, offset)

    @staticmethod
    def from_networkx(
        graph: Any,
        *,
        coupling: str = "weight",
        field: str = "field",
        beta: NumericInput = 1.0,
        values: Sequence[int] = SPINS,
    ) -> Ising:
        """Build an Ising model from the attributes of a NetworkX graph.

        Args:
            graph: Its nodes become `labels`. A directed graph is read as its adjacency matrix, so
                a pair with both directions counts once.
            coupling: The edge attribute that holds J. An edge without it has J = 1.
            field: The node attribute that holds h. A node without it has h = 0.
            beta: The inverse temperature: a non-negative scalar, or one for each chain.
            values: `(-1, 1)` for spins, or `(0, 1)` for binary units.

        Returns:
            The model.

        Raises:
            ValueError: The graph is empty, a non-default attribute occurs nowhere, or the two
                directions of a pair have different couplings.
            SamplingError: A weight is NaN or infinite, or `beta` is negative.
        """
        edge_list, couplings = parsing.parse_networkx(graph, coupling)
        fields = parsing.read_attribute(graph, "node", field, "field", 0.0)
        return _build_ising(edge_list, couplings, fields, beta, values)

    @staticmethod
    def from_qubo(
        qubo: Mapping[tuple[Hashable, Hashable], float],
        offset: float = 0.0,
        *,
        beta: NumericInput = 1.0,
    ) -> Ising:
        """Build the model of 0/1 units with E(x) = offset + Σ qubo[u, v] xᵤ xᵥ.

        Args:
            qubo: A dict from pairs of labels to coefficients. A pair (u, u) is a linear term.
            offset: The constant term of the energy.
            beta: The inverse temperature: a non-negative scalar, or one for each chain.

        Returns:
            A model whose `labels` are in order of first occurrence.

        Raises:
            TypeError: `qubo` is not a dict with pairs as keys.
            ValueError: `qubo` is empty.
            SamplingError: A coefficient is NaN or infinite, or `beta` is negative.
        """
        if not isinstance(qubo, Mapping) or any(
            not isinstance(pair, tuple) or len(pair) != 2 for pair in qubo
        ):
            raise TypeError(f"qubo must be a dict from pairs to numbers, but got {qubo!r:.80}.")
        linear = {label: qubo.get((label, label), 0.0) for pair in qubo for label in pair}
        quadratic = {(u, v): bias for (u, v), bias in qubo.items() if u != v}
        return _build_from_biases(linear, quadratic, offset, beta, BITS)

    @staticmethod
    def from_bqm(bqm: Any, *, beta: NumericInput = 1.0) -> Ising:
        """Build the model with the energies, labels and values of a dimod model.

        Args:
            bqm: A `dimod.BinaryQuadraticModel`. Its biases are the negated couplings and fields.
            beta: The inverse temperature: a non-negative scalar, or one for each chain.

        Returns:
            The model.

        Raises:
            ValueError: `bqm` has no variables.
            SamplingError: A bias is NaN or infinite, or `beta` is negative.
        """
        values = sorted(bqm.vartype.value)
        return _build_from_biases(bqm.linear, dict(bqm.quadratic), bqm.offset, beta, values)

    @property
    def values(self) -> range:
        """The two values that a site can take: -1 and 1, or 0 and 1."""
        return range(self.low, 2, 1 - self.low)

    @property
    def couplings(self) -> Array:
        """The couplings J, one for each of `edges`."""
        return self.weights.scale * self.weights.couplings.astype(self.weights.scale.dtype)

    @property
    def fields(self) -> Array:
        """The fields h, in the shape of a position."""
        scale, shared_field = self.weights.scale, self.weights.shared_field
        fields = scale * self._unflatten_position(self.weights.fields).astype(scale.dtype)
        return fields if shared_field is None else fields + shared_field

    @property
    def params(self) -> dict[str, Array]:
        """The trainable arrays `"couplings"` and `"fields"`."""
        return {"couplings": self.couplings, "fields": self.fields}

    def magnetization(self, position: NumericInput) -> Array:
        """Return the mean of the site values.

        Passed unwrapped as `record`, it reads the sweep's state without decoding the positions.

        Args:
            position: One position, or a batch of them with any leading axes.

        Returns:
            A float array with the shape of the leading axes.

        Raises:
            ValueError: `position` has the wrong shape or labels.
            SamplingError: A site is not one of `values`. Under `jax.jit`, the result for that
                position is NaN instead.

        Examples:
            >>> js.Ising.lattice(4).magnetization([1, 1, 1, -1]).item()
            0.5
        """
        return self._evaluate_observable(Ising._compute_magnetization, position)

    def _compute_magnetization(self, sites: Array) -> Array:
        return sum_over_rows(jnp.int32, sites).astype(self.weights.scale.dtype) / len(sites)

    def _with_params(self, params: dict[str, Array]) -> Self:
        weights = make_real_weights(params["couplings"], params["fields"].ravel())
        offset = params.get("offset", self.offset)
        return dataclasses.replace(
            self, weights=weights.with_dense_matrix(self.graph), offset=offset
        )

    @property
    def _offset(self) -> Array:
        return self.offset

    @property
    def _energy_params(self) -> Params:
        return self.params | {"offset": self.offset.astype(self.weights.scale.dtype)}

    def _split_for_sweep(self) -> list[Self]:
        return [self] if self.weights.integers else super()._split_for_sweep()

    def _has_precise_local_fields(self, conditions: Conditions) -> Array:
        if self.weights.integers is None:
            return super()._has_precise_local_fields(conditions)
        return get_reference_beta(conditions.beta) * self.weights.field_error <= MAX_ROUNDING_ERROR

    def _bound_cancellation(self) -> Array:
        graph, couplings, fields = self.graph, self.couplings, self._get_linear_terms()
        if self.low == 0:  # Only terms of opposite signs cancel.
            positive, negative = (
                graph.sum_incident_edges(jax.nn.relu(sign * couplings)) + jax.nn.relu(sign * fields)
                for sign in (1, -1)
            )
            return jnp.minimum(positive, negative)
        # The largest term can be canceled only by the sum of the others.
        couplings, fields = abs(couplings), abs(fields)
        largest = graph.reduce_half_edges(jax.ops.segment_max, jnp.stack([couplings] * 2, axis=1))
        others = graph.sum_incident_edges(couplings) + fields - jnp.maximum(largest, fields)
        return jnp.minimum(others, jnp.sqrt(graph.sum_incident_edges(couplings**2) + fields**2))

    def _get_linear_terms(self) -> Array:
        """Return each site's field, with its self-loops for 0/1 units, in units of the scale."""
        couplings, fields = self.weights.couplings, self.weights.fields
        return fields + self.graph.sum_self_loops(couplings) if self.low == 0 else fields

    def _sample_initial_sites(self, key: Array) -> Array:
        is_up = draw_fair_bits(make_stream(as_key(key)), self.num_sites)
        return jnp.where(is_up, jnp.int32(1), jnp.int32(self.low))

    def _compute_energy(self, sites: Array) -> Array:
        weights, graph = self.weights, self.graph
        sites = sites.astype(weights.scale.dtype)
        couplings, fields = (x.astype(sites.dtype) for x in (weights.couplings, weights.fields))
        if weights.matrix is not None:
            site_weights = graph.sum_self_loops(couplings), fields
            neighbor_sums = (
                sum_weighted_rows(sites[:, 0], weights.matrix)[:, None]
                if sites.shape[1] == 1
                else weights.matrix @ sites
            )
            negative_energy = sum_over_rows(
                lambda s, js, j, h: s * (js / 2 + j * s + h),
                sites,
                prevent_cpu_fusion(neighbor_sums),
                *site_weights,
            )
        else:
            pairs = prevent_cpu_fusion(jnp.multiply(*graph.gather_endpoints(sites)))
            negative_energy = sum_weighted_rows(couplings, pairs) + sum_weighted_rows(fields, sites)
        negative_energy *= weights.scale
        if weights.shared_field is not None:
            negative_energy += weights.shared_field * sites.sum(axis=0)
        return -negative_energy

    def _compute_energy_scales(self) -> tuple[Array, Array]:
        graph, step = self.graph, 1 - self.low
        couplings = self.couplings.at[graph.self_loops].set(0)
        fields = self.fields.ravel() + (self.low == 0) * graph.sum_self_loops(self.couplings)
        # The moments of the local field, given uniformly random neighbors.
        mean = fields + (1 + self.low) / 2 * graph.sum_incident_edges(couplings)
        variance = (step / 2) ** 2 * graph.sum_incident_edges(couplings**2)
        return step * jnp.sqrt(mean**2 + variance), step * abs(jnp.append(couplings, fields))

    def _build_sweep(self, conditions: Conditions) -> ModelSweep:
        parts = self._split_for_sweep()
        if (tiling := self.graph.tiling) is None:
            return build_dense_sweep(self, conditions, parts)
        tables = (
            tiling.gather_tables(jnp.repeat(part.weights.couplings, 2), part._get_linear_terms())
            for part in parts
        )
        return SparseIsingSweep(self, conditions, tuple(zip(*tables, strict=True)))


def _build_ising(
    edge_list: parsing.EdgeList,
    couplings: Any,
    fields: Any,
    beta: Any,
    values: Sequence[int],
    offset: Any = 0.0,
) -> Ising:
    if np.ndim(values) != 1 or tuple(sorted(values)) not in (SPINS, BITS):
        raise ValueError(f"values must be {SPINS} or {BITS}, but got {values!r}.")
    low, beta = int(min(values)), as_beta(beta)
    couplings = edge_list.parse_edge_weights(couplings, "couplings")
    fields = edge_list.parse_site_weights(fields, "fields")
    unrounded = {
        "couplings": broadcast_argument(couplings, (len(edge_list.edges),), "couplings"),
        "fields": broadcast_argument(fields, edge_list.shape, "fields"),
        "offset": broadcast_argument(as_precise_floats(offset, "offset"), (), "offset"),
    }
    graph = build_graph(*edge_list, is_dense=edge_list.is_dense)
    weights = quantize_weights(graph, low, couplings, fields)
    if weights is None or get_largest_beta(beta) * weights.field_error > SPLIT_THRESHOLD:
        weights = make_real_weights(
            *narrow_floats(unrounded["couplings"], unrounded["fields"].ravel())
        )
    offset = narrow_floats(unrounded["offset"])[0].astype(weights.scale.dtype)
    return finalize_model(
        Ising(graph, weights.with_dense_matrix(graph), offset, beta, Rounding({}), low), unrounded
    )


def _build_from_biases(
    linear: Mapping[Hashable, float],
    quadratic: Mapping[tuple[Hashable, Hashable], float],
    offset: float,
    beta: NumericInput,
    values: Sequence[int],
) -> Ising:
    """Build a model from dimod's biases, which are the negated fields and couplings."""
    edge_list = parsing.parse_labeled_edges(list(linear), list(quadratic))
    couplings, fields = (
        -as_precise_floats(np.array(list(biases.values())) * 1.0, "biases")
        for biases in (quadratic, linear)
    )
    return _build_ising(edge_list, couplings, fields, beta, values, offset)
