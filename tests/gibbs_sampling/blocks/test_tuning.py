"""The tuning state of adaptive blocks: when it changes, and how a continued run restores it."""

import functools

import jax
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_trees_equal


def compute_log_density(x, rest, params):
    return -(x**2) / 2


KERNEL = js.gibbs({"x": js.metropolis(compute_log_density)})
sample_chains = functools.partial(js.sample, KEY, KERNEL)


@pytest.fixture(scope="module")
def tuned_run():
    return sample_chains({"x": 1.0}, num_draws=2, burn_in=20)


def test_statistics_report_the_adapted_step_sizes(tuned_run):
    (tuning,), statistics = tuned_run.state.tuning, tuned_run.stats
    assert np.all(tuning.update_count == 20)
    assert np.all(tuning.log_step_size != 0)
    np.testing.assert_allclose(statistics.step_sizes["x"], np.exp(tuning.log_step_size), rtol=1e-6)
    assert list(statistics.get_chain_arrays()) == ["step_size_x"]
    assert statistics.get_problems() == ()


def test_incompatible_tuning_state_is_ignored(tuned_run):
    kernel = js.gibbs({"x": js.slice(compute_log_density)})
    state = jax.eval_shape(kernel.init, tuned_run.state.position)
    assert kernel.with_tuning(state, tuned_run.state.tuning) is state


@pytest.mark.slow
def test_continued_run_keeps_the_tuning_state(tuned_run):
    continued = sample_chains(tuned_run.state, num_draws=7)
    assert_trees_equal(continued.state.tuning, tuned_run.state.tuning)
    assert_trees_equal(continued.state, sample_chains({"x": 1.0}, num_draws=9, burn_in=20).state)


@pytest.mark.slow
def test_further_burn_in_continues_the_adaptation(tuned_run):
    run = sample_chains(tuned_run.state, num_draws=2, burn_in=20)
    assert np.all(run.state.tuning[0].update_count == 40)
