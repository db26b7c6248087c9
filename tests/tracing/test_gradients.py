"""Differentiating through a sampler gives an unbiased derivative, or raises `TypeError`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.experiments import PRECISION
from tests.helpers import KEY, START, assert_mean, make_bivariate_kernel

HALF_LINE = js.Uniform(0, 10)


def compute_masked_mean(mu):
    result = js.rejection.masked(KEY, lambda x: -0.5 * (x - mu) ** 2, HALF_LINE, 2.5, 1000)
    return (result.proposals * result.mask).sum() / result.mask.sum()


def compute_exact_count_mean(mu):
    proposal = js.Gaussian.from_covariance(mu, 1)

    def compute_log_target(x):
        return jnp.where(x > 0, proposal.log_prob(x), -jnp.inf)

    return js.rejection.sample(KEY, compute_log_target, proposal, 0, 1000).draws.mean()


def compute_gibbs_mean(a):
    return js.sample(KEY, make_bivariate_kernel(a), START, num_draws=3).draws["x"].mean()


def compute_closure_mean(p):
    kernel = js.gibbs({"b": lambda key, *_: js.random.bernoulli(key, p)})
    return js.sample(KEY, kernel, {"b": False}, num_draws=3).draws["b"].mean()


def compute_energy_mean(field):
    kernel = js.gibbs_from_energy(lambda s, h: -h * s, [-1, 1], field)
    return js.sample(KEY, kernel, 1, num_draws=3).draws.mean()


@pytest.mark.parametrize(
    ("compute_mean", "differentiate"),
    [
        (compute_masked_mean, jax.grad),
        pytest.param(compute_exact_count_mean, jax.jacfwd, marks=pytest.mark.slow),
        (compute_gibbs_mean, lambda function: jax.grad(jax.jit(function))),
        pytest.param(compute_closure_mean, jax.jacfwd, marks=pytest.mark.slow),
        pytest.param(compute_energy_mean, jax.grad, marks=pytest.mark.slow),
    ],
)
def test_biased_derivative_raises_and_names_the_estimator(compute_mean, differentiate):
    with pytest.raises(TypeError, match=r"covariance \(score-function\) estimator"):
        differentiate(compute_mean)(0.5)


DISCRETE_VARIATES = {
    "bernoulli": lambda key, p: js.random.bernoulli(key, p),
    "categorical": lambda key, p: js.random.categorical(key, jnp.array([0, p])),
    "without replacement": lambda key, p: js.random.categorical(
        key, p * jnp.ones(2), replace=False
    ),
    "poisson": lambda key, p: js.random.poisson(key, p),
}


@pytest.mark.parametrize("name", DISCRETE_VARIATES)
def test_discrete_variate_is_not_differentiable(name):
    with pytest.raises(TypeError, match="not a smooth function"):
        jax.grad(lambda p: 1.0 * DISCRETE_VARIATES[name](KEY, p))(0.3)


@pytest.mark.slow
def test_discrete_variate_in_a_pathwise_chain_is_not_differentiable():
    def draw_y(key, rest, _):
        return 1.0 * js.random.bernoulli(key, jax.nn.sigmoid(rest["x"]))

    def compute_mean(p):
        kernel = js.gibbs({"y": draw_y, "x": lambda key, rest, p: p}, p, pathwise=True)
        return js.sample(KEY, kernel, {"x": 0.0, "y": 0.0}, num_draws=3).draws["y"].mean()

    with pytest.raises(TypeError, match="not a smooth function"):
        jax.eval_shape(jax.grad(compute_mean), 0.3)


@pytest.mark.slow
def test_discrete_variate_with_constant_parameters_allows_other_derivatives():
    def draw_x(key, rest, scale):
        return scale * js.random.bernoulli(key, 1.0)

    def compute_mean(scale):
        kernel = js.gibbs({"x": draw_x}, scale, pathwise=True)
        return js.sample(KEY, kernel, {"x": 0.0}, num_draws=2).draws["x"].mean()

    assert jax.jit(jax.grad(compute_mean))(0.3) == 1


def make_half_normal_density(mu):
    return lambda x: -0.5 * (x - mu) ** 2 + jnp.log(x > 0) * (1 + 0 * mu)


PROPOSAL = js.Uniform(-5, 10)
SAMPLERS = {
    "masked": lambda key, mu: js.rejection.masked(
        key, make_half_normal_density(mu), PROPOSAL, 2.75, 5000
    ),
    "exact count": lambda key, mu: js.rejection.sample(
        key, make_half_normal_density(mu), PROPOSAL, 2.75, 500
    ),
    "Gibbs": lambda key, mu: js.sample(
        key, js.Gaussian.from_covariance(mu, 1).truncated(0).gibbs(), num_draws=125
    ),
    "adaptive": lambda key, mu: js.rejection.adaptive(
        key, lambda x: -0.5 * (x - mu) ** 2, 100, support="positive"
    ),
    "three points": lambda key, mu: mu + js.random.truncated_normal(key, -mu, jnp.inf, (3,)),
}


def test_expectation_of_failed_draws_is_nan():
    def estimate_probability(log_bound):
        log_density = make_half_normal_density(0)
        result = js.rejection.masked(KEY, log_density, PROPOSAL, log_bound, 100)
        return js.expectation(lambda x: x > 1, log_density, result)

    assert np.isnan(jax.jit(estimate_probability)(0.0))
    with pytest.raises(ValueError, match="two or more points"):
        js.expectation(jnp.sin, jnp.cos, [1.0])


def test_expectation_ignores_the_pathwise_derivative_of_draws():
    def estimate_mean(mu):
        gaussian = js.Gaussian.from_covariance(mu, 1)
        return js.expectation(lambda x: x, gaussian.log_prob, gaussian.sample(KEY, 100_000))

    assert float(jax.jit(jax.grad(estimate_mean))(2.0)) == pytest.approx(1, abs=0.03)


def test_conditional_may_call_grad():
    kernel = js.gibbs({"x": lambda key, rest, a: jax.grad(jnp.square)(a)}, 3.0)
    np.testing.assert_array_equal(js.sample(KEY, kernel, {"x": 0}, num_draws=1).draws["x"], 6)


@pytest.mark.slow
def test_pathwise_chain_is_differentiable():
    def compute_second_draw_mean(coupling):
        kernel = make_bivariate_kernel(coupling, pathwise=True)
        return js.sample(KEY, kernel, START, num_chains=10_000, num_draws=2).draws["x"][:, 1].mean()

    derivative = float(jax.jit(jax.grad(compute_second_draw_mean))(0.5))
    assert derivative == pytest.approx(3 * 0.5**2 * START["y"], abs=0.1)


@pytest.mark.slow
def test_gaussian_chain_is_differentiable_in_mean_and_precision():
    def compute_second_moment(mean, scale):
        kernel = js.Gaussian.from_precision(mean, scale * jnp.array(PRECISION)).gibbs()
        return jnp.mean(js.sample(KEY, kernel, num_chains=4096, num_draws=100).draws ** 2)

    gradient = np.array(jax.jit(jax.grad(compute_second_moment, (0, 1)))(3.0, 1.0))
    assert gradient == pytest.approx((6, -2.7778), abs=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLERS)
def test_score_function_estimator_is_unbiased(name):
    def estimate_means(mu, key):
        draws = SAMPLERS[name](key, jax.lax.stop_gradient(mu))
        log_density = make_half_normal_density(mu)
        return js.expectation(lambda x: {"x": x, "shifted": 1000 + x + mu}, log_density, draws)

    @jax.jit
    @jax.vmap
    def estimate_derivatives(key):
        return jax.jvp(lambda mu: estimate_means(mu, key), (0.0,), (1.0,))

    values, derivatives = estimate_derivatives(jax.random.split(KEY, 1000))
    assert_mean(values["x"], (2 / np.pi) ** 0.5)
    assert_mean(derivatives["x"], 1 - 2 / np.pi)
    assert_mean(derivatives["shifted"], 2 - 2 / np.pi)


@pytest.mark.slow
def test_score_function_estimator_gives_first_and_second_derivatives_of_a_model():
    ring = js.Ising.lattice(5, 0.4)

    def estimate_magnetization(field, key):
        model = ring.with_params({"fields": field})
        kernel = jax.lax.stop_gradient(model).gibbs()
        run = js.sample(key, kernel, num_chains=2000, num_draws=1, burn_in=50)
        return js.expectation(ring.magnetization, lambda s: -model.energy(s), run)

    def compute_exact_magnetization(field):
        return (js.exact(ring.with_params({"fields": field})).marginals @ jnp.array([-1, 1])).mean()

    def differentiate_twice(function):
        return jax.value_and_grad(jax.grad(function))

    estimate_derivatives = jax.vmap(differentiate_twice(estimate_magnetization), (None, 0))
    estimates = jax.jit(estimate_derivatives)(0.2, jax.random.split(KEY, 50))
    expected = jax.jit(differentiate_twice(compute_exact_magnetization))(0.2)
    assert_mean(np.transpose(estimates), np.array(expected))
