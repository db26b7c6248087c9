"""The result of `js.sample`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsample.core.checks import Failure
from jaxsample.core.errors import Result
from jaxsample.core.pytree import PyTree, format_array, format_tree, pytree_dataclass, static
from jaxsample.core.sharding import clear_context_mesh, to_host
from jaxsample.core.validation import as_count
from jaxsample.diagnostics import Summary, summary
from jaxsample.diagnostics.streamed import Streamed
from jaxsample.sampling.start import State
from jaxsample.sampling.to_arviz import convert_to_arviz


@pytree_dataclass
class Run(Result):
    """The draws of a set of chains, and the state that continues them.

    Attributes:
        draws: The positions, or the values of `record`, as arrays of shape (chain, draw, ...).
            None with `store=js.streaming()`.
        state: The `js.State` to pass as `start` to continue the run.
        ok: Whether no chain failed. `check()` raises if it is False.
        failures: The message of each nonzero code in `state.status`, at index `code - 1`.
        stats: The kernel's statistics, or None. For `js.tempering`: the ladder, swap rates and
            round trips. For adaptive blocks: `step_sizes`, and for BlackJAX `divergences`.
        streamed: With `store=js.streaming()`, the statistics of the draws. Otherwise None.
        thin: The number of sweeps for each stored draw.
        unstored_sweeps: The number of sweeps since the last stored draw of an interrupted run.
        failure_values: For each failed chain, the value that its message refers to.

    Examples:
        >>> kernel = js.Gaussian.from_covariance([0, 0], [[1, 0.5], [0.5, 1]]).gibbs()
        >>> run = js.sample(key, kernel, num_draws=100)
        >>> run
        Run(draws=float32[4,100,2], ok=True)
        >>> run.discard(40).draws.shape
        (4, 60, 2)
        >>> list(run.summary())
        ['x[0]', 'x[1]']
        >>> run.to_arviz().posterior["x"].shape
        (4, 100, 2)
    """

    draws: PyTree
    state: State
    ok: Array
    failures: tuple[str, ...] = static()
    stats: Any = None
    streamed: Streamed | None = None
    thin: int = static(default=1)
    unstored_sweeps: int = static(default=0)
    failure_values: Array | None = None

    @clear_context_mesh()
    def discard(self, num_draws: int) -> Run:
        """Remove the first stored draws of each chain.

        Args:
            num_draws: The number of stored draws, not sweeps, to remove.

        Returns:
            The run with `draws[:, num_draws:]`.

        Raises:
            ValueError: `num_draws` is negative or would leave no draw, or the run was streamed.
        """
        draw_axis = self.ok.ndim + 1  # jax.vmap puts its axes first.
        stored_count = jax.tree.leaves(self._get_draws())[0].shape[draw_axis]
        count = as_count(num_draws, "discard's num_draws", minimum=0, maximum=stored_count - 1)
        index = (slice(None),) * draw_axis + (slice(count, None),)
        return dataclasses.replace(self, draws=jax.tree.map(lambda x: x[index], self.draws))

    @clear_context_mesh()
    def summary(self) -> Summary:
        """Compute the mean, Monte Carlo error, ESS and R-hat of each scalar.

        Returns:
            The `js.diagnostics.Summary` of `draws` or `streamed`, with the kernel's warnings.

        Raises:
            SamplingError: A chain failed.
            ValueError: The run has batch axes from `jax.vmap` or `lax.scan`.
        """
        self._check_unbatched()
        table = self.streamed.summary() if self.streamed else summary(self.draws)
        kernel_problems = self.stats.get_problems() if self.stats else ()
        return dataclasses.replace(table, problems=(*table.problems, *kernel_problems))

    @clear_context_mesh()
    def to_arviz(self, *, coords: Any = None, dims: Any = None, stats: Sequence[str] = ()) -> Any:
        """Convert the run for ArviZ. This requires the `arviz` extra.

        Args:
            coords: Maps the name of an axis to its labels.
            dims: Maps a variable to the names of its axes after chain and draw.
            stats: The names of recorded values to put in `sample_stats`, such as a log density.

        Returns:
            An `xarray.DataTree`. Its `posterior` group has the draws, and its `sample_stats` group
            has the `sweep` of each draw and the kernel's statistics.

        Raises:
            SamplingError: A chain failed.
            ValueError: The run was streamed or has batch axes, `dims` or `stats` names an unknown
                variable, or a variable is named `chain` or `draw`.
        """
        self._check_unbatched()
        self._get_draws()
        return convert_to_arviz(self, coords, dims, stats)

    def _get_draws(self) -> PyTree:
        """Return `draws`, or raise `ValueError` for a streamed run."""
        if self.draws is None:
            raise ValueError(
                "This run kept no draws, because it had store=js.streaming(). Its statistics are "
                "in run.streamed and run.summary(); to exclude early draws from them, use burn_in."
            )
        return self.draws

    def _check_unbatched(self) -> None:
        if self.check().ok.ndim:
            raise ValueError(
                f"This run has batch shape {self.ok.shape}, from jax.vmap or lax.scan. "
                "Select one run with jax.tree.map(lambda x: x[i], run)."
            )

    def _format_failure(self) -> str:
        status = np.asarray(to_host(self.state.status))
        failed_indices = np.argwhere(status)
        index = tuple(failed_indices[0].tolist())
        failure = to_host(Failure(self.failures, self.state.status, self.failure_values))
        return (
            f"{len(failed_indices):,} of {status.size:,} chains failed. In chain "
            f"{index[0] if status.ndim == 1 else index}, {failure.format_message(index)}."
        )

    def __repr__(self) -> str:
        output = (
            f"streamed={self.streamed}"
            if self.streamed
            else f"draws={format_tree(self.draws):.400}"
        )
        return f"Run({output}, ok={format_array(self.ok)})"
