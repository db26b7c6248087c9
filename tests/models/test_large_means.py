"""Sampling raises if float32 cannot resolve the standard deviation at the mean."""

import jax
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_mean

pytestmark = pytest.mark.slow


def draw_final_positions(kernel, start=None):
    return js.sample(KEY, kernel, start, num_chains=1000, num_draws=1, burn_in=30).draws


SAMPLERS = {
    "Gaussian.sample": lambda mean: js.Gaussian.from_covariance(mean, 1).sample(KEY, 1000),
    "Gaussian.gibbs": lambda mean: draw_final_positions(
        js.Gaussian.from_covariance(mean, 1).gibbs()
    ),
    "box": lambda mean: draw_final_positions(
        js.Gaussian.from_covariance(mean, 1).truncated(0).gibbs()
    ),
    "matrix": lambda mean: draw_final_positions(
        js.Gaussian.from_covariance(mean, 1).truncated(0, matrix=[1]).gibbs(), 1.0
    ),
    "Uniform": lambda mean: js.Uniform(mean - 8, mean + 8).sample(KEY, 1000),
    "GaussianField": lambda mean: draw_final_positions(
        js.GaussianField.lattice(3, 0.1, mean, site_precision=1).gibbs(), np.zeros(3)
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_unresolvable_mean_raises(name):
    sample_with_mean = SAMPLERS[name]
    with pytest.raises(js.SamplingError, match="jax_enable_x64"):
        sample_with_mean(1e8)
    assert_mean(sample_with_mean(1e4), 1e4)


@pytest.mark.parametrize("name", ["Gaussian.sample", "Uniform", "box"])
def test_unresolvable_traced_mean_gives_nan(name):
    assert np.isnan(jax.jit(SAMPLERS[name])(1e8)).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: js.Uniform(1e8, 1e8 + 1),
        lambda: js.Gaussian.from_covariance(1e8, 1).log_prob(1e8 + 1),
        lambda: js.Gaussian.from_covariance(0, 1).truncated(10, 10 + 2e-6),
        lambda: draw_final_positions(js.Gaussian.from_covariance(0, 1).truncated(1e4).gibbs()),
    ],
)
def test_unresolvable_interval_or_tail_raises(call):
    with pytest.raises(js.SamplingError, match="jax_enable_x64"):
        call()


def test_large_mean_is_accepted_if_draws_are_near_zero():
    draws = draw_final_positions(js.Gaussian.from_covariance(-1e8, 1).truncated(0).gibbs())
    assert_mean(1e8 * draws, 1)


def test_annealing_gaussian_field_reaches_large_mean():
    field = js.GaussianField.lattice(8, 0.1, 3000, site_precision=1)
    result = js.anneal(KEY, field, np.append(np.ones(50), np.full(20, np.inf)))
    np.testing.assert_allclose(result.best_position, 3000, atol=0.01)
