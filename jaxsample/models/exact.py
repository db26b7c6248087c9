"""Exact inference in small discrete models, by enumeration of all states."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.errors import check_condition, fill_invalid
from jaxsample.core.pytree import PyTree, pytree_dataclass
from jaxsample.core.validation import NumericInput
from jaxsample.models.base import EnergyModel
from jaxsample.models.model_sweep import Clamp, Conditions
from jaxsample.models.split_sums import MAX_PARTS, MAX_ROUNDING_ERROR, get_reference_beta
from jaxsample.tracing.compilation import jit_entry_point, reduce_any_over_vmap

_MAX_STATES = 2**25
_BATCH_SIZE = 2**12
# Stricter than for sampling, since no Monte Carlo error hides the rounding error.
_SPLIT_THRESHOLD = 2**-14


@pytree_dataclass
class ExactDistribution:
    """The distribution of a discrete model, as `js.exact` returns it.

    States are in the order of `itertools.product(model.values, repeat=model.num_sites)`.

    Attributes:
        model: The model that was enumerated.
        energies: E of each state, or ∞ for a state that contradicts the clamp.
        probabilities: exp(-β E) / Z of each state.
        log_partition: log Z.
        marginals: A pytree like a position, with a last axis that holds the probability of each of
            `model.values`.
        mean_energy: The expectation of E.

    Examples:
        >>> distribution = js.exact(js.Ising.lattice(4, beta=0.5))
        >>> distribution.states.shape, distribution.marginals.shape
        ((16, 4), (4, 2))
    """

    model: Any
    energies: Array
    probabilities: Array
    log_partition: Array
    marginals: PyTree
    mean_energy: Array

    @property
    def states(self) -> PyTree:
        """Every position, stacked along a leading axis in the order of `probabilities`."""
        return self.model._unflatten_position(
            _decode_states(self.model, jnp.arange(len(self.energies))).T
        )

    def __repr__(self) -> str:
        return (
            f"ExactDistribution(states={self.energies.size:,}, log_partition={self.log_partition})"
        )


def exact(
    model: EnergyModel, *, beta: NumericInput | None = None, clamp: Any = None
) -> ExactDistribution:
    """Compute the distribution of a small discrete model by enumerating its states.

    Z = Σ exp(-β E(s)), over the states s that agree with `clamp`. The results are differentiable
    with respect to the weights and `beta`.

    Args:
        model: A `js.Ising`, `js.Potts`, `js.MRF` or `js.RBM` with at most 2²⁵ states.
        beta: A scalar inverse temperature, which defaults to the model's.
        clamp: As in `model.gibbs`, without a chain axis.

    Returns:
        An `ExactDistribution` with log Z, the marginals, the mean energy, and the energy and
        probability of each state.

    Raises:
        TypeError: `model` is not a discrete built-in model.
        ValueError: The model has too many states, or `beta` or `clamp` has a chain axis.
        SamplingError: `beta` or a clamped value is invalid, or the weights span too many orders of
            magnitude for their dtype. Under `jax.jit`, the results are NaN instead.

    Examples:
        >>> distribution = js.exact(js.Ising.lattice(4, beta=0.5))
        >>> expected = np.log(16 * (np.cosh(0.5) ** 4 + np.sinh(0.5) ** 4))
        >>> bool(np.isclose(distribution.log_partition, expected))
        True
    """
    if not isinstance(model, EnergyModel) or model.values is None:
        raise TypeError(f"model must be an Ising, Potts, MRF or RBM, but got {model!r:.80}.")
    if len(model.values) ** min(model.num_sites, 64) > _MAX_STATES:
        raise ValueError(
            f"The model has {len(model.values)}^{model.num_sites} states, and at most "
            f"{_MAX_STATES:,} can be enumerated. Use js.log_partition, or "
            "RBM.log_partition."
        )
    conditions = model._make_conditions(beta, clamp)
    if conditions.chain_counts:
        raise ValueError(
            "js.exact takes one beta and one clamp, but got them for "
            f"{max(conditions.chain_counts)} chains. Use jax.vmap for a batch."
        )
    results, is_precise = _compute_distribution(model, conditions)
    check_condition(
        is_precise,
        f"The weights span too many orders of magnitude to be summed in {results[0].dtype}. "
        "Reduce the largest ones, or turn on jax_enable_x64.",
    )
    return ExactDistribution(model, *results)


def _decode_states(model: Any, state_indices: Array) -> Array:
    """Return the (site, batch) values of the states with these indices."""
    values = model.values
    strides = len(values) ** jnp.arange(model.num_sites)[::-1, None]
    return (values[0] + values.step * (state_indices // strides % len(values))).astype(jnp.int32)


class _EnergySums(NamedTuple):
    """The energies of all states, over the parts of the weights that have been added."""

    totals: Array
    excesses: Array
    """The energies minus `lowest`. Small ones stay precise however large `totals` is."""
    lowest: Array

    def add_part(self, part: Any, clamp: Clamp | None) -> _EnergySums:
        energies = _enumerate_energies(part, clamp)
        excesses = self.excesses + energies
        lowest = lax.stop_gradient(excesses.min())
        totals = self.totals + (energies + part._offset)
        return _EnergySums(totals, excesses - lowest, self.lowest + (lowest + part._offset))


def _enumerate_energies(model: Any, clamp: Clamp | None) -> Array:
    """Return each state's energy without the offset, or ∞ if it disagrees with `clamp`."""

    def compute_energies(indices: Array) -> Array:
        sites = _decode_states(model, indices)
        if not clamp:
            return model._compute_energy(sites)
        matches_clamp = (~clamp.mask | (clamp.values == sites.T)).all(axis=1)
        return jnp.where(matches_clamp, model._compute_energy(sites), jnp.inf)

    batch_size = min(_BATCH_SIZE, state_count := len(model.values) ** model.num_sites)
    indices = jnp.arange(state_count + -state_count % batch_size).reshape(-1, batch_size)
    return lax.map(jax.checkpoint(compute_energies), indices).ravel()[:state_count]


def _sum_energies(model: Any, conditions: Conditions) -> tuple[_EnergySums, Array]:
    """Return the energies, with the weights split if they are large, and whether that sufficed."""
    weight_sum, beta = model._get_energy_sum(), get_reference_beta(conditions.beta)
    error = weight_sum.estimate_error()
    zeros = jnp.zeros(len(model.values) ** model.num_sites, error.dtype)
    empty = _EnergySums(zeros, zeros, zeros[0])

    def sum_parts() -> tuple[_EnergySums, Array]:
        def add_part(energies: _EnergySums, params: Any) -> tuple[_EnergySums, None]:
            return energies.add_part(model._with_params(params), conditions.clamp), None

        parts = weight_sum.split(MAX_PARTS)
        stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *parts)
        last_error = weight_sum._replace(weights=parts[-1]).estimate_error()
        return lax.scan(add_part, empty, stacked)[0], ~(beta * last_error > MAX_ROUNDING_ERROR)

    return lax.cond(
        reduce_any_over_vmap(lax.stop_gradient(jnp.maximum(beta, 1) * error) > _SPLIT_THRESHOLD),
        jax.checkpoint(sum_parts),
        lambda: (empty.add_part(model, conditions.clamp), jnp.array(True)),
    )


@jit_entry_point
def _compute_distribution(model: Any, conditions: Conditions) -> tuple[tuple[PyTree, ...], Array]:
    base, size = len(model.values), model.num_sites
    (energies, excess, lowest), is_precise = _sum_energies(model, conditions)
    is_possible = excess < jnp.inf
    excess = jnp.where(is_possible, excess, 0)
    beta = jnp.minimum(conditions.beta, jnp.finfo(energies.dtype).max)
    weights = jnp.where(is_possible, jnp.exp(-beta * excess), 0)
    probabilities = weights / weights.sum()
    log_partition = jnp.log(weights.sum()) - beta * lowest

    marginals, remaining = [], probabilities
    for _ in range(size):
        marginals.append(remaining.reshape(base, -1).sum(axis=1))
        remaining = remaining.reshape(base, -1).sum(axis=0)
    by_value = model._unflatten_position(jnp.stack(marginals, axis=1))
    by_site = jax.tree.map(lambda array: jnp.moveaxis(array, 0, -1), by_value)
    mean_energy = lowest + (probabilities * excess).sum()
    results = energies, probabilities, log_partition, by_site, mean_energy
    is_valid = model._is_valid() & (conditions.beta >= 0) & is_possible.any()
    return fill_invalid(is_valid & is_precise, results), is_precise
