"""The Ising sweep on a sparse graph, by multispin coding: each word holds 32 chains.

The state is a (row, word) array. The *level* of a site is the integer part of its local field. A
group with few levels is updated without unpacking: a bit-sliced adder computes the level, which
selects one of several packed Bernoulli variates. Other groups compute each chain's local field.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.pytree import derived, pytree_dataclass
from jaxsample.graphs.tiling import Tile, gather_rows, sum_over_slots
from jaxsample.models.ising import bit_slicing
from jaxsample.models.ising.observables import (
    compute_packed_energies,
    compute_packed_magnetizations,
    compute_packed_mean_energy,
)
from jaxsample.models.ising.weights import Levels
from jaxsample.models.ising.word_grid import WordGrid
from jaxsample.models.model_sweep import ModelSweep, SweepState, get_adjacent_entries
from jaxsample.models.split_sums import add_parts
from jaxsample.random.packed_bernoulli import (
    WORD_BITS,
    ProbabilityBits,
    look_up_bits,
    make_lane_masks,
    pack_bits,
    sample_packed_bernoulli,
    select_bits,
    to_probability_bits,
    to_word_mask,
    unpack_bits,
)
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import to_logistic_bernoulli
from jaxsample.tracing.compilation import dispatch_by_platform, prevent_cpu_fusion
from jaxsample.tracing.rewriting import mark_opaque

# Limits of the bit-sliced update. Beyond them, unpacking runs faster or compiles much faster.
_MAX_VARIATES = 16
_MAX_VARIATES_WITH_CHAIN_BETAS = 8
_MAX_ADDENDS = 32
_MIN_CHAINS = 12


type Table = tuple[Array, Array]
"""Couplings and fields, in units of the weights' scale."""


class IsingBetaTerms(NamedTuple):
    """The quantities that the sweep precomputes from β."""

    logit_scale: Array
    """The logit per unit of local field: a scalar, or one for each lane of each word."""
    probabilities: tuple[ProbabilityBits | None, ...]
    """For each bit-sliced group, the probability at each level of a spin opposite to its field."""


@pytree_dataclass
class SparseIsingSweep(ModelSweep):
    """The Gibbs kernel of an Ising model on a tiled graph."""

    tables: tuple[tuple[Table, ...], ...] = derived()
    """For each group, a table for each part of the weights. Integer weights have one part."""

    @property
    def chains_together(self) -> int:
        return WORD_BITS if self.model.weights.integers else super().chains_together

    def compute_energies(self, state: SweepState, model: Any) -> Array:
        if model.graph.tiling is None:
            return super().compute_energies(state, model)
        return compute_packed_energies(model, state.values, self._row_of_site, len(state.status))

    def compute_mean_energy(self, state: SweepState, model: Any) -> Array:
        return compute_packed_mean_energy(model, state.values, self._row_of_site, len(state.status))

    def take_strided_chains(self, stride: int, state: SweepState) -> SweepState:
        words, lanes = np.divmod(
            np.arange(0, len(state.status), stride, dtype=np.uint32), WORD_BITS
        )
        bits = gather_rows(prevent_cpu_fusion(state.values.T), words) >> lanes[:, None] & 1
        return SweepState(pack_bits(bits.T), None, None, state.status[::stride])

    def swap_adjacent_chains(self, swaps_with_next: Array, values: Array) -> Array:
        grid = WordGrid(*values.shape)
        takes_next, takes_previous = (
            grid.tile_words(prevent_cpu_fusion(pack_bits(jnp.roll(swaps_with_next, n))))
            for n in (0, 1)
        )
        words = grid.to_grid(values)
        previous, following = get_adjacent_entries(words)
        words = select_bits(
            takes_next,
            words >> 1 | following << WORD_BITS - 1,
            select_bits(takes_previous, words << 1 | previous >> WORD_BITS - 1, words),
        )
        return grid.from_grid(words)

    def select_chains(self, chain_mask: Array, values: Array, other_values: Array) -> Array:
        return select_bits(prevent_cpu_fusion(pack_bits(chain_mask)), values, other_values)

    def _get_method_fast_path(
        self, method: Any, model: Any
    ) -> Callable[[SweepState], Array] | None:
        if method is type(model).magnetization:
            return lambda state: compute_packed_magnetizations(
                model, self._gather_site_words(state), len(state.status)
            )
        return super()._get_method_fast_path(method, model)

    @property
    def _row_of_site(self) -> Array:
        return self.model.graph.tiling.row_of_site

    def _gather_site_words(self, state: SweepState) -> Array:
        return prevent_cpu_fusion(gather_rows(state.values, self._row_of_site))

    def _encode(self, sites: Array) -> Array:
        return gather_rows(pack_bits((sites > 0).T), self.model.graph.tiling.site_of_row)

    def _encode_mask(self, mask: Array) -> Array:
        return self._encode(mask)

    def _decode(self, state: SweepState) -> Array:
        bits = unpack_bits(self._gather_site_words(state), len(state.status))
        return jnp.where(bits, jnp.int32(1), jnp.int32(self.model.low))

    def position(self, state: SweepState) -> Array:
        # Transpose before unpacking, while the array is 32 times smaller.
        count = len(state.status)
        words = prevent_cpu_fusion(self._gather_site_words(state).T)[:, None]
        bits = words & make_lane_masks(min(count, WORD_BITS))[:, None]
        sites = prevent_cpu_fusion(jnp.where(bits, jnp.int32(1), jnp.int32(self.model.low)))
        return prevent_cpu_fusion(
            self.model._unflatten_position(sites.reshape(-1, words.shape[-1])[:count])
        )

    def _compute_beta_terms(self, beta: Array, num_chains: int) -> IsingBetaTerms:
        logit_scale = beta * (1 - self.model.low)

        def compute_probabilities(levels: Levels | None) -> ProbabilityBits | None:
            if levels is None:
                return None
            magnitudes = jnp.abs(self._convert_levels(self._get_biased_levels(levels)))
            return to_probability_bits(
                jax.nn.sigmoid(-jnp.tensordot(magnitudes, logit_scale, axes=0))
            )

        probabilities = tuple(map(compute_probabilities, self._get_bit_sliced_levels(num_chains)))
        if logit_scale.ndim:
            first_chains = jnp.arange(0, num_chains, WORD_BITS, dtype=jnp.uint32)
            chain_of_lane = first_chains + bit_slicing.get_lane_indices(num_chains)
            logit_scale = logit_scale.at[chain_of_lane].get(mode="clip")
        return IsingBetaTerms(logit_scale, probabilities)

    def _update_values(self, stream: Stream, chains: Array, state: SweepState) -> Array:
        beta_terms, levels = state.beta_terms, self._get_bit_sliced_levels(len(chains))

        def update_tile(
            tile: Tile, parts: tuple[Table, ...], shared: tuple[Stream, Array]
        ) -> Array:
            grid, (first_streams, lanes) = WordGrid(*tile.neighbors.shape[1:]), shared
            stream = first_streams._replace(low=grid.tile_words(first_streams.low))
            rows = grid.to_grid(tile.rows[:, None])
            if group_levels := levels[tile.group_index]:
                probabilities = beta_terms.probabilities[tile.group_index]
                variates = sample_packed_bernoulli(
                    stream, rows, probabilities._replace(masks=grid.tile_words(probabilities.masks))
                )
                new_words = self._select_variates(
                    grid, tile.neighbors, *parts[0], group_levels, *variates
                )
            else:
                fields = add_parts(
                    self._compute_local_fields(grid, tile.neighbors, *table, lanes)
                    for table in parts
                )
                logit_scale = grid.tile_words(beta_terms.logit_scale)
                new_words = _draw_lanes(stream, rows[:, None], lanes, logit_scale, fields)
            new_words = grid.from_grid(new_words)
            if state.is_clamped is None:
                return new_words
            return select_bits(
                tile.slice_rows(state.is_clamped), tile.slice_rows(state.values), new_words
            )

        shared = stream.for_chain(chains[::WORD_BITS]), bit_slicing.get_lane_indices(len(chains))
        return self.model.graph.tiling.sweep(update_tile, self.tables, shared, state.values)

    def _compute_local_fields(
        self, grid: WordGrid, neighbors: Array, couplings: Array, fields: Array, lanes: Array
    ) -> Array:
        """Return the field of each chain, with the axes of `lanes` between those of the grid."""
        low, integers = self.model.low, self.model.weights.integers
        if integers:
            planes = bit_slicing.mask_by_weight_bits(neighbors, couplings, integers.coupling_bits)
            counts = bit_slicing.count_ones([grid.to_grid(words) for words in planes], lanes)
            lowest = grid.to_grid(self._compute_lowest_levels(couplings, fields)[:, None])
            return self._convert_levels(lowest[:, None, None] + (1 - low) * counts)

        words = grid.to_grid(neighbors)[:, :, None, None]
        couplings = grid.to_grid(couplings[..., None])[:, :, None, None]
        site_fields = grid.to_grid(fields[:, None])[:, None, None]
        bits = np.uint32(1) << lanes

        def compute_term(word: Array, coupling: Array) -> Array:
            return jnp.where(word & bits, coupling, -coupling if low else 0)

        return site_fields + sum_over_slots(compute_term, words, couplings)

    def _compute_lowest_levels(self, couplings: Array, fields: Array) -> Array:
        """Return the lowest level that each row's local field can have."""
        lowest_terms = jnp.minimum(couplings, self.model.low * couplings)
        return fields + lowest_terms.sum(axis=0, dtype=jnp.int32)

    def _select_variates(
        self,
        grid: WordGrid,
        neighbors: Array,
        couplings: Array,
        fields: Array,
        levels: Levels,
        fair_bits: Array,
        biased_bits: list[Array],
    ) -> Array:
        """Return each lane's new spin, from the Bernoulli variate of that lane's level."""
        low, values = self.model.low, levels.values
        level_offsets = (self._compute_lowest_levels(couplings, fields) - values[0]) // values.step
        planes = bit_slicing.mask_by_weight_bits(
            neighbors, couplings, self.model.weights.integers.coupling_bits
        )

        bit_count = (len(values) - 1).bit_length()
        columns: list[list[Array]] = [[] for _ in range(bit_count + len(planes) + 1)]
        offset_planes = bit_slicing.to_bit_planes(level_offsets, levels.offset_bits)
        for bit_index, offset in enumerate(offset_planes):
            columns[bit_index].append(grid.to_grid(offset[:, None]))
        for bit_index, words in enumerate(planes, start=values.step < 1 - low):
            columns[bit_index].extend(grid.to_grid(words))

        is_opposite = dict(zip(self._get_biased_levels(levels).tolist(), biased_bits, strict=True))
        field_signs = to_word_mask(self._convert_levels(np.array(values)) > 0)
        if self.model.weights.shared_field is None:
            is_opposite = {level: is_opposite.get(abs(level), fair_bits) for level in values}
        outcomes = [
            is_opposite[level] ^ is_up for level, is_up in zip(values, field_signs, strict=True)
        ]
        return look_up_bits(bit_slicing.add_columns(columns, bit_count), outcomes)

    def _convert_levels(self, levels: Any) -> Array:
        """Return the local fields that correspond to integer `levels`."""
        weights = self.model.weights
        fields = weights.scale * levels.astype(self._dtype)
        return fields if weights.shared_field is None else fields + weights.shared_field

    def _get_biased_levels(self, levels: Levels) -> np.ndarray:
        """Return the levels that need a biased Bernoulli variate. Opposite fields share one."""
        values = np.array(levels.values)
        if self.model.weights.shared_field is None:
            return np.unique(abs(values[values != 0]))
        return values

    def _get_bit_sliced_levels(self, num_chains: int) -> list[Levels | None]:
        """Return each group's levels, or None for a group that is not bit-sliced."""
        integers = self.model.weights.integers
        if integers is None or num_chains < _MIN_CHAINS:
            return [None] * len(self.tables)
        max_variates = (
            _MAX_VARIATES_WITH_CHAIN_BETAS if self.conditions.beta.ndim else _MAX_VARIATES
        )

        def can_bit_slice(levels: Levels, slot_count: int) -> bool:
            addend_count = slot_count * integers.coupling_bits
            return (
                0 < len(self._get_biased_levels(levels)) <= max_variates
                and addend_count <= _MAX_ADDENDS
            )

        groups = zip(integers.levels, self.tables, strict=True)
        return [
            levels if can_bit_slice(levels, parts[0][0].shape[1]) else None
            for levels, parts in groups
        ]


@mark_opaque
def _draw_lanes(
    stream: Stream, rows: Array, lanes: Array, logit_scale: Array, fields: Array
) -> Array:
    """Draw each chain's spin from its local field, and pack the results."""
    logits = jnp.broadcast_arrays(logit_scale * fields, lanes, stream.low)[0]

    def draw_bit(word: Array, logit: Array, lane: Array) -> Array:
        return jnp.where(to_logistic_bernoulli(word, logit), np.uint32(1) << lane, 0)

    def draw_in_passes() -> Array:
        """Compute each Philox block once, several at a time for instruction-level parallelism."""
        words = [word for even in lanes[::2] for word in stream.for_chain(even).draw_block(rows)]
        # With an odd number of lanes, the last word is unused.
        bits = map(draw_bit, words, jnp.unstack(logits, axis=1), lanes, strict=False)
        passes = prevent_cpu_fusion(functools.reduce(operator.or_, bits))
        return functools.reduce(operator.or_, jnp.unstack(passes, axis=1))

    def draw_in_one_kernel() -> Array:
        """Compute the same bits in one accelerator kernel."""
        first, second = stream.for_chain(lanes >> 1 << 1).draw_block(rows[:, None])
        words = jnp.where(lanes & 1, second, first)
        return draw_bit(words, logits, lanes).sum(axis=(1, 2), dtype=jnp.uint32)

    return dispatch_by_platform(cpu=draw_in_passes, accelerator=draw_in_one_kernel)
