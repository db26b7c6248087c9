"""Executing a program: in one XLA call if it is short or traced, otherwise in the host loop.

The host loop runs segments, which a `Store` defines, and each segment in chunks, which a
`ChunkScheduler` sizes. Between chunks it checks for failure and SIGINT, and saves checkpoints.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from jaxsample.core.pytree import PyTree
from jaxsample.core.sharding import to_host
from jaxsample.core.trace_state import is_eager
from jaxsample.sampling.checkpoint.checkpointer import Checkpointer
from jaxsample.sampling.chunked_execution import ChunkScheduler, Interrupted, open_scheduler
from jaxsample.sampling.program import LoopCarry, SamplingProgram
from jaxsample.sampling.run import Run
from jaxsample.sampling.stages import finalize_run, init_carry
from jaxsample.sampling.stores import DeviceStore, HostStore, Store
from jaxsample.tracing.compilation import jit_entry_point
from jaxsample.tracing.costs import COST_PER_SECOND

MAX_UNCHUNKED_COST = COST_PER_SECOND // 8

_run_program = jit_entry_point(SamplingProgram.run)


def execute_program(
    program: SamplingProgram,
    start: PyTree,
    progress: bool | None,
    make_result: Callable[[Run], Any] = lambda run: run,
    *,
    checkpointer: Checkpointer | None = None,
    keep_on_host: bool = False,
) -> Any:
    """Run `program` from `start`, and return `make_result(run)`, checked if the call is eager."""
    sharding, counts = program.sharding, program.sweep_counts
    needs_host_store = keep_on_host or checkpointer is not None
    with (
        sharding.use_mesh(),
        checkpointer.hold_lock() if checkpointer else contextlib.nullcontext(),
    ):
        if not is_eager():
            return make_result(_run_program(program, start))
        store: Store
        if needs_host_store:
            store = HostStore(program, start, checkpointer, keep_on_host)
        else:
            program, start = sharding.put_on_mesh((program, start))
            carry = init_carry(program, start) if progress else _init_or_run(program, start)
            if isinstance(carry, Run):
                return make_result(carry).check()
            store = DeviceStore(program, carry)

        with open_scheduler(progress, sharding, counts.total, store.sweep_count) as scheduler:
            is_finished = False
            while not is_finished:
                run, is_finished = _run_segment(store, scheduler, checkpointer, counts.total)
        run = dataclasses.replace(
            run,
            draws=store.get_draws(),
            thin=counts.thin,
            unstored_sweeps=counts.count_unstored_sweeps(store.sweep_count),
        )
        if scheduler.is_interrupted():
            raise Interrupted(make_result(run), store.sweep_count, counts.total)
        return make_result(run).check()


@jit_entry_point
def _init_or_run(program: SamplingProgram, start: PyTree) -> LoopCarry | Run:
    """Return the complete run if its estimated cost is small, and otherwise the initial carry."""
    carry = program.init_carry(start)
    is_short = program.estimate_cost(carry) <= MAX_UNCHUNKED_COST
    return program.complete_run(carry) if is_short else carry


def _run_segment(
    store: Store, scheduler: ChunkScheduler, checkpointer: Checkpointer | None, total_sweeps: int
) -> tuple[Run, bool]:
    """Run the next segment. Return the run without its draws, and whether the host loop ends."""
    offset = store.sweep_count
    segment, carry = store.start_segment()
    if not segment.sweep_counts.total:  # The checkpoint holds the complete run.
        return finalize_run(segment, carry, 0), True
    for chunk in scheduler.iterate_chunks(segment, carry):
        sweep_count = offset + chunk.sweep_count
        is_finished = chunk.is_interrupted or not chunk.ok or sweep_count == total_sweeps
        is_save_due = checkpointer and (
            is_finished or checkpointer.is_save_due(chunk.elapsed_seconds)
        )
        if not (chunk.is_last or is_save_due):
            continue
        run = finalize_run(segment, chunk.carry, chunk.sweep_count)
        store.collect_output(segment, chunk.carry.output, run.state, sweep_count)
        if not to_host(run.ok):  # Unlike `chunk.ok`, this includes the checks of the final state.
            return run, True
        if checkpointer and is_save_due:
            checkpointer.save(sweep_count, chunk.elapsed_seconds, run, store.sums, store.draws)
    return run, is_finished
