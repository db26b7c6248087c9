"""The block Gibbs sweep of a restricted Boltzmann machine, for sampling and for training.

`sweep_layers` is the sweep. Its layer sampler fixes the memory layout. `RBMSweep` stores
(unit, chain) arrays, and addresses random words by chain so that chains can be sharded.
`sample_batch_layer` stores (example, unit) arrays, the layout of a minibatch, so that XLA shares
its matrix products with the contrastive divergence loss.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsample.core.pytree import derived, pytree_dataclass
from jaxsample.models.model_sweep import ModelSweep, SweepState
from jaxsample.models.split_sums import add_parts
from jaxsample.numerics.reductions import sum_outer_products
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import to_logistic_bernoulli
from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.rewriting import mark_opaque

VISIBLE, HIDDEN = range(2)

type LayerSampler = Callable[[Stream, int, Array], Array]
"""Maps a stream, a layer index and the units of the other layer to a draw of the layer."""


def sweep_layers(
    sample_layer: LayerSampler,
    stream: Stream,
    layers: Sequence[Array],
    order: tuple[int, int],
    is_clamped: Sequence[Array] | None = None,
) -> tuple[Array, ...]:
    """Return the (visible, hidden) units after sampling each layer in `order` given the other."""
    layers = list(layers)
    for layer in order:
        units = sample_layer(stream.fold_in(layer), layer, layers[1 - layer])
        if is_clamped is not None:
            units = jnp.where(is_clamped[layer], layers[layer], units)
        layers[layer] = units
    return tuple(layers)


def sample_batch_layer(rbm: Any, stream: Stream, layer: int, other_units: Array) -> Array:
    """Sample one layer of `rbm`, given the (example, unit) array of the other layer."""
    if layer == HIDDEN:
        fields = rbm._compute_hidden_fields(other_units)
    else:
        fields = prevent_cpu_fusion(other_units @ rbm.weights.T) + rbm.visible_bias
    return prevent_cpu_fusion(_sample_units(stream.draw_words(fields.shape), fields, rbm.beta))


@pytree_dataclass
class RBMSweep(ModelSweep):
    """The kernel of `RBM.gibbs`. Its values are a (unit, chain) float array for each layer."""

    transposed_weights: tuple[Array, ...] = derived()
    """One matrix for each part of the split weights."""

    def compute_energies(self, state: SweepState, model: Any) -> Array:
        return model._compute_layer_energy(*state.values)

    def _encode(self, sites: Array) -> tuple[Array, ...]:
        return tuple(jnp.split(sites.T.astype(self._dtype), self.model.shape[:1]))

    def _decode(self, state: SweepState) -> Array:
        return jnp.concatenate(state.values).astype(jnp.int32)

    def _update_values(self, stream: Stream, chains: Array, state: SweepState) -> tuple[Array, ...]:
        parts = list(zip(self.model._split_for_sweep(), self.transposed_weights, strict=True))

        def sample_layer(stream: Stream, layer: int, other_units: Array) -> Array:
            def compute_terms(part: Any, transposed_weights: Array) -> tuple[Array, Array]:
                matrices = part.weights, transposed_weights
                product = self._dispatch_by_chain_count(
                    chains,
                    lambda: sum_outer_products(other_units, matrices[1 - layer]).T,
                    lambda: matrices[layer] @ other_units,
                )
                return product, (part.visible_bias, part.hidden_bias)[layer]

            *exact_terms, (product, bias) = (compute_terms(*part) for part in parts)
            fields = add_parts([*(x + b[:, None] for x, b in exact_terms), product])
            streams = stream.for_chain_pairs(chains)
            return _sample_chain_units(streams, fields, bias, state.beta_terms)

        return sweep_layers(sample_layer, stream, state.values, (HIDDEN, VISIBLE), state.is_clamped)


@mark_opaque
def _sample_chain_units(streams: Stream, fields: Array, bias: Array, beta: Array) -> Array:
    return _sample_units(streams.draw_chain_words(0, len(fields)), fields + bias[:, None], beta)


def _sample_units(words: Array, fields: Array, beta: Array) -> Array:
    """Return 1 with probability σ(beta · field) and otherwise 0, in the dtype of `fields`."""
    return to_logistic_bernoulli(words, beta * fields).astype(fields.dtype)
