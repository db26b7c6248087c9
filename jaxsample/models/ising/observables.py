"""The energy and magnetization of an Ising model, from a (row, word) array of packed chains."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsample.graphs.tiling import gather_rows
from jaxsample.models.ising import bit_slicing
from jaxsample.numerics.reductions import sum_over_rows
from jaxsample.random.packed_bernoulli import WORD_BITS, make_lane_masks, pack_bits
from jaxsample.tracing.compilation import prevent_cpu_fusion


def compute_packed_energies(
    model: Any, values: Array, row_of_site: Array, num_chains: int
) -> Array:
    """Return each chain's energy, without the offset."""
    weights, low = model.weights, model.low
    dtype = weights.scale.dtype

    def sum_terms(words: Array, factors: Array, bit_count: int | None) -> Array:
        """Return Σ factor · value over the rows."""
        if bit_count is None:
            lanes = make_lane_masks(min(num_chains, WORD_BITS))

            def compute_term(word: Array, factor: Array) -> Array:
                return jnp.where(word[:, None] & lanes, factor, -factor if low else 0)

            sums = sum_over_rows(compute_term, prevent_cpu_fusion(words), factors)
            return sums.ravel()[:num_chains]
        ones = _count_by_chain(
            bit_slicing.mask_by_weight_bits(words, factors, bit_count), num_chains
        )
        return (jnp.minimum(factors, low * factors).sum() + (1 - low) * ones).astype(dtype)

    return _combine_energy_terms(model, values, row_of_site, sum_terms)


def compute_packed_mean_energy(
    model: Any, values: Array, row_of_site: Array, num_chains: int
) -> Array:
    """Return the mean of `compute_packed_energies`, from the population count of each row."""
    lane_mask = pack_bits(jnp.ones(num_chains, bool))

    def sum_terms(words: Array, factors: Array, bit_count: int | None) -> Array:
        ones = prevent_cpu_fusion(lax.population_count(words & lane_mask)).sum(axis=1)
        fraction = ones.astype(model.weights.scale.dtype) / num_chains
        return (factors * (model.low + (1 - model.low) * fraction)).sum()

    return _combine_energy_terms(model, values, row_of_site, sum_terms)


def _combine_energy_terms(
    model: Any, values: Array, row_of_site: Array, sum_terms: Callable[..., Array]
) -> Array:
    """Return the energy, given `sum_terms(words, factors, bit_count)` = Σ factor · value."""
    weights = model.weights
    words = prevent_cpu_fusion(gather_rows(values, row_of_site))
    first, second = (
        gather_rows(values, prevent_cpu_fusion(rows))
        for rows in model.graph.gather_endpoints(row_of_site)
    )
    coupling_bits, field_bits = weights.integers[:2] if weights.integers else (None, None)
    products = ~(first ^ second) if model.low else first & second
    pair_sum = sum_terms(products, weights.couplings, coupling_bits)
    total = weights.scale * (pair_sum + sum_terms(words, weights.fields, field_bits))
    if weights.shared_field is not None:
        total += weights.shared_field * sum_terms(words, jnp.ones(len(words), jnp.int32), 1)
    return -total


def compute_packed_magnetizations(model: Any, words: Array, num_chains: int) -> Array:
    """Return each chain's mean over the sites."""
    total = model.low * len(words) + (1 - model.low) * _count_by_chain([words], num_chains)
    return total.astype(model.weights.scale.dtype) / len(words)


def _count_by_chain(planes: list[Array], num_chains: int) -> Array:
    """Return `bit_slicing.count_ones` for each chain."""
    counts = bit_slicing.count_ones(planes, bit_slicing.get_lane_indices(num_chains))
    return counts.T.ravel()[:num_chains] if planes else jnp.zeros(num_chains, jnp.int32)
