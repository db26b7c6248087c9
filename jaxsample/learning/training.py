"""`js.fit`: epochs of minibatch steps with an Optax optimizer."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.core.errors import Result, fill_invalid
from jaxsample.core.partition import PartitionedPyTree, partition_tree
from jaxsample.core.progress import make_progress_bar
from jaxsample.core.pytree import (
    PyTree,
    format_array,
    format_tree,
    get_tree_signature,
    pytree_dataclass,
    select_tree,
    static,
)
from jaxsample.core.trace_state import is_eager
from jaxsample.core.validation import (
    as_arrays,
    as_count,
    as_floats,
    is_number_list,
    map_numeric_leaves,
)
from jaxsample.graphs.tiling import gather_rows
from jaxsample.learning.contrastive import (
    ContrastiveDivergence,
    align_params,
    as_examples,
    compute_loss,
    contrastive_divergence,
    init_chains,
)
from jaxsample.learning.optimizers import (
    OptimizerState,
    apply_gradient,
    get_evaluation_params,
    init_optimizer,
)
from jaxsample.random.streams import as_key, make_stream
from jaxsample.random.transforms import draw_permutation
from jaxsample.sampling.recording import CapturedRecord, Record, capture_record, map_record
from jaxsample.sampling.run import Run
from jaxsample.sampling.start import State
from jaxsample.tracing.compilation import jit_entry_point, prevent_cpu_fusion
from jaxsample.tracing.gradients import forbid_differentiation

_INIT_STREAM, _SHUFFLE_STREAM, _SWEEP_STREAM = range(3)


class TrainState(NamedTuple):
    """The carry of the training loop."""

    params: PartitionedPyTree
    """The params at which gradients are evaluated."""
    optimizer_state: OptimizerState
    chains: State
    epoch_count: Array

    @property
    def evaluation_params(self) -> PartitionedPyTree:
        trainable = get_evaluation_params(self.optimizer_state, _get_trainable(self.params))
        return _replace_trainable(self.params, trainable)


@pytree_dataclass
class Fit(Result):
    """The result of `js.fit`. Pass it as `start` to continue training.

    Attributes:
        losses: The mean loss of each epoch of this call. It need not fall as the model improves.
        records: The values of `record` after each epoch of this call, or None.
        ok: False if the data was invalid, a chain failed or training diverged.

    Examples:
        >>> import optax
        >>> rbm, data = js.RBM.from_weights([[0.1], [-0.1]]), np.array([[1, 1], [0, 0], [1, 1]])
        >>> fit = js.fit(key, rbm, optax.sgd(0.1), data, num_epochs=20)
        >>> fit.params["weights"].shape, fit.model.shape, fit.state.position["visible"].shape
        ((2, 1), (2, 1), (3, 2))
    """

    train_state: TrainState
    evaluation_params: PartitionedPyTree
    losses: Array
    records: PyTree
    initial_model: Any
    ok: Array
    failures: tuple[str, ...] = static()

    @property
    def params(self) -> PyTree:
        """The trained params: a schedule-free optimizer's average, or lookahead's slow params."""
        return self.evaluation_params.value

    @property
    def state(self) -> State:
        """The final state of the chains."""
        return self.train_state.chains

    @property
    def model(self) -> Any:
        """The built-in model with the trained `params`.

        Raises:
            AttributeError: The objective has a user-defined energy.
        """
        if self.initial_model is None:
            raise AttributeError("The fit of a user-defined energy has no model. Use fit.params.")
        return self.initial_model.with_params(self.params)

    def _format_failure(self) -> str:
        cause = "The params contain NaN or an infinity. Lower the learning rate."
        if self.state.status.any():
            cause = Run(None, self.state, self.ok, self.failures)._format_failure()
        return f"Training failed by the end of epoch {self.train_state.epoch_count.max()}. {cause}"

    def __repr__(self) -> str:
        return f"Fit(params={format_tree(self.params):.300}, ok={format_array(self.ok)})"


def fit(
    key: Array,
    objective: Any,
    optimizer: Any,
    data: PyTree,
    start: Any = None,
    *,
    num_epochs: int,
    batch_size: int = 128,
    record: Record | None = None,
    progress: bool | None = None,
) -> Fit:
    """Train a model by contrastive divergence.

    Each epoch shuffles the data and, for each batch, applies θ ← θ + the optimizer's update for
    the gradient of the objective's loss.

    Args:
        key: A JAX key.
        objective: The result of `js.contrastive_divergence`, or a built-in model, which is
            equivalent to `js.contrastive_divergence(model)`.
        optimizer: An Optax optimizer that needs only gradients.
        data: Examples along a first axis: arrays, a DataFrame, whose columns are aligned by site
            label, or a SciPy sparse matrix, which must fit on the device as a dense array.
        start: The initial params, or an earlier `Fit` to continue. The default is a built-in
            model's `params`. Given a subset of those, the others stay fixed.
        num_epochs: The number of passes over the data.
        batch_size: The number of examples in each step. An incomplete last batch is padded with
            examples from the epoch's first batch.
        record: A function of the params, or a dict of such functions, to store after each epoch.
        progress: Whether to show a progress bar. By default one appears after a second in a
            terminal or a notebook. There is none under `jit`.

    Returns:
        A `Fit` with `params`, `model`, the chains' `state`, and each epoch's `losses` and
        `records`.

    Raises:
        TypeError: `optimizer` is not an Optax optimizer or needs the value of the loss, or `start`
            has no trainable arrays.
        ValueError: `data` has the wrong shape, or `start` is a `Fit` of a different optimizer.
        SamplingError: The data is invalid, a chain failed, or training diverged. Under `jit` the
            params are NaN instead, and `ok` is False.

    Examples:
        >>> import optax
        >>> rbm, data = js.RBM.from_weights([[0.1], [-0.1]]), np.array([[1, 1], [0, 0], [1, 1]])
        >>> js.fit(key, rbm, optax.sgd(0.1), data, num_epochs=20).losses.shape
        (20,)
    """
    if not isinstance(objective, ContrastiveDivergence):
        objective = contrastive_divergence(objective)
    key, data = as_key(key), jax.device_put(as_examples(objective, data, "data"))
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an Optax optimizer, such as optax.adam(0.01), but got "
            f"{optimizer!r:.80}."
        )
    num_epochs = as_count(num_epochs, "num_epochs")
    batch_size = min(as_count(batch_size, "batch_size"), len(jax.tree.leaves(data)[0]))
    config = TrainingConfig(
        key, objective, partition_tree(optimizer), data, capture_record(record), batch_size
    )
    if isinstance(start, Fit):
        state = _resume_train_state(config, start.check_if_concrete().train_state)
    else:
        state = _init_train_state(config, _parse_initial_params(objective, start))
    if not is_eager():
        return _train_epochs(config, state, num_epochs=num_epochs)

    history = []
    with make_progress_bar(progress, num_epochs, "epoch") as progress_bar:
        for _ in range(num_epochs):
            result = _train_epochs(config, state, num_epochs=1).check()
            state = result.train_state
            history.append(jax.device_get((result.losses, result.records)))
            progress_bar.update()
    losses, records = jax.device_put(jax.tree.map(lambda *x: np.concatenate(x), *history))
    return dataclasses.replace(result, losses=losses, records=records)


@pytree_dataclass
class TrainingConfig:
    """The inputs of the training loop that are constant across steps."""

    key: Array
    objective: ContrastiveDivergence
    optimizer: PartitionedPyTree
    data: PyTree
    record: CapturedRecord
    batch_size: int = static()

    @property
    def example_count(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    def derive_key(self, stream_index: int) -> Array:
        return make_stream(self.key).fold_in(stream_index).as_key()

    def gather_batch(self, rows: Any) -> PyTree:
        return prevent_cpu_fusion(jax.tree.map(lambda leaf: gather_rows(leaf, rows), self.data))

    def init_chains(self, params: PartitionedPyTree) -> State:
        """Start the chains at evenly spaced examples."""
        chain_count = self.objective.num_chains or self.batch_size
        batch = self.gather_batch(np.arange(chain_count) * self.example_count // chain_count)
        return init_chains(self.derive_key(_INIT_STREAM), self.objective, params, batch)

    def train_step(self, state: TrainState, rows: Array) -> tuple[TrainState, PyTree]:
        """Update on the examples at `rows`. The output is the loss and a run without its state."""

        def compute_batch_loss(trainable: PyTree) -> tuple[Array, Run]:
            params = _replace_trainable(state.params, trainable)
            key, batch = self.derive_key(_SWEEP_STREAM), self.gather_batch(rows)
            return compute_loss(key, self.objective, params, state.chains, batch)[:2]

        trainable = _get_trainable(state.params)
        (loss, run), gradient = jax.value_and_grad(compute_batch_loss, has_aux=True)(trainable)
        trainable, optimizer_state = apply_gradient(
            self.optimizer.value, gradient, state.optimizer_state, trainable
        )
        params = _replace_trainable(state.params, trainable)
        # Keep the status of the first failure, which causes all later ones.
        status = select_tree(state.chains.status.any(), state.chains.status, run.state.status)
        chains = dataclasses.replace(run.state, status=status)
        next_state = TrainState(params, optimizer_state, chains, state.epoch_count)
        return next_state, (loss, dataclasses.replace(run, state=None))


@jit_entry_point
def _init_train_state(config: TrainingConfig, params: PartitionedPyTree) -> TrainState:
    optimizer_state = init_optimizer(config.optimizer.value, _get_trainable(params))
    return TrainState(params, optimizer_state, config.init_chains(params), jnp.int32(0))


@jit_entry_point
def _resume_train_state(config: TrainingConfig, state: TrainState) -> TrainState:
    """Check the optimizer state, and restart chains that do not match the objective or batch."""
    new_chains = config.init_chains(state.params)
    expected = init_optimizer(config.optimizer.value, _get_trainable(state.params))
    if get_tree_signature(expected) != get_tree_signature(state.optimizer_state):
        raise ValueError(
            f"The optimizer state in start is {format_tree(state.optimizer_state):.200}, but "
            f"optimizer.init returns {format_tree(expected):.200}. To use a different optimizer, "
            "pass start=fit.params."
        )
    if get_tree_signature(vars(new_chains)) == get_tree_signature(vars(state.chains)):
        return state
    new_chains = dataclasses.replace(new_chains, sweep_count=state.chains.sweep_count)
    return state._replace(chains=new_chains)


@jit_entry_point
def _train_epochs(config: TrainingConfig, start: TrainState, *, num_epochs: int) -> Fit:
    def train_epoch(state: TrainState, _: None) -> tuple[TrainState, PyTree]:
        stream = make_stream(config.derive_key(_SHUFFLE_STREAM)).fold_in(state.epoch_count)
        order = draw_permutation(stream, config.example_count)
        batches = jnp.resize(order, (math.ceil(len(order) / config.batch_size), config.batch_size))
        state, (losses, runs) = lax.scan(config.train_step, state, batches)
        records = config.record and map_record(
            lambda function: as_arrays(function(state.evaluation_params.value), "a recorded value"),
            config.record,
        )
        return state._replace(epoch_count=state.epoch_count + 1), (losses.mean(), records, runs)

    state, (losses, records, runs) = forbid_differentiation(
        lambda: lax.scan(train_epoch, start, length=num_epochs),
        "Training cannot be differentiated.",
    )
    initial, final = _get_trainable(start.params), _get_trainable(state.params)
    # A field of -inf, which forbids a state, is valid if it has not changed.
    is_valid = jax.tree.map(
        lambda old, new: (jnp.isfinite(new) | (new == old)).all(), initial, final
    )
    ok = ~state.chains.status.any() & jnp.array(jax.tree.leaves(is_valid)).all()

    def fill_params(params: PartitionedPyTree) -> PartitionedPyTree:
        return _replace_trainable(params, fill_invalid(ok, _get_trainable(params)))

    evaluation_params = fill_params(state.evaluation_params)
    state = state._replace(params=fill_params(state.params))
    model = config.objective.phases.get_model()
    return Fit(state, evaluation_params, losses, records, model, ok, runs.failures)


def _parse_initial_params(objective: ContrastiveDivergence, params: PyTree) -> PartitionedPyTree:
    """Return the initial params, with integers converted to floats except inside a module."""
    if params is None:
        if (model := objective.phases.get_model()) is None:
            raise TypeError(
                "start is None, but a user-defined energy has no default params. Pass the initial "
                "params as start."
            )
        params = model.params

    def convert_to_float(leaf: Any) -> Any:
        is_array = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.number)
        is_numeric = is_array or type(leaf) in (int, float) or is_number_list(leaf)
        return as_floats(leaf, "start") if is_numeric else leaf

    params = map_numeric_leaves(
        convert_to_float, lambda leaf: leaf, align_params(objective, params)
    )
    params = partition_tree(params, arrays_only=True)
    if not jax.tree.leaves(_get_trainable(params)):
        raise TypeError(
            f"start must be a pytree with arrays to train, but is {params.value!r:.80}."
        )
    return params


def _is_float_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _get_trainable(params: PartitionedPyTree) -> PyTree:
    """Return `params` with None for each leaf that is not trained, such as a function."""
    return jax.tree.map(lambda leaf: leaf if _is_float_array(leaf) else None, params.value)


def _replace_trainable(params: PartitionedPyTree, trainable: PyTree) -> PartitionedPyTree:
    new_leaves = iter(jax.tree.leaves(trainable))
    leaves = (next(new_leaves) if _is_float_array(old) else old for old in params.dynamic_leaves)
    return dataclasses.replace(params, dynamic_leaves=tuple(leaves))
