"""Restricted Boltzmann machines."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.errors import check_condition, fill_invalid
from jaxsample.core.float64_parameters import as_precise_floats, narrow_floats
from jaxsample.core.pytree import (
    derived,
    format_array,
    format_tree,
    pytree_dataclass,
    require_factory_methods,
)
from jaxsample.core.validation import NumericInput, as_array
from jaxsample.models.arguments import (
    as_beta,
    broadcast_argument,
    flatten_sites,
    parse_masked_clamp,
)
from jaxsample.models.base import EnergyModel, finalize_model
from jaxsample.models.model_sweep import Clamp, Conditions, ModelSweep
from jaxsample.models.rbm_sweep import RBMSweep
from jaxsample.models.split_sums import Rounding, add_parts, has_sufficient_resolution
from jaxsample.numerics.reductions import sum_over_rows, sum_weighted_rows
from jaxsample.random.streams import as_key, make_stream
from jaxsample.random.transforms import draw_fair_bits
from jaxsample.tracing.compilation import jit_entry_point, prevent_cpu_fusion

LAYER_NAMES = ("visible", "hidden")
MAX_ENUMERATED_UNITS = 25


@require_factory_methods
@pytree_dataclass
class RBM(EnergyModel):
    """A restricted Boltzmann machine with 0/1 units. Build one with `RBM.from_weights`.

        p(v, h) ∝ exp(−β E(v, h)),    E(v, h) = −vᵀWh − aᵀv − bᵀh

    A position is `{"visible": v, "hidden": h}`. A sweep of `gibbs()` samples
    P(hⱼ = 1) = σ(β (b + Wᵀv)ⱼ), and then P(vᵢ = 1) = σ(β (a + Wh)ᵢ), so a start may omit h.
    A `clamp` is a dict from layer names to values, or to `(mask, values)` tuples.

    Attributes:
        weights: W, with shape (visible, hidden).
        visible_bias: a, with shape (visible,).
        hidden_bias: b, with shape (hidden,).
        beta: The inverse temperature β: a scalar, or one value for each chain.

    Examples:
        >>> rbm = js.RBM.from_weights([[1.0, 2.0]], visible_bias=0.5)
        >>> rbm.shape, rbm.num_sites, rbm.values, list(rbm.params)
        ((1, 2), 3, range(0, 2), ['weights', 'visible_bias', 'hidden_bias'])
        >>> float(rbm.energy({"visible": [1], "hidden": [0, 1]}))
        -2.5
    """

    weights: Array
    visible_bias: Array
    hidden_bias: Array
    beta: Array
    rounding: Rounding | None = derived()

    @staticmethod
    def from_weights(
        weights: NumericInput,
        visible_bias: NumericInput = 0.0,
        hidden_bias: NumericInput = 0.0,
        *,
        beta: NumericInput = 1.0,
    ) -> RBM:
        """Build an RBM from its weight matrix and biases.

        Args:
            weights: W, with shape (visible, hidden).
            visible_bias: a, which broadcasts to shape (visible,).
            hidden_bias: b, which broadcasts to shape (hidden,).
            beta: The inverse temperature: a scalar, or one value for each chain.

        Returns:
            The model.

        Raises:
            ValueError: `weights` is not a nonempty matrix, or a bias does not broadcast.
            SamplingError: A parameter is not finite, or `beta` is NaN or negative.

        Examples:
            >>> js.RBM.from_weights(np.zeros((3, 2)), hidden_bias=1).hidden_bias.tolist()
            [1.0, 1.0]
        """
        weights = as_precise_floats(weights, "weights")
        if weights.ndim != 2 or not weights.size:
            raise ValueError(f"weights must have shape (visible, hidden), but has {weights.shape}.")
        biases = [
            broadcast_argument(as_precise_floats(bias, f"{name}_bias"), (size,), f"{name}_bias")
            for bias, name, size in zip(
                (visible_bias, hidden_bias), LAYER_NAMES, weights.shape, strict=True
            )
        ]
        rounded_weights, visible_bias, hidden_bias = narrow_floats(weights, *biases)
        model = RBM(rounded_weights, visible_bias, hidden_bias, as_beta(beta), Rounding({}))
        return finalize_model(model, dict(zip(model.params, (weights, *biases), strict=True)))

    @property
    def num_sites(self) -> int:
        """The number of units in both layers."""
        return sum(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of visible and hidden units."""
        return self.weights.shape[-2:]

    @property
    def values(self) -> range:
        """The values of a unit, `range(2)`."""
        return range(2)

    @property
    def params(self) -> dict[str, Array]:
        """The trainable arrays: `weights`, `visible_bias` and `hidden_bias`."""
        return {name: getattr(self, name) for name in ("weights", "visible_bias", "hidden_bias")}

    def free_energy(self, visible: NumericInput) -> Array:
        """Compute the free energy F, for which p(v) ∝ exp(−β F(v)).

            F(v) = −aᵀv − Σⱼ log(1 + exp(β (b + Wᵀv)ⱼ)) / β

        Args:
            visible: A visible vector, or a batch of them. Grayscale values between 0 and 1 use
                the same formula.

        Returns:
            F of each vector, with the batch shape of `visible`.

        Raises:
            ValueError: `visible` has the wrong shape, or the model has a `beta` for each chain.

        Examples:
            >>> rbm = js.RBM.from_weights([[1.0]])
            >>> bool(np.isclose(rbm.free_energy([1]), -np.log(1 + np.e)))
            True
        """
        return _compute_free_energy(self, flatten_sites(visible, self.shape[:1], "visible"))

    def log_partition(self) -> Array:
        """Compute log Z = log Σᵥ exp(−β F(v)) exactly, by enumerating the smaller layer.

        Returns:
            A scalar.

        Raises:
            ValueError: Both layers have more than 25 units. Use `js.log_partition` instead.

        Examples:
            >>> bool(np.isclose(js.RBM.from_weights([[1.0]]).log_partition(), np.log(3 + np.e)))
            True
        """
        if min(self.shape) > MAX_ENUMERATED_UNITS:
            raise ValueError(
                f"An exact log Z requires a layer of at most {MAX_ENUMERATED_UNITS} units, but the "
                f"layer sizes are {self.shape}. Estimate it with js.log_partition(key, rbm)."
            )
        return _compute_log_partition(self)

    def log_prob(self, visible: NumericInput) -> Array:
        """Compute the exact marginal log p(v) = −β F(v) − log Z.

        Args:
            visible: A vector of zeros and ones, or a batch of them.

        Returns:
            log p of each vector, with the batch shape of `visible`.

        Raises:
            ValueError: `visible` has the wrong shape, or both layers have more than 25 units.
            SamplingError: A unit is not 0 or 1, `beta` is infinite, or log Z is too large for the
                dtype to resolve the result. Under `jit` the result is NaN instead.

        Examples:
            >>> round(float(np.exp(js.RBM.from_weights([[1.0]]).log_prob([0]))), 2)
            0.35
        """
        visible = flatten_sites(visible, self.shape[:1], "visible")
        is_binary = self._is_valid_value(visible)
        check_condition(
            is_binary, "Each entry of visible must be 0 or 1, but one is {value}.", visible
        )
        check_condition(self.beta < jnp.inf, "log_prob requires a finite beta, but beta is inf.")
        log_partition = self.log_partition()
        is_precise = has_sufficient_resolution(log_partition, jnp.ones(()))
        check_condition(
            is_precise,
            f"log Z is {{value}}, too large for {log_partition.dtype} to resolve log_prob. "
            "Turn on jax_enable_x64.",
            log_partition,
        )
        log_prob = _compute_unnormalized_log_prob(self, visible) - log_partition
        return fill_invalid(is_binary.all(axis=-1) & is_precise, log_prob)

    def __repr__(self) -> str:
        return f"RBM(weights={format_tree(self.weights)}, beta={format_array(self.beta)})"

    def _with_params(self, params: dict[str, Array]) -> Self:
        return self._replace(**params)

    def _flatten_position(self, position: Any) -> Array:
        if not isinstance(position, Mapping) or set(position) != set(LAYER_NAMES):
            raise ValueError(
                f"A position of an RBM is a dict of {LAYER_NAMES}, but got {position!r:.80}."
            )
        return _concatenate_layers(
            [
                flatten_sites(position[name], (size,), name)
                for name, size in zip(LAYER_NAMES, self.shape, strict=True)
            ]
        )

    def _flatten_start(self, position: Any) -> Array:
        # A sweep samples the hidden units before it reads them, so a start can omit them.
        if isinstance(position, jax.Array):
            position = {"visible": position}
        if isinstance(position, Mapping):
            position = {"hidden": jnp.zeros(self.shape[1], jnp.int32), **position}
        return self._flatten_position(position)

    def _unflatten_position(self, sites: Array) -> dict[str, Array]:
        return dict(zip(LAYER_NAMES, jnp.split(sites, self.shape[:1], axis=-1), strict=True))

    def _parse_clamp(self, clamp: Any) -> Clamp:
        if not isinstance(clamp, Mapping) or not set(clamp) <= set(LAYER_NAMES):
            raise ValueError(
                f"clamp must be a dict from some of {LAYER_NAMES} to values, or to (mask, values), "
                f"but got {clamp!r:.80}."
            )
        for name, entry in clamp.items():
            if _is_mask_and_values_list(entry):
                raise TypeError(
                    f"clamp[{name!r}] is the list {entry!r:.80}, which would be read as values. "
                    "Pass (mask, values) as a tuple."
                )
        entries = [clamp.get(name, (False, 0)) for name in LAYER_NAMES]
        layer_clamps = (
            parse_masked_clamp(entry if isinstance(entry, tuple) else (True, entry), (size,))
            for entry, size in zip(entries, self.shape, strict=True)
        )
        return Clamp(*map(_concatenate_layers, zip(*layer_clamps, strict=True)))

    def _sample_initial_sites(self, key: Array) -> Array:
        return draw_fair_bits(make_stream(as_key(key)), self.num_sites).astype(jnp.int32)

    def _compute_energy(self, sites: Array) -> Array:
        layers = jnp.split(sites.astype(self.weights.dtype), self.shape[:1])
        return self._compute_layer_energy(*layers)

    def _compute_layer_energy(self, visible: Array, hidden: Array) -> Array:
        # A sweep ends with the same product, so XLA computes it once.
        product = self.weights @ hidden
        visible_terms = sum_over_rows(
            lambda v, wh, a: v * (wh + a), visible, product, self.visible_bias
        )
        return -visible_terms - sum_weighted_rows(self.hidden_bias, hidden)

    def _compute_hidden_fields(self, visible: Array) -> Array:
        return add_parts(
            prevent_cpu_fusion(visible @ part.weights) + part.hidden_bias
            for part in self._split_for_sweep()
        )

    def _compute_hidden_free_energy(self, visible: Array) -> Array:
        """Return the term of F that results from marginalizing the hidden units."""
        beta = jnp.minimum(self.beta, 1 / jnp.finfo(visible.dtype).eps ** 2)
        return -jax.nn.softplus(beta * self._compute_hidden_fields(visible)).sum(axis=-1) / beta

    def _swap_layers(self) -> RBM:
        def swap_params(params: dict[str, Array]) -> dict[str, Array]:
            return {
                "weights": params["weights"].T,
                "visible_bias": params["hidden_bias"],
                "hidden_bias": params["visible_bias"],
            }

        assert self.rounding
        residuals = swap_params(self.rounding.residuals)
        rounding = dataclasses.replace(self.rounding, residuals=residuals)
        return self._replace(rounding=rounding, **swap_params(self.params))

    def _count_terms(self) -> tuple[int, int, int]:
        return self.weights.size + self.num_sites, max(self.shape) + 1, 1

    def _bound_cancellation(self) -> Array:
        def add_terms(sign: int) -> Array:
            weights, visible, hidden = (jax.nn.relu(sign * x) for x in self.params.values())
            return jnp.append(visible + weights.sum(axis=1), hidden + weights.sum(axis=0))

        return jnp.minimum(add_terms(1), add_terms(-1))  # Only terms of opposite signs cancel.

    def _compute_energy_scales(self) -> tuple[Array, Array]:
        # The moments of each local field when the other layer is uniformly random.
        half_weights = self.weights / 2
        mean = jnp.append(
            self.visible_bias + half_weights.sum(axis=1),
            self.hidden_bias + half_weights.sum(axis=0),
        )
        variance = jnp.append((half_weights**2).sum(axis=1), (half_weights**2).sum(axis=0))
        return jnp.sqrt(variance + mean**2), abs(jnp.append(half_weights, mean))

    def _build_sweep(self, conditions: Conditions) -> ModelSweep:
        return RBMSweep(self, conditions, tuple(part.weights.T for part in self._split_for_sweep()))


@jit_entry_point
def _compute_free_energy(rbm: RBM, visible: Array) -> Array:
    if rbm.beta.ndim:
        raise ValueError(
            f"The free energy requires a model with one beta, but beta has shape {rbm.beta.shape}."
        )
    visible = visible.astype(rbm.weights.dtype)
    bias_term = add_parts(-visible @ part.visible_bias for part in rbm._split_for_sweep())
    return bias_term + rbm._compute_hidden_free_energy(visible)


@jit_entry_point
def _compute_log_partition(rbm: RBM) -> Array:
    if rbm.shape[1] < rbm.shape[0]:
        rbm = rbm._swap_layers()
    visible_count, hidden_count = rbm.shape
    batch_size = 2 ** min(visible_count, max(18 - hidden_count.bit_length(), 0))

    def sum_batch(first_index: Array) -> Array:
        states = (first_index + jnp.arange(batch_size))[:, None] >> jnp.arange(visible_count) & 1
        return jax.nn.logsumexp(_compute_unnormalized_log_prob(rbm, states))

    first_indices = jnp.arange(0, 2**visible_count, batch_size)
    return jax.nn.logsumexp(lax.map(jax.checkpoint(sum_batch), first_indices))


def _compute_unnormalized_log_prob(rbm: RBM, visible: Array) -> Array:
    """Return −β F, which is finite at β = 0 although F is not."""
    beta = jnp.maximum(rbm.beta, jnp.finfo(rbm.weights.dtype).eps ** 2)
    return -beta * _compute_free_energy(dataclasses.replace(rbm, beta=beta), visible)


def _is_mask_and_values_list(entry: Any) -> bool:
    is_pair = isinstance(entry, list) and len(entry) == 2
    return is_pair and [as_array(item, "clamp").dtype == bool for item in entry] == [True, False]


def _concatenate_layers(layers: Sequence[Array]) -> Array:
    batch_shapes = {layer.shape[:-1] for layer in layers} - {()}
    if len(batch_shapes) > 1:
        raise ValueError(f"The two layers have different numbers of chains: {format_tree(layers)}.")
    shape = max(batch_shapes, default=())
    return jnp.concatenate([jnp.broadcast_to(x, shape + x.shape[-1:]) for x in layers], axis=-1)
