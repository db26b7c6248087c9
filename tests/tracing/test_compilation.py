"""The jit cache follows changed globals, and frees the programs of discarded functions."""

import gc
import subprocess
import sys
import types
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.core.partition import partition_function
from jaxsample.sampling import execution
from jaxsample.tracing.compilation import jit_entry_point, reduce_any_over_vmap
from tests.helpers import KEY


@jit_entry_point
def call_partitioned(function):
    return function()


def call_through_cache(function):
    return float(call_partitioned(partition_function(function)))


@pytest.mark.parametrize(
    ("setup", "expression", "edit"),
    [
        ("mu = 1.0", "mu", "mu = 2.0"),
        ("mu = jnp.ones(3)", "mu[0]", "mu = 2 * mu"),
        ("mu = np.ones(3)", "mu[0]", "mu[0] = 2"),
        ("config = {'mu': 1.0}", "config['mu']", "config['mu'] = 2.0"),
        ("mu = 1.0\ndef helper(): return mu", "helper()", "mu = 2.0"),
        ("def helper(): return 1.0", "helper()", "def helper(): return 2.0"),
        ("class Config: mu = 1.0\nconfig = Config()", "config.mu", "config.mu = 2.0"),
        ("class Config: mu = 1.0", "Config.mu", "Config.mu = 2.0"),
        ("class C: __slots__ = ['mu']\nc = C(); c.mu = 1.0", "c.mu", "c.mu = 2.0"),
        ("mu = 1.0\nclass C: mu = property(lambda _: mu)\nc = C()", "c.mu", "mu = 2.0"),
        ("mu = np.ones(1)\ndef helper(x=mu): return x[0]", "helper()", "mu[0] = 2"),
        ("f = [lambda: 1.0]", "f[0]()", "f.clear(); f.append(lambda: 2.0)"),
        ("config = type(np)('config'); config.mu = 1.0", "config.mu", "config.mu = 2.0"),
        pytest.param(
            "import pandas; d = pandas.DataFrame({'y': [1.0]})",
            "d['y'].mean()",
            "d['y'] *= 2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_changed_global_invalidates_the_cache(setup, expression, edit):
    notebook = {"__name__": "notebook", "jnp": jnp, "np": np}
    exec(f"{setup}\ndef get_mu(): return {expression}", notebook)
    assert call_through_cache(notebook["get_mu"]) == 1
    with jax.no_tracing():
        assert call_through_cache(notebook["get_mu"]) == 1
    exec(edit, notebook)
    assert call_through_cache(notebook["get_mu"]) == 2


def test_changed_closure_or_method_owner_invalidates_the_cache():
    class Model:
        def get_mean(self):
            return self.mu + config.shift

    model, config = Model(), types.SimpleNamespace(shift=0.0)
    for model.mu, config.shift in [(1.0, 0.0), (2.0, 0.0), (2.0, 5.0)]:
        assert call_through_cache(model.get_mean) == model.mu + config.shift


def test_sample_detects_a_changed_closure_of_a_method_of_params():
    class Params(NamedTuple):
        mu: float

        def get_mean(self):
            return self.mu + shift[0]

    kernel, shift = js.gibbs({"x": lambda key, rest, p: p.get_mean()}, Params(1.0)), [0.0]
    for shift[0] in (0.0, 5.0):
        draws = js.sample(KEY, kernel, {"x": 0.0}, num_draws=1).draws["x"]
        np.testing.assert_array_equal(draws, 1 + shift[0])


def test_floats_bound_with_partial_do_not_recompile():
    assert call_through_cache(jax.tree_util.Partial(abs, 1.0)) == 1
    with jax.no_tracing():
        assert call_through_cache(jax.tree_util.Partial(abs, 2.0)) == 2


def test_reduce_any_over_vmap_spans_nested_vmaps():
    reduce_batches = jax.jit(jax.vmap(jax.vmap(reduce_any_over_vmap)))
    assert np.asarray(reduce_batches(np.array([[False, False], [True, False]]))).all()
    assert not np.asarray(reduce_batches(np.zeros((2, 2), bool))).any()


def test_callback_runs_once_per_sweep():
    calls = []

    def draw_x(key, rest, params):
        jax.debug.callback(lambda: calls.append(None))
        return 0.0

    js.sample(KEY, js.gibbs({"x": draw_x}), {"x": 0.0}, num_chains=1, num_draws=131)
    jax.effects_barrier()
    assert len(calls) == 131


def make_cached_call(data):
    def sum_data():
        return jnp.sum(data)

    return lambda: call_through_cache(sum_data)


def make_chunked_gibbs_call(data):
    kernel = js.gibbs({"x": lambda key, *_: js.random.normal(key) + jnp.sum(data)})
    return lambda: js.sample(KEY, kernel, {"x": 1.0}, num_draws=2, progress=None)


def make_slice_sampler_call(data):
    kernel = js.gibbs_from_density(
        lambda position, _: -((position["x"] - data[0]) ** 2), supports={"x": "real"}
    )
    return lambda: js.sample(KEY, kernel, {"x": 1.0}, num_draws=1, progress=False)


def make_rejection_call(data):
    class Target:
        def log_prob(self, x):
            return -((x - data[0]) ** 2)

    target = Target()
    return lambda: js.rejection.sample(KEY, target.log_prob, js.Uniform(-3, 3), 2, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_call", "make_array"),
    [
        (make_cached_call, np.ones),
        (make_cached_call, jnp.ones),
        pytest.param(make_chunked_gibbs_call, np.ones, marks=pytest.mark.slow),
        pytest.param(make_slice_sampler_call, jnp.ones, marks=pytest.mark.slow),
        pytest.param(make_rejection_call, np.ones, marks=pytest.mark.slow),
    ],
)
def test_discarded_closure_is_freed_with_its_data(make_call, make_array, monkeypatch):
    monkeypatch.setattr(execution, "MAX_UNCHUNKED_COST", 0)
    data = make_array(50, np.float32)
    reference, call = weakref.ref(data), make_call(data)
    call()
    gc.collect()
    with jax.no_tracing():
        call()
    del data, call
    while gc.collect():
        pass
    assert reference() is None


@pytest.mark.slow
def test_import_has_no_side_effects():
    program = (
        "import os, jax; before = dict(jax.config.values), dict(os.environ); import jaxsample; "
        "assert all(jax.config.values[name] == value for name, value in before[0].items()); "
        "assert dict(os.environ) == before[1]; "
        "jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)
