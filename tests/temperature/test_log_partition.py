"""log Z by annealed importance sampling and by an RBM's enumeration, against exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxsample as js
from jaxsample.numerics.kahan import KahanSum
from tests.helpers import KEY, assert_mean, enumerate_states
from tests.oracles import load_uai_problem, needs_uai

CRITICAL_LATTICE = js.Ising.lattice((16, 16), beta=np.log(1 + 2**0.5) / 2)
TWO_UNIT_RBM = js.RBM.from_weights([[1.0]])
TRIANGLE_WITH_LOOP = [(0, 1), (1, 2), (2, 0), (1, 1)]


def assert_estimate_close(estimate, expected, tolerance):
    error = abs(float(estimate.value) - float(expected))
    assert error < min(tolerance, 5 * float(estimate.standard_error))


def sample_normal(key, rest, params):
    return js.random.normal(key, (3,)) / (1 + 3 * params) ** 0.5


def make_normal_kernel(beta):
    return js.gibbs({"x": sample_normal}, beta)


def compute_normal_log_density(position, beta):
    return -0.5 * (1 + 3 * beta) * (position["x"] ** 2).sum()


def sample_base(key):
    return {"x": js.random.normal(key, (3,))}


NORMAL_PATH = make_normal_kernel, compute_normal_log_density


@pytest.mark.parametrize("num_steps", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_weights_are_unbiased_with_few_steps(num_steps):
    estimate = js.log_partition(KEY, TWO_UNIT_RBM, num_chains=100_000, num_steps=num_steps)
    assert_estimate_close(estimate, np.log(3 + np.e), 0.01)
    assert_mean(np.exp(estimate.log_weights), 3 + np.e)
    assert "standard_error" in repr(estimate)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "clamp"),
    [
        (js.Ising.from_edges(TRIANGLE_WITH_LOOP, [1, 0.3, -2, 4], 0.4, beta=0.7, offset=5), None),
        (js.Ising.from_edges(TRIANGLE_WITH_LOOP, [1, 1, -2, 1], values=(0, 1), beta=2), {0: 1}),
        (js.Potts.lattice(3, 3, field=[[0, 0.5, -np.inf], [0, 0, 0], [1, 0, 0]]), None),
        (js.MRF.lattice(4, [[0.1, 2], [-1, 0]], beta=0), None),
        (js.RBM.from_weights([[2, -1], [1, 1.5]], -0.5), {"visible": [1, 0]}),
    ],
    ids=["offset", "clamped bits", "forbidden state", "beta=0", "clamped RBM"],
)
def test_estimate_matches_enumeration(model, clamp):
    estimate = js.log_partition(KEY, model, num_steps=200, clamp=clamp)
    assert_estimate_close(estimate, js.exact(model, clamp=clamp).log_partition, 0.05)


@pytest.mark.slow
def test_collapsed_weights_raise_or_give_nan():
    def estimate_log_partition(key):
        return js.log_partition(key, CRITICAL_LATTICE, num_steps=10)

    with pytest.raises(js.SamplingError, match=r"collapsed.*Raise num_steps"):
        estimate_log_partition(KEY)
    estimate = jax.jit(estimate_log_partition)(KEY)
    assert not estimate.ok
    assert np.isnan([estimate.value, estimate.standard_error]).all()
    assert float(estimate.ess) < 20


def test_custom_path_matches_the_gaussian_integral():
    base = 1.5 * np.log(2 * np.pi)
    estimate = js.log_partition(
        KEY, *NORMAL_PATH, start=sample_base, base_log_partition=base, num_steps=300
    )
    assert_estimate_close(estimate, base - 1.5 * np.log(4), 0.02)


@pytest.mark.slow
def test_chains_outside_a_shrinking_support_get_zero_weight():
    def compute_energy(bits, beta):
        return jnp.where((beta > 0) & (bits.sum() > 2), jnp.inf, 0.0)

    estimate = js.log_partition(
        KEY,
        lambda beta: js.gibbs_from_energy(compute_energy, [0, 1], beta),
        lambda bits, beta: -compute_energy(bits, beta),
        start=lambda key: jax.random.randint(key, (4,), 0, 2),
        base_log_partition=np.log(16),
        num_steps=10,
    )
    assert_estimate_close(estimate, np.log(11), 0.1)


@pytest.mark.parametrize("shape", [(3, 7), pytest.param((7, 3), marks=pytest.mark.slow)])
@pytest.mark.parametrize("beta", [0, 0.7])
def test_rbm_marginals_match_enumeration(shape, beta):
    weights = np.random.default_rng(0).normal(size=shape)
    visible_bias, hidden_bias = weights[:, 0], -weights[0]
    rbm = js.RBM.from_weights(weights, visible_bias, hidden_bias, beta=beta)
    visible, hidden = (enumerate_states([0, 1], size) for size in shape)
    energies = (
        -visible @ weights @ hidden.T - (visible @ visible_bias)[:, None] - hidden @ hidden_bias
    )
    log_marginals = special.logsumexp(-beta * energies, axis=1)
    log_z = special.logsumexp(log_marginals)
    np.testing.assert_allclose(rbm.log_partition(), log_z, 1e-4)
    np.testing.assert_allclose(rbm.log_prob(visible), log_marginals - log_z, 1e-4, 1e-4)
    if beta:
        np.testing.assert_allclose(rbm.free_energy(visible), -log_marginals / beta, 1e-4, 1e-4)


def test_rbm_rejects_non_binary_units_and_large_layers():
    with pytest.raises(js.SamplingError, match=r"0 or 1, but one is 0\.5"):
        TWO_UNIT_RBM.log_prob([0.5])
    with pytest.raises(ValueError, match=r"js\.log_partition"):
        js.RBM.from_weights(np.zeros((26, 26))).log_partition()


def test_differentiation_raises():
    def estimate_log_partition(params):
        return js.log_partition(KEY, TWO_UNIT_RBM.with_params(params)).value

    with pytest.raises(TypeError, match=r"js\.expectation"):
        jax.eval_shape(jax.grad(estimate_log_partition), TWO_UNIT_RBM.params)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((TWO_UNIT_RBM,), {"betas": [0, 1], "num_chains": 4}, "from 16"),
        ((TWO_UNIT_RBM,), {"betas": [0.1, 0.4]}, "start at 0"),
        ((TWO_UNIT_RBM,), {"betas": [0, 0.4], "num_steps": 2}, r"num_steps \+ 1"),
        ((TWO_UNIT_RBM,), {"betas": [0, 1], "clamp": {"visible": [[1], [0]]}}, "one clamp"),
        ((TWO_UNIT_RBM,), {"betas": [0, 1], "start": sample_base}, "start applies to make_kernel"),
        ((js.RBM.from_weights([[1.0]], beta=np.inf),), {}, "requires a finite beta"),
        ((js.RBM.from_weights([[1.0]], beta=[1, 2]),), {}, "requires one beta"),
        ((js.GaussianField.lattice(3, site_precision=1),), {}, "no distribution"),
        (NORMAL_PATH, {"start": sample_base}, "base_log_partition must be"),
        (NORMAL_PATH, {"start": {"x": np.ones(3)}, "base_log_partition": 0}, "exact draw"),
        (NORMAL_PATH, {"clamp": {}}, "Clamp inside make_kernel"),
    ],
)
def test_invalid_arguments_raise(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.log_partition(KEY, *arguments, **options)


@pytest.mark.slow
@pytest.mark.optimized
class TestOptimized:
    def test_critical_lattice_matches_the_closed_form(self):
        estimate = js.log_partition(KEY, CRITICAL_LATTICE, num_chains=1024, num_steps=10_000)
        assert_estimate_close(estimate, 238.64226, 0.05)

    @needs_uai
    @pytest.mark.parametrize("name", ["Segmentation_11", "Grids_11"])
    def test_uai_problems_match_the_published_values(self, name):
        model, log_z, _ = load_uai_problem(name)
        estimate = js.log_partition(KEY, model, num_chains=512, num_steps=20_000)
        assert_estimate_close(estimate, log_z, 0.2)

    def test_standard_error_is_calibrated(self):
        def estimate_log_partition(key):
            return js.log_partition(key, js.Ising.lattice(12), num_chains=256, num_steps=50)

        estimates = jax.jit(jax.vmap(estimate_log_partition))(jax.random.split(KEY, 300))
        log_z = np.log((2 * np.cosh(1)) ** 12 + (2 * np.sinh(1)) ** 12)
        z_scores = (np.asarray(estimates.value) - log_z) / np.asarray(estimates.standard_error)
        assert_mean(z_scores**2, 1)

    def test_rounding_bias_raises(self):
        def compute_offset_log_density(position, beta):
            return compute_normal_log_density(position, beta) - 9e5 * beta

        options = {"start": sample_base, "base_log_partition": 0, "num_steps": 5000}
        with pytest.raises(js.SamplingError, match="Drop its constant terms"):
            js.log_partition(KEY, make_normal_kernel, compute_offset_log_density, **options)

    def test_compensated_sum_keeps_small_terms(self):
        def add_term(total, term):
            return total.add_term(term), None

        initial = KahanSum(np.float32(1e4), np.float32(0))
        total, _ = jax.lax.scan(add_term, initial, np.full(10**6, 1e-4, np.float32))
        assert float(total.total) == pytest.approx(10_100, abs=0.01)
