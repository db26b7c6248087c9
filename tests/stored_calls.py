"""Calls that subprocesses make: to be killed, to hold a lock, or to share a mesh.

tests/checkpoints has interrupted runs of the calls in `FIXTURES`. They store a digest of the source
text of `noisy`, so its text, including its name, must not change.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices
lazy import pytest

import jaxsample as js
from jaxsample.sampling import chunked_execution
from jaxsample.sampling.checkpoint.storage import Storage
from tests.sampling.checksum_kernel import sample_checksums

# A method of `Path`, and the call of it at which each process is killed. The first `unlink` of a
# process removes the temporary file that the previous process left.
KILL_POINTS = ("replace", 1), ("replace", 3), ("replace", 3), ("unlink", 2)


def noisy(key, rest, data):
    return data.mean() + js.random.normal(key, (2,))


def run_gibbs_with_checkpoint(directory, **options):
    kernel, start = js.gibbs({"x": noisy}, [1.0, 2.0]), {"x": [0, 0]}
    options = {"num_chains": 3, "num_draws": 1000, "checkpoint_seconds": 0} | options
    return js.sample(jax.random.key(0), kernel, start, checkpoint=directory, **options)


def run_tempering_with_checkpoint(directory, **options):
    kernel = js.tempering(js.Ising.lattice(4, [0.3, 1.1, -0.7, 0.9]), betas=[1, 0.5, 0])
    options = {"num_chains": 3, "num_draws": 300, "burn_in": 20} | options
    return js.sample(jax.random.key(0), kernel, checkpoint=directory, **options)


def run_streaming_with_checkpoint(directory, **options):
    store = js.streaming(covariance=True, histogram=(0, 3), bins=3)
    return run_gibbs_with_checkpoint(directory, store=store, **options)


FIXTURES = {"tempered": run_tempering_with_checkpoint, "streamed": run_streaming_with_checkpoint}


def start_process(function_name, *arguments, **options):
    """Call a function of this module in a new process, which receives the arguments as strings."""
    return subprocess.Popen(
        [sys.executable, "-m", __name__, function_name, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        **options,
    )


def send_signal_at_call(cls, method_name, call_number, signal_number):
    """Make this process signal itself before the `call_number`-th call of a method, from 1."""
    method, call_numbers = getattr(cls, method_name), itertools.count(1)

    def signal_and_call(*arguments, **options):
        if next(call_numbers) == call_number:
            os.kill(os.getpid(), signal_number)
        return method(*arguments, **options)

    setattr(cls, method_name, signal_and_call)


def run_until_killed(directory, method_name, call_number):
    send_signal_at_call(Path, method_name, int(call_number), signal.SIGKILL)
    sample_checksums(num_draws=1000, checkpoint=directory, checkpoint_seconds=0)


def hold_lock(directory):
    with Storage(Path(directory)).hold_lock():
        print("locked", flush=True)
        signal.pause()


def check_processes_without_mesh(directory, process_index):
    """Process 1 cannot use the directory that process 0 has locked, but can use a separate one."""
    shared_directory = Path(directory, "shared")
    with Storage(shared_directory).hold_lock() if process_index == 0 else contextlib.nullcontext():
        sync_global_devices("locked")
        if process_index == 1:
            with pytest.raises(js.CheckpointError, match="only if `mesh` spans them"):
                sample_checksums(num_draws=5, checkpoint=shared_directory)
        sync_global_devices("checked")
    separate_directory = Path(directory, f"process-{process_index}")
    run = sample_checksums(num_draws=5, checkpoint=separate_directory)
    np.testing.assert_array_equal(js.load_run(separate_directory).draws, run.draws)


def run_distributed_worker(directory, port, process_index):
    """Only process 1 receives SIGINT, and only process 0 writes the checkpoint."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address, process_index = f"127.0.0.1:{port}", int(process_index)
    jax.distributed.initialize(
        address,
        2,
        process_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.make_mesh((4,), ("chains",))
    scheduler = chunked_execution.ChunkScheduler
    send_signal_at_call(scheduler, "iterate_chunks", process_index, signal.SIGINT)
    options = {"mesh": mesh, "num_chains": 8, "checkpoint": Path(directory, "run")}
    with pytest.raises(js.Interrupted):
        sample_checksums(num_draws=200, **options)
    run = sample_checksums(num_draws=200, **options)
    assert not run.draws.is_fully_addressable
    continued = sample_checksums(run.state, num_draws=5, mesh=mesh)
    streamed = run_streaming_with_checkpoint(None, mesh=mesh, num_chains=7).streamed
    check_processes_without_mesh(directory, process_index)
    np.savez(
        Path(directory, str(process_index)),
        draws=js.to_host(run.draws),
        mean=run.summary()["x[1]"].mean,
        covariance=streamed.covariance,
        counts=streamed.histogram["x"].counts,
        continued=js.to_host(continued.draws),
    )


if __name__ == "__main__":
    chunked_execution._CHUNK_SECONDS = 0
    signal.signal(signal.SIGINT, signal.default_int_handler)
    globals()[sys.argv[1]](*sys.argv[2:])
