"""Common inputs on which a Gibbs kernel gives correct draws, or an error that names the cause."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax import lax
from jax.tree_util import Partial

import jaxsample as js
from jaxsample.core.truncation import eval_shape_without_truncation
from tests.gibbs_sampling.helpers import apply_first_block, run_sweeps
from tests.helpers import KEY, assert_mean

NOISE = np.random.default_rng(0).normal(size=100)


def call_with_value(function, key, x, rest, params):
    return function(params, x)


def check_in_block(function, params):
    """Evaluate `function(params, x)` in a block whose value is x. Raise if a check fails."""
    block = js.transition(Partial(call_with_value, function))
    apply_first_block(js.gibbs({"x": block}, params), {"x": 0.0}, chain_count=1)


def sum_squared_errors(data, x):
    return jnp.nansum((data["t"] - x) ** 2)


@pytest.mark.parametrize(
    "data",
    [
        1e8 + 10 * NOISE,
        1.7e9 + 100 * NOISE,
        1.7e12 + NOISE,
        47.6 + 1e-5 * NOISE,
        list(1e8 + 10 * NOISE),
        pd.Series(np.append(1e8 + 10 * NOISE[1:], np.nan)),
        pd.DataFrame({"one": 1.0, "x": NOISE, "time": 1.7e9 + 100 * NOISE}),
    ],
)
def test_float64_data_with_unresolved_variation_fails(data):
    with pytest.raises(js.SamplingError, match=r"params\['t'\] has values near .*jax_enable_x64"):
        check_in_block(sum_squared_errors, {"t": data})
    with jax.enable_x64():
        check_in_block(sum_squared_errors, {"t": data})


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.int64, marks=pytest.mark.slow)])
def test_traced_data_with_unresolved_variation_fails(dtype):
    def draw_mean(key, rest, data):
        return data.mean() + js.random.normal(key)

    @jax.jit
    def sample_means(data):
        return js.sample(KEY, js.gibbs({"mean": draw_mean}, data), {"mean": 0.0}, num_draws=3)

    assert sample_means((170 + 8 * NOISE).astype(dtype)).ok
    run = sample_means((1.7e9 + 100 * NOISE).astype(dtype))
    assert np.isnan(run.draws["mean"]).all()
    with pytest.raises(js.SamplingError, match=r"params has values near 1\.7e\+09"):
        run.check()


def test_closure_data_with_unresolved_variation_fails():
    data = 1e8 + 10 * NOISE
    kernel = js.gibbs({"x": js.metropolis(lambda x, *_: -((data - x) ** 2).sum())})
    with pytest.raises(js.SamplingError, match=r"a global or a closure has values near 1e\+08"):
        apply_first_block(kernel, {"x": 1e8})


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        np.random.default_rng(0).normal(170, 8, 10**6),
        np.c_[np.ones(100), 1900 + np.arange(100), 1.7e9 + 86400 * np.arange(100)],
        np.full(3, 1e8 + 0.1),
        np.array([1e-3, np.inf, 1e6]),
    ],
)
def test_well_scaled_data_passes(data):
    check_in_block(lambda data, x: (data - x).min() + data.min(), data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        np.diff(np.arange(0, 1e4, 0.01)),
        np.random.default_rng(0).dirichlet(np.ones(5), 100).astype(np.float32).sum(axis=1),
        50_000 + 0.01 * NOISE,
        738_000 + np.random.default_rng(0).integers(30, size=100_000),
    ],
)
def test_nearly_constant_data_passes_unless_a_variable_is_subtracted(data):
    check_in_block(lambda data, x: (x * data + (data - 738_000.0) / data).sum(), data)


def test_unused_data_is_not_checked():
    check_in_block(lambda data, x: (data[:, 0] - x).sum(), np.c_[NOISE, 1.7e9 + 100 * NOISE])


@pytest.mark.slow
def test_sum_of_a_million_counts_needs_64_bits():
    def draw_rate(key, rest, counts):
        return js.random.gamma(key, 1 + counts.sum()) / counts.size

    counts = np.random.default_rng(0).poisson(5000, 10**6)
    message = r"block 'rate'.*from params has the magnitude (5|4\.9).*int32.*jax_enable_x64"
    with pytest.raises(js.SamplingError, match=message):
        apply_first_block(js.gibbs({"rate": draw_rate}, counts), {"rate": 1.0})
    with jax.enable_x64():
        draws = apply_first_block(js.gibbs({"rate": draw_rate}, counts), {"rate": 1.0})
    assert_mean(draws["rate"], counts.mean())


@pytest.mark.slow
def test_index_array_of_a_million_entries_is_checked():
    def draw_total(groups, key, rest, effects):
        return effects[groups].mean() + effects[-1] + js.random.normal(key)

    def sample_totals(groups):
        kernel = js.gibbs({"x": Partial(draw_total, groups)}, [1.0, 3.0])
        return apply_first_block(kernel, {"x": 0.0})["x"]

    groups = np.arange(10**6) % 2
    assert_mean(sample_totals(groups), 5)
    with pytest.raises(js.SamplingError, match="bound to the function gives the index 7"):
        sample_totals(np.append(groups[1:], 7))


@pytest.mark.slow
def test_invalid_data_frame_entry_names_its_column():
    def compute_log_density(position, data):
        return -((data["y"] - position["a"][data["group"]]) ** 2).sum() / 2

    def sample_effects(group, y):
        data = dict(pd.DataFrame({"group": group, "y": y}))
        kernel = js.gibbs_from_density(compute_log_density, {"a": "real"}, data)
        return run_sweeps(kernel, {"a": [0.0, 0.0]}, burn_in=30, chain_count=500)["a"]

    assert_mean(sample_effects(np.int8([0, 1, 1]), [3.0, 0, 2]), [3, 1])
    for group, y, message in [
        (pd.Categorical(["u", "v", None]).codes, 0.0, r"\['group'\] gives the negative index -1"),
        (np.int8([1, 2, 2]), 0.0, r"\['group'\] gives the index 2.* axis of size 2"),
        (np.int8([0, 1, 1]), [0, np.nan, 0], r"\['y'\] holds NaN"),
    ]:
        with pytest.raises(js.SamplingError, match=f"block 'a' failed: params{message}"):
            sample_effects(group, y)


@pytest.mark.parametrize(
    "call_in_control_flow",
    [
        lambda draw, key: lax.map(draw, jax.random.split(key)).sum(),
        lambda draw, key: lax.while_loop(
            lambda carry: carry[0] < 2,
            lambda carry: (carry[0] + 1, draw(jax.random.fold_in(key, carry[0]))),
            (0, False),
        )[1],
        lambda draw, key: lax.cond(jnp.array(True), draw, lambda key: False, key),
        lambda draw, key: jax.checkpoint(draw)(key),
    ],
    ids=["scan", "while", "cond", "checkpoint"],
)
def test_invalid_variate_parameter_in_control_flow_fails(call_in_control_flow):
    def draw_x(key, rest, p):
        return call_in_control_flow(lambda key: js.random.bernoulli(key, p), key)

    apply_first_block(js.gibbs({"x": draw_x}, 0.5), {"x": 0})
    for p, message in [(1.5, "bernoulli"), (np.nan, ".*NaN")]:
        with pytest.raises(js.SamplingError, match=f"block 'x' failed: {message}"):
            apply_first_block(js.gibbs({"x": draw_x}, p), {"x": 0})


def test_check_in_an_untaken_branch_passes():
    def draw_x(key, rest, p):
        return lax.cond(p < 1, lambda: js.random.bernoulli(key, p), lambda: True)

    assert apply_first_block(js.gibbs({"x": draw_x}, 2.0), {"x": False})["x"].all()


def test_concurrent_dtype_inference_restores_the_warning_filters():
    def trace_with_delay(thread_index):
        def wait_for_other_thread(x):
            barrier.wait()
            time.sleep(0.1 * thread_index)  # The first thread to enter exits first.
            return x

        time.sleep(0.1 * thread_index)
        eval_shape_without_truncation(wait_for_other_thread, 0)

    barrier, filters = threading.Barrier(2, timeout=60), list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(trace_with_delay, range(2)))
    assert warnings.filters == filters


@pytest.mark.slow
def test_invalid_index_in_record_fails():
    kernel = js.gibbs({"x": lambda key, *_: js.random.normal(key, 2)})
    with pytest.raises(js.SamplingError, match=r"record failed: .*gives the index 2"):
        js.sample(KEY, kernel, {"x": [0, 0]}, num_draws=1, record=lambda p: p["x"][np.arange(1, 3)])


@pytest.mark.slow
def test_invalid_index_in_a_tempered_log_density_fails():
    def make_kernel(beta):
        return js.Gaussian.from_precision(0, beta * jnp.eye(2)).gibbs()

    def compute_log_density(x, beta):
        return -beta * (x[np.array([1, 2])] ** 2).sum() / 2

    with pytest.raises(js.SamplingError, match=r"log_density failed: .* gives the index 2"):
        js.sample(KEY, js.tempering(make_kernel, compute_log_density, betas=[1, 0.5]), num_draws=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sample_target",
    [
        lambda log_target: js.rejection.sample(KEY, log_target, js.Uniform(-9, 9), 3.0, 100),
        lambda log_target: js.rejection.adaptive(KEY, log_target, 100),
    ],
    ids=["sample", "adaptive"],
)
def test_invalid_index_in_a_rejection_target_fails(sample_target):
    def compute_log_target(indices, x):
        return -((x - jnp.array([0.0, 1.0])[indices].sum()) ** 2) / 2

    assert sample_target(Partial(compute_log_target, [0, 1])).ok
    with pytest.raises(js.SamplingError, match=r"log_target failed: .* gives the index 2"):
        sample_target(Partial(compute_log_target, [1, 2]))


@pytest.mark.slow
def test_failed_final_check_is_not_saved(tmp_path):
    kernel = js.gibbs_from_energy(lambda spins, _: -2e7 * spins[0] - 0.5 * spins[1], [-1, 1])
    with pytest.raises(js.SamplingError, match="float32 rounding"):
        js.sample(KEY, kernel, [1, 1], num_draws=2, checkpoint=tmp_path)
    with pytest.raises(js.CheckpointError, match="no draws yet"):
        js.load_run(tmp_path)


@pytest.mark.slow
def test_failed_training_names_the_cause():
    def make_kernel(weights):
        return js.gibbs_from_energy(jnp.dot, [0, 1], weights)

    objective = js.contrastive_divergence(make_kernel, jnp.dot)
    with pytest.raises(js.SamplingError, match="<not recorded>, which is not one of its values"):
        js.fit(KEY, objective, optax.sgd(0.1), [[0, 1], [3, 1]], np.zeros(2), num_epochs=2)


@pytest.mark.slow
@pytest.mark.optimized
def test_float_segment_sum_of_a_million_counts_is_accurate():
    rng = np.random.default_rng(0)
    counts, groups = rng.poisson(5000, 10**6) * 1.0, rng.integers(2, size=10**6)

    def compute_totals(key, rest, data):
        return jax.ops.segment_sum(jnp.c_[data[0], -data[0]], data[1], 3)

    kernel = js.gibbs({"x": compute_totals}, (counts, groups))
    totals = js.sample(KEY, kernel, {"x": np.zeros((3, 2))}, num_draws=1).draws["x"]
    expected = np.outer(np.bincount(groups, counts, 3), [1, -1])
    np.testing.assert_allclose(np.asarray(totals)[0, 0], expected, rtol=1e-6)
