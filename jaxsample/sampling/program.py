"""A run as three pure stages: `init_carry`, `run_sweeps` and `finalize_run`.

A short or traced call composes them in one XLA program. The host loop compiles them separately,
and calls `run_sweeps` once for each chunk.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.checks import Check, Failure
from jaxsample.core.errors import fill_invalid, is_tree_finite
from jaxsample.core.pytree import PyTree, pytree_dataclass, static
from jaxsample.core.sharding import ChainSharding
from jaxsample.diagnostics.streamed import compute_streamed_statistics
from jaxsample.diagnostics.streaming import Streaming, StreamingSums
from jaxsample.kernel import Kernel
from jaxsample.numerics.indexing import write_slice
from jaxsample.random.streams import make_stream
from jaxsample.sampling.batching import SweepCounts, SweepRange
from jaxsample.sampling.driver import ChainDriver, add_sweep_count, allocate_buffers
from jaxsample.sampling.memory import check_device_memory
from jaxsample.sampling.recording import CapturedRecord, check_record, map_record
from jaxsample.sampling.run import Run
from jaxsample.sampling.start import State, make_initial_state

_FAILED_START_MESSAGE = "the start is the state of a chain that had already failed"
_NON_FINITE_START_MESSAGE = "the start holds NaN or an infinity"
_START_STREAM_INDEX, _SWEEP_STREAM_INDEX = 0, 1


class DeviceState(NamedTuple):
    """The state of one device's chains."""

    kernel_state: PyTree
    """In the kernel's private layout."""
    start_failure: Failure
    initial_sweep_count: Array

    def is_valid(self, kernel: Kernel, kernel_state: PyTree) -> Array:
        """Return for each chain whether neither its start nor `kernel_state` has a failure."""
        return (self.start_failure.code == 0) & (kernel.status(kernel_state) == 0)


class LoopCarry(NamedTuple):
    """What one chunk of sweeps passes to the next."""

    device_state: DeviceState
    """With a leading device axis if there is a mesh."""
    output: PyTree
    """The buffers of the draws, or the streaming sums."""


@pytree_dataclass
class SamplingProgram:
    """The arguments of a run, except its start."""

    key: Array
    kernel: Kernel
    sharding: ChainSharding = static()
    sweep_counts: SweepCounts = static()
    record: CapturedRecord = None
    streaming: Streaming | None = None
    draw_offset: Any = 0
    """The number of draws in earlier segments, which the streaming sums already include."""

    def run(self, start: PyTree) -> Run:
        """Return the complete run from `start`."""
        return self.complete_run(self.init_carry(start))

    def complete_run(self, carry: LoopCarry) -> Run:
        """Return the complete run from its initial carry."""
        carry = self.run_sweeps(carry)[0]
        run = self.finalize_run(carry, self.sweep_counts.total)
        if self.streaming:
            return run

        def invalidate_last_draw(draws: Array) -> Array:  # For a failed check of the final state.
            return draws.at[:, -1].set(fill_invalid(run.state.status == 0, draws[:, -1]))

        draws = jax.tree.map(invalidate_last_draw, self.remove_padding(carry.output))
        return dataclasses.replace(run, draws=draws)

    def init_carry(
        self, start: PyTree, sums: StreamingSums | None = None, check_memory: bool = True
    ) -> LoopCarry:
        """Return the chains before their first sweep, with new output buffers or with `sums`."""
        sharding, chain_state = self.sharding, None
        if isinstance(start, State):  # All its fields have a chain axis, except `sweep_count`.
            chain_state = sharding.pad_chains(dataclasses.replace(start, sweep_count=None))  # type: ignore[arg-type]
            start = start.sweep_count

        def init_shard(replicated: tuple[SamplingProgram, PyTree], sharded: PyTree) -> LoopCarry:
            (program, start), (chain_state, output) = replicated, sharded
            kernel = program.kernel.on(sharding)
            stream = make_stream(program.key).fold_in(_START_STREAM_INDEX)
            if chain_state is not None:
                start = dataclasses.replace(chain_state, sweep_count=start)
            initial = make_initial_state(start, kernel, stream, sharding.get_chain_indices())
            # XLA would constant-fold the check of a constant start, slowly and for every chain.
            position = lax.optimization_barrier(initial.position)
            start_checks = [
                Check(_FAILED_START_MESSAGE, initial.status == 0),
                Check(_NON_FINITE_START_MESSAGE, jax.vmap(is_tree_finite)(position)),
            ]
            start_failure = Failure.create([], initial.status.shape).extend(start_checks)
            kernel_state = kernel.with_tuning(kernel.init(position), initial.tuning)
            device_state = DeviceState(kernel_state, start_failure, initial.sweep_count)
            if self.sweep_counts.num_draws and not output:
                output = program._allocate_output(device_state)
            if check_memory:
                is_streamed = bool(program.streaming)
                check_device_memory(sharding, initial.position, output, is_streamed=is_streamed)
            return LoopCarry(self._add_device_axis(device_state), output)

        sums = sums and sums._replace(moments=sharding.pad_chains(sums.moments))
        return sharding.shard_map(init_shard, (self, start), (chain_state, sums))

    def run_sweeps(
        self, carry: LoopCarry, sweep_range: SweepRange | None = None
    ) -> tuple[LoopCarry, Array, Array]:
        """Run all sweeps, or the batches that begin in `sweep_range`.

        Return the new carry, the number of completed sweeps, and whether all chains are valid.
        """

        def run_shard(replicated: tuple[SamplingProgram, Any], carry: LoopCarry) -> PyTree:
            program, sweep_range = replicated
            device_state = self._remove_device_axis(carry.device_state)
            driver = program._make_driver(device_state)
            kernel_state, output, sweep_count = driver.run(
                device_state.kernel_state, carry.output, self.sweep_counts, sweep_range
            )
            is_valid = device_state.is_valid(driver.kernel, kernel_state)
            ok = (is_valid | ~self.sharding.get_unpadded_mask()).all()
            device_state = self._add_device_axis(device_state._replace(kernel_state=kernel_state))
            return LoopCarry(device_state, output), jnp.array([sweep_count]), ok[None]

        carry, sweep_counts, ok = self.sharding.shard_map(run_shard, (self, sweep_range), carry)
        return carry, sweep_counts.min(), ok.all()

    def finalize_run(self, carry: LoopCarry, sweep_count: Any) -> Run:
        """Return the run after `sweep_count` sweeps, without its draws."""
        sharding = self.sharding
        num_draws = self.draw_offset + self.sweep_counts.count_draws(sweep_count)

        def finalize_shard(replicated: tuple[SamplingProgram, Array], carry: LoopCarry) -> PyTree:
            program, num_draws = replicated
            device_state = self._remove_device_axis(carry.device_state)
            kernel, sums = program.kernel.on(sharding), None
            failure = program._find_failure(kernel, device_state, has_draws=num_draws > 0)
            position = fill_invalid(failure.code == 0, kernel.position(device_state.kernel_state))
            if program.streaming:
                is_unpadded = sharding.get_unpadded_mask()
                sums = program.streaming.finalize_sums(carry.output, num_draws, is_unpadded)
            chain_outputs = position, failure, kernel.tuning(device_state.kernel_state)
            return chain_outputs, device_state.initial_sweep_count[None], sums

        chain_outputs, initial_counts, sums = sharding.shard_map(
            finalize_shard, (self, jnp.int32(num_draws)), carry
        )
        position, failure, tuning = sharding.remove_padding(chain_outputs)
        run = Run(
            draws=None,
            state=State(
                position, failure.code, add_sweep_count(initial_counts[0], sweep_count), tuning
            ),
            ok=(failure.code == 0).all(),
            failures=failure.messages,
            stats=self.kernel.statistics(tuning),
            thin=self.sweep_counts.thin,
            failure_values=failure.value,
        )
        if not self.streaming:
            return run
        sums = self.remove_padding(sums)
        streamed = compute_streamed_statistics(self.streaming, sums, num_draws, run.ok)
        return dataclasses.replace(run, streamed=streamed)

    def remove_padding(self, output: PyTree) -> PyTree:
        """Return the draws or the streaming sums without the padding chains."""
        if self.streaming:
            return output._replace(moments=self.sharding.remove_padding(output.moments))
        return self.sharding.remove_padding(output)

    def estimate_cost(self, carry: LoopCarry) -> int:
        """Return the estimated cost of all sweeps on one device."""
        costs = []

        def estimate_shard(program: SamplingProgram, carry: LoopCarry) -> None:
            device_state = self._remove_device_axis(carry.device_state)
            driver = program._make_driver(device_state)
            costs.append(driver.estimate_cost(device_state.kernel_state, self.sweep_counts))

        self.sharding.shard_map(estimate_shard, self, carry)
        return costs[0]

    def _allocate_output(self, device_state: DeviceState) -> PyTree:
        one_draw = jax.eval_shape(self._make_driver(device_state).record, device_state.kernel_state)
        if self.streaming:
            return self.streaming.init_sums(one_draw)
        return allocate_buffers(one_draw, self.sweep_counts.num_draws, axis=1)

    def _find_failure(self, kernel: Kernel, device_state: DeviceState, has_draws: Array) -> Failure:
        """Return each chain's first failure: of its start, of a sweep, or of its final state."""
        kernel_state, start_failure, _ = device_state
        failure = kernel.get_failure(kernel_state)
        code = jnp.where(start_failure.code == 0, failure.code, 0)
        checks = start_failure.to_checks()
        if self.sweep_counts.num_draws:  # A state during burn-in is not typical of the draws.
            final_checks = kernel.check_final_state(kernel_state)
            final_checks += check_record(self.record, lambda: kernel.position(kernel_state))
            checks += [check.apply_if(has_draws) for check in final_checks]
        return dataclasses.replace(failure, code=code).extend(checks)

    def _make_driver(self, device_state: DeviceState) -> ChainDriver:
        kernel = self.kernel.on(self.sharding)

        def record_draw(state: PyTree) -> PyTree:
            return map_record(lambda function: kernel.recorded(function, state), self.record)

        def store_draws(
            output: PyTree, rows: PyTree, first_index: Array, row_count: Any, state: PyTree
        ) -> PyTree:
            if self.streaming:
                first_index += self.draw_offset
                is_unpadded = self.sharding.get_unpadded_mask()
                return self.streaming.update_sums(output, rows, first_index, row_count, is_unpadded)
            # The next batch overwrites the extra row of a short batch.
            is_valid = device_state.is_valid(kernel, state)
            rows = fill_invalid(is_valid, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), rows))
            return jax.tree.map(
                lambda buffer, draws: write_slice(buffer, draws, first_index, 1), output, rows
            )

        return ChainDriver(
            kernel,
            make_stream(self.key).fold_in(_SWEEP_STREAM_INDEX),
            self.sharding.get_chain_indices(),
            device_state.initial_sweep_count,
            record_draw,
            store_draws,
        )

    def _add_device_axis(self, device_state: DeviceState) -> DeviceState:
        if not self.sharding.mesh:
            return device_state
        return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), device_state)

    def _remove_device_axis(self, device_state: DeviceState) -> DeviceState:
        if not self.sharding.mesh:
            return device_state
        return jax.tree.map(lambda leaf: lax.squeeze(leaf, [0]), device_state)
