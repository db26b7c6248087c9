"""A signature changes with whatever changes the draws, also across an upgrade."""

import argparse
import dataclasses
import functools
import json
import logging
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
lazy import equinox as eqx
lazy import pandas as pd

import jaxsample as js
from jaxsample.core.sharding import ChainSharding
from jaxsample.sampling.batching import SweepCounts
from jaxsample.sampling.checkpoint import signature
from jaxsample.sampling.checkpoint.arguments import iterate_arguments
from jaxsample.sampling.program import SamplingProgram
from jaxsample.sampling.recording import capture_record
from tests.helpers import KEY

LOGGER = logging.getLogger(__name__)


def compute_signature(kernel, record=None):
    program = jax.device_put(
        SamplingProgram(
            KEY, kernel, ChainSharding.create(2), SweepCounts(1, 1, 1), capture_record(record)
        )
    )
    return signature.compute_signature(program, {"x": np.float32(0)})


def compare_signatures(stored, current, is_upgraded):
    stored = signature.Signature.from_json(json.loads(json.dumps(stored.to_json())))
    if is_upgraded:
        stored = stored._replace(program="older", environment=["older"])
    return current.find_difference(stored)


def make_reader(source, read=lambda value: value):
    return js.gibbs({"x": lambda key, rest, _: jnp.sum(read(source))})


def make_params_reader(params):
    return js.gibbs({"x": lambda key, rest, params: jax.tree.leaves(params)[0].sum()}, params)


def make_host_reader(mean):
    settings = SimpleNamespace(mean=mean)

    def read_mean():
        return np.float32(settings.mean)

    return js.gibbs(
        {"x": lambda *_: jax.pure_callback(read_mean, jnp.zeros(()), vmap_method="sequential")}
    )


def make_sourceless_reader(value):
    namespace = {"__name__": "console"}
    exec(f"def draw(key, rest, params): return {value}", namespace)
    return js.gibbs({"x": namespace["draw"]})


def make_subclass(value):
    class Base:
        def get_mean(self):
            return value

    class Subclass(Base):
        def get_mean(self):
            return super().get_mean() + 1

    return Subclass()


class Prior:
    def __init__(self, mean):
        self._mean, self.creation_time = mean, time.perf_counter()

    @property
    def mean(self):
        return self._mean

    def draw(self, key, rest, params):
        return self.mean

    def __call__(self, key, rest, params):
        return self.mean


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedPrior:
    mean: float


def make_static_prior(mean):
    class StaticPrior(eqx.Module):
        mean: float = eqx.field(static=True)

    return StaticPrior(mean)


def read_mean(prior):
    return prior.mean


CHANGES = {
    "large params": (lambda x: make_params_reader([1e6 + 9 * x]), "was [1000000.0]"),
    "small params": (lambda x: make_params_reader([0.001 + x / 20] + [1e4] * 50), "kernel.params"),
    "params keys": (lambda x: make_params_reader({f"a{x}": 1.0}), "keys"),
    "Gaussian": (
        lambda x: make_params_reader(js.Gaussian.from_precision(0, 3 + x * 1e-6)),
        "covariance",
    ),
    "closure": (lambda x: make_reader(1e6 + x), "source was 1000000.0"),
    "big-endian array": (lambda x: make_reader(np.full(3, x, ">f8"), np.float32), "source"),
    "long list": (lambda x: make_reader([x] + [0.0] * 99, np.array), "source"),
    "nested list": (lambda x: make_reader([[0.0]] * 99 + [[x]], np.array), "source"),
    "namespace": (lambda x: make_reader(SimpleNamespace(mean=jnp.full(999, x)), read_mean), "mean"),
    "property": (lambda x: make_reader(Prior(x), read_mean), "source._mean was 0.0"),
    "method": (lambda x: js.gibbs({"x": Prior(x).draw}), "_mean"),
    "callable": (lambda x: js.gibbs({"x": Prior(x)}), "_mean"),
    "object in params": (lambda x: js.gibbs({"x": lambda k, r, p: p.mean}, Prior(x)), "_mean"),
    "slots": (lambda x: make_reader(SlottedPrior(x), read_mean), "mean"),
    "static field": (lambda x: make_reader(make_static_prior(x), read_mean), "mean"),
    "class attribute": (lambda x: make_reader(type("Prior", (), {"mean": x}), read_mean), "mean"),
    "base class": (lambda x: make_reader(make_subclass(x), lambda s: s.get_mean()), "value"),
    "vars": (lambda x: make_reader(SimpleNamespace(z=x), lambda s: sum(vars(s).values())), ".z"),
    "DataFrame": (lambda x: make_reader(pd.DataFrame({"y": [x]}), lambda d: d.y.values), "source"),
    "sparse": (lambda x: make_reader(scipy.sparse.csr_array([[x + 1]]), lambda m: m.sum()), "data"),
    "SciPy": (lambda x: make_reader(scipy.stats.norm(x), lambda d: d.mean()), "args"),
    "jit": (lambda x: make_reader(0.0, jax.jit(functools.partial(jnp.add, x))), "args"),
    "installed function": (
        lambda x: make_reader(jnp.arange(2.0), jnp.max if x else jnp.min),
        "min",
    ),
    "lambda": (lambda x: make_reader(1.0, (lambda y: y + 1) if x else (lambda y: y - 1)), "code"),
    "no source": (make_sourceless_reader, "the code of draw"),
    "callback": (make_host_reader, "settings.mean"),
    "option": (
        lambda x: js.gibbs({"x": lambda *_: 0.0}, scan="random" if x else "systematic"),
        "kernel.random_scan",
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name == "property" else pytest.param(name, marks=pytest.mark.slow)
        for name in CHANGES
    ],
)
def test_change_is_detected_and_equal_call_is_accepted(name):
    make_kernel, message = CHANGES[name]
    stored, equal, changed = (compute_signature(make_kernel(x)) for x in (0.0, 0.0, 1.0))
    for is_upgraded in (False, True):
        assert compare_signatures(stored, equal, is_upgraded) is None
        assert message in compare_signatures(stored, changed, is_upgraded)


@pytest.mark.slow
def test_values_that_no_function_reads_can_change():
    def make_kernel(num_draws):
        arguments = argparse.Namespace(mean=1.0, num_draws=num_draws)
        return make_reader(arguments, lambda source: LOGGER.debug("tracing") or source.mean)

    stored, longer = (compute_signature(make_kernel(count)) for count in (10, 20))
    assert compare_signatures(stored, longer, is_upgraded=True) is None


@pytest.mark.slow
def test_state_of_a_debug_callback_can_change():
    def make_kernel(log):
        return make_reader(1.0, lambda x: jax.debug.callback(log.append, x) or x)

    stored, later = (compute_signature(make_kernel(log)) for log in ([], [1.0]))
    assert compare_signatures(stored, later, is_upgraded=False) is None


def have_equal_arguments(first, second):
    pairs = zip(iterate_arguments("", first), iterate_arguments("", second), strict=True)
    return all(value.matches(other) for value, other in pairs)


def test_ising_offset_is_compared():
    model = js.Ising.lattice(3)
    assert not have_equal_arguments(model, dataclasses.replace(model, offset=model.offset + 1))


@pytest.mark.slow
@pytest.mark.parametrize("is_default", [False, True])
def test_only_a_default_ladder_has_a_tolerance(is_default):
    kernel = js.tempering(js.Ising.lattice(3), betas=None if is_default else [1, 0.4, 0])
    *_, ladder = iterate_arguments("", kernel)
    rounded = ladder._replace(texts=[], approximation=(kernel.betas * (1 + 1e-6)).tolist())
    assert ladder.matches(rounded) == is_default


@pytest.mark.slow
def test_only_the_inverted_matrix_of_a_gaussian_can_be_rounded_differently():
    gaussian = js.Gaussian.from_precision([0, 0], [[2, 1], [1, 3]])
    rounded = dataclasses.replace(gaussian, covariance=gaussian.covariance * (1 + 1e-6))
    assert have_equal_arguments(gaussian, rounded)
    assert not have_equal_arguments(gaussian, js.Gaussian.from_covariance([0, 0], [[2, 1], [1, 3]]))


@pytest.mark.slow
def test_float32_residuals_of_large_weights_are_compared():
    first, second = (
        list(iterate_arguments("model", js.Ising.from_edges([(0, 1)], -1e8, [1e8, field])))
        for field in (1e8 + 1, 1e8 + 2)
    )
    changed = [new.label for new, old in zip(first, second, strict=True) if not new.matches(old)]
    assert changed == ["model.fields (low digits)"]
