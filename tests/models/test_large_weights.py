"""Large weights give the float64 result in float32, or an error that names the remedy."""

import re

import dimod
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxsample as js
from tests import oracles
from tests.helpers import KEY, assert_mean, enumerate_states

PENALTY = 1e8
BITS = (0, 1)
TRIANGLE = [(0, 1), (1, 2), (2, 0)]


def make_knapsack():
    """Return a BQM with biases near 1e9, whose optimum is -174."""
    sizes, profits = [812, 655, 930, 377, 541, 268], [61, 48, 83, 29, 57, 34]
    bqm = dimod.BQM({index: -profit for index, profit in enumerate(profits)}, {}, 0, "BINARY")
    bqm.add_linear_inequality_constraint(list(enumerate(sizes)), sum(profits) + 1, "slack", ub=1800)
    return bqm


def make_one_hot_pairs(penalty):
    bqm = dimod.BQM("BINARY")
    for index in range(10):
        bqm.add_linear_equality_constraint([(("a", index), 1), (("b", index), 1)], penalty, -1)
        bqm.add_linear(("b", index), -1)
    return bqm


def make_canceling_ising(num_sites):
    """With site 0 at 1, site 1 has a local field of 0.7. With 9 sites the graph is dense."""
    edges = np.transpose(np.triu_indices(num_sites, 1))
    couplings, fields = np.zeros(len(edges)), np.zeros(num_sites)
    couplings[0], fields[:2] = -PENALTY, [3 * PENALTY, PENALTY + 0.7]
    model = js.Ising.from_edges(edges, couplings, fields, values=BITS)
    return model, oracles.make_ising_oracle(edges, couplings, fields, BITS)


def make_integer_ising():
    """Its weights are ±1 times one scale in float32, but not in float64."""
    arguments = [(0, 1), (0, 2)], [-PENALTY, PENALTY], [2 * PENALTY, PENALTY + 0.7, 0]
    return js.Ising.from_edges(*arguments), oracles.make_ising_oracle(*arguments)


def make_frustrated_coloring(kind):
    """One edge of the triangle incurs the penalty, and the fields determine which."""
    fields, table = [[0, 0.5], [0.3, 0], [0, 0]], -PENALTY * np.eye(2)
    model = (
        js.Potts.from_edges(TRIANGLE, 2, -PENALTY, fields)
        if kind == "Potts"
        else js.MRF.from_edges(TRIANGLE, table, fields)
    )
    return model, oracles.make_table_oracle(TRIANGLE, table, fields)


def make_canceling_rbm():
    weights, visible, hidden = [[-PENALTY]], [3 * PENALTY], [PENALTY + 0.7]
    model = js.RBM.from_weights(weights, visible, hidden)
    return model, oracles.make_rbm_oracle(weights, visible, hidden)


MODELS = {
    "sparse Ising": lambda: make_canceling_ising(3),
    "dense Ising": lambda: make_canceling_ising(9),
    "nearly integer Ising": make_integer_ising,
    "Potts": lambda: make_frustrated_coloring("Potts"),
    "MRF": lambda: make_frustrated_coloring("MRF"),
    "RBM": make_canceling_rbm,
}


@pytest.mark.slow
def test_enumeration_raises_if_weights_need_too_many_parts():
    fields = np.pi * 10.0 ** np.arange(0, 37, 4)
    with pytest.raises(js.SamplingError, match="jax_enable_x64"):
        js.exact(js.Ising.from_edges([], fields=fields), beta=1e3)


@pytest.mark.slow
def test_large_beta_passed_to_gibbs_resolves_small_differences():
    model = js.Ising.from_edges([(0, 1)], -1, [np.pi, 1 + 0.7 / PENALTY], values=BITS)
    run = js.sample(KEY, model.gibbs(beta=PENALTY), num_chains=4000, num_draws=1, burn_in=2)
    assert_mean(run.draws[:, 0, 1], special.expit(0.7))


@pytest.mark.slow
def test_concrete_penalties_preserve_traced_fields():
    oracle = make_frustrated_coloring("Potts")[1]
    build = jax.jit(lambda fields: js.Potts.from_edges(TRIANGLE, 2, -PENALTY, fields).gibbs())
    oracles.assert_stationary_distribution(
        build(oracle.fields), oracle, 1, num_chains=4000, num_sweeps=30
    )


@pytest.mark.slow
@pytest.mark.parametrize("beta", [1e7, np.inf])
def test_small_weights_are_accepted_at_any_beta(beta):
    model = js.Ising.lattice((4, 4), np.random.default_rng(0).normal(size=32))
    states = js.sample(KEY, model.gibbs(beta=beta), num_draws=2, burn_in=30).draws
    assert (states[:, 0] == states[:, 1]).all()


@pytest.mark.slow
def test_annealing_fails_if_best_energy_cannot_rank_the_chains():
    bqm = make_one_hot_pairs(PENALTY)
    bqm.offset = 0
    with pytest.raises(js.SamplingError, match="round to the lowest best_energy"):
        js.anneal(KEY, js.Ising.from_bqm(bqm), num_chains=32, num_sweeps=20)


@pytest.mark.slow
def test_annealing_large_traced_weights_fails():
    @jax.jit
    def anneal(coupling):
        model = js.Ising.from_edges([(0, 1), (2, 3)], [coupling, 0.3])
        return js.anneal(KEY, model, num_sweeps=5)

    assert anneal(2.0).ok
    with pytest.raises(js.SamplingError, match="outside jit"):
        anneal(PENALTY).check()


@pytest.mark.slow
def test_log_partition_preserves_small_terms_or_fails():
    model = js.Ising.from_edges([(0, 1)], -PENALTY, [PENALTY + 0.7, 0.3], values=BITS)
    estimate = js.log_partition(KEY, model, clamp={1: 1}, betas=np.linspace(0, 1, 21))
    assert abs(estimate.value - 0.3 - np.logaddexp(0, 0.7)) < 5 * estimate.standard_error < 0.05
    with pytest.raises(js.SamplingError, match=r"log weights.*jax_enable_x64"):
        js.log_partition(KEY, model, clamp={1: 0}, betas=np.linspace(0, 1, 21))


@pytest.mark.slow
def test_log_partition_of_large_traced_weights_fails():
    def estimate(penalty):
        model = js.Ising.from_edges([], fields=[penalty, -penalty, 0.3])
        return js.log_partition(KEY, model, clamp={0: 1, 1: 1}, num_steps=5, num_chains=64)

    with pytest.raises(js.SamplingError, match="outside jit"):
        jax.jit(estimate)(PENALTY).check()


def test_rbm_free_energy_is_precise_and_log_prob_raises():
    rbm = js.RBM.from_weights([[-PENALTY]], 0, PENALTY + 0.7)
    assert rbm.free_energy([1]) == pytest.approx(-np.logaddexp(0, 0.7))
    with pytest.raises(js.SamplingError, match="jax_enable_x64"):
        rbm.log_prob(enumerate_states(BITS, 1))


@pytest.mark.slow
def test_tempering_preserves_small_terms():
    model = js.Ising.from_edges([(0, 1), (2, 3)], [PENALTY, 0], [0, 0, 0.5, 0])
    kernel = js.tempering(model, betas=[1, 0.1], tune=False)
    draws = js.sample(KEY, kernel, num_chains=20_000, num_draws=1, burn_in=10).draws
    assert_mean(draws[:, 0, 2], np.tanh(0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "is_precise"),
    [
        (lambda w: js.Ising.from_edges([(0, 1), (2, 3)], [w, 0.5], 0.3), True),
        (lambda w: js.Ising.from_edges(TRIANGLE, [-w] * 3, 0.3, values=BITS), True),
        (lambda w: js.Potts.from_edges(TRIANGLE, 3, -w, [0, 0.3, 0]), True),
        (lambda w: js.Ising.from_edges(TRIANGLE, [-w] * 3, 0.3), False),
        (lambda w: js.MRF.from_edges([(0, 1)], jnp.full((2, 2), w), [0, 0.3]), False),
        (lambda w: js.RBM.from_weights([[w], [-w]], 0, 0.3), False),
    ],
)
def test_traced_weights_fail_only_if_they_can_cancel(build, is_precise):
    @jax.jit
    def get_initial_failure(weight):
        kernel = build(weight).gibbs()
        return kernel.get_failure(kernel.init(jax.vmap(kernel.random_start)(KEY[None])))

    failure = get_initial_failure(PENALTY)
    assert (failure.code == 0).all() == is_precise
    if not is_precise:
        assert re.search("local field.*jax_enable_x64", failure.format_message(0))


@pytest.mark.slow
def test_hard_constraint_does_not_affect_other_component():
    def compute_mean_spin(field, coupling):
        model = js.Ising.from_edges([(0, 1), (2, 3)], [coupling, 0.5], [0, 0, field, 0])
        return js.exact(model).marginals[2] @ np.array([-1, 1])

    compute_with_gradient = jax.jit(jax.value_and_grad(compute_mean_spin))
    for coupling in (1e4, 1e7, 1e30 / 3):
        mean, gradient = compute_with_gradient(0.5, coupling)
        assert mean == pytest.approx(np.tanh(0.5), abs=1e-6)
        assert gradient == pytest.approx(1 - np.tanh(0.5) ** 2, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_sweep_preserves_small_terms(name):
    model, oracle = MODELS[name]()
    oracles.assert_stationary_distribution(model.gibbs(), oracle, 1, num_chains=4000, num_sweeps=30)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nearly integer Ising", "MRF"])
def test_enumeration_preserves_small_terms(name):
    model, oracle = MODELS[name]()
    expected = special.softmax(oracle.compute_log_weights(1))
    np.testing.assert_allclose(js.exact(model).probabilities, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.optimized
def test_annealing_knapsack_preserves_energies():
    bqm = make_knapsack()
    model = js.Ising.from_bqm(bqm)

    def compute_energies(positions):
        return bqm.energies((np.asarray(positions), list(model.labels)))

    result = jax.jit(lambda model: js.anneal(KEY, model, num_chains=256, record=model.energy))(
        model
    )
    expected = compute_energies(result.best_position)
    assert result.best_energy.min() == -174
    np.testing.assert_allclose(result.best_energy, expected, rtol=2e-7)
    np.testing.assert_allclose(model.energy(result.best_position), expected, rtol=2e-7)
    expected = compute_energies(result.run.state.position)
    np.testing.assert_allclose(result.run.draws[:, -1], expected, rtol=2e-7)
