"""The base model and sweep for pairwise models with categorical sites."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.float64_parameters import as_precise_floats, narrow_floats
from jaxsample.core.pytree import PyTree
from jaxsample.core.validation import as_count
from jaxsample.graphs import parsing
from jaxsample.graphs.graph import build_graph
from jaxsample.graphs.labels import is_pandas
from jaxsample.graphs.tiling import Tile
from jaxsample.models.arguments import as_beta, broadcast_argument
from jaxsample.models.base import finalize_model, validate_weights
from jaxsample.models.graph_model import GraphModel
from jaxsample.models.model_sweep import Clamp, SweepState
from jaxsample.models.site_sweep import SiteSweep
from jaxsample.models.split_sums import Rounding
from jaxsample.random.streams import Stream, as_key, make_stream
from jaxsample.random.transforms import to_small_categorical
from jaxsample.tracing.compilation import prevent_cpu_fusion

MAX_STATES = 2**12


class CategoricalModel(GraphModel):
    """E(s) = -Σ pair(sᵢ, sⱼ) - Σ fields[i, sᵢ]. A field of -∞ forbids that state at that site."""

    fields: Array

    @property
    def num_states(self) -> int:
        """The number of states of a site."""
        return self.fields.shape[-1]

    @property
    def values(self) -> range:
        """The values that a site can take: `range(num_states)`."""
        return range(self.num_states)

    def _with_params(self, params: dict[str, Array]) -> Self:
        return self._replace(**params)

    def _validate(self) -> dict[str, Array]:
        is_forbidden = jnp.isneginf(self.fields)
        pairs, fields, total = validate_weights(
            self.params | {"fields": jnp.where(is_forbidden, 0, self.fields)}
        ).items()
        return {
            f"{pairs[0]}. To forbid a pair of states, give it a large negative weight": pairs[1],
            "fields holds NaN or +inf": fields[1],
            total[0]: total[1],
            "fields is -inf for every state of a site": ~is_forbidden.all(axis=-1).any(),
        }

    def _align_param(self, name: str, value: Any) -> Any:
        is_shared = name == "fields" and _is_series(value)
        return value if is_shared else super()._align_param(name, value)

    def _bound_cancellation(self) -> Array:
        # Terms far below the maximum have no probability, and one peaked term cannot cancel itself.
        pairs, is_pair_peaked = self._measure_pair_peaks()
        fields, is_field_peaked = measure_peaks(self._fields_by_site[:, None])
        total = self.graph.reduce_half_edges(jax.ops.segment_sum, pairs) + fields
        largest = self.graph.reduce_half_edges(jax.ops.segment_max, pairs * is_pair_peaked)
        return total - jnp.maximum(largest, fields * is_field_peaked)

    def _count_allowed_values(self) -> Array:
        return (self._fields_by_site > -jnp.inf).sum(axis=1)

    def _validate_clamp(self, clamp: Clamp) -> tuple[Array, Array]:
        indices = jnp.arange(self.num_sites), clamp.values.astype(jnp.int32)
        clamped_fields = self._fields_by_site.at[indices].get(mode="clip")
        is_in_range, _ = super()._validate_clamp(clamp)
        return is_in_range, ~(clamp.mask & jnp.isneginf(clamped_fields)).any(axis=-1)

    @property
    def _fields_by_site(self) -> Array:
        return self.fields.reshape(self.num_sites, -1)

    def _sample_initial_sites(self, key: Array) -> Array:
        words = make_stream(as_key(key)).draw_words((self.num_sites,))
        return to_small_categorical(words, self._fields_by_site.T, jnp.zeros((), self.fields.dtype))

    def _compute_energy(self, sites: Array) -> Array:
        sites = sites.astype(jnp.int32)
        site_terms = jnp.take_along_axis(self._fields_by_site, sites, axis=1, mode="clip")
        return -self._sum_edge_terms(*self.graph.gather_endpoints(sites)) - site_terms.sum(axis=0)

    def _compute_energy_scales(self) -> tuple[Array, Array]:
        fields = self._fields_by_site
        largest = fields.max(axis=1)
        field_ranges = largest - jnp.where(fields > -jnp.inf, fields, jnp.inf).min(axis=1)
        pair_ranges = self._compute_pair_ranges()
        per_site = jnp.sqrt(self.graph.sum_incident_edges(pair_ranges**2) + field_ranges**2)
        return per_site, jnp.append(pair_ranges, field_ranges)

    @abc.abstractmethod
    def _sum_edge_terms(self, first: Array, second: Array) -> Array:
        """Return the sum of the pair terms, given the (edge, batch) states of both endpoints."""

    @abc.abstractmethod
    def _compute_pair_ranges(self) -> Array:
        """Return the range of each edge's pair term."""

    @abc.abstractmethod
    def _measure_pair_peaks(self) -> tuple[Array, Array]:
        """Return `measure_peaks` of each edge's table from each endpoint, as (edge, endpoint)."""


class CategoricalSweep(SiteSweep):
    """A sweep that draws each site from the softmax of its states' scores."""

    def _encode(self, sites: Array) -> Array:
        return super()._encode(
            sites.astype(jnp.uint8 if self.model.num_states <= 256 else jnp.uint16)
        )

    def _decode(self, state: SweepState) -> Array:
        return super()._decode(state).astype(jnp.int32)

    def _draw_tile(self, streams: Stream, tile: Tile, table: PyTree, beta: Array) -> Array:
        scores, *corrections = (
            prevent_cpu_fusion(
                self._sum_pair_potentials(tile.neighbors, weights, part_index) + fields[..., None]
            )
            for part_index, (weights, fields) in enumerate(table)
        )
        for correction in corrections:
            scores = scores - scores.max(axis=0) + correction
        return to_small_categorical(
            streams.draw_chain_words(tile.first_row, len(tile.rows)), scores, beta
        )

    @abc.abstractmethod
    def _sum_pair_potentials(self, neighbors: Array, weights: Array, part_index: int) -> Array:
        """Return the sum of the pair terms, as (state, row, chain)."""


def measure_peaks(tables: Array) -> tuple[Array, Array]:
    """Return each table's largest |row maximum|, and whether all maxima dominate their rows."""
    best, second = jnp.unstack(lax.top_k(tables, 2)[0], axis=-1)
    return abs(best).max(axis=-1), (best - second >= abs(best) / 2).all(axis=-1)


def _is_series(fields: Any) -> bool:
    """Return whether `fields` is a Series, whose index holds states and not sites."""
    return is_pandas(fields) and fields.ndim == 1


def build_categorical_model(
    model_class: Any,
    edge_list: parsing.EdgeList,
    num_states: Any,
    pair_weights: Array,
    fields: Any,
    beta: Any,
) -> Any:
    """Build a `model_class` from a parsed graph, validated pair weights and the other arguments."""
    num_states = as_count(num_states, "The number of states", minimum=2, maximum=MAX_STATES)
    parse_fields = as_precise_floats if _is_series(fields) else edge_list.parse_site_weights
    fields = broadcast_argument(
        parse_fields(fields, "fields"), (*edge_list.shape, num_states), "fields", (num_states,)
    )
    weights, beta = narrow_floats(pair_weights, fields), as_beta(beta)
    model = model_class(build_graph(*edge_list), *weights, beta, Rounding({}))
    return finalize_model(model, dict(zip(model.params, (pair_weights, fields), strict=True)))
