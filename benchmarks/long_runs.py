"""Streaming statistics, the overhead of chunked execution, and scaling to ten times the size."""

import contextlib
import dataclasses
import functools
import io
import tempfile

import jax
import numpy as np

import jaxsample as js
from benchmarks import gibbs, spins
from benchmarks.cases import Case, Contender, make_jax_peer
from benchmarks.results import Role
from jaxsample.experiments import (
    COUPLING,
    VARIANCE,
    Estimate,
    estimate_mean,
    x_given_rest,
    y_given_rest,
)


def draw_stationary_start(key):
    y = VARIANCE**0.5 * js.random.normal(key)
    return {"x": COUPLING * y, "y": y}


def check_variance(run):
    if run.streamed is None:
        return [estimate_mean("variance", np.asarray(run.state.position["x"]) ** 2, VARIANCE)]
    standard_error = VARIANCE * (2 / run.streamed.ess_batch["x"]) ** 0.5
    return [Estimate("variance", run.streamed.variance["x"], standard_error, VARIANCE)]


def build_streaming_case(num_chains, num_sweeps, work_fraction):
    """The peer is the sweep with no output. `work_fraction` shortens all but the first call."""
    kernel = js.gibbs({"x": x_given_rest, "y": y_given_rest}, COUPLING)
    sample = functools.partial(
        js.sample, kernel=kernel, start=draw_stationary_start, num_chains=num_chains
    )

    def make_streaming_contender(name, fraction, **options):
        num_draws = round(fraction * num_sweeps)
        run = functools.partial(sample, num_draws=num_draws, store=js.streaming(**options))
        return Contender(name, run, Role.EAGER, work_fraction=fraction)

    run_without_output = functools.partial(
        sample, num_draws=1, thin=round(work_fraction * num_sweeps)
    )
    contenders = [
        make_streaming_contender("js.streaming()", 1),
        make_streaming_contender("with a covariance", work_fraction, covariance=True),
        make_streaming_contender("with histograms", work_fraction, histogram=(-5, 5)),
        Contender(
            "our sweep with no output", run_without_output, Role.PEER, work_fraction=work_fraction
        ),
    ]
    title = f"Streaming, bivariate Gaussian, {num_chains:,} chains × {num_sweeps:,} sweeps"
    return Case(title, num_chains * num_sweeps, "sweep", contenders, check_variance, round_count=1)


def build_chunked_execution_case(num_chains=1024, num_sweeps=4000):
    """The peer is the same run as one program, with no synchronization with the host."""
    ising = js.Ising.lattice((64, 64), beta=0.3)
    kernel = ising.gibbs()

    def run_sweeps(key, **options):
        sizes = {"num_chains": num_chains, "num_draws": num_sweeps // 10, "thin": 10}
        return js.sample(key, kernel, record=ising.energy, **sizes, **options).state.position

    def run_with_progress_bar(seed):
        with contextlib.redirect_stderr(io.StringIO()):
            return run_sweeps(jax.random.key(seed), progress=True)

    def run_with_checkpoint(seed):
        with tempfile.TemporaryDirectory() as checkpoint_directory:
            return run_sweeps(jax.random.key(seed), checkpoint=checkpoint_directory)

    make_contender = functools.partial(Contender, role=Role.EAGER, is_traceable=False)
    contenders = [
        make_contender("with a progress bar", run_with_progress_bar),
        make_contender("with a checkpoint", run_with_checkpoint, requirement="filelock"),
        make_jax_peer("our run as one program", run_sweeps),
    ]
    title = f"Chunked execution, Ising 64 × 64, {num_chains:,} chains × {num_sweeps:,} sweeps"
    work = num_chains * num_sweeps * ising.num_sites
    return Case(title, work, "spin", contenders, spins.make_callen_check(ising))


def defer_scaling_case(build_case, *sizes):
    """Return a builder of a case with only its first contender, for comparison across sizes."""

    def build_scaling_case():
        case = build_case(*sizes)
        return dataclasses.replace(case, contenders=case.contenders[:1], round_count=2)

    return build_scaling_case


CASES = {
    "streaming": lambda: build_streaming_case(10**6, 10_000, 0.1),
    "streaming-usual": lambda: build_streaming_case(4096, 50_000, 1),
    "streaming-four-chains": lambda: build_streaming_case(4, 10**7, 1),
    "pauses": build_chunked_execution_case,
    "bivariate-usual": defer_scaling_case(gibbs.build_bivariate_case, 4096, 1000),
    "bivariate-10x-chains": defer_scaling_case(gibbs.build_bivariate_case, 40_960, 1000),
    "bivariate-10x-draws": defer_scaling_case(gibbs.build_bivariate_case, 4096, 10_000),
    "graph-usual": defer_scaling_case(spins.build_regular_graph_case, 2000, 1024, 200),
    "graph-10x-chains": defer_scaling_case(spins.build_regular_graph_case, 2000, 10_240, 200),
    "graph-10x-edges": defer_scaling_case(spins.build_regular_graph_case, 20_000, 1024, 200),
}
