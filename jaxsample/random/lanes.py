"""Draw all elements of an array, including its `vmap` axes, as one flat vector of lanes.

Under `vmap`, a loop runs until its slowest element finishes, a `cond` evaluates both branches, and
a short last axis does not vectorize. A function of `Lanes` has none of these costs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from jaxsample.core.pytree import PyTree
from jaxsample.core.validation import MAX_COUNT
from jaxsample.numerics.compaction import WORD_BITS
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import RandomWords, Shape, draw_uniform_words
from jaxsample.tracing.compilation import dispatch_by_platform, prevent_cpu_fusion
from jaxsample.tracing.fma_barrier import disable_fma_contraction

# Every variate's acceptance rate exceeds ½, so this limit is reached with probability below 2⁻¹²⁸.
MAX_ATTEMPTS = 128
_BLOCKS_PER_ATTEMPT = 4
_MAX_CHUNK_SIZE = 2**18
_MIN_VECTORIZED_SIZE = 64


class Lanes(NamedTuple):
    """Elements that each read separate random words. A scalar field is shared by all lanes."""

    stream: Stream
    counter: Array

    @staticmethod
    def from_shape(stream: Stream, shape: Shape) -> Lanes:
        """Return one lane for each element. `stream` must come from `fold_in`: see `for_chain`."""
        return Lanes(stream, lax.iota(jnp.uint32, math.prod(shape)).reshape(shape))

    def draw_words(self, count: int, dtype: DTypeLike) -> list[RandomWords]:
        """Return the random words for `count` ≤ 4 uniform variates of `dtype` in each lane."""
        streams = (self.stream.for_chain(jnp.uint32(index)) for index in range(count))
        blocks = [stream.draw_block(self.counter) for stream in streams]
        if dtype == jnp.float64:
            return list(blocks)
        words: list[RandomWords] = [(word,) for block in blocks for word in block]
        return words[:count]

    def skip_attempts(self, count: Any) -> Lanes:
        """Return the same lanes, advanced past the words of `count` attempts."""
        return self._replace(stream=self.stream.for_chain(jnp.asarray(count) * _BLOCKS_PER_ATTEMPT))

    def skip_loops(self, count: Any) -> Lanes:
        """Return the same lanes, advanced past the words of `count` complete rejection loops."""
        return self.skip_attempts(count * MAX_ATTEMPTS)


def draw_lanes[T](draw: Callable[..., T], stream: Stream, shape: Shape, *parameters: Array) -> T:
    """Return `draw(lanes, *parameters)`, reshaped to `shape`, with no derivative.

    Each parameter broadcasts to `shape`, and is passed to `draw` as a scalar or with one entry for
    each lane. Under `vmap`, one call of `draw` receives the lanes of the whole batch.
    """
    size = math.prod(shape)
    # Without FMA contraction, a draw does not depend on the number of lanes.
    draw_without_fma = jax.jit(disable_fma_contraction(draw))

    def make_flat_sampler(count: int) -> Callable[..., T]:
        if count > MAX_COUNT - WORD_BITS:
            raise ValueError(
                f"shape and the vmap axes give {count:,} draws, but the limit is "
                f"{MAX_COUNT - WORD_BITS:,}. Split the key and draw in several calls."
            )

        @custom_vmap
        def draw_flat(stream: Stream, parameters: list[Array]) -> T:
            def draw_range(start: Array, length: int) -> T:
                def slice_chunk(array: Array) -> Array:
                    return lax.dynamic_slice_in_dim(array, start, length) if array.ndim else array

                index = lax.iota(jnp.uint32, length) + start
                counter = index % np.uint32(size) if count > size else index
                chunk_stream, chunk_parameters = prevent_cpu_fusion(
                    jax.tree.map(slice_chunk, (stream, parameters))
                )
                return draw_without_fma(Lanes(chunk_stream, counter), *chunk_parameters)

            return prevent_cpu_fusion(_draw_in_chunks(draw_range, count))

        @draw_flat.def_vmap
        def draw_batched(batch_size: int, batched: PyTree, *arguments: PyTree) -> tuple[T, PyTree]:
            def flatten_batch(array: Array, has_axis: bool) -> Array:
                return _broadcast_flat(
                    array[:, None] if has_axis and array.ndim == 1 else array, batched_shape
                )

            batched_shape = (batch_size, count)
            draws = make_flat_sampler(batch_size * count)(
                *jax.tree.map(flatten_batch, list(arguments), batched)
            )
            return _reshape_leaves(draws, batched_shape), jax.tree.map(lambda _: True, draws)

        return draw_flat

    flat = [_broadcast_flat(lax.stop_gradient(parameter), shape) for parameter in parameters]
    return _reshape_leaves(make_flat_sampler(size)(stream.fold_in(0), flat), shape)


def draw_by_inversion(
    quantile: Callable[[RandomWords], Array], stream: Stream, shape: Shape, dtype: DTypeLike
) -> Array:
    """Return `quantile` of uniform variates, by the faster method for this `shape`."""
    if 1 < math.prod(shape) < _MIN_VECTORIZED_SIZE:
        return draw_lanes(lambda lanes: quantile(*lanes.draw_words(1, dtype)), stream, shape)
    return quantile(draw_uniform_words(stream, shape, dtype))


def _draw_in_chunks[T](draw_range: Callable[[Array, int], T], count: int) -> T:
    """Return `draw_range(0, count)`. On a CPU, use chunks whose temporaries fit in the cache."""

    def draw_all() -> T:
        return draw_range(jnp.uint32(0), count)

    def draw_chunked() -> T:
        chunk_count = math.ceil(count / _MAX_CHUNK_SIZE)
        length = 64 * WORD_BITS * math.ceil(count / chunk_count / (64 * WORD_BITS))
        draw_chunk = jax.jit(lambda start: draw_range(start, length))

        def write_chunk(chunk_index: Array, draws: T) -> T:
            # The last chunk overlaps the previous one, and recomputes the same draws there.
            start = jnp.minimum(chunk_index * length, count - length).astype(jnp.uint32)
            write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(write, draws, prevent_cpu_fusion(draw_chunk(start)))

        chunk_shapes = jax.eval_shape(draw_chunk, jnp.uint32(0))
        empty = jax.tree.map(lambda leaf: jnp.zeros(count, leaf.dtype), chunk_shapes)
        return lax.fori_loop(0, chunk_count, write_chunk, empty)

    if count <= _MAX_CHUNK_SIZE:
        return draw_all()
    return dispatch_by_platform(cpu=draw_chunked, accelerator=draw_all)


def _broadcast_flat(array: Array, shape: Shape) -> Array:
    if array.size == 1:
        return array.reshape(())
    return prevent_cpu_fusion(prevent_cpu_fusion(jnp.broadcast_to(array, shape)).ravel())


def _reshape_leaves[T](draws: T, shape: Shape) -> T:
    return jax.tree.map(lambda leaf: leaf.reshape(shape), draws)
