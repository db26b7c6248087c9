"""A checkpoint resumes exactly, or raises an error that names the cause and stays unchanged."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.sampling.checkpoint import signature, storage
from tests import stored_calls
from tests.helpers import (
    KEY,
    assert_trees_close,
    assert_trees_equal,
    run_until_interrupt,
)
from tests.sampling.checksum_kernel import sample_checksums

SHIFT = np.zeros(1000, np.float32)


def add_data(key, rest, data):
    return js.random.uniform(key) + data.mean() + jnp.mean(SHIFT)


def subtract_data(key, rest, data):
    return js.random.uniform(key) - data.mean() + jnp.mean(SHIFT)


def normal_log_density(x, rest, params):
    return -0.5 * x**2


def run_sampler(directory, key=KEY, block=add_data, data=(1, 2, 3), start=0, **options):
    kernel = js.gibbs({"x": block}, list(data))
    options = {"num_draws": 600, "checkpoint_seconds": 0} | options
    return js.sample(key, kernel, {"x": start}, checkpoint=directory, **options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def make_full_streaming():
    return js.streaming(covariance=True, histogram=(-3, 3))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    return directory, run_sampler(directory)


@pytest.fixture
def directory(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


@pytest.fixture(scope="module")
def longer_run():
    return run_sampler(None, num_draws=1200)


def test_finished_run_is_returned_without_writing(finished, directory):
    files = read_files(directory)
    run = run_sampler(directory, key=jax.random.PRNGKey(0), data=(1.0, 2.0, 3.0))
    assert_trees_equal(run.draws, finished[1].draws)
    assert read_files(directory) == files


@pytest.mark.slow
def test_finished_run_can_be_extended(directory, longer_run):
    assert_trees_equal(run_sampler(directory, num_draws=1200), longer_run)


@pytest.mark.slow
def test_draws_resume_without_the_mesh(monkeypatch, tmp_path, mesh):
    options = {"num_chains": 10, "num_draws": 1000}
    run_until_interrupt(
        monkeypatch, 3, lambda: sample_checksums(checkpoint=tmp_path, mesh=mesh, **options)
    )
    run = sample_checksums(checkpoint=tmp_path, **options)
    assert_trees_equal(run, sample_checksums(**options))


@pytest.mark.slow
def test_streaming_sums_load_and_resume_on_another_device_count(monkeypatch, tmp_path, mesh):
    options = {"store": make_full_streaming(), "num_chains": 10, "num_draws": 2000}
    three_devices = jax.sharding.Mesh(mesh.devices.ravel()[:3], "chains")
    partial = run_until_interrupt(
        monkeypatch, 3, lambda: run_sampler(tmp_path, mesh=three_devices, **options)
    )
    assert_trees_close(js.load_run(tmp_path).streamed, js.to_host(partial.streamed))
    run = run_sampler(tmp_path, mesh=mesh, **options)
    assert_trees_close(js.to_host(run), js.to_host(run_sampler(None, **options)))


@pytest.mark.slow
def test_process_killed_at_each_step_of_a_save(tmp_path):
    """Each process resumes the last one's run, and is killed during a write or a removal."""
    for kill_point in stored_calls.KILL_POINTS:
        with stored_calls.start_process("run_until_killed", tmp_path, *kill_point) as process:
            assert process.wait() == -signal.SIGKILL
    assert list(tmp_path.glob("state-*"))
    run = sample_checksums(num_draws=1000, checkpoint=tmp_path)
    assert_trees_equal(run, sample_checksums(num_draws=1000))
    assert not list(tmp_path.glob("*tmp*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": jax.random.key(1)}, "key was"),
        ({"data": (1, 2, 3.001)}, r"kernel.params was \[1.0, 2.0, 3.0\]"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({"start": 1}, r"start\[.x.\] was 0.0, and is now 1.0"),
                ({"thin": 2}, "thin was 1, and is now 2"),
                ({"num_draws": 599}, "num_draws=599"),
                ({"store": js.streaming()}, "streaming .* was None"),
            ]
        ),
    ],
)
def test_changed_argument_raises(directory, change, message):
    files = read_files(directory)
    with pytest.raises(js.CheckpointError, match=message):
        run_sampler(directory, **change)
    assert read_files(directory) == files


@pytest.mark.slow
@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block": subtract_data}, "the code of subtract_data"),
        ({"record": lambda position: position["x"]}, "different call"),
        ({}, "add_data: SHIFT has changed"),
    ],
)
def test_changed_function_raises(monkeypatch, directory, change, message, is_upgraded):
    if is_upgraded:
        monkeypatch.setattr(signature, "_compute_library_digest", lambda: "upgraded")
    if not change:
        monkeypatch.setitem(globals(), "SHIFT", np.float32(np.arange(1000) == 500) / 1000)
    files = read_files(directory)
    with pytest.raises(js.CheckpointError, match=message):
        run_sampler(directory, **change)
    assert read_files(directory) == files


@pytest.mark.slow
@pytest.mark.parametrize("name", ["call-0", "draws-0", "state-600"])
@pytest.mark.parametrize("is_missing", [False, True])
def test_damaged_checkpoint_raises(directory, name, is_missing):
    (directory / name).write_text("")
    if is_missing:
        (directory / name).unlink()
    files = read_files(directory)
    with pytest.raises(js.CheckpointError, match="is damaged"):
        run_sampler(directory)
    assert read_files(directory) == files


@pytest.mark.slow
def test_full_disk_keeps_the_previous_save(directory, longer_run):
    """A limit on the size of files makes a write fail halfway, as a full disk does."""
    files, limits = read_files(directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(js.CheckpointError, match="disk full"):
            run_sampler(directory, num_draws=1200, checkpoint_seconds=60)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(directory) == files
    assert_trees_equal(run_sampler(directory, num_draws=1200), longer_run)


def test_concurrent_call_raises_and_load_run_does_not(monkeypatch, finished, directory, longer_run):
    write_entry, loaded_runs = storage.Storage.write_entry, []

    def call_concurrently_and_write(self, kind, *arguments):
        if kind == "state" and not loaded_runs:
            loaded_runs.append(js.load_run(directory))
            with pytest.raises(js.CheckpointError, match="in use by another call"):
                run_sampler(directory)
            with ThreadPoolExecutor(1) as pool, pytest.raises(js.CheckpointError, match="in use"):
                pool.submit(run_sampler, directory).result()
        write_entry(self, kind, *arguments)

    monkeypatch.setattr(storage.Storage, "write_entry", call_concurrently_and_write)
    run_sampler(directory, num_draws=1200)
    assert_trees_equal(loaded_runs[0].draws, js.to_host(finished[1].draws))
    assert_trees_equal(js.load_run(directory).draws, js.to_host(longer_run.draws))


@pytest.mark.slow
def test_lock_is_released_when_its_process_is_killed(finished, directory):
    with stored_calls.start_process("hold_lock", directory, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"locked\n"
            with pytest.raises(js.CheckpointError, match="in use by another call"):
                run_sampler(directory)
        finally:
            process.kill()
    assert_trees_equal(run_sampler(directory).draws, finished[1].draws)


@pytest.mark.slow
def test_read_only_directory_is_read_but_not_written(monkeypatch, finished, directory):
    def raise_read_only_error(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(filelock, "FileLock", raise_read_only_error)
    files = read_files(directory)
    assert_trees_equal(run_sampler(directory).draws, finished[1].draws)
    with pytest.raises(js.CheckpointError, match="Read-only file system"):
        run_sampler(directory, num_draws=1200)
    assert read_files(directory) == files


def test_state_is_removed_only_after_its_replacement_is_flushed(monkeypatch, directory):
    fsync, snapshots = os.fsync, []

    def record_fsync(descriptor):
        fsync(descriptor)
        names = {path.stat().st_ino: path.name for path in (directory, *directory.iterdir())}
        states = {path.name for path in directory.glob("state-*")}
        snapshots.append((names.get(os.fstat(descriptor).st_ino), states))

    monkeypatch.setattr(os, "fsync", record_fsync)
    run_sampler(directory, num_draws=1200, checkpoint_seconds=60)
    assert snapshots == [
        ("draws-600.tmp", {"state-600"}),
        (directory.name, {"state-600"}),
        ("state-1200.tmp", {"state-600", "state-1200.tmp"}),
        (directory.name, {"state-600", "state-1200"}),
    ]
    assert not (directory / "state-600").exists()


def test_missing_extra_names_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "filelock", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "jaxsample\[checkpoint\]"'):
        run_sampler(tmp_path)


@pytest.mark.slow
def test_resuming_during_burn_in_and_within_a_draw(monkeypatch, tmp_path):
    def sample(directory):
        return sample_checksums(burn_in=300, num_draws=3, thin=300, checkpoint=directory)

    for chunk_count in (2, 5):
        partial = run_until_interrupt(monkeypatch, chunk_count, lambda: sample(tmp_path))
    assert partial.unstored_sweeps
    assert_trees_equal(sample(str(tmp_path)), sample(None))
    assert len(list(tmp_path.glob("state-*"))) == 1


@pytest.mark.slow
@pytest.mark.optimized
def test_adaptation_resumes_bit_for_bit(monkeypatch, tmp_path):
    def sample(directory):
        kernel = js.gibbs({"x": js.metropolis(normal_log_density)})
        return js.sample(KEY, kernel, {"x": 0}, burn_in=300, num_draws=100, checkpoint=directory)

    partial = run_until_interrupt(monkeypatch, 2, lambda: sample(tmp_path))
    assert partial.state.sweep_count.tolist()[1] < 300
    assert_trees_equal(sample(tmp_path), sample(None))


@pytest.mark.slow
@pytest.mark.optimized
def test_streaming_resumes_bit_for_bit(monkeypatch, tmp_path):
    options = {"num_draws": 40_000, "store": make_full_streaming(), "checkpoint_seconds": 60}
    run_until_interrupt(monkeypatch, 5, lambda: run_sampler(tmp_path, **options))
    assert_trees_equal(run_sampler(tmp_path, **options), run_sampler(None, **options))
