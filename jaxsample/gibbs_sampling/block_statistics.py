"""`run.stats` of a Gibbs kernel with adaptive blocks: step sizes and divergence counts."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsample.core.pytree import PyTree, pytree_dataclass
from jaxsample.core.sharding import to_host
from jaxsample.gibbs_sampling.blocks.step_sizes import StepSizeState
from jaxsample.kernel import KernelStatistics


@pytree_dataclass
class BlockStatistics(KernelStatistics):
    """The `run.stats` of a Gibbs kernel that has adaptive blocks.

    Both dicts are keyed by block name. The names of a joint block are joined with "_".

    Attributes:
        step_sizes: For each adaptive block, the step size or slice width, with a leading chain
            axis.
        divergences: For each BlackJAX block, the number of divergent transitions of each chain
            since burn-in.

    Examples:
        >>> kernel = js.gibbs({"x": js.metropolis(lambda x, rest, params: -(x**2) / 2)})
        >>> stats = js.sample(key, kernel, {"x": 0.0}, num_draws=1).stats
        >>> stats.step_sizes["x"].shape, stats.divergences
        ((4,), {})
    """

    step_sizes: dict[str, Array]
    divergences: dict[str, Array]

    def get_problems(self) -> tuple[str, ...]:
        """Return one warning for each block with divergent transitions."""
        return tuple(
            warning
            for name, counts in self.divergences.items()
            for warning in format_divergence_warnings(f"The block {name!r}", counts)
        )

    def get_chain_arrays(self) -> dict[str, tuple[Array, tuple[str, ...]]]:
        """Return the arrays `step_size_<block>` and `divergences_<block>`, without axis names."""
        step_sizes = {f"step_size_{name}": (x, ()) for name, x in self.step_sizes.items()}
        return step_sizes | {f"divergences_{name}": (x, ()) for name, x in self.divergences.items()}


class DivergenceCounter(NamedTuple):
    """The tuning state of a block whose trajectories can diverge."""

    step_size_state: StepSizeState
    divergence_count: Array

    @property
    def step_size(self) -> Array:
        return self.step_size_state.step_size


def collect_block_statistics(tunings: dict[str, PyTree]) -> BlockStatistics:
    """Return the statistics, given the tuning state of each adaptive block by its name."""
    counts = {name: get_divergence_count(tuning) for name, tuning in tunings.items()}
    return BlockStatistics(
        step_sizes={name: tuning.step_size for name, tuning in tunings.items()},
        divergences={name: count for name, count in counts.items() if count is not None},
    )


def get_divergence_count(tuning: PyTree) -> Array | None:
    """Return the sum of the divergence counts in a pytree of tuning states, or None if none."""
    nodes = jax.tree.leaves(tuning, is_leaf=lambda node: isinstance(node, DivergenceCounter))
    counts = [node.divergence_count for node in nodes if isinstance(node, DivergenceCounter)]
    return sum(counts[1:], counts[0]) if counts else None


def format_divergence_warnings(subject: str, counts: Array | None) -> tuple[str, ...]:
    """Return a warning about `subject` if any per-chain count is positive, and otherwise ()."""
    if counts is None or not (chain_counts := to_host(counts)).any():
        return ()
    return (
        f"{subject} had {chain_counts.sum():,} divergent transitions after burn-in, in "
        f"{np.count_nonzero(chain_counts):,} of {chain_counts.size:,} chains, so its draws may "
        "miss a region of high curvature. Increase target_acceptance, or reparameterize.",
    )
