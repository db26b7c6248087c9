"""The protocol that every Markov kernel implements."""

import abc
from typing import Any

import jax
from jax import Array

from jaxsample.core.checks import Check, Failure
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import PyTree, format_tree
from jaxsample.core.sharding import ChainSharding
from jaxsample.core.validation import as_arrays
from jaxsample.random.streams import Stream


class KernelStatistics(abc.ABC):
    """Base class of `run.stats`: a pytree of a kernel's diagnostics, such as acceptance rates."""

    def get_problems(self) -> tuple[str, ...]:
        """Return the warnings that `run.summary()` reports for the kernel.

        Returns:
            One sentence for each indication that the draws are unreliable.
        """
        return ()

    @abc.abstractmethod
    def get_chain_arrays(self) -> dict[str, tuple[Array, tuple[str, ...]]]:
        """Return the statistics that `run.to_arviz()` exports.

        Returns:
            For each name, an array with chains on the first axis, and the names of its other axes.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}{format_tree(vars(self))}"


class Kernel(abc.ABC):
    """Base class of Markov kernels: one sweep x → x′, such that x ~ p implies x′ ~ p.

    A kernel is a pytree, and updates all chains at once. Its *state* has a private layout. A
    *position* is the value that users see, with chains on the first axis. A run continues from
    `with_tuning(init(position(state)), tuning(state))`, which must give the same chains as
    `state`.

    A subclass is a `js.pytree_dataclass` that defines `init`, `step`, `position` and `status`, and
    `failures` if `status` can be nonzero. The other members are optional.

    Examples:
        An autoregressive kernel that leaves N(0, 1) invariant:

        >>> @js.pytree_dataclass
        ... class Autoregression(js.Kernel):
        ...     correlation: float
        ...     failures = ("correlation must be from -1 to 1",)
        ...
        ...     def init(self, positions):
        ...         return positions.astype(float)
        ...
        ...     def step(self, stream, chains, state):
        ...         keys = jax.vmap(lambda chain: stream.for_chain(chain).as_key())(chains)
        ...         noise = jax.vmap(js.random.normal)(keys)
        ...         return self.correlation * state + jnp.sqrt(1 - self.correlation**2) * noise
        ...
        ...     def position(self, state):
        ...         return state
        ...
        ...     def status(self, state):
        ...         return jnp.isnan(state).astype(jnp.int32)
        >>> run = js.sample(key, Autoregression(0.5), 0, num_chains=4096, num_draws=2, burn_in=20)
        >>> bool(abs(np.asarray(run.draws).prod(axis=1).mean() - 0.5) < 0.1)
        True
    """

    @abc.abstractmethod
    def init(self, positions: PyTree) -> PyTree:
        """Validate the initial positions, and convert them to a state.

        Args:
            positions: Pytree of arrays with chains on the first axis.

        Returns:
            The state, a pytree of arrays in any layout.
        """

    @abc.abstractmethod
    def step(self, stream: Stream, chains: Array, state: PyTree) -> PyTree:
        """Apply one sweep to every chain.

        Operations that do not depend on `state` may be computed in advance, for many sweeps at
        once.

        Args:
            stream: This sweep's random stream. `stream.for_chain(index)` is that of one chain.
            chains: The global index of each chain in `state`. On a mesh, those of one device.
            state: The result of `init` or of the previous sweep.

        Returns:
            The new state, with the structure, shapes and dtypes of `state`.
        """

    @abc.abstractmethod
    def position(self, state: PyTree) -> PyTree:
        """Extract the positions from a state.

        Args:
            state: The result of `init` or `step`.

        Returns:
            Pytree of arrays with chains on the first axis.
        """

    @abc.abstractmethod
    def status(self, state: PyTree) -> Array:
        """Report which chains have failed. A failure must persist through later sweeps.

        Args:
            state: The result of `init` or `step`.

        Returns:
            An int32 for each chain: 0, or the one-based index of its message in `failures`.
        """

    @property
    def failures(self) -> tuple[str, ...]:
        """One error message for each nonzero `status`, which names the cause and the remedy."""
        return ()

    @property
    def num_chains(self) -> int | None:
        """The required number of chains if the kernel has per-chain parameters, or else None."""
        return None

    @property
    def chains_together(self) -> int:
        """The number of consecutive chains that share random words, and so must share a device."""
        return 1

    def random_start(self, key: Array) -> PyTree:
        """Draw an initial position, for a call of `js.sample` without `start`.

        Args:
            key: The PRNG key of one chain.

        Returns:
            The position of one chain, with no chain axis.

        Raises:
            ValueError: The kernel does not override this method.
        """
        raise ValueError(
            f"{type(self).__name__} has no default start. Pass one position, a function of a key, "
            "js.per_chain(positions) or run.state as the third argument of js.sample."
        )

    def on(self, sharding: ChainSharding) -> Kernel:
        """Specialize the kernel to one device's chains. It is called inside `jax.shard_map`.

        Args:
            sharding: The assignment of chains to devices. Its `take_local_rows` slices a per-chain
                parameter.

        Returns:
            The kernel for this device. By default, this kernel.
        """
        return self

    def recorded(self, function: PartitionedPyTree | None, state: PyTree) -> PyTree:
        """Compute the draw to store. Override this to evaluate `function` in the state's layout.

        Args:
            function: The `record` argument of `js.sample`, a function of one position, or None.
            state: The state after a sweep.

        Returns:
            `function` of each position, or the positions if it is None, with chains first.
        """
        return apply_record_function(function, self.position(state))

    def warming_up(self) -> Kernel:
        """Return the kernel for burn-in sweeps, which may adapt the tuning in the state.

        Returns:
            A kernel with the same state layout. By default, this kernel.
        """
        return self

    def tuning(self, state: PyTree) -> PyTree:
        """Extract what a continued run needs besides the positions, such as step sizes.

        Args:
            state: The result of `init` or `step`.

        Returns:
            Pytree of arrays with chains on the first axis. By default, None.
        """
        return None

    def with_tuning(self, state: PyTree, tuning: PyTree) -> PyTree:
        """Apply the tuning of an earlier run to a new state.

        Args:
            state: The result of `init`.
            tuning: A result of `tuning`, possibly that of a different kernel.

        Returns:
            The state with the compatible parts of `tuning`. By default, `state`.
        """
        return state

    def statistics(self, tuning: PyTree) -> KernelStatistics | None:
        """Compute `run.stats`.

        Args:
            tuning: The result of `tuning` for the final state.

        Returns:
            The kernel's diagnostics. By default, None.
        """
        return None

    def get_failure(self, state: PyTree) -> Failure:
        """Pair `status` with its messages. Override this if the messages depend on the state.

        Args:
            state: The result of `init` or `step`.

        Returns:
            The messages, each chain's status code and, optionally, its offending value.
        """
        return Failure(tuple(self.failures), self.status(state))

    def check_final_state(self, state: PyTree) -> list[Check]:
        """Evaluate the checks that are too expensive to run after every sweep.

        Args:
            state: The state after the last sweep.

        Returns:
            Checks with one entry for each chain. By default, none.
        """
        return []

    def __repr__(self) -> str:
        label = getattr(self, "model", None) or getattr(self, "names", "…")
        return f"{type(self).__name__}({label})"


def apply_record_function(function: PartitionedPyTree | None, positions: PyTree) -> PyTree:
    """Return `function` of each chain's position, or `positions` if `function` is None."""
    if function is None:
        return positions
    return jax.vmap(lambda x: as_arrays(function(x), "a recorded value"))(positions)


def as_kernel(kernel: Any, name: str) -> Kernel:
    """Return `kernel`, or raise a `TypeError` that names the argument if it is not a `Kernel`."""
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{name} must come from js.gibbs(...) or a model's .gibbs(), but got {kernel!r:.80}."
        )
    return kernel
