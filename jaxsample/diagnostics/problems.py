"""The messages with which a summary reports why its draws are unreliable."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsample.diagnostics.outliers import OutlierKind

MAX_RHAT = 1.01
MIN_ESS = 400
_MAX_ITEMS_SHOWN = 4

_PRECISION_REMEDY = "Center the variable near 0, or enable jax_enable_x64 if it is not float64."
_OUTLIER_DESCRIPTIONS = {
    OutlierKind.CONSTANT: "stuck at a constant value",
    OutlierKind.DISTANT: "far from the other chains for some or all draws",
    OutlierKind.LARGE_SPREAD: "with a far larger spread than the other chains",
    OutlierKind.SMALL_SPREAD: "with a far smaller spread or far fewer moves than the other chains",
}


class DegeneracyFlags(NamedTuple):
    """Why the diagnostics of a scalar may be NaN or inaccurate. Booleans, or arrays of them."""

    is_finite: Any
    is_constant: Any
    is_every_chain_constant: Any
    is_quantized: Any
    is_variance_out_of_range: Any


def describe_rows(
    rows: Mapping[str, Sequence[float]], flags: Mapping[str, DegeneracyFlags]
) -> Iterator[str]:
    """Yield one message for each kind of problem in the rows, with the scalars that have it."""
    names_by_template: dict[str, list[str]] = {}
    for name, row in rows.items():
        for template in _select_templates(row, flags[name]):
            names_by_template.setdefault(template, []).append(name)
    for template, names in names_by_template.items():
        yield template.format(_format_list(names))


def describe_outliers(outliers: Mapping[str, np.ndarray]) -> Iterator[str]:
    """Yield one message for each kind of outlier, given each scalar's `OutlierKind` by chain."""
    for kind, description in _OUTLIER_DESCRIPTIONS.items():
        names_by_chain: dict[int, list[str]] = {}
        for name, kinds in outliers.items():
            for chain_index in np.flatnonzero(kinds == kind).tolist():
                names_by_chain.setdefault(chain_index, []).append(name)
        if names_by_chain:
            chains = [
                f"chain {chain_index} ({_format_list(names)})"
                for chain_index, names in sorted(names_by_chain.items())
            ]
            yield (
                f"Outlier chains, {description}: {_format_list(chains)}. Check their starts and "
                "the kernel at their positions. The summary's outlier_chains has all the indices."
            )


def _select_templates(row: Sequence[float], flags: DegeneracyFlags) -> Iterator[str]:
    _mean, _sd, _mcse, *effective_sizes, rhat = row
    if not flags.is_finite:
        yield "Some draws of {} are NaN or infinite, so there are no diagnostics for them."
    elif flags.is_variance_out_of_range:
        yield (
            "The streamed variance of {} overflows or underflows its dtype. "
            "Rescale the variable with record=, or enable jax_enable_x64."
        )
    elif flags.is_constant:
        yield (
            "Every draw of {} is the same, so R-hat and ESS are undefined. "
            "Unless that is intended, the chains are stuck"
        ) + (
            f", or their spread is below the spacing of floats at that value. {_PRECISION_REMEDY}"
            if flags.is_quantized
            else "."
        )
    elif flags.is_every_chain_constant:
        yield (
            "The chains have not converged: each is stuck at a constant value of {}, "
            "so R-hat and ESS are undefined."
        )
    else:
        if flags.is_quantized:
            yield (
                "The draws of {} are quantized: their spread is only a few units in the last "
                f"place of their mean. {_PRECISION_REMEDY}"
            )
        if rhat > MAX_RHAT:
            yield (
                f"The chains have not converged: R-hat is above {MAX_RHAT} for {{}}. Burn in or "
                "run for longer. If the chains are short by design, assess them with "
                "js.diagnostics.nested_rhat."
            )
        if np.isnan(rhat):
            yield "There are too few draws to compare the chains for {}."
        if min(effective_sizes) < MIN_ESS:
            yield (
                "There are too few effective draws for reliable estimates: ESS is below "
                f"{MIN_ESS} for {{}}. Run more or longer chains."
            )


def _format_list(items: Sequence[str]) -> str:
    text, hidden_count = ", ".join(items[:_MAX_ITEMS_SHOWN]), len(items) - _MAX_ITEMS_SHOWN
    return f"{text} and {hidden_count:,} more" if hidden_count > 0 else text
