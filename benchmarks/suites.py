"""The suites, and every case by name. A case is built only when it runs."""

from benchmarks import (
    bayesian,
    blocks,
    diagnostics,
    gibbs,
    gpu,
    graphs,
    headline,
    learning,
    long_runs,
    rejection,
    spins,
    survey,
    temperature,
    variates,
)
from benchmarks.cases import Case

_CASE_MODULES = (
    gibbs, blocks, spins, graphs, temperature, learning, long_runs, rejection, variates, bayesian,
    diagnostics,
)  # fmt: skip
_PEER_CASES = {name: build for module in _CASE_MODULES for name, build in module.CASES.items()}


def _add_prefix(suite, cases):
    return {f"{suite}/{name}": build for name, build in cases.items()}


SUITES = {
    "peers": _PEER_CASES,
    "headline": _add_prefix("headline", headline.select_cases(_PEER_CASES)),
    "gpu": _add_prefix("gpu", gpu.CASES),
    "survey": _add_prefix("survey", survey.CASES),
}
CASES = {name: build for suite in SUITES.values() for name, build in suite.items()}
# These take longer to compile than to time, so worker processes compile them in parallel.
PARALLEL_CASE_NAMES = {*SUITES["gpu"], *SUITES["survey"]}


def build_case(name: str) -> Case:
    return CASES[name]()
