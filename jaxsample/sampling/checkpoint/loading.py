"""`js.load_run`: the stored draws of a checkpoint, without the model."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample.core.pytree import count_tree_bytes
from jaxsample.core.sharding import clear_context_mesh, to_host
from jaxsample.diagnostics.streamed import Streamed, compute_streamed_statistics
from jaxsample.diagnostics.streaming import Streaming, StreamingSums, redistribute_pooled_sums
from jaxsample.sampling.batching import SweepCounts
from jaxsample.sampling.checkpoint.states import StoredState, decode_state
from jaxsample.sampling.checkpoint.states_format1 import infer_state
from jaxsample.sampling.checkpoint.storage import (
    ENTRY_KINDS,
    CheckpointError,
    Entry,
    Storage,
    resolve_directory,
)
from jaxsample.sampling.memory import check_host_memory
from jaxsample.sampling.run import Run
from jaxsample.sampling.start import State
from jaxsample.tracing.compilation import jit_entry_point

_MAX_READ_ATTEMPTS = 20


def load_run(directory: str | os.PathLike[str], *, names: Sequence[str] | None = None) -> Run:
    """Return the run in a checkpoint directory as of its last save, without the model.

    Nothing is written, and a call of `js.sample` can be running in the directory.

    Args:
        directory: The `checkpoint` argument of `js.sample`.
        names: For a checkpoint of format 1, which has no names: the keys of its dict of draws,
            in any order. By default they are `variable_0`, `variable_1`, …, and a single
            variable is an array. Later formats ignore this argument.

    Returns:
        A run whose `draws`, or `streamed` statistics, are NumPy arrays. Its `state` has no tuning.

    Raises:
        CheckpointError: The directory has no checkpoint, no draws yet, or is damaged.
        MemoryError: The draws do not fit in the host's memory.
        TypeError: `directory` is not the path of a local directory.
        ValueError: `names` does not have one distinct name for each stored variable.

    Examples:
        >>> import tempfile
        >>> kernel = js.Gaussian.from_covariance([0, 0], [[1, 0.5], [0.5, 1]]).gibbs()
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     run = js.sample(key, kernel, num_draws=100, checkpoint=directory)
        ...     js.load_run(directory).draws.shape
        (4, 100, 2)
    """
    storage = Storage(resolve_directory(directory, "directory"))
    if not any(map(storage.list_indices, ENTRY_KINDS)):
        raise CheckpointError(
            f"There is no checkpoint in {storage.directory}. Pass the directory that js.sample was "
            "given as `checkpoint`."
        )
    call = storage.read_call()
    settings = call.metadata["settings"]
    # Listed before the state is read, since a running call can add draws at any time.
    last_draws_index = max(storage.list_indices("draws"), default=0)
    sweep_count, entry = _read_latest_state(storage)
    counts = SweepCounts(settings["burn_in"], 0, settings["thin"])
    draw_count = counts.count_draws(sweep_count)
    if last_draws_index > draw_count:
        raise storage.make_corruption_error("its last state is missing")
    if entry is None or not draw_count:
        raise CheckpointError(
            f"The checkpoint in {storage.directory} has no draws yet: it was saved after "
            f"{sweep_count:,} sweeps, and the first draw takes {counts.burn_in + counts.thin:,}. "
            "Wait for the next save, or repeat the call of js.sample to resume it."
        )

    leaves = [] if settings["streaming"] else _read_draws(storage, draw_count)
    names = [names] if isinstance(names, str) else names
    stored = infer_state(call, entry, leaves, names) if entry.format == 1 else decode_state(entry)
    return Run(
        draws=jax.tree.unflatten(jax.tree.structure(stored.variables), leaves) if leaves else None,
        state=State(stored.position, stored.status, stored.sweep_count),  # type: ignore[arg-type]
        ok=np.array(True),  # type: ignore[arg-type]
        failures=(),
        stats=stored.statistics,
        streamed=None if leaves else _restore_streamed(stored, settings, draw_count),
        thin=counts.thin,
        unstored_sweeps=counts.count_unstored_sweeps(sweep_count),
    )


def _read_latest_state(storage: Storage) -> tuple[int, Entry | None]:
    """Return the number of sweeps and the entry, which a running call can replace meanwhile."""
    for _ in range(_MAX_READ_ATTEMPTS):
        if not (indices := storage.list_indices("state")):
            return 0, None
        try:
            return indices[-1], storage.read_entry("state", indices[-1])
        except CheckpointError:
            if indices[-1] in storage.list_indices("state"):
                raise
    raise CheckpointError(
        f"The call that is running in {storage.directory} replaced its state during each of "
        f"{_MAX_READ_ATTEMPTS} attempts to read it. Give that call a larger checkpoint_seconds."
    )


def _read_draws(storage: Storage, draw_count: int) -> list[np.ndarray]:
    leaves: list[np.ndarray] = []
    for first_index, arrays in storage.iterate_draws(draw_count):
        if not leaves:
            check_host_memory(draw_count * count_tree_bytes([array[:, 0] for array in arrays]))
            leaves = [np.empty((len(x), draw_count, *x.shape[2:]), x.dtype) for x in arrays]
        for leaf, array in zip(leaves, arrays, strict=True):
            leaf[:, first_index : first_index + array.shape[1]] = array
    return leaves


def _restore_streamed(stored: StoredState, settings: dict[str, Any], draw_count: int) -> Streamed:
    total_draw_count, has_covariance, bin_count = settings["streaming"]
    streaming = Streaming(stored.histogram_edges, has_covariance, bin_count, ())
    streaming = streaming.plan_batches(settings["num_chains"], total_draw_count)
    one_draw = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((len(leaf), *leaf.shape[2:]), leaf.dtype),
        stored.variables,
    )
    with clear_context_mesh(), jax.enable_x64(settings["jax_enable_x64"]):
        structure = jax.tree.structure(jax.eval_shape(Streaming.init_sums, streaming, one_draw))
        sums = jax.tree.unflatten(structure, stored.sums)
        sums = sums._replace(pooled=redistribute_pooled_sums(sums.pooled, 1))
        is_unpadded = np.ones(settings["num_chains"], bool)
        return to_host(_compute_streamed(streaming, sums, np.int32(draw_count), is_unpadded))


@jit_entry_point
def _compute_streamed(
    streaming: Streaming, sums: StreamingSums, draw_count: Any, is_unpadded: Any
) -> Streamed:
    final_sums = streaming.finalize_sums(sums, draw_count, is_unpadded)
    return compute_streamed_statistics(streaming, final_sums, draw_count, jnp.array(True))
