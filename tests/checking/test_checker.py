"""`js.check_blocks` passes correct blocks and identifies deliberately incorrect ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY

NUM_DRAWS = 16_384
DATA = np.random.default_rng(0).normal(3.0, 2.0, 146).astype(np.float32)
NORMAL_START = {"mean": 0, "precision": 1}
# The bugs are floats in params, so that all variants share one compiled program.
NO_BUGS = {"rate_as_scale": 0, "variance_as_precision": 0, "extra_shape": 0, "prior": 1}


def sample_mean(key, rest, params):
    precision = DATA.size * rest["precision"] + params["prior"] / 2
    variance = jnp.where(params["variance_as_precision"], precision, 1 / precision)
    return rest["precision"] * DATA.sum() / precision + jnp.sqrt(variance) * js.random.normal(key)


def sample_precision(key, rest, params):
    rate = 1 + jnp.sum((DATA - rest["mean"]) ** 2) / 2
    scale = jnp.where(params["rate_as_scale"], rate, 1 / rate)
    return scale * jax.random.gamma(key, 2 + DATA.size / 2 + params["extra_shape"])


def compute_normal_joint(position, params):
    mean, precision = position["mean"], position["precision"]
    likelihood = DATA.size / 2 * jnp.log(precision) - precision * jnp.sum((DATA - mean) ** 2) / 2
    return likelihood - mean**2 / 4 + jnp.log(precision) - precision


def check_normal(key=KEY, num_draws=4 * NUM_DRAWS, **bugs):
    params = {name: float(value) for name, value in (NO_BUGS | bugs).items()}
    kernel = js.gibbs({"mean": sample_mean, "precision": sample_precision}, params)
    return js.check_blocks(key, kernel, compute_normal_joint, NORMAL_START, num_draws=num_draws)


def make_block_checker(block, log_density, start, num_draws=NUM_DRAWS):
    """Return a function from params to the result for a kernel with the single block "x"."""

    def compute_joint(position, params):
        return jnp.sum(log_density(position["x"], params))

    def check_block(params=None):
        kernel = js.gibbs({"x": block}, params)
        return js.check_blocks(KEY, kernel, compute_joint, {"x": start}, num_draws=num_draws)["x"]

    return check_block


def sample_normal(key, rest, params):
    return params["mean"] + js.random.normal(key)


def compute_scalar_joint(position, params):
    x = position["x"]
    log_density = jax.lax.optimization_barrier(params["added"] - x**2 / 2) - params["subtracted"]
    return jnp.where(x > params["lower"], log_density, -jnp.inf)


def check_scalar(start=1.0, **params):
    """Check a normal block against a standard normal density, with one compiled program."""
    defaults = {"mean": 0.0, "added": 0.0, "subtracted": 0.0, "lower": -100.0}
    kernel = js.gibbs({"x": sample_normal}, defaults | params)
    return js.check_blocks(KEY, kernel, compute_scalar_joint, {"x": start}, num_draws=NUM_DRAWS)


def test_report_of_a_correct_block():
    report = check_scalar()
    assert (report.ok, report.wrong, report.inconclusive) == (True, (), ())
    assert (len(report), report["x"].num_draws) == (1, NUM_DRAWS)
    assert report.check() is report


def test_report_of_an_incorrect_block():
    report = check_scalar(mean=-0.2)
    assert (report.ok, report.wrong, report.inconclusive) == (False, ("x",), ())
    assert "16,384  draws of x are too small" in str(report)
    with pytest.raises(js.SamplingError, match="'x' is wrong"):
        report.check()


def test_draws_outside_the_support_are_wrong():
    assert check_scalar(lower=0.0)["x"].reason.startswith("log_density is -inf or NaN at")


def test_oversized_block_is_inconclusive():
    kernel = js.gibbs({"x": lambda key, *_: js.random.normal(key, (3000,))})
    report = js.check_blocks(KEY, kernel, lambda x, _: -x["x"] @ x["x"] / 2, {"x": np.zeros(3000)})
    assert (report.ok, report.wrong, report.inconclusive) == (False, (), ("x",))
    with pytest.raises(js.SamplingError, match="3,000 elements"):
        report.check()


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ({"key": 0}, TypeError, "JAX key"),
        ({"kernel": js.Ising.lattice(4).gibbs()}, TypeError, "kernel must have blocks"),
        ({"log_density": lambda position: 0.0}, TypeError, r"function of \(position, params\)"),
        ({"log_density": lambda x, _: jnp.zeros(2)}, ValueError, "log_density.* must be"),
        ({"start": {"y": 0.0}}, ValueError, "start must be a dict"),
        ({"num_draws": 10}, ValueError, "num_draws must be from 1,000"),
        ({"false_alarm_rate": 0}, ValueError, "between 0 and 1"),
    ],
)
def test_invalid_arguments_raise(override, error, message):
    arguments = {
        "key": KEY,
        "kernel": js.gibbs({"x": sample_normal}, {"mean": 0.0}),
        "log_density": lambda x, _: -(x["x"] ** 2) / 2,
        "start": {"x": 0.0},
    }
    with pytest.raises(error, match=message):
        js.check_blocks(**arguments | override)


def test_traced_call_raises():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(check_normal)(KEY)


@pytest.mark.slow
def test_log_density_that_is_never_finite_raises():
    with pytest.raises(js.SamplingError, match="NaN or infinite at the start"):
        check_scalar(lower=100.0)


@pytest.mark.slow
def test_skewed_gamma_clamped_at_the_smallest_float():
    def sample_clamped_gamma(key, rest, shape):
        return jnp.maximum(jax.random.gamma(key, shape), jnp.finfo(float).tiny)

    check_block = make_block_checker(
        sample_clamped_gamma, lambda x, _: -0.999 * jnp.log(x) - x, 1.0, num_draws=4 * NUM_DRAWS
    )
    assert check_block(0.001).verdict == "passed"
    assert check_block(1.001).verdict == "wrong"


@pytest.mark.slow
def test_dirichlet_rows():
    alpha = np.array([[0.2, 3.0, 10.0], [5.0, 1.0, 0.5]])
    check_block = make_block_checker(
        lambda key, rest, alpha: jax.random.dirichlet(key, alpha),
        lambda x, _: (alpha - 1) * jnp.log(x),
        np.full((2, 3), 1 / 3),
    )
    assert check_block(alpha).verdict == "passed"
    incorrect_alpha = alpha + np.array([[0, 0, 0], [0, 1, 0]])
    assert check_block(incorrect_alpha).reason == "draws of x[1, 1] are too large"


@pytest.mark.slow
def test_symmetric_matrix():
    def sample_wishart(key, rest, scale):
        factor = js.random.normal(key, (2, 4))
        return scale * factor @ factor.T

    check_block = make_block_checker(
        sample_wishart, lambda x, _: (jnp.linalg.slogdet(x)[1] - jnp.trace(x)) / 2, np.eye(2)
    )
    assert check_block(1.0).verdict == "passed"
    assert check_block(1.2).verdict == "wrong"


@pytest.mark.slow
def test_joint_block_of_discrete_pytrees():
    logits = np.float32([0, 1, -1])

    def sample_block(key, rest, errors):
        keys = jax.random.split(key, 4)
        spin = jnp.where(js.random.bernoulli(keys[0], jax.nn.sigmoid(1 + errors[0])), 1.0, -1.0)
        label = jax.nn.one_hot(jax.random.categorical(keys[1], logits * (1 + errors[1])), 3)
        count = jax.random.poisson(keys[2], 50 + errors[2])
        return {"spin": spin, "label": label}, (count, js.random.bernoulli(keys[3]))

    def compute_joint(position, params):
        a, (count, _) = position["a"], position["b"]
        return a["spin"] / 2 + a["label"] @ logits + jax.scipy.stats.poisson.logpmf(count, 50)

    def check_kernel(*errors):
        start = {"a": {"spin": 1, "label": [1, 0, 0]}, "b": (50, True)}
        kernel = js.gibbs({("a", "b"): sample_block}, np.array(errors, float))
        return js.check_blocks(KEY, kernel, compute_joint, start, num_draws=NUM_DRAWS)

    assert check_kernel(0, 0, 0).ok
    assert check_kernel(0.5, 0, 0).wrong == (("a", "b"),)
    assert "a.label" in str(check_kernel(0, 0.5, 0))
    assert "draws of b.0 are too small" in str(check_kernel(0, 0, -2))


@pytest.mark.slow
def test_block_on_a_sphere_is_inconclusive():
    def sample_direction(key, rest, params):
        x = js.random.normal(key, (3,))
        return x / jnp.linalg.norm(x)

    check_block = make_block_checker(sample_direction, lambda x, _: 0.0, [1.0, 0.0, 0.0])
    assert check_block().verdict == "inconclusive"


@pytest.mark.slow
def test_transition_block():
    def step_metropolis(key, value, rest, params):
        step_size, exponent = params
        proposal_key, acceptance_key = jax.random.split(key)
        proposal = value + step_size * js.random.normal(proposal_key)
        log_ratio = exponent * (value**2 - proposal**2) / 2
        return jnp.where(jnp.log(js.random.uniform(acceptance_key)) < log_ratio, proposal, value)

    check_block = make_block_checker(js.transition(step_metropolis), lambda x, _: -(x**2) / 2, 5.0)
    assert check_block((2.0, 1.0)).verdict == "passed"
    assert check_block((2.0, 2.0)).reason == "draws of x are too concentrated"
    assert "do not mix" in check_block((0.01, 1.0)).reason
    assert check_block((0.0, 1.0)).verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize("make_block", [js.slice, js.metropolis])
def test_adaptive_blocks(make_block):
    block = make_block(lambda x, rest, shape: (shape - 1) * jnp.log(x) - x, support="positive")
    check_block = make_block_checker(block, lambda x, _: 2 * jnp.log(x) - x, 1.0)
    assert check_block(3.0).verdict == "passed"
    assert check_block(4.0).reason == "draws of x are too large"


@pytest.mark.slow
def test_kernel_from_an_energy():
    def compute_energy(spins, coupling):
        return -coupling * jnp.sum(spins * jnp.roll(spins, 1))

    def compute_joint(spins, params):
        return -compute_energy(spins, 0.3)

    def check_kernel(coupling):
        kernel = js.gibbs_from_energy(compute_energy, [-1, 1], coupling)
        return js.check_blocks(KEY, kernel, compute_joint, [1] * 4)

    assert check_kernel(0.3).ok
    assert check_kernel(0.6).wrong == ("x",)


@pytest.mark.slow
@pytest.mark.optimized
class TestOptimized:
    @pytest.mark.parametrize("seed", range(4))
    def test_correct_sampler_passes(self, seed):
        report = check_normal(jax.random.key(seed))
        assert report.ok, report

    @pytest.mark.parametrize(
        ("bug", "block", "direction"),
        [
            ({"rate_as_scale": True}, "precision", "too large"),
            ({"variance_as_precision": True}, "mean", "too spread out"),
            ({"extra_shape": 1}, "precision", "too large"),
            ({"extra_shape": -1}, "precision", "too small"),
            ({"prior": 0}, "mean", "too large"),
        ],
    )
    def test_incorrect_block_is_identified(self, bug, block, direction):
        report = check_normal(**bug)
        assert report.wrong == (block,), report
        assert report[block].reason == f"draws of {block} are {direction}"

    def test_block_that_returns_nan_is_identified(self):
        report = check_normal(extra_shape=-1000)
        assert report.wrong == ("precision",)
        assert "NaN" in report["precision"].reason

    @pytest.mark.parametrize("subtracted", [0.0, 1e7])
    def test_rounding_error_is_inconclusive_and_not_wrong(self, subtracted):
        result = check_scalar(added=1e7, subtracted=subtracted)["x"]
        assert result.verdict == "inconclusive"
        assert "rounding" in result.reason

    def test_missing_prior_of_a_long_vector_is_identified(self):
        data = np.random.default_rng(0).normal(size=200).astype(np.float32)

        def sample_vector(key, rest, prior):
            return data / (1 + prior) + js.random.normal(key, data.shape) / jnp.sqrt(1 + prior)

        check_block = make_block_checker(
            sample_vector, lambda x, _: -((x - data) ** 2 + 0.1 * x**2) / 2, data
        )
        assert check_block(0.1).verdict == "passed"
        assert "x as a whole" in check_block(0.0).reason
