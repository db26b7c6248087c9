"""The argument validation and the failures of the blocks that take a log density."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.tracing.partial_evaluation import partially_evaluate
from tests.gibbs_sampling.helpers import apply_first_block, run_sweeps

INF = np.inf


def compute_normal_log_density(x, rest, params):
    return -(x**2).sum() / 2


TARGETS = {
    "gamma": lambda x, data: 2 * jnp.log(x) - x,
    "constant": lambda x, data: 0 * x,
    "masked NaN": lambda x, data: jnp.where(jnp.isnan(data), 0, -((data - x) ** 2)),
    "exponential": lambda x, data: jnp.where(x > 0, -x, -INF),
    "large": lambda x, data: 1e9 * jnp.cos(1e-5 * x),
    "Cauchy": lambda x, data: -jnp.log1p(x * x),
}


def compute_target(x, rest, index):
    """Evaluate one of `TARGETS`. Since `index` is traced, they share one program."""
    return jax.lax.switch(index, list(TARGETS.values()), x, jnp.nan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_block", "target", "low", "start", "message"),
    [
        (js.slice, "gamma", 0, -1.0, "its value -1 is outside its support. Start"),
        (js.slice, "gamma", -INF, 1.0, "was NaN at a proposed point"),
        (js.slice, "exponential", -INF, -1.0, "is -inf at its current value"),
        (js.slice, "large", -INF, 0.0, "is 1e.09, so float32 rounding"),
        (js.metropolis, "gamma", 0, 0.0, "outside its support"),
        (js.metropolis, "gamma", -INF, 1.0, "was NaN at a proposed point"),
        (js.log_concave, "gamma", -INF, -1.0, "is NaN at its current value"),
        (js.log_concave, "constant", -INF, 1.0, "improper"),
        (js.log_concave, "masked NaN", -INF, 1.0, "gradient of its log density is NaN"),
        (js.log_concave, "Cauchy", -INF, 0.0, "not concave"),
    ],
)
def test_invalid_start_or_log_density_fails(make_block, target, low, start, message):
    kernel = js.gibbs({"x": make_block(compute_target, (low, INF))}, list(TARGETS).index(target))
    with pytest.raises(js.SamplingError, match=message):
        apply_first_block(kernel, {"x": start}, chain_count=50)


@pytest.mark.parametrize(
    "make_block", [pytest.param(js.slice, marks=pytest.mark.slow), js.metropolis]
)
def test_dependent_elements_fail_if_elementwise(make_block):
    block = make_block(lambda x, *_: -((x - x.mean() / 2) ** 2) / 2, elementwise=True)
    with pytest.raises(js.SamplingError, match="not independent"):
        apply_first_block(js.gibbs({"x": block}), {"x": [0.0, 1.0]}, chain_count=50)


def compute_constant(x, rest, params):
    return 0 * x


@pytest.mark.slow
@pytest.mark.parametrize("low", [-INF, 0])
def test_slice_of_an_improper_density_fails(low):
    kernel = js.gibbs({"x": js.slice(compute_constant, (low, INF))})
    with pytest.raises(js.SamplingError, match=r"'x' failed: its value diverged.*improper"):
        run_sweeps(kernel, {"x": 0.5}, burn_in=500, chain_count=4)


def test_value_outside_a_dependent_support_has_a_separate_message():
    block = js.metropolis(compute_constant, lambda rest, params: (0, rest["y"]))
    message = r"its value 0\.5 is outside its support, which depends on other"
    with pytest.raises(js.SamplingError, match=message):
        apply_first_block(js.gibbs({"x": block}), {"x": 0.5, "y": 0.25}, chain_count=1)


@pytest.mark.parametrize(
    ("block", "start", "message"),
    [
        (js.slice(compute_constant), [1.0, 1.0], "elementwise=True if"),
        (js.slice(compute_normal_log_density, elementwise=True), [1.0, 1.0], "one value for each"),
        (js.slice(compute_normal_log_density, {"y": "positive"}), 1.0, "support has the keys"),
        (js.slice(compute_normal_log_density, ([0, 0], 9)), 1.0, "support must broadcast"),
    ],
)
def test_mismatched_shapes_or_names_raise(block, start, message):
    with pytest.raises(ValueError, match=message):
        apply_first_block(js.gibbs({"x": block}), {"x": start})


@pytest.mark.parametrize("support", ["unit", (1, 1), (0, None), 3, [(0, 1), (5, 10)]])
def test_invalid_support_raises(support):
    with pytest.raises(ValueError, match="support"):
        js.slice(compute_normal_log_density, support)


def test_log_density_with_another_signature_raises():
    with pytest.raises(TypeError, match="value, rest, params"):
        js.metropolis(lambda x: x)


def test_constant_terms_are_dropped_unless_they_are_factors():
    def compute_log_density(x):
        shifted = x + 2
        return 1e9 - (jnp.exp(shifted) + 5) + shifted - (3 - x * (x + 1))

    residual = partially_evaluate(compute_log_density, jnp.float32(0))
    for x in np.float32([0, 0.5]):
        assert residual(x) == pytest.approx(-np.exp(x + 2) + x + 2 + x * (x + 1))
