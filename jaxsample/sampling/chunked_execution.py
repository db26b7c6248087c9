"""Running a program in chunks of about 0.25 s, with progress and SIGINT handled between them."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample.core.progress import make_progress_bar
from jaxsample.core.sharding import ChainSharding, to_host
from jaxsample.sampling.batching import SweepRange
from jaxsample.sampling.program import LoopCarry, SamplingProgram
from jaxsample.sampling.stages import finalize_run, get_run_sweeps

_CHUNK_SECONDS = 0.25
_MAX_CHUNK_GROWTH = 64
# Once a run has taken this long, its last stage is compiled in advance.
_LONG_SECONDS = 1


class Interrupted(KeyboardInterrupt):
    """The `KeyboardInterrupt` that Ctrl-C raises in a long eager run.

    The run stops at the end of the current chunk of sweeps. A second Ctrl-C raises a plain
    `KeyboardInterrupt` immediately.

    Attributes:
        result: What the call would have returned, for the sweeps completed so far. Its draws are
            on the host, and its state continues them. In a notebook or a console it is
            `sys.last_value.result`.

    Examples:
        >>> kernel = js.Gaussian.from_covariance([0, 0], [[1, 0.5], [0.5, 1]]).gibbs()
        >>> try:
        ...     run = js.sample(key, kernel, num_draws=100)
        ... except js.Interrupted as interrupt:
        ...     run = interrupt.result
    """

    def __init__(self, result: Any, sweep_count: int, total_sweeps: int) -> None:
        super().__init__(
            f"Stopped after {sweep_count:,} of {total_sweeps:,} sweeps. The partial result is this "
            "exception's `result`; in a notebook or a console, that is sys.last_value.result."
        )
        self.result = result


class ChunkResult(NamedTuple):
    """The outcome of one chunk. Every field except `carry` is equal in all processes."""

    carry: LoopCarry
    sweep_count: int
    """The number of the program's sweeps completed so far."""
    is_last: bool
    """Whether the program has finished, failed or been interrupted."""
    ok: bool
    is_interrupted: bool
    elapsed_seconds: float
    """The time spent in sweeps, over all segments of the call."""


class ChunkScheduler:
    """Sizes each chunk from the duration of the previous one, and records a deferred SIGINT."""

    def __init__(self, progress_bar: Any, sharding: ChainSharding) -> None:
        self._progress_bar, self._sharding = progress_bar, sharding
        self._elapsed_seconds, self._has_sigint = 0.0, False

    def iterate_chunks(self, program: SamplingProgram, carry: LoopCarry) -> Iterator[ChunkResult]:
        """Yield the result of each chunk. Each iteration donates the previous carry's buffers."""
        run_sweeps, total = get_run_sweeps(program), program.sweep_counts.total
        sweep_count, chunk_size, is_last = 0, 1, False
        while not is_last:
            begin, end = sweep_count, min(sweep_count + chunk_size, total)
            start_time = time.perf_counter()
            carry, *outputs = run_sweeps(program, carry, SweepRange(np.int32(begin), np.int32(end)))
            reached, ok = to_host(outputs)
            seconds, is_interrupted = self._sharding.all_reduce_max(
                time.perf_counter() - start_time, self._has_sigint
            )
            sweep_count = int(reached)
            growth = min(_CHUNK_SECONDS / seconds, _MAX_CHUNK_GROWTH)
            chunk_size = max(int((sweep_count - begin) * growth), 1)
            is_last = bool(sweep_count == total or is_interrupted or not ok)
            elapsed_seconds = self._elapsed_seconds + seconds
            if self._elapsed_seconds < _LONG_SECONDS <= elapsed_seconds and not is_last:
                _precompile_finalize_run(program, carry, sweep_count)
            self._elapsed_seconds = elapsed_seconds
            self._progress_bar.update(sweep_count - begin)
            yield ChunkResult(
                carry, sweep_count, is_last, bool(ok), bool(is_interrupted), elapsed_seconds
            )

    def is_interrupted(self) -> bool:
        """Return whether any process has received SIGINT. Every process must call this."""
        return bool(self._sharding.all_reduce_max(self._has_sigint)[0])

    def handle_sigint(self, *_: Any) -> None:
        """Record the first SIGINT, and raise `KeyboardInterrupt` on the second."""
        if self._has_sigint:
            raise KeyboardInterrupt
        self._has_sigint = True


@contextlib.contextmanager
def open_scheduler(
    progress: bool | None, sharding: ChainSharding, total_sweeps: int, initial_sweeps: int
) -> Iterator[ChunkScheduler]:
    """Open a progress bar, and defer the first SIGINT: it could arrive while a carry is donated."""
    with contextlib.ExitStack() as stack:
        bar = make_progress_bar(progress, total_sweeps, "sweep", initial_sweeps)
        scheduler = ChunkScheduler(stack.enter_context(bar), sharding)
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            previous_handler = signal.signal(signal.SIGINT, scheduler.handle_sigint)
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield scheduler


def _precompile_finalize_run(program: SamplingProgram, carry: LoopCarry, sweep_count: int) -> None:
    """Compile the last stage now, so that Ctrl-C does not wait for its compilation."""
    # The statistics of a partial run may be NaN. Entering `jax.debug_nans(False)` is no remedy:
    # on exit it leaves the check disabled for this thread's cached calls.
    if not (jax.config.jax_debug_nans or jax.config.jax_debug_infs):
        finalize_run(program, carry, sweep_count)
