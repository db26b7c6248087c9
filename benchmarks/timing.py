"""Compile, check and time the contenders of one case."""

import dataclasses
import math
import time
import tracemalloc
from typing import Any

import jax

from benchmarks.cases import DEFAULT_ROUND_COUNT, Case, Contender
from benchmarks.results import CaseResult, Measurement
from jaxsample.core.pytree import count_tree_bytes

# BLAS threads busy-wait for about this long after a call, which slows the next contender.
_BLAS_SPIN_SECONDS = 0.15


@dataclasses.dataclass(frozen=True)
class FirstCall:
    """A contender's first call: its time with compilation, its units of work, and its check."""

    seconds: float
    work: float
    failed_check: str | None


def warm_up_case(case: Case) -> dict[Contender, FirstCall]:
    """Call each installed contender once, which compiles it, and check its result."""
    first_calls = {}
    for contender in case.contenders:
        if contender.is_installed:
            seconds, result = _time_call(contender)
            work = case.work(result) if callable(case.work) else case.work * contender.work_fraction
            estimates = case.check(contender.extract_result(result))
            failures = (item.name for item in estimates if not item.is_within_tolerance)
            first_calls[contender] = FirstCall(seconds, work, next(failures, None))
    return first_calls


def measure_case(
    name: str, case: Case, first_calls: dict[Contender, FirstCall], budget_seconds: float
) -> CaseResult:
    """Time the contenders in alternating rounds, so that background load affects them equally."""
    round_seconds = budget_seconds / DEFAULT_ROUND_COUNT
    has_host_peer = not all(contender.uses_jax for contender in first_calls)
    idle_seconds = min(2 * round_seconds, _BLAS_SPIN_SECONDS) if has_host_peer else 0
    min_seconds = dict.fromkeys(first_calls, math.inf)
    for _ in range(case.round_count):
        for contender in first_calls:
            time.sleep(idle_seconds)
            seconds = _measure_min_time(contender, round_seconds)
            min_seconds[contender] = min(min_seconds[contender], seconds)

    def make_measurement(contender: Contender) -> Measurement:
        if contender not in first_calls:
            return Measurement(contender.name, contender.role)
        first_call, seconds = first_calls[contender], min_seconds[contender]
        return Measurement(
            contender.name,
            contender.role,
            nanoseconds=1e9 * seconds / first_call.work,
            compile_seconds=max(first_call.seconds - seconds, 0.0) if contender.uses_jax else None,
            peak_bytes=_measure_peak_bytes(contender) if case.measures_memory else None,
            failed_check=first_call.failed_check,
        )

    return CaseResult(name, case.title, case.unit, list(map(make_measurement, case.contenders)))


def _time_call(contender: Contender) -> tuple[float, Any]:
    key_or_seed = jax.block_until_ready(jax.random.key(0)) if contender.is_traceable else 0
    start_time = time.perf_counter()
    result = jax.block_until_ready(contender.run(key_or_seed, *contender.arguments))
    return time.perf_counter() - start_time, result


def _measure_min_time(contender: Contender, budget_seconds: float) -> float:
    """Return the minimum time over calls that total `budget_seconds`, with at least one call."""
    min_seconds = total_seconds = _time_call(contender)[0]
    while total_seconds < budget_seconds:
        seconds = _time_call(contender)[0]
        min_seconds, total_seconds = min(min_seconds, seconds), total_seconds + seconds
    return min_seconds


def _measure_peak_bytes(contender: Contender) -> int | None:
    """Return the size of a program's XLA buffers, or the peak of NumPy's allocations."""
    if contender.is_traceable:
        jitted = contender.run if hasattr(contender.run, "lower") else jax.jit(contender.run)
        lowered = jitted.lower(jax.random.key(0), *contender.arguments)
        return lowered.compile().memory_analysis().temp_size_in_bytes + count_tree_bytes(
            lowered.out_info
        )
    if contender.uses_jax:  # Neither method covers a call that allocates with both JAX and NumPy.
        return None
    tracemalloc.start()
    try:
        contender.run(0)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
