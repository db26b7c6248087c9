"""The benchmark command, with synthetic cases and measurements. No test depends on a timing."""

import dataclasses
import itertools

import pytest

from benchmarks import docs_page, gibbs, headline, suites, tables
from benchmarks.__main__ import main
from benchmarks.cases import Case, Contender, make_host_peer
from benchmarks.results import (
    CaseResult,
    Environment,
    Measurement,
    Results,
    Role,
    load_results,
    save_results,
)
from benchmarks.runner import run_in_workers
from jaxsample.experiments import Estimate

PAGE = """Method.
<!-- begin cpu results -->
Old CPU table.
<!-- end cpu results -->
<!-- begin gpu results -->
Old GPU table.
<!-- end gpu results -->
Limits.
"""
ENVIRONMENT = Environment("gpu", "Test card", 16, "float32", {"Python": "3.15.0", "JAX": "0.12.2"})
SWEEP_RESULT = CaseResult(
    "gpu/sweeps",
    "Sweeps",
    "spin",
    [
        Measurement("built in", Role.EAGER, 2000.0, compile_seconds=1.26),
        Measurement("built in", Role.JIT, 1234.0, compile_seconds=9.0),
        Measurement("built in", Role.VMAP, 1.0),
        Measurement("recording", Role.EAGER, 0.05, failed_check="mean"),
        Measurement("products", Role.LOWER_BOUND, 1.0),
        Measurement("plain, Threefry", Role.PLAIN_JAX, 9000.0),
        Measurement("plain, Philox", Role.PLAIN_JAX, 1000.0),
        Measurement("slow peer", Role.PEER, 10**6),
        Measurement("fast peer", Role.PEER, 246_000.0),
        Measurement("biased peer", Role.PEER, 1.0, failed_check="variance"),
        Measurement("missing peer", Role.PEER),
    ],
)
RESULTS = Results(
    "python -m benchmarks gpu",
    ENVIRONMENT,
    ["gpu/sweeps", "gpu/broken", "gpu/last"],
    [SWEEP_RESULT, CaseResult("gpu/broken", error="ValueError()")],
)


@pytest.fixture
def page_path(monkeypatch, tmp_path):
    path = tmp_path / "performance.md"
    path.write_text(PAGE, encoding="utf-8")
    monkeypatch.setattr(docs_page, "PAGE_PATH", path)
    return path


def build_synthetic_case(name):
    """Return a case that does no work, or raise the exception that `name` selects."""
    if name in ("raises", "interrupts"):
        raise ValueError("no such model") if name == "raises" else KeyboardInterrupt
    contenders = [Contender("ours", lambda seed: 1.0, Role.EAGER, is_traceable=False)]
    return Case(name, 1, "call", contenders, lambda value: [Estimate("value", value, 0.0, 1.0)])


@pytest.fixture
def synthetic_cases(monkeypatch):
    monkeypatch.setattr(suites, "CASES", dict.fromkeys(["passes", "raises", "interrupts"]))
    monkeypatch.setattr(suites, "build_case", build_synthetic_case)


def test_results_are_checked_and_missing_peer_is_skipped(monkeypatch, tmp_path, capsys):
    case = gibbs.build_bivariate_case(64, 500)
    eager, numpy = case.contenders[0], case.contenders[-1]
    scaled = make_host_peer("scaled", lambda seed: 2 * numpy.run(seed))
    missing = make_host_peer("missing", None, requirement="a_module_that_does_not_exist")
    contenders = [eager, numpy, scaled, missing]
    case = dataclasses.replace(case, contenders=contenders, round_count=1, measures_memory=False)
    monkeypatch.setitem(suites.CASES, "bivariate", lambda: case)

    assert main(["bivariate", "--seconds", "0.01", "--json", str(tmp_path / "out.json")]) == 1
    (result,) = load_results(tmp_path / "out.json").cases
    assert [item.failed_check for item in result.measurements] == [None, None, "variance", None]
    assert [item.is_valid for item in result.measurements] == [True, True, False, False]
    output = capsys.readouterr().out
    assert "FAILED: variance" in output
    assert "not installed" in output


def test_time_is_divided_by_the_work_that_a_contender_does(monkeypatch, tmp_path):
    peer = make_host_peer("peer", lambda seed: bytes(10**6), work_fraction=0.25)
    contenders = [Contender("ours", lambda key: key, Role.EAGER), peer]
    case = Case("Title", 1000, "unit", contenders, lambda result: [], round_count=1)
    monkeypatch.setitem(suites.CASES, "bivariate", lambda: case)
    durations = itertools.cycle([5.0, 5.0, 2.0, 2.0])  # Two first calls, then two timed calls.
    monkeypatch.setattr("benchmarks.timing._time_call", lambda _: (next(durations), None))

    assert main(["bivariate", "--seconds", "0.01", "--json", str(tmp_path / "out.json")]) == 0
    ours, peer = load_results(tmp_path / "out.json").cases[0].measurements
    assert (ours.nanoseconds, ours.compile_seconds) == (2e6, 3.0)
    assert (peer.nanoseconds, peer.compile_seconds) == (8e6, None)
    assert 0 < ours.peak_bytes < 10**6 <= peer.peak_bytes


def test_json_holds_the_cases_completed_before_an_interrupt(synthetic_cases, tmp_path):
    path = tmp_path / "out.json"
    with pytest.raises(KeyboardInterrupt):
        main(["raises", "passes", "interrupts", "--seconds", "0.001", "--json", str(path)])
    results = load_results(path)
    assert results.requested_cases == ["raises", "passes", "interrupts"]
    assert [case.error for case in results.cases] == ["ValueError('no such model')", None]


@pytest.mark.slow
def test_workers_report_every_case_in_order(monkeypatch):
    monkeypatch.setattr("benchmarks.runner.MAX_WORKER_COUNT", 2)
    names = ["first", "raises", "third"]
    results = list(run_in_workers(names, build_synthetic_case, 0.001))
    assert [(case.name, case.has_failed) for case in results] == [
        (name, name == "raises") for name in names
    ]


def test_markdown_has_times_and_ratios_of_valid_contenders():
    header, table, omissions = tables.format_markdown(RESULTS).split("\n\n")
    assert header == (
        "`python -m benchmarks gpu` on Test card, 16 host cores, float32. "
        "Python 3.15.0, JAX 0.12.2."
    )
    assert table.splitlines()[2:] == [
        "| `sweeps` | Sweeps (built in) | µs/spin | 2.0 | 1.2 | fast peer | 120× | 0.50× | 1.3 |",
        "|  | The same (recording) | ps/spin | incorrect |  | fast peer |  |  |  |",
    ]
    assert omissions.splitlines() == [
        "- Not installed: missing peer.",
        "- Incorrect result: recording in `gpu/sweeps` (mean); "
        "biased peer in `gpu/sweeps` (variance).",
        "- Raised an exception: `gpu/broken`.",
        "- Not reached before the run ended: `gpu/last`.",
    ]


def test_markdown_has_a_table_for_each_suite():
    cases = [SWEEP_RESULT, dataclasses.replace(SWEEP_RESULT, name="sweeps")]
    lines = tables.format_markdown(dataclasses.replace(RESULTS, cases=cases)).splitlines()
    headings = [line for line in lines if line.startswith("#")]
    assert headings == ["### The `gpu` suite", "### The `peers` suite"]


@pytest.mark.parametrize(
    ("value", "expected"), [(0.0512, "0.051"), (1, "1.0"), (9.96, "10"), (12_345, "12,000")]
)
def test_figures_have_two_significant_digits(value, expected):
    assert tables.format_significant(value) == expected


def test_saved_results_replace_only_their_platforms_section(page_path, tmp_path):
    save_results(RESULTS, tmp_path / "gpu.json")
    assert load_results(tmp_path / "gpu.json") == RESULTS
    expected = PAGE.replace("Old GPU table.", f"\n{tables.format_markdown(RESULTS)}\n")
    for _ in range(2):
        assert main(["--from-json", str(tmp_path / "gpu.json"), "--write-docs"]) == 1
        assert page_path.read_text(encoding="utf-8") == expected


def test_run_writes_its_section(synthetic_cases, page_path):
    assert main(["passes", "--seconds", "0.001", "--write-docs"]) == 0
    page = page_path.read_text(encoding="utf-8")
    assert "`python -m benchmarks passes --seconds 0.001` on" in page
    assert "| `passes` |" in page
    assert page.count("Old ") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["unknown"], "'unknown' matches no suite or case"),
        (["interrupts", "--json", "missing/out.json"], "No such file"),
        (["--from-json", "missing.json"], "No such file"),
        (["--from-json", "performance.md"], "was not written by --json"),
        (["passes", "--from-json", "tpu.json"], "--from-json runs no case"),
        (["--from-json", "tpu.json", "--write-docs"], "needs one <!-- begin tpu results -->"),
        (["--from-json", "empty.json", "--write-docs"], "no completed case"),
    ],
)
def test_invalid_arguments_exit_and_leave_the_page_unchanged(
    synthetic_cases, page_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(page_path.parent)
    tpu = dataclasses.replace(ENVIRONMENT, platform="tpu")
    save_results(dataclasses.replace(RESULTS, environment=tpu), page_path.with_name("tpu.json"))
    save_results(dataclasses.replace(RESULTS, cases=[]), page_path.with_name("empty.json"))
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
    assert page_path.read_text(encoding="utf-8") == PAGE


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_performance_page_has_the_markers(platform):
    prefix, _ = docs_page.split_at_section(platform)
    assert f"## {platform.upper()} results" in prefix


def test_headline_suite_names_existing_cases(capsys):
    assert main(["headline", "--list"]) == 0
    names = {name.removeprefix("headline/") for name in capsys.readouterr().out.split()}
    assert names | {"pumps", "G1", "G14"} == set(headline.CASE_NAMES)  # These three need data.
