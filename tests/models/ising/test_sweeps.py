"""The sparse and dense Ising sweeps, compared with exact conditionals and distributions."""

import functools

import jax
import numpy as np
import pytest

import jaxsample as js
from tests import oracles
from tests.helpers import (
    KEY,
    assert_frequencies,
    assert_mean,
    assert_trees_close,
    assert_trees_equal,
    get_state_indices,
)

GENERATOR = np.random.default_rng(0)
SPINS, BITS = (-1, 1), (0, 1)


def make_model_and_oracle(edges, couplings, fields, values=SPINS, beta=1.0):
    model = js.Ising.from_edges(edges, couplings, fields, values=values, beta=beta)
    return model, oracles.make_ising_oracle(edges, couplings, fields, values)


def draw_edges(site_count, edge_count):
    return GENERATOR.integers(site_count, size=(edge_count, 2))


def draw_signs(count):
    return GENERATOR.choice([-1, 1], count)


HUB = np.vstack([draw_edges(150, 150), np.stack([np.zeros(149, int), np.arange(1, 150)], 1)])
CASES = {
    "unit weights": (draw_edges(40, 70), draw_signs(70), np.zeros(40), SPINS, 0.5),
    "integers": (
        draw_edges(40, 60),
        0.1 * GENERATOR.integers(-3, 4, 60),
        0.2 * draw_signs(40),
        SPINS,
        2,
    ),
    "shared field": (draw_edges(40, 70), draw_signs(70), np.full(40, 0.3), SPINS, 0.5),
    "integer units": (draw_edges(40, 70), 2 * draw_signs(70), draw_signs(40), BITS, 0.6),
    "integer hub": (HUB, GENERATOR.choice([-2, 1], len(HUB)), draw_signs(150), SPINS, 0.1),
    "real hub": (HUB, GENERATOR.normal(size=len(HUB)), GENERATOR.normal(size=150), BITS, 0.3),
    "dense": (draw_edges(37, 500), GENERATOR.normal(size=500), draw_signs(37), SPINS, 0.2),
    "dense units": (draw_edges(20, 200), draw_signs(200), np.full(20, 0.4), BITS, 0.5),
}


@functools.cache
def get_case(name):
    return make_model_and_oracle(*CASES[name])


def get_betas(name):
    """Return one β for each chain in three cases, which cover the three sweeps."""
    beta = CASES[name][-1]
    return beta * np.linspace(0, 2, 70) if name in ("integer units", "real hub", "dense") else beta


@functools.cache
def sample_case(name):
    """Return the positions and observables of 70 chains, which do not fill their last word."""
    model, _ = get_case(name)
    record = {
        "position": lambda position: position,
        "energy": model.energy,
        "magnetization": model.magnetization,
    }
    return jax.device_get(
        js.sample(
            KEY, model.gibbs(beta=get_betas(name)), num_chains=70, num_draws=59, record=record
        ).draws
    )


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "name",
    [
        "unit weights",
        mark_slow("shared field"),
        mark_slow("integer units"),
        mark_slow("integer hub"),
        mark_slow("real hub"),
        mark_slow("dense"),
    ],
)
def test_transitions_and_recorded_observables_match_oracle(name):
    (model, oracle), draws = get_case(name), sample_case(name)
    positions, order = draws["position"], oracles.get_scan_order(model)
    assert oracles.compute_transition_z_scores(positions, oracle, get_betas(name), order).max() < 5
    assert_trees_close(draws["energy"].ravel(), oracle.compute_energy(positions))
    assert_trees_close(draws["energy"], model.energy(positions))
    assert_trees_close(draws["magnetization"], positions.mean(axis=-1))


def test_transition_oracle_rejects_wrong_beta_and_scan_order():
    (model, oracle), positions = get_case("unit weights"), sample_case("unit weights")["position"]
    order = oracles.get_scan_order(model)
    assert oracles.compute_transition_z_scores(positions, oracle, 0.53, order).max() > 5
    assert oracles.compute_transition_z_scores(positions, oracle, 0.5, order[::-1]).max() > 5


def test_enumeration_oracle_rejects_wrong_beta():
    model, oracle = make_model_and_oracle([(0, 1)], 1, [0, 0])
    oracles.assert_stationary_distribution(model.gibbs(), oracle, 1, num_sweeps=30)
    with pytest.raises(AssertionError):
        oracles.assert_stationary_distribution(model.gibbs(), oracle, 0.93, num_sweeps=30)


def test_weights_determine_which_groups_are_bit_sliced():
    def find_bit_sliced_groups(model):
        kernel = jax.eval_shape(lambda model: model.gibbs(), model)
        return [levels is not None for levels in kernel._get_bit_sliced_levels(32)]

    for name in ("unit weights", "integers", "shared field", "integer units"):
        assert any(find_bit_sliced_groups(get_case(name)[0]))
    assert find_bit_sliced_groups(get_case("integer hub")[0]) == [False, True]
    assert get_case("dense")[0].graph.tiling is None
    lattice = js.Ising.lattice((4, 4))
    assert find_bit_sliced_groups(lattice) == [True]
    assert find_bit_sliced_groups(lattice.with_params(lattice.params)) == [False]


def test_differentiating_sweep_raises():
    model = js.Ising.lattice(4)

    def compute_mean_spin(kernel):
        return js.sample(KEY, kernel, num_draws=2).draws.mean()

    for function in (
        lambda beta: compute_mean_spin(model.gibbs(beta=beta)),
        lambda field: compute_mean_spin(model.with_params({"fields": field}).gibbs()),
    ):
        with pytest.raises(TypeError, match="covariance"):
            jax.eval_shape(jax.grad(function), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "num_chains"),
    [("integers", 512), ("integer hub", 1), ("real hub", 3), ("dense units", 1)],
)
def test_transitions_with_other_chain_counts(name, num_chains):
    oracles.assert_gibbs_transitions(*get_case(name), num_chains)


@pytest.mark.slow
def test_recorded_energy_of_another_model():
    model, oracle = get_case("shared field")
    other = model.with_params({"fields": 2 * model.fields})
    record = {"position": lambda position: position, "energy": other.energy}
    draws = js.sample(KEY, model.gibbs(), num_chains=5, num_draws=3, record=record).draws
    expected = oracle._replace(fields=2 * oracle.fields).compute_energy(draws["position"])
    assert_trees_close(np.ravel(draws["energy"]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unit weights", "dense"])
def test_clamps_differ_between_chains(name):
    model, oracle = get_case(name)
    generator = np.random.default_rng(1)
    mask = generator.random((2000, model.num_sites)) < 0.7
    mask[:, 0], mask[:1000, 1:] = False, True
    values = generator.choice(oracle.values, mask.shape)
    run = js.sample(KEY, model.gibbs(clamp=(mask, values)), num_draws=2)
    spins = np.asarray(run.draws)[:, 1]
    assert (spins == values)[mask].all()
    assert (spins != values)[1000:, 1:].any()
    value_indices = np.searchsorted(oracle.values, values[:1000])
    probability_up = oracle.compute_conditional(0, value_indices, model.beta)[:, 1]
    assert_mean(((spins[:1000, 0] == 1) - probability_up) * (probability_up - 0.5), 0)


@pytest.mark.slow
def test_first_chains_do_not_depend_on_chain_count():
    kernel = js.Ising.lattice((4, 4), beta=0.4).gibbs()
    few, many = (js.sample(KEY, kernel, num_chains=n, num_draws=9).draws for n in (20, 100))
    assert_trees_equal(np.asarray(few), np.asarray(many)[:20])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("site_count", "is_real"),
    [(2, False), (2, True), (12, True)],
    ids=["bit-sliced", "real", "dense"],
)
def test_infinite_beta_follows_field_and_breaks_ties_uniformly(site_count, is_real):
    fields = np.arange(site_count) == 0
    model = js.Ising.from_matrix(np.zeros((site_count, site_count)), fields, beta=np.inf)
    model = model.with_params(model.params) if is_real else model
    spins = np.asarray(js.sample(KEY, model.gibbs(), num_chains=4000, num_draws=1).draws)[:, 0]
    assert (spins[:, 0] == 1).all()
    assert_mean(spins[:, 1], 0)


@pytest.mark.slow
def test_block_with_beta_drawn_by_another_block():
    """The joint is p(β, s) ∝ exp(-β E(s)), with β among three values."""
    model, oracle = make_model_and_oracle([(0, 1), (1, 2), (2, 0), (2, 3)], [1, 1, -1, 1], [0] * 4)
    betas = np.array([0.1, 0.5, 0.9], np.float32)
    blocks = {
        "beta": js.enumeration(lambda beta, rest, model: beta * model.energy(rest["s"]), betas),
        "s": js.sweep(lambda rest, model: model.gibbs(beta=rest["beta"])),
    }
    start = {"beta": betas[0], "s": [1] * 4}
    run = js.sample(KEY, js.gibbs(blocks, model), start, num_chains=20_000, num_draws=1, thin=60)
    position = run.state.position
    joint = np.exp([oracle.compute_log_weights(beta) for beta in betas]).ravel()
    indices = 16 * np.searchsorted(betas, position["beta"])
    assert_frequencies(indices + get_state_indices(position["s"], SPINS), joint)


@pytest.mark.slow
def test_block_with_weights_drawn_by_another_block():
    model = js.Ising.from_edges([], fields=[0.0, 0.0])
    blocks = {
        "h": lambda key, rest, _: js.random.normal(key),
        "s": js.sweep(lambda rest, model: model.with_params({"fields": rest["h"]}).gibbs()),
    }
    start = {"h": 0.0, "s": [1, 1]}
    run = js.sample(KEY, js.gibbs(blocks, model), start, num_chains=5000, num_draws=1)
    draws = jax.device_get(run.draws)
    residuals = draws["s"][:, 0] - np.tanh(draws["h"])
    assert_mean(residuals * draws["h"], 0)
    assert_mean(residuals.prod(axis=1), 0)


@pytest.mark.slow
def test_units_with_repeated_edge_and_self_loop_match_enumeration():
    edges = [(0, 1), (1, 0), (1, 2), (2, 2), (2, 0)]
    model, oracle = make_model_and_oracle(edges, [2, -1, -2, 1, 1], [0.37] * 4, BITS, beta=0.3)
    oracles.assert_stationary_distribution(model.gibbs(), oracle, 0.3, num_sweeps=30)


@pytest.mark.slow
@pytest.mark.parametrize("coupling", [1, np.sqrt(np.arange(1, 129))], ids=["bit-sliced", "real"])
def test_chains_in_one_word_are_uncorrelated(coupling):
    model = js.Ising.lattice((8, 8), coupling / np.mean(coupling), beta=0.2)
    start = np.ones((8, 8), int)
    run = js.sample(KEY, model.gibbs(), start, num_chains=64, num_draws=1000, burn_in=20, thin=8)
    # At this β, the correlation at a distance of four sites or eight sweeps is negligible.
    spins = np.asarray(run.draws)[:, :, ::4, ::4].reshape(64, -1)
    z_scores = np.corrcoef(spins)[np.triu_indices(64, 1)] * spins.shape[1] ** 0.5
    assert np.abs(z_scores).max() < 5.5
    assert_mean(z_scores, 0)
