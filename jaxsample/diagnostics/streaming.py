"""Running sums for the statistics of a run, in memory that is independent of `num_draws`.

Each chain's draws are divided into a few *batches*, whose means and sums of squares determine all
the statistics. A batch is summed in short *blocks*, as offsets from the last draw of the previous
block. Blocks are merged with Kahan summation, so that float32 stays accurate in a long run. The
boundaries depend only on the draw index, so the sums are bitwise independent of chunking.

Checkpoints store the leaves of `StreamingSums` by position, so the field order must not change.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.core.pytree import PyTree, pytree_dataclass, select_tree, static
from jaxsample.core.validation import as_count, as_floats
from jaxsample.diagnostics.estimators import MIN_DRAWS
from jaxsample.diagnostics.histograms import MAX_BINS, BinCounts, as_bin_edges, map_histograms
from jaxsample.diagnostics.precision import count_excess_bits, subtract_origin
from jaxsample.numerics.kahan import KahanSum
from jaxsample.numerics.reductions import MAX_MATRIX_COLUMNS
from jaxsample.tracing.compilation import dispatch_by_platform, prevent_cpu_fusion
from jaxsample.tracing.fma_barrier import disable_fma_contraction

# In all chains together. Fewer batches make the ESS noisy; shorter ones miss long autocorrelation.
_MIN_BATCH_COUNT = 128
_BLOCK_SIZE = 512


def streaming(*, covariance: bool = False, histogram: Any = None, bins: int = 50) -> Streaming:
    """Build a `store` for `js.sample` that keeps statistics in `run.streamed`, and no draws.

    The N draws of all chains are divided into B batches of n_b draws with means x̄_b. Then

        mean = x̄,    variance = s² = Σ (x − x̄)² / (N − 1),
        ess_batch = N · min(s² / v, log₁₀ N),    v = Σ n_b (x̄_b − x̄)² / (B − 1),
        mcse = s / √ess_batch,

    and `split_rhat` is the R-hat of the chains' halves, without rank normalization. The run needs
    at least 4 draws.

    Args:
        covariance: Whether to also keep the covariance of every pair of scalars.
        histogram: The range `(low, high)` of a histogram of every scalar, or a dict of ranges for
            some of the variables.
        bins: The number of equal-width bins in each histogram.

    Returns:
        A value for the `store` argument of `js.sample`.

    Raises:
        ValueError: A range is not finite with low < high, or is too narrow for `bins` distinct
            edges in its dtype.

    Examples:
        >>> kernel = js.Gaussian.from_covariance(0, 1).gibbs()
        >>> streamed = js.sample(key, kernel, num_draws=1000, store=js.streaming()).streamed
        >>> bool(abs(streamed.mean) < 5 * streamed.mcse), streamed.covariance
        (True, None)
    """
    bins = as_count(bins, "bins", maximum=MAX_BINS)
    return Streaming(as_bin_edges(histogram, bins), bool(covariance), bins, ())


@pytree_dataclass
class RunningMoments:
    """One variable's sums: (chain, ...) for the open block, (chain, batch, ...) for batches."""

    origin: Array
    """The value from which the open block's offsets are measured."""
    offset_sum: Array
    squared_offset_sum: Array
    means: KahanSum
    squared_deviations: KahanSum
    """Their sum about each batch's mean."""
    dtype: np.dtype = static()
    """The dtype of the recorded values."""


class PooledSums(NamedTuple):
    """Sums over the chains of one device, with a leading axis of length 1."""

    offset_products: Array | None
    """The sum of the outer products of the open block's offsets."""
    deviation_products: KahanSum | None
    """The sum of the outer products of the deviations from each batch's mean."""
    bin_counts: PyTree


class StreamingSums(NamedTuple):
    """The accumulator of a streaming run."""

    moments: PyTree
    """A `RunningMoments` for each recorded variable."""
    pooled: PooledSums


@pytree_dataclass
class Streaming:
    """The result of `js.streaming`: which statistics to keep, and how to accumulate them."""

    ranges: PyTree
    """The histograms' bin edges: None, an array for all variables, or a dict of those."""
    has_covariance: bool = static()
    bins: int = static()
    batch_edges: tuple[int, ...] = static()
    """The index of the first draw of each batch, followed by `num_draws`."""

    def plan_batches(self, num_chains: int, num_draws: int) -> Streaming:
        """Return a copy with the `batch_edges` for a run of this size."""
        as_count(num_draws, "For streaming statistics, num_draws", minimum=MIN_DRAWS)
        batch_count = 2 * min(math.ceil(_MIN_BATCH_COUNT / 2 / num_chains), num_draws // 2)
        edges = tuple(index * num_draws // batch_count for index in range(batch_count + 1))
        return dataclasses.replace(self, batch_edges=edges)

    def init_sums(self, template: PyTree) -> StreamingSums:
        """Return the sums of no draws. `template` has the (chain, ...) shapes of one draw."""

        def init_moments(leaf: Array) -> RunningMoments:
            zeros = as_floats(jnp.zeros_like(leaf), "A recorded value")
            batch_count = len(self.batch_edges) - 1
            table = KahanSum.zeros_like(jnp.repeat(zeros[:, None], batch_count, axis=1))
            return RunningMoments(zeros, zeros, zeros, table, table, leaf.dtype)

        moments = jax.tree.map(init_moments, template)
        origins = _get_origins(moments)
        bin_counts = map_histograms(
            lambda _, leaf: BinCounts.create(leaf, self.bins), self.ranges, origins
        )
        if not self.has_covariance:
            return StreamingSums(moments, PooledSums(None, None, bin_counts))
        matrix = jnp.zeros_like(sum_masked_outer_products(origins, True))
        return StreamingSums(moments, PooledSums(matrix, KahanSum.zeros_like(matrix), bin_counts))

    def update_sums(
        self, sums: StreamingSums, rows: PyTree, first_draw: Array, length: Any, chain_mask: Array
    ) -> StreamingSums:
        """Return `sums` with more draws added.

        Args:
            sums: The sums of the draws before `first_draw`.
            rows: (draw, chain, ...) arrays.
            first_draw: The index in the run of `rows[0]`.
            length: The number of leading rows to add.
            chain_mask: False for the chains that only pad a device.
        """
        # Integers that the conversion could round are converted by `subtract_origin`.
        rows = jax.tree.map(
            lambda leaf: leaf if count_excess_bits(leaf.dtype) else as_floats(leaf, "draws"), rows
        )

        def add_block(carry: tuple[Array, StreamingSums]) -> tuple[Array, StreamingSums]:
            start, sums = carry
            block_start, block_stop = self._find_block_bounds(first_draw + start)
            stop = jnp.minimum(block_stop - first_draw, length)
            sums = self._add_rows(sums, rows, start, stop, chain_mask)

            def merge_block(_: Array, sums: StreamingSums) -> StreamingSums:
                last_draw = jax.tree.map(lambda leaf: leaf[stop - 1], rows)
                block_length = block_stop - block_start
                return self._merge_block(sums, block_start, block_length, last_draw, chain_mask)

            # A loop of 0 or 1 iterations updates the sums in place. `lax.cond` would copy them.
            is_complete = first_draw + stop == block_stop
            return stop, lax.fori_loop(0, is_complete.astype(jnp.int32), merge_block, sums)

        def add_blocks(sums: StreamingSums) -> StreamingSums:
            carry = jnp.int32(0), sums
            return lax.while_loop(lambda carry: carry[0] < length, add_block, carry)[1]

        return disable_fma_contraction(add_blocks)(sums)

    def finalize_sums(
        self, sums: StreamingSums, num_draws: Array, chain_mask: Array
    ) -> StreamingSums:
        """Return `sums` with the open block of an interrupted run merged into its batch."""
        block_start, _ = self._find_block_bounds(num_draws)
        origins = _get_origins(sums.moments)
        merged = self._merge_block(sums, block_start, num_draws - block_start, origins, chain_mask)
        has_open_block = (block_start < num_draws) & (num_draws < self.batch_edges[-1])
        return select_tree(has_open_block, merged, sums)

    def _find_batch_index(self, draw_index: Array) -> Array:
        return (jnp.array(self.batch_edges[1:-1], jnp.int32) <= draw_index).sum(dtype=jnp.int32)

    def _find_block_bounds(self, draw_index: Array) -> tuple[Array, Array]:
        """Return the start and stop of a draw's block. Draw 0, which has no origin, is a block."""
        batch_index = self._find_batch_index(draw_index)
        edges = jnp.array(self.batch_edges, jnp.int32)
        start = draw_index - (draw_index - edges[batch_index]) % _BLOCK_SIZE
        stop = start + jnp.minimum(edges[batch_index + 1] - start, _BLOCK_SIZE)
        return jnp.maximum(start, jnp.minimum(draw_index, 1)), jnp.where(draw_index == 0, 1, stop)

    def _add_rows(
        self, sums: StreamingSums, rows: PyTree, start: Array, stop: Array, chain_mask: Array
    ) -> StreamingSums:
        """Add `rows[start:stop]` to the open block, in order. The other rows add zero."""
        row_indices = jnp.arange(len(jax.tree.leaves(rows)[0]))
        row_mask = (start <= row_indices) & (row_indices < stop)

        def add_offset(moments: RunningMoments, offset: Array) -> RunningMoments:
            squared_sum = moments.squared_offset_sum + offset * offset
            return dataclasses.replace(
                moments, offset_sum=moments.offset_sum + offset, squared_offset_sum=squared_sum
            )

        def add_row(sums: StreamingSums, item: tuple[Array, PyTree]) -> tuple[StreamingSums, None]:
            is_included, row = item
            offsets = map_moments(
                lambda moments, x: jnp.where(is_included, subtract_origin(x, moments.origin), 0),
                sums.moments,
                row,
            )
            pooled = sums.pooled
            if pooled.offset_products is not None:
                products = pooled.offset_products + sum_masked_outer_products(offsets, chain_mask)
                pooled = pooled._replace(offset_products=products)
            return StreamingSums(map_moments(add_offset, sums.moments, offsets), pooled), None

        def scan_rows(unroll: bool) -> StreamingSums:
            return lax.scan(add_row, sums, (row_mask, rows), unroll=unroll)[0]

        moments, pooled = dispatch_by_platform(
            cpu=lambda: scan_rows(False), accelerator=lambda: scan_rows(not self.has_covariance)
        )
        bin_counts = map_histograms(
            lambda edges, leaf, counts: counts.add_rows(
                leaf, edges, row_mask[:, None] & chain_mask
            ),
            self.ranges,
            rows,
            pooled.bin_counts,
        )
        return StreamingSums(moments, pooled._replace(bin_counts=bin_counts))

    def _merge_block(
        self, sums: StreamingSums, start: Array, length: Array, last_draw: PyTree, chain_mask: Array
    ) -> StreamingSums:
        """Merge the open block into its batch, and open an empty one whose origin is `last_draw`.

        This is the pairwise update of Chan, Golub and LeVeque, in which delta is the block's mean
        minus the batch's.
        """
        batch_index = self._find_batch_index(start)
        previous_count = start - jnp.array(self.batch_edges, jnp.int32)[batch_index]

        def read_batch(table: KahanSum) -> KahanSum:
            return jax.tree.map(lambda leaf: leaf[:, batch_index], table)

        def write_batch(table: KahanSum, entry: KahanSum) -> KahanSum:
            entry = prevent_cpu_fusion(entry)
            return jax.tree.map(lambda leaf, new: leaf.at[:, batch_index].set(new), table, entry)

        def center_first_draw(moments: RunningMoments, draw: Array) -> RunningMoments:
            """Make draw 0 the origin of its block, since its offset from 0 may be rounded."""
            origin = draw.astype(moments.origin.dtype)
            return dataclasses.replace(
                moments,
                origin=jnp.where(start == 0, origin, moments.origin),
                offset_sum=jnp.where(start == 0, subtract_origin(draw, origin), moments.offset_sum),
            )

        def get_batch_mean(moments: RunningMoments) -> KahanSum:
            """An empty batch starts at the origin, so that its mean keeps the offsets' digits."""
            mean = read_batch(moments.means)
            return mean._replace(total=jnp.where(previous_count > 0, mean.total, moments.origin))

        def compute_delta(moments: RunningMoments) -> Array:
            mean = get_batch_mean(moments)
            return prevent_cpu_fusion(
                (moments.origin - mean.total) + (moments.offset_sum / length - mean.compensation)
            )

        def compute_increment(sum_of_squares: Array, square_of_sum: Array, delta2: Array) -> Array:
            """Return what the block adds to the batch's sum of squared deviations."""
            fraction = length.astype(square_of_sum.dtype) / (previous_count + length)
            within = jnp.where(length > 1, sum_of_squares - square_of_sum / length, 0)
            return within + jnp.where(previous_count > 0, delta2 * (previous_count * fraction), 0)

        def merge_moments(moments: RunningMoments, delta: Array, draw: Array) -> RunningMoments:
            mean = get_batch_mean(moments).add_term(
                delta * (length.astype(delta.dtype) / (previous_count + length))
            )
            squares = read_batch(moments.squared_deviations).add_term(
                compute_increment(moments.squared_offset_sum, moments.offset_sum**2, delta**2)
            )
            means = write_batch(moments.means, mean)
            squares = write_batch(moments.squared_deviations, squares)
            zeros = jnp.zeros_like(delta)
            origin = draw.astype(delta.dtype)
            return RunningMoments(origin, zeros, zeros, means, squares, moments.dtype)

        moments = map_moments(center_first_draw, sums.moments, last_draw)
        deltas = map_moments(compute_delta, moments)
        offset_products, deviation_products, bin_counts = sums.pooled
        if offset_products is not None and deviation_products is not None:
            offset_sums = map_moments(lambda moments: moments.offset_sum, moments)
            squares = (sum_masked_outer_products(x, chain_mask) for x in (offset_sums, deltas))
            offset_products, deviation_products = (
                jnp.zeros_like(offset_products),
                deviation_products.add_term(compute_increment(offset_products, *squares)),
            )
        return StreamingSums(
            map_moments(merge_moments, moments, deltas, last_draw),
            PooledSums(offset_products, deviation_products, bin_counts),
        )


def sum_masked_outer_products(tree: PyTree, mask: Any) -> Array:
    """Return Σ x xᵀ as (1, scalar, scalar), over the first-axis entries where `mask` is True."""
    masked = select_tree(mask, tree, jax.tree.map(lambda _: 0, tree))
    matrices = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(masked)]
    if sum(matrix.shape[1] for matrix in matrices) > MAX_MATRIX_COLUMNS:
        matrix = jnp.concatenate(matrices, axis=1)
        return (matrix.T @ matrix)[None]
    columns = prevent_cpu_fusion([column for matrix in matrices for column in matrix.T])
    sums = {
        (i, j): (x * y).sum() for i, x in enumerate(columns) for j, y in enumerate(columns[: i + 1])
    }
    indices = range(len(columns))
    return jnp.array([[[sums[max(i, j), min(i, j)] for j in indices] for i in indices]])


def map_moments(function: Any, moments: PyTree, *others: PyTree) -> PyTree:
    """Like `jax.tree.map`, with each `RunningMoments` as a leaf."""
    return jax.tree.map(
        function, moments, *others, is_leaf=lambda node: isinstance(node, RunningMoments)
    )


def _get_origins(moments: PyTree) -> PyTree:
    return map_moments(lambda variable: variable.origin, moments)


def redistribute_pooled_sums(pooled: PooledSums, device_count: int) -> PooledSums:
    """Return host sums from any number of devices with a leading axis of `device_count`."""

    def redistribute_leaf(leaf: np.ndarray) -> np.ndarray:
        groups = (leaf[index::device_count] for index in range(device_count))
        return np.stack([group.sum(axis=0, dtype=leaf.dtype) for group in groups])

    return jax.tree.map(redistribute_leaf, pooled)
