"""The Gibbs kernel: update order, PRNG streams, dtypes, argument validation and failures."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from jaxsample.experiments import VARIANCE, x_given_rest, y_given_rest
from tests.gibbs_sampling.helpers import apply_first_block, run_sweeps
from tests.helpers import (
    KEY,
    START,
    assert_frequencies,
    assert_ks_test_passes,
    assert_mean,
    assert_trees_equal,
    make_bivariate_kernel,
)


def draw_normal(key, rest, params):
    return js.random.normal(key)


def sample_blocks(blocks, start, params=None, **options):
    return js.sample(KEY, js.gibbs(blocks, params), start, **{"num_draws": 3} | options)


def infer_variables(blocks, start):
    """Return the shapes and dtypes of the variables, without compiling."""
    starts = {name: np.array([value]) for name, value in start.items()}
    return jax.eval_shape(js.gibbs(blocks).init, starts).variables


def test_blocks_run_in_insertion_order_and_read_the_latest_values():
    blocks = {"z": lambda _, rest, p: rest["a"] + 1, "a": lambda _, rest, p: rest["z"] * 2}
    draws = jax.device_get(sample_blocks(blocks, {"a": 1, "z": 0}).draws)
    assert draws["z"][0].tolist() == [2, 5, 11]
    assert draws["a"][0].tolist() == [4, 10, 22]


def test_blocks_sweeps_and_chains_have_independent_streams():
    blocks = {"a": draw_normal, "b": draw_normal}
    draws = sample_blocks(blocks, {"a": 0, "b": 0}, num_chains=60_000, burn_in=1).draws
    chain_pairs = np.concatenate([draws["a"], draws["b"]], axis=1).reshape(-1, 12)
    assert_mean(chain_pairs[:, None] * chain_pairs[..., None], np.eye(12))


@pytest.mark.slow
def test_conditional_may_use_jax_random_and_return_a_pytree():
    def draw_tree(key, rest, params):
        gamma_key, normal_key = jax.random.split(key)
        normals = [jax.random.normal(normal_key), js.random.normal(key)]
        return {"gamma": jax.random.gamma(gamma_key, 2.5), "pair": normals}

    start = {"v": {"gamma": 1, "pair": [np.zeros(()), np.zeros(())]}}
    draws = jax.device_get(sample_blocks({"v": draw_tree}, start, num_chains=5000).draws["v"])
    assert_ks_test_passes(draws["gamma"], stats.gamma(2.5).cdf)
    assert_ks_test_passes(sum(draws["pair"]), stats.norm(0, 2**0.5).cdf)


@pytest.mark.parametrize(
    "pack_pair", [tuple, list, jnp.stack, lambda pair: {"y": pair[1], "x": pair[0]}]
)
def test_joint_block_accepts_each_result_container(pack_pair):
    def compute_pair(key, rest, params):
        assert list(rest) == ["z"]
        return pack_pair([rest["z"] + 1, rest["z"] + 2])

    kernel = js.gibbs({("x", "y"): compute_pair, "z": draw_normal})
    result = apply_first_block(kernel, {"x": 0, "y": 0, "z": 3}, chain_count=1)
    assert (result["x"].item(), result["y"].item()) == (4, 5)


def test_random_scan_order_is_uniform_and_independent_between_sweeps():
    def increment_maximum(key, rest, params):
        return jnp.maximum(*rest.values()) + 1

    kernel = js.gibbs(dict.fromkeys("abc", increment_maximum), scan="random")
    draws = js.sample(KEY, kernel, dict.fromkeys("abc", 0), num_chains=20_000, num_draws=2).draws
    orders = np.stack([draws[name] for name in "abc"], axis=-1).argsort(axis=-1)
    indices = (orders[:, :, None] == list(itertools.permutations(range(3)))).all(-1).argmax(-1)
    assert_frequencies(6 * indices[:, 0] + indices[:, 1], np.ones(36))


@pytest.mark.slow
def test_integer_start_gives_the_draws_of_a_float_start():
    kernel = make_bivariate_kernel()
    expected = js.sample(KEY, kernel, START, num_draws=3).draws
    actual = js.sample(KEY, kernel, {"x": 10, "y": np.int64(-10)}, num_draws=3).draws
    assert_trees_equal(actual, expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "update",
    [
        lambda key, x, rest, _: x.at[rest["i"]].set(js.random.normal(key)),
        lambda key, x, rest, _: jax.lax.cond(rest["i"] > 0, lambda: x + 0.5, lambda: x),
        lambda key, x, rest, _: x**-1,
    ],
)
def test_integer_start_is_cast_if_a_transition_needs_floats(update):
    blocks = {"x": js.transition(update), "i": lambda *_: 1}
    variables = infer_variables(blocks, {"x": [2, 2], "i": 1})
    assert (variables["x"].dtype, variables["i"].dtype) == (np.float32, np.int32)


def test_float_dtype_propagates_to_every_dependent_variable():
    blocks = {"a": lambda _, r, p: r["b"], "b": lambda _, r, p: r["c"], "c": draw_normal}
    variables = infer_variables(blocks, dict.fromkeys("abc", 0))
    assert [leaf.dtype for leaf in variables.values()] == [np.float32] * 3


def test_alternating_dtypes_raise():
    def toggle_dtype(key, x, rest, params):
        return x.astype(float if x.dtype == jnp.int32 else int)

    with pytest.raises(TypeError, match="dtypes of the variables do not converge"):
        infer_variables({"x": js.transition(toggle_dtype)}, {"x": 0})


def test_start_is_never_truncated():
    blocks = {"b": lambda _, r, p: r["k"] * 1.0, "k": lambda *_: 1}
    with pytest.raises(js.SamplingError, match=r"start of 'k' holds 0\.5, which does not fit"):
        sample_blocks(blocks, {"b": 0, "k": 0.5})


def test_params_may_hold_keys_functions_and_strings():
    def compute_x(key, rest, params):
        assert params["mode"] == "on"
        return params["link"](params["shift"]) + jax.random.uniform(params["key"])

    params = {"link": jnp.exp, "shift": 1, "mode": "on", "key": KEY}
    draws = sample_blocks({"x": compute_x}, {"x": 0}, params).draws
    np.testing.assert_allclose(draws["x"], np.e + float(jax.random.uniform(KEY)), rtol=1e-6)


@pytest.mark.parametrize(
    "conditional", [lambda _, rest, p: rest["x"], lambda _, rest, p: rest.get("x", 0.0)]
)
def test_conditional_that_reads_its_variable_raises(conditional):
    with pytest.raises(ValueError, match=r"(?s)variable being drawn.*js\.transition"):
        sample_blocks({"x": conditional, "y": draw_normal}, START)


NORMAL = {"x": draw_normal}


@pytest.mark.parametrize(
    ("blocks", "start", "error", "message"),
    [
        ({"x": lambda _, r, p: r["z"], "y": draw_normal}, START, KeyError, "no variable 'z'"),
        (NORMAL | {"y": draw_normal}, {"x": 0}, ValueError, r"\['x', 'y'\], but got \['x'\]"),
        (NORMAL, START, ValueError, "belong in params"),
        (NORMAL, [0.0], ValueError, "must be a dict"),
        (NORMAL, None, ValueError, "no default start"),
        (NORMAL, {"x": np.zeros(4)}, ValueError, r"'x' returned float32\[\].*per_chain"),
        (NORMAL, {"x": KEY}, TypeError, "cannot hold JAX keys"),
        (NORMAL, {"x": "zero"}, TypeError, "start must be numeric"),
        ({"x": lambda key, rest: 0.0}, {"x": 0}, TypeError, r"\(key, rest, params\)"),
        ({"x": lambda key, rest, params: None}, {"x": 0}, TypeError, "returned None"),
        ({"x": 3.0}, {"x": 0}, TypeError, "conditional of 'x' must be a function"),
        ({("x", "x"): draw_normal}, {"x": 0}, ValueError, "duplicate variable name"),
        ({("x", "y"): draw_normal}, START, ValueError, "shapes must match"),
        ({0: draw_normal}, {0: 0}, TypeError, "must be a string or a tuple of strings"),
        ([draw_normal], {"x": 0}, TypeError, "must be a dict"),
    ],
)
def test_invalid_blocks_or_start_raise(blocks, start, error, message):
    with pytest.raises(error, match=message):
        sample_blocks(blocks, start)


def test_unknown_scan_raises():
    with pytest.raises(ValueError, match="'systematic' or 'random'"):
        make_bivariate_kernel(scan="shuffled")


def test_exception_in_a_block_gets_a_note_with_the_block_name():
    with pytest.raises(ZeroDivisionError, match="in the block 'y'"):
        sample_blocks({"x": x_given_rest, "y": lambda *_: 1 / 0}, START, 0.8)


def test_each_cause_has_a_distinct_status_code():
    def draw_x(key, value, rest, params):
        return js.random.gamma(key, value[0]) / value[1] + value[value[2].astype(int)] + 0 * value

    start = js.per_chain({"x": [[1, 1, 0], [-1, 1, 0], [1, 0, 0], [1, 1, 3], [1, np.nan, 0]]})
    kernel = js.gibbs({"x": js.transition(draw_x)})
    run = jax.jit(lambda: js.sample(KEY, kernel, start, num_draws=1))()
    codes = run.state.status.tolist()
    assert codes[0] == 0
    causes = "gamma", "returned NaN or an infinity", "out of bounds", "start holds NaN"
    for code, cause in zip(codes[1:], causes, strict=True):
        assert [x for x in causes if x in run.failures[code - 1]] == [cause]


def sample_with_rare_failure(key, conditional):
    kernel = js.gibbs({"x": draw_normal, "y": conditional})
    return js.sample(key, kernel, {"x": 0, "y": 0}, num_chains=100, num_draws=2, burn_in=100)


def compute_log_margin(key, rest, params):
    return jnp.log(2.5 - rest["x"])


@pytest.mark.slow
def test_transient_failure_in_burn_in_is_reported_by_every_accessor():
    with pytest.raises(
        js.SamplingError, match=r"of 100 chains failed.*'y' failed: it returned NaN"
    ):
        sample_with_rare_failure(KEY, compute_log_margin)
    run = jax.jit(sample_with_rare_failure, static_argnums=1)(KEY, compute_log_margin)
    has_failed = np.asarray(run.state.status) != 0
    assert not run.ok
    assert 0 < has_failed.sum() < 100
    np.testing.assert_array_equal(np.isnan(run.draws["x"])[:, -1], has_failed)
    for method in (run.check, run.summary, run.discard(1).check):
        with pytest.raises(js.SamplingError, match="block 'y'"):
            method()
    with pytest.raises(js.SamplingError, match="already failed"):
        js.sample(KEY, js.gibbs({"x": draw_normal, "y": draw_normal}), run.state, num_draws=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conditional", "variate"),
    [
        (lambda k, r, _: js.random.categorical(k, jnp.log(2.5 - r["x"])[None]) > 0, "categorical"),
        (lambda k, r, _: jax.checkpoint(js.random.bernoulli)(k, abs(r["x"]) / 2.7), "bernoulli"),
    ],
)
def test_transient_failure_is_reported_for_a_boolean_result(conditional, variate):
    with pytest.raises(js.SamplingError, match=f"of 100 chains failed.*'y' failed: {variate}"):
        sample_with_rare_failure(KEY, conditional)


@pytest.mark.slow
def test_jax_checkpoint_in_a_block_is_preserved():
    def draw_x(key, rest, mean):
        return jax.checkpoint(jnp.sin)(mean) + js.random.normal(key)

    def estimate_mean(mean):
        kernel = js.gibbs({"x": draw_x}, mean, pathwise=True)
        return js.sample(KEY, kernel, {"x": 0.0}, num_draws=2).draws["x"].mean()

    assert "remat" in str(jax.make_jaxpr(estimate_mean)(1.0))
    assert jax.jit(jax.grad(estimate_mean))(1.0) == pytest.approx(np.cos(1))


@pytest.mark.slow
@pytest.mark.optimized
def test_conjugate_model_matches_its_posterior():
    data = np.random.default_rng(0).normal(3, 2, 12)

    def draw_mu(key, rest, y):
        return y.mean() + js.random.normal(key) / jnp.sqrt(len(y) * rest["tau"])

    def draw_tau(key, rest, y):
        return js.random.gamma(key, len(y) / 2) / (0.5 * jnp.sum((y - rest["mu"]) ** 2))

    kernel = js.gibbs({"mu": draw_mu, "tau": draw_tau}, list(data))
    draws = run_sweeps(kernel, {"mu": 0.0, "tau": 1.0}, burn_in=12, chain_count=9000)
    assert_ks_test_passes(draws["mu"], stats.t(11, data.mean(), stats.sem(data)).cdf)
    assert_ks_test_passes(draws["tau"], stats.gamma(5.5, scale=2 / (12 * data.var())).cdf)


@pytest.mark.slow
@pytest.mark.optimized
def test_random_scan_with_a_transition_preserves_the_distribution():
    def update_x(key, x, rest, coupling):
        proposal_key, acceptance_key = jax.random.split(key)
        proposal, mean = x + 2 * js.random.normal(proposal_key), coupling * rest["y"]
        log_ratio = 0.5 * ((x - mean) ** 2 - (proposal - mean) ** 2)
        return jnp.where(-js.random.exponential(acceptance_key) < log_ratio, proposal, x)

    kernel = js.gibbs({"x": js.transition(update_x), "y": y_given_rest}, 0.8, scan="random")
    draws = run_sweeps(kernel, START, burn_in=300, chain_count=20_000)
    assert_ks_test_passes(draws["x"], stats.norm(0, VARIANCE**0.5).cdf)
    assert_mean(draws["x"] * draws["y"], 0.8 * VARIANCE)
