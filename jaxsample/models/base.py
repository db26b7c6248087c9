"""The interface of every model with p(s) ∝ exp(-β E(s))."""

import abc
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample.core.errors import check_condition, fill_invalid
from jaxsample.core.float64_parameters import as_precise_floats, narrow_floats
from jaxsample.core.pytree import PyTree, format_tree
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import NumericInput
from jaxsample.models.arguments import as_beta, broadcast_argument
from jaxsample.models.model_sweep import Clamp, Conditions, ModelSweep
from jaxsample.models.split_sums import (
    Params,
    get_largest_beta,
)
from jaxsample.models.split_weights import LinearEnergy
from jaxsample.tracing.compilation import jit_entry_point


class EnergyModel(LinearEnergy):
    """A model with p(s) ∝ exp(-β E(s)), where the position s has one value for each site.

    Private methods take a batch of positions as one (site, batch) array.
    """

    @property
    @abc.abstractmethod
    def num_sites(self) -> int:
        """The number of scalar variables in a position."""

    @property
    @abc.abstractmethod
    def values(self) -> range | None:
        """The values that a site can take, or None if it is real-valued."""

    def with_params(self, params: Mapping[str, NumericInput]) -> Self:
        """Return a copy of the model with some or all of `params` replaced.

        It works under `jax.jit` and `jax.grad`, and does not color the graph again.

        Args:
            params: A dict with a subset of the keys of `model.params`. Each value has the shape of
                the array that it replaces, or is a scalar. A labeled model aligns pandas objects
                by label.

        Returns:
            A model of the same class.

        Raises:
            ValueError: `params` has an unknown key, or a value has the wrong shape or labels.
            SamplingError: A concrete weight is NaN or infinite. If it is traced, sampling fails
                instead.

        Examples:
            >>> js.Ising.lattice(4).with_params({"fields": 1.0}).params["fields"].tolist()
            [1.0, 1.0, 1.0, 1.0]
        """
        shapes = jax.eval_shape(lambda model: model.params, self)
        if not isinstance(params, Mapping) or not set(params) <= set(shapes):
            raise ValueError(
                f"params must be a dict like {format_tree(shapes)}, but got {params!r:.80}."
            )
        unrounded = {}
        for name, value in params.items():
            array = as_precise_floats(self._align_param(name, value), name)
            unrounded[name] = broadcast_argument(array, shapes[name].shape, name)
        new_params = unrounded if len(unrounded) == len(shapes) else self.params | unrounded
        model = self._with_params(
            dict(zip(new_params, narrow_floats(*new_params.values()), strict=True))
        )
        return model._with_rounding(unrounded)._check_weights()

    def energy(self, position: Any) -> Array:
        """Return the total energy E(s), without the factor β.

        Passed unwrapped as `record`, it reads the sweep's state without decoding the positions.

        Args:
            position: One position, or a batch of them with any leading axes.

        Returns:
            A float array with the shape of the leading axes.

        Raises:
            ValueError: `position` has the wrong shape or labels.
            SamplingError: A site is not one of `values`, or is not finite. Under `jax.jit`, the
                energy of that position is NaN instead.

        Examples:
            >>> js.Ising.lattice(4).energy([[1, 1, 1, 1], [1, -1, 1, -1]]).tolist()
            [-4.0, 4.0]
        """
        return self._evaluate_observable(EnergyModel._compute_total_energy, position)

    def random_start(self, key: Array) -> PyTree:
        """Draw one position with independent sites, as `js.sample` does if it has no `start`.

        Discrete sites are uniform over the values that their fields allow. A site of a Gaussian
        field is drawn from its conditional at β = 1 with all other sites at 0.

        Args:
            key: A PRNG key.

        Returns:
            One position. Discrete sites are int32.

        Examples:
            >>> js.Ising.lattice(4).random_start(key).shape
            (4,)
        """
        return self._unflatten_position(self._sample_initial_sites(key))

    def gibbs(self, *, beta: NumericInput | None = None, clamp: Any = None) -> ModelSweep:
        """Return the kernel whose sweep draws each unclamped site once from p(sᵢ | other sites).

        Args:
            beta: The inverse temperature, which defaults to the model's. A non-negative scalar, or
                one for each chain. At β = ∞, a site takes a value of minimum energy, and ties are
                broken uniformly.
            clamp: The sites to keep fixed. For a model on a graph, it is a dict from labels,
                indices or coordinates to values, or a pair `(mask, values)` whose entries are
                scalars or shaped like a position. For an RBM, it is a dict from layer names to
                values or to `(mask, values)`. Masks and values may have a leading chain axis, and
                may be traced.

        Returns:
            A kernel for `js.sample` or `js.sweep`. It cannot be differentiated.

        Raises:
            TypeError: `clamp` has none of these forms, or its mask is not Boolean.
            ValueError: `clamp` names an unknown site or has the wrong shape, or `beta` and `clamp`
                have different numbers of chains.
            SamplingError: `beta` is negative or NaN, or a clamped value is not allowed. If the
                argument is traced, the affected chains fail instead.

        Examples:
            >>> kernel = js.Ising.lattice(4).gibbs(beta=0.5, clamp={0: 1})
            >>> js.sample(key, kernel, num_draws=1).draws[:, 0, 0].tolist()
            [1, 1, 1, 1]
        """
        conditions = self._make_conditions(beta, clamp)
        has_larger_beta = get_largest_beta(conditions.beta) > get_largest_beta(self.beta)
        return _build_sweep(
            self._with_part_counts(conditions.beta) if has_larger_beta else self, conditions
        )

    def _make_conditions(self, beta: NumericInput | None, clamp: Any) -> Conditions:
        """Parse and validate the `beta` and `clamp` arguments."""
        beta = self.beta if beta is None else as_beta(beta)
        conditions = Conditions(beta, None if clamp is None else self._parse_clamp(clamp))
        if len(conditions.chain_counts) > 1:
            counts = " and ".join(map(str, sorted(conditions.chain_counts)))
            raise ValueError(f"beta and clamp have different numbers of chains: {counts}.")
        if clamp := conditions.clamp:
            is_in_range, is_possible = _validate_clamp(self, clamp)
            check_condition(
                is_in_range, f"The values in clamp must be {self._allowed_values_text}."
            )
            check_condition(
                is_possible, "clamp fixes a site at a state that is forbidden by a field of -inf."
            )
        return conditions

    def _check_weights(self) -> Self:
        """Return the model, or raise `SamplingError` if it is concrete and invalid."""
        if not is_traced(self):
            for cause, is_valid in _validate(self).items():
                check_condition(is_valid, f"This {type(self).__name__} is not valid: {cause}.")
        return self

    @property
    def _site_labels(self) -> Sequence[Hashable] | None:
        """The labels to which pandas objects are matched, or None to read them by position."""
        return None

    def _align_param(self, name: str, value: Any) -> Any:
        """Return a value for `params[name]`, matched by label if it is a pandas object."""
        return value

    def _evaluate_observable(self, function: Any, position: Any) -> Array:
        """Validate a user's positions, and return `function(self, sites)` for each."""
        result, is_valid = _evaluate_observable(
            self, self._flatten_position(position), function=function
        )
        check_condition(
            is_valid,
            f"Each site of this {type(self).__name__} must be {self._allowed_values_text}.",
        )
        return result

    def _is_valid_value(self, sites: Array) -> Array:
        if (values := self.values) is None:
            return jnp.isfinite(sites)
        if len(values) == 2:
            return (sites == values[0]) | (sites == values[1])
        return (sites >= 0) & (sites < len(values)) & (sites == jnp.floor(sites))

    def _count_allowed_values(self) -> Array:
        """Return how many values each site can take."""
        return jnp.full(self.num_sites, len(self.values or ()))

    def _validate_clamp(self, clamp: Clamp) -> tuple[Array, Array]:
        """Return, for each chain, whether clamped values are in range, and are not forbidden."""
        return (~clamp.mask | self._is_valid_value(clamp.values)).all(axis=-1), jnp.array(True)

    @property
    def _allowed_values_text(self) -> str:
        if (values := self.values) is None:
            return "finite"
        return f"{values[0]} or {values[1]}" if len(values) == 2 else f"from 0 to {values[-1]}"

    @property
    def _validation_failures(self) -> tuple[str, ...]:
        """The keys of `_validate`."""
        return tuple(jax.eval_shape(lambda model: OrderedDict(model._validate()), self))

    def _validate(self) -> dict[str, Array]:
        """Return a dict from each failure message to whether the model passes that check."""
        return validate_weights(self._energy_params)

    def _is_valid(self) -> Array:
        return jnp.stack(list(self._validate().values())).all()

    def _flatten_start(self, position: Any) -> Array:
        return self._flatten_position(position)

    @abc.abstractmethod
    def _flatten_position(self, position: Any) -> Array:
        """Return positions as (..., site), after checking their shape."""

    @abc.abstractmethod
    def _unflatten_position(self, sites: Array) -> PyTree:
        """Invert `_flatten_position`."""

    @abc.abstractmethod
    def _parse_clamp(self, clamp: Any) -> Clamp:
        """Return the `clamp` argument as a mask and values over the flattened sites."""

    @abc.abstractmethod
    def _sample_initial_sites(self, key: Array) -> Array:
        """Return the flattened result of `random_start`."""

    @abc.abstractmethod
    def _compute_energy_scales(self) -> tuple[Array, Array]:
        """Return the typical energy change of a site update, per site and per weight."""

    @abc.abstractmethod
    def _build_sweep(self, conditions: Conditions) -> ModelSweep:
        """Return the Gibbs kernel, given validated `conditions`."""


def validate_weights(weights: Params) -> dict[str, Array]:
    """Return the result of `EnergyModel._validate` for weights that must be finite."""
    dtype = jnp.result_type(*weights.values())
    checks = {
        f"{name} holds NaN or an infinity in {dtype}": jnp.isfinite(array).all()
        for name, array in weights.items()
    }
    total = sum(jnp.abs(array).sum() for array in weights.values())
    return checks | {f"the sum of its weights overflows {dtype}. Rescale them": jnp.isfinite(total)}


def finalize_model(model: Any, unrounded: Params) -> Any:
    """Put a new model on the device and validate it, given its weights before rounding."""
    with jax.ensure_compile_time_eval():
        model = model._with_rounding(unrounded)
        return jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), model
        )._check_weights()


@jit_entry_point
def _build_sweep(model: EnergyModel, conditions: Conditions) -> ModelSweep:
    return model._build_sweep(conditions)


@jit_entry_point
def _validate(model: EnergyModel) -> dict[str, Array]:
    return OrderedDict(model._validate())  # JAX would sort the keys of a dict.


@jit_entry_point
def _validate_clamp(model: EnergyModel, clamp: Clamp) -> tuple[Array, Array]:
    return model._validate_clamp(clamp)


@jit_entry_point
def _evaluate_observable(model: EnergyModel, sites: Array, *, function: Any) -> tuple[Array, Array]:
    is_valid = model._is_valid_value(sites).all(axis=-1)
    result = function(model, sites.reshape(-1, sites.shape[-1]).T).reshape(is_valid.shape)
    return fill_invalid(is_valid, result), is_valid
