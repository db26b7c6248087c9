"""Check each sampler's result and time it against its peers, on the default JAX device."""

import argparse
import fnmatch
import os
import shlex
import sys
from pathlib import Path

from benchmarks import docs_page, suites, tables
from benchmarks.results import Results, describe_environment, load_results, save_results
from benchmarks.runner import run_in_process, run_in_workers

PROGRAM = "python -m benchmarks"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        help=f"case names, glob patterns, or the suites {', '.join(suites.SUITES)} "
        "(default: peers)",
    )
    parser.add_argument("--list", action="store_true", help="print the case names and exit")
    parser.add_argument(
        "--seconds",
        type=float,
        help="timing budget of each contender (default: 1, or 0.1 for the gpu and survey suites)",
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="save the results to FILE after every case"
    )
    parser.add_argument(
        "--from-json",
        type=Path,
        metavar="FILE",
        help="run nothing, and report the results that --json saved to FILE",
    )
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help="replace the tables of the results' platform in docs/performance.md",
    )
    return parser


def expand_patterns(patterns: list[str]) -> list[str]:
    """Return the case names that suite names and glob patterns select, without duplicates."""
    names = []
    for pattern in patterns:
        matches = suites.SUITES.get(pattern) or fnmatch.filter(suites.CASES, pattern)
        if not matches:
            raise ValueError(f"{pattern!r} matches no suite or case. --list '*' prints the cases.")
        names += matches
    return list(dict.fromkeys(names))


def format_command(patterns: list[str], seconds: float | None) -> str:
    """Return the command that repeats a run, without the options that only select outputs."""
    options = [] if seconds is None else ["--seconds", f"{seconds:g}"]
    return f"{PROGRAM} {shlex.join([*patterns, *options])}"


def run_cases(results: Results, seconds: float | None, json_path: Path | None) -> None:
    """Run `results.requested_cases`. Append, print and save each case as it completes."""
    names = results.requested_cases
    if suites.PARALLEL_CASE_NAMES.issuperset(names):
        case_results = run_in_workers(names, suites.build_case, seconds or 0.1)
    else:
        case_results = run_in_process(names, suites.build_case, seconds or 1)
    for case_result in case_results:
        results.cases.append(case_result)
        if json_path:
            save_results(results, json_path)
        print(tables.format_terminal_table(case_result), flush=True)


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and return 1 if a case raised or a result is incorrect."""
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.from_json and (options.cases or options.list or options.seconds or options.json):
        parser.error("--from-json runs no case, so the only option it takes is --write-docs.")

    # Worker processes share one GPU, so none may reserve most of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        if options.from_json:
            results = load_results(options.from_json)
        else:
            patterns = options.cases or ["peers"]
            names = expand_patterns(patterns)
            if options.list:
                print(*names, sep="\n")
                return 0
            command = format_command(patterns, options.seconds)
            results = Results(command, describe_environment(), names)
        # Outputs are checked before the run, which can take an hour.
        if options.write_docs:
            docs_page.split_at_section(results.environment.platform)
        if options.json:
            save_results(results, options.json)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(tables.format_environment(results.environment))
    print("The ratio is the time of the fastest peer, plain JAX included, over the row's time.")
    if options.from_json:
        print(*map(tables.format_terminal_table, results.cases), sep="\n")
    else:
        run_cases(results, options.seconds, options.json)
    if options.write_docs:
        if not results.cases:
            parser.error(f"{options.from_json} holds no completed case to write.")
        docs_page.write_section(results.environment.platform, tables.format_markdown(results))
    return int(any(case.has_failed for case in results.cases))


if __name__ == "__main__":
    sys.exit(main())
