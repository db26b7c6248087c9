"""The weights of an Ising model, quantized to small integers times a scale if that is exact."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.float64_parameters import narrow_floats
from jaxsample.core.pytree import pytree_dataclass, static
from jaxsample.core.trace_state import is_traced
from jaxsample.graphs.graph import Graph
from jaxsample.tracing.compilation import jit_entry_point

_MAX_COUPLING, _MAX_FIELD = 7, 255
_TOLERANCE = 4  # Machine epsilons, so that 0.3 counts as three times 0.1.


class Levels(NamedTuple):
    """The possible integer parts of the local field in one group of sites."""

    values: range
    offset_bits: int
    """The bit width of the index in `values` of a site's lowest level."""


class IntegerFormat(NamedTuple):
    """The static description of integer weights: their bit widths, and each group's levels."""

    coupling_bits: int
    field_bits: int
    levels: tuple[Levels, ...]


@pytree_dataclass
class IsingWeights:
    """J = scale · couplings and h = scale · fields + shared_field."""

    couplings: Array
    fields: Array
    scale: Array
    shared_field: Array | None
    integers: IntegerFormat | None = static()
    """None unless `couplings` and `fields` are integers."""
    field_error: Any = None
    """With `integers`, an estimate of the quantization error of a local field."""
    matrix: Array | None = None
    """On a dense graph, `couplings` between different sites as a symmetric matrix of floats."""

    def with_dense_matrix(self, graph: Graph) -> IsingWeights:
        """Return the weights, with `matrix` set if `graph` is dense."""
        return (
            self
            if graph.tiling
            else dataclasses.replace(self, matrix=_build_coupling_matrix(graph, self))
        )


@jit_entry_point
def _build_coupling_matrix(graph: Graph, weights: IsingWeights) -> Array:
    return graph.to_adjacency_matrix(weights.couplings.astype(weights.scale.dtype))


def make_real_weights(couplings: Array, fields: Array) -> IsingWeights:
    """Return unquantized weights, with a scale of 1."""
    dtype = jnp.result_type(couplings, fields)
    scale = np.ones((), dtype)
    return IsingWeights(couplings.astype(dtype), fields.astype(dtype), scale, None, None)  # type: ignore[arg-type]


def quantize_weights(
    graph: Graph, low: int, couplings: Array, fields: Array
) -> IsingWeights | None:
    """Quantize scalar or per-edge couplings and scalar or per-site fields, or return None."""
    unrounded = couplings, fields
    couplings, fields = narrow_floats(*unrounded)
    dtype, shared_field = couplings.dtype, None
    if not is_traced(fields):
        fields = np.asarray(fields).ravel()  # type: ignore[assignment]
        if fields[0] and (fields == fields[0]).all():
            fields = fields[0]
    if fields.ndim == 0:
        shared_field, fields = fields.astype(dtype), np.zeros(1, dtype)  # type: ignore[assignment]
    if is_traced(fields) or (is_traced(couplings) and (couplings.ndim or fields.any())):
        return None

    if is_traced(couplings):
        scale, multiples = couplings.astype(dtype), np.array([1, 0])
    elif quantized := _find_common_scale(np.append(couplings, fields).astype(dtype)):
        scale, multiples = quantized
    else:
        return None
    edge_integers, site_integers = np.split(multiples, [couplings.size])
    if abs(edge_integers).max(initial=0) > _MAX_COUPLING:
        return None
    edge_integers = np.broadcast_to(edge_integers, len(graph.edges)).astype(np.int32)
    site_integers = np.broadcast_to(site_integers, graph.num_sites).astype(np.int32)
    coupling_bits, field_bits = (
        int(abs(x).max(initial=0)).bit_length() for x in (edge_integers, site_integers)
    )
    integers = IntegerFormat(
        coupling_bits, field_bits, _compute_levels(graph, low, edge_integers, site_integers)
    )
    weights = IsingWeights(edge_integers, site_integers, scale, shared_field, integers)  # type: ignore[arg-type]
    with np.errstate(all="ignore"):  # The model's validation reports non-finite weights.
        error = (
            0.0
            if is_traced(unrounded)
            else _estimate_field_error(weights, *jax.device_get(unrounded))
        )
    return dataclasses.replace(weights, field_error=np.asarray(error, dtype))


def _estimate_field_error(
    weights: IsingWeights, couplings: np.ndarray, fields: np.ndarray
) -> float:
    """Return the error of a local field near zero. An error in the scale alone is harmless."""
    fields = np.broadcast_to(fields.ravel(), weights.fields.shape).astype(np.float64)
    shared_field = 0.0 if weights.shared_field is None else fields[0]
    unrounded = np.append(
        np.broadcast_to(couplings, weights.couplings.shape), fields - shared_field
    )
    integers = np.append(weights.couplings, weights.fields)
    index = abs(integers).argmax()
    scale = unrounded[index] / integers[index] if integers[index] else float(weights.scale)
    error = abs(unrounded - scale * integers).max()
    if shared_field:
        level = np.rint(shared_field / scale)
        expected = shared_field - level * scale
        actual = np.asarray(weights.shared_field) - weights.scale.dtype.type(level) * weights.scale
        if abs(actual - expected) > abs(expected) / 2**10:
            error += abs(actual - expected)
    return error


def _find_common_scale(weights: np.ndarray) -> tuple[Array, np.ndarray] | None:
    """Return a scale and the small integers that it multiplies to give `weights`, or None."""
    magnitudes = abs(weights[weights != 0].astype(np.float64))
    smallest = magnitudes.min() if len(magnitudes) else 1.0
    if not np.isfinite(weights).all() or magnitudes.max(initial=0) > _MAX_FIELD * smallest:
        return None
    for divisor in range(1, _MAX_COUPLING + 1):
        ratios = weights.astype(np.float64) / (smallest / divisor)
        multiples = np.rint(ratios)
        if np.allclose(ratios, multiples, rtol=_TOLERANCE * np.finfo(weights.dtype).eps, atol=0):
            return np.asarray(smallest / divisor, weights.dtype), multiples  # type: ignore[return-value]
    return None


def _compute_levels(
    graph: Graph, low: int, couplings: np.ndarray, fields: np.ndarray
) -> tuple[Levels, ...]:
    edges, groups = jax.device_get((graph.edges, graph.tiling.groups if graph.tiling else ()))
    is_loop = edges[:, 0] == edges[:, 1]
    site_terms = fields + (low == 0) * np.bincount(
        edges[:, 0], couplings * is_loop, graph.num_sites
    )
    lowest, highest = (
        (
            site_terms + np.bincount(edges.ravel(), np.repeat(term * ~is_loop, 2), graph.num_sites)
        ).astype(int)
        for term in (np.minimum(couplings, low * couplings), np.maximum(couplings, low * couplings))
    )
    levels = []
    for group in groups:
        sites = group.sites[group.sites < graph.num_sites]
        offsets = lowest[sites] - (lowest_level := int(lowest[sites].min()))
        # A spin flip changes a neighbor's level by a multiple of two.
        step = 2 if low == -1 and not (offsets % 2).any() else 1
        values = range(lowest_level, int(highest[sites].max()) + 1, step)
        levels.append(Levels(values, int(offsets.max() // step).bit_length()))
    return tuple(levels)
