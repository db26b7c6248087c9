"""The maps from random words to variates, at the words that give extreme or rare outcomes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxsample.random import transforms
from tests.helpers import assert_mean
from tests.random.fixed_streams import WORDS, make_fixed_stream

pytestmark = pytest.mark.optimized


def test_float32_normal_quantile_is_accurate_for_all_32_bits():
    draws = np.asarray(jax.jit(transforms.normal_quantile)((WORDS,)))
    np.testing.assert_allclose(draws, special.ndtri((WORDS + 0.5) / 2**32), rtol=5e-7)
    assert draws.max() == pytest.approx(6.338, abs=1e-3)
    assert draws.min() == -draws.max()


def test_float64_normal_quantile_is_accurate_for_all_64_bits(float64):
    grid = np.geomspace(1, 2.0**63 - 2**11, 20_000).astype(np.uint64)
    bits = np.concatenate([np.zeros(1, np.uint64), grid])
    expected = special.ndtri((bits + 0.5) / 2.0**64)
    for sign, tail_bits in (1, bits), (-1, ~bits):
        words = (tail_bits >> 32).astype(np.uint32), tail_bits.astype(np.uint32)
        draws = jax.jit(transforms.normal_quantile)(words)
        np.testing.assert_allclose(draws, sign * expected, rtol=2e-15, atol=5e-16)


def test_exponential_quantile_is_accurate_in_both_tails():
    draws = jax.jit(transforms.exponential_quantile)((WORDS,))
    np.testing.assert_allclose(draws, -np.log((WORDS + 0.5) / 2**32), rtol=5e-7)


def test_uniform_excludes_upper_bound_and_zero():
    @jax.jit
    def draw(words, low, high):
        return transforms.draw_uniform(make_fixed_stream(words), words.shape, low, high)

    for low, high in np.float32([(0, 1), (-3, -1), (1e6, 1e6 + 1), (-1, 0)]):
        draws = np.asarray(draw(WORDS, low, high))
        assert low <= draws.min() < draws.max() < high
        assert (draws != 0).all()


def test_bernoulli_compares_64_bits():
    limit = int(float(np.float32(1e-10)) * 2**64)
    stream = make_fixed_stream([0, 0, 1], [limit - 1, limit, 0])
    draws = jax.jit(lambda p: transforms.draw_bernoulli(stream, (3,), p))(1e-10)
    assert draws.tolist() == [True, False, False]


def test_categorical_preserves_rare_probability():
    limit = np.exp(-30.0) * 2**64
    stream = make_fixed_stream([0, 0], [int(0.9999 * limit), int(1.0001 * limit)])
    indices, _ = jax.jit(lambda x: transforms.draw_categorical(stream, (2,), x))(np.r_[0.0, -30.0])
    assert indices.tolist() == [1, 0]


@pytest.mark.parametrize("logit", [-25.0, -20.0, -14.0, 14.0, 20.0])
def test_rare_logistic_outcome_has_proportional_word_count(logit):
    words = np.arange(-8000, 8000).astype(np.uint32)  # Only the words near 0 give it.
    expected = special.expit(-abs(logit)) * 2**32
    for draws in (
        np.asarray(jax.jit(transforms.to_logistic_bernoulli)(words, logit)),
        logit > np.asarray(jax.jit(transforms.logistic_quantile)(words)),
    ):
        assert abs((draws != (logit > 0)).sum() - expected) <= 1


def test_small_categorical_with_rare_or_large_scores():
    def draw(words, scores):
        scores = np.broadcast_to(np.float32(scores)[:, None], (4, len(words)))
        return np.asarray(jax.jit(transforms.to_small_categorical)(words, scores, 1.0))

    indices = draw(np.arange(9000, dtype=np.uint32), [0, -18, -jnp.inf, -25])
    assert np.bincount(indices, minlength=4).tolist() == [8935, 65, 0, 0]
    words = np.random.default_rng(0).integers(2**32, size=9000, dtype=np.uint32)
    assert_mean(np.eye(4)[draw(words, [-1e7] * 4)], 1 / 4)
