"""`AnnealingSampler`, as a replacement for D-Wave's simulated annealing sampler."""

import time
import unittest

import dimod
import dimod.testing
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsample.interop.dimod import AnnealingSampler
from tests.helpers import (
    assert_frequencies,
    assert_trees_close,
    enumerate_states,
    get_state_indices,
)

SAMPLER = AnnealingSampler()
BQM = dimod.BQM({"b": 0.5, "a": -0.25, 3: 0}, {("b", "a"): -1, ("a", 3): 0.75}, 2, "SPIN")


def test_sampler_implements_dimod_api():
    dimod.testing.assert_sampler_api(SAMPLER)
    assert "num_reads" in SAMPLER.parameters
    assert "custom" in SAMPLER.properties["beta_schedule_options"]


def test_default_schedule_finds_ground_state():
    best = SAMPLER.sample(BQM, seed=0).first
    assert_trees_close(best.energy, dimod.ExactSolver().sample(BQM).first.energy)


@pytest.mark.parametrize("num_sweeps", [0, 1000])
def test_timing_has_keys_of_dwave_samplers(num_sweeps):
    start_ns = time.perf_counter_ns()
    timing = SAMPLER.sample(BQM, num_sweeps=num_sweeps).info["timing"]
    assert list(timing) == ["preprocessing_ns", "sampling_ns", "postprocessing_ns"]
    assert 0 < sum(timing.values()) <= time.perf_counter_ns() - start_ns
    assert (timing["sampling_ns"] > 0) == (num_sweeps > 0)


@pytest.mark.parametrize(
    "options",
    [
        {"beta_range": (0, 1)},
        {"beta_range": (1, 2, 3)},
        {"beta_schedule": [1, 2]},
        {"beta_schedule_type": "cubic"},
        {"seed": -1},
        {"num_sweeps": -5},
    ],
)
def test_invalid_argument_raises(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SAMPLER.sample(BQM, **options)


@pytest.mark.slow
def test_linear_schedule_spans_default_range():
    default_range = SAMPLER.sample(BQM).info["beta_range"]
    linear_range = SAMPLER.sample(BQM, beta_schedule_type="linear").info["beta_range"]
    assert np.isfinite(default_range).all()
    assert_trees_close(linear_range, default_range)


@pytest.mark.slow
def test_constant_beta_gives_reproducible_boltzmann_samples():
    options = {"num_reads": 9000, "num_sweeps": 30, "beta_range": (0.7, 0.7), "seed": 2**32 - 1}
    samples = SAMPLER.sample(BQM, **options)
    weights = np.exp(-0.7 * BQM.energies((enumerate_states([-1, 1], 3), samples.variables)))
    assert_frequencies(get_state_indices(samples.record.sample, [-1, 1]), weights)
    assert (SAMPLER.sample(BQM, **options).record == samples.record).all()
    assert (SAMPLER.sample(BQM, **options | {"seed": None}).record != samples.record).any()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"beta_range": (50, 60), "num_sweeps": 4}, {"num_sweeps": 0}])
def test_initial_states_are_matched_by_label(options):
    pairs = dimod.BQM({}, {("a", "b"): -1, ("c", "d"): -1}, 0, "SPIN")
    starts = [{"d": 1, "a": -1, "c": 1, "b": -1}, {"d": -1, "a": 1, "c": -1, "b": 1}]
    samples = SAMPLER.sample(pairs, initial_states=starts, **options)
    assert [dict(sample) for sample in samples.samples(sorted_by=None)] == starts


@pytest.mark.slow
@pytest.mark.parametrize(("penalty", "objective"), [(1e8, 1), (1, 1e-8)])
def test_sampler_uses_float64_locally(penalty, objective):
    bqm = dimod.BQM("BINARY")
    for index in range(10):
        bqm.add_linear_equality_constraint([(("a", index), 1), (("b", index), 1)], penalty, -1)
        bqm.add_linear(("b", index), -objective)
    samples = SAMPLER.sample(bqm, num_reads=64, seed=1)
    assert samples.record.energy.mean() < -8 * objective  # Ignoring the objective gives -5.
    assert jnp.zeros(()).dtype == np.float32


@pytest.mark.slow
@dimod.testing.load_sampler_bqm_tests(AnnealingSampler)
class TestDimodSamplerSuite(unittest.TestCase):
    """The conformance tests that dimod generates for a sampler."""
