"""`js.rejection.masked` and `js.rejection.sample`."""

import functools
import math
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.tree_util import Partial
from scipy import stats

import jaxsample as js
from jaxsample.numerics.compaction import append_accepted
from tests.helpers import KEY, assert_ks_test_passes, assert_mean, assert_trees_equal

SIZE = 20_000
LOG_WIDTH = math.log(20)
# The branches of one `lax.switch`, so that each sampler compiles one program for all of them.
TARGETS = {
    "normal": lambda x: -x * x / 2,
    "NaN": lambda x: jnp.where(x > 9.9, jnp.nan, 0.0),
    "+inf": lambda x: jnp.where(x > 9.9, jnp.inf, 0.0),
    "-inf": lambda x: jnp.full_like(x, -jnp.inf),
    "large": lambda x: 2e7 - x * x / 2,
    "very negative": lambda x: -1e9 - x * x / 2,
    "very negative tail": lambda x: jnp.where(x > 9, 0.0, -1e30),
}


def evaluate_target(index, location, x):
    return jax.lax.switch(index, list(TARGETS.values()), x - location)


def make_target(name="normal", location=0.0):
    return Partial(evaluate_target, np.int32(list(TARGETS).index(name)), np.float32(location))


def log_normal(x):
    return -jnp.sum(x * x) / 2


@pytest.fixture(params=[js.rejection.masked, js.rejection.sample])
def sampler(request):
    return request.param


@pytest.fixture(scope="module")
def box():
    return js.Uniform(-10, 10)


@functools.partial(jax.jit, static_argnums=0)
def sample_batched(sampler, keys, log_targets, log_bounds):
    def sample_one(key, log_target, log_bound):
        return sampler(key, log_target, js.Uniform(-10, 10), log_bound, SIZE)

    return jax.vmap(sample_one)(keys, log_targets, log_bounds)


def sample_pair(sampler, name, log_bound):
    """Run a valid N(-2, 1) target and the named one under `jit` and `vmap`."""
    targets = jax.tree.map(lambda *x: np.stack(x), make_target(location=-2), make_target(name))
    keys = jax.random.split(KEY)
    return sample_batched(sampler, keys, targets, np.float32([LOG_WIDTH, log_bound]))


def index_result(batch, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], batch)


def get_draws(result):
    is_masked = isinstance(result, js.rejection.Masked)
    return jax.device_get(result.accepted() if is_masked else result.check().draws)


def has_sentinels(result):
    if isinstance(result, js.rejection.Masked):
        return not result.ok and not result.mask.any() and np.isnan(result.log_normalizer)
    return not result.ok and np.isnan(result.draws).all()


def assert_independent_standard_normal(result, log_bound):
    draws = get_draws(result)
    assert_ks_test_passes(draws, stats.norm.cdf)
    assert_mean(draws[1:] * draws[:-1], 0)
    assert len(np.unique(draws)) > 0.99 * len(draws)
    expected_rate = math.sqrt(2 * math.pi) / math.exp(log_bound)
    assert float(result.acceptance_rate) == pytest.approx(expected_rate, abs=5 * 0.5 / SIZE**0.5)


def test_uniform_envelope_gives_the_target(sampler, box):
    result = sampler(KEY, make_target(), box, LOG_WIDTH, SIZE)
    assert_independent_standard_normal(result, LOG_WIDTH)
    assert "acceptance_rate=0.1" in repr(result)


def test_normalizer_matches_the_gaussian_integral(box):
    result = js.rejection.masked(KEY, make_target(), box, LOG_WIDTH, SIZE)
    normalizer, error = float(result.normalizer), float(result.normalizer_error)
    assert abs(normalizer - math.sqrt(2 * math.pi)) < 5 * error
    assert error == pytest.approx(20 * math.sqrt(0.1253 * 0.8747 / SIZE), rel=0.05)


def test_large_magnitudes_where_the_target_is_negligible_are_allowed(sampler, box):
    result = sampler(KEY, make_target("very negative tail"), box, LOG_WIDTH, SIZE)
    assert_ks_test_passes(get_draws(result), stats.uniform(9, 1).cdf)


@pytest.mark.parametrize("deficit", [1.0, 1e-3])
def test_low_bound_reports_the_required_bound(sampler, box, deficit):
    with pytest.raises(js.SamplingError, match="envelope is below the target") as error:
        sampler(KEY, make_target(), box, LOG_WIDTH - deficit, SIZE)
    required = float(re.search(r"at least (\d\.\d+)", str(error.value))[1])
    assert required == pytest.approx(LOG_WIDTH, abs=1e-5)


FAILURES = [
    ("normal", LOG_WIDTH - 1e-3, "envelope is below"),
    ("NaN", 3.0, "log_target is NaN"),
    ("+inf", 3.0, r"log_target is \+inf"),
    ("large", 2e7 + 4, r"log_target is 2e\+07, so float32 rounding"),
    ("large", 2e7, "float32 rounding"),
    ("normal", np.inf, "log_bound must be finite"),
    ("normal", -np.inf, "log_bound must be finite"),
    ("normal", np.nan, "log_bound must be finite"),
]


@pytest.mark.parametrize(("name", "log_bound", "message"), FAILURES)
def test_invalid_values_raise(sampler, box, name, log_bound, message):
    with pytest.raises(js.SamplingError, match=message):
        sampler(KEY, make_target(name), box, log_bound, SIZE)


@pytest.mark.parametrize(
    ("name", "log_bound"), [("-inf", 3.0), ("very negative", 3.0), ("normal", 1000.0)]
)
def test_masked_raises_if_no_point_is_accepted(box, name, log_bound):
    with pytest.raises(js.SamplingError, match=r"None of the 20,000 proposals.*far too high"):
        js.rejection.masked(KEY, make_target(name), box, log_bound, SIZE)


def test_invalid_arguments_raise(sampler, box):
    with pytest.raises(ValueError, match=r"to_event\(1\)"):
        sampler(KEY, jnp.sum, dist.Normal(np.zeros(3)), 0, 10)
    with pytest.raises(ValueError, match=r"log_target\(x\) must be"):
        sampler(KEY, lambda x: jnp.stack([x, x]), box, 0, 10)
    with pytest.raises(TypeError, match="proposal must have"):
        sampler(KEY, log_normal, stats.norm(), 0, 10)
    with pytest.raises(ValueError, match="log_bound must be a scalar"):
        sampler(KEY, log_normal, box, [0, 1], 10)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.integers(0, 2**32 - 1), st.floats(0, 1), st.integers(0, 99))
def test_compaction_takes_each_accepted_point_at_most_once(seed, rate, offset):
    is_accepted = np.random.default_rng(seed).random(256) < rate
    result = jax.jit(append_accepted)(-np.ones(100), offset, np.arange(256.0), is_accepted)
    buffer, count = jax.device_get(result)
    appended = buffer[offset : offset + count].astype(int)
    assert count == is_accepted.sum()
    assert (buffer[:offset] == -1).all()
    assert len(set(appended)) == len(appended)
    assert set(appended) <= set(np.flatnonzero(is_accepted))


@pytest.mark.slow
def test_vmap_matches_the_eager_call(sampler, box):
    batch = sample_pair(sampler, "normal", LOG_WIDTH)
    eager = sampler(jax.random.split(KEY)[1], make_target(), box, LOG_WIDTH, SIZE)
    assert_ks_test_passes(get_draws(index_result(batch, 0)), stats.norm(-2).cdf)
    np.testing.assert_allclose(get_draws(index_result(batch, 1)), get_draws(eager), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "log_bound", "message"), [FAILURES[i] for i in (0, 1, 3, 7)])
def test_under_jit_only_the_invalid_entry_has_sentinels(sampler, name, log_bound, message):
    batch = sample_pair(sampler, name, log_bound)
    assert index_result(batch, 0).ok
    assert has_sentinels(index_result(batch, 1))
    with pytest.raises(js.SamplingError, match=message):
        batch.check()


@pytest.mark.slow
def test_accepted_rejects_a_batched_result():
    with pytest.raises(ValueError, match="unbatched result"):
        sample_pair(js.rejection.masked, "normal", LOG_WIDTH).accepted()


@pytest.mark.slow
def test_log_normalizer_error_is_calibrated(box):
    def sample_one(key):
        return js.rejection.masked(key, lambda x: 500 - x**2 / 2, box, 500 + LOG_WIDTH, 4000)

    result = jax.device_get(jax.jit(jax.vmap(sample_one))(jax.random.split(KEY, 500)))
    errors = result.log_normalizer - 500 - math.log(2 * math.pi) / 2
    assert_ks_test_passes(errors / result.log_normalizer_error, stats.norm.cdf)


@pytest.mark.slow
def test_numpyro_target_keeps_its_support():
    target, proposal = (
        family(scale=np.ones(1)).to_event(1) for family in (dist.HalfNormal, dist.Normal)
    )
    result = js.rejection.masked(KEY, target.log_prob, proposal, 1, SIZE)
    assert_ks_test_passes(get_draws(result), stats.halfnorm.cdf)


@pytest.mark.slow
def test_numpyro_proposal_with_matrix_points():
    proposal = dist.Normal(np.zeros((2, 5)), 1.1).to_event(2)
    log_bound = 10 * math.log(1.1 * math.sqrt(2 * math.pi))
    draws = get_draws(js.rejection.sample(KEY, log_normal, proposal, log_bound, SIZE))
    assert draws.shape == (SIZE, 2, 5)
    assert_ks_test_passes((draws**2).sum(axis=(1, 2)), stats.chi2(10).cdf)


@pytest.mark.slow
def test_user_defined_proposal_with_pytree_points(sampler):
    class PairProposal:
        def sample(self, key, shape):
            first, second = jax.random.split(key)
            k = js.random.uniform(second, shape) < 0.5
            return {"u": js.random.uniform(first, shape), "k": k.astype(jnp.int32)}

        def log_prob(self, x):
            return math.log(0.5)

    result = sampler(KEY, lambda x: x["k"] * jnp.log(x["u"]), PairProposal(), math.log(2), SIZE)
    draws = get_draws(result)
    assert_mean(draws["k"], 1 / 3)
    assert_ks_test_passes(draws["u"][draws["k"] == 1], stats.beta(2, 1).cdf)


@pytest.mark.slow
@pytest.mark.parametrize("num_draws", [1, 300_001])
def test_sample_returns_exactly_num_draws(box, num_draws):
    result = js.rejection.sample(KEY, lambda x: jnp.where(x > 5, 0, -jnp.inf), box, 3, num_draws)
    draws = get_draws(result)
    assert draws.shape == (num_draws,)
    assert (draws > 5).all()
    assert_ks_test_passes(draws, stats.uniform(5, 5).cdf)


@pytest.mark.slow
def test_float64(float64):
    draws = get_draws(js.rejection.sample(KEY, log_normal, js.Uniform(-10, 10), LOG_WIDTH, SIZE))
    assert draws.dtype == np.float64
    assert_ks_test_passes(draws, stats.norm.cdf)


@pytest.mark.slow
def test_cancellation_in_the_target_raises(box):
    def log_target(x):
        return 2e7 - ((x + 1e4) ** 2 - 1e8 - 2e4 * x + 4e7) / 2

    with pytest.raises(js.SamplingError, match=r"terms.*float32 round"):
        js.rejection.masked(KEY, log_target, box, 8.0, 2000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log_prob", "message"),
    [(np.nan, "proposal.log_prob is NaN"), (2e7, r"proposal.log_prob is 2e\+07, so float32")],
)
def test_invalid_proposal_density_raises(box, log_prob, message):
    proposal = types.SimpleNamespace(sample=box.sample, log_prob=lambda x: log_prob)
    with pytest.raises(js.SamplingError, match=message):
        js.rejection.masked(KEY, log_normal, proposal, -2e7, 100)


@pytest.mark.slow
def test_exhausted_max_proposals_reports_the_required_count(box):
    with pytest.raises(js.SamplingError, match=r"about [78]\d{4} proposals"):
        js.rejection.sample(KEY, log_normal, box, LOG_WIDTH, 10**4, max_proposals=2e4)
    with pytest.raises(js.SamplingError, match="None of the 20,000 proposals"):
        js.rejection.sample(KEY, log_normal, box, 1000.0, 10**4, max_proposals=2e4)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators_without_callbacks(sampler, box, platform):
    function = jax.jit(lambda key: sampler(key, make_target(), box, LOG_WIDTH, SIZE))
    assert "callback" not in function.trace(KEY).lower(lowering_platforms=(platform,)).as_text()


def sample_under_gaussian(sampler, variance, log_bound, location=0.0):
    target, proposal = (js.Gaussian.from_covariance(location, x) for x in (1.0, variance))
    return sampler(KEY, target.log_prob, proposal, log_bound, SIZE)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("variance", [1.0, 4.0])
def test_tight_gaussian_envelope_gives_the_target(sampler, variance):
    result = sample_under_gaussian(sampler, variance, math.log(variance) / 2)
    assert_independent_standard_normal(result, math.log(2 * math.pi * variance) / 2)


@pytest.mark.slow
@pytest.mark.optimized
def test_proposal_with_lighter_tails_raises(sampler):
    with pytest.raises(js.SamplingError, match="envelope is below"):
        sample_under_gaussian(sampler, 0.5, 1.0)


@pytest.mark.slow
@pytest.mark.optimized
def test_new_parameter_values_do_not_recompile(sampler, caplog):
    first = sample_under_gaussian(sampler, 4.0, 1.0)
    with jax.log_compiles():
        shifted = sample_under_gaussian(sampler, 3.0, 2.0, location=1.0)
    assert not caplog.records
    assert_ks_test_passes(get_draws(shifted), stats.norm(1).cdf)
    assert_trees_equal(sample_under_gaussian(sampler, 4.0, 1.0), first)


@pytest.mark.slow
@pytest.mark.optimized
def test_bound_that_is_tight_up_to_rounding_is_accepted():
    """The target and the proposal compute the same density with different formulas."""
    log_bound = math.log(2 * math.pi) / 2
    result = js.rejection.masked(KEY, log_normal, dist.Normal(0.0, 1.0), log_bound, SIZE)
    assert_independent_standard_normal(result, log_bound)
