"""The replicas of parallel tempering: extra chains of a model's sweep, or a `vmap` of a path.

Arguments and results have the axes (chain, replica, ...), with the coldest replica first.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.checks import Check, Failure
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import PyTree, derived, pytree_dataclass, select_tree
from jaxsample.models.model_sweep import Conditions, ModelSweep, SweepState
from jaxsample.models.split_sums import add_parts
from jaxsample.random.streams import Stream
from jaxsample.temperature.annealing_path import AnnealingPath, PathState


@pytree_dataclass
class Replicas(abc.ABC):
    """One replica of each chain at each β. Methods without a docstring are as in `Kernel`."""

    sweep: Any
    """The kernel of a single replica."""
    replica_count: int = derived(is_static=True)

    @abc.abstractmethod
    def init(self, positions: PyTree, betas: Array) -> PyTree: ...

    @abc.abstractmethod
    def set_betas(self, betas: Array, state: PyTree) -> PyTree:
        """Return `state` with a different ladder."""

    @abc.abstractmethod
    def step(self, stream: Stream, chains: Array, state: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def compute_swap_log_ratios(self, state: PyTree, betas: Array) -> Array:
        """Return the log acceptance ratio of swapping each replica with the next."""

    @abc.abstractmethod
    def swap_replicas(self, is_swapped: Array, state: PyTree) -> PyTree:
        """Swap the positions of replicas k and k + 1 where `is_swapped[:, k]` is True."""

    @abc.abstractmethod
    def get_coldest_state(self, state: PyTree) -> PyTree:
        """Return a state of the coldest replica for `sweep.position` and `sweep.recorded`."""

    @abc.abstractmethod
    def position(self, state: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def get_failure(self, state: PyTree) -> Failure: ...

    @property
    def chains_together(self) -> int:
        return self.sweep.chains_together

    def get_record_fast_path(
        self, function: PartitionedPyTree
    ) -> Callable[[PyTree], PyTree] | None:
        """Return an equivalent of `function` that reads the state directly, if there is one."""
        return None

    def check_final_state(self, state: PyTree) -> list[Check]:
        """Return the final checks of the coldest replica."""
        return []

    def tuning(self, state: PyTree) -> PyTree:
        return None

    def with_tuning(self, state: PyTree, tuning: PyTree) -> PyTree:
        return state


@pytree_dataclass
class ModelReplicas(Replicas):
    """Replicas as consecutive chains of one sweep, so that a single chain fills packed words."""

    sweep: ModelSweep

    @property
    def chains_together(self) -> int:
        return math.lcm(self.sweep.chains_together, self.replica_count) // self.replica_count

    def init(self, positions: PyTree, betas: Array) -> SweepState:
        flat_positions = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), positions)
        chain_count = len(jax.tree.leaves(positions)[0])
        return self._replicate_sweep(betas, chain_count).init(flat_positions)

    def set_betas(self, betas: Array, state: SweepState) -> SweepState:
        sweep = self._replicate_sweep(betas, len(state.status) // self.replica_count)
        return sweep.set_beta(sweep.conditions.beta, state)

    def step(self, stream: Stream, chains: Array, state: SweepState) -> SweepState:
        indices = chains[0] * self.replica_count + jnp.arange(len(state.status), dtype=chains.dtype)
        # `step` reads β from the state, so the zeros are placeholders.
        sweep = self._replicate_sweep(jnp.zeros(self.replica_count), len(chains))
        return sweep.step(stream, indices, state)

    def compute_swap_log_ratios(self, state: SweepState, betas: Array) -> Array:
        parts = self._split_replica_axis(self.sweep.compute_energy_parts(state, self.sweep.model))
        return jnp.diff(betas) * add_parts(jnp.diff(part, axis=1) for part in parts)

    def swap_replicas(self, is_swapped: Array, state: SweepState) -> SweepState:
        swaps_with_next = jnp.pad(is_swapped, [(0, 0), (0, 1)]).ravel()
        return state._replace(values=self.sweep.swap_adjacent_chains(swaps_with_next, state.values))

    def get_coldest_state(self, state: SweepState) -> SweepState:
        return self.sweep.take_strided_chains(self.replica_count, state)

    def position(self, state: SweepState) -> PyTree:
        return self._split_replica_axis(self.sweep.position(state))

    def get_failure(self, state: SweepState) -> Failure:
        return self._split_replica_axis(self.sweep.get_failure(state))

    def get_record_fast_path(
        self, function: PartitionedPyTree
    ) -> Callable[[SweepState], PyTree] | None:
        fast_path = self.sweep.get_record_fast_path(function)
        return fast_path and (lambda state: self._split_replica_axis(fast_path(state)))

    def _replicate_sweep(self, betas: Array, chain_count: int) -> ModelSweep:
        """Return the sweep over `chain_count * replica_count` chains."""
        clamp = jax.tree.map(
            lambda x: x if x.ndim == 1 else jnp.repeat(x, self.replica_count, axis=0),
            self.sweep.conditions.clamp,
        )
        conditions = Conditions(jnp.tile(betas, chain_count), clamp)
        return dataclasses.replace(self.sweep, conditions=conditions)

    def _split_replica_axis(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.reshape(-1, self.replica_count, *x.shape[1:]), tree)


_REPLICA_AXES: Any = PathState(0, 1, 1, 1)  # type: ignore[arg-type]


@pytree_dataclass
class PathReplicas(Replicas):
    """Replicas as a `vmap` over β. A swap exchanges positions; step sizes stay with their β."""

    sweep: AnnealingPath

    def init(self, positions: PyTree, betas: Array) -> PathState:
        return self.set_betas(betas, jax.vmap(self.sweep.init, 1, _REPLICA_AXES)(positions))

    def set_betas(self, betas: Array, state: PathState) -> PathState:
        return self.sweep.set_beta(betas, state)

    def step(self, stream: Stream, chains: Array, state: PathState) -> PathState:
        streams = stream.fold_in(jnp.arange(self.replica_count))
        step_replicas = jax.vmap(self.sweep.step, (0, None, _REPLICA_AXES), _REPLICA_AXES)
        return step_replicas(streams, chains, state)

    def compute_swap_log_ratios(self, state: PathState, betas: Array) -> Array:
        compute_log_ratios = jax.vmap(self.sweep.compute_log_ratio, (_REPLICA_AXES, 0, 0), 1)
        hotter, colder = jnp.append(betas[1:], betas[-1]), jnp.append(betas[0], betas[:-1])
        return (
            compute_log_ratios(state, betas, hotter)[:, :-1]
            + compute_log_ratios(state, betas, colder)[:, 1:]
        )

    def swap_replicas(self, is_swapped: Array, state: PathState) -> PathState:
        return state._replace(position=swap_adjacent_replicas(is_swapped, state.position))

    def get_coldest_state(self, state: PathState) -> PathState:
        return state._replace(position=jax.tree.map(lambda leaf: leaf[:, 0], state.position))

    def position(self, state: PathState) -> PyTree:
        return state.position

    def get_failure(self, state: PathState) -> Failure:
        return state.failure

    def check_final_state(self, state: PathState) -> list[Check]:
        coldest_state = self.get_coldest_state(state)._replace(beta=state.beta[0])
        return self.sweep.check_final_state(coldest_state)

    def tuning(self, state: PathState) -> PyTree:
        return state.tuning

    def with_tuning(self, state: PathState, tuning: PyTree) -> PathState:
        return state._replace(tuning=tuning)


def swap_adjacent_replicas(is_swapped: Array, tree: PyTree) -> PyTree:
    """Swap entries k and k + 1 on axis 1 of each leaf, where `is_swapped[:, k]` is True."""

    def roll_replicas(shift: int) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.roll(leaf, shift, axis=1), tree)

    takes_next, takes_previous = (jnp.pad(is_swapped, [(0, 0), pad]) for pad in ((0, 1), (1, 0)))
    return select_tree(
        takes_next, roll_replicas(-1), select_tree(takes_previous, roll_replicas(1), tree)
    )
