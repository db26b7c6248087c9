"""`js.rejection.adaptive`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

import jaxsample as js
from tests.helpers import KEY, assert_ks_test_passes

SIZE = 20_000
# The branches of one `lax.switch`, so that one program is compiled for all of them.
FAMILIES = {
    "power": lambda x, location, scale, power: -(jnp.abs((x - location) / scale) ** power),
    "gamma": lambda x, a, *_: (a - 1) * jnp.log(x) - x,
    "linear": lambda x, low, high, slope: jnp.where(
        (x > low) & (x < high), slope * (x - high), -jnp.inf
    ),
    "mixture": lambda x, distance, *_: jnp.logaddexp(-(x**2) / 2, -((x - distance) ** 2) / 2),
    "Student-t": lambda x, *_: -8 * jnp.log1p(x**2 / 15),
    "gap": lambda x, *_: jnp.where(abs(x - 0.7) < 0.02, -jnp.inf, -x * x / 2),
    "NaN": lambda x, *_: jnp.log(x - 2),
    "large": lambda x, *_: (4e7 - x * x) / 2,
    "+inf": lambda x, *_: jnp.where(abs(x) < 0.5, jnp.inf, -x * x),
    "NaN gradient": lambda x, *_: -jnp.sqrt(x * x),
}


def evaluate_family(index, parameters, x):
    return jax.lax.switch(index, list(FAMILIES.values()), x, *parameters)


def make_target(name, *parameters):
    padded = np.float32([*parameters, 0, 0, 0][:3])
    return Partial(evaluate_family, np.int32(list(FAMILIES).index(name)), padded)


def log_gamma(a, x):
    return (a - 1) * jnp.log(x) - x


def assert_draws_follow(log_target, support, reference):
    for seed in range(3):
        result = js.rejection.adaptive(jax.random.key(seed), log_target, SIZE, support=support)
        assert_ks_test_passes(result.draws, reference.cdf)
        assert 0.95 < float(result.acceptance_rate) <= 1


@pytest.mark.parametrize(
    ("target", "support", "reference"),
    [
        *[
            (("power", location, scale, power), "real", stats.gennorm(power, location, scale))
            for location, scale, power in [
                (0, 1, 2),
                (1e3, 0.02, 2),
                (-1e7, 1e6, 2),
                (0, 1e-8, 2),
                (3, 1, 1),
                (0.1, 1, 20),
            ]
        ],
        *[(("gamma", a), "positive", stats.gamma(a)) for a in (1.0, 1.01, 2.5, 1e3)],
        (("power", 0, 1, 2), (-1e20, 1e20), stats.gennorm(2)),
        (("linear", -1, 1, 0), "real", stats.uniform(-1, 2)),
        (("linear", -9, 9, 0), (2, 5), stats.uniform(2, 3)),
        (("linear", -np.inf, 50, 30), "real", stats.weibull_max(1, 50, 1 / 30)),
    ],
)
def test_draws_follow_the_target(target, support, reference):
    assert_draws_follow(make_target(*target), support, reference)


@pytest.mark.parametrize(
    ("target", "support", "message"),
    [
        (("gamma", 0.9), "positive", "not concave"),
        (("mixture", 2.5), "real", "not concave"),
        (("mixture", 30), "real", "not concave"),
        (("Student-t",), "real", "not concave"),
        (("gap",), "real", "not concave"),
        (("linear", 1, 2, 0), "real", "-inf at the start"),
        (("linear", -np.inf, 1, 0), "real", "not integrable"),
        (("NaN",), "positive", "NaN at x = 1"),
        (("gamma", 1e7), "positive", "float32 rounding"),
        (("large",), "real", r"log_target is 2e\+07, so float32 rounding"),
        (("+inf",), "real", r"\+inf at x = 0"),
        (("NaN gradient",), "real", "gradient of log_target is not finite at x = 0"),
        (("gamma", 2), (1, 0), "low < high"),
        (("gamma", 2), ([0, 0], 1), "must be scalars"),
        (("gamma", 2), "unit", "support must be"),
    ],
)
def test_invalid_target_or_support_raises(target, support, message):
    with pytest.raises(ValueError, match=message):
        js.rejection.adaptive(KEY, make_target(*target), SIZE, support=support)


@pytest.mark.slow
def test_under_jit_and_vmap_only_invalid_entries_are_nan():
    def sample_gamma(a):
        return js.rejection.adaptive(KEY, Partial(log_gamma, a), 300, support="positive")

    result = jax.device_get(jax.jit(jax.vmap(sample_gamma))(np.float32([3, 0.5, np.nan])))
    assert result.ok.tolist() == [True, False, False]
    assert_ks_test_passes(result.draws[0], stats.gamma(3).cdf)
    assert np.isnan(result.draws[1:]).all()
    with pytest.raises(js.SamplingError, match="not concave"):
        result.check()
    with pytest.raises(js.SamplingError, match=r"bound to the function \w+ NaN"):
        jax.tree.map(lambda leaf: leaf[2], result).check()
    with pytest.raises(TypeError, match="score-function"):
        jax.eval_shape(jax.grad(lambda a: sample_gamma(a).draws.mean()), 3.0)


@pytest.mark.slow
def test_cancellation_in_the_target_raises():
    counts = np.random.default_rng(0).poisson(1e4, 50).astype(float)

    def compute_log_likelihood(rate):
        return jax.scipy.stats.poisson.logpmf(counts, rate).sum()

    with pytest.raises(js.SamplingError, match=r"terms.*float32 rounding"):
        js.rejection.adaptive(KEY, compute_log_likelihood, SIZE, support=(9e3, 11e3))


@pytest.mark.slow
def test_float64(float64):
    result = js.rejection.adaptive(KEY, Partial(log_gamma, 1e9), SIZE, support="positive")
    assert_ks_test_passes(result.draws, stats.norm(1e9, 1e9**0.5).cdf)


@pytest.mark.slow
@pytest.mark.optimized
def test_moderate_cancellation_is_within_the_tolerance():
    log_target = Partial(jax.scipy.stats.gamma.logpdf, a=5e3)
    assert_draws_follow(log_target, "positive", stats.gamma(5e3))


@pytest.mark.slow
@pytest.mark.optimized
def test_several_batches_from_a_distant_start():
    draws = np.asarray(
        js.rejection.adaptive(KEY, lambda x: -x - jnp.exp(-x), 600_001, start=-60).draws
    )
    assert draws.shape == (600_001,)
    assert_ks_test_passes(draws, stats.gumbel_r.cdf)
    assert not np.array_equal(draws[:1000], draws[200_001:201_001])
