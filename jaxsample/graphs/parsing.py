"""Conversion of lattices, edge arrays, matrices and NetworkX graphs to validated edge lists."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.errors import check_condition, fill_invalid
from jaxsample.core.float64_parameters import as_precise_floats
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import as_count, as_shape
from jaxsample.graphs.labels import align_edges, align_sites, is_pandas

MAX_SITES = 2**27
MAX_EDGES = 2**29
_SYMMETRY_TOLERANCE = 1e-5


class EdgeList(NamedTuple):
    """A parsed graph on the host. The fields are the positional arguments of `build_graph`."""

    shape: tuple[int, ...]
    edges: np.ndarray
    labels: Sequence[Hashable] | None = None
    colors: np.ndarray | None = None

    def parse_site_weights(self, value: Any, name: str) -> Array:
        """Return weights in the order of the sites. A pandas index is matched by label."""
        return as_precise_floats(align_sites(value, self.labels, name, axis=0), name)

    def parse_edge_weights(self, value: Any, name: str) -> Array:
        """Return weights in the order of the edges. A Series is matched by pairs of labels."""
        return as_precise_floats(align_edges(value, self.labels, self.edges, name), name)

    @property
    def is_dense(self) -> bool:
        """Whether a matrix product is faster than gathering the neighbors."""
        num_sites = math.prod(self.shape)
        return self.colors is None and 2 * len(self.edges) / num_sites >= max(num_sites / 5, 7)


def build_lattice(shape: Any, periodic: bool | Sequence[bool]) -> tuple[EdgeList, np.ndarray]:
    """Return a lattice, and the (axis, *shape) mask of edges from each site to its successor."""
    shape = as_shape(shape)
    as_count(math.prod(shape) if shape else 0, f"The number of sites in {shape}", maximum=MAX_SITES)
    if np.shape(periodic) not in ((), (len(shape),)) or np.asarray(periodic).dtype != bool:
        raise ValueError(
            f"periodic must be True, False or one Boolean for each axis, but got {periodic!r}."
        )
    is_periodic = np.broadcast_to(periodic, len(shape)) & (np.array(shape) > 1)
    sites = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    successors = np.stack([np.roll(sites, -1, axis) for axis in range(len(shape))])
    edge_mask = (successors > sites) | is_periodic.reshape(-1, *(1,) * len(shape))
    edges = np.stack(
        [np.broadcast_to(sites, edge_mask.shape)[edge_mask], successors[edge_mask]], axis=1
    )

    # The sum of proper colorings of the axes, modulo the color count, is a proper coloring of the
    # lattice. A periodic axis of odd length needs a third color.
    color_count = 3 if (is_periodic & (np.array(shape) % 2 == 1)).any() else 2
    axis_colors = [np.arange(size) % color_count for size in shape]
    for cycle in axis_colors:
        cycle[-1] += color_count == 3 and cycle[-1] == 0
    colors = np.ravel(sum(np.ix_(*axis_colors)) % color_count)
    return EdgeList(shape, edges, colors=colors), edge_mask


def parse_lattice_weights(
    value: Any, name: str, edge_mask: np.ndarray, entry_shape: tuple[int, ...] = ()
) -> Array:
    """Return lattice weights as one shared entry, or as one entry for each edge.

    `value` may also have an entry for each axis, or for each axis at each site.
    """
    array = as_precise_floats(value, name)
    if array.shape == (*edge_mask.shape, *entry_shape):
        return array[edge_mask]
    if array.shape == (len(edge_mask), *entry_shape) != (edge_mask.sum(), *entry_shape):
        return array[np.nonzero(edge_mask)[0]]
    if array.shape not in (entry_shape, (edge_mask.sum(), *entry_shape)):
        requirement = f"have shape {entry_shape}" if entry_shape else "be a scalar"
        raise ValueError(
            f"{name} must {requirement}, or have shape {(len(edge_mask), *entry_shape)} for each "
            f"axis, {(*edge_mask.shape, *entry_shape)} for each axis at each site, or "
            f"{(int(edge_mask.sum()), *entry_shape)} for each edge, but has shape {array.shape}."
        )
    return array


def parse_edges(edges: Any, num_sites: int | None, fields_shape: tuple[int, ...] = ()) -> EdgeList:
    """Parse pairs of site indices, or a NetworkX graph.

    `num_sites` defaults to `fields_shape[0]`, or else to the largest index plus one.
    """
    if hasattr(edges, "nodes"):
        if num_sites not in (None, len(edges)):
            raise ValueError(f"num_sites is {num_sites}, but the graph has {len(edges)} nodes.")
        _check_no_reciprocal_edges(edges)
        return parse_labeled_edges(list(edges.nodes), list(edges.edges()))
    if isinstance(edges, Mapping):
        raise TypeError(
            "edges must be pairs, but got a dict. Pass list(d) as the edges and list(d.values()) "
            "as the couplings, or use js.Ising.from_qubo or from_bqm, which have dimod's signs."
        )
    num_sites = fields_shape[0] if num_sites is None and fields_shape else num_sites
    edges = (
        list(edges) if isinstance(edges, Iterable) and not hasattr(edges, "__array__") else edges
    )
    if isinstance(edges, jax.core.Tracer):
        raise TypeError(
            "edges cannot be traced, because they determine the compiled program. Build the model "
            "outside jit, and replace its weights inside with model.with_params."
        )
    try:
        pairs = np.asarray(edges)
    except TypeError, ValueError:
        raise TypeError(f"edges must be pairs of site indices, but got {edges!r:.80}.") from None
    pairs = pairs if pairs.size else np.zeros((0, 2), np.int32)
    if pairs.shape[1:] != (2,):
        raise ValueError(f"edges must have shape (number of edges, 2), but has {pairs.shape}.")
    if pairs.dtype.kind not in "iuf" or not np.array_equal(pairs, np.floor(pairs)):
        raise TypeError(
            f"edges must hold integer site indices, but got {pairs.ravel()[:4].tolist()}…. "
            "For other labels, pass a NetworkX graph."
        )
    limit = MAX_SITES if num_sites is None else as_count(num_sites, "num_sites", maximum=MAX_SITES)
    if (out_of_range := np.flatnonzero((pairs < 0) | (pairs >= limit))).size:
        edge_index = out_of_range[0] // 2
        raise ValueError(
            f"Edge {edge_index} is {pairs[edge_index].tolist()}, but site indices must be from 0 "
            f"to {limit - 1:,}."
        )
    if num_sites is None and not len(pairs):
        raise ValueError("edges is empty. Pass num_sites, or fields with an entry for each site.")
    as_count(len(pairs), "The number of edges", minimum=0, maximum=MAX_EDGES)
    return EdgeList((int(pairs.max()) + 1 if num_sites is None else limit,), pairs.astype(np.int32))


def _check_no_reciprocal_edges(graph: Any) -> None:
    for first, second in graph.edges() if graph.is_directed() else ():
        if first != second and graph.has_edge(second, first):
            raise ValueError(
                f"The directed graph has both {(first, second)!r} and {(second, first)!r}, so that "
                "pair would count twice. Pass graph.to_undirected()."
            )


def parse_networkx(graph: Any, name: str) -> tuple[EdgeList, np.ndarray]:
    """Return a NetworkX graph's edges, and their attribute `name`, which defaults to 1.

    A directed graph is read as its adjacency matrix: a pair with both directions counts once.
    """
    parsed = parse_labeled_edges(list(graph.nodes), list(graph.edges()))
    weights = read_attribute(graph, "edge", name, "weight", 1.0)
    if not graph.is_directed():
        return parsed, weights
    pairs = list(graph.edges())
    totals: dict[tuple[Hashable, Hashable], float] = {}
    for pair, weight in zip(pairs, as_precise_floats(weights, name).tolist(), strict=True):
        totals[pair] = totals.get(pair, 0) + weight
    for pair, total in totals.items():
        reverse = totals.get(pair[::-1], total)
        if abs(total - reverse) > _SYMMETRY_TOLERANCE * abs(total):
            raise ValueError(
                f"Couplings are symmetric, but the directed graph's {name!r} is {total} for "
                f"{pair!r} and {reverse} for {pair[::-1]!r}. Pass an undirected graph."
            )
    has_reverse = np.array([pair[::-1] in totals for pair in pairs], bool)
    is_retained = ~has_reverse | (parsed.edges[:, 0] <= parsed.edges[:, 1])
    return parsed._replace(edges=parsed.edges[is_retained]), weights[is_retained]


def parse_labeled_edges(
    labels: Sequence[Hashable], pairs: Sequence[tuple[Hashable, Hashable]]
) -> EdgeList:
    """Return the edge list of label pairs, with sites indexed in the order of `labels`."""
    if not labels:
        raise ValueError("A model needs at least one site, but the graph, QUBO or BQM has none.")
    index_of_label = {label: site for site, label in enumerate(labels)}
    endpoints = np.fromiter((index_of_label[label] for pair in pairs for label in pair), np.int32)
    return EdgeList((len(labels),), endpoints.reshape(-1, 2), labels)


def read_attribute(
    graph: Any, kind: Literal["node", "edge"], name: str, default_name: str, default: float
) -> np.ndarray:
    """Return the attribute `name` of each node or edge of a NetworkX graph, or `default`.

    An attribute other than `default_name` must occur at least once.
    """
    view = graph.edges if kind == "edge" else graph.nodes
    values = [item[-1] for item in view(data=name)]
    if name != default_name and values and all(value is None for value in values):
        raise ValueError(f"No {kind} of the graph has the attribute {name!r}.")
    return np.array([default if value is None else value for value in values])


def parse_symmetric_matrix(matrix: Any, name: str) -> tuple[EdgeList, Array]:
    """Return the edges and weights whose sum is ½ sᵀ matrix s, for a dense or a SciPy matrix."""
    is_sparse, labels = hasattr(matrix, "tocsr"), None
    if is_pandas(matrix) and matrix.ndim == 2:
        rows, columns = map(list, matrix.axes)
        # A DataFrame that labels only one axis has pandas' default index on the other.
        if set(rows) == set(columns) or list(range(len(rows))) not in (rows, columns):
            matrix, labels = align_sites(matrix, rows, f"the columns of {name}"), rows
    matrix = matrix.tocsr() if is_sparse else as_precise_floats(matrix, name)
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1]:
        raise ValueError(f"{name} must be a square matrix, but has shape {matrix.shape}.")
    size = matrix.shape[0]
    xp = jnp if is_traced(matrix) else np
    if xp is np:
        matrix = matrix if is_sparse else np.asarray(matrix)
        is_nonzero = matrix != 0
        first, second = (is_nonzero + is_nonzero.T).nonzero()
        parsed = parse_edges(np.stack([first, second], axis=1)[first <= second], size)
    # Keep every pair as an edge if the matrix is traced, mostly nonzero, or all zero (as an initial
    # value for training).
    if xp is jnp or (not is_sparse and (parsed.is_dense or not len(parsed.edges))):
        has_diagonal = xp is jnp or matrix.diagonal().any()
        parsed = parse_edges(np.stack(np.triu_indices(size, int(not has_diagonal)), axis=1), size)

    first, second = parsed.edges.T
    upper, lower = (
        as_precise_floats(xp.ravel(matrix[rows, columns]) if len(rows) else [], name)
        for rows, columns in ((first, second), (second, first))
    )
    check_condition(xp.isfinite(upper) & xp.isfinite(lower), f"{name} holds NaN or an infinity.")
    tolerance = _SYMMETRY_TOLERANCE * (abs(upper) + xp.sum(abs(upper)) / max(len(upper), 1))
    is_symmetric = xp.all(abs(upper - lower) <= tolerance)
    check_condition(
        is_symmetric,
        f"{name} must be symmetric. If it lists each pair once, as a triangle, pass it plus its "
        "transpose; for a QUBO, use js.Ising.from_qubo.",
    )
    weights = (upper / 2 + lower / 2) / (1 + (first == second)).astype(upper.dtype)
    if xp is jnp:
        weights = fill_invalid(is_symmetric, weights)
    return parsed._replace(labels=labels), weights
