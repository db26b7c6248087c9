"""Restricted Boltzmann machines, compared with the equivalent Ising model of 0/1 units."""

import jax
import numpy as np
import pytest
from scipy import special

import jaxsample as js
from tests import oracles
from tests.helpers import KEY, assert_mean, assert_trees_close, enumerate_states

GENERATOR = np.random.default_rng(0)
WEIGHTS, VISIBLE_BIAS, HIDDEN_BIAS = (GENERATOR.normal(size=shape) for shape in ((3, 2), 3, 2))
BETA = 0.8
RBM = js.RBM.from_weights(WEIGHTS, VISIBLE_BIAS, HIDDEN_BIAS, beta=BETA)
ORACLE = oracles.make_rbm_oracle(WEIGHTS, VISIBLE_BIAS, HIDDEN_BIAS)


def test_transitions_and_recorded_energy_of_one_chain_match_oracle():
    record = {"position": lambda position: position, "energy": RBM.energy}
    run = js.sample(KEY, RBM.gibbs(), [1, 0, 1], num_chains=1, num_draws=9000, record=record)
    sites = oracles.flatten_position(run.draws["position"])
    assert oracles.compute_transition_z_scores(sites, ORACLE, BETA, [3, 4, 0, 1, 2]).max() < 5
    assert_trees_close(np.ravel(run.draws["energy"]), ORACLE.compute_energy(sites))


@pytest.mark.slow
def test_hidden_units_follow_conditional_given_clamped_data():
    data = np.repeat(enumerate_states([0, 1], 3), 1000, axis=0)
    draws = jax.device_get(js.sample(KEY, RBM.gibbs(clamp={"visible": data}), num_draws=1).draws)
    assert (draws["visible"][:, 0] == data).all()
    residuals = draws["hidden"][:, 0] - special.expit(BETA * (data @ WEIGHTS + HIDDEN_BIAS))
    assert_mean(residuals.reshape(8, 1000, 2).swapaxes(0, 1), 0)


def test_free_energy_marginalizes_hidden_units():
    expected = -special.logsumexp(ORACLE.compute_log_weights(BETA).reshape(8, 4), axis=1) / BETA
    assert_trees_close(RBM.free_energy(enumerate_states([0, 1], 3)), expected)


def test_exact_returns_states_and_marginals_by_layer():
    distribution, states = js.exact(RBM), enumerate_states([0, 1], 5)
    probabilities = special.softmax(ORACLE.compute_log_weights(BETA))
    assert (oracles.flatten_position(distribution.states) == states).all()
    assert_trees_close(distribution.probabilities, probabilities)
    assert_trees_close(distribution.marginals["hidden"][:, 1], probabilities @ states[:, 3:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.RBM.from_weights([1, 2]), r"\(visible, hidden\)"),
        (lambda: js.RBM.from_weights(WEIGHTS, HIDDEN_BIAS), "visible_bias"),
        (lambda: RBM.gibbs(clamp={"visible": [[True, False, True], [1, 1, 1]]}), "as a tuple"),
        (lambda: RBM.gibbs(clamp={"visible": [0.5, 0, 1]}), "0 or 1"),
        (lambda: RBM.gibbs(clamp={"v": [1, 0, 1]}), "'visible', 'hidden'"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
@pytest.mark.optimized
def test_stationary_distribution_matches_enumeration():
    oracles.assert_stationary_distribution(RBM.gibbs(), ORACLE, BETA)
