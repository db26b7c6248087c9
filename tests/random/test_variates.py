"""`bits`, `uniform`, `normal`, `exponential`, `bernoulli` and `categorical`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxsample as js
from jaxsample.random import variates
from tests.helpers import (
    KEY,
    assert_frequencies,
    assert_ks_test_passes,
    assert_mean,
    assert_trees_equal,
)
from tests.random.fixed_streams import WORDS, make_fixed_stream

SIZE = 400_000
CONTINUOUS = {"uniform": stats.uniform, "normal": stats.norm, "exponential": stats.expon}


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_floats(dtype):
    assert jax.eval_shape(lambda: js.random.normal(KEY, 3, dtype)).dtype == dtype
    assert np.asarray(js.random.uniform(KEY, 10_000, dtype)).max() < 1


@pytest.mark.parametrize("name", ["exponential", "uniform"])
def test_positive_draws_do_not_underflow_in_float16(name, monkeypatch):
    monkeypatch.setattr(variates, "make_stream", lambda key: make_fixed_stream(WORDS))
    draws = np.asarray(getattr(js.random, name)(KEY, WORDS.shape, jnp.float16))
    assert draws.min() == np.finfo(np.float16).smallest_subnormal


def test_uniform_accepts_float16_bounds_whose_difference_overflows():
    draws = js.random.uniform(KEY, 10_000, jnp.float16, -60_000, 60_000)
    assert_ks_test_passes(draws, stats.uniform(-60_000, 120_000).cdf)


def test_uniform_accepts_bounds_for_each_element():
    draws = np.asarray(js.random.uniform(KEY, (SIZE // 2, 2), minval=[0, -5], maxval=[2, 5]))
    assert_ks_test_passes((draws - [0, -5]) / [2, 10], stats.uniform.cdf)


def test_invalid_uniform_bounds_raise_or_give_nan():
    def draw(low, high):
        return js.random.uniform(KEY, minval=low, maxval=high)

    for low, high in [(2.0, 1.0), (0.0, np.inf), (np.nan, 1.0)]:
        with pytest.raises(js.SamplingError, match="minval ≤ maxval"):
            draw(low, high)
        assert np.isnan(jax.jit(draw)(low, high))


def test_bernoulli_matches_probabilities():
    p = np.array([0, 1e-3, 0.3, 0.999, 1])
    assert_mean(js.random.bernoulli(KEY, p, (SIZE, len(p))), p)


@pytest.mark.parametrize(("p", "traced_draw"), [(-0.1, False), (1.1, True), (np.nan, False)])
def test_invalid_probability_raises_or_is_clipped(p, traced_draw):
    with pytest.raises(js.SamplingError, match="from 0 to 1"):
        js.random.bernoulli(KEY, np.float32(p))
    assert bool(jax.jit(js.random.bernoulli)(KEY, p)) == traced_draw


def test_categorical_with_one_category():
    assert not np.any(js.random.categorical(KEY, [3.0], shape=10))


@pytest.mark.parametrize("size", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_rows_of_logits_are_independent(size):
    logits = np.random.default_rng(0).normal(size=(size, 2))
    first, second = np.asarray(js.random.categorical(KEY, logits, axis=0, shape=(SIZE, 2))).T
    assert_frequencies(first * size + second, np.outer(*special.softmax(logits, axis=0).T).ravel())


def test_categorical_without_replacement():
    p, count = np.array([0.5, 0.3, 0.2]), 50_000
    logits = np.tile(np.log(p), (count, 1))
    first, second = np.asarray(js.random.categorical(KEY, logits, shape=(2, count), replace=False))
    assert_frequencies(3 * first + second, (np.outer(p / (1 - p), p) * (1 - np.eye(3))).ravel())
    logits[7, 1:] = -np.inf
    with pytest.raises(js.SamplingError, match="for each draw"):
        js.random.categorical(KEY, logits, shape=(2, count), replace=False)
    with pytest.raises(ValueError, match="Cannot draw 3 of 2"):
        js.random.categorical(KEY, [0, 0], shape=3, replace=False)


@pytest.mark.parametrize(
    ("logits", "message"),
    [([-np.inf] * 3, "above -inf"), ([0, np.nan, 0], "got NaN"), ([0, 0, np.inf], "got inf")],
)
def test_invalid_logits_raise_or_give_sentinel(logits, message):
    with pytest.raises(js.SamplingError, match=message):
        js.random.categorical(KEY, logits)
    assert int(jax.jit(js.random.categorical)(KEY, np.array(logits))) == -(2**31)


def test_parameters_must_broadcast_to_shape():
    with pytest.raises(ValueError, match="does not broadcast"):
        js.random.bernoulli(KEY, [0.1, 0.2], shape=())
    with pytest.raises(ValueError, match="does not broadcast"):
        js.random.uniform(KEY, minval=[0, 0])


def test_shape_and_dtype_arguments():
    assert_trees_equal(js.random.normal(KEY, [2, np.int64(3)]), js.random.normal(KEY, (2, 3)))
    assert js.random.normal(KEY, (0, 3)).shape == (0, 3)
    assert js.random.bits(KEY, 3, jnp.uint8).dtype == jnp.uint8
    with pytest.raises(TypeError, match="floating"):
        js.random.normal(KEY, 3, int)
    with pytest.raises(TypeError, match="must be an integer"):
        js.random.normal(KEY, 0.5)


@pytest.mark.optimized
@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.float64, marks=pytest.mark.slow)])
def test_continuous_variate_matches_cdf(name, dtype):
    with jax.enable_x64(dtype == jnp.float64):
        draws = getattr(js.random, name)(KEY, (SIZE,))
    assert draws.dtype == dtype
    assert_ks_test_passes(draws, CONTINUOUS[name].cdf)


@pytest.mark.optimized
def test_statistical_assertions_detect_wrong_samplers():
    with pytest.raises(AssertionError):
        assert_ks_test_passes(1.03 * np.asarray(js.random.normal(KEY, SIZE)), stats.norm.cdf)
    with pytest.raises(AssertionError):
        assert_frequencies(js.random.bernoulli(KEY, 0.51, SIZE), [0.5, 0.5])


@pytest.mark.slow
@pytest.mark.optimized
def test_tiny_bernoulli_probability_is_not_rounded_up():
    assert np.count_nonzero(js.random.bernoulli(KEY, 1e-10, 10**8)) <= 1


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("name", CONTINUOUS)
def test_one_draw_per_key_matches_cdf(name):
    draws = jax.vmap(getattr(js.random, name))(jax.random.split(KEY, SIZE))
    assert_ks_test_passes(draws, CONTINUOUS[name].cdf)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("size", [4, 301])
def test_categorical_matches_softmax(size):
    logits = np.random.default_rng(size).normal(size=size).astype(np.float32)
    logits[1] = -np.inf
    assert_frequencies(js.random.categorical(KEY, logits, shape=SIZE), special.softmax(logits))
    large_logits = np.full(size, -1e7, np.float32)
    assert_frequencies(js.random.categorical(KEY, large_logits, shape=SIZE), np.ones(size))
