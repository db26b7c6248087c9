"""Contrastive divergence, as a loss function with chain state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsample.core.errors import fill_invalid_with_gradient
from jaxsample.core.partition import PartitionedPyTree, partition_function, partition_tree
from jaxsample.core.pytree import PyTree, count_rows, format_tree, pytree_dataclass, static
from jaxsample.core.validation import as_array, as_arrays, as_count, check_callable
from jaxsample.graphs.labels import Labels, align_sites, is_pandas
from jaxsample.learning.phases import (
    CustomEnergyPhases,
    GraphPhases,
    HiddenSiteSampler,
    Phases,
    RBMPhases,
)
from jaxsample.models.base import EnergyModel
from jaxsample.models.graph_model import GraphModel
from jaxsample.models.model_sweep import record_failure
from jaxsample.models.rbm import RBM
from jaxsample.random.streams import as_key, make_stream
from jaxsample.sampling.run import Run
from jaxsample.sampling.start import State
from jaxsample.tracing.compilation import jit_entry_point
from jaxsample.tracing.gradients import forbid_differentiation

_MIN_DEFAULT_CLAMPED_SWEEPS = 10
_NON_FINITE_LOSS_MESSAGE = (
    "the loss is NaN or infinite for valid data, so the params are not finite or are too large. "
    "If training has diverged, lower the learning rate"
)


def contrastive_divergence(
    model: Any,
    energy: Callable[[Any, Any], ArrayLike] | None = None,
    *,
    num_sweeps: int = 1,
    persistent: bool = True,
    num_chains: int | None = None,
    visible: Any = None,
    num_clamped_sweeps: int | None = None,
) -> ContrastiveDivergence:
    """Build a loss whose gradient estimates that of the mean negative log-likelihood.

        L(θ) = β (mean of E(x; θ) over the batch − mean of E(x; θ) over the chains)

    Both sets of x are treated as constants. An RBM uses its free energy for E, and a user-defined
    `energy` has β = 1.

    Args:
        model: A built-in model, or a function `make_kernel(params)` that returns a kernel.
        energy: With `make_kernel`, the function `energy(x, params)`. The kernel must sample
            exp(−energy).
        num_sweeps: The number of sweeps in each training step: the k of CD-k.
        persistent: If True, the chains continue from step to step (PCD). If False, they restart
            at each batch (CD-k), which is biased for small k.
        num_chains: The number of persistent chains. The default is the size of the first batch.
        visible: For a model on a graph, the sites of the data's columns in order, or a Boolean
            mask of them. The other sites are hidden. By default all sites are visible.
        num_clamped_sweeps: The number of sweeps that sample the hidden sites of each example,
            from a random start. One is exact if no edge joins two hidden sites. The default is
            `max(num_sweeps, 10)`.

    Returns:
        An objective for `js.fit`, with the methods `init` and `loss` for a custom training step.

    Raises:
        TypeError: An argument does not apply to this kind of model, `energy` is missing, or the
            model has a `beta` for each chain.
        ValueError: A count is out of range, `num_chains` is given with `persistent=False`, or
            `visible` is empty, repeats a site or names an unknown site.

    Examples:
        >>> js.contrastive_divergence(js.RBM.from_weights([[0.1], [-0.1]]), num_sweeps=5)
        ContrastiveDivergence(num_sweeps=5, persistent=True)
    """
    num_sweeps, persistent = as_count(num_sweeps, "num_sweeps"), bool(persistent)
    if num_chains is not None:
        num_chains = as_count(num_chains, "num_chains")
        if not persistent:
            raise ValueError(
                f"num_chains is {num_chains}, but with persistent=False there is one chain for "
                "each row of the batch: omit num_chains."
            )
    if visible is not None and not isinstance(model, GraphModel):
        raise TypeError(
            f"visible applies to models on graphs, such as js.Ising, but model is {model!r:.80}."
        )
    if visible is None and num_clamped_sweeps is not None:
        raise TypeError(
            f"num_clamped_sweeps={num_clamped_sweeps!r} applies to hidden sites: pass visible too."
        )

    phases: Phases
    labels = None
    if not isinstance(model, EnergyModel):
        if not callable(model):
            raise TypeError(
                "model must be a built-in model, such as js.RBM or js.Ising, or a function "
                f"make_kernel(params) followed by energy(x, params), but got {model!r:.80}."
            )
        check_callable(model, "make_kernel", ("params",))
        check_callable(energy, "energy", ("x", "params"))
        assert energy
        functions = partition_function(model), partition_function(energy)
        phases = CustomEnergyPhases(num_sweeps, persistent, *functions)
    elif energy is not None:
        raise TypeError(
            f"energy applies to make_kernel only, but model is the built-in {type(model).__name__}."
            " Omit energy."
        )
    elif model.beta.ndim:
        raise TypeError(f"model must have a single beta, but it has shape {model.beta.shape}.")
    elif isinstance(model, RBM):
        phases = RBMPhases(num_sweeps, persistent, model)
    else:
        assert isinstance(model, GraphModel)
        hidden_sampler, labels = None, model.graph.labels
        if visible is not None:
            if num_clamped_sweeps is None:
                num_clamped_sweeps = max(num_sweeps, _MIN_DEFAULT_CLAMPED_SWEEPS)
            num_clamped_sweeps = as_count(num_clamped_sweeps, "num_clamped_sweeps")
            sites = _find_visible_sites(model, visible)
            hidden_sampler = _build_hidden_sampler(model, sites, num_clamped_sweeps)
            if labels:
                labels = Labels(tuple(labels.names[site] for site in sites))
        phases = GraphPhases(num_sweeps, persistent, model, hidden_sampler)
    return ContrastiveDivergence(phases, num_chains, labels)


@pytree_dataclass
class ContrastiveDivergence:
    """The objective that `js.contrastive_divergence` returns: a loss and its initial state.

    Examples:
        >>> rbm, batch = js.RBM.from_weights([[0.1], [-0.1]]), np.array([[1, 1], [0, 0], [1, 1]])
        >>> objective = js.contrastive_divergence(rbm)
        >>> state = objective.init(key, rbm.params, batch)
        >>> gradient, state = jax.grad(objective.loss, has_aux=True)(rbm.params, state, key, batch)
        >>> gradient["weights"].shape, state.position["visible"].shape
        ((2, 1), (3, 2))
    """

    phases: Phases
    num_chains: int | None = static()
    column_labels: Labels | None = static()
    """The site label of each column of the data, if the model has labels."""

    def init(self, key: Array, params: PyTree, batch: PyTree) -> State:
        """Start the chains at the rows of a batch, repeated if there are more chains than rows.

        Args:
            key: A JAX key.
            params: Some or all of a built-in model's `params`, or the argument of `make_kernel`.
            batch: Examples along a first axis.

        Returns:
            The state to pass to `loss`.

        Raises:
            ValueError: `batch` is empty, or its rows have the wrong shape.
        """
        return init_chains(
            as_key(key), self, _partition_params(self, params), as_examples(self, batch, "batch")
        )

    def loss(self, params: PyTree, state: State, key: Array, batch: PyTree) -> tuple[Array, State]:
        """Advance the chains by `num_sweeps`, and compute the loss on a batch.

        The loss is the mean energy of the batch minus that of the chains. Only its gradient is
        meaningful.

        Args:
            params: As for `init`.
            state: The result of `init`, or of the previous call.
            key: A JAX key. `state` counts its sweeps, so every step can use the same key.
            batch: Examples along a first axis. It cannot be differentiated.

        Returns:
            The loss and the next state, for `jax.value_and_grad(loss, has_aux=True)`.

        Raises:
            TypeError: `state` is not a `js.State`, or `batch` is differentiated.
            ValueError: `batch` is empty, or its rows have the wrong shape.
            SamplingError: The data is invalid, a chain failed, or the loss is not finite. Under a
                transformation, the loss and its gradient are NaN instead.
        """
        if not isinstance(state, State):
            raise TypeError(
                f"state must be the result of init(key, params, batch), but got {state!r:.80}. "
                "The arguments are (params, state, key, batch)."
            )
        arguments = _partition_params(self, params), state, as_examples(self, batch, "batch")
        loss, run, state = compute_loss(as_key(key), self, *arguments)
        run.check_if_concrete()
        return loss, state

    def __repr__(self) -> str:
        phases = self.phases
        return (
            f"ContrastiveDivergence(num_sweeps={phases.num_sweeps}, persistent={phases.persistent})"
        )


@jit_entry_point
def init_chains(
    key: Array, objective: ContrastiveDivergence, params: PartitionedPyTree, batch: PyTree
) -> State:
    """Return the initial state of the chains, given validated arguments."""
    row_count = len(jax.tree.leaves(batch)[0])
    rows = np.arange(objective.num_chains or row_count) % row_count
    params, batch = jax.lax.stop_gradient((params, jax.tree.map(lambda x: x[rows], batch)))
    return objective.phases.init_chains(make_stream(key).fold_in(0), params, batch)


@jit_entry_point
def compute_loss(
    key: Array,
    objective: ContrastiveDivergence,
    params: PartitionedPyTree,
    state: State,
    batch: PyTree,
) -> tuple[Array, Run, State]:
    """Return the loss, a run whose status includes failures of this batch, and the next state."""
    phases = objective.phases
    batch = forbid_differentiation(
        lambda: batch, "The loss cannot be differentiated with respect to batch."
    )
    stream = make_stream(key).fold_in(1)
    loss, run, is_batch_valid = phases.compute_loss(stream, params, state, batch)
    invalid_data_message = f"the data must be {phases.valid_data_text}, but is not"
    failures = (*run.failures, _NON_FINITE_LOSS_MESSAGE, invalid_data_message)
    status = record_failure(run.state.status, jnp.isfinite(loss), len(failures) - 1)
    status = jnp.where(is_batch_valid, status, len(failures))
    ok = (status == 0).all()
    state = dataclasses.replace(run.state, status=status)
    checked_run = Run(None, state, ok, failures, failure_values=run.failure_values)
    return fill_invalid_with_gradient(ok, loss), checked_run, run.state


def align_params(objective: ContrastiveDivergence, params: PyTree) -> PyTree:
    """Return a built-in model's params with any pandas objects aligned by label."""
    if not isinstance(objective.phases, GraphPhases) or not isinstance(params, dict):
        return params
    model = objective.phases.model
    return {name: model._align_param(name, value) for name, value in params.items()}


def as_examples(objective: ContrastiveDivergence, data: PyTree, name: str) -> PyTree:
    """Convert `data` to dense arrays with equal numbers of rows. Errors call it `name`."""
    if objective.column_labels:
        data = align_sites(data, objective.column_labels.names, name)
    if isinstance(data, list):
        data = as_array(data, name)
    else:
        data = as_arrays(jax.tree.map(_to_dense, data, is_leaf=_is_sparse), name)
    if not count_rows(data):
        raise ValueError(
            f"{name} must have examples along a first axis, but is {format_tree(data)}."
        )
    return data


def _partition_params(objective: ContrastiveDivergence, params: PyTree) -> PartitionedPyTree:
    """Return `params` as a valid argument of `jit`, even if it has non-array leaves."""
    params = as_arrays(align_params(objective, params), "params", keep_non_numeric=True)
    return partition_tree(params)


def _is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr")


def _to_dense(value: Any) -> Any:
    """Convert a SciPy sparse matrix to an array, without an intermediate dense float64 copy."""
    if not _is_sparse(value):
        return value
    matrix = value.tocsr()
    return matrix.astype(as_array(matrix.data, "data").dtype).toarray()


def _find_visible_sites(model: GraphModel, visible: Any) -> np.ndarray:
    if is_pandas(visible) and np.asarray(visible).dtype == bool:
        visible = align_sites(visible, model._site_labels, "visible")
    if isinstance(visible, str | set) or not np.iterable(visible):
        raise TypeError(
            f"visible must list sites in order, such as range(10), but got {visible!r:.80}."
        )
    entries = np.asarray(visible).tolist() if hasattr(visible, "__array__") else list(visible)
    flat_entries = np.array(entries, object).ravel()
    if len(flat_entries) and all(isinstance(entry, bool | np.bool_) for entry in flat_entries):
        if np.shape(entries) not in (model.shape, (model.num_sites,)):
            raise ValueError(
                f"visible's mask has shape {np.shape(entries)}, but the model has {model.shape}."
            )
        sites = np.flatnonzero(flat_entries)
    else:
        sites = np.array([model.graph.get_site_index(label) for label in entries], int)
    if not len(sites):
        raise ValueError(f"visible must select at least one site, but got {visible!r:.80}.")
    unique_sites, counts = np.unique(sites, return_counts=True)
    if counts.max() > 1:
        label = model.labels[int(unique_sites[counts.argmax()])]
        raise ValueError(f"visible lists site {label!r} more than once.")
    return sites


def _build_hidden_sampler(
    model: GraphModel, visible_sites: np.ndarray, num_sweeps: int
) -> HiddenSiteSampler:
    column_indices: Any = np.full(model.num_sites, -1, np.int32)
    column_indices[visible_sites] = np.arange(len(visible_sites))
    has_hidden_sites = len(visible_sites) < model.num_sites
    graph = model.graph.with_skipped_sites(visible_sites) if has_hidden_sites else model.graph
    return HiddenSiteSampler(graph, column_indices, len(visible_sites), num_sweeps)
