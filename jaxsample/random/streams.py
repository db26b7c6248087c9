"""The source of all random bits: Philox2x32-10, addressed by key and counter.

Salmon, Moraes, Dror and Shaw (2011), "Parallel random numbers: as easy as 1, 2, 3".
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample.core.pytree import format_tree
from jaxsample.tracing.compilation import dispatch_by_platform, prevent_cpu_fusion
from jaxsample.tracing.rewriting import mark_opaque

_ROUNDS = 10
_MULTIPLIER = np.uint32(0xD256D193)
_KEY_INCREMENT = 0x9E3779B9
MAX_WORDS = 2**32


@mark_opaque
def philox(key: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """Encrypt the counter (left, right) under `key`; all are uint32 and broadcast together."""
    return dispatch_by_platform(
        key,
        left,
        right,
        cpu=_apply_rounds,
        accelerator=lambda *x: _apply_rounds(*_broadcast_opaquely(*x)),
    )


def _apply_rounds(key: Array, left: Array, right: Array) -> tuple[Array, Array]:
    left, right = jnp.broadcast_arrays(left, right)
    multiplier = jnp.full_like(left, _MULTIPLIER)
    for round_index in range(_ROUNDS):
        round_key = key + np.uint32(round_index * _KEY_INCREMENT % 2**32)
        left, right = lax.mulhi(left, multiplier) ^ (right ^ round_key), left * multiplier
    return left, right


def _broadcast_opaquely(*words: Array) -> tuple[Array, ...]:
    """Broadcast `words` in a way that LLVM can simplify but XLA cannot.

    On a GPU, XLA would launch a separate kernel for each round key and other uniform value.
    """
    shape = jnp.broadcast_shapes(*map(jnp.shape, words))
    indices = sum(
        (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(len(shape))), np.uint32(0)
    )
    return tuple(word | indices >> 16 >> 16 for word in words)


class Stream(NamedTuple):
    """A counter-based random stream: a 64-bit identifier of 2³² blocks of two random words.

    Block n is Philox2x32-10 with the key `high` and the counter (n, `low`). Reading a stream does
    not advance it. Use a stream either to draw or to call `fold_in`, never both, because they read
    the same blocks. `js.Kernel.step` receives a new stream for each sweep.

    Attributes:
        high: The uint32 Philox key.
        low: The uint32 second half of the Philox counter.

    Examples:
        >>> stream = js.Stream(np.uint32(1), np.uint32(2))
        >>> @jax.jit
        ... def draw_uniform(chain):
        ...     return js.random.uniform(stream.fold_in(0).for_chain(chain).as_key())
        >>> bool(draw_uniform(3) == draw_uniform(3) != draw_uniform(4))
        True
    """

    high: Array
    low: Array

    def draw_block(self, counter: ArrayLike) -> tuple[Array, Array]:
        """Read blocks of the stream.

        Args:
            counter: Integer array of block indices.

        Returns:
            Two uint32 arrays: the first and the second word of each block.
        """
        return philox(self.high, jnp.asarray(counter).astype(jnp.uint32), self.low)

    def fold_in(self, index: ArrayLike) -> Stream:
        """Derive an independent stream, like `jax.random.fold_in`.

        Args:
            index: Integer, or an array of integers to derive one stream for each.

        Returns:
            The stream whose identifier is block `index` of this one.
        """
        return Stream(*self.draw_block(index))

    def for_chain(self, chain: Array) -> Stream:
        """Derive a chain's stream by adding its index to `low`, without hashing.

        Streams with adjacent identifiers are independent, as those of the seeds 1, 2, 3 are. Call
        this on the argument of `Kernel.step` or on a result of `fold_in`, since nothing else uses
        the identifiers adjacent to those.

        Args:
            chain: The chain's global index, as an integer array.

        Returns:
            The chain's stream.
        """
        return Stream(self.high, self.low + chain.astype(jnp.uint32))

    def as_key(self) -> Array:
        """Convert the stream to a PRNG key.

        Returns:
            A typed threefry2x32 key with the same 64 bits, for `js.random` or `jax.random`.
        """
        return jax.random.wrap_key_data(jnp.stack(self, axis=-1), impl="threefry2x32")

    def draw_words(self, shape: tuple[int, ...]) -> Array:
        """Read the first words of the stream.

        Args:
            shape: Shape of the result.

        Returns:
            A uint32 array that has the words in row-major order.

        Raises:
            ValueError: `shape` has more than 2³² elements.
        """
        size = _validate_size(shape, words_per_element=1)
        if size == 1:
            return prevent_cpu_fusion(self.draw_block(0)[0]).reshape(shape)

        def draw_per_element() -> Array:
            indices = lax.iota(jnp.uint32, size).reshape(shape)
            first, second = self.draw_block(indices >> 1)
            return jnp.where(indices & 1, second, first)

        def draw_per_pair() -> Array:
            pairs = lax.broadcasted_iota(jnp.uint32, (math.ceil(size / 2), 2), 0)
            words = _interleave_words(*self.draw_block(pairs)).ravel()
            words = (
                words[:size].reshape(shape)
                if size % 2
                else prevent_cpu_fusion(words.reshape(shape))
            )
            return lax.bitcast_convert_type(words, jnp.uint32)

        return dispatch_by_platform(cpu=draw_per_pair, accelerator=draw_per_element)

    def for_chain_pairs(self, chains: Array) -> Stream:
        """Derive the streams for `draw_chain_words`, in which two adjacent chains share each block.

        Args:
            chains: Consecutive global chain indices, of which the first is even.

        Returns:
            A stream whose `low` has one entry for each chain, equal within each pair.
        """
        return self.for_chain(chains[0] + np.arange(len(chains), dtype=np.uint32) // 2 * 2)

    def draw_chain_words(self, start: ArrayLike, size: int) -> Array:
        """Read words for each chain from the result of `for_chain_pairs`.

        Args:
            start: Index of the first block.
            size: Number of words for each chain.

        Returns:
            A uint32 array with shape (size, chains). The two chains of a pair get the first and
            the second word of each block.
        """
        count = len(self.low)

        def draw_blocks(stream: Stream, *shape: int) -> tuple[Array, Array]:
            return stream.draw_block(start + lax.broadcasted_iota(jnp.int32, (size, *shape), 0))

        def draw_per_element() -> Array:
            first, second = draw_blocks(self, count)
            return prevent_cpu_fusion(
                jnp.where(lax.broadcasted_iota(jnp.int32, first.shape, 1) & 1, second, first)
            )

        def draw_per_pair() -> Array:
            pairs = self.low[0] + 2 * lax.broadcasted_iota(jnp.uint32, (math.ceil(count / 2), 2), 0)
            stored = _interleave_words(*draw_blocks(Stream(self.high, pairs), *pairs.shape))
            stored = prevent_cpu_fusion(stored.reshape(size, -1))[:, :count]
            return lax.bitcast_convert_type(stored, jnp.uint32)

        return dispatch_by_platform(
            cpu=draw_per_pair if count > 1 else draw_per_element, accelerator=draw_per_element
        )

    def draw_double_words(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Read 64 bits, which is one block, for each element.

        Args:
            shape: Shape of each result.

        Returns:
            Two uint32 arrays: the upper and the lower words.

        Raises:
            ValueError: `shape` has more than 2³¹ elements.
        """
        return self.draw_block(
            lax.iota(jnp.uint32, _validate_size(shape, words_per_element=2)).reshape(shape)
        )


def _interleave_words(first: Array, second: Array) -> Array:
    """Interleave a block's two words along a last axis of size 2, on which both are constant."""
    # With a select, LLVM computes each block once. With a stack, XLA computes it twice.
    words = jnp.where(lax.broadcasted_iota(jnp.uint32, first.shape, first.ndim - 1), second, first)
    # Stored with the dtype of the draws, so that XLA can reuse the buffer for them.
    return prevent_cpu_fusion(lax.bitcast_convert_type(words, jnp.float32))


def _validate_size(shape: tuple[int, ...], words_per_element: int) -> int:
    size = math.prod(shape)
    if size * words_per_element > MAX_WORDS:
        raise ValueError(
            f"One key gives at most {MAX_WORDS // words_per_element:,} values of this dtype, but "
            f"shape {shape} has {size:,}. Split the key and draw in several calls."
        )
    return size


def as_key(key: Any) -> Array:
    """Return one typed key, given a typed key or the raw array of `jax.random.PRNGKey`."""
    dtype = getattr(key, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if dtype != jnp.uint32 or key.ndim == 0:
            raise TypeError(
                "The first argument must be a JAX key, such as jax.random.key(0), "
                f"but got {format_tree(key):.80}."
            )
        key = jax.random.wrap_key_data(key)
    if key.shape != ():
        raise ValueError(
            f"Expected one key, but got an array of keys with shape {key.shape}. "
            "Pass a single key, or use jax.vmap."
        )
    return key


def make_stream(key: Array) -> Stream:
    """Return the stream for a typed key of any implementation. A longer key is hashed."""
    words = list(jax.random.key_data(key))
    stream = Stream(words[0], words[1] if len(words) > 1 else jnp.zeros_like(words[0]))
    for word in words[2:]:
        stream = stream.fold_in(word)
    return stream
