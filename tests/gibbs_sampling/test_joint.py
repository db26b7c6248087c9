"""`js.gibbs_from_density`. blocks/test_enumeration.py covers `js.gibbs_from_energy`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxsample as js
from tests.gibbs_sampling.helpers import run_sweeps
from tests.helpers import KEY, assert_ks_test_passes, assert_mean


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"supports": {"k": [0, 1]}}, ValueError, "under `values`"),
        ({"supports": ["x"]}, TypeError, "must be dicts that name at least one variable"),
        ({"supports": {"k": "real"}, "values": {"k": [0, 1]}}, ValueError, "cannot be both"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        js.gibbs_from_density(lambda position, params: 0, **arguments)


def test_changed_closure_variable_is_traced_again():
    targets = [0]

    def compute_log_density(position, params):
        return -50.0 * (position["x"] - targets[0]) ** 2

    kernel = js.gibbs_from_density(compute_log_density, values={"x": range(3)})
    for targets[0] in (0, 2):
        assert np.all(js.sample(KEY, kernel, {"x": 1}, num_draws=1).draws["x"] == targets[0])


@pytest.mark.slow
@pytest.mark.optimized
def test_continuous_and_discrete_variables_have_the_exact_distribution():
    def compute_log_density(x, data):
        log_likelihood = -((data - x["mean"] - x["shift"]) ** 2).sum() / 2
        return log_likelihood - x["mean"] ** 2 / 2 + jnp.log(x["fraction"])

    supports = {"mean": "real", "fraction": (0, 1)}
    kernel = js.gibbs_from_density(compute_log_density, supports, [2.0], values={"shift": [0, 1]})
    x = run_sweeps(kernel, {"mean": 0.0, "fraction": 0.5, "shift": 0}, burn_in=20, sweep_count=10)
    probability = special.expit(3 / 4)
    assert_mean(np.c_[x["shift"], x["mean"]], [probability, 1 - probability / 2])
    assert_ks_test_passes(x["fraction"], stats.beta(2, 1).cdf)


@pytest.mark.slow
@pytest.mark.optimized
def test_normal_model_converges_from_a_distant_start():
    y = np.random.default_rng(0).normal(170, 10, 50)

    def compute_log_density(x, y):
        return jax.scipy.stats.norm.logpdf(y, x["mu"], x["sigma"]).sum()

    kernel = js.gibbs_from_density(compute_log_density, {"mu": "real", "sigma": "positive"}, y)
    x = run_sweeps(kernel, {"mu": 0.0, "sigma": 1.0}, burn_in=40, sweep_count=5)
    assert_ks_test_passes(x["mu"], stats.t(48, y.mean(), (y.var() / 48) ** 0.5).cdf)
