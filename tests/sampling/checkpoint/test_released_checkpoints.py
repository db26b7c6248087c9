"""Stored checkpoints open and resume. Commit f5bb512 wrote those of format 1."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample.sampling.checkpoint import signature
from jaxsample.sampling.checkpoint.states import get_resumable_arrays
from jaxsample.sampling.checkpoint.storage import Entry, Storage
from tests import released_calls, stored_calls
from tests.helpers import assert_trees_close, assert_trees_equal
from tests.released_calls import CALLS, STORED_DRAW_COUNT, select_results

FIXTURES = Path(__file__).parents[2] / "checkpoints"
STORED_CALLS = [name for name in CALLS if name != "streamed_variables"]


def mark_slow_except(fast_name, names):
    return [
        name if name == fast_name else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]


@pytest.fixture
def skip_program_digest(monkeypatch):
    """Format 1 has no digest of the traced program, so a call that raises never uses it."""
    monkeypatch.setattr(signature, "_trace_program", lambda *_: ("", False))


@pytest.fixture
def directory(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def assert_expected_results(run, name):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    for actual, values in zip(select_results(run), expected, strict=True):
        # Streamed statistics are computed from the stored sums.
        np.testing.assert_allclose(actual, values, rtol=1e-5 if run.streamed else 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_load_run_returns_the_stored_results(name):
    run = js.load_run(FIXTURES / name)
    assert_expected_results(run, name)
    if name in ("from_energy", "streamed_variables"):
        assert len(run.summary()) == 3


@pytest.mark.parametrize("name", mark_slow_except("ising_energy", STORED_CALLS))
def test_run_resumes_from_the_stored_state(name, directory):
    stored = js.load_run(directory)
    run = CALLS[name](directory, num_draws=STORED_DRAW_COUNT + 3)
    draws = jax.tree.map(lambda leaf: leaf[:, :STORED_DRAW_COUNT], run.draws)
    assert_trees_equal(jax.tree.leaves(js.to_host(draws)), jax.tree.leaves(stored.draws))
    assert run.state.sweep_count[1] == stored.state.sweep_count[1] + 3
    # The save has added the names of the variables, and a signature of the current format.
    assert_trees_equal(js.load_run(directory).draws, js.to_host(run.draws))
    assert Storage(directory).read_call().format == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["blackjax", "streamed_variables"])
def test_finished_run_is_returned_with_its_tuning(name, directory):
    run = CALLS[name](directory)
    assert_expected_results(run, name)
    stored_log_step = Storage(directory).read_entry("state", 22).arrays[5]
    assert stored_log_step.all()
    assert_trees_close(run.stats.step_sizes["x"], np.exp(stored_log_step))


@pytest.mark.usefixtures("skip_program_digest")
@pytest.mark.parametrize("name", mark_slow_except("ising_energy", CALLS))
def test_changed_data_raises(name, directory):
    with pytest.raises(js.CheckpointError, match="the model, the data or the start has changed"):
        CALLS[name](directory, data_shift=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_program_digest")
@pytest.mark.parametrize("name", ["from_energy"])
def test_changed_function_raises(name, directory, monkeypatch):
    monkeypatch.setattr(released_calls, "compute_chain_energy", lambda spins, _: spins.sum() / 2)
    with pytest.raises(js.CheckpointError, match="the source of a function"):
        CALLS[name](directory)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_program_digest")
@pytest.mark.parametrize("name", ["ising_energy"])
def test_recorded_model_is_compared_independently_of_its_layout(name, directory):
    model = js.Ising.lattice((3, 4), 0.5, 0.25, beta=0.5)
    # This model has the same energy, but stores its weights and its graph differently.
    rebuilt = model.with_params(model.params)
    rebuilt = type(model)(
        **vars(rebuilt) | {"graph": model.graph.with_skipped_sites(np.array([0]))}
    )
    assert jax.tree.structure(rebuilt) != jax.tree.structure(model)
    assert_expected_results(CALLS[name](directory, record=rebuilt.energy), name)
    with pytest.raises(js.CheckpointError, match="the model, the data or the start has changed"):
        CALLS[name](directory, record=model.with_params({"fields": 0.26}).energy)


@pytest.mark.slow
@pytest.mark.parametrize("name", stored_calls.FIXTURES)
def test_interrupted_run_opens_and_resumes(name, directory):
    """JAX 0.10.2 wrote these two."""
    stored, call = js.load_run(directory), stored_calls.FIXTURES[name]
    run = call(directory)
    assert_trees_close(run, call(None))
    if name == "tempered":
        assert_trees_equal(stored.draws, np.asarray(run.draws[:, :60]))
    else:
        draws = np.asarray(stored_calls.run_gibbs_with_checkpoint(None, num_draws=250).draws["x"])
        assert_trees_close(stored.streamed.mean, draws.mean(axis=(0, 1)))
        assert stored.streamed.histogram.counts.sum() == ((draws >= 0) & (draws <= 3)).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["from_energy"])
def test_draws_of_an_incomplete_save_are_replaced(name, directory):
    shutil.copytree(directory / "draws-0", directory / f"draws-{STORED_DRAW_COUNT}")
    run = CALLS[name](directory, num_draws=STORED_DRAW_COUNT + 3)
    assert_trees_equal(js.load_run(directory).draws, js.to_host(run.draws))


@pytest.mark.parametrize("name", ["from_energy"])
def test_damaged_entry_raises(name, directory):
    (directory / "draws-0" / "_METADATA").write_text("")
    with pytest.raises(js.CheckpointError, match="draws-0 cannot be read"):
        js.load_run(directory)


def test_names_are_assigned_in_sorted_order():
    directory = FIXTURES / "from_density"
    assert list(js.load_run(directory).draws) == ["variable_0", "variable_1", "variable_2"]
    draws = js.load_run(directory, names=["scale", "location", "label"]).draws
    assert draws["label"].dtype == np.int32
    assert (draws["scale"] > 0).all()
    with pytest.raises(ValueError, match="each of the 3 stored variables"):
        js.load_run(directory, names=["scale"])


def test_divergence_count_starts_at_zero():
    class Tuning(NamedTuple):
        step: np.ndarray
        divergence_count: np.ndarray

    stored = [np.full(2, value, np.float32) for value in (1, 2, 3)]
    tuning = Tuning(np.empty(2, np.float32), np.empty(2, np.int32))
    arrays = get_resumable_arrays(Entry(1, stored, None), (tuning, tuning, stored[0]))
    zeros = np.zeros(2, np.int32)
    assert_trees_equal(arrays, [stored[0], zeros, stored[1], zeros, stored[2]])


@pytest.mark.parametrize(
    "name", mark_slow_except("ising_energy", ["from_density", "ising_energy", "streamed_variables"])
)
def test_format_2_opens_and_resumes(name, tmp_path):
    directory = shutil.copytree(FIXTURES / "format2" / name, tmp_path / name)
    assert_expected_results(js.load_run(directory), f"format2/{name}")
    assert_expected_results(CALLS[name](directory), f"format2/{name}")
    with pytest.raises(js.CheckpointError, match="belongs to a different call"):
        CALLS[name](directory, data_shift=1e-6)
