"""Gaussian fields: their conditionals, and the check that the precision is positive definite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, stats

import jaxsample as js
from tests import oracles
from tests.helpers import KEY, assert_ks_test_passes, assert_mean, assert_trees_close


def make_second_difference_precision(size, diagonal):
    """Return a positive definite matrix that is not diagonally dominant."""
    difference = np.eye(size) - np.roll(np.eye(size), 1, axis=1)
    return (difference @ difference).T @ (difference @ difference) + diagonal * np.eye(size)


def has_valid_state(kernel):
    return kernel.status(kernel.init(jnp.zeros((1, kernel.model.num_sites))))[0] == 0


@pytest.mark.parametrize("num_chains", [pytest.param(1, marks=pytest.mark.slow), 50])
def test_transitions_match_conditionals(num_chains):
    precision, fields = make_second_difference_precision(9, 0.5), np.linspace(-1, 2, 9)
    model = js.GaussianField.from_matrix(sparse.csr_array(precision), fields)
    beta = np.linspace(0.5, 3, num_chains)
    draws = np.array(js.sample(KEY, model.gibbs(beta=beta), num_draws=5000 // num_chains).draws)
    assert_trees_close(model.energy(draws), ((draws @ precision / 2 - fields) * draws).sum(axis=-1))
    current, z_scores = draws[:, :-1].copy(), []
    for site in oracles.get_scan_order(model):
        current[..., site] = draws[:, 1:, site]
        residuals = current @ precision[site] - fields[site]
        z_scores.append(residuals * np.sqrt(beta[:, None] / precision[site, site]))
    assert_ks_test_passes(z_scores, stats.norm.cdf)


@pytest.mark.slow
def test_clamp_makes_intrinsic_field_proper():
    bridge = js.GaussianField.lattice(5, site_precision=0, periodic=False)
    with pytest.raises(js.SamplingError, match="positive definite"):
        bridge.gibbs()
    kernel = bridge.gibbs(clamp={0: 0.0, 4: 2.0})
    x = np.asarray(js.sample(KEY, kernel, num_chains=20_000, num_draws=1, thin=50).draws)[:, 0]
    assert (x[:, ::4] == [0, 2]).all()
    assert_ks_test_passes(x[:, 2], stats.norm(1, 1).cdf)


def test_definiteness_survives_tracing_model_and_fields():
    model = js.GaussianField.from_matrix(make_second_difference_precision(9, 0.1))

    @jax.jit
    def check_kernels(model, fields):
        with_fields = model.with_params({"fields": fields})
        return has_valid_state(model.gibbs()), with_fields.gibbs().is_definite

    assert all(check_kernels(model, 1.0))


def test_traced_precision_fails_unless_positive_definite():
    model = js.GaussianField.lattice(4, site_precision=1)

    @jax.jit
    def is_valid(site_precision):
        return has_valid_state(model.with_params({"site_precisions": site_precision}).gibbs())

    assert [is_valid(x) for x in (0.1, 0.0, -0.01)] == [True, False, False]


def test_traced_precision_needs_strict_dominance_in_each_component():
    @jax.jit
    def is_definite(couplings, site_precisions, mask):
        edges = [(0, 1), (2, 3)]
        model = js.GaussianField.from_edges(edges, couplings, site_precisions=site_precisions)
        return model.gibbs(clamp=(mask, 0.0)).is_definite

    first, last = np.eye(4)[[0, 3]]
    assert is_definite(np.ones(2), first + last, last < 0)
    assert is_definite(np.ones(2), first, last > 0)
    assert not is_definite(np.ones(2), first, last < 0)
    assert not is_definite(np.eye(2)[0], first + last, last < 0)


@pytest.mark.parametrize("coupling", [0.1, 0.3, 0.7])
def test_singular_precision_is_detected_despite_rounding_at_hub(coupling):
    star = [(0, leaf) for leaf in range(1, 500)]
    with pytest.raises(js.SamplingError, match="positive definite"):
        js.GaussianField.from_edges(star, coupling, site_precisions=0).gibbs()


def test_indefinite_or_nan_precision_raises():
    with pytest.raises(js.SamplingError, match="positive definite"):
        js.GaussianField.from_matrix([[1, 2], [2, 1]]).gibbs()
    with pytest.raises(js.SamplingError, match="NaN"):
        js.GaussianField.lattice(4, site_precision=np.nan)


@pytest.mark.slow
@pytest.mark.optimized
def test_variances_with_badly_scaled_precision():
    precision = np.array([[1e8, 0.5], [0.5, 1e-8]])
    kernel = js.GaussianField.from_matrix(precision).gibbs()
    x = np.asarray(js.sample(KEY, kernel, num_chains=20_000, num_draws=1, thin=20).draws)[:, 0]
    assert_mean(x**2, np.linalg.inv(precision).diagonal())
