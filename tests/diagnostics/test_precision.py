"""Diagnostics keep the precision of their input, and report draws that have too little."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsample as js
from jaxsample import diagnostics
from jaxsample.diagnostics import convergence, summary
from tests.diagnostics.outlier_simulation import stream_draws

pytestmark = pytest.mark.slow

NOISE = np.random.default_rng(0).normal(size=(4, 1000))
UNCONVERGED = NOISE + np.array([0, 0, 2, 2])[:, None]
INTEGERS = np.rint(3 * UNCONVERGED).astype(np.int64)
FUNCTIONS = {
    "rhat": diagnostics.rhat,
    "ess_bulk": diagnostics.ess_bulk,
    "ess_tail": diagnostics.ess_tail,
    "mcse": diagnostics.mcse,
    "nested_rhat": lambda draws: diagnostics.nested_rhat(draws, 2),
    "autocorrelation": lambda draws: diagnostics.autocorrelation(draws, 3),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_float64_draws_are_not_narrowed(function):
    actual = function(1e8 + UNCONVERGED)
    assert actual.dtype == np.float64
    np.testing.assert_allclose(actual, function(UNCONVERGED), rtol=1e-5, atol=1e-7)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, pd.DataFrame])
def test_rhat_of_host_containers(convert):
    assert diagnostics.rhat(convert(1e8 + UNCONVERGED)) == pytest.approx(1.446, abs=1e-3)


def test_float64_draws_in_a_closure_under_jit_and_in_chunks(monkeypatch):
    draws = 1e8 + np.stack([UNCONVERGED, NOISE], axis=-1)
    expected = pytest.approx([1.446, 1], abs=1e-3)
    assert jax.jit(lambda: diagnostics.rhat(draws))().tolist() == expected
    monkeypatch.setattr(convergence, "_MAX_TRANSFER_BYTES", draws.nbytes // 2)
    assert diagnostics.rhat(draws).tolist() == expected


@pytest.mark.parametrize(("shift", "scale"), [(1e8, 1), (0, 1e-300), (0, 3e307), (1e200, 1e192)])
def test_summary_of_float64_draws_at_any_scale(shift, scale):
    row, reference = summary(shift + scale * UNCONVERGED)["x"], summary(UNCONVERGED)["x"]
    moments = UNCONVERGED.mean(), UNCONVERGED.std(ddof=1), reference.mcse
    assert np.divide([row.mean - shift, row.sd, row.mcse], scale) == pytest.approx(moments, 1e-6)
    assert row[3:] == pytest.approx(reference[3:], rel=1e-5)


def test_ranks_are_exact_beyond_the_range_of_float32():
    expected = diagnostics.ess_bulk(UNCONVERGED)
    assert diagnostics.ess_bulk(np.exp(100 * UNCONVERGED)) == pytest.approx(expected, rel=1e-12)


def test_printed_mean_resolves_its_monte_carlo_error():
    printed = str(summary(1e8 + 0.5 + NOISE)).splitlines()[1].split()[1]
    assert float(printed) - 1e8 == pytest.approx(0.5 + NOISE.mean(), abs=0.006)


@pytest.mark.parametrize(
    ("shift", "convert"), [(2**60, np.asarray), (-(2**30), lambda x: jnp.asarray(x, jnp.int32))]
)
def test_integers_beyond_the_significand_keep_their_low_bits(shift, convert):
    table, reference = summary(convert(INTEGERS + shift)), summary(INTEGERS.astype(float))
    assert table["x"].mean == pytest.approx(shift + INTEGERS.mean(), rel=1e-15, abs=1e-4)
    assert table["x"][1:] == pytest.approx(reference["x"][1:], rel=1e-4)
    assert table.problems == reference.problems


def test_large_int32_draws_under_jit():
    actual = jax.jit(diagnostics.rhat)(jnp.asarray(INTEGERS + 2**30, jnp.int32))
    assert actual == pytest.approx(diagnostics.rhat(INTEGERS), rel=1e-4)


def test_streamed_int32_draws_keep_their_low_bits():
    draws, bounds = 2**30 + 37 + (100 * NOISE).astype(np.int32), (2**30 - 128, 2**30 + 128)
    streamed = stream_draws(draws, js.streaming(histogram=bounds, bins=2, covariance=True))
    table = streamed.summary()
    assert table["x"].mean == pytest.approx(draws.mean(), abs=1e-3, rel=0)
    assert table["x"].sd == pytest.approx(draws.std(ddof=1), rel=1e-5)
    assert streamed.covariance.item() == pytest.approx(draws.var(ddof=1), rel=1e-5)
    assert (streamed.histogram.counts == np.histogram(draws, 2, bounds)[0]).all()
    assert table.converged


def test_histogram_bins_narrower_than_the_spacing_of_floats_raise():
    with pytest.raises(ValueError, match=r"50 distinct bins in float32.*jax_enable_x64"):
        js.streaming(histogram=(1e8, 1e8 + 100))


@pytest.mark.parametrize("summarize", [summary, lambda draws: stream_draws(draws).summary()])
@pytest.mark.parametrize(
    ("draws", "is_quantized"),
    [
        (1e8 + NOISE, True),
        (1e8 + 4 + NOISE, True),
        (1e8 + 10 * NOISE, True),
        (1e-20 * (1e8 + 10 * NOISE), True),
        (1e8 + 200 * NOISE, False),
        (1000 + (NOISE > 3), False),
        (np.sign(NOISE), False),
        (np.full(NOISE.shape, 1000.5), False),
    ],
)
def test_quantized_float32_draws_are_reported(summarize, draws, is_quantized):
    text = str(summarize(np.float32(draws)))
    assert ("jax_enable_x64" in text) == is_quantized
    assert not (is_quantized and "No problems detected" in text)


def test_stored_discrete_floats_are_not_quantized():
    assert "quantized" not in str(summary(np.float32(1e6 + (NOISE > 2))))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_streamed_variance_outside_the_range_of_float32_is_reported(scale):
    assert (
        "overflows or underflows" in stream_draws(np.float32(scale * NOISE)).summary().problems[0]
    )
