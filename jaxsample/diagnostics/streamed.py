"""The statistics of a streaming run, computed from the running sums of all chains."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample.core.errors import fill_invalid
from jaxsample.core.pytree import PyTree, format_tree, pytree_dataclass
from jaxsample.core.sharding import to_host
from jaxsample.diagnostics.estimators import MIN_DRAWS, compute_rhat_from_moments
from jaxsample.diagnostics.histograms import BinCounts, Histogram, map_histograms
from jaxsample.diagnostics.outliers import ChainStatistics, SegmentMoments
from jaxsample.diagnostics.precision import detect_quantization, select_origin
from jaxsample.diagnostics.problems import DegeneracyFlags
from jaxsample.diagnostics.streaming import (
    RunningMoments,
    Streaming,
    StreamingSums,
    map_moments,
    sum_masked_outer_products,
)
from jaxsample.diagnostics.table import Summary, VariableStatistics, build_summary

# XLA flushes squares below the smallest normal float to zero. That is negligible only for a
# variance that is this many times larger.
_UNDERFLOW_MARGIN = 1e4


class StreamedRow(NamedTuple):
    """One scalar's row in the summary of a streaming run.

    Attributes:
        mean: The mean over all chains and draws.
        sd: The standard deviation.
        mcse: The Monte Carlo standard error of the mean.
        ess_batch: The batch-means effective sample size.
        split_rhat: Split R-hat, without rank normalization.
    """

    mean: float
    sd: float
    mcse: float
    ess_batch: float
    split_rhat: float


@pytree_dataclass
class Streamed:
    """`run.streamed`: statistics over all chains and draws. `js.streaming` has their formulas.

    The first five attributes have the structure and shapes of one draw of one chain. If the run
    failed under `jit`, the statistics are NaN and the histograms are empty.

    Attributes:
        mean: The sample mean.
        variance: The unbiased sample variance.
        mcse: The Monte Carlo standard error of the mean.
        ess_batch: The batch-means effective sample size.
        split_rhat: Classical split R-hat. Without ranks, it compares only the halves' means.
        covariance: A (scalar, scalar) matrix in the order of the summary's rows, or None unless
            `js.streaming` was given `covariance=True`.
        histogram: A `Histogram` for each variable that `js.streaming` has a range for, or None.
        num_draws: The number of draws in each chain.
        summary_inputs: The internal inputs of `summary`, one for each leaf of `mean`.

    Examples:
        >>> kernel = js.Gaussian.from_covariance(0, 1).gibbs()
        >>> streamed = js.sample(key, kernel, num_draws=1000, store=js.streaming()).streamed
        >>> round(float(streamed.variance)), streamed.summary()["x"]._fields
        (1, ('mean', 'sd', 'mcse', 'ess_batch', 'split_rhat'))
    """

    mean: PyTree
    variance: PyTree
    mcse: PyTree
    ess_batch: PyTree
    split_rhat: PyTree
    covariance: Array | None
    histogram: PyTree
    num_draws: Array
    summary_inputs: tuple[VariableStatistics, ...]

    def summary(self) -> Summary:
        """Tabulate the statistics, and check them as `js.diagnostics.summary` does.

        Returns:
            A `Summary` whose rows have `mean`, `sd`, `mcse`, `ess_batch` and `split_rhat`.

        Raises:
            ValueError: The run was interrupted before its fourth draw.
        """
        if self.num_draws < MIN_DRAWS:
            raise ValueError(f"A summary needs {MIN_DRAWS} draws, but there are {self.num_draws}.")
        paths = [path for path, _ in jax.tree.leaves_with_path(self.mean)]
        return build_summary(StreamedRow, paths, to_host(self.summary_inputs))

    def __repr__(self) -> str:
        return f"Streamed(mean={format_tree(self.mean):.300}, …)"


def compute_streamed_statistics(
    streaming: Streaming, sums: StreamingSums, num_draws: Array, ok: Array
) -> Streamed:
    """Return the statistics of finalized sums. They are NaN if `ok` is False."""
    batch_edges = jnp.array(streaming.batch_edges, jnp.int32)
    lengths = jnp.diff(jnp.minimum(batch_edges, num_draws))
    tables = map_moments(lambda moments: _BatchTable(moments, lengths), sums.moments)

    def map_tables(method: Callable[[_BatchTable], Array]) -> PyTree:
        return jax.tree.map(method, tables)

    statistics = {
        "mean": map_tables(_BatchTable.compute_mean),
        "variance": map_tables(_BatchTable.compute_variance),
        "mcse": map_tables(_BatchTable.compute_mcse),
        "ess_batch": map_tables(_BatchTable.compute_ess),
        "split_rhat": map_tables(_BatchTable.compute_split_rhat),
        "covariance": None,
    }
    if (within := sums.pooled.deviation_products) is not None:
        deviations = map_tables(_BatchTable.compute_weighted_deviations)
        between = sum_masked_outer_products(deviations, True)[0]
        total = (within.total + within.compensation).sum(axis=0) + between
        statistics["covariance"] = total / (jax.tree.leaves(tables)[0].draw_count - 1)

    def build_histogram(bin_edges: Array, _: Array, counts: BinCounts) -> Histogram:
        return Histogram(bin_edges, BinCounts(*(ok * x.sum(axis=0, dtype=x.dtype) for x in counts)))

    histograms = map_histograms(
        build_histogram, streaming.ranges, statistics["mean"], sums.pooled.bin_counts
    )
    statistics["summary_inputs"] = tuple(
        table.compute_summary_inputs() for table in jax.tree.leaves(tables)
    )
    return Streamed(**fill_invalid(ok, statistics), histogram=histograms, num_draws=num_draws)


class _BatchTable:
    """One variable's (chain, batch, ...) moments. An interrupted run has empty batches."""

    def __init__(self, moments: RunningMoments, lengths: Array) -> None:
        means, squares = moments.means, moments.squared_deviations
        self.squares = squares.total + squares.compensation
        variable_axes = range(1, self.squares.ndim - 1)
        self.lengths = jnp.expand_dims(lengths, variable_axes).astype(means.total.dtype)
        self.draw_count = len(self.squares) * self.lengths.sum()
        self.nonempty_count = (lengths > 0).sum()
        self.dtype, self.origin = moments.dtype, select_origin(means.total[:, 0])
        self.offsets = jnp.where(
            self.lengths > 0, (means.total - self.origin) + means.compensation, 0
        )
        self.mean_offset = _sum_batches(self.lengths * self.offsets) / self.draw_count
        self.deviations = jnp.where(self.lengths > 0, self.offsets - self.mean_offset, 0)
        self.between_squares = _sum_batches(self.lengths * self.deviations**2)

    def compute_weighted_deviations(self) -> Array:
        return jax.lax.collapse(self.lengths**0.5 * self.deviations, 0, 2)

    def compute_mean(self) -> Array:
        return self.origin + self.mean_offset

    def compute_variance(self) -> Array:
        return (_sum_batches(self.squares) + self.between_squares) / (self.draw_count - 1)

    def compute_ess(self) -> Array:
        asymptotic_variance = self.between_squares / (len(self.squares) * self.nonempty_count - 1)
        ratio = self.compute_variance() / asymptotic_variance
        ratio = jnp.minimum(ratio, jnp.log10(self.draw_count))
        return jnp.where(self._has_varying_chain(), self.draw_count * ratio, jnp.nan)

    def compute_mcse(self) -> Array:
        return jnp.sqrt(self.compute_variance() / self.compute_ess())

    def compute_split_rhat(self) -> Array:
        batch_indices = jnp.arange(len(self.lengths)).reshape(self.lengths.shape)
        is_first_half = batch_indices < self.nonempty_count // 2
        half_moments = map(self._compute_chain_moments, (is_first_half, ~is_first_half))
        split_moments = map(jnp.concatenate, zip(*half_moments, strict=True))
        length = self.lengths.sum()
        # After an interruption, there may be no batch edge near the middle.
        is_balanced = abs((is_first_half * self.lengths).sum() / length - 0.5) < 0.25
        split = compute_rhat_from_moments(length / 2, *split_moments)
        unsplit = compute_rhat_from_moments(length, *self._compute_chain_moments(True))
        return jnp.where(self._has_varying_chain(), jnp.where(is_balanced, split, unsplit), jnp.nan)

    def compute_summary_inputs(self) -> VariableStatistics:
        sds = jnp.sqrt(jnp.maximum(self.squares, 0) / jnp.maximum(self.lengths - 1, 1))
        lengths = jnp.broadcast_to(self.lengths, sds.shape[1:])
        chains = ChainStatistics(lengths, SegmentMoments(self.offsets, sds))

        variance = self.compute_variance()
        is_constant = (variance == 0) & (self.offsets == 0).all(axis=(0, 1))
        min_variance = _UNDERFLOW_MARGIN * jnp.finfo(variance.dtype).tiny
        is_in_range = is_constant | ((variance > min_variance) & (variance < jnp.inf))
        flags = DegeneracyFlags(
            is_finite=jnp.isfinite(self.mean_offset),
            is_constant=is_constant,
            is_every_chain_constant=~self._has_varying_chain(),
            is_quantized=detect_quantization(self.origin + self.offsets, sds, self.dtype),
            is_variance_out_of_range=~is_in_range,
        )
        columns = (
            self.mean_offset,
            jnp.sqrt(variance),
            self.compute_mcse(),
            self.compute_ess(),
            self.compute_split_rhat(),
        )
        return VariableStatistics(self.origin, columns, flags, chains)

    def _compute_chain_moments(self, batch_mask: Array | bool) -> tuple[Array, Array]:
        """Return each chain's mean deviation and variance over the batches in `batch_mask`."""
        lengths = batch_mask * self.lengths
        means = (lengths * self.deviations).sum(axis=1) / lengths.sum()
        squares = batch_mask * self.squares + lengths * (self.deviations - means[:, None]) ** 2
        return means, squares.sum(axis=1) / (lengths.sum() - 1)

    def _has_varying_chain(self) -> Array:
        has_new_mean = (self.lengths > 0) & (self.deviations != self.deviations[:, :1])
        return ((self.squares > 0) | has_new_mean).any(axis=(0, 1))


def _sum_batches(table: Array) -> Array:
    return table.sum(axis=1).sum(axis=0)
