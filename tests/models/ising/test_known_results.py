"""Optimized Ising sweeps, compared with closed forms and published values."""

import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_mean
from tests.oracles import load_uai_problem, needs_uai

pytestmark = pytest.mark.optimized

CRITICAL_BETA = 0.4406867935


def test_moments_of_small_components():
    pair, repeated_edge = [(0, 1, 1)], [(2, 3, 0.5), (3, 2, 0.5)]
    ring = [(4, 5, 0.5), (5, 6, 0.5), (6, 7, 0.5), (7, 4, 0.5)]
    self_loop = [(8, 9, 1), (8, 8, -1)]
    rows = np.array(pair + repeated_edge + ring + self_loop)
    model = js.Ising.from_edges(rows[:, :2], rows[:, 2], fields=0.5 * np.eye(10)[8])
    run = js.sample(KEY, model.gibbs(), num_chains=50_000, num_draws=1, thin=50)
    spins = np.asarray(run.draws)[:, 0]
    assert_mean(spins[:, 0:6:2] * spins[:, 1:6:2], [0.761594, 0.761594, 0.536344])
    assert_mean(spins[:, 8], 0.462117)


@pytest.mark.slow
def test_equal_weights_cancel_exactly():
    star = js.Ising.from_edges([(0, leaf) for leaf in range(1, 7)], 0.1, beta=np.inf)
    kernel = star.gibbs(clamp={leaf: 1 if leaf < 4 else -1 for leaf in range(1, 7)})
    draws = np.asarray(js.sample(KEY, kernel, num_chains=4, num_draws=1000).draws)
    assert_mean(draws[..., 0].ravel(), 0)


@pytest.mark.slow
def test_energy_and_specific_heat_at_critical_point():
    """Kaufman's (1949) values, which weak generators miss (Ferrenberg, Landau and Wong, 1992)."""
    model = js.Ising.lattice((16, 16), beta=CRITICAL_BETA)
    options = {"num_chains": 2048, "num_draws": 6000, "thin": 10, "burn_in": 2000}
    run = js.sample(KEY, model.gibbs(), record=model.energy, **options)
    energies = np.asarray(run.draws, float)
    energy_per_spin = energies.mean(axis=1) / 256
    assert energy_per_spin.std() / len(energy_per_spin) ** 0.5 <= 1e-4
    assert_mean(energy_per_spin, -1.4530649)
    variances = ((energies - energies.mean()) ** 2).mean(axis=1)
    assert_mean(CRITICAL_BETA**2 * variances / 256, 1.4987050)


@pytest.mark.slow
@needs_uai
def test_marginals_of_segmentation_problem():
    model, _, probability_up = load_uai_problem("Segmentation_11")
    run = js.sample(KEY, model.gibbs(), num_chains=96, num_draws=1000, burn_in=50_000, thin=50)
    means = (np.asarray(run.draws) == 1).mean(axis=1)
    standard_errors = means.std(axis=0) / len(means) ** 0.5 + 1e-5
    assert (abs(means.mean(axis=0) - probability_up) < 5 * standard_errors).all()
