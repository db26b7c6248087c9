"""Bit-sliced Bernoulli draws, and the packing of Booleans into words."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxsample.models.ising import bit_slicing
from jaxsample.random import packed_bernoulli
from jaxsample.random.streams import make_stream
from tests.helpers import KEY, assert_frequencies

STREAM = make_stream(KEY)
PROBABILITIES = np.array([0, 1e-10, 3e-6, 1e-3, 2**-7, 0.0078, 1 / 3, 0.5], np.float32)


def test_truncation_error_of_last_lane_is_bounded():
    undecided = 2.0**-packed_bernoulli.PARALLEL_BITS
    earlier_lane_count = stats.binom(31, undecided)
    exhausts_word = sum(
        earlier_lane_count.pmf(n) * stats.binom.cdf(n, 32, 0.5)
        for n in range(packed_bernoulli.MAX_SERIAL_LANES)
    )
    assert (
        undecided * (earlier_lane_count.sf(packed_bernoulli.MAX_SERIAL_LANES - 1) + exhausts_word)
        < 2.0**-33
    )


@pytest.mark.parametrize("count", [1, 5, 32, 70])
def test_unpack_bits_inverts_pack_bits(count):
    bits = np.random.default_rng(0).random((3, count)) < 0.5
    round_trip = jax.jit(
        lambda x: packed_bernoulli.unpack_bits(packed_bernoulli.pack_bits(x), count)
    )
    np.testing.assert_array_equal(round_trip(bits), bits)


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [1, 15, 1111])
def test_packed_bits_are_counted_in_every_lane(row_count):
    @jax.jit
    def count_ones(bits):
        words = packed_bernoulli.pack_bits(bits)
        return bit_slicing.count_ones([words], bit_slicing.get_lane_indices(64))

    bits = np.random.default_rng(0).random((row_count, 64)) < np.linspace(0, 1, 64)
    np.testing.assert_array_equal(np.asarray(count_ones(bits)).T.ravel(), bits.sum(axis=0))


@jax.jit
def draw_words(counters, p):
    probabilities = packed_bernoulli.to_probability_bits(p)
    return jnp.stack(packed_bernoulli.sample_packed_bernoulli(STREAM, counters, probabilities)[1])


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("is_per_lane", [False, True])
def test_each_lane_matches_its_probability(is_per_lane):
    count = 2**20
    p = PROBABILITIES[:, None] * np.linspace(0.5, 1, 32, dtype=np.float32)
    p = p if is_per_lane else PROBABILITIES
    words = np.asarray(draw_words(np.arange(count)[:, None], p))[..., 0]
    counts = np.stack([np.count_nonzero(words & 1 << lane, axis=1) for lane in range(32)], axis=1)
    p = np.broadcast_to(p.reshape(len(p), -1), (len(p), 32)).astype(float)
    for observed, reference in (
        (counts, stats.binom(count, p)),
        (counts.sum(axis=1), stats.binom(32 * count, p.mean(axis=1))),
    ):
        assert np.minimum(reference.cdf(observed), reference.sf(observed - 1)).min() > 1e-7


@pytest.mark.optimized
def test_lanes_that_read_shared_word_are_independent():
    """At this probability, every 1 comes from the shared word."""
    words = np.asarray(draw_words(np.arange(2**22), np.float32([0.005])))
    expected = np.append(stats.binom.pmf(range(4), 32, 0.005), stats.binom.sf(3, 32, 0.005))
    assert_frequencies(np.minimum(np.bitwise_count(words), 4), expected)
