"""`js.enumeration` and `js.gibbs_from_energy`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxsample as js
from tests.gibbs_sampling.helpers import apply_first_block, run_sweeps
from tests.helpers import KEY, assert_frequencies, assert_mean, enumerate_states, get_state_indices

VALUES = [-1, 0, 2]
STATES = enumerate_states(VALUES, 3)
COUPLINGS = 0.25 * np.random.default_rng(0).normal(size=(3, 3))


def compute_quadratic_energy(x, couplings):
    return x @ couplings @ x


def compute_sweep_matrix(order):
    weights = np.exp([-compute_quadratic_energy(state, COUPLINGS) for state in STATES])
    matrix = np.eye(len(STATES))
    for site in order:
        other_sites = np.delete(STATES, site, axis=1)
        update = (other_sites[:, None] == other_sites).all(axis=-1) * weights
        matrix = matrix @ (update / update.sum(axis=1, keepdims=True))
    return matrix


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="distinct"):
        js.gibbs_from_energy(compute_quadratic_energy, [1, 1, 2])
    with pytest.raises(ValueError, match=r"range\(3\)"):
        js.gibbs_from_energy(compute_quadratic_energy, 3)
    with pytest.raises(TypeError, match=r"\(x, params\)"):
        js.gibbs_from_energy(lambda x: 0, [0, 1])
    with pytest.raises(ValueError, match=r"energy must be .* shape \(2,\)"):
        js.sample(KEY, js.gibbs_from_energy(lambda x, _: x, [0, 1]), [0, 0], num_draws=1)


def select_energy(x, rest, energies):
    return jnp.where(x[1] == 1, energies[1], energies[0])


@pytest.mark.parametrize(
    ("energies", "start", "message"),
    [
        ([0.0, 0.0], [0, 2], "element 2, which is not one of its values"),
        ([0.0, np.nan], [0, 0], "lowest energy.* is NaN"),
        ([0.0, -np.inf], [0, 0], "lowest energy.* is -inf"),
        ([np.inf, np.inf], [0, 0], "lowest energy.* is inf"),
    ],
)
def test_invalid_value_or_energy_fails(energies, start, message):
    kernel = js.gibbs({"x": js.enumeration(select_energy, [0, 1])}, energies)
    with pytest.raises(js.SamplingError, match=message):
        apply_first_block(kernel, {"x": start}, chain_count=1)


def test_fractional_start_fails():
    kernel = js.gibbs_from_energy(lambda x, _: x.sum(), [0, 1])
    with pytest.raises(js.SamplingError, match=r"the start holds 0\.5"):
        js.sample(KEY, kernel, [0, 0.5], num_draws=1)


def test_constant_energy_is_uniform_over_the_values():
    kernel = js.gibbs({"x": js.enumeration(lambda *_: 0, range(10, 13))})
    assert_frequencies(apply_first_block(kernel, {"x": 10}, 50_000)["x"], [0] * 10 + [1] * 3)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("scan", ["systematic", "random"])
def test_transition_matrix_is_exact(scan):
    orders = list(itertools.permutations(range(3))) if scan == "random" else [range(3)]
    start_indices = np.arange(27).repeat(20_000)
    kernel = js.gibbs_from_energy(compute_quadratic_energy, VALUES, COUPLINGS, scan=scan)
    draws = js.sample(KEY, kernel, js.per_chain(STATES[start_indices]), num_draws=1).draws
    transitions = 27 * start_indices + get_state_indices(draws, VALUES).ravel()
    assert_frequencies(transitions, sum(map(compute_sweep_matrix, orders)).ravel())
    with pytest.raises(AssertionError):
        assert_frequencies(transitions, compute_sweep_matrix([2, 1, 0]).ravel())


def compute_ring_energy(x, params):
    couplings, fields, offset, max_sum = params
    energy = offset - couplings @ (x * jnp.roll(x, -1)) - fields @ x
    return energy + jnp.where(x.sum() > max_sum, jnp.inf, 0)


@jax.jit
def run_ring_kernel(kernel, start):
    return js.sample(KEY, kernel, start, num_chains=50_000, num_draws=1, thin=20)


def sample_ring(values, start, couplings=0, fields=0, offset=0.0, max_sum=np.inf):
    """Sample a ring of four sites. All cases share one program."""
    params = couplings + np.zeros(4), fields + np.zeros(4), offset, max_sum
    return run_ring_kernel(
        js.gibbs_from_energy(compute_ring_energy, values, params), np.array(start)
    )


def get_final_draws(run):
    return np.asarray(run.check().draws)[:, 0]


@pytest.mark.slow
@pytest.mark.optimized
class TestRing:
    @pytest.mark.parametrize(("couplings", "expected"), [([1, 0, 0, 0], 0.761594), (0.5, 0.536344)])
    def test_spin_correlation_matches_the_closed_form(self, couplings, expected):
        spins = get_final_draws(sample_ring([-1, 1], [1, -1, 1, 1], couplings))
        assert_mean(spins[:, 0] * spins[:, 1], expected)

    def test_infinite_energy_forbids_a_state(self):
        bits = get_final_draws(sample_ring([0, 1], [0] * 4, max_sum=1.0))
        is_allowed = enumerate_states([0, 1], 4).sum(axis=1) <= 1
        assert_frequencies(get_state_indices(bits, [0, 1]), is_allowed)

    def test_large_energies_do_not_overflow(self):
        draws = get_final_draws(sample_ring([5000, 5001], [5000] * 4, fields=1))
        assert_mean(draws - 5000, special.expit(1))

    def test_constant_term_does_not_bias_the_draws(self):
        spins = get_final_draws(sample_ring([-1, 1], [1] * 4, fields=0.5, offset=1e8))
        assert_mean(spins, np.tanh(0.5))

    def test_large_penalty_may_forbid_the_start(self):
        bits = get_final_draws(sample_ring([0, 1], [1, 0, 0, 0], fields=[-1e9, 1, 1, 1]))
        assert_mean(bits, [0] + [special.expit(1)] * 3)

    def test_large_term_fails_under_jit(self):
        def sample_spins(coupling):
            return sample_ring([-1, 1], [1] * 4, [coupling, 0, 0, 0], fields=[0, 0, 0.5, 0])

        assert_mean(get_final_draws(sample_spins(1e3))[:, 2], np.tanh(0.5))
        run = sample_spins(2e7)
        assert np.all(run.draws == -(2**31))
        with pytest.raises(js.SamplingError, match=r"its energy is -2e\+07, so float32 rounding"):
            run.check()


@pytest.mark.slow
@pytest.mark.optimized
def test_penalty_on_an_indicator_is_exact():
    kernel = js.gibbs_from_energy(lambda bits, _: 1e9 * (1 - (bits[0] == 0)) - bits[1], [0, 1])
    draws = js.sample(KEY, kernel, [0, 0], num_chains=500, num_draws=1).draws
    assert_mean(np.asarray(draws)[:, 0], [0, special.expit(1)])


@pytest.mark.slow
@pytest.mark.optimized
def test_named_variables_have_separate_values_and_shapes():
    def compute_energy(x, params):
        return x["level"] * x["flags"].sum() - x["level"]

    kernel = js.gibbs_from_energy(compute_energy, {"level": [0.5, 1.5], "flags": [False, True]})
    draws = run_sweeps(kernel, {"level": 0.5, "flags": [[0], [1]]}, burn_in=20, chain_count=50_000)
    assert draws["flags"].dtype == bool
    bits = np.column_stack([draws["level"] > 1, draws["flags"].reshape(-1, 2)])
    expected = [np.exp((0.5 + high) * (1 - a - b)) for high, a, b in enumerate_states([0, 1], 3)]
    assert_frequencies(get_state_indices(bits, [0, 1]), expected)


@pytest.mark.slow
@pytest.mark.optimized
def test_mixture_label_has_its_prior_distribution():
    weights, means = np.array([0.2, 0.5, 0.3]), jnp.array([-1.0, 0.0, 1.5])

    def compute_label_energy(label, rest, weights):
        return 0.5 * (rest["x"] - means[label]) ** 2 - jnp.log(weights[label])

    blocks = {
        "label": js.enumeration(compute_label_energy, range(3)),
        "x": lambda key, rest, _: means[rest["label"]] + js.random.normal(key),
    }
    draws = run_sweeps(js.gibbs(blocks, weights), {"label": 0, "x": 0.0}, 30, chain_count=50_000)
    assert_frequencies(draws["label"], weights)
