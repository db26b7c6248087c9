"""`js.anneal`, against enumeration and the best known cuts of the Gset graphs."""

import jax
import numpy as np
import pytest

import jaxsample as js
from benchmarks.data import find_data_directory
from tests.helpers import KEY, assert_mean, assert_trees_equal, enumerate_states

GSET_DIRECTORY = find_data_directory("gset")
RNG = np.random.default_rng(0)
UPPER_TRIANGLE = np.triu(RNG.normal(size=(14, 14)), 1)
SPIN_GLASS = js.Ising.lattice((4, 4), RNG.choice([-1, 1], 32))
MODELS = {
    "spin glass": SPIN_GLASS,
    "tiny weights": js.Ising.from_matrix(1e-6 * (UPPER_TRIANGLE + UPPER_TRIANGLE.T)),
    "penalties": js.Ising.from_edges(
        RNG.integers(14, size=(20, 2)), -100, RNG.random(14), values=(0, 1)
    ),
    "Potts": js.Potts.lattice((3, 3), 3, -1),
    "RBM": js.RBM.from_weights(RNG.normal(size=(8, 6))),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name if name == "spin glass" else pytest.param(name, marks=pytest.mark.slow)
        for name in MODELS
    ],
)
def test_default_schedule_finds_the_ground_state(name):
    model = MODELS[name]
    result = js.anneal(KEY, model, num_chains=40, num_sweeps=300)
    np.testing.assert_allclose(model.energy(result.best_position), result.best_energy, rtol=1e-5)
    assert np.isclose(result.best_energy, np.min(js.exact(model).energies), 1e-5, 0).mean() > 0.2
    assert "best_position" in repr(result)


def test_best_energy_is_the_minimum_over_the_start_and_all_sweeps():
    states = enumerate_states([-1, 1], 16).reshape(-1, 4, 4)
    energies = np.asarray(js.exact(SPIN_GLASS).energies)
    indices = np.argsort(energies)[np.linspace(0, len(states) - 1, 40).astype(int)]
    start = js.per_chain(states[indices])
    result = js.anneal(KEY, SPIN_GLASS, [0.2] * 7, start=start, record=SPIN_GLASS.energy)
    expected = np.minimum(np.asarray(result.run.draws).min(axis=1), energies[indices])
    np.testing.assert_array_equal(result.best_energy, expected)
    np.testing.assert_array_equal(SPIN_GLASS.energy(result.best_position), expected)


@pytest.mark.slow
def test_large_offset_does_not_hide_energy_differences():
    models = [js.Ising.from_edges([(0, 1), (1, 2)], 1, 0.3, offset=offset) for offset in (0, 1e9)]
    result = js.anneal(KEY, models[1], num_chains=8, num_sweeps=100)
    np.testing.assert_array_equal(result.best_position, 1)
    np.testing.assert_allclose(*(js.exact(model).marginals for model in models), 1e-6, 1e-6)


@pytest.mark.slow
def test_betas_apply_per_sweep_and_per_chain():
    betas = np.random.default_rng(1).random((131, 64))
    model = js.Ising.from_edges([], fields=np.ones(50), beta=9)
    draws = np.asarray(js.anneal(KEY, model, betas, record=model.magnetization).run.draws)
    residuals = draws.T - np.tanh(betas)
    assert_mean(np.stack([residuals, residuals * betas], axis=-1).reshape(-1, 2), 0)


@pytest.mark.slow
def test_constant_schedule_equals_js_sample():
    clamp = {0: 1}
    run = js.sample(KEY, SPIN_GLASS.gibbs(beta=0.5, clamp=clamp), num_chains=16, num_draws=9)
    result = js.anneal(KEY, SPIN_GLASS, [0.5] * 9, num_chains=16, clamp=clamp)
    assert_trees_equal(result.run.state, run.state)


@pytest.mark.slow
def test_invalid_beta_gives_nan_under_jit():
    result = jax.jit(js.anneal)(KEY, SPIN_GLASS, np.array([1, np.nan, 2]))
    assert np.isnan(result.best_energy).all()
    with pytest.raises(js.SamplingError, match="beta was NaN"):
        result.check()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((SPIN_GLASS, [1, np.nan, 2]), {}, js.SamplingError, "betas must be zero or more"),
        ((SPIN_GLASS, [1, 2]), {"num_sweeps": 5}, ValueError, "num_sweeps is 5"),
        (("ising",), {}, TypeError, "model must be a model"),
    ],
)
def test_invalid_arguments_raise(arguments, options, error, message):
    with pytest.raises(error, match=message):
        js.anneal(KEY, *arguments, **options)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.skipif(not GSET_DIRECTORY, reason="$JAXSAMPLE_DATA/gset is missing")
@pytest.mark.parametrize(
    ("name", "min_cut"),
    [("G1", 11624), ("G11", 564), ("G14", 0.998 * 3064), ("G22", 0.998 * 13359)],
)
def test_gset_cuts_reach_the_best_known_values(name, min_cut):
    edges = np.loadtxt(GSET_DIRECTORY / f"{name}.txt", skiprows=1)
    model = js.Ising.from_edges(edges[:, :2] - 1, -edges[:, 2])
    energies = np.asarray(js.anneal(KEY, model, num_chains=256, num_sweeps=2000).best_energy)
    assert (edges[:, 2].sum() - energies.min()) / 2 >= min_cut
