"""Convergence diagnostics for draws shaped (chain, draw, ...), or pytrees of them.

Each function computes its statistic for every scalar. The result is NaN if a draw is not finite or
every chain is constant. All functions but `summary` work under `jit`. In an eager call, 64-bit
draws are processed in float64, even without `jax_enable_x64`.
"""

from jaxsample.diagnostics.convergence import (
    autocorrelation,
    ess_bulk,
    ess_tail,
    mcse,
    nested_rhat,
    rhat,
)
from jaxsample.diagnostics.table import Summary, summary

__all__ = [
    "Summary",
    "autocorrelation",
    "ess_bulk",
    "ess_tail",
    "mcse",
    "nested_rhat",
    "rhat",
    "summary",
]
