"""Matrix products use full precision on devices that round their operands by default."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core.primitives import dot_general_p

import jaxsample as js
from tests.helpers import KEY, assert_mean

pytestmark = pytest.mark.slow

SIZE, MEAN = 10, 100.0
COVARIANCE = np.kron(np.eye(SIZE // 2), [[1, 0.99], [0.99, 1]])
WEIGHTS = 0.99 * np.eye(SIZE, dtype=np.float32)


@pytest.fixture(autouse=True, scope="module")
def _emulate_tensor_float32():
    """Round the operands of a product to 10 mantissa bits, unless its precision is HIGHEST."""
    bind = dot_general_p.bind

    def bind_rounded(*operands, precision, **options):
        if precision != (lax.Precision.HIGHEST,) * 2:
            operands = [lax.reduce_precision(operand, 8, 10) for operand in operands]
        return bind(*operands, precision=precision, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dot_general_p, "bind", bind_rounded)
        jax.clear_caches()
        yield


def make_conditional(other_name):
    def draw(key, rest, weights):
        scale = (1 - 0.99**2) ** 0.5
        return 0.01 * MEAN + weights @ rest[other_name] + scale * js.random.normal(key, SIZE)

    return draw


def test_emulation_biases_a_chain_outside_the_library():
    def run_sweep(x, key):
        return make_conditional("y")(key, {"y": x}, WEIGHTS), None

    @jax.jit
    @jax.vmap
    def run_chains(key):
        return lax.scan(run_sweep, jnp.full(SIZE, MEAN), jax.random.split(key, 600))[0]

    assert abs(np.asarray(run_chains(jax.random.split(KEY, 200))).mean() - MEAN) > 1


@pytest.mark.optimized
def test_products_in_a_conditional_are_unbiased():
    kernel = js.gibbs({"x": make_conditional("y"), "y": make_conditional("x")}, WEIGHTS)
    start = dict.fromkeys("xy", np.full(SIZE, MEAN))
    run = js.sample(KEY, kernel, start, num_chains=1000, num_draws=1, burn_in=300)
    assert_mean(run.draws["x"], MEAN)


@pytest.mark.optimized
def test_gaussian_kernel_is_unbiased():
    kernel = js.Gaussian.from_covariance(MEAN, COVARIANCE).gibbs()
    draws = np.asarray(js.sample(KEY, kernel, num_chains=20_000, num_draws=1, burn_in=300).draws)
    assert_mean(draws, MEAN)
    assert_mean((draws - MEAN) ** 2, 1)
