"""`js.rejection.fit_envelope`."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import special, stats

import jaxsample as js
from tests.helpers import KEY, assert_ks_test_passes, assert_mean

FIT_KEY = jax.random.key(1)
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(60, 3)) * [0.1, 1, 100]
LABELS = RNG.random(60) < special.expit(FEATURES @ [10, -1, 0.01])
SCALES = np.array([1e-3, 1, 1e3])


def make_autoregressive_covariance(size, correlation):
    return correlation ** np.abs(np.arange(size)[:, None] - np.arange(size))


def log_logistic_posterior(x):
    return jnp.sum(LABELS * (FEATURES @ x) - jnp.logaddexp(0, FEATURES @ x)) - x @ x / 200


# The branches of one `lax.switch`, so that one program is compiled for all of them.
FAMILIES = {
    "Gaussian": lambda z: -z @ z / 2,
    "Gumbel": lambda z: jnp.sum(-z - jnp.exp(-z)),
    "logistic": log_logistic_posterior,
    "half space": lambda z: jnp.where(z[0] > 0, -z @ z / 2, -jnp.inf),
    "cube": lambda z: jnp.where((jnp.abs(z) < 2).all(), 0.0, -jnp.inf),
    "Laplace": lambda z: -jnp.abs(z).sum(),
    "bimodal": lambda z: jnp.logaddexp(-(z - 1.5) @ (z - 1.5) / 2, -(z + 1.5) @ (z + 1.5) / 2),
    "Student 3": lambda z: -3 * jnp.log1p(z @ z / 3),
    "Cauchy axis": lambda z: -jnp.log1p(z[0] ** 2) - z[1:] @ z[1:],
    "Cauchy diagonal": lambda z: -jnp.log1p(z.sum() ** 2) - jnp.diff(z) @ jnp.diff(z),
    "large constant": lambda z: 2e7 - z @ z / 2,
    "NaN": lambda z: jnp.log(z).sum() - z.sum(),
}


def evaluate_family(index, mean, whitener, x):
    return jax.lax.switch(index, list(FAMILIES.values()), whitener @ (x - mean))


def make_target(name, mean=0.0, covariance=None):
    whitener = np.eye(3) if covariance is None else np.linalg.inv(np.linalg.cholesky(covariance))
    index = np.int32(list(FAMILIES).index(name))
    return Partial(evaluate_family, index, np.ones(3) * mean, whitener)


def fit_and_sample(log_target, **options):
    envelope = js.rejection.fit_envelope(FIT_KEY, log_target, np.ones(3), **options)
    result = js.rejection.masked(KEY, log_target, *envelope, num_proposals=100_000)
    return np.asarray(result.accepted(), np.float64), float(result.acceptance_rate)


def test_scalar_target_under_jit_in_float64(float64):
    def log_gamma(x):
        return jnp.where(x > 0, 2 * jnp.log(x) - x, -jnp.inf)

    fit = jax.jit(lambda start: js.rejection.fit_envelope(FIT_KEY, log_gamma, start))
    draws = js.rejection.masked(KEY, log_gamma, *fit(1.0), num_proposals=10_000).accepted()
    assert (draws.ndim, draws.dtype) == (1, np.float64)
    assert len(draws) > 5000
    assert_ks_test_passes(draws, stats.gamma(3).cdf)
    invalid_envelope = fit(-1.0)
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(invalid_envelope))
    with pytest.raises(js.SamplingError, match="NaN"):
        js.rejection.masked(KEY, log_gamma, *invalid_envelope, num_proposals=10_000)


def test_invalid_shapes_raise():
    with pytest.raises(ValueError, match="start must be one point"):
        js.rejection.fit_envelope(KEY, jnp.sum, np.ones((3, 3)))
    with pytest.raises(ValueError, match="degrees_of_freedom must be a scalar"):
        js.rejection.fit_envelope(KEY, jnp.sum, np.ones(3), degrees_of_freedom=[1, 2])


@pytest.mark.slow
def test_importing_the_package_does_not_import_optax():
    program = "import sys, jaxsample; assert 'optax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
@pytest.mark.optimized
class TestThreeDimensions:
    """These tests share one compiled fit."""

    @pytest.mark.parametrize(
        ("mean", "covariance"),
        [
            (0, np.diag([2, 4, 10])),
            (1000, 1e-4 * np.eye(3)),
            (5 * SCALES, make_autoregressive_covariance(3, 0.99) * np.outer(SCALES, SCALES)),
        ],
    )
    def test_gaussian_at_any_scale(self, mean, covariance):
        draws, acceptance_rate = fit_and_sample(make_target("Gaussian", mean, covariance))
        assert acceptance_rate > 0.7
        offsets = draws - mean
        squared_distances = (offsets @ np.linalg.inv(covariance) * offsets).sum(axis=1)
        assert_ks_test_passes(squared_distances, stats.chi2(3).cdf)

    @pytest.mark.parametrize(
        ("name", "min_acceptance_rate", "cdf"),
        [
            ("Gumbel", 0.2, stats.gumbel_r.cdf),
            ("half space", 0.3, stats.halfnorm.cdf),
            ("cube", 0.05, stats.uniform(-2, 4).cdf),
            ("Laplace", 0.15, stats.laplace.cdf),
            ("bimodal", 0.2, lambda x: (stats.norm.cdf(x - 1.5) + stats.norm.cdf(x + 1.5)) / 2),
        ],
    )
    def test_non_gaussian_target(self, name, min_acceptance_rate, cdf):
        draws, acceptance_rate = fit_and_sample(make_target(name))
        assert acceptance_rate > min_acceptance_rate
        assert_ks_test_passes(draws[:, 0], cdf)

    def test_logistic_regression_agrees_with_quadrature(self):
        draws, acceptance_rate = fit_and_sample(make_target("logistic"))
        assert acceptance_rate > 0.4
        axes = np.linspace(draws.min(axis=0), draws.max(axis=0), 40).T
        grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
        logits = grid @ FEATURES.T
        log_posterior = (LABELS * logits - np.logaddexp(0, logits)).sum(1) - (grid**2).sum(1) / 200
        assert_mean(draws, special.softmax(log_posterior) @ grid)

    def test_fewer_degrees_of_freedom_bound_heavier_tails(self):
        draws, acceptance_rate = fit_and_sample(make_target("Student 3"), degrees_of_freedom=3)
        assert acceptance_rate > 0.9
        assert_ks_test_passes(draws[:, 0], stats.t(3).cdf)

    def test_fitted_proposal_has_consistent_fields(self):
        log_target = make_target("Gaussian", 2, make_autoregressive_covariance(3, 0.5))
        proposal, _ = js.rejection.fit_envelope(KEY, log_target, np.ones(3))
        gaussian = jax.device_get(proposal.gaussian)
        np.testing.assert_allclose(gaussian.scale @ gaussian.scale.T, gaussian.covariance, 1e-5)
        np.testing.assert_allclose(gaussian.precision @ gaussian.covariance, np.eye(3), atol=1e-5)
        np.testing.assert_allclose(gaussian.whitener @ gaussian.scale, np.eye(3), atol=1e-5)

    @pytest.mark.parametrize(
        ("name", "options", "message"),
        [
            ("Student 3", {}, "tails are heavier"),
            ("Cauchy axis", {}, "tails are heavier"),
            ("Cauchy diagonal", {}, "Lower degrees_of_freedom"),
            ("large constant", {}, r"log_target is 2e\+07, so float32 rounding"),
            ("NaN", {}, "log_target is NaN"),
            ("half space", {"start": -np.ones(3)}, r"log_target\(start\) is -inf"),
            ("Gaussian", {"start": np.full(3, np.nan)}, "start must be finite, but contains NaN"),
            ("Gaussian", {"degrees_of_freedom": 0}, "at least 1"),
        ],
    )
    def test_invalid_values_raise(self, name, options, message):
        with pytest.raises(js.SamplingError, match=message):
            js.rejection.fit_envelope(KEY, make_target(name), **{"start": np.ones(3), **options})

    def test_new_parameter_values_do_not_recompile(self, caplog):
        js.rejection.fit_envelope(KEY, make_target("Gaussian"), np.ones(3))
        log_target = make_target("Gumbel", 2)
        with jax.log_compiles():
            js.rejection.fit_envelope(FIT_KEY, log_target, np.zeros(3), degrees_of_freedom=4)
        assert not caplog.records
