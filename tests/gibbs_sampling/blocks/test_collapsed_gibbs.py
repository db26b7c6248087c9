"""`js.site_by_site`."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxsample as js
from tests.gibbs_sampling.helpers import apply_first_block, run_sweeps
from tests.helpers import (
    KEY,
    assert_frequencies,
    assert_mean,
    enumerate_states,
    get_state_indices,
)


def tally_sum(total, site, value, weight, rest, params):
    return total.at[0].add(weight * value)


def draw_normal_site(key, site, total, rest, bound):
    """Three sites x ~ N(m, 1), with m ~ N(0, 1) integrated out."""
    return total[0] / 3 + js.random.truncated_normal(key, -bound, bound) * (4 / 3) ** 0.5


def test_integer_empty_may_accumulate_floats_and_a_site_may_fail():
    def sample_sites(bound):
        kernel = js.gibbs({"x": js.site_by_site(draw_normal_site, tally_sum, [0])}, bound)
        return run_sweeps(kernel, {"x": [0, 0, 0]}, burn_in=30)["x"]

    x = sample_sites(np.inf)
    assert_mean(x[:, None] * x[..., None], 1 + np.eye(3))
    with pytest.raises(js.SamplingError, match="block 'x' failed: truncated_normal"):
        sample_sites(-1.0)


@pytest.mark.parametrize(
    ("tally", "start", "message"),
    [
        (lambda *_: jnp.zeros(2), [0.0], "tally must return"),
        (tally_sum, 0.0, "non-empty first axis"),
    ],
)
def test_invalid_shapes_raise(tally, start, message):
    kernel = js.gibbs({"x": js.site_by_site(draw_normal_site, tally, [0])}, 1.0)
    with pytest.raises(ValueError, match=message):
        apply_first_block(kernel, {"x": start})


@pytest.mark.slow
@pytest.mark.optimized
def test_beta_bernoulli_model_has_the_exact_distribution():
    def tally_label(counts, site, label, weight, rest, params):
        return counts.at[label].add(weight)

    def draw_label(key, site, counts, rest, log_likelihoods):
        return js.random.categorical(key, jnp.log(counts + 0.5) + log_likelihoods[site])

    log_likelihoods = np.random.default_rng(0).normal(size=(4, 2))
    kernel = js.gibbs({"z": js.site_by_site(draw_label, tally_label, [0, 0])}, log_likelihoods)
    draws = js.sample(KEY, kernel, {"z": [0] * 4}, num_chains=3000, num_draws=1, thin=150).draws
    states = enumerate_states([0, 1], 4)
    one_counts = states.sum(axis=1)
    log_prior = special.betaln(one_counts + 0.5, 4.5 - one_counts)
    expected = np.exp(log_prior + log_likelihoods[range(4), states].sum(axis=1))
    assert_frequencies(get_state_indices(draws["z"], [0, 1]), expected)
