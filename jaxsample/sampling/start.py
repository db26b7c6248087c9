"""The `start` argument in its several forms, and the `State` that each defines."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.pytree import PyTree, count_rows, format_tree, pytree_dataclass, static
from jaxsample.core.validation import as_arrays, as_count, check_callable
from jaxsample.graphs.labels import Labels, align_sites, is_pandas, match_labels
from jaxsample.kernel import Kernel
from jaxsample.models.model_sweep import ModelSweep
from jaxsample.random.streams import Stream
from jaxsample.tracing.faults.key_reuse import mark_run_stream

DEFAULT_NUM_CHAINS = 4


@pytree_dataclass
class State:
    """The state of a set of chains. Pass it to `js.sample` as `start` to continue them.

    Attributes:
        position: The latest value of each chain, with chains on the first axis.
        status: For each chain, 0 or the code of its first failure.
        sweep_count: The number of sweeps so far, as the high and low uint32 words of a 64-bit
            integer. It addresses the next random bits, so a continued run never reuses noise.
        tuning: The rest of the kernel's state, such as step sizes or hotter replicas.
        column_labels: The columns of a DataFrame passed to `js.per_chain`, until `js.sample`
            matches them to the sites of a model.

    Examples:
        >>> state = js.per_chain([[5.0, 5.0], [5.0, -5.0], [-5.0, 5.0]])
        >>> isinstance(state, js.State), state.position.shape, state.sweep_count.tolist()
        (True, (3, 2), [0, 0])
    """

    position: PyTree
    status: Array
    sweep_count: Array
    tuning: PyTree = None
    column_labels: Labels | None = static(default=None)

    def __repr__(self) -> str:
        return f"State(position={format_tree(self.position)})"


def per_chain(positions: PyTree) -> State:
    """Specify a separate start for each chain.

    Args:
        positions: A pytree of arrays with chains on the first axis, or a DataFrame with a row for
            each chain and a column for each labeled site.

    Returns:
        The `js.State` in which chain c is at `positions[c]`, with a sweep count of zero.

    Raises:
        TypeError: `positions` contains a JAX key.
        ValueError: The arrays do not share a nonempty first axis.

    Examples:
        >>> js.per_chain({"x": [[5.0, 5.0], [5.0, -5.0], [-5.0, 5.0]]})
        State(position={'x': float32[3,2]})
    """
    is_dataframe = is_pandas(positions) and positions.ndim == 2
    labels = Labels(tuple(positions.columns)) if is_dataframe else None
    positions = as_arrays(positions, "per_chain's positions")
    if any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in jax.tree.leaves(positions)):
        raise TypeError(
            f"A start cannot hold JAX keys, but got {format_tree(positions):.300}. Remove them: "
            "each block receives a new key in every sweep."
        )
    if not (num_chains := count_rows(positions)):
        raise ValueError(
            "per_chain needs arrays that all have the number of chains as their first axis, "
            f"but got {format_tree(positions)}."
        )
    return State(
        positions, jnp.zeros(num_chains, jnp.int32), jnp.zeros(2, jnp.uint32), None, labels
    )


def normalize_start(start: Any, num_chains: Any, kernel: Kernel) -> tuple[PyTree, int]:
    """Return `start` as a pytree that can be an argument of `jit`, and the number of chains."""
    start = _align_start(start, kernel)
    if num_chains is not None:
        num_chains = as_count(num_chains, "num_chains")
    if isinstance(start, State):
        if start.status.ndim != 1:
            raise ValueError(
                f"start came out of jax.vmap: its status has shape {start.status.shape}. "
                "Continue it under jax.vmap too."
            )
        if num_chains not in (None, len(start.status)):
            raise ValueError(
                f"num_chains is {num_chains}, but start has {len(start.status)} chains."
            )
        num_chains = len(start.status)
    elif callable(start):
        check_callable(start, "start", ("key",))
        start = partition_function(start)
    elif start is not None:
        start = as_arrays(start, "start")
    if num_chains and kernel.num_chains not in (None, num_chains):
        raise ValueError(
            f"There are {num_chains} chains, but beta or clamp is for {kernel.num_chains}. "
            "Make num_chains or start match it."
        )
    return start, num_chains or kernel.num_chains or DEFAULT_NUM_CHAINS


def make_initial_state(
    start: PyTree, kernel: Kernel, stream: Stream, chain_indices: Array
) -> State:
    """Return the `State` that a result of `normalize_start` defines for `chain_indices`."""
    mark_run_stream(stream)
    if isinstance(start, State):
        return start

    def make_position(chain_index: Array) -> PyTree:
        key = stream.for_chain(chain_index).as_key()
        if start is None:
            return kernel.random_start(key)
        if isinstance(start, PartitionedPyTree):
            return as_arrays(_align_start(start(key), kernel), "start(key)")
        return start

    return per_chain(jax.vmap(make_position)(chain_indices))


def _find_site_labels(kernel: Kernel) -> Sequence[Hashable] | None:
    """Return the site labels of the built-in model that `kernel` sweeps, if it has any."""
    for node in jax.tree.leaves(kernel, is_leaf=lambda node: isinstance(node, ModelSweep)):
        if isinstance(node, ModelSweep):
            return node.model._site_labels
    return None


def _align_start(start: Any, kernel: Kernel) -> Any:
    """Return a start from pandas in the order of the model's sites, and any other unchanged."""
    if is_pandas(start):
        return align_sites(start, _find_site_labels(kernel), "start")
    if not isinstance(start, State) or start.column_labels is None:
        return start
    position = start.position
    if labels := _find_site_labels(kernel):
        indices = match_labels(start.column_labels.names, labels, "per_chain's positions")
        position = position[:, np.array(indices)]
    return dataclasses.replace(start, position=position, column_labels=None)
