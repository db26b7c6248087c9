"""`js.sample`: the entry point that validates its arguments and executes a program."""

import os
from typing import Any, Literal

from jax import Array
from jax.sharding import Mesh

from jaxsample.core.sharding import ChainSharding
from jaxsample.core.trace_state import is_eager
from jaxsample.core.validation import as_count
from jaxsample.diagnostics.streaming import Streaming
from jaxsample.kernel import Kernel, as_kernel
from jaxsample.random.streams import as_key
from jaxsample.sampling.batching import SweepCounts
from jaxsample.sampling.checkpoint.checkpointer import Checkpointer
from jaxsample.sampling.execution import execute_program
from jaxsample.sampling.program import SamplingProgram
from jaxsample.sampling.recording import Record, capture_record
from jaxsample.sampling.run import Run
from jaxsample.sampling.start import normalize_start


def sample(
    key: Array,
    kernel: Kernel,
    start: Any = None,
    *,
    num_draws: int,
    num_chains: int | None = None,
    burn_in: int = 0,
    thin: int = 1,
    record: Record | None = None,
    store: Literal["device", "host"] | Streaming = "device",
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
    progress: bool | None = None,
) -> Run:
    """Run independent Markov chains, and return their draws as (chain, draw, ...).

    Each chain is x₀ = start, xₜ ~ kernel(· | xₜ₋₁). Draw k, counted from 1, is xₜ or `record(xₜ)`
    at t = burn_in + k · thin. One call runs at most 2³¹ − 1 sweeps.

    Args:
        key: A JAX key. The same key and `run.state` continue a run bit for bit.
        kernel: From `js.gibbs` or its other forms, a model's `gibbs()`, or `js.tempering`.
        start: One position for all chains, a function from a key to a position,
            `js.per_chain(positions)`, or `run.state`. Built-in models need none.
        num_draws: The number of draws to store for each chain. The start is not one of them.
        num_chains: By default the number of chains in `start` or in the kernel, or else 4.
        burn_in: The number of initial sweeps, which are not stored. Adaptation happens in them.
        thin: The number of sweeps for each stored draw.
        record: What to store instead of the position: a function of one chain's position, a dict
            of such functions, or the names of variables, as in `record=["mean"]`.
        store: `"device"` for JAX arrays, `"host"` for NumPy arrays, or `js.streaming()` to keep
            only the statistics of the draws.
        mesh: The devices to divide the chains among. It does not change the random bits.
        checkpoint: A local directory to save the run in. The same call resumes from it.
        checkpoint_seconds: The sampling time between two saves.
        progress: Whether to show a progress bar. By default a run shows one after a second, in a
            terminal or a notebook.

    Returns:
        A `js.Run`.

    Raises:
        SamplingError: A chain failed. Under `jit` or `vmap` its draws are filled with NaN, or the
            dtype's sentinel, instead: `run.ok` is False, and `run.check()` raises.
        Interrupted: Ctrl-C was pressed. The exception's `result` is the partial run.
        CheckpointError: The checkpoint is damaged, in use, from another call, or not writable.
        MemoryError: The run cannot fit in memory. No sweep has run.
        TypeError: An argument has the wrong type, or `store="host"` or `checkpoint` is used under
            a JAX transformation.
        ValueError: A count is out of range, or the arguments disagree on the number of chains.

    Examples:
        >>> kernel = js.Gaussian.from_covariance([0, 0], [[1, 0.5], [0.5, 1]]).gibbs()
        >>> js.sample(key, kernel, num_draws=100).draws.shape
        (4, 100, 2)
    """
    key, kernel = as_key(key), as_kernel(kernel, "kernel")
    if isinstance(start, Run):
        raise TypeError("start is a js.Run. To continue it, pass run.state as start.")
    start, num_chains = normalize_start(start, num_chains, kernel)
    num_draws, thin = as_count(num_draws, "num_draws"), as_count(thin, "thin")
    counts = SweepCounts(as_count(burn_in, "burn_in", minimum=0), num_draws, thin)
    as_count(counts.total, "The number of sweeps, burn_in + num_draws * thin,")
    streaming = store.plan_batches(num_chains, num_draws) if isinstance(store, Streaming) else None
    if not streaming and store not in ("device", "host"):
        raise ValueError(
            f"store must be 'device', 'host' or js.streaming(), but got {store!r:.80}."
        )
    keep_on_host = store == "host"
    if (keep_on_host or checkpoint is not None) and not is_eager():
        argument = "store='host'" if keep_on_host else f"checkpoint={checkpoint!r:.80}"
        raise TypeError(f"{argument} requires an eager call. Call js.sample outside jit and vmap.")
    sharding = ChainSharding.create(num_chains, mesh, kernel.chains_together)
    program = SamplingProgram(key, kernel, sharding, counts, capture_record(record), streaming)
    checkpointer = (
        None if checkpoint is None else Checkpointer(program, checkpoint, checkpoint_seconds)
    )
    return execute_program(
        program, start, progress, checkpointer=checkpointer, keep_on_host=keep_on_host
    )
