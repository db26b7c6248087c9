"""`js.expectation`, against the closed form of its derivative on fixed points."""

import jax
import numpy as np
import pytest

import jaxsample as js


def test_derivative_is_the_mean_derivative_plus_the_sample_covariance():
    points = np.random.default_rng(0).normal(1, 1, 20).astype(np.float32)

    def compute_mean(mu):
        return js.expectation(lambda x: mu * x**2, lambda x: -((x - mu) ** 2) / 2, points)

    value, derivative = jax.jit(jax.value_and_grad(compute_mean))(2.0)
    mean_square, covariance = np.mean(points**2), np.cov(2 * points**2, points)[0, 1]
    np.testing.assert_allclose(
        [value, derivative], [2 * mean_square, mean_square + covariance], 1e-5
    )


def test_single_point_raises():
    with pytest.raises(ValueError, match="two or more points"):
        js.expectation(abs, abs, [1.0])
