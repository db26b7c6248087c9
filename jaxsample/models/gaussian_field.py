"""Gaussian Markov random fields: Gaussians with a sparse precision matrix."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.errors import check_condition
from jaxsample.core.float64_parameters import as_precise_floats, narrow_floats
from jaxsample.core.pytree import PyTree, derived, pytree_dataclass, require_factory_methods, static
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import NumericInput
from jaxsample.graphs import parsing
from jaxsample.graphs.coloring import find_connected_components
from jaxsample.graphs.definiteness import has_dominant_diagonal, is_positive_definite
from jaxsample.graphs.graph import Graph, build_graph
from jaxsample.graphs.tiling import Tile, gather_rows, sum_over_slots
from jaxsample.models.arguments import as_beta, broadcast_argument
from jaxsample.models.base import finalize_model
from jaxsample.models.graph_model import GraphModel
from jaxsample.models.model_sweep import (
    LOW_PRECISION,
    Conditions,
    ModelSweep,
    SweepState,
    record_failure,
)
from jaxsample.models.site_sweep import SiteSweep
from jaxsample.models.split_sums import format_resolution_failure, has_sufficient_resolution
from jaxsample.numerics.reductions import sum_over_rows, sum_weighted_rows
from jaxsample.random.streams import Stream, as_key, make_stream
from jaxsample.random.transforms import normal_quantile, standard_normal
from jaxsample.tracing.compilation import jit_entry_point, prevent_cpu_fusion

_MAX_CHOLESKY_SITES = 256
_NOT_DEFINITE_MESSAGE = (
    "the precision of the sites that are not clamped must be positive definite, but is singular "
    "or indefinite. Increase the diagonal, or clamp a site in each connected component"
)
_NOT_DOMINANT_MESSAGE = (
    "the precision is not known to be positive definite: under jit, as in training, a field with "
    f"clamps or with over {_MAX_CHOLESKY_SITES} sites must have a dominant diagonal"
)


@require_factory_methods
@pytree_dataclass
class GaussianField(GraphModel):
    """A Gaussian Markov random field: p(s) ∝ exp(-β E(s)), with real-valued sites.

        E(s) = ½ Σ Jᵢⱼ (sᵢ - sⱼ)² + ½ Σ dᵢ sᵢ² - Σ hᵢ sᵢ = ½ sᵀQs - hᵀs
        sᵢ | other sites ~ N((hᵢ + Σⱼ Jᵢⱼ sⱼ) / Qᵢᵢ, 1 / (β Qᵢᵢ))

    Each edge (i, j) is counted once. The precision is βQ, and the mean is Q⁻¹h. Build it with
    `lattice`, `from_edges` or `from_matrix`.

    Attributes:
        couplings: J, for each of `edges`.
        site_precisions: d, in the shape of a position. After `from_matrix`, the diagonal of Q.
        fields: h, in the shape of a position.
        beta: The inverse temperature.

    Examples:
        >>> models = [
        ...     js.GaussianField.lattice(2, site_precision=1, periodic=False),
        ...     js.GaussianField.from_edges([(0, 1)], site_precisions=1),
        ...     js.GaussianField.from_matrix([[2, -1], [-1, 2]]),
        ... ]
        >>> [model.energy([1, 2]).item() for model in models]
        [3.0, 3.0, 3.0]
    """

    graph: Graph
    couplings: Array
    site_precisions: Array
    fields: Array
    beta: Array
    components: Any
    """For each site, the lowest site index in its connected component."""
    is_definite: Any
    """Whether Q is known to be positive definite. If not, a clamp may still make it so."""
    is_from_matrix: bool = static()
    """Whether `site_precisions` is the diagonal of Q, which d + Σ J could lose to rounding."""

    rounding = None

    @staticmethod
    def lattice(
        shape: int | Sequence[int],
        coupling: NumericInput = 1.0,
        field: NumericInput = 0.0,
        *,
        site_precision: NumericInput,
        beta: NumericInput = 1.0,
        periodic: bool | Sequence[bool] = True,
    ) -> GaussianField:
        """Build a Gaussian field on a rectangular lattice with nearest-neighbor edges.

        Args:
            shape: The length of each axis, or an integer for one axis. Positions have this shape.
            coupling: J: a scalar, one for each axis, one for each of `model.edges`, or an
                (axis, *shape) array whose entries join a site to its successor along that axis.
            field: h: a scalar, or an array of `shape`.
            site_precision: d: a scalar, or an array of `shape`.
            beta: The inverse temperature: a positive scalar, or one for each chain.
            periodic: Whether the boundaries are periodic: one Boolean, or one for each axis. A
                periodic axis of length 2 has two edges between its sites.

        Returns:
            The model.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: A shape, site index or label does not match the graph.
            SamplingError: A weight is NaN or infinite, or `beta` is negative.
        """
        edge_list, edge_mask = parsing.build_lattice(shape, periodic)
        couplings = parsing.parse_lattice_weights(coupling, "coupling", edge_mask)
        return _build_gaussian_field(edge_list, couplings, site_precision, field, beta)

    @staticmethod
    def from_edges(
        edges: Any,
        couplings: NumericInput = 1.0,
        fields: NumericInput = 0.0,
        *,
        site_precisions: NumericInput,
        beta: NumericInput = 1.0,
        num_sites: int | None = None,
    ) -> GaussianField:
        """Build a Gaussian field from an edge list. The couplings of repeated edges add.

        Args:
            edges: An (edge, 2) array of zero-based site indices, which cannot be traced. Or a
                NetworkX graph: its nodes become `labels`, and its attributes are ignored.
            couplings: J: a scalar, or one for each edge.
            fields: h: a scalar, or one for each site.
            site_precisions: d: a scalar, or one for each site.
            beta: The inverse temperature: a positive scalar, or one for each chain.
            num_sites: Defaults to the length of `fields` or `site_precisions`, or else to the
                largest index plus 1.

        Returns:
            The model.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: A shape, site index or label does not match the graph.
            SamplingError: A weight is NaN or infinite, or `beta` is negative.
        """
        per_site = (
            as_precise_floats(fields, "fields").shape
            or as_precise_floats(site_precisions, "site_precisions").shape
        )
        edge_list = parsing.parse_edges(edges, num_sites, per_site)
        return _build_gaussian_field(edge_list, couplings, site_precisions, fields, beta)

    @staticmethod
    def from_matrix(
        precision: Any, fields: NumericInput = 0.0, *, beta: NumericInput = 1.0
    ) -> GaussianField:
        """Build a Gaussian field from its precision matrix Q.

        Its `site_precisions` are the diagonal of Q, and its `couplings` are -Qᵢⱼ.

        Args:
            precision: Q: a symmetric array, SciPy sparse matrix or DataFrame.
            fields: h: a scalar, or one for each site. For a mean μ, pass Qμ.
            beta: The inverse temperature: a positive scalar, or one for each chain.

        Returns:
            The model.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: A shape, site index or label does not match the graph.
            SamplingError: A weight is NaN or infinite, the matrix is not
                symmetric, or `beta` is negative.
        """
        edge_list, weights = parsing.parse_symmetric_matrix(precision, "precision")
        first, second = edge_list.edges.T
        with jax.ensure_compile_time_eval():
            diagonal = jax.ops.segment_sum(
                2 * weights * (first == second), first, edge_list.shape[0]
            )
        off_diagonal = edge_list._replace(edges=edge_list.edges[first != second])
        return _build_gaussian_field(
            off_diagonal, -weights[first != second], diagonal, fields, beta, is_from_matrix=True
        )

    @property
    def values(self) -> None:
        """None, since the sites are real-valued."""
        return None

    @property
    def params(self) -> dict[str, Array]:
        """The trainable arrays `"couplings"`, `"site_precisions"` and `"fields"`."""
        return {name: getattr(self, name) for name in ("couplings", "site_precisions", "fields")}

    def gibbs(self, *, beta: NumericInput | None = None, clamp: Any = None) -> ModelSweep:
        """Return the kernel whose sweep draws each unclamped site once from its conditional.

        Q must be positive definite on the unclamped sites. If Q is not diagonally dominant and has
        more than 2,000 sites, that check needs the `scipy` extra. A traced Q must be diagonally
        dominant, unless it has at most 256 sites and is positive definite without the clamp.

        Args:
            beta: The inverse temperature, which defaults to the model's. A positive scalar, or one
                for each chain. At β = ∞, a site takes its conditional mean.
            clamp: The sites to keep fixed: a dict from labels, indices or coordinates to values, or
                a pair `(mask, values)`. Masks and values may have a leading chain axis.

        Returns:
            A kernel for `js.sample` or `js.sweep`. It cannot be differentiated.

        Raises:
            TypeError: `clamp` has neither form, or its mask is not Boolean.
            ValueError: `clamp` names an unknown site or has the wrong shape, or `beta` and `clamp`
                have different numbers of chains.
            SamplingError: Q is not positive definite, `beta` is negative, or a clamped value is not
                finite. If the cause is traced, the affected chains fail instead.

        Examples:
            >>> path = js.GaussianField.lattice(3, site_precision=0, periodic=False)
            >>> path.gibbs(clamp={0: [0.0, 4.0]}).num_chains  # Singular without the clamp.
            2
        """
        conditions = self._make_conditions(beta, clamp)
        kernel: Any = _build_sweep(self, conditions)
        mask = conditions.clamp.mask if conditions.clamp else np.zeros(self.num_sites, bool)
        if is_traced((mask, self)) or self.is_definite:
            return kernel
        masks = np.atleast_2d(mask)
        distinct_masks = {row.tobytes(): row for row in masks}.values()
        # Clamping more sites preserves definiteness, so first test the clamps common to all chains.
        is_definite = self._test_definiteness(~masks.all(axis=0)) or (
            len(distinct_masks) > 1 and all(self._test_definiteness(~row) for row in distinct_masks)
        )
        check_condition(is_definite, f"In this GaussianField, {_NOT_DEFINITE_MESSAGE}.")
        return dataclasses.replace(kernel, is_definite=np.True_)

    def _with_params(self, params: dict[str, Array]) -> Self:
        model = dataclasses.replace(self, **params)  # type: ignore[arg-type]
        has_same_precision = (
            model.couplings is self.couplings and model.site_precisions is self.site_precisions
        )
        return model if has_same_precision else model._with_definiteness()

    def _with_definiteness(self) -> Self:
        """Return the model with `is_definite` recomputed."""
        is_definite: Any = np.False_
        if not is_traced((self.edges, self.couplings, self.site_precisions)):
            is_definite = np.bool_(self._test_definiteness(np.ones(self.num_sites, bool)))
        elif self.num_sites <= _MAX_CHOLESKY_SITES:
            scales = jax.lax.stop_gradient(self._diagonal**-0.5)
            scaled_couplings = (
                scales[:, None]
                * self.graph.to_adjacency_matrix(jax.lax.stop_gradient(self.couplings))
                * scales
            )
            # Without the margin, rounding error could make a singular Q pass.
            margin = 4 * self.num_sites * jnp.finfo(scaled_couplings.dtype).eps
            factor = jnp.linalg.cholesky(
                (1 - margin) * jnp.eye(len(scaled_couplings)) - scaled_couplings
            )
            is_definite = jnp.isfinite(factor).all() & jnp.isfinite(scales).all()
        return dataclasses.replace(self, is_definite=is_definite)

    def _test_definiteness(self, is_free: np.ndarray) -> bool:
        edges, couplings, site_precisions = jax.device_get(
            (self.edges, self.couplings, self.site_precisions)
        )
        diagonal = site_precisions.ravel().astype(np.float64)
        if not self.is_from_matrix:
            # Sum in float64: float32 error at a high-degree site could make a singular Q pass.
            off_diagonal = couplings * (edges[:, 0] != edges[:, 1])
            diagonal += np.bincount(edges.ravel(), np.repeat(off_diagonal, 2), len(diagonal))
        return is_positive_definite(edges, couplings, diagonal, is_free)

    @property
    def _diagonal(self) -> Array:
        precisions = self.site_precisions.ravel()
        if self.is_from_matrix:
            return precisions
        return precisions + self.graph.sum_incident_edges(self.couplings)

    def _sample_initial_sites(self, key: Array) -> Array:
        noise = standard_normal(make_stream(as_key(key)), (self.num_sites,), self.fields.dtype)
        diagonal = self._diagonal
        return jnp.where(diagonal > 0, self.fields.ravel() / diagonal + noise * diagonal**-0.5, 0)

    def _compute_energy(self, sites: Array) -> Array:
        sites = sites.astype(self.fields.dtype)
        first, second = self.graph.gather_endpoints(sites)
        pair_terms = prevent_cpu_fusion(
            -first * second if self.is_from_matrix else (first - second) ** 2 / 2
        )
        site_weights = self.site_precisions.ravel(), self.fields.ravel()
        site_terms = sum_over_rows(lambda x, d, h: x * (d * x / 2 - h), sites, *site_weights)
        return sum_weighted_rows(self.couplings, pair_terms) + site_terms

    def _compute_energy_scales(self) -> tuple[Array, Array]:
        raise TypeError(
            "A GaussianField has no energy gaps, and so no default schedule. Pass betas."
        )

    def _build_sweep(self, conditions: Conditions) -> ModelSweep:
        assert self.graph.tiling
        variances = 1 / self._diagonal
        per_site = jnp.stack([self.fields.ravel(), variances, jnp.sqrt(variances)], axis=1)
        tables = self.graph.tiling.gather_tables(jnp.repeat(self.couplings, 2), per_site)
        is_clamped = conditions.clamp.mask if conditions.clamp else jnp.zeros(self.num_sites, bool)
        is_dominant = has_dominant_diagonal(
            self.graph, self.components, self.couplings, self._diagonal, is_clamped
        )
        deviations = gather_rows(per_site[:, 2], self.graph.tiling.site_of_row)
        # Padding rows and clamped sites are exempt from the precision check.
        is_site = jnp.zeros(len(deviations), bool).at[self.graph.tiling.row_of_site].set(True)
        deviations = jnp.where(is_site, deviations, jnp.inf)
        return GaussianFieldSweep(
            self, conditions, tables, self.is_definite | is_dominant, deviations
        )


_build_sweep = jit_entry_point(GaussianField._build_sweep)


@pytree_dataclass
class GaussianFieldSweep(SiteSweep):
    """A sweep that draws normal conditionals. Its `beta_terms` is the scale factor β^(-1/2)."""

    is_definite: Any = derived()
    deviations: Array = derived()
    """The conditional standard deviation of each row at β = 1."""

    def status(self, state: SweepState) -> Array:
        last_code = len(self.failures)
        status = record_failure(state.status, self.is_definite, last_code - 1)
        status = record_failure(status, jnp.isfinite(state.values).all(axis=0), last_code)
        is_precise = self._check_resolution(state.values, state.is_clamped, state.beta_terms)
        return record_failure(status, is_precise, LOW_PRECISION)

    @property
    def failures(self) -> tuple[str, ...]:
        is_factorized = not self.conditions.clamp and self.model.num_sites <= _MAX_CHOLESKY_SITES
        return (
            *super().failures,
            _NOT_DEFINITE_MESSAGE if is_factorized else _NOT_DOMINANT_MESSAGE,
            f"a site overflowed {self._dtype}. Rescale the fields, or turn on jax_enable_x64",
        )

    @property
    def _beta_failure(self) -> str:
        return "beta was not positive, which a GaussianField requires"

    @property
    def _precision_failure(self) -> str:
        return format_resolution_failure("value of a site", self._dtype)

    def _has_sufficient_precision(self, sites: Array) -> Array:
        beta, clamp = self.conditions
        is_clamped = clamp and self._encode_mask(jnp.broadcast_to(clamp.mask, sites.shape))
        return self._check_resolution(self._encode(sites), is_clamped, beta**-0.5)

    def _check_resolution(
        self, values: Array, is_clamped: Array | None, beta_scale: Array
    ) -> Array:
        """Return whether each chain's free sites resolve their conditional standard deviations."""
        values = values if is_clamped is None else jnp.where(is_clamped, 0, values)
        is_resolved = has_sufficient_resolution(values, self.deviations[:, None] * beta_scale)
        is_deterministic = beta_scale < 4 * jnp.finfo(self._dtype).max ** -0.5  # β = ∞
        return is_resolved.all(axis=0) | is_deterministic

    def _is_valid_beta(self, beta: Array) -> Array:
        return beta > 0

    def _compute_beta_terms(self, beta: Array, num_chains: int) -> Array:
        return beta**-0.5

    def _encode(self, sites: Array) -> Array:
        return super()._encode(sites.astype(self._dtype))

    def _draw_tile(self, streams: Stream, tile: Tile, table: PyTree, beta_scale: Array) -> Array:
        couplings, per_site = table
        field, variance, deviation = per_site[..., None]
        # float64 needs a second random word, whose counter lies beyond the last row.
        counters = [tile.first_row, tile.first_row + 2**30][: self._dtype.itemsize // 4]
        normals = normal_quantile(
            tuple(streams.draw_chain_words(counter, len(field)) for counter in counters)
        )
        neighbor_sum = sum_over_slots(jnp.multiply, tile.neighbors, couplings[..., None])
        return (neighbor_sum + field) * variance + deviation * beta_scale * normals


def _build_gaussian_field(
    edge_list: parsing.EdgeList,
    couplings: Any,
    site_precisions: Any,
    fields: Any,
    beta: Any,
    is_from_matrix: bool = False,
) -> GaussianField:
    couplings = broadcast_argument(
        edge_list.parse_edge_weights(couplings, "couplings"), (len(edge_list.edges),), "couplings"
    )
    site_precisions, fields = (
        broadcast_argument(edge_list.parse_site_weights(value, name), edge_list.shape, name)
        for value, name in ((site_precisions, "site_precisions"), (fields, "fields"))
    )
    beta, graph = as_beta(beta), build_graph(*edge_list)
    couplings, site_precisions, fields = narrow_floats(couplings, site_precisions, fields)
    components = find_connected_components(graph.num_sites, edge_list.edges)
    model = GaussianField(
        graph, couplings, site_precisions, fields, beta, components, False, is_from_matrix
    )
    return finalize_model(model._with_definiteness(), {})
