"""The summary table, for a terminal and for a notebook."""

import collections
import dataclasses
import html
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample.core.pytree import PyTree
from jaxsample.core.sharding import to_host
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import is_number_list
from jaxsample.diagnostics.convergence import map_over_scalars
from jaxsample.diagnostics.estimators import ScalarDraws
from jaxsample.diagnostics.names import name_scalars, name_variables
from jaxsample.diagnostics.outliers import ChainStatistics, classify_chains
from jaxsample.diagnostics.problems import (
    MAX_RHAT,
    MIN_ESS,
    DegeneracyFlags,
    describe_outliers,
    describe_rows,
)

_MAX_ROWS_SHOWN = 30
_MAX_MEAN_DIGITS = 17


class Row(NamedTuple):
    """One scalar's row in the summary of stored draws.

    Every row type starts with `mean`, `sd` and `mcse`, has ESS fields next, and ends with R-hat.

    Attributes:
        mean: The mean over all chains and draws.
        sd: The standard deviation.
        mcse: The result of `js.diagnostics.mcse`.
        ess_bulk: The result of `js.diagnostics.ess_bulk`.
        ess_tail: The result of `js.diagnostics.ess_tail`.
        rhat: The result of `js.diagnostics.rhat`.
    """

    mean: float
    sd: float
    mcse: float
    ess_bulk: float
    ess_tail: float
    rhat: float


class VariableStatistics(NamedTuple):
    """The inputs of the table for one variable. Arrays end in the variable's shape."""

    origin: Any
    columns: tuple[Any, ...]
    """The fields of a row, with the mean as an offset from `origin`."""
    flags: DegeneracyFlags
    chains: ChainStatistics


def summary(draws: PyTree) -> Summary:
    """Tabulate the `mean`, `sd`, `mcse`, `ess_bulk`, `ess_tail` and `rhat` of every scalar.

    Args:
        draws: An array shaped (chain, draw, ...), or a pytree of such arrays.

    Returns:
        The table, with a message for each problem that the diagnostics detect.

    Raises:
        TypeError: `draws` is traced.
        ValueError: `draws` has no scalars, or an array has fewer than 2 axes or 4 draws in a chain.

    Examples:
        >>> table = js.diagnostics.summary({"z": np.random.default_rng(0).normal(size=(4, 500))})
        >>> list(table), round(table["z"].sd), table.converged
        (['z'], 1, True)
    """
    if is_traced(draws):
        raise TypeError(
            "summary needs concrete draws, so it cannot run under jit. The other functions in "
            "js.diagnostics can."
        )
    leaves = jax.tree.leaves_with_path(draws, is_leaf=is_number_list)
    variables = [to_host(map_over_scalars(_compute_statistics, leaf)) for _, leaf in leaves]
    return build_summary(Row, [path for path, _ in leaves], variables)


def build_summary(
    row_type: Any, paths: Sequence[Any], variables: Sequence[VariableStatistics]
) -> Summary:
    """Return a table with rows of `row_type`, given each variable's key path and host arrays."""
    shapes = [np.shape(variable.origin) for variable in variables]
    scalar_count = sum(np.size(variable.origin) for variable in variables)
    if not scalar_count:
        raise ValueError(f"The draws have no scalars to summarize: their shapes are {shapes}.")
    rows, flags, outliers = {}, {}, {}
    for name, variable in zip(name_variables(paths, shapes), variables, strict=True):
        if not np.size(variable.origin):
            continue
        mean_offset, *columns = variable.columns
        with np.errstate(all="ignore"):
            mean = np.add(variable.origin, mean_offset, dtype=np.float64)
        kinds = classify_chains(variable.chains, scalar_count)
        for scalar, row, scalar_flags, scalar_kinds in zip(
            name_scalars(name, np.shape(mean)),
            _transpose_columns([mean, *columns]),
            _transpose_columns(variable.flags),
            kinds,
            strict=True,
        ):
            rows[scalar], flags[scalar] = row_type(*row), DegeneracyFlags(*scalar_flags)
            if scalar_kinds.any():
                outliers[scalar] = scalar_kinds
    problems = *describe_rows(rows, flags), *describe_outliers(outliers)
    indices = {name: tuple(np.flatnonzero(kinds).tolist()) for name, kinds in outliers.items()}
    return Summary(rows, problems, indices)


def _transpose_columns(columns: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    return zip(*(np.ravel(column).tolist() for column in columns), strict=True)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary(Mapping[str, Row]):
    """A mapping from each scalar's name, such as "x" or "beta[2]", to its row. Prints as a table.

    Attributes:
        rows: The mapping as a dict.
        problems: A message for each of: R-hat above 1.01; ESS below 400; draws that are constant,
            quantized or not finite; and each kind of outlier chain.
        outlier_chains: Maps the name of each scalar that has outlier chains to their indices, in
            ascending order.

    Examples:
        >>> draws = np.random.default_rng(0).normal(size=(4, 500))
        >>> draws[2] += 100
        >>> table = js.diagnostics.summary(draws)
        >>> table.converged, table.outlier_chains, table["x"].rhat > 1.01
        (False, {'x': (2,)}, True)
    """

    rows: dict[str, Row]
    problems: tuple[str, ...]
    outlier_chains: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    @property
    def converged(self) -> bool:
        """Whether `problems` is empty. That is evidence of convergence, and not a proof."""
        return not self.problems

    def __getitem__(self, name: str) -> Row:
        return self.rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        cells = self._format_cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:], strict=True)])
            for name, *values in cells
        ]
        return "\n".join([*lines, "", *self._format_notes()])

    def _repr_html_(self) -> str:
        def wrap_in_tags(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        header, *rows = self._format_cells()
        body = "".join(
            f"<tr>{wrap_in_tags('th', row[:1])}{wrap_in_tags('td', row[1:])}</tr>" for row in rows
        )
        head = f"<tr>{wrap_in_tags('th', header)}</tr>"
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        return table + wrap_in_tags("p", self._format_notes())

    def _format_cells(self) -> list[list[str]]:
        descending_rhat = sorted(self, key=lambda name: -np.nan_to_num(self[name][-1], nan=np.inf))
        # Select rows round-robin over the variables, so that a long vector cannot hide others.
        counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        round_robin = sorted(descending_rhat, key=lambda name: next(counters[_remove_index(name)]))
        shown_names = set(round_robin[:_MAX_ROWS_SHOWN])
        rows = [[name, *_format_row(row)] for name, row in self.items() if name in shown_names]
        return [["", *self[descending_rhat[0]]._fields], *rows]

    def _format_notes(self) -> list[str]:
        notes = list(self.problems) or [
            f"No problems detected: R-hat is at most {MAX_RHAT} and ESS at least {MIN_ESS}."
        ]
        if len(self) > _MAX_ROWS_SHOWN:
            prefix = f"Showing {_MAX_ROWS_SHOWN} of {len(self):,} rows"
            notes.insert(0, f"{prefix}: the highest R-hats of each variable.")
        return notes


def _compute_statistics(scalar_draws: ScalarDraws) -> VariableStatistics:
    columns = (
        scalar_draws.compute_mean_offset(),
        scalar_draws.compute_sd(),
        scalar_draws.compute_mcse(),
        scalar_draws.compute_ess_bulk(),
        scalar_draws.compute_ess_tail(),
        scalar_draws.compute_rhat(),
    )
    flags = DegeneracyFlags(
        scalar_draws.is_finite,
        scalar_draws.is_constant,
        scalar_draws.is_every_chain_constant,
        scalar_draws.detect_quantization(),
        is_variance_out_of_range=False,
    )
    chains = scalar_draws.compute_chain_statistics()
    return VariableStatistics(scalar_draws.origin, columns, flags, chains)


def _remove_index(name: str) -> str:
    return re.sub(r"\[[\d, ]+\]$", "", name)


def _format_row(row: Row) -> list[str]:
    # Enough digits of the mean to show its error, or its spread if the error is undefined.
    error = row.mcse if row.mcse > 0 else row.sd
    ratio = abs(row.mean) / error if error > 0 else np.nan
    digits = int(np.clip(np.log10(ratio) + 2, 2, _MAX_MEAN_DIGITS)) if 0 < ratio < np.inf else 4
    sizes = [f"{size:,.0f}" for size in row[3:-1]]
    return [
        f"{row.mean:#.{digits}g}",
        f"{row.sd:#.4g}",
        f"{row.mcse:#.2g}",
        *sizes,
        f"{row[-1]:.3f}",
    ]
