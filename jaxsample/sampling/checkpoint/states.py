"""The `state-N` entry: the arrays that resume a run, and a description that needs no model."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample.core.pytree import PyTree, pytree_dataclass, static
from jaxsample.core.sharding import to_host
from jaxsample.diagnostics.streaming import StreamingSums, map_moments
from jaxsample.kernel import KernelStatistics
from jaxsample.sampling.checkpoint.signature_format1 import ADDED_FIELDS
from jaxsample.sampling.checkpoint.storage import Entry
from jaxsample.sampling.checkpoint.trees import decode_structure, encode_structure
from jaxsample.sampling.run import Run


@pytree_dataclass
class StoredStatistics(KernelStatistics):
    """A kernel's statistics at the last save."""

    arrays: dict[str, Any]
    axis_names: tuple[tuple[str, tuple[str, ...]], ...] = static()
    messages: tuple[str, ...] = static()

    def get_problems(self) -> tuple[str, ...]:
        return self.messages

    def get_chain_arrays(self) -> dict[str, tuple[Any, tuple[str, ...]]]:
        return {name: (self.arrays[name], axes) for name, axes in self.axis_names}

    def __repr__(self) -> str:
        return f"StoredStatistics({', '.join(self.arrays)})"


class StoredState(NamedTuple):
    """The contents of a state entry, in standard containers."""

    position: PyTree
    status: np.ndarray
    sweep_count: np.ndarray
    sums: list[np.ndarray]
    """The leaves of the streaming sums, if there are any."""
    variables: PyTree
    """The structure of the draws, with a (chain, 0, ...) array for each variable."""
    histogram_edges: PyTree
    statistics: StoredStatistics | None


def encode_state(
    run: Run, sums: StreamingSums | None, draws: PyTree, histogram_edges: PyTree
) -> tuple[list[np.ndarray], dict[str, Any]]:
    """Return the arrays and the metadata of a state entry. Every process must call this."""
    state, sums = to_host((run.state, sums))
    if sums is not None:
        draws = map_moments(
            lambda moments: moments.origin[:, None].astype(moments.dtype), sums.moments
        )
    statistics = run.stats.get_chain_arrays() if run.stats else {}
    # A tuple, so that the arrays that resume the run come first, in their order in format 1.
    tree = (
        state.position,
        state.status,
        state.sweep_count,
        jax.tree.leaves(state.tuning),
        jax.tree.leaves(sums),
        jax.tree.map(lambda leaf: leaf[:, :0], draws),
        histogram_edges,
        {name: array for name, (array, _) in statistics.items()},
    )
    metadata = {
        "structure": encode_structure(tree),
        "resumable_count": len(jax.tree.leaves((state, sums))),
        "axis_names": [[name, list(axes)] for name, (_, axes) in statistics.items()],
        "problems": list(run.stats.get_problems()) if run.stats else None,
    }
    return [np.asarray(leaf) for leaf in to_host(jax.tree.leaves(tree))], metadata


def decode_state(entry: Entry) -> StoredState:
    """Invert `encode_state`, except for the tuning, whose classes only the kernel knows."""
    metadata, statistics = entry.metadata, None
    tree = decode_structure(metadata["structure"], entry.arrays)
    position, status, sweep_count, _, sums, variables, histogram_edges, arrays = tree
    if metadata["problems"] is not None:
        axis_names = tuple((name, tuple(axes)) for name, axes in metadata["axis_names"])
        statistics = StoredStatistics(arrays, axis_names, tuple(metadata["problems"]))
    return StoredState(position, status, sweep_count, sums, variables, histogram_edges, statistics)


def get_resumable_arrays(entry: Entry, template: PyTree) -> list[np.ndarray]:
    """Return the leaves of the state and the sums, with zeros for fields that format 1 lacks."""
    if entry.format > 1:
        return entry.arrays[: entry.metadata["resumable_count"]]
    arrays = list(entry.arrays)
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(template)):
        if path[-1] in ADDED_FIELDS:
            arrays.insert(index, np.zeros(leaf.shape, leaf.dtype))
    return arrays
