"""Parallel tempering: the distribution of each replica, swap rates, adaptation and mode weights."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.temperature.ladder import Ladder
from tests.helpers import KEY, assert_frequencies, assert_mean, get_state_indices
from tests.oracles import load_uai_problem, needs_uai

MODE_LOCATION, POSITIVE_MODE_WEIGHT = 8.0, 0.8
RING = js.Ising.lattice(5, [1, -1, 1, 1, 1], beta=1.2)
MODELS = {
    "real": js.Ising.lattice(4, [1.3, -0.4, 0.9, 2.1], [0.2, 0, -0.5, 0], values=(0, 1)),
    "dense": js.Ising.from_matrix(np.cos(np.add.outer(range(8), range(8))) / 4, 0.1),
    "Potts": js.Potts.lattice(3, 3, field=[[0, 0.5, -np.inf], [0, 0, 0], [1, 0, 0]]),
    "RBM": js.RBM.from_weights([[2, -1], [1, 1.5]], -0.5),
}


def compute_mixture_log_density(position, beta):
    negative, positive = (-0.5 * (position["x"] - sign * MODE_LOCATION) ** 2 for sign in (-1, 1))
    log_weights = np.log([1 - POSITIVE_MODE_WEIGHT, POSITIVE_MODE_WEIGHT])
    return beta * jnp.logaddexp(negative + log_weights[0], positive + log_weights[1])


def make_mixture_kernel(beta):
    return js.gibbs_from_density(compute_mixture_log_density, {"x": "real"}, beta)


def make_normal_kernel(beta):
    return js.gibbs({"x": lambda key, rest, beta: js.random.normal(key) / beta**0.5}, beta)


def compute_normal_log_density(position, beta):
    return -0.5 * beta * position["x"] ** 2


def sample_ring(betas, record_all=False):
    """Run fixed ladders of three βs, which share one compiled program."""
    record = {"fast_path": RING.energy, "generic": compute_ring_energy}
    kernel = js.tempering(RING, betas=betas, tune=False, record_all=record_all)
    return js.sample(KEY, kernel, num_chains=300, num_draws=100, burn_in=50, record=record)


def compute_ring_energy(spins):
    return RING.energy(spins)


def test_swap_rates_match_enumeration():
    def compute_swap_rate(cold_beta, hot_beta):
        cold, hot = (jax.device_get(js.exact(RING, beta=beta)) for beta in (cold_beta, hot_beta))
        log_ratios = (cold_beta - hot_beta) * np.subtract.outer(cold.energies, hot.energies)
        return cold.probabilities @ np.exp(np.minimum(log_ratios, 0)) @ hot.probabilities

    stats = sample_ring([0.5, 0.1, 1.2]).stats
    np.testing.assert_array_equal(stats.betas, np.float32([1.2, 0.5, 0.1]))
    assert_mean(stats.swap_rates, [compute_swap_rate(1.2, 0.5), compute_swap_rate(0.5, 0.1)])


def test_without_rejections_a_round_trip_ends_every_second_sweep():
    stats = sample_ring([1.0, 1.0, 1.0]).stats
    np.testing.assert_array_equal(stats.swap_rates, 1)
    np.testing.assert_array_equal(stats.round_trips, 50)
    assert stats.get_problems() == ()
    assert stats.get_chain_arrays()["ladder"][0].shape == (300, 3)


def test_ladder_changes_only_between_rounds():
    update_state = jax.jit(Ladder.update_state)
    ladder = Ladder.init_state(np.float32([1, 0.5, 0]))
    for _ in range(8):
        np.testing.assert_array_equal(ladder.betas, [1, 0.5, 0])
        ladder = update_state(ladder, np.float32([0.9, 0.1]))
    np.testing.assert_allclose(ladder.betas, [1, 1 - 0.5 * 0.51 / 0.91, 0], atol=1e-3)


@pytest.mark.slow
def test_record_fast_path_and_record_all_give_the_same_coldest_draws():
    coldest, replicas = (sample_ring([1.2, 0.5, 0.1], flag).draws for flag in (False, True))
    for draws in (coldest["generic"], *(np.asarray(x)[..., 0] for x in replicas.values())):
        np.testing.assert_allclose(draws, coldest["fast_path"], 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_replica_follows_the_distribution_at_its_beta(name):
    model = MODELS[name]
    kernel = js.tempering(model, num_replicas=5, record_all=True)
    run = js.sample(KEY, kernel, num_chains=8000, num_draws=1, burn_in=40, thin=6)

    def flatten_position(position):
        layers = [position["visible"], position["hidden"]] if name == "RBM" else [position]
        return np.concatenate(layers, axis=-1)

    sites, betas = flatten_position(run.draws)[:, 0], np.asarray(run.stats.betas)
    np.testing.assert_array_equal(sites[:, 0], flatten_position(run.state.position))
    assert (betas[0], betas[-1]) == (model.beta, 0)
    for replica, beta in enumerate(betas):
        expected = js.exact(model, beta=beta).probabilities
        assert_frequencies(get_state_indices(sites[:, replica], model.values), expected)


def test_fewer_than_one_round_trip_per_chain_is_a_problem():
    stats = dataclasses.replace(sample_ring([1.0, 1.0, 1.0]).stats, round_trips=np.arange(300) % 2)
    assert "only 0.5 round trips" in stats.get_problems()[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "second_moment"),
    [
        (js.Gaussian.from_covariance([0, 0], [[2, 1], [1, 2]]), 2),
        (js.Gaussian.from_covariance([0, 0], 3 * np.eye(2)).truncated(lower=0), 3),
        (js.GaussianField.from_matrix([[2, -1], [-1, 2]], beta=2), 1 / 3),
    ],
    ids=["Gaussian", "truncated", "field"],
)
def test_gaussian_models_have_the_expected_second_moment(model, second_moment):
    kernel = js.tempering(model, num_replicas=4)
    run = js.sample(KEY, kernel, num_chains=500, num_draws=20, burn_in=100)
    assert_mean((np.asarray(run.draws) ** 2).mean(axis=1), second_moment)


@pytest.mark.slow
def test_packed_replicas_follow_their_distributions_under_a_per_chain_clamp():
    """With five replicas, some chains span two words of the packed sweep."""
    values = np.resize([1, 1, -1], 9000)
    kernel = js.tempering(RING, num_replicas=5, clamp={0: values}, record_all=True)
    run = js.sample(KEY, kernel, num_draws=1, burn_in=40, thin=6)
    draws = np.asarray(run.draws)[:, 0]
    assert (draws[..., 0] == values[:, None]).all()
    for replica, beta in enumerate(np.asarray(run.stats.betas)):
        expected = js.exact(RING, beta=beta, clamp={0: 1}).probabilities
        assert_frequencies(get_state_indices(draws[values == 1, replica], RING.values), expected)


@pytest.mark.slow
def test_ladder_and_counters_resume_only_with_the_same_initial_ladder():
    def run_tempering(betas, start=None):
        kernel = js.tempering(RING, betas=betas, tune=start is None)
        return js.sample(KEY, kernel, start, num_draws=60, burn_in=0 if start else 50)

    first = run_tempering([1, 0.9, 0])
    same, different = (
        jax.device_get(run_tempering(betas, first.state).stats)
        for betas in ([1, 0.9, 0], [1, 0.99, 0])
    )
    assert same.betas[1] == np.asarray(first.stats.betas)[1] < 0.8
    assert different.betas[1] == np.float32(0.99)
    assert same.round_trips.sum() > 1.5 * different.round_trips.sum()


def test_tuning_of_a_different_replica_count_is_ignored():
    def init_state(betas):
        return js.tempering(RING, betas=betas).init(jnp.ones((2, 5), int))

    def restore_other_ladder():
        kernel, state = js.tempering(RING, betas=[1, 0]), init_state([1, 0])
        tuning = js.tempering(RING, betas=[1, 0.5, 0]).tuning(init_state([1, 0.5, 0]))
        assert kernel.with_tuning(state, tuning) is state

    jax.eval_shape(restore_other_ladder)


@pytest.mark.slow
def test_nan_log_density_raises():
    kernel = js.tempering(
        make_normal_kernel, lambda position, beta: jnp.log(position["x"]), betas=[1, 0.5]
    )
    with pytest.raises(js.SamplingError, match=r"log_density\(x, beta\) was NaN at"):
        js.sample(KEY, kernel, {"x": 1}, num_draws=5)


@pytest.mark.slow
def test_differentiation_raises_even_if_the_sweeps_are_pathwise():
    def estimate_mean(shift):
        kernel = js.tempering(js.Gaussian.from_covariance(shift, 1), num_replicas=2)
        return js.sample(KEY, kernel, num_draws=2).draws.mean()

    with pytest.raises(TypeError, match=r"js\.expectation"):
        jax.eval_shape(jax.grad(estimate_mean), 0.0)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((RING.gibbs(),), {}, "model must be a built-in model"),
        ((RING, [1, 0]), {}, "betas="),
        ((make_normal_kernel,), {}, r"log_density must be a function of \(x, beta\)"),
        ((make_normal_kernel, compute_normal_log_density), {"clamp": {}}, "Clamp inside"),
        ((RING,), {"betas": 8}, "pass num_replicas"),
        ((RING,), {"betas": [1, -1]}, "zero or more, but one is -1"),
        ((RING,), {"betas": [np.inf, 0]}, "must be finite"),
        ((RING,), {"betas": [1, 0], "num_replicas": 3}, "betas has 2"),
        ((RING,), {"num_replicas": 1}, "from 2"),
        ((js.Ising.lattice(3, beta=[1, 2]),), {}, "a beta for each chain"),
        ((js.Gaussian.from_covariance(0, 1),), {"betas": [1, 0]}, "positive for a Gaussian"),
    ],
)
def test_invalid_arguments_raise(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.tempering(*arguments, **options)


@pytest.mark.slow
@pytest.mark.optimized
class TestOptimized:
    def test_adaptation_finds_the_geometric_ladder_of_a_gaussian(self):
        betas = np.linspace(1, 1e-3, 4)
        kernel = js.tempering(make_normal_kernel, compute_normal_log_density, betas=betas)
        run = js.sample(KEY, kernel, {"x": 0}, num_chains=200, num_draws=200, burn_in=5000)
        np.testing.assert_allclose(run.stats.betas, [1, 0.1, 0.01, 0.001], rtol=0.1)
        assert_mean((np.asarray(run.draws["x"]) ** 2).mean(axis=1), 1)

    def test_separated_modes_get_their_weights_where_gibbs_fails(self):
        def estimate_positive_weight(kernel):
            start = {"x": -MODE_LOCATION}
            run = js.sample(KEY, kernel, start, num_chains=32, num_draws=400, burn_in=300)
            return (np.asarray(run.draws["x"]) > 0).mean(axis=1)

        assert not estimate_positive_weight(make_mixture_kernel(1.0)).any()
        kernel = js.tempering(make_mixture_kernel, compute_mixture_log_density, num_replicas=6)
        assert_mean(estimate_positive_weight(kernel), POSITIVE_MODE_WEIGHT)

    @needs_uai
    def test_spin_glass_marginals_match_the_published_values_where_gibbs_fails(self):
        model, _, expected = load_uai_problem("Grids_11")

        def compute_max_error(kernel):
            run = js.sample(KEY, kernel, num_chains=128, num_draws=1000, thin=5, burn_in=2000)
            return abs((np.asarray(run.draws) > 0).mean(axis=(0, 1)) - expected).max()

        assert compute_max_error(js.tempering(model)) < 0.02 < compute_max_error(model.gibbs())
