"""Sweep counts, and their division into batches whose size depends on the platform."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxsample.core.pytree import PyTree
from jaxsample.tracing.costs import COST_PER_SECOND


class SweepCounts(NamedTuple):
    """The length of a run: `burn_in` sweeps, then `thin` sweeps for each of `num_draws` draws."""

    burn_in: int
    num_draws: int
    thin: int

    @property
    def total(self) -> int:
        """The number of sweeps."""
        return self.burn_in + self.num_draws * self.thin

    def count_draws(self, sweep_count: Any) -> Any:
        """Return the number of draws stored after `sweep_count` sweeps, which may be traced."""
        return (sweep_count > self.burn_in) * (sweep_count - self.burn_in) // self.thin

    def count_unstored_sweeps(self, sweep_count: int) -> int:
        """Return how many of `sweep_count` sweeps follow both burn-in and the last stored draw."""
        return max(sweep_count - self.burn_in, 0) % self.thin

    def get_segment(self, sweep_count: int, max_draws: int) -> SweepCounts:
        """Return the counts of the segment that starts after `sweep_count` sweeps."""
        if unstored_count := self.count_unstored_sweeps(sweep_count):
            return SweepCounts(0, 1, self.thin - unstored_count)
        num_draws = min(self.num_draws - self.count_draws(sweep_count), max_draws)
        return SweepCounts(max(self.burn_in - sweep_count, 0), num_draws, self.thin)


class SweepRange(NamedTuple):
    """The half-open range of sweeps [begin, end). Both bounds may be traced."""

    begin: Any
    end: Any

    def clip_to(self, offset: Any, length: int) -> SweepRange:
        """Return the intersection with [offset, offset + length), relative to `offset`."""
        return SweepRange(*(jnp.clip(bound - offset, 0, length) for bound in self))

    def to_units(self, unit_size: int) -> SweepRange:
        """Return the range of the groups of `unit_size` sweeps that begin in this range."""
        return SweepRange(*(-(-bound // unit_size) for bound in self))


class Batch(NamedTuple):
    """Consecutive steps whose noise is generated together. A step is a sweep or a draw."""

    start: Array
    step_indices: Array
    """The index of each step within the schedule."""
    length: Array | int
    """The number of steps that take effect. A Python int if all do."""


class BatchSchedule(NamedTuple):
    """Batches of equal `size`, so that one loop body runs them all.

    The first `short_count` batches discard their last step.
    """

    batch_count: int
    size: int
    short_count: int

    def fold(
        self,
        run_batch: Callable[[PyTree, Batch], PyTree],
        carry: PyTree,
        step_range: SweepRange | None,
    ) -> PyTree:
        """Fold `run_batch` over all batches, or over those that begin in `step_range`."""

        def body(index: Array, carry: PyTree) -> PyTree:
            start = self._get_start(index)
            length = self.size - (index < self.short_count) if self.short_count else self.size
            return run_batch(
                carry, Batch(start, start + jnp.arange(self.size, dtype=jnp.int32), length)
            )

        if step_range:
            lower, upper = map(self._count_batches_before, step_range)
            return lax.fori_loop(lower, upper, body, carry)
        return lax.fori_loop(np.int32(0), np.int32(self.batch_count), body, carry)

    def round_up(self, step: Array) -> Array:
        """Return the first batch boundary at or after `step`."""
        return self._get_start(self._count_batches_before(step))

    def _get_start(self, index: Array) -> Array:
        return index * self.size - jnp.minimum(index, self.short_count)

    def _count_batches_before(self, step: Array) -> Array:
        short_steps = jnp.minimum(step, self.short_count * (self.size - 1))
        return -(-short_steps // max(self.size - 1, 1)) - (short_steps - step) // self.size


class BatchingPolicy(NamedTuple):
    """A platform's limits on the size of a batch, and its loop options."""

    max_sweeps: int
    max_bytes: int
    max_cost: int
    """Bounds the latency of Ctrl-C, since a chunk ends only at a batch boundary."""
    unroll: bool
    chain_padding: int

    def get_max_batch_size(self, bytes_per_sweep: int, cost_per_sweep: int) -> int:
        """Return the largest number of sweeps within all limits, and at least 1."""
        limits = self.max_bytes // max(bytes_per_sweep, 1), self.max_cost // max(cost_per_sweep, 1)
        return max(1, min(self.max_sweeps, *limits))

    def make_schedule(self, step_count: int, max_size: int) -> BatchSchedule:
        """Divide `step_count` steps into batches of at most `max_size`."""
        if not self.unroll:  # Smaller batches are faster than masking the last step of short ones.
            max_size = find_even_size(step_count, max_size)
        batch_count = math.ceil(step_count / max_size)
        size = math.ceil(step_count / batch_count)
        return BatchSchedule(batch_count, size, batch_count * size - step_count)

    def pad_chains(self, row: ShapeDtypeStruct) -> ShapeDtypeStruct:
        """Pad a chain axis that is a multiple of 256: its transpose causes cache conflicts."""
        num_chains, *rest = row.shape
        padding = self.chain_padding if num_chains % 256 == 0 else 0
        return ShapeDtypeStruct((num_chains + padding, *rest), row.dtype)


def find_even_size(total: int, max_size: int) -> int:
    """Return the largest divisor of `total` in (max_size / 2, max_size], or else `max_size`."""
    divisors = [size for size in range(1, math.isqrt(total) + 1) if total % size == 0]
    divisors += [total // size for size in divisors]
    return max((size for size in divisors if max_size // 2 < size <= max_size), default=max_size)


# On a CPU a batch must fit in the cache. On an accelerator, unrolling reduces kernel launches.
CPU_POLICY = BatchingPolicy(
    max_sweeps=128, max_bytes=2**22, max_cost=COST_PER_SECOND // 16, unroll=False, chain_padding=16
)
ACCELERATOR_POLICY = BatchingPolicy(
    max_sweeps=50, max_bytes=2**27, max_cost=4 * COST_PER_SECOND, unroll=True, chain_padding=0
)
