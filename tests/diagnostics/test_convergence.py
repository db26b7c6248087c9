"""The convergence diagnostics, compared with ArviZ and with closed forms."""

import functools

import jax
import numpy as np
import pytest
from scipy import signal
lazy import arviz
lazy import arviz_stats
lazy from arviz_stats.base import array_stats

import jaxsample as js
from jaxsample import diagnostics
from tests.helpers import KEY, START, make_bivariate_kernel

# For each diagnostic, the name and the arguments of the equivalent function in ArviZ.
ARVIZ_EQUIVALENTS = {
    "rhat": ("rhat", {"method": "rank"}),
    "ess_bulk": ("ess", {"method": "bulk"}),
    "ess_tail": ("ess", {"method": "tail", "prob": (0.05, 0.95)}),
    "mcse": ("mcse", {"method": "mean"}),
}


def sample_autoregression(coefficient, shape=(4, 500)):
    noise = np.random.default_rng(0).normal(size=shape)
    return signal.lfilter([1], [1, -coefficient], noise)


INDEPENDENT = sample_autoregression(0)
CASES = {
    "independent": INDEPENDENT,
    "autocorrelated": sample_autoregression(0.95),
    "antithetic": sample_autoregression(-0.7),
    "alternating": np.resize([1.0, -1.0], (4, 500)),
    "one chain constant at the mean": INDEPENDENT * [[0], [1], [1], [1]],
    "one chain shifted": INDEPENDENT + np.array([[2], [0], [0], [0]]),
    "one chain wider": INDEPENDENT * [[3], [1], [1], [1]],
    "shared trend": INDEPENDENT + np.linspace(0, 3, 500),
    "heavy tails": np.random.default_rng(1).standard_cauchy((4, 500)),
    "ties": sample_autoregression(0.6).round(),
    "rare event": (sample_autoregression(0.6) > 2.5) * 1.0,
    "large mean": 1000 + 0.1 * sample_autoregression(0.5),
    "small scale": 1e-9 * sample_autoregression(0.5),
}
UNDEFINED_CASES = {
    "constant": np.full((4, 500), 0.1),
    "every chain constant": np.arange(4.0).repeat(500).reshape(4, 500),
    "NaN": np.where(INDEPENDENT > 3, np.nan, INDEPENDENT),
    "infinity": np.where(INDEPENDENT > 3, np.inf, INDEPENDENT),
}
ALL_CASES = {name: np.float32(draws) for name, draws in (CASES | UNDEFINED_CASES).items()}


@functools.cache
def compute_for_all_cases(statistic):
    """Return the statistic of each case. The cases share a shape, and so one compiled program."""
    return jax.device_get(getattr(diagnostics, statistic)(ALL_CASES))


def compute_with_arviz(statistic, draws):
    name, options = ARVIZ_EQUIVALENTS[statistic]
    return float(getattr(arviz, name)(draws.astype(float), **options))


@pytest.mark.parametrize("statistic", ARVIZ_EQUIVALENTS)
@pytest.mark.parametrize("case", CASES)
def test_statistic_agrees_with_arviz(statistic, case):
    expected = compute_with_arviz(statistic, ALL_CASES[case])
    assert compute_for_all_cases(statistic)[case] == pytest.approx(expected, rel=1e-3, abs=0)


@pytest.mark.parametrize("statistic", ARVIZ_EQUIVALENTS)
@pytest.mark.parametrize("case", UNDEFINED_CASES)
def test_undefined_statistic_is_nan(statistic, case):
    assert np.isnan(compute_for_all_cases(statistic)[case])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 101), (300, 8)], ids=["odd length", "many short chains"])
def test_summary_of_other_shapes_agrees_with_arviz(shape):
    draws = np.float32(sample_autoregression(0.5, shape))
    row = diagnostics.summary(draws)["x"]
    for statistic in ARVIZ_EQUIVALENTS:
        expected = compute_with_arviz(statistic, draws)
        assert getattr(row, statistic) == pytest.approx(expected, rel=1e-3, abs=0)


def test_nested_rhat_agrees_with_its_definition_and_arviz():
    draws = sample_autoregression(0.9, (24, 6))
    nested = draws.reshape(4, 6, 6)
    between = nested.mean(axis=(1, 2)).var(ddof=1)
    within = nested.mean(axis=2).var(axis=1, ddof=1) + nested.var(axis=2, ddof=1).mean(axis=1)
    actual = diagnostics.nested_rhat(draws, 4)
    assert actual == pytest.approx((1 + between / within.mean()) ** 0.5)
    superchain_ids = np.arange(4).repeat(6)
    expected = arviz_stats.rhat_nested(draws, superchain_ids=superchain_ids, method="identity")
    assert actual == pytest.approx(float(expected))


def test_nested_rhat_detects_nonstationary_chains_of_one_draw():
    starts, noise = np.linspace(-10, 10, 8).repeat(512), sample_autoregression(0, (4096, 1))

    def compute_after(step_count):
        return diagnostics.nested_rhat(0.64**step_count * starts[:, None] + noise, 8)

    assert compute_after(3) > 1.1
    assert compute_after(30) < 1.01


def test_autocorrelation_agrees_with_arviz():
    chain = sample_autoregression(0.8, (1, 300))
    expected = array_stats.autocorr(chain[0])
    np.testing.assert_allclose(diagnostics.autocorrelation(chain), expected, 1e-4, 1e-4)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"draws\[None\]"):
        diagnostics.rhat(np.zeros(100))
    with pytest.raises(ValueError, match="at least 4 draws"):
        diagnostics.ess_bulk(np.zeros((10, 3)))
    with pytest.raises(ValueError, match="must divide"):
        diagnostics.nested_rhat(INDEPENDENT, 3)
    run = jax.eval_shape(lambda: js.sample(KEY, make_bivariate_kernel(), START, num_draws=4))
    with pytest.raises(TypeError, match=r"run\.draws"):
        diagnostics.rhat(run)


@pytest.mark.slow
def test_trailing_axes_and_booleans_under_jit():
    names = list(CASES)[4:10]
    matrix = np.stack([ALL_CASES[name] for name in names], axis=-1).reshape(4, 500, 2, 3)

    @jax.jit
    def statistics(draws):
        return {name: getattr(diagnostics, name)(draws) for name in ARVIZ_EQUIVALENTS}

    for statistic, values in statistics(matrix).items():
        expected = np.reshape([compute_for_all_cases(statistic)[name] for name in names], (2, 3))
        np.testing.assert_allclose(values, expected, 1e-4, 1e-4)
    expected = compute_for_all_cases("rhat")["rare event"]
    assert diagnostics.rhat(CASES["rare event"] > 0) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_bivariate_gibbs_sampler_has_its_known_autocorrelation():
    run = js.sample(KEY, make_bivariate_kernel(), START, num_chains=64, num_draws=4000, burn_in=50)
    x = run.draws["x"]
    np.testing.assert_allclose(diagnostics.autocorrelation(x, 3), 0.64 ** np.arange(4), atol=0.012)
    assert float(diagnostics.ess_bulk(x)) / x.size == pytest.approx(0.2195, abs=0.01)
