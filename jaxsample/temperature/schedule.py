"""A kernel that runs one sweep at each β of a schedule, and updates an accumulator after each."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.checks import Failure
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import PyTree, pytree_dataclass
from jaxsample.core.sharding import ChainSharding
from jaxsample.kernel import Kernel
from jaxsample.random.streams import Stream
from jaxsample.sampling.run import Run


class ScheduledState(NamedTuple):
    """The state of a `ScheduledKernel`."""

    sweep_state: PyTree
    sweep_index: Array
    accumulator: PyTree


@pytree_dataclass
class ScheduledKernel(Kernel):
    """The base class of the kernels of `js.anneal` and `js.log_partition`.

    A subclass exports its accumulator through `tuning`, so that it arrives in
    `run.state.tuning`.
    """

    sweep: Any
    """A `ModelSweep` or an `AnnealingPath`: a kernel with `set_beta`."""
    betas: Array

    @abc.abstractmethod
    def init_accumulator(self, sweep_state: PyTree) -> PyTree:
        """Return the accumulator before the first sweep."""

    @abc.abstractmethod
    def update_accumulator(self, state: ScheduledState) -> PyTree:
        """Return the next accumulator, given the state after sweep `state.sweep_index`."""

    def get_beta(self, sweep_index: Array) -> Array:
        return lax.dynamic_index_in_dim(self.betas, sweep_index, keepdims=False)

    @property
    def chains_together(self) -> int:
        return self.sweep.chains_together

    def on(self, sharding: ChainSharding) -> Kernel:
        betas = sharding.take_local_rows(self.betas.T, has_chains=self.betas.ndim > 1).T
        return dataclasses.replace(self, sweep=self.sweep.on(sharding), betas=betas)

    def random_start(self, key: Array) -> PyTree:
        return self.sweep.random_start(key)

    def init(self, positions: PyTree) -> ScheduledState:
        sweep_state = self.sweep.init(positions)
        return ScheduledState(sweep_state, jnp.int32(0), self.init_accumulator(sweep_state))

    def step(self, stream: Stream, chains: Array, state: ScheduledState) -> ScheduledState:
        sweep_state = self.sweep.set_beta(self.get_beta(state.sweep_index), state.sweep_state)
        state = state._replace(sweep_state=self.sweep.step(stream, chains, sweep_state))
        return state._replace(
            sweep_index=state.sweep_index + 1, accumulator=self.update_accumulator(state)
        )

    def position(self, state: ScheduledState) -> PyTree:
        return self.sweep.position(state.sweep_state)

    def recorded(self, function: PartitionedPyTree | None, state: ScheduledState) -> PyTree:
        return self.sweep.recorded(function, state.sweep_state)

    def status(self, state: ScheduledState) -> Array:
        return self.sweep.status(state.sweep_state)

    def get_failure(self, state: ScheduledState) -> Failure:
        failure = self.sweep.get_failure(state.sweep_state)
        return dataclasses.replace(failure, code=self.status(state))


def remove_accumulator(run: Run) -> Run:
    """Return the run of a `ScheduledKernel` without the accumulator in `run.state.tuning`."""
    return dataclasses.replace(run, state=dataclasses.replace(run.state, tuning=None))
