"""The logic common to the Gibbs sweeps of all built-in models: β, clamps and status codes."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import PyTree, format_tree, pytree_dataclass
from jaxsample.core.sharding import ChainSharding
from jaxsample.kernel import Kernel
from jaxsample.models.split_sums import MAX_ROUNDING_ERROR, add_parts
from jaxsample.random.streams import Stream
from jaxsample.tracing.compilation import dispatch_by_platform, prevent_cpu_fusion
from jaxsample.tracing.gradients import forbid_differentiation

# Status codes. Those of `EnergyModel._validate` follow them.
INVALID_BETA, INVALID_START, INVALID_CLAMP, FORBIDDEN_CLAMP, LOW_PRECISION = range(1, 6)
_MAX_SMALL_MODEL_SITES = 100

_NOT_DIFFERENTIABLE_MESSAGE = "A built-in model's Gibbs sweep cannot be differentiated."


class Clamp(NamedTuple):
    """Fixed sites. `mask` and `values` each have shape (site,) or (chain, site)."""

    mask: Array
    values: Array


class Conditions(NamedTuple):
    """The arguments of `model.gibbs`, which may differ between chains."""

    beta: Array
    clamp: Clamp | None

    @property
    def chain_counts(self) -> set[int]:
        per_chain = [array for array in self.clamp or () if array.ndim > 1]
        return {*self.beta.shape, *map(len, per_chain)}


class SweepState(NamedTuple):
    """The state of all chains of a `ModelSweep`."""

    values: PyTree
    is_clamped: PyTree
    """The clamp's mask in the layout of `values`, or None."""
    beta_terms: PyTree
    """The quantities that the sweep precomputes from β."""
    status: Array


@pytree_dataclass
class ModelSweep(Kernel):
    """The Gibbs kernel of a built-in model. Chains are on the last axis of its values."""

    model: Any
    conditions: Conditions

    @property
    def num_chains(self) -> int | None:
        return max(self.conditions.chain_counts, default=None)

    @property
    def chains_together(self) -> int:
        return 2

    def on(self, sharding: ChainSharding) -> ModelSweep:
        beta, clamp = self.conditions
        clamp = jax.tree.map(
            lambda array: sharding.take_local_rows(array, has_chains=array.ndim > 1), clamp
        )
        beta = sharding.take_local_rows(beta, has_chains=beta.ndim > 0)
        return dataclasses.replace(self, conditions=Conditions(beta, clamp))

    def random_start(self, key: Array) -> PyTree:
        return self.model.random_start(key)

    def init(self, positions: PyTree) -> SweepState:
        def flatten_start(position: PyTree) -> Array:
            sites = self.model._flatten_start(position)
            if sites.ndim > 1:
                raise ValueError(
                    f"Each chain received the start {format_tree(position)}, which holds several "
                    "positions. For one start per chain, pass js.per_chain(positions)."
                )
            return sites

        def build_state() -> SweepState:
            model, (beta, clamp) = self.model, self.conditions
            sites, is_clamped = jax.vmap(flatten_start)(positions), None
            checks = dict(enumerate(model._validate().values(), start=LOW_PRECISION + 1))
            if clamp:
                sites = jnp.where(clamp.mask, clamp.values, sites)
                is_clamped = self._encode_mask(jnp.broadcast_to(clamp.mask, sites.shape))
                checks[INVALID_CLAMP], checks[FORBIDDEN_CLAMP] = model._validate_clamp(clamp)
            checks[INVALID_START] = model._is_valid_value(sites).all(axis=1)
            checks[INVALID_BETA] = self._is_valid_beta(beta)
            checks[LOW_PRECISION] = self._has_sufficient_precision(sites)
            status = find_first_failure(checks)
            state = SweepState(self._encode(sites), is_clamped, None, status)
            return self.set_beta(self.conditions.beta, state)

        return forbid_differentiation(build_state, _NOT_DIFFERENTIABLE_MESSAGE)

    def set_beta(self, beta: Array, state: SweepState) -> SweepState:
        """Return the state with `beta_terms` recomputed for `beta`."""
        status = record_failure(state.status, self._is_valid_beta(beta), INVALID_BETA)
        # A very large finite β behaves like ∞, except that its product with a zero field is 0.
        finite_beta = jnp.minimum(beta.astype(self._dtype), jnp.finfo(self._dtype).max / 4)
        return state._replace(
            beta_terms=self._compute_beta_terms(finite_beta, len(status)), status=status
        )

    def step(self, stream: Stream, chains: Array, state: SweepState) -> SweepState:
        values = forbid_differentiation(
            lambda: self._update_values(stream, chains, state), _NOT_DIFFERENTIABLE_MESSAGE
        )
        return state._replace(values=values)

    def position(self, state: SweepState) -> PyTree:
        return prevent_cpu_fusion(self.model._unflatten_position(self._decode(state).T))

    def status(self, state: SweepState) -> Array:
        return state.status

    @property
    def failures(self) -> tuple[str, ...]:
        values = self.model._allowed_values_text
        return (
            self._beta_failure,
            f"the start has a site that is not {values}",
            f"the clamp has a value that is not {values}",
            "the clamp fixes a site at a state whose field is -inf",
            self._precision_failure,
            *(f"the model is not valid: {cause}" for cause in self.model._validation_failures),
        )

    @property
    def _beta_failure(self) -> str:
        return "beta was NaN or negative"

    @property
    def _precision_failure(self) -> str:
        return (
            f"beta times the {self._dtype} rounding error of a local field exceeds "
            f"{MAX_ROUNDING_ERROR:.2g}. Turn on jax_enable_x64, or build the model outside jit "
            "with its largest beta, so that large weights are summed exactly"
        )

    def _has_sufficient_precision(self, sites: Array) -> Array:
        """Return whether rounding leaves the conditionals intact, given (chain, site) starts."""
        return self.model._has_precise_local_fields(self.conditions)

    def recorded(self, function: PartitionedPyTree | None, state: SweepState) -> PyTree:
        fast_path = function and self.get_record_fast_path(function)
        return fast_path(state) if fast_path else super().recorded(function, state)

    def get_record_fast_path(
        self, function: PartitionedPyTree
    ) -> Callable[[SweepState], Array] | None:
        """Return an equivalent of `function` that reads the encoded state, or None."""
        method, bound_arguments, _ = function.value
        if len(bound_arguments) != 1 or not self._has_same_sites(bound_arguments[0]):
            return None
        return self._get_method_fast_path(method, bound_arguments[0])

    def compute_energies(self, state: SweepState, model: Any) -> Array:
        """Return each chain's energy under a model with the same sites, without its offset."""
        return model._compute_energy(self._decode(state))

    def compute_energy_parts(self, state: SweepState, model: Any) -> tuple[Array, ...]:
        """Return `compute_energies` for each part of the weights. Subtract them part by part."""
        return tuple(self.compute_energies(state, part) for part in model._split_for_energy())

    def compute_mean_energy(self, state: SweepState, model: Any) -> Array:
        """Return the mean of `compute_energies` over the chains."""
        return self.compute_energies(state, model).mean()

    def compute_log_ratio(self, state: SweepState, beta: Array, new_beta: Array) -> Array:
        """Return the change in each chain's unnormalized log density from `beta` to `new_beta`."""
        return (beta - new_beta) * add_parts(self.compute_energy_parts(state, self.model))

    def estimate_rounding_variance(self, state: SweepState) -> Array:
        """Return the variance of the rounding error of `compute_log_ratio`: 0 for a product."""
        return jnp.zeros(len(state.status), self._dtype)

    def take_strided_chains(self, stride: int, state: SweepState) -> SweepState:
        """Return the values and status of chains 0, stride, 2 · stride, …, for recording only."""
        values = jax.tree.map(lambda leaf: leaf[:, ::stride], state.values)
        return SweepState(values, None, None, state.status[::stride])

    def swap_adjacent_chains(self, swaps_with_next: Array, values: PyTree) -> PyTree:
        """Swap the values of chains i and i + 1 wherever `swaps_with_next[i]` is True."""

        def swap_columns(rows: Array) -> Array:
            previous, following = get_adjacent_entries(rows)
            return jnp.where(
                swaps_with_next, following, jnp.where(jnp.roll(swaps_with_next, 1), previous, rows)
            )

        return jax.tree.map(swap_columns, values)

    def select_chains(self, chain_mask: Array, values: PyTree, other_values: PyTree) -> PyTree:
        """Select `values` where `chain_mask` is True, and otherwise `other_values`."""
        return jax.tree.map(lambda new, old: jnp.where(chain_mask, new, old), values, other_values)

    @property
    def _dtype(self) -> Any:
        params = jax.eval_shape(lambda model: model.params, self.model)
        return jnp.result_type(*params.values())

    def _dispatch_by_chain_count[T](
        self, chains: Array, along_sites: Callable[[], T], along_chains: Callable[[], T]
    ) -> T:
        """Call `along_sites` on a CPU if the chains do not fill a SIMD vector."""
        max_chains = 4 if self.model.num_sites <= _MAX_SMALL_MODEL_SITES else 2
        if len(chains) > max_chains:
            return along_chains()
        return dispatch_by_platform(cpu=along_sites, accelerator=along_chains)

    def _has_same_sites(self, other: Any) -> bool:
        model = self.model
        if type(other) is not type(model):
            return False
        return (other.shape, other.values) == (model.shape, model.values)

    def _get_method_fast_path(
        self, method: Any, model: Any
    ) -> Callable[[SweepState], Array] | None:
        if method is type(model).energy:
            return lambda state: model._add_energy_parts(self.compute_energy_parts(state, model))
        return None

    def _is_valid_beta(self, beta: Array) -> Array:
        return beta >= 0

    def _compute_beta_terms(self, beta: Array, num_chains: int) -> PyTree:
        return beta

    def _encode_mask(self, mask: Array) -> PyTree:
        return jax.tree.map(lambda rows: rows != 0, self._encode(mask))

    @abc.abstractmethod
    def _encode(self, sites: Array) -> PyTree:
        """Convert a (chain, site) array to the layout of `SweepState.values`."""

    @abc.abstractmethod
    def _decode(self, state: SweepState) -> Array:
        """Return the state's positions as a (site, chain) array."""

    @abc.abstractmethod
    def _update_values(self, stream: Stream, chains: Array, state: SweepState) -> PyTree:
        """Return the values after one sweep."""


def record_failure(status: Array, is_valid: Array, code: int) -> Array:
    """Return `status` with `code` for each chain that is not valid and has not failed yet."""
    return jnp.where((status == 0) & ~is_valid, code, status)


def find_first_failure(checks: dict[int, Array]) -> Array:
    """Return the code of the first check that is False, or 0. The checks are broadcast."""
    status = jnp.int32(0)
    for code, is_valid in checks.items():
        status = record_failure(status, is_valid, code)
    return status


def get_adjacent_entries(rows: Array) -> tuple[Array, Array]:
    """Return each entry's predecessor and successor. Those beyond a row's ends are unspecified."""
    # Shift the flattened array, because XLA does not vectorize `roll` of short rows on a CPU.
    padding = jnp.zeros(1, rows.dtype)
    padded = prevent_cpu_fusion(
        jnp.concatenate(prevent_cpu_fusion([padding, rows.ravel(), padding]))
    )
    return padded[:-2].reshape(rows.shape), padded[2:].reshape(rows.shape)
