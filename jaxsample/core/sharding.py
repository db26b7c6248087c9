"""Shard chains over the devices of a mesh, which may span processes."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
lazy from jax.experimental.multihost_utils import process_allgather

from jaxsample.core.pytree import PyTree
from jaxsample.core.trace_state import is_eager


@dataclasses.dataclass(frozen=True)
class ChainSharding:
    """Each device runs `chains_per_device` consecutive chains. Those past the last are padding."""

    num_chains: int
    chains_per_device: int
    mesh: Mesh | None = None

    @staticmethod
    def create(num_chains: int, mesh: Any = None, multiple: int = 1) -> ChainSharding:
        """Shard the chains over all axes of `mesh`, with boundaries at multiples of `multiple`."""
        if mesh is None:
            return ChainSharding(num_chains, num_chains)
        if not isinstance(mesh, Mesh):
            raise TypeError(
                "mesh must be a jax.sharding.Mesh, such as "
                f"jax.make_mesh((jax.device_count(),), ('chains',)), but got {mesh!r:.80}."
            )
        size = min(multiple * math.ceil(num_chains / mesh.size / multiple), num_chains)
        # With `Auto` axes, results can be combined with arrays that are not on the mesh.
        axis_types = (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
        return ChainSharding(
            num_chains, size, Mesh(mesh.devices, mesh.axis_names, axis_types=axis_types)
        )

    @property
    def device_count(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def padding_count(self) -> int:
        return self.device_count * self.chains_per_device - self.num_chains

    @property
    def spans_processes(self) -> bool:
        return bool(self.mesh and self.mesh.is_multi_process)

    def use_mesh(self) -> AbstractContextManager[Any]:
        """Return a context in which JAX accepts this mesh, whatever the caller's context mesh."""
        if self.mesh and not is_eager():
            return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)
        return clear_context_mesh() if self.mesh else nullcontext()

    def shard_map(
        self, function: Callable[..., PyTree], replicated: PyTree, sharded: PyTree
    ) -> PyTree:
        """Return `function(replicated, sharded)` of each device, concatenated on the first axis."""
        if self.mesh is None:
            return function(replicated, sharded)
        replicated_spec, sharded_spec = PartitionSpec(), PartitionSpec(self.mesh.axis_names)
        # Samplers' loop carries start as constants, which `check_vma` treats as replicated.
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=(replicated_spec, sharded_spec),
            out_specs=sharded_spec,
            check_vma=False,
        )(replicated, sharded)

    def get_chain_indices(self) -> Array:
        """Inside `shard_map`, return the global indices of this device's chains."""
        offset = lax.axis_index(self.mesh.axis_names) * self.chains_per_device if self.mesh else 0
        return jnp.arange(self.chains_per_device, dtype=jnp.uint32) + jnp.uint32(offset)

    def take_local_rows(self, array: Array, has_chains: bool) -> Array:
        """Inside `shard_map`, return this device's rows of `array`, or all unless `has_chains`."""
        if not (self.mesh and has_chains):
            return array
        return jnp.take(array, self.get_chain_indices(), axis=0, mode="clip")

    def get_unpadded_mask(self) -> Array:
        """Inside `shard_map`, return a mask of the chains that are not padding."""
        return (
            self.get_chain_indices() < self.num_chains
            if self.padding_count
            else jnp.ones(self.chains_per_device, bool)
        )

    def all_reduce_mean(self, fractions: Array) -> Array:
        """Inside `shard_map`, return the mean over all chains of values in [0, 1]."""
        # Summed in fixed point, so that the device count does not affect the rounding.
        scale = 2 ** (31 - self.num_chains.bit_length())
        fixed_point = jnp.rint(fractions * scale).astype(jnp.uint32)
        total = jnp.where(self.get_unpadded_mask(), fixed_point.T, 0).sum(axis=-1, dtype=jnp.uint32)
        total = lax.psum(total, self.mesh.axis_names) if self.mesh else total
        return total.astype(fractions.dtype) / (scale * self.num_chains)

    def pad_chains(self, tree: PyTree) -> PyTree:
        """Pad the first axis of each leaf with copies of the last chain."""
        if not self.padding_count:
            return tree
        rows = np.minimum(np.arange(self.num_chains + self.padding_count), self.num_chains - 1)
        return jax.tree.map(lambda leaf: leaf[rows], tree)

    def remove_padding(self, tree: PyTree) -> PyTree:
        """Undo `pad_chains`. JAX cannot shard unevenly, so the result may be replicated."""
        if not (self.mesh and self.padding_count):
            return tree
        unpadded = jax.tree.map(lambda leaf: leaf[: self.num_chains], tree)
        return lax.with_sharding_constraint(unpadded, self._get_sharding(is_sharded=True))

    def put_on_mesh(self, tree: PyTree, is_sharded: bool = False) -> PyTree:
        """Return `tree` on the mesh: sharded if `is_sharded` and it divides evenly, or replicated.

        Without a mesh, multi-device arrays move to one device, and other leaves are unchanged.
        """
        sharding = self._get_sharding(is_sharded)

        def put_leaf(leaf: Any) -> Array:
            if self._is_on_mesh(leaf):
                return leaf
            if jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key):
                data = put_leaf(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
            via_host = self.spans_processes or self.mesh is None
            return jax.device_put(to_host(leaf) if via_host else leaf, sharding)

        return jax.tree.map(put_leaf, tree)

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum of each value over all processes, so that they branch alike."""
        return (
            _all_gather(np.float32([values])).max(axis=0).tolist()
            if self.spans_processes
            else [*values]
        )

    def _get_sharding(self, is_sharded: bool) -> NamedSharding | None:
        if self.mesh is None:
            return None
        shards_evenly = is_sharded and self.num_chains % self.device_count == 0
        spec = PartitionSpec(self.mesh.axis_names) if shards_evenly else PartitionSpec()
        return NamedSharding(self.mesh, spec)

    def _is_on_mesh(self, leaf: Any) -> bool:
        if self.mesh is None:
            return not isinstance(leaf, jax.Array) or len(leaf.sharding.device_set) == 1
        return getattr(getattr(leaf, "sharding", None), "mesh", None) == self.mesh


@contextmanager
def clear_context_mesh() -> Iterator[None]:
    """Unset the caller's mesh in an eager call, since JAX rejects arrays on any other mesh."""
    with jax.set_mesh(None) if is_eager() else nullcontext():
        yield


def to_host(tree: PyTree) -> PyTree:
    """Copy the arrays of a pytree to the host, like `jax.device_get`, also if they span processes.

    If an array is sharded over several processes, every one of them must make this call.

    Args:
        tree: Any pytree, such as `run.draws`.

    Returns:
        The pytree with a complete NumPy array in place of each JAX array.

    Examples:
        >>> js.to_host({"x": jnp.arange(3)})
        {'x': array([0, 1, 2], dtype=int32)}
    """

    def fetch_leaf(leaf: Any) -> Any:
        is_local = not isinstance(leaf, jax.Array) or leaf.is_fully_addressable
        return jax.device_get(leaf) if is_local or leaf.is_fully_replicated else _all_gather(leaf)

    return jax.tree.map(fetch_leaf, tree)


def _all_gather(array: Any) -> Any:
    return process_allgather(array, tiled=True)
