"""64-bit host parameters that float32 cannot represent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxsample as js
from jaxsample.random import host_parameters, transforms
from tests.helpers import KEY, assert_frequencies, assert_ks_test_passes, assert_mean
from tests.random.fixed_streams import make_fixed_stream

SIZE = 20_000


@pytest.mark.parametrize(
    "logits",
    [
        np.array([-1e8, -1e8 + 1]),
        [1e15, 1e15 + 1],
        np.array([2**62, 2**62 + 1]),
        jnp.array([2**30, 2**30 + 1], jnp.int32),
    ],
)
def test_large_logits_keep_their_differences(logits):
    assert_frequencies(js.random.categorical(KEY, logits, shape=SIZE), special.softmax([0, 1]))


@pytest.mark.parametrize(
    ("logits", "difference"),
    [
        (np.array([0, -1e8, -1e8 + 1]), 1),
        (np.array([0, -1e300, -1e300]), 0),
        (np.float32([0, -1e9, -1e9]), 0),
        (np.float32([1e8, 0, 1]), 1),
        (np.int32([2**31 - 1, -(2**30), -(2**30) + 1]), 1),
    ],
)
@pytest.mark.slow
def test_logits_far_below_maximum_are_ranked_without_replacement(logits, difference):
    rows = np.tile(logits, (SIZE, 1))
    first, second = np.asarray(js.random.categorical(KEY, rows, shape=(2, SIZE), replace=False))
    assert not first.any()
    assert_frequencies(second - 1, special.softmax([0, difference]))


@pytest.mark.slow
def test_binomial_preserves_complement_of_probability_near_one():
    n, complement = 10**9, 1e-8
    failure_counts = n - np.asarray(js.random.binomial(KEY, n, 1 - complement, 500, dtype=int))
    assert_mean(failure_counts, n * complement)
    # In float32, only the second element's standard deviation is below the spacing of floats.
    with pytest.raises(js.SamplingError, match=r"dtype=int, or jax_enable_x64.* near 1e\+09"):
        js.random.binomial(KEY, n, [0.5, 1 - complement])


def test_bernoulli_preserves_complement_of_probability_near_one():
    stream = make_fixed_stream(2**32 - np.array([40, 50]), [0, 0])  # 1e-8 · 2³² is 43.
    draw = jax.jit(lambda *probabilities: transforms.draw_bernoulli(stream, (2,), *probabilities))
    assert draw(*host_parameters.as_probabilities(1 - 1e-8).values()).tolist() == [False, True]
    p = np.array([0.2, 0.7, 0.9995])
    assert_mean(js.random.bernoulli(KEY, p, (SIZE, 3)), p)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: js.random.uniform(KEY, minval=1e8, maxval=1e8 + 1),
        lambda: js.random.uniform(KEY, 2, minval=np.array([0, 10**9]), maxval=10**9 + 100),
        lambda: js.random.uniform(KEY, minval=1e-50, maxval=2e-50),
        lambda: js.random.truncated_normal(KEY, 5, 5 + 1e-7),
        lambda: js.random.gamma(KEY, 1e-50),
        lambda: js.random.dirichlet(KEY, [1, 1e-40]),
        lambda: js.random.normal_from_precision(KEY, 1e-50 * np.eye(2), [0, 0]),
    ],
)
def test_unrepresentable_parameters_raise_unless_x64_is_enabled(draw):
    for call in (draw, jax.jit(draw)):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            call()
    with jax.enable_x64():
        assert jax.eval_shape(draw).dtype == jnp.float64


@pytest.mark.slow
def test_ordinary_float64_parameters_are_accepted():
    draws = js.random.uniform(KEY, SIZE, minval=1.7e9, maxval=1.7e9 + 3e7)
    assert_ks_test_passes(draws, stats.uniform(1.7e9, 3e7).cdf)
    assert js.random.uniform(KEY, minval=1e8, maxval=1e8) == 1e8
    assert 10 <= js.random.uniform(KEY, (), jnp.bfloat16, 10, 11) < 11
    assert js.random.truncated_normal(KEY, 1e-50, np.inf) > 0
    assert js.random.normal_from_precision(KEY, [[1, 1e-50], [1e-50, 1]], [1e-50, 0]).all()
