"""Validation, batching and dtypes of the parameterized families, with one program for each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from jaxsample.tracing.check_collection import collect_checks
from tests.helpers import KEY, assert_mean, assert_trees_close

SIZE = 500  # Too few lanes for compaction, which takes longer to compile.
INF = np.inf

# Valid parameters, their exact mean, and invalid parameters.
FAMILIES = {
    "gamma": ((0.7,), 0.7, [(0,), (-1,), (2e30,)]),
    "loggamma": ((0.7,), stats.loggamma(0.7).mean(), [(0,)]),
    "inverse_gamma": ((6.0,), 0.2, [(0,)]),
    "chisquare": ((3.0,), 3, [(0,)]),
    "t": ((6.0,), 0, [(0,), (INF,)]),
    "beta": ((0.5, 2.0), 0.2, [(0, 1), (1, -1)]),
    "truncated_normal": (
        (-1.0, 2.0),
        stats.truncnorm(-1, 2).mean(),
        [(2, 1), (INF, INF), (-INF, -INF)],
    ),
    "wald": ((2.0,), 2, [(0,)]),
    "polya_gamma": ((1.0, 2.0), np.tanh(1) / 4, [(0, 1), (1, INF)]),
    "poisson": ((15.0,), 15, [(-1,), (3e9,)]),
    "binomial": ((50.0, 0.4), 20, [(-1, 0.5), (2.5, 0.5), (5, 1.1), (3e9, 0.5)]),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_invalid_parameters_fail_a_check_and_fill_only_their_elements(name):
    valid, mean, invalid = FAMILIES[name]
    invalid = [*invalid, np.full(len(valid), np.nan)]
    draw = jax.jit(lambda rows: collect_checks(lambda: getattr(js.random, name)(KEY, *rows.T)))
    rows = np.tile(np.float32(valid), (SIZE, 1))
    assert all(check.is_valid for check in draw(rows)[1])
    for invalid_row in invalid:
        rows = rows.copy()
        rows[0] = invalid_row
        draws, checks = jax.device_get(draw(rows))
        assert np.flatnonzero((draws == -(2**31)) | np.isnan(draws)).tolist() == [0]
        assert next(x for x in checks if not x.is_valid).message.startswith(f"{name} needs")
    assert draws.dtype == ("int32" if name == "poisson" else "float32")
    assert_mean(draws[1:], mean)


@pytest.mark.parametrize("name", FAMILIES)
def test_parameters_must_broadcast_to_shape(name):
    function, valid = getattr(js.random, name), FAMILIES[name][0]
    with pytest.raises(ValueError, match="does not broadcast"):
        function(KEY, *np.tile(valid, (3, 1)).T, shape=(2,))
    assert jax.eval_shape(lambda: function(KEY, *valid, shape=(0, 2))).shape == (0, 2)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("gamma", ([2, -1, 3],), "gamma needs a shape a > 0, up to 1e30, but got -1"),
        ("truncated_normal", (2, 1.5), "upper - lower is -0.5"),
        ("bernoulli", ([0.5, 1.25],), "p from 0 to 1, but got 1.25"),
        ("beta", (1, np.nan), "beta needs b > 0, up to 1e30, but got NaN"),
        ("binomial", (2.5, 0.5), r"an integer n from 0 to 2e\+09, but got 2.5"),
        ("poisson", (300, None, np.uint8), "a dtype that holds the draws"),
    ],
)
def test_eager_error_names_parameter_and_value(name, parameters, message):
    with pytest.raises(js.SamplingError, match=message):
        getattr(js.random, name)(KEY, *parameters)


def test_half_precision_raises():
    with pytest.raises(TypeError, match="Use float32"):
        js.random.beta(KEY, 1, 1, dtype=jnp.bfloat16)


@pytest.mark.slow
def test_failed_chain_reports_variate_message():
    kernel = js.gibbs({"x": lambda key, rest, a: js.random.gamma(key, a)}, -1.0)
    with pytest.raises(js.SamplingError, match="a shape a > 0, up to 1e30, but got -1"):
        js.sample(KEY, kernel, {"x": 1.0}, num_draws=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["t", "beta", "truncated_normal", "polya_gamma", "poisson", "binomial"]
)
def test_nested_vmap_matches_unbatched_calls(name):
    """The batched call has enough lanes for compaction, and the unbatched ones do not."""
    first, *others = FAMILIES[name][0]
    keys = jax.random.split(KEY, 20)
    first_values = first - np.arange(12.0) * (1 if first > 11 else 0.03)

    def draw(key, first):
        return getattr(js.random, name)(key, first, *others, shape=(3,))

    batched = jax.jit(jax.vmap(jax.vmap(draw, (0, None)), (None, 0)))(keys, first_values)
    expected = np.stack([draw(key, first_values[7]) for key in keys])
    assert_trees_close(np.asarray(batched)[7], expected)
