"""One block with all other variables fixed: its draws, and the density that they should follow."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.core.checks import Failure
from jaxsample.core.errors import check_conditions
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import PyTree, pytree_dataclass, select_tree, static
from jaxsample.core.validation import as_scalar
from jaxsample.gibbs_sampling.blocks.user_block import UserBlock
from jaxsample.gibbs_sampling.kernel import (
    UNNAMED_VARIABLE,
    GibbsKernel,
    Variables,
    get_variable_names,
)
from jaxsample.random.streams import make_stream
from jaxsample.tracing.check_collection import collect_checks
from jaxsample.tracing.compilation import jit_entry_point, use_standard_config
from jaxsample.tracing.inspection import find_largest_array_size


def compute_joint_log_density(
    kernel: GibbsKernel, log_density: PartitionedPyTree, variables: Variables
) -> Array:
    """Evaluate the user's joint log density for one chain."""
    position = variables.get(UNNAMED_VARIABLE, variables)
    return as_scalar(log_density(position, kernel.params.value), "log_density")


@pytree_dataclass
class BlockUnderTest:
    """A block at one state. A *value* is a dict of its variables; a *point* is a flat value."""

    kernel: GibbsKernel
    joint_log_density: PartitionedPyTree
    variables: Variables
    tuning: PyTree
    block_index: int = static()

    @property
    def value(self) -> Variables:
        names = get_variable_names(self.kernel.names[self.block_index])
        return {name: self.variables[name] for name in names}

    @property
    def leaf_sizes(self) -> list[int]:
        return [leaf.size for leaf in jax.tree.leaves(self.value)]

    @property
    def is_exact(self) -> bool:
        """Whether one update is intended to be an exact draw from the conditional."""
        block = self.kernel.blocks[self.block_index]
        return isinstance(block, UserBlock) and not block.reads_current_value

    def flatten(self, value: Variables) -> Array:
        return jnp.concatenate([leaf.ravel().astype(float) for leaf in jax.tree.leaves(value)])

    def unflatten(self, point: Array) -> Variables:
        leaves, treedef = jax.tree.flatten(self.value)
        parts = zip(jnp.split(point, np.cumsum(self.leaf_sizes)[:-1]), leaves, strict=True)
        arrays = [part.reshape(leaf.shape).astype(leaf.dtype) for part, leaf in parts]
        return jax.tree.unflatten(treedef, arrays)

    def compute_log_density(self, point: Array) -> Array:
        variables = self.variables | self.unflatten(point)
        return compute_joint_log_density(self.kernel, self.joint_log_density, variables)

    def get_leaf_names(self) -> list[str]:
        paths = [path for path, _ in jax.tree.leaves_with_path(self.value)]
        names = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
        return [name.replace(UNNAMED_VARIABLE, "x") for name in names]

    def get_element_names(self) -> list[str]:
        return [
            f"{name}[{', '.join(map(str, index))}]" if index else name
            for name, leaf in zip(self.get_leaf_names(), jax.tree.leaves(self.value), strict=True)
            for index in np.ndindex(leaf.shape)
        ]

    def estimate_cost(self) -> int:
        """Return the size of the largest array in an update or the density."""

        def update_and_evaluate(block: BlockUnderTest) -> PyTree:
            kernel, variables = block.kernel, block.variables
            key = jax.random.key(0)
            updated = kernel.update_block(block.block_index, key, variables, block.tuning)
            return updated, compute_joint_log_density(kernel, block.joint_log_density, variables)

        with use_standard_config():
            return max(sum(self.leaf_sizes), find_largest_array_size(update_and_evaluate, self))


@jit_entry_point
def sample_block(
    key: Array, block: BlockUnderTest, starts: Variables, lag: int, *, chain_count: int
) -> tuple[Array, Array, Failure]:
    """Run `chain_count` independent chains of the block, cycling through `starts`.

    Returns:
        The points after `lag` updates, the points after `2 * lag` updates, and the first failure
        of any update. An exact block is updated only once.
    """
    stream = make_stream(key)

    def run_chain(chain_index: Array) -> tuple[Array, Array]:
        def update_value(step: Any, value: Variables) -> Variables:
            key = stream.fold_in(step).for_chain(chain_index).as_key()
            variables, checks, _ = block.kernel.update_block(
                block.block_index, key, block.variables | value, block.tuning
            )
            check_conditions(checks)
            new_value = {name: variables[name] for name in value}
            return jax.tree.map(lambda new, old: new.astype(old.dtype), new_value, value)

        def run_half(value: Variables, half_index: Array) -> tuple[Variables, Array]:
            value = lax.fori_loop(half_index * lag, (half_index + 1) * lag, update_value, value)
            return value, block.flatten(value)

        start = jax.tree.map(lambda leaf: leaf[chain_index % len(leaf)], starts)
        if block.is_exact:
            point = block.flatten(update_value(0, start))
            return point, point
        points = lax.scan(run_half, start, jnp.arange(2))[1]
        return points[0], points[1]

    def run_checked_chain(chain_index: Array) -> tuple[tuple[Array, Array], Failure]:
        points, checks = collect_checks(lambda: run_chain(chain_index))
        return points, Failure.create([]).extend(checks)

    (midpoints, endpoints), failures = jax.vmap(run_checked_chain)(jnp.arange(chain_count))
    first_failed = (failures.code != 0).argmax()
    return midpoints, endpoints, jax.tree.map(lambda leaf: leaf[first_failed], failures)


@jit_entry_point
def replace_invalid_starts(block: BlockUnderTest, starts: Variables) -> Variables:
    """Replace each start whose conditional log density is not finite with `block.value`."""

    def replace_start(start: Variables) -> Variables:
        is_finite = jnp.isfinite(block.compute_log_density(block.flatten(start)))
        return select_tree(is_finite, start, block.value)

    return jax.vmap(replace_start)(starts)
