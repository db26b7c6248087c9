"""The positive and negative phases of contrastive divergence, for each kind of model.

The gradient of the negative log-likelihood is the gradient of the mean energy of the data (the
positive phase) minus that of the mean energy of the model's draws (the negative phase), with both
sets of positions treated as constants.
"""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.errors import fill_invalid, is_tree_finite
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import PyTree, format_tree, pytree_dataclass, static
from jaxsample.core.sharding import ChainSharding
from jaxsample.core.validation import as_scalar
from jaxsample.graphs.graph import Graph
from jaxsample.kernel import Kernel, as_kernel
from jaxsample.models.categorical import CategoricalModel
from jaxsample.models.graph_model import GraphModel
from jaxsample.models.model_sweep import (
    FORBIDDEN_CLAMP,
    INVALID_CLAMP,
    INVALID_START,
    Clamp,
    Conditions,
)
from jaxsample.models.rbm import RBM
from jaxsample.models.rbm_sweep import HIDDEN, VISIBLE, sample_batch_layer, sweep_layers
from jaxsample.numerics.reductions import sum_over_rows
from jaxsample.random.streams import Stream
from jaxsample.sampling.batching import SweepCounts
from jaxsample.sampling.driver import add_sweep_count, get_sweep_stream
from jaxsample.sampling.program import SamplingProgram
from jaxsample.sampling.run import Run
from jaxsample.sampling.start import State, make_initial_state, per_chain
from jaxsample.tracing.compilation import prevent_cpu_fusion


class PhaseResult(NamedTuple):
    """The result of both phases on one batch."""

    loss: Array
    run: Run
    """The chains of the negative phase."""
    is_batch_valid: Array
    """Whether every example is in the model's support."""


@pytree_dataclass
class Phases(abc.ABC):
    """The part of contrastive divergence that depends on the kind of model."""

    num_sweeps: int = static()
    persistent: bool = static()

    @abc.abstractmethod
    def init_chains(self, stream: Stream, params: PyTree, batch: PyTree) -> State:
        """Return one chain at each row of `batch`."""

    @abc.abstractmethod
    def compute_loss(
        self, stream: Stream, params: PyTree, state: State, batch: PyTree
    ) -> PhaseResult:
        """Advance the chains in `state` by `num_sweeps`, and return the loss on `batch`."""

    @property
    @abc.abstractmethod
    def valid_data_text(self) -> str:
        """The completion of the error message "the data must be …"."""

    def get_model(self) -> GraphModel | RBM | None:
        """Return the built-in model, or None for a user-defined energy."""
        return None

    def _run_negative_phase(
        self, stream: Stream, kernel: Kernel, state: State, data: PyTree
    ) -> tuple[Run, PyTree]:
        if not self.persistent:
            start = per_chain(data)
            state = dataclasses.replace(state, position=start.position, status=start.status)
        return _run_sweeps(stream, kernel, state, self.num_sweeps)


@pytree_dataclass
class CustomEnergyPhases(Phases):
    """The phases of a user-defined `make_kernel(params)` and `energy(x, params)`."""

    make_kernel: PartitionedPyTree
    energy: PartitionedPyTree

    def init_chains(self, stream: Stream, params: PyTree, batch: PyTree) -> State:
        return _init_state(self._build_kernel(params), batch)

    def compute_loss(
        self, stream: Stream, params: PyTree, state: State, batch: PyTree
    ) -> PhaseResult:
        def compute_energy(x: PyTree) -> Array:
            return as_scalar(self.energy(x, params.value), "energy")

        kernel = self._build_kernel(params)
        run, _ = self._run_negative_phase(stream, kernel, state, batch)
        # Cast to the chains' dtypes, so that uint8 data cannot overflow in the energy.
        data = _init_state(kernel, batch)
        data_energy = jax.vmap(compute_energy)(data.position).mean()
        model_energy = jax.vmap(compute_energy)(lax.stop_gradient(run.state.position)).mean()
        is_batch_valid = is_tree_finite(batch) & (data.status == 0).all()
        return PhaseResult(data_energy - model_energy, run, is_batch_valid)

    @property
    def valid_data_text(self) -> str:
        return "finite and valid positions of the kernel"

    def _build_kernel(self, params: PartitionedPyTree) -> Kernel:
        return as_kernel(self.make_kernel(lax.stop_gradient(params).value), "make_kernel's result")


@pytree_dataclass
class HiddenSiteSampler:
    """Samples the hidden sites of a graph model, with the visible sites clamped to the data."""

    graph: Graph
    """The model's graph, with a sweep that skips the visible sites."""
    column_indices: Array
    """For each site, its column in the data, or -1 if it is hidden."""
    num_visible: int = static()
    num_sweeps: int = static()

    def sample_sites(self, stream: Stream, model: Any, batch: PyTree) -> tuple[Run, PyTree]:
        """Run one clamped chain for each example, and return the run and the kernel state."""
        examples = _check_row_shape(batch, (self.num_visible,))
        values = prevent_cpu_fusion(prevent_cpu_fusion(examples.T)[self.column_indices]).T
        clamp = Clamp(self.column_indices >= 0, values)
        sweep = self.replace_graph(model)._build_sweep(Conditions(model.beta, clamp))
        chains = jnp.arange(len(examples), dtype=jnp.uint32)
        start = make_initial_state(None, sweep, stream.fold_in(0), chains)
        return _run_sweeps(stream.fold_in(1), sweep, start, self.num_sweeps)

    def replace_graph(self, model: Any) -> Any:
        """Return `model` with the graph that skips the visible sites."""
        return dataclasses.replace(model, graph=self.graph)


@pytree_dataclass
class GraphPhases(Phases):
    """The phases of a built-in model on a graph, with or without hidden sites."""

    model: GraphModel
    hidden_sampler: HiddenSiteSampler | None

    def init_chains(self, stream: Stream, params: PyTree, batch: PyTree) -> State:
        model = self.model.with_params(params.value)
        if self.hidden_sampler is None:
            return _init_state(model.gibbs(), self._reshape_batch(batch))
        return per_chain(self.hidden_sampler.sample_sites(stream, model, batch)[0].state.position)

    def compute_loss(
        self, stream: Stream, params: PyTree, state: State, batch: PyTree
    ) -> PhaseResult:
        model = self.model.with_params(params.value)
        detached_model = lax.stop_gradient(model)
        sweep = detached_model.gibbs()
        if (sampler := self.hidden_sampler) is None:
            data = self._reshape_batch(batch)
            data_state, data_sweep = sweep.init(data), sweep
        else:
            positive_stream = get_sweep_stream(stream.fold_in(1), state.sweep_count)
            positive_run, data_state = sampler.sample_sites(positive_stream, detached_model, batch)
            data = positive_run.state.position
            data_sweep = sampler.replace_graph(detached_model).gibbs()
        run, model_state = self._run_negative_phase(stream.fold_in(0), sweep, state, data)
        data_energy = data_sweep.compute_mean_energy(data_state, model)
        status = data_state.status
        is_forbidden = self._can_forbid_states & jnp.isposinf(data_energy) & (status == 0).all()
        loss = model.beta * (data_energy - sweep.compute_mean_energy(model_state, model))
        is_invalid = jnp.isin(status, jnp.array([INVALID_START, INVALID_CLAMP, FORBIDDEN_CLAMP]))
        return PhaseResult(loss, run, ~is_invalid.any() & ~is_forbidden)

    @property
    def valid_data_text(self) -> str:
        text = self.model._allowed_values_text
        return f"{text} and not forbidden by a field" if self._can_forbid_states else text

    def get_model(self) -> GraphModel:
        return self.model

    @property
    def _can_forbid_states(self) -> bool:
        return isinstance(self.model, CategoricalModel)

    def _reshape_batch(self, batch: PyTree) -> Array:
        shape = self.model.shape
        return _check_row_shape(batch, shape, (self.model.num_sites,)).reshape(-1, *shape)


@pytree_dataclass
class RBMPhases(Phases):
    """The phases of an RBM, whose hidden units are marginalized in the loss.

    A sweep samples v and then h. The loss then shares one matrix product with the last draw of h,
    and the other with the draw of h given the data.
    """

    model: RBM

    def init_chains(self, stream: Stream, params: PyTree, batch: PyTree) -> State:
        rbm = self.model.with_params(params.value)
        visible = _as_visible_units(rbm, batch)
        hidden = sample_batch_layer(rbm, stream, HIDDEN, visible)
        return per_chain(_make_rbm_position(visible > 0.5, hidden))

    def compute_loss(
        self, stream: Stream, params: PyTree, state: State, batch: PyTree
    ) -> PhaseResult:
        rbm = self.model.with_params(params.value)
        sample_layer = functools.partial(sample_batch_layer, lax.stop_gradient(rbm))
        data = _as_visible_units(rbm, batch)

        def run_sweep(index: Any, hidden: Array) -> tuple[Array, ...]:
            sweep_stream = get_sweep_stream(
                stream.fold_in(0), add_sweep_count(state.sweep_count, index)
            )
            # The visible units are sampled before they are read, so `data` is a placeholder.
            return sweep_layers(sample_layer, sweep_stream, (data, hidden), (VISIBLE, HIDDEN))

        if self.persistent:
            hidden, status = state.position["hidden"].astype(data.dtype), state.status
        else:
            hidden = sample_layer(
                get_sweep_stream(stream.fold_in(1), state.sweep_count), HIDDEN, data
            )
            status = jnp.zeros(len(data), jnp.int32)
        if self.num_sweeps > 1:
            hidden = lax.fori_loop(0, self.num_sweeps - 1, lambda *x: run_sweep(*x)[HIDDEN], hidden)
        visible, hidden = run_sweep(self.num_sweeps - 1, hidden)

        # The visible bias term needs only the column means, which are NaN for invalid data.
        data_sum = sum_over_rows(lambda v: fill_invalid((v >= 0) & (v <= 1), v), data)
        data_mean = data_sum / len(data)
        model_mean = sum_over_rows(lambda v: v, visible) / len(visible)
        hidden_term = (
            rbm._compute_hidden_free_energy(data).mean()
            - rbm._compute_hidden_free_energy(visible).mean()
        )
        loss = rbm.beta * ((model_mean - data_mean) @ rbm.visible_bias + hidden_term)

        sweep_count = add_sweep_count(state.sweep_count, self.num_sweeps)
        state = State(_make_rbm_position(visible, hidden), status, sweep_count)
        run = Run(None, state, (status == 0).all(), ())
        return PhaseResult(loss, run, is_tree_finite(data_mean))

    @property
    def valid_data_text(self) -> str:
        return "from 0 to 1"

    def get_model(self) -> RBM:
        return self.model


def _as_visible_units(rbm: RBM, batch: PyTree) -> Array:
    return _check_row_shape(batch, rbm.shape[:1]).astype(rbm.weights.dtype)


def _make_rbm_position(visible: Array, hidden: Array) -> dict[str, Array]:
    return {"visible": visible.astype(jnp.int32), "hidden": hidden.astype(jnp.int32)}


def _run_sweeps(
    stream: Stream, kernel: Kernel, start: State, sweep_count: int
) -> tuple[Run, PyTree]:
    """Advance the chains, and return the run and the kernel state."""
    # The sweeps count as burn-in, so that step sizes adapt as the model changes.
    sharding = ChainSharding.create(len(start.status))
    program = SamplingProgram(stream.as_key(), kernel, sharding, SweepCounts(sweep_count, 0, 1))
    carry = program.run_sweeps(program.init_carry(start))[0]
    return program.finalize_run(carry, sweep_count), carry.device_state.kernel_state


def _init_state(kernel: Kernel, positions: PyTree) -> State:
    """Return a start with the dtypes and the tuning structure that sweeps produce."""
    kernel_state = kernel.init(positions)
    start = per_chain(kernel.position(kernel_state))
    status, tuning = kernel.status(kernel_state), kernel.tuning(kernel_state)
    return dataclasses.replace(start, status=status, tuning=tuning)


def _check_row_shape(batch: PyTree, *row_shapes: tuple[int, ...]) -> Array:
    """Return `batch`, which must be one array whose rows have one of `row_shapes`."""
    if not isinstance(batch, jax.Array) or batch.shape[1:] not in row_shapes:
        raise ValueError(
            f"The data must be one array whose rows have shape {row_shapes[0]}, but a batch is "
            f"{format_tree(batch)}."
        )
    return batch
