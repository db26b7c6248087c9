"""Streaming statistics equal those of the stored draws, and stay accurate in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.diagnostics.histograms import BinCounts, Histogram
from tests.diagnostics.outlier_simulation import sample_autoregression, stream_draws
from tests.helpers import KEY, START, assert_trees_equal, make_bivariate_kernel, run_until_interrupt

FULL_STORE = js.streaming(covariance=True, histogram=(-3, 4), bins=7)
NARROW_RECORD = {"pair": lambda p: jnp.array([p["x"], p["y"]]), "sign": lambda p: p["x"] > 0}
WIDE_RECORD = {"wide": lambda p: p["x"] * jnp.arange(1, 7).reshape(2, 3) + p["y"]}


def sample_x(key, rest, params):
    return params[0] + params[1] * js.random.normal(key)


def stream_normal_draws(mean, sd, **sizes):
    kernel = js.gibbs({"x": sample_x}, np.float32([mean, sd]))
    return js.sample(KEY, kernel, {"x": 0}, store=js.streaming(covariance=True), **sizes)


def sample_bivariate(**options):
    return js.sample(KEY, make_bivariate_kernel(), START, **options)


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])


def stack_scalars(draws):
    """Return a pytree of draws as one float64 (chain, draw, scalar) array."""
    leaves = [np.asarray(x, float).reshape(*x.shape[:2], -1) for x in jax.tree.leaves(draws)]
    return np.concatenate(leaves, axis=-1)


def assert_statistics_match(streamed, draws):
    """Compare the moments and histograms of `FULL_STORE` with NumPy's."""
    x = stack_scalars(draws)
    np.testing.assert_allclose(flatten_tree(streamed.mean), x.mean(axis=(0, 1)), 1e-5, 1e-5)
    np.testing.assert_allclose(flatten_tree(streamed.variance), x.var((0, 1), ddof=1), 1e-5, 1e-5)
    np.testing.assert_allclose(streamed.covariance, np.cov(np.concatenate(x).T), 1e-5, 1e-5)
    for name, histogram in streamed.histogram.items():
        values = np.float32(draws[name]).reshape(-1, *draws[name].shape[2:])
        counts = np.apply_along_axis(lambda v: np.histogram(v, range(-3, 5))[0], 0, values)
        assert (histogram.counts == np.moveaxis(counts, 0, -1)).all()
        assert (histogram.below == (values < -3).sum(axis=0)).all()
        assert (histogram.above == (values > 4).sum(axis=0)).all()
        assert histogram.edges.tolist() == list(range(-3, 5))


def assert_split_rhat_matches(streamed, draws):
    halves = np.concatenate(np.split(stack_scalars(draws), 2, axis=1))
    between, within = halves.mean(axis=1).var(axis=0, ddof=1), halves.var(axis=1, ddof=1).mean(0)
    expected = between / within + 1 - 1 / halves.shape[1]
    np.testing.assert_allclose(flatten_tree(streamed.split_rhat) ** 2, expected, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("num_chains", "num_draws", "thin", "record"),
    [(3, 40, 2, NARROW_RECORD), pytest.param(70, 6, 300, WIDE_RECORD, marks=pytest.mark.slow)],
)
def test_streamed_run_matches_the_stored_run(num_chains, num_draws, thin, record):
    options = {"num_chains": num_chains, "num_draws": num_draws, "thin": thin, "record": record}
    stored, run = sample_bivariate(**options), sample_bivariate(store=FULL_STORE, **options)
    assert_trees_equal(run.state, stored.state)
    assert_statistics_match(run.streamed, stored.draws)
    assert_split_rhat_matches(run.streamed, stored.draws)
    assert "split_rhat" in repr(run.summary())
    for use_draws in (run.to_arviz, lambda: run.discard(1), lambda: js.expectation(abs, abs, run)):
        with pytest.raises(ValueError, match="no draws"):
            use_draws()


@pytest.mark.parametrize(
    ("factor", "drift", "problem"),
    [(1, 0, "each is stuck"), (1, 1, "R-hat is above"), (-1, 0, None)],
    ids=["constant", "drifting", "alternating"],
)
def test_summary_of_deterministic_chains(factor, drift, problem):
    steps = np.arange(1024)
    draws = np.array([[1], [-1], [1], [-1]]) * factor**steps + drift * steps
    table = stream_draws(np.float32(draws)).summary()
    assert problem in table.problems[0] if problem else 4096 < table["x"].ess_batch < np.inf


def test_counts_exceed_32_bits():
    words = np.full((1, 3), 2**16 - 1, np.uint32)
    rows, edges = np.float32([[0.5, 1.0, np.nan]]), np.float32([0, 1])
    counts = jax.jit(BinCounts.add_rows)(
        BinCounts(words, words), rows, edges, np.ones((1, 3), bool)
    )
    assert Histogram(edges, counts).counts.item() == 2**32 + 1


@pytest.mark.parametrize(
    ("options", "num_draws", "message"),
    [
        ({"histogram": (1, 1)}, 9, "low < high, but high - low is 0"),
        ({"histogram": True}, 9, r"\(low, high\)"),
        ({"histogram": {"z": (0, 1)}}, 9, r"keys \['z'\]"),
        ({}, 3, "For streaming statistics, num_draws"),
    ],
)
def test_invalid_arguments_raise(options, num_draws, message):
    with pytest.raises(ValueError, match=message):
        sample_bivariate(num_draws=num_draws, store=js.streaming(**options))


@pytest.mark.slow
def test_failure_under_jit_gives_nan_statistics_and_empty_histograms():
    def sample_streamed(coupling):
        kernel = make_bivariate_kernel(coupling)
        return js.sample(KEY, kernel, START, num_draws=9, store=FULL_STORE).streamed

    streamed = jax.jit(jax.vmap(sample_streamed))(np.float32([0.5, np.nan]))
    assert np.isnan(streamed.mean["x"]).tolist() == [False, True]
    histogram = streamed.histogram["x"]
    assert (histogram.below + histogram.counts.sum(axis=1) + histogram.above).tolist() == [36, 0]


@pytest.mark.slow
def test_rhat_is_reported_before_the_first_batch_is_full(monkeypatch):
    kernel = js.gibbs({"x": js.transition(lambda key, x, *_: x + js.random.normal(key) / 100)})
    start = js.per_chain({"x": np.arange(64.0)})
    partial = run_until_interrupt(
        monkeypatch, 3, lambda: js.sample(KEY, kernel, start, num_draws=10**8, store=js.streaming())
    )
    assert "R-hat is above" in partial.summary().problems[0]


@pytest.mark.slow
def test_interrupted_run_has_the_statistics_of_its_completed_draws(monkeypatch):
    partial = run_until_interrupt(
        monkeypatch, 33, lambda: sample_bivariate(num_draws=10**5, store=FULL_STORE, progress=True)
    )
    stored = sample_bivariate(num_draws=int(partial.streamed.num_draws))
    assert_statistics_match(partial.streamed, stored.draws)
    assert 0.9 < partial.summary()["y"].split_rhat < 1.1


@pytest.mark.slow
def test_1e12_draws_need_under_16_mib():
    run = jax.jit(lambda: stream_normal_draws(0, 1, num_chains=1000, num_draws=10**9))
    assert run.lower().compile().memory_analysis().temp_size_in_bytes < 2**24


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("shape", [(1, 140_002), (1000, 1100)])
def test_batches_of_several_blocks_match_numpy_and_the_known_ess(shape):
    draws = {"x": sample_autoregression(np.random.default_rng(0), shape, 0.64)}
    streamed = stream_draws(draws, FULL_STORE)
    assert_statistics_match(streamed, draws)
    assert_split_rhat_matches(streamed, draws)
    row, relative_error = streamed.summary()["x"], (2 / max(2 * shape[0], 128)) ** 0.5
    assert row.ess_batch / np.prod(shape) == pytest.approx(0.2195, rel=4 * relative_error)
    assert row.mcse == pytest.approx(row.sd / row.ess_batch**0.5)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("high", "bins"), [(41, 41), (4.1, 41), (41, 7)])
def test_values_on_bin_edges_are_counted_as_in_numpy(high, bins):
    values = np.float32(np.linspace(0, high, 42))
    edges = js.streaming(histogram=(0, high), bins=bins).ranges

    @jax.jit  # With constant edges, XLA may replace the division by a multiplication.
    def count_values(rows):
        counts = BinCounts.create(rows[0], bins)
        return counts.add_rows(rows, jnp.asarray(edges), jnp.ones(rows.shape, bool))

    histogram = Histogram(edges, count_values(values[None]))
    assert (histogram.counts == np.histogram(values, edges)[0]).all()


@pytest.mark.slow
@pytest.mark.optimized
def test_float32_sums_stay_accurate_over_1e8_draws():
    streamed = stream_normal_draws(1000, 0.1, num_chains=1, num_draws=10**8).streamed
    assert streamed.mean["x"] == pytest.approx(1000, abs=1.3e-4)
    assert streamed.variance["x"] == pytest.approx(0.01, rel=7e-4)
    assert streamed.covariance[0, 0] == pytest.approx(0.01, rel=7e-4)
    assert streamed.ess_batch["x"] == pytest.approx(1e8, rel=0.5)


@pytest.mark.slow
@pytest.mark.optimized
def test_1e8_constant_draws_have_exactly_zero_variance():
    run = stream_normal_draws(1, 0, num_chains=1, num_draws=10**8)
    assert (run.streamed.mean["x"], run.streamed.variance["x"]) == (1, 0)
    assert np.isnan([run.streamed.ess_batch["x"], run.streamed.split_rhat["x"]]).all()
    assert "is the same" in run.summary().problems[0]


@pytest.mark.slow
@pytest.mark.optimized
def test_sums_are_bitwise_independent_of_the_rows_per_update():
    draws = sample_autoregression(np.random.default_rng(0), (64, 1406, 2), 0.64).swapaxes(0, 1)
    store, chain_mask = js.streaming(covariance=True).plan_batches(64, 1406), np.ones(64, bool)

    def compute_sums(row_count):
        update_sums = jax.jit(lambda *x: store.update_sums(*x, row_count, chain_mask))
        sums = jax.jit(store.init_sums)(draws[0])
        for start in range(0, len(draws), row_count):
            sums = update_sums(sums, draws[start : start + row_count], np.int32(start))
        return sums

    assert_trees_equal(compute_sums(1), compute_sums(37))
