"""Splitting a model into parts whose sums are exact, by the method of `split_sums`."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample.models.model_sweep import Conditions
from jaxsample.models.split_sums import (
    MAX_ROUNDING_ERROR,
    Params,
    Rounding,
    WeightSum,
    add_parts,
    compute_residual,
    get_largest_beta,
    get_reference_beta,
)
from jaxsample.tracing.compilation import reduce_any_over_vmap


class LinearEnergy(abc.ABC):
    """An energy that is linear in its weights, and so is the sum of the energies of their parts."""

    beta: Array
    """The inverse temperature: a scalar, or one for each chain."""
    rounding: Rounding | None
    """None for a Gaussian field, and for one part of a split model."""

    @property
    @abc.abstractmethod
    def params(self) -> dict[str, Array]:
        """The trainable float arrays, by name. `with_params` replaces them."""

    @abc.abstractmethod
    def _with_params(self, params: dict[str, Array]) -> Self:
        """Return the model with these weights, without validation."""

    @abc.abstractmethod
    def _compute_energy(self, sites: Array) -> Array:
        """Return the energy of each column of a (site, batch) array, without `_offset`."""

    def _count_terms(self) -> tuple[int, int, int]:
        """Return upper bounds on the terms in the energy, in a local field, and per weight."""
        raise NotImplementedError

    def _bound_cancellation(self) -> Array:
        """Return, for each site, a bound on the terms that can cancel in its conditional."""
        raise NotImplementedError

    @property
    def _energy_params(self) -> Params:
        """All arrays in which the energy is linear: `params`, and any offset."""
        return self.params

    @property
    def _offset(self) -> ArrayLike:
        """The constant that `_compute_energy` omits, because it would round away differences."""
        return 0

    def _replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    def _with_rounding(self, unrounded: Params) -> Self:
        """Return the model with the residuals of `unrounded`, whose rounded values it stores."""
        if self.rounding is None:
            return self
        residuals = {
            name: compute_residual(unrounded[name], stored)
            if name in unrounded
            else self.rounding.residuals[name].astype(stored.dtype)
            for name, stored in self._energy_params.items()
        }
        rounding = dataclasses.replace(self.rounding, residuals=residuals)
        return self._replace(rounding=rounding)._with_part_counts(self.beta)

    def _with_part_counts(self, beta: Array) -> Self:
        """Return the model with enough parts for `beta`.

        The counts never decrease, so that `with_params` under `scan` keeps the pytree structure.
        """
        if (rounding := self.rounding) is None:
            return self
        largest_beta = get_largest_beta(beta)
        with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
            energy_count = self._get_energy_sum().count_parts(largest_beta)
            sweep_count = self._get_local_sum().count_parts(largest_beta)
        energy_count = max(energy_count, rounding.num_energy_parts)
        sweep_count = max(sweep_count, rounding.num_sweep_parts)
        return self._replace(rounding=Rounding(rounding.residuals, energy_count, sweep_count))

    def _get_energy_sum(self) -> WeightSum:
        assert self.rounding
        term_count, _, repeat_count = self._count_terms()
        return WeightSum(self._energy_params, self.rounding.residuals, term_count, repeat_count)

    def _get_local_sum(self) -> WeightSum:
        assert self.rounding
        params, (_, term_count, repeat_count) = self.params, self._count_terms()
        residuals = {name: self.rounding.residuals[name] for name in params}
        return WeightSum(params, residuals, term_count, repeat_count)

    def _split(self, weight_sum: WeightSum, num_parts: int) -> list[Self]:
        """Return models whose energies add up to this one's, largest first."""
        unsplit = self._replace(rounding=None)
        return [unsplit._with_params(part) for part in weight_sum.split(num_parts)]

    def _split_for_energy(self) -> list[Self]:
        count = self.rounding.num_energy_parts if self.rounding else 1
        return [self] if count == 1 else self._split(self._get_energy_sum(), count)

    def _split_for_sweep(self) -> list[Self]:
        count = self.rounding.num_sweep_parts if self.rounding else 1
        return [self] if count == 1 else self._split(self._get_local_sum(), count)

    def _add_energy_parts(self, energies: Sequence[Array]) -> Array:
        """Return the total energy, given `_compute_energy` of each of `_split_for_energy`."""
        parts = zip(energies, self._split_for_energy(), strict=True)
        return add_parts(energy + part._offset for energy, part in parts)

    def _compute_total_energy(self, sites: Array) -> Array:
        return self._add_energy_parts(
            [part._compute_energy(sites) for part in self._split_for_energy()]
        )

    def _has_precise_energies(self, beta: Array | float) -> Array:
        """Return False if the weights are large and were not split, because they were traced."""
        if self.rounding is None or self.rounding.num_energy_parts > 1:
            return jnp.array(True)
        weight_sum = self._get_energy_sum()
        return ~(beta * weight_sum.estimate_error() > MAX_ROUNDING_ERROR) | weight_sum.is_exact()

    def _has_precise_local_fields(self, conditions: Conditions) -> Array:
        """Return, for each chain or for all, whether rounding cannot change a conditional."""
        assert self.rounding
        if self.rounding.num_sweep_parts > 1:
            return jnp.array(True)
        weight_sum, beta = self._get_local_sum(), get_reference_beta(conditions.beta)
        shape = tuple(conditions.chain_counts)

        def check_sites() -> Array:
            magnitudes = self._bound_cancellation()
            if conditions.clamp:
                magnitudes = jnp.where(conditions.clamp.mask, 0, magnitudes)
            error = jnp.finfo(magnitudes.dtype).eps * magnitudes.max(axis=-1)
            is_precise = ~(beta * error > MAX_ROUNDING_ERROR) | weight_sum.is_exact()
            return jnp.broadcast_to(is_precise, shape)

        is_large = reduce_any_over_vmap(
            beta.max() * weight_sum.estimate_error() > MAX_ROUNDING_ERROR
        )
        return lax.cond(is_large, check_sites, lambda: jnp.ones(shape, bool))
