"""The device loop that runs every kernel.

Sweeps run in batches. A batch generates all its noise at once, scans over it, and writes its draws
directly into the (chain, draw, ...) output buffers, so the draws are never stored twice.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.pytree import PyTree, count_tree_bytes, select_tree
from jaxsample.kernel import Kernel
from jaxsample.numerics.indexing import write_slice
from jaxsample.random.streams import Stream
from jaxsample.sampling.batching import (
    ACCELERATOR_POLICY,
    CPU_POLICY,
    Batch,
    BatchingPolicy,
    BatchSchedule,
    SweepCounts,
    SweepRange,
)
from jaxsample.tracing.compilation import dispatch_by_platform, jit_entry_point
from jaxsample.tracing.costs import estimate_cost
from jaxsample.tracing.fma_barrier import disable_fma_contraction
from jaxsample.tracing.hoisting import split_sweep

type StepFunction = Callable[[PyTree, PyTree], PyTree]
"""(noise, state) -> state."""
type RecordFunction = Callable[[PyTree], PyTree]
"""state -> one draw of every chain."""
type StoreFunction = Callable[[PyTree, PyTree, Array, Any, PyTree], PyTree]
"""(output, rows of draws, index of the first row, number of valid rows, state) -> output."""

# Above these limits, unrolling costs more compile time than it saves in kernel launches.
_MAX_UNROLLED_OPERATIONS = 200
_MAX_UNROLLED_BYTES_PER_CHAIN = 256


def add_sweep_count(count: Array, increment: Any) -> Array:
    """Add to a 64-bit count of (high, low) words. One fast chain exceeds 2³² sweeps in minutes."""
    low = count[1] + jnp.asarray(increment).astype(jnp.uint32)
    return jnp.stack([count[0] + (low < count[1]), low])


def get_sweep_stream(stream: Stream, count: Array) -> Stream:
    """Return the stream of the sweep whose 64-bit index is `count`."""
    return stream.fold_in(count[0]).fold_in(count[1])


@jit_entry_point
def _run_sweep(kernel: Kernel, stream: Stream, chain_indices: Array, state: PyTree) -> PyTree:
    """Jitted so that the kernel is traced once for all the stages and segments of a run."""
    return kernel.step(stream, chain_indices, state)


@dataclasses.dataclass(frozen=True)
class ChainDriver:
    """Runs the chains of one device."""

    kernel: Kernel
    stream: Stream
    chain_indices: Array
    initial_sweep_count: Array
    record: RecordFunction
    store: StoreFunction

    def run(
        self, state: PyTree, output: PyTree, counts: SweepCounts, sweep_range: SweepRange | None
    ) -> tuple[PyTree, PyTree, Any]:
        """Run all sweeps, or the batches that begin in `sweep_range`.

        Return the state, the output, and the number of completed sweeps.
        """
        burn_in, num_draws, thin = counts
        burn_in_kernel = self.kernel.warming_up() if burn_in else self.kernel
        make_burn_in_loop = make_draw_loop = self._make_loop_factory(burn_in_kernel, state)
        if num_draws and burn_in_kernel is not self.kernel:
            make_draw_loop = self._make_loop_factory(self.kernel, state)

        def run_with_policy(
            policy: BatchingPolicy, state: PyTree, output: PyTree
        ) -> tuple[PyTree, PyTree, Any]:
            sweep_count = sweep_range and jnp.int32(0)
            if burn_in:
                phase_range = sweep_range and sweep_range.clip_to(0, burn_in)
                state, sweep_count = make_burn_in_loop(policy).run_sweeps(
                    state, jnp.int32(0), burn_in, phase_range
                )
            if num_draws:
                phase_range = sweep_range and sweep_range.clip_to(burn_in, num_draws * thin)
                state, output, phase_count = make_draw_loop(policy).collect_draws(
                    state, output, counts, phase_range
                )
                sweep_count = sweep_range and sweep_count + phase_count
            return state, output, sweep_count

        state, output, sweep_count = dispatch_by_platform(
            state,
            output,
            cpu=functools.partial(run_with_policy, CPU_POLICY),
            accelerator=functools.partial(run_with_policy, ACCELERATOR_POLICY),
        )
        return state, output, sweep_count if sweep_range else counts.total

    def estimate_cost(self, state: PyTree, counts: SweepCounts) -> int:
        """Return the estimated cost of all sweeps and of recording all draws."""
        kernel = self.kernel if counts.num_draws else self.kernel.warming_up()
        sweep = functools.partial(_run_sweep, kernel, self.stream, self.chain_indices)
        sweep_cost = estimate_cost(sweep, state)
        record_cost = counts.num_draws and estimate_cost(self.record, state)
        return counts.total * sweep_cost + counts.num_draws * record_cost

    def _make_loop_factory(
        self, kernel: Kernel, state: PyTree
    ) -> Callable[[BatchingPolicy], _BatchLoop]:
        sweep = disable_fma_contraction(
            lambda stream, state: _run_sweep(kernel, stream, self.chain_indices, state)
        )
        split, num_chains = split_sweep(sweep, self.stream, state), len(self.chain_indices)

        def compute_noise(sweep_index: Array) -> PyTree:
            count = add_sweep_count(self.initial_sweep_count, sweep_index)
            return split.compute_noise(get_sweep_stream(self.stream, count))

        # Jitted so that each function is traced once for all loops and platforms.
        make_loop = functools.partial(
            _BatchLoop,
            compute_noise=jax.jit(compute_noise),
            step=jax.jit(split.update_state),
            record=jax.jit(disable_fma_contraction(self.record)),
            store=jax.jit(self.store),
            noise_bytes=split.noise_bytes,
            sweep_cost=split.cost,
            num_chains=num_chains,
        )
        can_unroll = (
            count_tree_bytes(state) <= _MAX_UNROLLED_BYTES_PER_CHAIN * num_chains
            and split.update_operation_count <= _MAX_UNROLLED_OPERATIONS
        )

        def make_loop_for_policy(policy: BatchingPolicy) -> _BatchLoop:
            if split.has_effects:  # The discarded step of a short batch would have effects too.
                policy = policy._replace(max_sweeps=1)
            return make_loop(policy=policy._replace(unroll=policy.unroll and can_unroll))

        return make_loop_for_policy


@dataclasses.dataclass(frozen=True)
class _BatchLoop:
    """The batched loops of one kernel under one policy."""

    compute_noise: Callable[[Array], PyTree]
    step: StepFunction
    record: RecordFunction
    store: StoreFunction
    noise_bytes: int
    sweep_cost: int
    policy: BatchingPolicy
    num_chains: int

    def run_sweeps(
        self, state: PyTree, first_sweep: Array, num_sweeps: int, sweep_range: SweepRange | None
    ) -> tuple[PyTree, Any]:
        """Run sweeps without recording. Return the state, and `sweep_range.end` rounded up."""
        schedule = self._make_sweep_schedule(num_sweeps)

        def run_batch(state: PyTree, batch: Batch) -> PyTree:
            noise = jax.vmap(self.compute_noise)(first_sweep + batch.step_indices)
            return self._scan_batch(self.step, lambda _: None, state, None, noise, batch)[0]

        state = schedule.fold(run_batch, state, sweep_range)
        return state, sweep_range and schedule.round_up(sweep_range.end)

    def collect_draws(
        self, state: PyTree, output: PyTree, counts: SweepCounts, sweep_range: SweepRange | None
    ) -> tuple[PyTree, PyTree, Any]:
        """Run `thin` sweeps for each draw and store it. `sweep_range` starts after burn-in."""
        first_sweep, num_draws, thin = counts
        one_draw = jax.eval_shape(self.record, state)
        max_sweeps = self.policy.get_max_batch_size(
            self.noise_bytes + count_tree_bytes(one_draw) // thin,
            self.sweep_cost + estimate_cost(self.record, state) // thin,
        )
        if max_sweeps < thin or max_sweeps == 1:
            return self._collect_single_draws(state, output, counts, sweep_range)
        # A batch holds about four arrays the size of its draws. Keep their sum below the output.
        max_draws = max(min(max_sweeps // thin, num_draws // 5), 1)
        schedule = self.policy.make_schedule(num_draws, max_draws)

        def compute_draw_noise(sweep_index: Array) -> PyTree:
            return jax.vmap(self.compute_noise)(sweep_index + jnp.arange(thin))

        def run_draw(draw_noise: PyTree, state: PyTree) -> PyTree:
            return lax.scan(
                lambda state, noise: (self.step(noise, state), None),
                state,
                draw_noise,
                length=thin,
                unroll=self.policy.unroll,
            )[0]

        def run_batch(carry: Any, batch: Batch) -> Any:
            state, rows, output = carry
            noise = jax.vmap(compute_draw_noise)(first_sweep + thin * batch.step_indices)
            state, rows = self._scan_batch(run_draw, self.record, state, rows, noise, batch)
            unpadded_rows = jax.tree.map(lambda leaf: leaf[:, : self.num_chains], rows)
            return state, rows, self.store(output, unpadded_rows, batch.start, batch.length, state)

        padded_draw = jax.tree.map(self.policy.pad_chains, one_draw)
        rows = allocate_buffers(padded_draw, schedule.size, axis=0)
        draw_range = sweep_range and sweep_range.to_units(thin)
        state, _, output = schedule.fold(run_batch, (state, rows, output), draw_range)
        return state, output, draw_range and thin * schedule.round_up(draw_range.end)

    def _collect_single_draws(
        self, state: PyTree, output: PyTree, counts: SweepCounts, sweep_range: SweepRange | None
    ) -> tuple[PyTree, PyTree, Any]:
        """Run the sweeps of each draw in separate batches. `sweep_range` may end within a draw."""
        first_sweep, num_draws, thin = counts
        end: Any = sweep_range and (
            sweep_range.end // thin * thin
            + self._make_sweep_schedule(thin).round_up(sweep_range.end % thin)
        )

        def run_draw(carry: Any, batch: Batch) -> Any:
            (state, output), offset = carry, thin * batch.start
            local_range = sweep_range.clip_to(offset, thin) if sweep_range and thin > 1 else None
            state, _ = self.run_sweeps(state, first_sweep + offset, thin, local_range)
            row = jax.tree.map(lambda leaf: leaf[None], self.record(state))
            row_count = (offset + thin <= end).astype(jnp.int32) if local_range else 1
            return state, self.store(output, row, batch.start, row_count, state)

        draw_range = sweep_range and SweepRange(
            sweep_range.begin // thin, -(-sweep_range.end // thin)
        )
        state, output = BatchSchedule(num_draws, 1, 0).fold(run_draw, (state, output), draw_range)
        return state, output, end

    def _make_sweep_schedule(self, num_sweeps: int) -> BatchSchedule:
        max_size = self.policy.get_max_batch_size(self.noise_bytes, self.sweep_cost)
        return self.policy.make_schedule(num_sweeps, max_size)

    def _scan_batch(
        self,
        step: StepFunction,
        record: RecordFunction,
        state: PyTree,
        rows: PyTree,
        noise: PyTree,
        batch: Batch,
    ) -> tuple[PyTree, PyTree]:
        """Scan `step` over `noise`. Return the state, and `rows` overwritten by `record`."""
        size = len(batch.step_indices)
        if self.policy.unroll and size > 1:
            _, states = lax.scan(
                lambda state, item: (step(item, state),) * 2, state, noise, size, unroll=True
            )
            # Otherwise XLA recomputes the batch for each output, and copies the state to do so.
            states = lax.optimization_barrier(states)
            last_state = jax.tree.map(lambda stack: stack[batch.length - 1], states)
            return last_state, jax.vmap(record)(states)

        def run_step(carry: Any, inputs: tuple[Array, PyTree]) -> Any:
            (state, rows), (index, step_noise) = carry, inputs
            next_state = step(step_noise, state)
            is_full = isinstance(batch.length, int)
            state = next_state if is_full else select_tree(index < batch.length, next_state, state)
            # `rows` is a carry, since XLA would zero the outputs of a scan for every batch.
            rows = jax.tree.map(
                lambda buffer, row: write_slice(buffer, row[None], index, 0), rows, record(state)
            )
            return (state, rows), None

        return lax.scan(run_step, (state, rows), (jnp.arange(size), noise))[0]


def allocate_buffers(tree: PyTree, length: int, axis: int) -> PyTree:
    """Return a buffer for `length` copies of each leaf of `tree`, along a new `axis`."""
    leaves, structure = jax.tree.flatten(tree)
    # The fill values differ: XLA would fill equal buffers once and then copy them, which is slower.
    buffers = [
        jnp.full((*leaf.shape[:axis], length, *leaf.shape[axis:]), index, leaf.dtype)
        for index, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, buffers)
