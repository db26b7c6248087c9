"""Reparameterized gradients of the variates, and the errors of those that have none."""

import functools

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxsample as js
from tests.helpers import KEY, assert_mean

INF = np.inf
SIZE = 20_000


@pytest.mark.parametrize(
    ("name", "leading"), [("wald", ()), ("polya_gamma", (1,)), ("poisson", ()), ("binomial", (50,))]
)
def test_differentiating_non_reparameterized_family_raises(name, leading):
    gradient = jax.grad(lambda x: 1.0 * getattr(js.random, name)(KEY, *leading, x))
    with pytest.raises(TypeError, match="not a smooth function"):
        jax.eval_shape(gradient, 0.4)


@pytest.mark.slow
def test_eager_error_under_grad_has_value():
    with pytest.raises(js.SamplingError, match="upper - lower is -1"):
        jax.grad(lambda lower: js.random.truncated_normal(KEY, lower, 1))(2.0)


@pytest.mark.slow
def test_invalid_parameter_has_nan_gradient_under_strict_rank_promotion():
    def sum_draws(a):
        return js.random.gamma(KEY, a, (3, 2)).sum()

    def differentiate(a):
        return jax.grad(sum_draws)(a), jax.jacfwd(sum_draws)(a)

    with jax.numpy_rank_promotion("raise"):
        gradients = jax.jit(differentiate)(np.float32([1, -1]))
    assert np.isnan(np.array(gradients)[:, 1]).all()


@functools.cache
def jit_batched_gradient(function):
    return jax.jit(jax.vmap(jax.value_and_grad(function, argnums=1), (0, None)))


def draw_with_gradients(function, parameters, count=SIZE):
    """Return `function(key, parameters)` and its reverse-mode gradient, for `count` keys."""
    results = jit_batched_gradient(function)(jax.random.split(KEY, count), np.float32(parameters))
    return [np.asarray(result, float) for result in results]


def draw_truncated_normal(key, bounds):
    return js.random.truncated_normal(key, *bounds)


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(-1, 0.5), (0, INF), (6, 6.25), (-31, -30), (30, INF)])
def test_truncated_normal_mean_gradient(bounds):
    def compute_mean(shift):
        return stats.truncnorm(*(bounds + shift)).mean()

    expected = [(compute_mean(step) - compute_mean(-step)) / 2e-3 for step in 1e-3 * np.eye(2)]
    _, gradients = draw_with_gradients(draw_truncated_normal, bounds, 50_000)
    np.testing.assert_allclose(gradients.mean(axis=0), expected, atol=0.006)


@pytest.mark.slow
def test_truncated_normal_gradient_is_finite_at_huge_bound():
    assert np.isfinite(draw_with_gradients(draw_truncated_normal, (1e20, INF), 50_000)[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "parameters", "expected"),
    [
        (lambda key, ab: js.random.beta(key, *ab), [0.5, 1.5], [3 / 8, -1 / 8]),
        (lambda key, a: js.random.dirichlet(key, a)[0], [1, 0.5, 2.5], np.r_[3, -1, -1] / 16),
        (js.random.loggamma, 0.01, special.polygamma(1, 0.01)),
    ],
    ids=["beta", "dirichlet", "loggamma"],
)
def test_mean_gradient(function, parameters, expected):
    assert_mean(draw_with_gradients(function, parameters)[1], expected)


@pytest.mark.slow
def test_t_gradient_has_exact_mean_and_is_finite_for_small_df():
    x, gradients = draw_with_gradients(js.random.t, 12)
    assert_mean(2 * x * gradients, -2 / 100)  # The derivative of the variance, df / (df - 2).
    assert np.isfinite(draw_with_gradients(js.random.t, 0.03)[1]).all()


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("a", [0.2, 1.0, 2.5, 9.0, 300.0, 1e6])
def test_gamma_gradient_matches_implicit_derivative(a):
    x, gradients = draw_with_gradients(js.random.gamma, a)
    if a < 1:  # The path does not follow a fixed quantile, but its mean derivative is exact.
        assert_mean(gradients, 1)
    else:
        step = 1e-4 * a**0.5
        sf_derivative = (stats.gamma.sf(x, a + step) - stats.gamma.sf(x, a - step)) / (2 * step)
        np.testing.assert_allclose(gradients, sf_derivative / stats.gamma.pdf(x, a), rtol=2e-5)
