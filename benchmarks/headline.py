"""The cases of the README's table and one or two of each other area, for a short run on a CPU."""

import functools

from benchmarks.cases import reduce_case
from benchmarks.results import Role

MAX_ROUNDS = 3

# The README's cases come first, so that an interrupted run has them.
CASE_NAMES = (
    "bivariate",
    "masked",
    "gamma",
    "pumps",
    "ising",
    "graph",
    "rbm-epoch",
    "boltzmann-step",
    "G1",
    "G14",
    # The other areas.
    "conjugate",
    "slice",
    "tempering",
    "streaming-usual",
    "summary",
    "normal",
    "polya_gamma",
    "exact-count",
)
# Variants of the main call, each of which costs another compilation.
OMITTED_CONTENDERS = {
    "AnnealingSampler",
    "recording E and M",
    "while tuning",
    "with a covariance",
    "with histograms",
}


def select_cases(peer_cases):
    """Return reduced versions of the `peers` cases. Those whose data is missing are skipped."""
    return {
        name: functools.partial(_build_reduced_case, peer_cases[name])
        for name in CASE_NAMES
        if name in peer_cases
    }


def _build_reduced_case(build_case):
    def is_included(contender):
        return contender.role is not Role.VMAP and contender.name not in OMITTED_CONTENDERS

    return reduce_case(build_case(), is_included, MAX_ROUNDS)
