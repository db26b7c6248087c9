"""Saving a run periodically, and resuming it.

A directory holds `call-N`, which identifies the call; `draws-N`, the draws from index N on; and
`state-N`, the chains after N sweeps. A save writes the draws, then the state, and removes the
previous state only when both are on the disk, so the latest state always has all its draws.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxsample.core.pytree import PyTree, format_tree
from jaxsample.diagnostics.streaming import StreamingSums
from jaxsample.sampling.checkpoint import signature_format1
from jaxsample.sampling.checkpoint.signature import (
    Signature,
    compute_signature,
    find_changed_setting,
)
from jaxsample.sampling.checkpoint.states import encode_state, get_resumable_arrays
from jaxsample.sampling.checkpoint.storage import (
    ENTRY_KINDS,
    CheckpointError,
    Storage,
    resolve_directory,
)
from jaxsample.sampling.program import SamplingProgram
from jaxsample.sampling.run import Run


class Checkpointer:
    """The checkpoint of one call. Every process of its mesh reads it, and the first one writes."""

    def __init__(self, program: SamplingProgram, directory: Any, interval_seconds: float) -> None:
        path = resolve_directory(directory, "checkpoint")
        if not interval_seconds >= 0:
            raise ValueError(
                f"checkpoint_seconds must be zero or more, but got {interval_seconds}."
            )
        self._storage, self._sharding, self._sweep_counts = (
            Storage(path),
            program.sharding,
            program.sweep_counts,
        )
        self._histogram_edges = program.streaming and program.streaming.ranges
        self._interval_seconds, self._last_save_time = interval_seconds, 0.0
        self._saved_draw_count = 0
        # Replaces a signature of format 1 at the next save.
        self._upgraded_signature: Signature | None = None
        mesh = program.sharding.mesh
        self._is_writer = not mesh or mesh.devices.flat[0].process_index == jax.process_index()

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Reserve the directory for this call. `resume` and `save` require this context."""
        with contextlib.ExitStack() as stack:
            self._run_on_writer(lambda: stack.enter_context(self._storage.hold_lock()))
            yield

    def resume(
        self, program: SamplingProgram, start: PyTree, template: PyTree, draws: PyTree
    ) -> tuple[int, PyTree]:
        """Return the number of completed sweeps and the saved state, and fill in `draws`.

        `template` has the structure, shapes and dtypes of the state and the streaming sums.
        """
        storage, signature = self._storage, compute_signature(program, start)
        is_new = not any(map(storage.list_indices, ENTRY_KINDS))

        def read_checkpoint() -> tuple[int, PyTree]:
            if is_new:
                return 0, None
            sweep_count = max(storage.list_indices("state"), default=0)
            self._check_call(program, start, signature, sweep_count)
            self._read_draws(draws, sweep_count)
            return sweep_count, self._read_state(template, sweep_count) if sweep_count else None

        sweep_count, state = self._run_on_all_processes(read_checkpoint)
        if sum(self._sharding.all_reduce_max(sweep_count, -sweep_count)):
            raise CheckpointError(
                f"The processes read different sweep counts from {storage.directory}. All of them "
                "must see the same directory as `checkpoint`."
            )

        def write_signature() -> None:
            if is_new:
                storage.write_entry("call", 0, [], signature.to_json())

        self._run_on_writer(write_signature)
        return sweep_count, state

    def is_save_due(self, elapsed_seconds: float) -> bool:
        """Return whether `checkpoint_seconds` of sampling have passed since the last save."""
        return elapsed_seconds - self._last_save_time >= self._interval_seconds

    def save(
        self,
        sweep_count: int,
        elapsed_seconds: float,
        run: Run,
        sums: StreamingSums | None,
        draws: PyTree,
    ) -> None:
        """Save the state of `run` after `sweep_count` sweeps, and the draws not yet saved."""
        storage, first_index = self._storage, self._saved_draw_count
        draw_count = self._sweep_counts.count_draws(sweep_count)
        arrays, metadata = encode_state(run, sums, draws, self._histogram_edges)

        def write_entries() -> None:
            if draws is not None and draw_count > first_index:
                new_draws = [leaf[:, first_index:draw_count] for leaf in jax.tree.leaves(draws)]
                storage.write_entry("draws", first_index, new_draws)
            storage.write_entry("state", sweep_count, arrays, metadata)
            if self._upgraded_signature:
                storage.write_entry("call", 1, [], self._upgraded_signature.to_json())
            for index in storage.list_indices("state"):
                if index < sweep_count:
                    storage.remove_entry("state", index)

        self._run_on_writer(write_entries)
        self._last_save_time, self._saved_draw_count = elapsed_seconds, draw_count
        self._upgraded_signature = None

    def _check_call(
        self, program: SamplingProgram, start: PyTree, signature: Signature, sweep_count: int
    ) -> None:
        entry = self._storage.read_call()
        difference = find_changed_setting(signature.settings, entry.metadata["settings"])
        if entry.format == 1:
            difference = difference or signature_format1.find_difference(program, start, entry)
            self._upgraded_signature = signature
        else:
            difference = difference or signature.find_difference(
                Signature.from_json(entry.metadata)
            )
        if not difference and sweep_count > self._sweep_counts.total:
            difference = (
                f"it has {sweep_count:,} sweeps, and num_draws={self._sweep_counts.num_draws} "
                f"takes only {self._sweep_counts.total:,}"
            )
        if difference:
            raise self._make_mismatch_error(difference)

    def _read_draws(self, draws: PyTree, sweep_count: int) -> None:
        storage = self._storage
        self._saved_draw_count = 0 if draws is None else self._sweep_counts.count_draws(sweep_count)
        if max(storage.list_indices("draws"), default=0) > self._saved_draw_count:
            raise storage.make_corruption_error("its last state is missing")
        for first_index, arrays in storage.iterate_draws(self._saved_draw_count):
            views = [
                leaf[:, first_index : first_index + arrays[0].shape[1]]
                for leaf in jax.tree.leaves(draws)
            ]
            if [(x.dtype, x.shape) for x in arrays] != [(x.dtype, x.shape) for x in views]:
                raise self._make_mismatch_error(
                    f"the draws were {format_tree(arrays):.300}, and are now "
                    f"{format_tree(views):.300}"
                )
            for view, array in zip(views, arrays, strict=True):
                view[...] = array

    def _read_state(self, template: PyTree, sweep_count: int) -> PyTree:
        arrays = get_resumable_arrays(self._storage.read_entry("state", sweep_count), template)
        expected, structure = jax.tree.flatten(template)
        # The first axis of a pooled sum is the number of devices, which can change.
        if [(x.dtype, x.shape[1:]) for x in arrays] != [(x.dtype, x.shape[1:]) for x in expected]:
            raise self._make_mismatch_error(
                f"the kernel's state was {format_tree(arrays):.300}, and is now "
                f"{format_tree(expected):.300}"
            )
        return jax.tree.unflatten(structure, arrays)

    def _make_mismatch_error(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self._storage.directory} belongs to a different call: "
            f"{difference}. Nothing was changed. Repeat the original call to resume it, read its "
            "draws with js.load_run, or pass a different directory as `checkpoint`."
        )

    def _run_on_writer(self, action: Callable[[], Any]) -> None:
        self._run_on_all_processes(action if self._is_writer else lambda: None)

    def _run_on_all_processes[T](self, action: Callable[[], T]) -> T:
        """Raise in all processes if `action` fails in any, so that none waits indefinitely."""
        try:
            result = action()
        except Exception:
            self._sharding.all_reduce_max(True)
            raise
        if self._sharding.all_reduce_max(False)[0]:
            raise CheckpointError(f"Another process failed to use {self._storage.directory}.")
        return result
