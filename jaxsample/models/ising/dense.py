"""The Ising sweep for dense couplings, in order of the site indices.

One matrix product gives the local fields of a block of sites. Within the block, each flip updates
the local fields of the later sites, so the sweep is exactly the sequential one.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample.core.pytree import PyTree, derived, pytree_dataclass
from jaxsample.models.model_sweep import ModelSweep, SweepState
from jaxsample.models.split_sums import add_parts
from jaxsample.numerics.indexing import read_index, write_slice
from jaxsample.numerics.reductions import sum_outer_products
from jaxsample.random.packed_bernoulli import make_lane_masks
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import logistic_quantile
from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.rewriting import mark_opaque

BLOCK_SIZE = 16


class SiteInput(NamedTuple):
    """The inputs of a site's update other than its local field, for each chain."""

    value: Array
    noise: Array
    is_clamped: Array | None


class HeatBathRule(NamedTuple):
    """The heat-bath update. `logit_scale` is the logit per unit of local field."""

    scale: Array
    shared_field: ArrayLike
    logit_scale: Array
    low: Array

    def draw(self, local_field: Array, site: SiteInput) -> Array:
        """Return a site's new value, given its local field in units of `scale`."""
        is_up = self.logit_scale * (self.scale * local_field + self.shared_field) > site.noise
        new_value = jnp.where(is_up, 1, self.low)
        if site.is_clamped is None:
            return new_value
        return jnp.where(site.is_clamped, site.value, new_value)


@pytree_dataclass
class DenseIsingSweep(ModelSweep):
    """The state is a (site, chain) array of floats, padded to whole blocks."""

    matrices: tuple[Array, ...] = derived()
    """One for each part of the weights."""
    fields: tuple[Array, ...] = derived()

    def compute_energies(self, state: SweepState, model: PyTree) -> Array:
        return model._compute_energy(state.values[: model.num_sites])

    def _get_method_fast_path(
        self, method: Any, model: Any
    ) -> Callable[[SweepState], Array] | None:
        if method is type(model).magnetization:
            return lambda state: model._compute_magnetization(state.values[: model.num_sites])
        return super()._get_method_fast_path(method, model)

    def _encode(self, sites: Array) -> Array:
        return jnp.pad(sites.T.astype(self._dtype), [(0, -sites.shape[1] % BLOCK_SIZE), (0, 0)])

    def _decode(self, state: SweepState) -> Array:
        return state.values[: self.model.num_sites].astype(jnp.int32)

    def _update_values(self, stream: Stream, chains: Array, state: SweepState) -> Array:
        weights, low = self.model.weights, self.model.low
        words = stream.for_chain_pairs(chains).draw_chain_words(0, len(state.values))
        sites = SiteInput(
            state.values, _logistic_quantile(words).astype(self._dtype), state.is_clamped
        )
        shared_field = 0.0 if weights.shared_field is None else weights.shared_field
        rule = HeatBathRule(
            weights.scale, shared_field, state.beta_terms * (1 - low), self._dtype.type(low)
        )
        if len(self.matrices) > 1:
            return self._sweep_by_sites(rule, sites, lambda values, matrix: values.T @ matrix)
        return self._dispatch_by_chain_count(
            chains,
            lambda: self._sweep_by_sites(rule, sites),
            lambda: self._sweep_by_blocks(rule, sites),
        )

    def _sweep_by_sites(
        self,
        rule: HeatBathRule,
        sites: SiteInput,
        multiply: Callable[[Array, Array], Array] = sum_outer_products,
    ) -> Array:
        """Update one site at a time, and after each the local fields of all sites."""

        def update_site(local_fields: list[Array], item: PyTree) -> tuple[list[Array], Array]:
            index, rows, site = item
            local_field = add_parts(
                read_index(part, index, axis=1, keepdims=False) for part in local_fields
            )
            new_value = rule.draw(local_field, site)
            change = (new_value - site.value)[:, None]
            updated = [part + change * row for part, row in zip(local_fields, rows, strict=True)]
            return updated, new_value

        parts = zip(self.matrices, self.fields, strict=True)
        local_fields = [multiply(sites.value, matrix) + fields for matrix, fields in parts]
        items = jnp.arange(len(sites.value)), self.matrices, sites
        return lax.scan(update_site, local_fields, items)[1]

    def _sweep_by_blocks(self, rule: HeatBathRule, sites: SiteInput) -> Array:
        """Update `BLOCK_SIZE` sites for each matrix product."""

        def update_block(values: Array, item: PyTree) -> tuple[Array, None]:
            first_site, (rows, fields, site_inputs) = item
            # Read from the carry that is updated in place, so that XLA does not copy it.
            block = SiteInput(
                lax.dynamic_slice_in_dim(values, first_site, BLOCK_SIZE), *site_inputs
            )
            block_couplings = lax.dynamic_slice_in_dim(rows, first_site, BLOCK_SIZE, axis=1)
            bits = _draw_block(
                rule, rows @ values, *prevent_cpu_fusion((fields, block_couplings, block))
            )
            new_value = jnp.where(
                prevent_cpu_fusion(bits) & make_lane_masks(BLOCK_SIZE)[:, None], 1, rule.low
            )
            return write_slice(values, new_value, first_site, 0), None

        blocks = jax.tree.map(
            lambda array: array.reshape(-1, BLOCK_SIZE, *array.shape[1:]),
            (*self.matrices, *self.fields, (sites.noise, sites.is_clamped)),
        )
        first_sites = jnp.arange(0, len(sites.value), BLOCK_SIZE)
        return lax.scan(update_block, sites.value, (first_sites, blocks))[0]


def build_dense_sweep(model: PyTree, conditions: PyTree, parts: list[PyTree]) -> DenseIsingSweep:
    """Return the sweep, given the models into which the weights are split."""
    padding, dtype = (0, -model.num_sites % BLOCK_SIZE), model.weights.matrix.dtype
    matrices = tuple(jnp.pad(part.weights.matrix, padding) for part in parts)
    fields = tuple(jnp.pad(part._get_linear_terms().astype(dtype), padding) for part in parts)
    return DenseIsingSweep(model, conditions, matrices, fields)


@mark_opaque
def _draw_block(
    rule: HeatBathRule, products: Array, fields: Array, block_couplings: Array, block: SiteInput
) -> Array:
    """Update a block sequentially. The spins are packed in one word, so XLA emits one loop."""
    bits = jnp.zeros(products.shape[1], jnp.uint32)
    local_fields = list(products + fields[:, None])
    for index in range(BLOCK_SIZE):
        site = jax.tree.map(operator.itemgetter(index), block)
        new_value = rule.draw(local_fields[index], site)
        bits |= jnp.where(new_value > 0, np.uint32(1 << index), 0)
        for later in range(index + 1, BLOCK_SIZE):
            local_fields[later] += (new_value - site.value) * block_couplings[later, index]
    return bits


_logistic_quantile = mark_opaque(logistic_quantile)
