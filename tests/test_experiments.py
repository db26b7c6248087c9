"""The experiments of `python -m jaxsample`, and the power of their checks."""

import runpy

import jax
import numpy as np
import pytest

from jaxsample import experiments
from tests.helpers import KEY

EXACT_VALUES = [
    {"mean": 0, "variance": 2.7778, "covariance": 2.2222},
    {"mean": 0, "variance": 2.7778, "covariance": 2.2222, "lag-1 autocorrelation": 0.64},
    {"acceptance rate": 0.12533, "variance": 1},
    {"rejection rate": 0.98242, "third variance": 9.8297},
]


def get_failed_names(estimates):
    return [estimate.name for estimate in estimates if not estimate.is_within_tolerance]


def test_only_autocorrelation_detects_a_wrong_transition_with_correct_moments():
    covariance = np.linalg.inv(experiments.PRECISION)
    draws = np.random.default_rng(0).multivariate_normal([0, 0], covariance, (500, 500))
    for index in range(1, 500):  # A stationary AR(1) process with the coefficient 0.8, not 0.64.
        draws[:, index] = 0.8 * draws[:, index - 1] + 0.6 * draws[:, index]
    estimates = experiments.estimate_gibbs_statistics(draws)
    assert get_failed_names(estimates) == ["lag-1 autocorrelation"]


def test_untruncated_gaussian_fails_the_box_experiment():
    draws = np.random.default_rng(0).normal(0, np.sqrt([2, 4, 10]), (350_000, 3))
    estimates = experiments.estimate_box_statistics([True, False], draws)
    assert get_failed_names(estimates) == ["third variance"]


@pytest.mark.parametrize(("scale", "exit_code", "verdict"), [(1.0, 0, "ok"), (1.1, 1, "FAILED")])
def test_command_prints_verdict_and_sets_exit_code(monkeypatch, capsys, scale, exit_code, verdict):
    direct = experiments.make_classic_experiments()[0]
    scaled = direct._replace(run=lambda key: scale * np.asarray(direct.run(key)))
    monkeypatch.setattr(experiments, "make_classic_experiments", lambda: [scaled])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module("jaxsample", run_name="__main__")
    output = capsys.readouterr().out
    assert exit_info.value.code == exit_code
    assert jax.devices()[0].device_kind in output
    assert f"exact 2.77778   {verdict}" in output
    assert "million draws a second" in output


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("index", range(4))
def test_each_experiment_matches_its_exact_values(index):
    experiment = experiments.make_classic_experiments()[index]
    estimates = experiment.compute_estimates(experiment.run(KEY))
    exact_values = {estimate.name: estimate.exact for estimate in estimates}
    assert exact_values == pytest.approx(EXACT_VALUES[index], abs=5e-5)
    assert get_failed_names(estimates) == []
