"""Run a list of cases, in this process or in workers. An exception fails only its own case."""

import contextlib
import itertools
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait

import jax

from benchmarks.cases import Case, Contender
from benchmarks.results import CaseResult
from benchmarks.timing import FirstCall, measure_case, warm_up_case

MAX_WORKER_COUNT = 14

# The cases that this process has compiled and not yet timed.
_prepared_cases: dict[str, tuple[Case, dict[Contender, FirstCall]]] = {}


def run_in_process(
    names: list[str], build_case: Callable[[str], Case], budget_seconds: float
) -> Iterator[CaseResult]:
    """Compile and time one case at a time, and yield its result."""
    for name in names:
        try:
            _prepare_case(build_case, name)
            result = _measure_prepared_case(name, budget_seconds)
        except Exception as error:
            result = _report_error(name, error)
        yield result


def run_in_workers(
    names: list[str], build_case: Callable[[str], Case], budget_seconds: float
) -> Iterator[CaseResult]:
    """Compile a batch of cases in parallel, then time them one at a time and yield each result.

    No worker compiles while another is timed. `build_case` must be picklable.
    """
    worker_count = min(os.cpu_count() or 1, MAX_WORKER_COUNT, len(names))
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        # An executor for each process, since a case is timed in the process that compiled it.
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(worker_count)
        ]
        for batch in itertools.batched(names, worker_count):  # noqa: B911
            assignments = list(zip(batch, workers, strict=False))
            futures = [
                worker.submit(_prepare_case, build_case, name) for name, worker in assignments
            ]
            wait(futures)
            for (name, worker), future in zip(assignments, futures, strict=True):
                try:
                    future.result()
                    result = worker.submit(_measure_prepared_case, name, budget_seconds).result()
                except Exception as error:
                    result = _report_error(name, error)
                yield result


def _prepare_case(build_case: Callable[[str], Case], name: str) -> None:
    jax.clear_caches()  # Frees the previous case's programs, so each compile time is a cold one.
    case = build_case(name)
    _prepared_cases[name] = case, warm_up_case(case)


def _measure_prepared_case(name: str, budget_seconds: float) -> CaseResult:
    return measure_case(name, *_prepared_cases.pop(name), budget_seconds)


def _report_error(name: str, error: Exception) -> CaseResult:
    traceback.print_exception(error)
    return CaseResult(name, error=f"{error!r:.300}")
