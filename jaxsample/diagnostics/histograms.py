"""Streaming histograms whose counts are exact beyond 2³², without 64-bit integers."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.errors import check_condition
from jaxsample.core.pytree import PyTree, format_tree, pytree_dataclass
from jaxsample.core.sharding import to_host
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import as_floats
from jaxsample.diagnostics.precision import count_excess_bits, subtract_origin
from jaxsample.tracing.compilation import prevent_cpu_fusion

MAX_BINS = 2**16
# The low word has spare bits, so that it can be summed over thousands of devices.
_LOW_BITS = 16


class BinCounts(NamedTuple):
    """Counts high · 2¹⁶ + low, shaped (device, ..., bin), with an underflow and an overflow bin."""

    high: Array
    low: Array

    @staticmethod
    def create(template: Array, bins: int) -> BinCounts:
        """Return zero counts for the variable of which `template` is a (chain, ...) draw."""
        zeros = jnp.zeros((1, *template.shape[1:], bins + 2), jnp.uint32)
        return BinCounts(zeros, zeros)

    def add_rows(self, rows: Array, edges: Array, mask: Array) -> BinCounts:
        """Count the non-NaN (draw, chain, ...) `rows` where the (draw, chain) `mask` is True."""
        bins, shape, (low, high) = len(edges) - 1, rows.shape[2:], (edges[0], edges[-1])
        # Rounding can move a value across an edge, so arithmetic only selects the edge to compare.
        position = subtract_origin(rows, low) * bins / (high - low)
        edge_index = jnp.clip(jnp.rint(position), 0, bins).astype(jnp.int32)
        edge = prevent_cpu_fusion(edges.at[prevent_cpu_fusion(edge_index)].get(mode="clip"))
        if count_excess_bits(rows.dtype):
            is_above = (subtract_origin(rows, edge) >= 0) & (subtract_origin(rows, high) != 0)
        else:
            is_above = (rows >= edge) & (rows != high)
        bin_index = edge_index + is_above
        scalar_index = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        flat_index = bin_index + (bins + 2) * scalar_index
        is_counted = jnp.expand_dims(mask, range(2, rows.ndim)) & ~jnp.isnan(rows)
        flat_index = prevent_cpu_fusion(jnp.where(is_counted, flat_index, self.low.size).ravel())
        counts = self.low.ravel().at[flat_index].add(1, mode="drop", wrap_negative_indices=False)
        counts = counts.reshape(self.low.shape)
        return BinCounts(self.high + (counts >> _LOW_BITS), counts & 2**_LOW_BITS - 1)


@pytree_dataclass
class Histogram:
    """The histogram of each scalar of one variable, over all chains and draws.

    Counts are NumPy int64 arrays. NaN is not counted.

    Attributes:
        edges: The `bins + 1` edges. As in NumPy, a bin includes its lower edge, and the last bin
            also its upper edge.
        bin_counts: The internal representation of the counts.

    Examples:
        >>> store = js.streaming(histogram=(-1, 1), bins=4)
        >>> kernel = js.Gaussian.from_covariance(0, 1).gibbs()
        >>> histogram = js.sample(key, kernel, num_draws=100, store=store).streamed.histogram
        >>> histogram.counts.shape, int(histogram.below + histogram.counts.sum() + histogram.above)
        ((4,), 400)
    """

    edges: Array
    bin_counts: BinCounts

    @property
    def counts(self) -> np.ndarray:
        """The number of draws in each bin, with the variable's shape and a last axis of bins."""
        return self._combine_words()[..., 1:-1]

    @property
    def below(self) -> np.ndarray:
        """The number of draws below the first edge, with the variable's shape."""
        return self._combine_words()[..., 0]

    @property
    def above(self) -> np.ndarray:
        """The number of draws above the last edge, with the variable's shape."""
        return self._combine_words()[..., -1]

    def _combine_words(self) -> np.ndarray:
        high, low = (word.astype(np.int64) for word in to_host(self.bin_counts))
        return (high << _LOW_BITS) + low

    def __repr__(self) -> str:
        return f"Histogram(bins={self.edges.shape[-1] - 1})"


def as_bin_edges(histogram: Any, bins: int) -> PyTree:
    """Convert the `histogram` argument to None, an array of bin edges, or a dict of those."""
    if isinstance(histogram, Mapping):
        return {name: as_bin_edges(bounds, bins) for name, bounds in histogram.items()}
    if histogram is None:
        return None
    bounds = as_floats(histogram, "histogram")
    if bounds.shape != (2,):
        raise ValueError(
            f"histogram must be (low, high), or a dict of those, but got {histogram!r:.80}."
        )
    width = bounds[1] - bounds[0]
    check_condition(
        (width > 0) & (width < math.inf),
        "histogram must be finite (low, high) with low < high, but high - low is {value}.",
        width,
    )
    if is_traced(bounds):
        return jnp.linspace(bounds[0], bounds[1], bins + 1)
    low, high = np.asarray(histogram, np.float64)
    edges = np.linspace(low, high, bins + 1).astype(bounds.dtype)
    check_condition(
        np.diff(edges) > 0,
        f"histogram={histogram!r:.80} is too narrow for {bins} distinct bins in {edges.dtype}. "
        "Use fewer bins, center the variable with record=, or enable jax_enable_x64.",
    )
    return edges


def map_histograms(
    function: Callable[..., Any], bin_edges: PyTree, tree: PyTree, *others: PyTree
) -> PyTree:
    """Return `function(edges, leaf, *others)` for each leaf of `tree` that has `bin_edges`."""
    if bin_edges is None:
        return None
    if not isinstance(bin_edges, dict):
        return jax.tree.map(lambda *leaves: function(bin_edges, *leaves), tree, *others)
    if not isinstance(tree, dict) or not set(bin_edges) <= set(tree):
        raise ValueError(
            f"histogram has the keys {list(bin_edges)}, but the recorded values are "
            f"{format_tree(tree)}. Use only their keys."
        )
    return {
        name: map_histograms(function, edges, tree[name], *(other[name] for other in others))
        for name, edges in bin_edges.items()
    }
