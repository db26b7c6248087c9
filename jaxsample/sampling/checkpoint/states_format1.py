"""Recovering the structure of a state entry of format 1, which stores only a list of arrays.

The list holds the position, `status`, `sweep_count` and the tuning. For a streamed run it continues
with seven arrays for each variable, three for the covariance, and two for each histogram.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxsample.core.pytree import PyTree
from jaxsample.sampling.checkpoint.states import StoredState
from jaxsample.sampling.checkpoint.storage import Entry

_MOMENT_COUNT, _COVARIANCE_COUNT = 7, 3


def infer_state(
    call: Entry, state: Entry, draws: list[np.ndarray], names: Sequence[str] | None
) -> StoredState:
    """Return the contents of `state`, given the `call-0` entry and the leaves of the draws."""
    arrays, settings = state.arrays, call.metadata["settings"]
    status_index = next(
        index
        for index, (status, sweep_count) in enumerate(itertools.pairwise(arrays))
        if (status.dtype.name, status.shape) == ("int32", (settings["num_chains"],))
        and (sweep_count.dtype.name, sweep_count.shape) == ("uint32", (2,))
        and not status.any()
    )
    position = _name_variables(arrays[:status_index], None)
    status, sweep_count, *rest = arrays[status_index:]
    if not settings["streaming"]:
        variables = _name_variables([leaf[:, :0] for leaf in draws], names)
        return StoredState(position, status, sweep_count, [], variables, None, None)

    _, has_covariance, bin_count = settings["streaming"]
    counts = list(itertools.takewhile(lambda array: array.dtype == np.uint32, reversed(rest)))[::-1]
    counts_start = len(rest) - len(counts)
    start = counts_start - _COVARIANCE_COUNT * has_covariance
    origins: list[np.ndarray] = []
    while _are_moments(rest[max(start - _MOMENT_COUNT, 0) : start]):
        start -= _MOMENT_COUNT
        origins.insert(0, rest[start])
    variables = _name_variables([origin[:, None][:, :0] for origin in origins], names)

    # The edges of the histograms are the last arguments: one array for all, or one for each.
    arguments = call.arrays[: call.metadata["given"]][::-1][: len(counts) // 2]
    edges = list(itertools.takewhile(lambda array: _are_edges(array, bin_count), arguments))[::-1]
    indices = _match_histograms(origins, counts[::2])
    if not counts or indices is None:
        return StoredState(
            position, status, sweep_count, rest[start:counts_start], variables, None, None
        )
    histogram_edges: PyTree = edges[-1]
    if isinstance(variables, dict) and len(edges) == len(indices):
        histogram_edges = {
            list(variables)[index]: x for index, x in zip(indices, edges, strict=True)
        }
    return StoredState(
        position, status, sweep_count, rest[start:], variables, histogram_edges, None
    )


def _name_variables(arrays: list[np.ndarray], names: Sequence[str] | None) -> PyTree:
    if names is None:
        width = len(str(len(arrays) - 1))
        variables = {f"variable_{index:0{width}}": array for index, array in enumerate(arrays)}
        return arrays[0] if len(arrays) == 1 else variables
    if len(set(names)) != len(arrays) or len(names) != len(arrays):
        raise ValueError(
            f"names must have a distinct name for each of the {len(arrays)} stored variables, "
            f"but got {list(names)}."
        )
    return dict(zip(sorted(names), arrays, strict=True))  # JAX flattens a dict in sorted order.


def _are_moments(arrays: list[np.ndarray]) -> bool:
    """Return whether these are three (chain, ...) and four (chain, batch, ...) float arrays."""
    if len(arrays) != _MOMENT_COUNT or any(array.dtype.kind != "f" for array in arrays):
        return False
    shape, table_shape = arrays[0].shape, arrays[-1].shape
    has_batch_axis = len(table_shape) > 1 and table_shape[:1] + table_shape[2:] == shape
    return has_batch_axis and [x.shape for x in arrays] == [shape] * 3 + [table_shape] * 4


def _are_edges(array: np.ndarray, bin_count: int) -> bool:
    return array.shape == (bin_count + 1,) and bool((np.diff(array) > 0).all())


def _match_histograms(origins: list[np.ndarray], counts: list[np.ndarray]) -> list[int] | None:
    """Return the index of the variable of each histogram, or None if the shapes are ambiguous."""

    def match_in_order(indices: range, histograms: list[np.ndarray]) -> list[int]:
        remaining = iter(indices)
        return [
            next(index for index in remaining if origins[index].shape[1:] == array.shape[1:-1])
            for array in histograms
        ]

    earliest = match_in_order(range(len(origins)), counts)
    latest = match_in_order(range(len(origins))[::-1], counts[::-1])[::-1]
    return earliest if earliest == latest else None
