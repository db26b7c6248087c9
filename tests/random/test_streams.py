import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.random.streams import make_stream, philox
from tests.helpers import KEY, assert_frequencies, assert_mean, assert_trees_equal


# The known answers that Random123 publishes for philox2x32 with 10 rounds.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0), 0, (0xFF1DAE59, 0x6CD10DF2)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_philox_matches_known_answers(counter, key, expected):
    assert tuple(map(int, jax.jit(philox)(*map(np.uint32, (key, *counter))))) == expected


@jax.jit
def draw_blocks(key):
    return jnp.stack(make_stream(key).draw_block(jnp.arange(500)), axis=1)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_words_are_blocks_in_order(size):
    np.testing.assert_array_equal(js.random.bits(KEY, size), np.ravel(draw_blocks(KEY))[:size])


def test_stream_methods_read_documented_blocks():
    @jax.jit
    def read_stream(key):
        stream = make_stream(key)
        pairs = stream.for_chain_pairs(jnp.arange(3, dtype=jnp.uint32))
        return (
            jnp.stack(stream.draw_double_words((2,)), axis=1),
            pairs.draw_chain_words(5, 2),
            jax.random.key_data(stream.fold_in(9).as_key()),
            stream.for_chain(jnp.uint32(2)).draw_block(jnp.arange(5, 7))[0],
        )

    blocks = np.asarray(draw_blocks(KEY))
    double_words, chain_words, key_data, third_chain_words = jax.device_get(read_stream(KEY))
    np.testing.assert_array_equal(double_words, blocks[:2])
    np.testing.assert_array_equal(chain_words, np.c_[blocks[5:7], third_chain_words])
    np.testing.assert_array_equal(key_data, blocks[9])


def test_adjacent_chains_have_independent_bits():
    def draw_chain_words(chain):
        return make_stream(KEY).fold_in(0).for_chain(chain).draw_words((2,))

    words = np.asarray(jax.jit(jax.vmap(draw_chain_words))(np.arange(200_000)))
    for differences in (words[0::2] ^ words[1::2], words[:, :1] ^ words[:, 1:]):
        assert_mean((differences[..., None] >> np.arange(32, dtype=np.uint32)) & 1, 0.5)
    assert_frequencies((words[0::2, 0] >> 28) * 16 + (words[1::2, 0] >> 28), np.ones(256))


def test_typed_and_raw_keys_give_equal_draws():
    expected = js.random.bits(jax.random.key(3), 7)
    assert_trees_equal(js.random.bits(jax.random.PRNGKey(3), 7), expected)
    assert_trees_equal(js.random.bits(np.asarray(jax.random.PRNGKey(3)), 7), expected)


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "philox4x32"])
def test_keys_of_any_implementation_give_distinct_streams(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 500)
    seeded = [jax.random.key(seed, impl=impl) for seed in range(1, 9)]
    words = jax.vmap(lambda key: js.random.bits(key, 2))(jnp.concatenate([keys, jnp.stack(seeded)]))
    assert len(np.unique(words)) == words.size


@pytest.mark.parametrize("key", [0, None, 1.5, (3,), np.zeros(2)])
def test_non_key_raises(key):
    with pytest.raises(TypeError, match="must be a JAX key"):
        js.random.normal(key)


def test_key_array_raises():
    with pytest.raises(ValueError, match="Expected one key"):
        js.random.normal(jax.random.split(KEY))


def test_counter_overflow_raises():
    with pytest.raises(ValueError, match="Split the key"):
        js.random.normal(KEY, (2**17, 2**16))
