"""The host loop: progress bars, SIGINT, and stopping at a failure."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.core import progress
from jaxsample.diagnostics import convergence
from jaxsample.sampling import execution
from jaxsample.sampling.execution import MAX_UNCHUNKED_COST
from jaxsample.tracing.costs import COST_PER_SECOND, estimate_cost
from tests.helpers import KEY, assert_trees_close, make_bivariate_kernel, run_until_interrupt
from tests.sampling.checksum_kernel import sample_checksums

COUNTS = {"num_draws": 1000, "burn_in": 300, "thin": 2}


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def complete_run():
    return js.to_host(sample_checksums(**COUNTS))


@pytest.mark.parametrize(
    ("stream", "is_long", "is_jitted", "shows_bar"),
    [
        ("terminal", True, False, True),
        ("notebook", True, False, True),
        ("file", True, False, False),
        ("terminal", False, False, False),
        pytest.param("terminal", True, True, False, marks=pytest.mark.slow),
    ],
)
def test_only_long_eager_interactive_calls_show_a_bar(
    monkeypatch, stream, is_long, is_jitted, shows_bar
):
    def sample():
        return sample_checksums(cache_key="long" if is_long else "cpu", **COUNTS)

    if is_long:
        monkeypatch.setattr(execution, "MAX_UNCHUNKED_COST", 0)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", FakeTerminal() if stream == "terminal" else io.StringIO())
    if stream == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert (jax.jit(sample) if is_jitted else sample)().ok
    assert ("100%" in sys.stderr.getvalue()) == shows_bar


@pytest.mark.parametrize("store", ["device", pytest.param("host", marks=pytest.mark.slow)])
@pytest.mark.parametrize("chunk_count", [2, 6])
def test_sigint_returns_the_draws_so_far(monkeypatch, complete_run, store, chunk_count):
    partial = run_until_interrupt(
        monkeypatch, chunk_count, lambda: sample_checksums(store=store, progress=True, **COUNTS)
    )
    draw_count, sweep_count = partial.draws.shape[1], partial.state.sweep_count.tolist()[1]
    assert draw_count == max(sweep_count - 300, 0) // 2 < 1000
    assert (draw_count > 0) == (chunk_count > 2)
    np.testing.assert_array_equal(partial.draws, complete_run.draws[:, :draw_count])
    assert (np.asarray(partial.state.position)[:, 0] == sweep_count).all()


@pytest.mark.slow
def test_state_at_sigint_continues_the_run(monkeypatch, complete_run):
    partial = run_until_interrupt(monkeypatch, 6, lambda: sample_checksums(progress=True, **COUNTS))
    remaining_count = 2300 - partial.state.sweep_count.tolist()[1]
    state = sample_checksums(partial.state, num_draws=1, thin=remaining_count).state
    np.testing.assert_array_equal(state.position, complete_run.state.position)
    np.testing.assert_array_equal(state.sweep_count, complete_run.state.sweep_count)


def test_sigint_is_handled_within_a_heavily_thinned_draw(monkeypatch):
    partial = run_until_interrupt(
        monkeypatch, 3, lambda: sample_checksums(num_draws=1, thin=2 * 10**9)
    )
    assert partial.draws.shape[1] == 0
    assert 0 < partial.unstored_sweeps == partial.state.sweep_count.tolist()[1] < 1000


@pytest.mark.slow
def test_interrupted_anneal_returns_its_result_type(monkeypatch):
    ring = js.Ising.lattice(9, -1)
    result = run_until_interrupt(monkeypatch, 3, lambda: js.anneal(KEY, ring, num_sweeps=10**6))
    assert result.run.state.sweep_count[1] < 1000
    assert_trees_close(ring.energy(result.best_position), result.best_energy)


@pytest.mark.slow
def test_failure_ends_a_long_run_and_the_start_is_not_donated():
    start = js.per_chain({"x": jnp.zeros(1000), "y": jnp.zeros(1000)})
    with pytest.raises(js.SamplingError, match="NaN"):
        js.sample(KEY, make_bivariate_kernel(np.nan), start, num_draws=1, burn_in=2 * 10**9)
    assert not np.asarray(start.position["x"]).any()


def test_host_loop_runs_outside_the_main_thread(complete_run):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(sample_checksums, progress=True, **COUNTS).result()
    np.testing.assert_array_equal(run.draws, complete_run.draws)


def test_expensive_sweeps_exceed_the_cost_of_an_unchunked_run():
    def estimate(function, *shape):
        return estimate_cost(function, jax.ShapeDtypeStruct(shape, "float32"))

    assert estimate(jnp.sin, 1000) < MAX_UNCHUNKED_COST < estimate(lambda x: x @ x, 4000, 4000)
    loop_cost = estimate(lambda x: jax.lax.fori_loop(0, 10**8, lambda _, y: y + 1, x))
    assert loop_cost > MAX_UNCHUNKED_COST
    assert estimate(lambda x: jax.debug.print("{}", x)) >= COST_PER_SECOND


@pytest.mark.slow
def test_large_host_draws_are_diagnosed_in_column_groups(monkeypatch):
    run = sample_checksums(store="host", progress=True, **COUNTS)
    assert isinstance(run.discard(5).draws, np.ndarray)
    expected = js.diagnostics.autocorrelation(run.draws, 3)
    monkeypatch.setattr(convergence, "_MAX_TRANSFER_BYTES", run.draws.nbytes // 2)
    assert_trees_close(js.diagnostics.autocorrelation(run.draws, 3), expected)
