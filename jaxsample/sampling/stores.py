"""Where the host loop accumulates draws: on the devices, or on the host segment by segment."""

import abc
import dataclasses
from typing import override

import jax
import numpy as np

from jaxsample.core.pytree import PyTree, count_tree_bytes
from jaxsample.core.sharding import ChainSharding, to_host
from jaxsample.diagnostics.streaming import StreamingSums, redistribute_pooled_sums
from jaxsample.sampling.batching import find_even_size
from jaxsample.sampling.checkpoint.checkpointer import Checkpointer
from jaxsample.sampling.memory import check_host_memory
from jaxsample.sampling.program import LoopCarry, SamplingProgram
from jaxsample.sampling.stages import init_carry, remove_padding
from jaxsample.sampling.start import State
from jaxsample.tracing.compilation import jit_entry_point

MAX_SEGMENT_BYTES = 2**28


class Store(abc.ABC):
    """Divides a program into segments, each a shorter program, and accumulates their output.

    Attributes:
        sweep_count: The number of sweeps whose output has been collected.
        draws: The buffers of all draws, or None for a streaming run.
        sums: The streaming sums that the next segment continues, if any.
    """

    def __init__(self, program: SamplingProgram) -> None:
        self._program = program
        self.sweep_count = 0
        self.draws: PyTree = None
        self.sums: StreamingSums | None = None

    @abc.abstractmethod
    def start_segment(self) -> tuple[SamplingProgram, LoopCarry]:
        """Return the segment that starts at `sweep_count`, and its initial carry."""

    @abc.abstractmethod
    def collect_output(
        self, segment: SamplingProgram, output: PyTree, state: State, sweep_count: int
    ) -> None:
        """Record the output and the state of `segment`, after `sweep_count` sweeps of the run."""

    @abc.abstractmethod
    def get_draws(self) -> PyTree:
        """Return the collected draws. Those of an incomplete run are on the host."""


class DeviceStore(Store):
    """A single segment, whose output buffers become the result without a copy."""

    def __init__(self, program: SamplingProgram, carry: LoopCarry) -> None:
        super().__init__(program)
        self._initial_carry = carry

    @override
    def start_segment(self) -> tuple[SamplingProgram, LoopCarry]:
        return self._program, self._initial_carry

    @override
    def collect_output(
        self, segment: SamplingProgram, output: PyTree, state: State, sweep_count: int
    ) -> None:
        self.draws, self.sweep_count = None if segment.streaming else output, sweep_count

    @override
    def get_draws(self) -> PyTree:
        program, sharding = self._program, self._program.sharding
        draw_count = program.sweep_counts.count_draws(self.sweep_count)
        if draw_count < program.sweep_counts.num_draws:  # A slice on the device might not fit.
            return jax.tree.map(
                lambda leaf: leaf[: sharding.num_chains, :draw_count], to_host(self.draws)
            )
        if sharding.padding_count and not program.streaming:
            return remove_padding(program, self.draws)
        return self.draws


class HostStore(Store):
    """Segments of at most `MAX_SEGMENT_BYTES` of draws, which are copied into NumPy arrays.

    With a `checkpointer`, it starts from the saved run. The complete draws return to the devices
    unless `keep_on_host`.
    """

    def __init__(
        self,
        program: SamplingProgram,
        start: PyTree,
        checkpointer: Checkpointer | None,
        keep_on_host: bool,
    ) -> None:
        program, start = _put_on_devices(program.sharding, (program, start))
        super().__init__(program)
        self._start, self._keep_on_host = start, keep_on_host
        self._draws_per_segment = program.sweep_counts.num_draws
        state, output = jax.eval_shape(
            lambda: _get_output_shapes(program, start, keep_on_host=keep_on_host)
        )
        if not program.streaming:
            self._allocate_buffers(output)
        if checkpointer:
            self._resume(checkpointer, template=(state, output if program.streaming else None))

    @override
    def start_segment(self) -> tuple[SamplingProgram, LoopCarry]:
        counts = self._program.sweep_counts
        segment = dataclasses.replace(
            self._program,
            sweep_counts=counts.get_segment(self.sweep_count, self._draws_per_segment),
            draw_offset=counts.count_draws(self.sweep_count),
        )
        return segment, init_carry(segment, self._start, self.sums)

    @override
    def collect_output(
        self, segment: SamplingProgram, output: PyTree, state: State, sweep_count: int
    ) -> None:
        begin, end = map(self._program.sweep_counts.count_draws, (self.sweep_count, sweep_count))
        if segment.streaming:
            self.sums = remove_padding(segment, output)
        elif end > begin:
            new_draws = slice(begin - segment.draw_offset, end - segment.draw_offset)
            for buffer, leaf in zip(*map(jax.tree.leaves, (self.draws, output)), strict=True):
                buffer[:, begin:end] = to_host(leaf)[: len(buffer), new_draws]
        self._start, self.sweep_count = state, sweep_count

    @override
    def get_draws(self) -> PyTree:
        counts = self._program.sweep_counts
        draws = jax.tree.map(
            lambda leaf: leaf[:, : counts.count_draws(self.sweep_count)], self.draws
        )
        if self.sweep_count < counts.total or self._keep_on_host:
            return draws
        return _put_on_devices(self._program.sharding, draws, is_sharded=True)

    def _allocate_buffers(self, one_draw: PyTree) -> None:
        num_draws, draw_bytes = self._program.sweep_counts.num_draws, count_tree_bytes(one_draw)
        check_host_memory(num_draws * draw_bytes)
        max_draws = max(MAX_SEGMENT_BYTES // max(draw_bytes, 1), 1)
        # Segments of equal length share one compiled program.
        self._draws_per_segment = find_even_size(num_draws, max_draws)
        self.draws = jax.tree.map(
            lambda leaf: np.empty((len(leaf), num_draws, *leaf.shape[2:]), leaf.dtype), one_draw
        )

    def _resume(self, checkpointer: Checkpointer, template: PyTree) -> None:
        sharding = self._program.sharding
        self.sweep_count, saved = checkpointer.resume(
            self._program, self._start, template, self.draws
        )
        if not self.sweep_count:
            return
        state, sums = saved
        if sums:
            sums = sums._replace(
                pooled=redistribute_pooled_sums(sums.pooled, sharding.device_count)
            )
        self._start, self.sums = _put_on_devices(sharding, (state, sums))


def _put_on_devices(sharding: ChainSharding, tree: PyTree, is_sharded: bool = False) -> PyTree:
    """Like `sharding.put_on_mesh`, but also transfer host arrays if there is no mesh."""
    tree = sharding.put_on_mesh(tree, is_sharded)
    return tree if sharding.mesh else jax.device_put(tree)


@jit_entry_point
def _get_output_shapes(program: SamplingProgram, start: PyTree, *, keep_on_host: bool) -> PyTree:
    """Return a state, and the streaming sums or one draw. For use under `jax.eval_shape`."""
    if not keep_on_host:
        program.init_carry(start)  # Raises if the complete draws would not fit on the devices.
    program = dataclasses.replace(program, sweep_counts=program.sweep_counts._replace(num_draws=1))
    carry = program.init_carry(start)
    return program.finalize_run(carry, 0).state, program.remove_padding(carry.output)
