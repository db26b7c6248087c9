"""The summary reports the few chains that differ from the rest, and none for correct samplers."""

import functools

import numpy as np
import pytest

import jaxsample as js
from jaxsample.diagnostics.outliers import FALSE_ALARM_RATE
from tests.diagnostics.outlier_simulation import (
    MARGINALS,
    STORES,
    count_false_alarms,
    generate_cases,
    sample_autoregression,
    stream_draws,
)

pytestmark = pytest.mark.slow

SUMMARIZERS = {
    "stored": js.diagnostics.summary,
    "streamed": lambda draws: stream_draws(draws).summary(),
}
# Each transforms the draws of one chain, with the description that the summary must give.
FAULTS = {
    "constant at the mean": (lambda x: 0 * x, "stuck at a constant value"),
    "constant far away": (lambda x: 0 * x + 1000, "stuck at a constant value"),
    "shifted": (lambda x: x + 4, "far from"),
    "shifted very far": (lambda x: x + 1e6, "far from"),
    "wide": (lambda x: 10 * x, "far larger spread"),
    "narrow": (lambda x: x / 20, "far smaller spread"),
}


@pytest.fixture(params=SUMMARIZERS)
def summarize(request):
    return SUMMARIZERS[request.param]


@functools.cache
def _sample_cached(shape, correlation):
    return sample_autoregression(np.random.default_rng(0), shape, correlation)


def sample_normal(shape, correlation=0.0):
    return _sample_cached(shape, correlation).copy()


def assert_fault_is_reported(summarize, shape, fault):
    transform, description = FAULTS[fault]
    draws = sample_normal((*shape, 2), 0.2)
    draws[2, :, 1] = transform(draws[2, :, 1])
    table = summarize({"beta": draws})
    assert table.outlier_chains == {"beta[1]": (2,)}
    assert not table.converged
    assert description in table.problems[-1]
    assert "chain 2 (beta[1])" in table.problems[-1]


@pytest.mark.parametrize("fault", FAULTS)
def test_outlier_among_four_chains_is_reported(summarize, fault):
    assert_fault_is_reported(summarize, (4, 1000), fault)


def test_half_of_the_chains_with_a_different_spread_are_reported(summarize):
    draws = sample_normal((4, 1000, 2))
    draws[2:, :, 0] *= 3
    assert summarize({"beta": draws}).outlier_chains == {"beta[0]": (0, 1)}


@pytest.mark.optimized
@pytest.mark.parametrize("fault", FAULTS)
def test_outlier_among_many_chains_is_reported(summarize, fault):
    assert_fault_is_reported(summarize, (4096, 200), fault)


@pytest.mark.optimized
@pytest.mark.parametrize(("length", "value"), [(3, 2e5), (50, 400)])
def test_excursion_that_dominates_the_variance_is_reported(summarize, length, value):
    draws = sample_normal((4096, 200, 2))
    draws[17, :length, 0] = value
    assert summarize({"beta": draws}).outlier_chains == {"beta[0]": (17,)}


@pytest.mark.optimized
def test_outliers_of_different_kinds_do_not_mask_each_other(summarize):
    draws = sample_normal((4096, 200, 2))
    for index, (transform, _) in enumerate(FAULTS.values()):
        draws[index, :, 0] = transform(draws[index, :, 0])
    draws[4095, 120:, 0] = 50
    draws[1000:1500, :, 1] = 0
    table = summarize({"beta": draws})
    expected = {"beta[0]": (*range(len(FAULTS)), 4095), "beta[1]": tuple(range(1000, 1500))}
    assert table.outlier_chains == expected
    assert "chain 1001 (beta[1]) and 498 more" in str(table)


@pytest.mark.optimized
@pytest.mark.parametrize("marginal", ["Cauchy", "log-normal", "gamma(0.01)", "spin", "count"])
def test_a_distant_constant_chain_is_found_among_non_normal_chains(summarize, marginal):
    draws = MARGINALS[marginal](sample_normal((4096, 200, 2))).astype(np.float32)
    draws[7, :, 0] = 1000
    assert summarize({"beta": draws}).outlier_chains == {"beta[0]": (7,)}


@pytest.mark.optimized
def test_a_chain_stuck_at_a_rare_value_differs_from_chains_that_never_reach_it(summarize):
    draws = (sample_normal((4096, 200, 2)) > 3).astype(np.float32)
    assert (draws.max(axis=1) == 0).mean() > 0.5
    draws[7, :, 0] = 1
    assert summarize({"beta": draws}).outlier_chains == {"beta[0]": (7,)}


@pytest.mark.optimized
@pytest.mark.parametrize("shape", [(4, 100, 200), (64, 4, 200), (64, 60, 100)])
def test_false_alarm_rate_of_correct_samplers_is_below_the_nominal_rate(shape):
    cases = dict(generate_cases(np.random.default_rng(0), shape))
    for store in STORES:
        counts = {name: count_false_alarms(x, store, [1])[0] for name, x in cases.items()}
        false_alarm_count, summary_count = np.sum(list(counts.values()), axis=0)
        assert false_alarm_count < FALSE_ALARM_RATE * summary_count / 4
        assert max(count / total for count, total in counts.values()) <= 3 * FALSE_ALARM_RATE


@pytest.mark.optimized
def test_the_scalars_of_a_summary_share_one_false_alarm_rate(summarize):
    cases = dict(generate_cases(np.random.default_rng(0), (16, 20, 100)))
    table = summarize(np.concatenate(list(cases.values()), axis=2))
    assert len(table) > 2000
    assert table.outlier_chains == {}
