"""Format results for the terminal and as Markdown."""

import textwrap

from benchmarks.results import CaseResult, Environment, Measurement, Results, Role

_MARKDOWN_COLUMNS = (
    "Case", "Work", "Unit", "Eager", "In `jit`", "Fastest peer", "Ratio", "Ratio to plain JAX",
    "Compile, s",
)  # fmt: skip


def format_environment(environment: Environment) -> str:
    """Return two sentences that give the device and the software versions."""
    cores = "cores" if environment.platform == "cpu" else "host cores"
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    return (
        f"{environment.device_name}, {environment.core_count} {cores}, "
        f"{environment.float_dtype}. {versions}."
    )


def format_terminal_table(case: CaseResult) -> str:
    """Return a table with one row for each contender of `case`."""
    if case.error is not None:
        return f"\n{case.name}\n  FAILED: raised {case.error}"

    def format_cell(value: float | None, width: int, spec: str) -> str:
        return ("-" if value is None else format(value, spec)).rjust(width)

    fastest_peer = case.find_fastest(Role.PEER, Role.PLAIN_JAX)
    lines = [
        f"\n{case.name}: {case.title}",
        f"  {'':<30}{'ns/' + case.unit:>14}{'ratio':>8}{'compile s':>11}{'peak MB':>9}  check",
    ]
    for item in case.measurements:
        label = f"{item.name}, {item.role}" if item.role in (Role.JIT, Role.VMAP) else item.name
        if item.nanoseconds is None:
            status = "not installed"
        else:
            status = f"FAILED: {item.failed_check}" if item.failed_check else "passed"
        lines.append(
            f"  {label:<30}{format_cell(item.nanoseconds, 14, '.4g')}"
            f"{format_cell(_compute_speedup(item, fastest_peer), 8, '.2f')}"
            f"{format_cell(item.compile_seconds, 11, '.2f')}"
            f"{format_cell(item.peak_bytes and item.peak_bytes / 1e6, 9, '.1f')}  {status}"
        )
    return "\n".join(lines)


def format_markdown(results: Results) -> str:
    """Return the environment, a table for each suite, and a list of what was not measured."""
    rows_by_suite: dict[str, list[list[str]]] = {}
    for case in results.cases:
        if case.error is None:
            suite, _, name = case.name.rpartition("/")
            rows_by_suite.setdefault(suite or "peers", []).extend(_make_markdown_rows(name, case))

    paragraphs = [_wrap_text(f"`{results.command}` on {format_environment(results.environment)}")]
    for suite, rows in rows_by_suite.items():
        if len(rows_by_suite) > 1:
            paragraphs.append(f"### The `{suite}` suite")
        table = [_MARKDOWN_COLUMNS, ["---"] * len(_MARKDOWN_COLUMNS), *rows]
        paragraphs.append("\n".join(f"| {' | '.join(row)} |" for row in table))
    if omissions := _list_omissions(results):
        paragraphs.append("\n".join(omissions))
    return "\n\n".join(paragraphs)


def format_significant(value: float) -> str:
    """Return `value` with two significant digits and no exponent."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def _make_markdown_rows(name: str, case: CaseResult) -> list[list[str]]:
    """Return a row for the case's first jaxsample call, and one for each further call."""
    calls: dict[str, dict[Role, Measurement]] = {}
    for item in case.measurements:
        if item.role in (Role.EAGER, Role.JIT) and item.nanoseconds is not None:
            calls.setdefault(item.name, {})[item.role] = item
    peer, plain_jax = case.find_fastest(Role.PEER), case.find_fastest(Role.PLAIN_JAX)

    rows = []
    for call_name, by_role in calls.items():
        primary = by_role.get(Role.EAGER) or by_role[Role.JIT]
        unit, scale = _select_time_unit(primary.nanoseconds)
        work = f"{case.title} ({call_name})" if len(calls) > 1 else case.title
        rows.append(
            [
                "" if rows else f"`{name}`",
                f"The same ({call_name})" if rows else work,
                f"{unit}/{case.unit}",
                _format_time(by_role.get(Role.EAGER), scale),
                _format_time(by_role.get(Role.JIT), scale),
                peer.name if peer else "",
                _format_speedup(primary, peer),
                _format_speedup(primary, plain_jax),
                "" if primary.compile_seconds is None else f"{primary.compile_seconds:.1f}",
            ]
        )
    return rows


def _list_omissions(results: Results) -> list[str]:
    """Return a Markdown list of the cases and contenders that have no valid time."""
    completed = {case.name for case in results.cases}
    measurements = [(case, item) for case in results.cases for item in case.measurements]
    groups = {
        "Not installed": [item.name for _, item in measurements if item.nanoseconds is None],
        "Incorrect result": [
            f"{item.name} in `{case.name}` ({item.failed_check})"
            for case, item in measurements
            if item.failed_check
        ],
        "Raised an exception": [f"`{case.name}`" for case in results.cases if case.error],
        "Not reached before the run ended": [
            f"`{name}`" for name in results.requested_cases if name not in completed
        ],
    }
    return [
        _wrap_text(f"- {label}: {'; '.join(dict.fromkeys(items))}.", subsequent_indent="  ")
        for label, items in groups.items()
        if items
    ]


def _select_time_unit(nanoseconds: float) -> tuple[str, float]:
    """Return the name of the unit in which to show a time, and its length in nanoseconds."""
    if nanoseconds < 0.1:
        return "ps", 1e-3
    for name, scale in ("s", 1e9), ("ms", 1e6), ("µs", 1e3):
        if nanoseconds >= scale:
            return name, scale
    return "ns", 1.0


def _format_time(item: Measurement | None, scale: float) -> str:
    if item is None:
        return ""
    return format_significant(item.nanoseconds / scale) if item.is_valid else "incorrect"


def _compute_speedup(item: Measurement, baseline: Measurement | None) -> float | None:
    return baseline.nanoseconds / item.nanoseconds if baseline and item.is_valid else None


def _format_speedup(item: Measurement, baseline: Measurement | None) -> str:
    speedup = _compute_speedup(item, baseline)
    return "" if speedup is None else f"{format_significant(speedup)}×"


def _wrap_text(text: str, **options: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False, **options)
