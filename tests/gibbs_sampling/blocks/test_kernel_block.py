"""`js.sweep`."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.gibbs_sampling.helpers import apply_first_block
from tests.helpers import KEY, assert_mean


def sample_nested(kernel_given_rest, start, params=None):
    kernel = js.gibbs({"x": js.sweep(kernel_given_rest)}, params)
    return js.sample(KEY, kernel, {"x": start}, num_chains=500, num_draws=1).draws["x"]


def test_nested_kernel_may_hold_concrete_params():
    inner = js.gibbs({"y": lambda key, _, data: data.mean() + js.random.normal(key)}, [1.0, 3.0])
    assert_mean(sample_nested(lambda *_: inner, {"y": 0.0})["y"], 2)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (js.gibbs({"y": js.slice(lambda y, *_: -(y**2))}), "outer js.gibbs"),
        (None, "must return a kernel for one chain"),
    ],
)
def test_unsupported_kernel_raises(result, message):
    with pytest.raises(TypeError, match=message):
        apply_first_block(js.gibbs({"x": js.sweep(lambda *_: result)}), {"x": {"y": 1.0}})


@pytest.mark.slow
def test_invalid_index_in_kernel_given_rest_fails():
    def make_kernel(rest, groups):
        return js.Gaussian.from_precision(jnp.array([0.0, 10.0])[groups], jnp.eye(2)).gibbs()

    with pytest.raises(js.SamplingError, match="block 'x' failed: params gives the index 2"):
        sample_nested(make_kernel, [0.0, 0.0], [1, 2])


@pytest.mark.slow
def test_nan_in_the_masked_values_of_a_clamp_is_valid():
    def make_kernel(rest, params):
        return params["model"].gibbs(clamp=(~jnp.isnan(params["spins"]), params["spins"]))

    params = {"model": js.Ising.lattice(3, 0.0), "spins": [-1, np.nan, np.nan]}
    assert_mean(sample_nested(make_kernel, [-1, 1, 1], params)[:, 0, 1:], 0)
