"""One sweep of a nested kernel as a block of a Gibbs sweep."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxsample.core.checks import Failure
from jaxsample.core.errors import check_conditions
from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.pytree import PyTree, pytree_dataclass
from jaxsample.core.validation import check_callable
from jaxsample.gibbs_sampling.blocks.base import Block, BlockInput, BlockOutput
from jaxsample.kernel import Kernel
from jaxsample.models.model_sweep import ModelSweep
from jaxsample.random.packed_bernoulli import WORD_BITS
from jaxsample.random.streams import make_stream

_MESSAGE_PREFIX = "in its sweep, "


def sweep(kernel_given_rest: Callable[[Mapping[str, Any], Any], Kernel]) -> Block:
    """Return a block that applies one sweep of a nested kernel to the block's current value.

    If only the `beta` and `clamp` of a model's `gibbs` kernel depend on `rest`, all chains are
    swept together in the model's own state layout. If its weights do, each chain is swept
    separately, which is several times slower.

    Args:
        kernel_given_rest: `kernel_given_rest(rest, params)` returns a kernel for one chain, whose
            target is the block's conditional distribution. That kernel cannot have a separate
            burn-in phase, as those with `js.slice`, `js.metropolis`, `js.log_concave` or
            `js.from_blackjax` blocks do.

    Returns:
        A block for `js.gibbs`.

    Raises:
        TypeError: If `kernel_given_rest` does not take `(rest, params)`.

    Examples:
        >>> gaussian = js.Gaussian.from_covariance([0, 0], [[1, 0.5], [0.5, 1]])
        >>> kernel = js.gibbs({"x": js.sweep(lambda rest, model: model.gibbs())}, gaussian)
        >>> js.sample(key, kernel, {"x": [0.0, 0.0]}, num_draws=10).draws["x"].shape
        (4, 10, 2)
    """
    check_callable(kernel_given_rest, "kernel_given_rest", ("rest", "params"))
    return KernelBlock(partition_function(kernel_given_rest))


@pytree_dataclass
class KernelBlock(Block):
    """The block of `js.sweep`."""

    kernel_given_rest: PartitionedPyTree

    chains_together = WORD_BITS

    def update(self, inputs: BlockInput) -> BlockOutput:
        chain_index, kernel = jnp.uint32(inputs.chain_index), self._make_kernel(inputs)
        position, failure = _sweep_batchable(inputs.key, chain_index, kernel, inputs.value)
        check_conditions(failure.to_checks(), _MESSAGE_PREFIX)
        return BlockOutput(position)

    def check_final_value(self, inputs: BlockInput) -> None:
        # The nested kernel checks for NaN itself, since it may mask NaN, as a `clamp` does.
        kernel = inputs.call_with_checks(
            self.kernel_given_rest, lambda: self._make_kernel(inputs), detects_nan=False
        )
        state = kernel.init(_add_chain_axis(inputs.value))
        check_conditions(kernel.check_final_state(state), _MESSAGE_PREFIX)

    def _make_kernel(self, inputs: BlockInput) -> Kernel:
        kernel = self.kernel_given_rest(inputs.rest, inputs.params)
        if not isinstance(kernel, Kernel) or kernel.num_chains is not None:
            raise TypeError(
                "js.sweep's kernel_given_rest must return a kernel for one chain, such as "
                f"model.gibbs(beta=rest['beta']), but returned {kernel!r:.80}."
            )
        if kernel.warming_up() is not kernel:
            raise TypeError(
                f"js.sweep's kernel_given_rest returned {kernel!r:.80}, whose blocks have a "
                "burn-in phase that js.sweep cannot run. Move those blocks to the outer js.gibbs."
            )
        return kernel


def _add_chain_axis(position: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[None], position)


def _sweep_chains(
    key: Array, chain_index: Array, kernel: Kernel, positions: PyTree
) -> tuple[PyTree, Failure]:
    """Sweep consecutive chains together, given the key and the global index of the first."""
    chain_count = len(jax.tree.leaves(positions)[0])
    chain_indices = chain_index + jnp.arange(chain_count, dtype=jnp.uint32)
    # Recover the stream of chain 0, so that the draws do not depend on the sharding.
    stream = make_stream(key).for_chain(-chain_index).fold_in(0)
    state = kernel.step(stream, chain_indices, kernel.init(positions))
    return kernel.position(state), kernel.get_failure(state)


def _sweep_single_chain(
    key: Array, chain_index: Array, kernel: Kernel, position: PyTree
) -> tuple[PyTree, Failure]:
    """Sweep a batch of one chain. Only the batching rule needs `chain_index`."""
    result = _sweep_chains(key, jnp.uint32(0), kernel, _add_chain_axis(position))
    return jax.tree.map(lambda leaf: leaf[0], result)


_sweep_batchable = custom_vmap(_sweep_single_chain)


@_sweep_batchable.def_vmap
def _batch_sweep(
    axis_size: int,
    in_batched: PyTree,
    key: Array,
    chain_index: Array,
    kernel: Kernel,
    positions: PyTree,
) -> tuple[PyTree, PyTree]:
    """Sweep all chains together if only a model's conditions are batched; otherwise use `vmap`."""
    # `custom_vmap` has moved the batch axis of each batched argument to the front.
    is_key_batched, is_index_batched, is_kernel_batched, is_position_batched = in_batched
    if isinstance(kernel, ModelSweep) and not any(
        jax.tree.leaves(dataclasses.replace(is_kernel_batched, conditions=None))
    ):
        positions = jax.tree.map(
            lambda x, is_batched: x if is_batched else jnp.broadcast_to(x, (axis_size, *x.shape)),
            positions,
            is_position_batched,
        )
        first_key = key[0] if is_key_batched else key
        first_index = chain_index[0] if is_index_batched else chain_index
        result = _sweep_chains(first_key, first_index, kernel, positions)
    else:
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(in_batched))
        # `jit` traces every argument, as `custom_vmap` does. Concrete arrays would give other
        # checks, and so a `Failure` with another structure.
        sweep_chains = jax.jit(jax.vmap(_sweep_single_chain, in_axes))
        result = sweep_chains(key, chain_index, kernel, positions)
    return result, jax.tree.map(lambda _: True, result)
