"""`js.load_run` returns what the call of `js.sample` returned, without the model."""

import dataclasses
import json
import shutil
from collections import OrderedDict
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample.core.pytree import format_key_path
from jaxsample.sampling.checkpoint.storage import Storage
from jaxsample.sampling.checkpoint.trees import decode_structure, encode_structure
from tests.helpers import (
    KEY,
    START,
    assert_trees_close,
    assert_trees_equal,
    make_bivariate_kernel,
    run_until_interrupt,
)
from tests.sampling.checksum_kernel import sample_checksums


def run_tempering(directory, num_draws):
    model = js.Ising.lattice(4)
    kernel, record = (
        js.tempering(model, betas=[9, 0]),
        {"energy": model.energy, "spins": lambda s: s},
    )
    options = {"burn_in": 3, "thin": 2, "record": record, "checkpoint": directory}
    return js.sample(KEY, kernel, num_draws=num_draws, **options)


def run_checksums(directory, num_draws):
    return sample_checksums(num_draws=num_draws, thin=2, checkpoint=directory)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    run_checksums(directory, 5)
    return directory, run_checksums(directory, 10)


def test_loaded_run_has_the_draws_summary_and_sweep_indices(finished):
    directory, run = finished
    loaded = js.load_run(directory)
    np.testing.assert_array_equal(loaded.draws, run.draws, strict=True)
    assert loaded.summary()["x[0]"].mean == 11
    np.testing.assert_array_equal(loaded.to_arviz().sample_stats["sweep"], loaded.draws[..., 0])


@pytest.mark.slow
def test_names_and_kernel_statistics_equal_those_of_the_call(tmp_path):
    run, loaded = run_tempering(tmp_path, 10), js.load_run(tmp_path)
    assert_trees_equal(loaded.discard(2).draws, js.to_host(run.discard(2).draws))
    assert_trees_equal(loaded.state.position, js.to_host(run.state.position))
    assert "round trips" in str(loaded.summary())
    assert str(loaded.summary()) == str(run.summary())
    for group in ("posterior", "sample_stats"):
        assert loaded.to_arviz()[group].equals(run.to_arviz()[group])


@pytest.mark.slow
def test_float64_streamed_statistics_load_without_x64(monkeypatch, tmp_path):
    store = js.streaming(covariance=True, histogram={"y": (-3, 3)})
    options = {"num_draws": 2000, "store": store}
    with jax.enable_x64():
        run = run_until_interrupt(
            monkeypatch,
            2,
            lambda: js.sample(KEY, make_bivariate_kernel(), START, checkpoint=tmp_path, **options),
        )
    loaded = js.load_run(tmp_path)
    assert loaded.draws is None
    assert loaded.streamed.mean["x"].dtype == run.streamed.mean["x"].dtype
    assert_trees_close(loaded.streamed, js.to_host(run.streamed))
    assert list(loaded.summary()) == ["x", "y"]


@pytest.mark.slow
def test_state_that_is_replaced_during_the_read_is_read_again(monkeypatch, finished, tmp_path):
    directory, read_entry = tmp_path / "run", Storage.read_entry
    run_checksums(directory, 5)

    def save_and_read(self, kind, index):
        if kind == "state":
            monkeypatch.undo()
            run_checksums(directory, 10)
        return read_entry(self, kind, index)

    monkeypatch.setattr(Storage, "read_entry", save_and_read)
    assert_trees_equal(js.load_run(directory).draws, js.to_host(finished[1].draws))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*-*", "no checkpoint in"),
        ("[ds]*", "no draws yet"),
        ("state-*", "last state is missing"),
        ("draws-5", "draws-5 cannot be read"),
    ],
)
def test_missing_entries_are_reported(finished, tmp_path, pattern, message):
    directory = shutil.copytree(finished[0], tmp_path / "run")
    for path in list(directory.glob(pattern)):
        path.unlink()
    with pytest.raises(js.CheckpointError, match=message):
        js.load_run(directory)


def test_structure_keeps_the_names_and_order_of_custom_nodes():
    class Pair(NamedTuple):
        z: int
        a: int

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        width: int
        height: int

    tree = {
        "pair": Pair(0, 1),
        "box": [Box(2, 3), None, (4,)],
        "ordered": OrderedDict(z=5, a=6),
        "integer keys": {10: 7, 9: 8},
        "tuples": {(1, 2): 9},
    }
    structure = json.loads(json.dumps(encode_structure(tree)))
    decoded = decode_structure(structure, jax.tree.leaves(tree))
    np.testing.assert_equal(
        *(
            [(format_key_path(path), x) for path, x in jax.tree.leaves_with_path(t)]
            for t in (decoded, tree)
        )
    )
    assert decoded["box"][0].height == 3
