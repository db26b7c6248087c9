"""Valid calls work under JAX's debugging options, its transfer guard and its default device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.sampling import chunked_execution, memory
from tests.helpers import KEY, assert_trees_close

pytestmark = pytest.mark.slow

BOX = js.Uniform(-5, 5)
LOGITS, ONE, INFINITY = jnp.array([0, -np.inf, 1]), jnp.float32(1), jnp.float32(np.inf)
THREE, START = jnp.float32(3), {"x": ONE}


def compute_log_target(x):
    return jnp.where(x > 0, -x * x / 2, -jnp.inf)


def draw_x(key, rest, scale):
    return scale * js.random.normal(key)


KERNEL = js.gibbs({"x": draw_x}, ONE)
CALLS = {
    "uniform": lambda: js.random.uniform(KEY, (2,), minval=ONE, maxval=THREE),
    "gamma": lambda: js.random.gamma(KEY, ONE),
    "categorical": lambda: js.random.categorical(KEY, LOGITS),
    "truncated_normal": lambda: js.random.truncated_normal(KEY, ONE, INFINITY),
    "sample": lambda: js.rejection.sample(KEY, compute_log_target, BOX, THREE, 10),
    "masked": lambda: js.rejection.masked(KEY, compute_log_target, BOX, THREE, 100).accepted(),
    "adaptive": lambda: js.rejection.adaptive(KEY, lambda x: -x * x, 10),
    "chain": lambda: js.sample(KEY, KERNEL, START, num_draws=3),
    "host": lambda: js.sample(KEY, KERNEL, START, num_draws=3, store="host"),
}


@pytest.mark.parametrize("name", CALLS)
def test_valid_call_passes_debug_checks_and_transfer_guard(name):
    with jax.debug_infs(True), jax.debug_nans(True), jax.transfer_guard("disallow"):
        CALLS[name]()


def test_schedules_pass_the_transfer_guard():
    model = js.Ising.lattice(3, beta=0.3)
    with jax.transfer_guard("disallow"):
        js.anneal(KEY, model, num_sweeps=3)
        js.log_partition(KEY, model, num_steps=20)


def test_chunked_streaming_run_passes_debug_checks(monkeypatch):
    monkeypatch.setattr(chunked_execution, "_LONG_SECONDS", 1e-9)
    with jax.debug_infs(True), jax.debug_nans(True), jax.transfer_guard("disallow"):
        js.sample(KEY, KERNEL, START, num_draws=4, store=js.streaming(), progress=True)


def test_disabled_jit_and_strict_promotion_change_no_draw():
    kernel = js.gibbs_from_energy(lambda x, _: x.sum(), [0, 1])
    with jax.disable_jit(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        draws = js.sample(KEY, kernel, [0, 1], num_draws=1).draws
        gaussian = js.Gaussian.from_precision(0, np.eye(2))
        jax.eval_shape(lambda: js.rejection.sample(KEY, gaussian.log_prob, gaussian, 1, 5))
    assert_trees_close(draws, js.sample(KEY, kernel, [0, 1], num_draws=1).draws)


def test_memory_check_reads_the_default_device(monkeypatch):
    devices, get_default_device = [], memory.get_default_device

    def record_device():
        devices.append(get_default_device())
        return devices[-1]

    monkeypatch.setattr(memory, "get_default_device", record_device)
    with jax.default_device(device := jax.devices("cpu")[2]):
        run = js.sample(KEY, KERNEL, {"x": 1.0}, num_draws=1)
    assert set(devices) == run.draws["x"].devices() == {device}
