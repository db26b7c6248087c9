"""Assertions and models that several test modules share."""

import contextlib
import itertools
import signal
import types

import chex
import jax
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from jaxsample.experiments import COUPLING, estimate_mean, x_given_rest, y_given_rest
from jaxsample.sampling import chunked_execution

KEY = jax.random.key(0)
START = {"x": 10.0, "y": -10.0}
# About the probability of a deviation of five standard errors.
SIGNIFICANCE_LEVEL = 1e-6


def make_bivariate_kernel(coupling=COUPLING, **options):
    """Return a Gibbs kernel for a bivariate Gaussian in the variables "x" and "y"."""
    return js.gibbs({"x": x_given_rest, "y": y_given_rest}, coupling, **options)


def make_random_precision(size, seed=0):
    """Return a well-conditioned symmetric positive definite matrix."""
    factor = np.random.default_rng(seed).normal(size=(size, size))
    return factor @ factor.T / size + 0.5 * np.eye(size)


def assert_mean(independent_values, expected_mean):
    """Assert that each column's mean is within five standard errors of `expected_mean`."""
    values = np.asarray(independent_values, np.float64)
    columns = values.reshape(len(values), -1).T
    for column, expected in zip(
        columns, np.broadcast_to(expected_mean, values.shape[1:]).flat, strict=True
    ):
        estimate = estimate_mean("mean", column, expected)
        assert estimate.is_within_tolerance, estimate


def assert_ks_test_passes(draws, cdf):
    """Assert that a Kolmogorov-Smirnov test does not reject `cdf` for independent `draws`."""
    assert stats.kstest(np.asarray(draws, np.float64).ravel(), cdf).pvalue > SIGNIFICANCE_LEVEL


def assert_frequencies(indices, probabilities):
    """Assert that a χ² test does not reject the unnormalized `probabilities` for `indices`."""
    probabilities = np.asarray(probabilities, np.float64)
    counts = np.bincount(np.ravel(indices), minlength=len(probabilities))
    is_possible = probabilities > 0
    assert not counts[~is_possible].any()
    expected = counts.sum() * probabilities[is_possible] / probabilities.sum()
    assert stats.chisquare(counts[is_possible], expected).pvalue > SIGNIFICANCE_LEVEL


def run_until_interrupt(monkeypatch, chunk_count, call):
    """Return the partial result of `call()` when SIGINT arrives after `chunk_count` chunks.

    Each chunk is one batch of sweeps.
    """

    @contextlib.contextmanager
    def make_fake_bar(*_):
        counter = itertools.count(1)
        yield types.SimpleNamespace(
            update=lambda _: next(counter) == chunk_count - 1 and signal.raise_signal(signal.SIGINT)
        )

    with monkeypatch.context() as patch:
        patch.setattr(chunked_execution, "make_progress_bar", make_fake_bar)
        patch.setattr(chunked_execution, "_CHUNK_SECONDS", 0)
        with pytest.raises(js.Interrupted, match="Stopped after") as caught:
            call()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return caught.value.result


def assert_trees_equal(actual, expected):
    chex.assert_trees_all_equal(actual, expected, strict=True)


def assert_trees_close(actual, expected, tolerance=1e-4):
    """Assert equality up to rounding, as for two runs that used the same random bits."""
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def enumerate_states(values, size):
    """Return every vector of `size` entries from `values`, in the order of `get_state_indices`."""
    return np.array(list(itertools.product(values, repeat=size)))


def get_state_indices(states, values):
    """Return the row of each state in `enumerate_states`."""
    value_indices = np.searchsorted(values, np.asarray(states))
    return np.ravel_multi_index(
        np.moveaxis(value_indices, -1, 0), (len(values),) * value_indices.shape[-1]
    )
