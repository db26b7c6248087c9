"""Hörmann's hat functions and Loader's probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxsample.random import counts

pytestmark = pytest.mark.optimized


def compute_max_acceptance(hat):
    """Return the maximum acceptance probability, which each count has at an end of its interval."""
    mean, shift, a, b, scaled_pmf = hat
    k = jnp.maximum(jnp.floor(mean + jnp.sqrt(mean) * jnp.linspace(-7, 9, 801)), 0)
    offset = jnp.maximum(abs(k - mean - shift), abs(k + 1 - mean - shift))
    linear = 2 * a + b / 2 + offset
    u = offset / (linear + jnp.sqrt(linear**2 - 2 * b * offset))
    return (scaled_pmf(k, k - mean) * (a / (0.5 - u) ** 2 + b)).max()


@pytest.mark.slow
def test_hats_are_tight_upper_bounds(float64):
    def compute(make_hat, *parameters):
        return float(jax.jit(lambda *x: compute_max_acceptance(make_hat(*x)))(*parameters))

    means = np.r_[np.arange(10, 60, 0.01), np.geomspace(60, counts.MAX_COUNT_PARAMETER, 1000)]
    assert 0.99 < compute(counts.make_poisson_hat, means[:, None]) < 1
    n = np.r_[20:60, np.geomspace(60, counts.MAX_COUNT_PARAMETER, 20).round()]
    p = np.geomspace(10 / n, 0.5, 100)
    assert 0.99 < compute(counts.make_binomial_hat, n[:, None], p[..., None]) < 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-8)])
def test_poisson_probability_has_no_cancellation(float64, dtype, tolerance):
    mean = np.array([10.0, 1e3, 1e6])[:, None]
    k = np.maximum(np.round(mean + mean**0.5 * np.linspace(-5, 5, 41)), 0)
    factor = tuple(x.astype(dtype) for x in (k, k - mean, mean))
    actual = jax.jit(counts._compute_poisson_product)(factor)
    np.testing.assert_allclose(actual, stats.poisson.pmf(k, mean), rtol=tolerance)
