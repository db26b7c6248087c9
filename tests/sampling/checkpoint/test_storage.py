"""Entries on the disk: their dtypes, checksums and format version, and the paths that are valid."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.sampling.checkpoint import storage
from tests.helpers import assert_trees_equal
from tests.sampling.checksum_kernel import sample_checksums


@pytest.fixture
def entry_path(tmp_path):
    storage.Storage(tmp_path).write_entry("draws", 0, [np.arange(1000)], {"name": "value"})
    return tmp_path / "draws-0"


def overwrite_bytes(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 200] = b"?" * 200
    path.write_bytes(data)


def edit_header(path, **changes):
    with np.load(path) as archive:
        members = dict(archive)
    members["header"] = json.dumps(json.loads(members["header"].item()) | changes).encode()
    with path.open("wb") as file:
        np.savez(file, **members)


def test_entry_keeps_dtypes_and_shapes(tmp_path):
    table = np.arange(6).reshape(2, 3)
    arrays = [table.astype(jnp.bfloat16)[:, 1:], table.T, table[:, :0] > 0, np.array(1j)]
    storage.Storage(tmp_path).write_entry("draws", 0, arrays)
    assert_trees_equal(storage.Storage(tmp_path).read_entry("draws", 0).arrays, arrays)


@pytest.mark.parametrize(
    "corrupt",
    [
        Path.unlink,
        overwrite_bytes,
        lambda path: path.write_text(""),
        lambda path: edit_header(path, facts=1),
    ],
)
def test_corrupted_entry_raises(entry_path, corrupt):
    corrupt(entry_path)
    with pytest.raises(js.CheckpointError, match="is damaged: draws-0"):
        storage.Storage(entry_path.parent).read_entry("draws", 0)


def test_newer_format_raises(entry_path):
    edit_header(entry_path, format=3)
    with pytest.raises(js.CheckpointError, match="Upgrade jaxsample"):
        storage.Storage(entry_path.parent).read_entry("draws", 0)


@pytest.mark.parametrize(
    "directory", ["gs://bucket/run", Path("gs://bucket/run"), Path("s3://bucket/run").absolute()]
)
def test_url_raises_before_any_io(monkeypatch, directory):
    monkeypatch.setattr(storage.Storage, "__init__", lambda *_: pytest.fail("Opened the storage."))
    with pytest.raises(TypeError, match="local directory"):
        sample_checksums(num_draws=1, checkpoint=directory)
    with pytest.raises(TypeError, match="local directory"):
        js.load_run(directory)


@pytest.mark.parametrize("root", ["gs", "s3", "az", "hf"])
def test_local_path_with_a_cloud_prefix_never_reaches_orbax(monkeypatch, root):
    directory = storage.resolve_directory(f"/{root}/run", "checkpoint")
    assert directory == Path(f"/{root}/run")
    monkeypatch.setattr(storage, "read_orbax_entry", lambda _: pytest.fail("Called Orbax."))
    monkeypatch.setattr(Path, "is_dir", lambda _: True)  # As for an entry of format 1.
    with pytest.raises(js.CheckpointError, match=f"outside /{root}"):
        storage.Storage(directory).read_entry("call", 0)
