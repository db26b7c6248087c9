"""`js.gibbs_with_gradients` is exact, regardless of the accuracy of the gradient estimate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.gibbs_sampling.helpers import run_sweeps
from tests.helpers import KEY, assert_frequencies, enumerate_states, get_state_indices

WEIGHTS = np.random.default_rng(0).normal(size=(9, 5))


def compute_network_energy(x, weights):
    return jnp.sin(x.ravel() @ weights[: x.size]).sum()


def compute_singular_energy(x, weights):
    """The gradient is infinite at 0, and the state (1, 1, 1) is forbidden."""
    return jnp.where(x.sum() == 3, jnp.inf, jnp.sqrt(x) @ weights[:3, 0])


def sample_states(energy, values, start, weights=WEIGHTS):
    kernel = js.gibbs_with_gradients(energy, values, weights)
    return run_sweeps(kernel, np.float32(start), burn_in=10, chain_count=10_000)


def compute_weights(energy, states, weights=WEIGHTS):
    return np.exp(-jax.jit(jax.vmap(energy, (0, None)))(np.float32(states), weights))


@pytest.mark.parametrize(("values", "message"), [("binary", "one-hot"), ([1], "two or more")])
def test_invalid_values_raise(values, message):
    with pytest.raises(ValueError, match=message):
        js.gibbs_with_gradients(compute_network_energy, values)


def test_gradient_selects_the_few_sites_that_lower_the_energy():
    fields = np.where(np.arange(1000) < 5, 20, -20)
    kernel = js.gibbs_with_gradients(lambda x, fields: -x @ fields, [0, 1], fields)
    assert (
        np.asarray(js.sample(KEY, kernel, np.zeros(1000), num_draws=1).draws) == (fields > 0)
    ).all()


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("energy", "values", "weights"),
    [
        (compute_network_energy, [0, 1], WEIGHTS),
        (compute_network_energy, [-0.5, 0, 1], WEIGHTS),
        (compute_singular_energy, [0, 1], WEIGHTS),
        # Under a constant energy, a chain that flipped a site at every step would keep its parity.
        (compute_network_energy, [-1, 1], 0 * WEIGHTS),
    ],
)
def test_listed_values_have_the_exact_distribution(energy, values, weights):
    states = enumerate_states(values, 3)
    draws = sample_states(energy, values, states[0], weights)
    assert_frequencies(get_state_indices(draws, values), compute_weights(energy, states, weights))


@pytest.mark.slow
@pytest.mark.optimized
def test_one_hot_rows_have_the_exact_distribution():
    states = np.eye(3)[enumerate_states(range(3), 3)]
    labels = sample_states(compute_network_energy, "one-hot", states[0]).argmax(-1)
    expected = compute_weights(compute_network_energy, states)
    assert_frequencies(get_state_indices(labels, range(3)), expected)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("energy", "values", "start", "message"),
    [
        (compute_network_energy, [0, 1], [0, 2, 1], "element 2, which is not one of its values"),
        (compute_network_energy, "one-hot", [[1, 1, 0], [0, 1, 0], [0, 1, 0]], "holds 2 ones"),
        (compute_singular_energy, [0, 1], [1, 1, 1], "is inf at its current value"),
        (compute_singular_energy, [-1, 4], [4, 4, 4], "was NaN at a proposed position"),
    ],
)
def test_invalid_start_or_energy_fails(energy, values, start, message):
    with pytest.raises(js.SamplingError, match=message):
        sample_states(energy, values, start)
