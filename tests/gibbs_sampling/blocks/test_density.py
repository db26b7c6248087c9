"""The distributions and the adaptation of `js.slice`, `js.metropolis` and `js.log_concave`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxsample as js
from tests.gibbs_sampling.helpers import apply_first_block, run_sweeps
from tests.helpers import KEY, assert_ks_test_passes, assert_mean

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

INF = np.inf
SCALES = np.array([1e-3, 1, 1e3], np.float32)
# Each row is the lower bound, upper bound, mean, scale and start of one element.
TRUNCATED_NORMALS = np.array(
    [
        # Each kind of support.
        [1, INF, 0, 1, 2],
        [-INF, -2, 0, 1, -3],
        [-1, 0.5, 0, 1, 0],
        [4, 4.01, 0, 1, 4.005],
        # Supports that are far wider than the density.
        [-1e6, 1e6, 0.03, 0.01, 0],
        [-1e6, INF, 0.03, 0.01, 0],
        [-INF, 1e6, 0.03, 0.01, 0],
        # Scales that differ by six orders of magnitude.
        *([-INF, INF, 0, scale, 0] for scale in SCALES),
    ]
)


def compute_autocorrelation(first, second):
    """Return each element's correlation, over chains, between two consecutive draws."""
    return stats.pearsonr(first, second, axis=0).statistic


@pytest.mark.parametrize(
    ("make_block", "burn_in", "max_autocorrelation"),
    [(js.slice, 25, 0.11), (js.metropolis, 300, 0.74), (js.log_concave, 0, 0.11)],
)
def test_elementwise_block_adapts_to_each_support_and_scale(
    make_block, burn_in, max_autocorrelation
):
    low, high, mean, scale, start = TRUNCATED_NORMALS.T

    def compute_log_density(x, rest, params):
        return -(((x - params[0]) / params[1]) ** 2) / 2

    block = make_block(compute_log_density, (low, high), elementwise=True)
    kernel = js.gibbs({"x": block}, (mean, scale))
    run = js.sample(KEY, kernel, {"x": start}, num_chains=3000, num_draws=2, burn_in=burn_in)
    previous, x = np.asarray(run.draws["x"], np.float64).swapaxes(0, 1)
    assert ((x > low) & (x < high)).all()
    target = stats.truncnorm((low - mean) / scale, (high - mean) / scale, mean, scale)
    probabilities = target.cdf(x)
    for column in (probabilities, *probabilities.T):
        assert_ks_test_passes(column, stats.uniform.cdf)
    assert (compute_autocorrelation(previous, x)[-3:] < max_autocorrelation).all()


@pytest.mark.parametrize(
    ("make_block", "burn_in", "max_autocorrelation"),
    [(js.slice, 30, 0.11), (js.metropolis, 2000, 0.9)],
)
def test_vector_block_adapts_to_each_scale(make_block, burn_in, max_autocorrelation):
    block = make_block(lambda x, rest, scales: -((x / scales) ** 2).sum() / 2)
    kernel, start = js.gibbs({"x": block}, SCALES), {"x": np.zeros(3)}
    previous, x = (run_sweeps(kernel, start, burn_in, count)["x"] / SCALES for count in (10, 11))
    assert (compute_autocorrelation(previous, x) < max_autocorrelation).all()
    assert_mean(x**2, 1)


@pytest.mark.parametrize(
    ("make_block", "burn_in"), [(js.slice, 24), (js.metropolis, 400), (js.log_concave, 20)]
)
def test_joint_block_with_a_support_for_each_variable(make_block, burn_in):
    """A log density that was cached before y changed would bias the variance of v[0]."""

    def compute_log_density(value, rest, params):
        v, rate = value
        squared_errors = (v[0] - v[1]) ** 2 + v[1] ** 2 + (rest["y"] - v[0]) ** 2
        return 2 * jnp.log(rate) - rate - squared_errors / 2

    blocks = {
        ("v", "rate"): make_block(compute_log_density, {"rate": "positive"}),
        "y": lambda key, rest, params: rest["v"][0] + js.random.normal(key),
    }
    start = {"v": [0.0, 0.0], "rate": 1.0, "y": 0.0}
    x = run_sweeps(js.gibbs(blocks), start, burn_in, burn_in // 4, chain_count=10_000)
    v = x["v"][:, 0]
    assert_ks_test_passes(x["rate"], stats.gamma(3).cdf)
    assert_ks_test_passes(v, stats.norm(0, 2**0.5).cdf)
    assert_mean(np.c_[v, v * v, v * x["y"]], [0, 2, 2])


def test_support_may_depend_on_other_variables():
    blocks = {
        "low": js.slice(lambda x, rest, params: 0, lambda rest, params: (0, rest["high"])),
        "high": js.metropolis(lambda x, rest, params: 0, lambda rest, params: (rest["low"], 1)),
    }
    x = run_sweeps(js.gibbs(blocks), {"low": 0.1, "high": 0.2}, burn_in=100, sweep_count=50)
    assert_ks_test_passes(x["low"], stats.beta(1, 2).cdf)
    assert_ks_test_passes(x["high"], stats.beta(2, 1).cdf)


def test_slice_samples_heavy_tails_and_two_modes():
    def compute_log_density(x, rest, params):
        mixture = jnp.logaddexp(-((x[1] - 2) ** 2) / 2, -((x[1] + 2) ** 2) / 2 + 1)
        return jnp.stack([-1.5 * jnp.log1p(x[0] ** 2 / 2), mixture])

    kernel = js.gibbs({"x": js.slice(compute_log_density, elementwise=True)})
    x = run_sweeps(kernel, {"x": [0.0, 0.0]}, burn_in=100, sweep_count=50)["x"]
    assert_ks_test_passes(x[:, 0], stats.t(2).cdf)
    weight = special.expit(1)
    assert_ks_test_passes(
        x[:, 1], lambda x: weight * stats.norm.cdf(x + 2) + (1 - weight) * stats.norm.cdf(x - 2)
    )


def test_boundary_singularity_fails_unless_floats_resolve_it():
    block = js.slice(lambda x, rest, a: (a - 1) * jnp.log(x * (1 - x)), (0, 1))

    def sample_beta(a):
        return js.sample(KEY, js.gibbs({"x": block}, a), {"x": 0.5}, num_draws=9000).draws["x"]

    assert_ks_test_passes(np.asarray(sample_beta(0.5))[:, 9::10], stats.beta(0.5, 0.5).cdf)
    with pytest.raises(js.SamplingError, match="mass closer to a bound"):
        sample_beta(0.1)


def test_log_concave_is_exact_from_any_start():
    block = js.log_concave(lambda x, _, s: 2 * jnp.log(x) - x / s, "positive", elementwise=True)
    x = apply_first_block(js.gibbs({"x": block}, SCALES), {"x": [1e3, 1e-9, 1e-3]}, 3000)["x"]
    assert_ks_test_passes(x / SCALES, stats.gamma(3).cdf)


def test_log_concave_handles_terms_that_overflow_or_cancel():
    def compute_log_density(x, rest, params):
        return jax.scipy.stats.poisson.logpmf(jnp.array([500, 5000]), jnp.exp(x))

    kernel = js.gibbs({"x": js.log_concave(compute_log_density, elementwise=True)})
    x = js.sample(KEY, kernel, {"x": [0, 0]}, num_chains=3000, num_draws=1, burn_in=2).draws["x"]
    assert_ks_test_passes(stats.gamma([500, 5000]).cdf(np.exp(x)), stats.uniform.cdf)


def compute_poisson_log_density(rate, rest, counts):
    return jax.scipy.stats.poisson.logpmf(counts, rate).sum()


@pytest.mark.parametrize(("make_block", "mean"), [(js.slice, 1e7), (js.log_concave, 1e4)])
def test_large_terms_that_cancel_fail(make_block, mean):
    def sample_rates(counts):
        kernel = js.gibbs({"rate": make_block(compute_poisson_log_density, "positive")}, counts)
        run = js.sample(KEY, kernel, {"rate": counts.mean()}, num_chains=500, num_draws=1, thin=60)
        return np.asarray(run.draws["rate"], np.float64)

    rng = np.random.default_rng(0)
    with pytest.raises(js.SamplingError, match=r"block 'rate'.*float32 rounding.*jax_enable_x64"):
        sample_rates(rng.poisson(mean, 50) * 1.0)
    counts = rng.poisson(100, 50) * 1.0
    standardized = (50 * sample_rates(counts) - counts.sum() - 1) / np.sqrt(counts.sum() + 1)
    assert_mean(np.c_[standardized, standardized**2], [0, 1])
