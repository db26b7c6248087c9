"""The summary table, compared with ArviZ's."""

import jax
import numpy as np

import jaxsample as js
from benchmarks.cases import Case, Contender, make_host_peer
from benchmarks.results import Role
from jaxsample.experiments import COUPLING, PRECISION, Estimate


def build_summary_case(num_chains, num_draws):
    kernel = js.Gaussian.from_precision(0, PRECISION).gibbs()
    run = js.sample(jax.random.key(0), kernel, num_chains=num_chains, num_draws=num_draws)
    draws = np.asarray(run.draws)

    def run_jaxsample(seed):
        return run.summary()["x[0]"].ess_bulk

    def run_arviz(seed):
        import arviz
        import xarray

        dataset = xarray.Dataset({"x": (("chain", "draw", "coordinate"), draws)})
        return float(arviz.summary(dataset, round_to="none")["ess_bulk"].iloc[0])

    def check_ess(ess):
        exact = (1 - COUPLING**2) / (1 + COUPLING**2)
        return [Estimate("ESS per draw", ess / (num_chains * num_draws), 0.002, exact)]

    contenders = [
        Contender("run.summary", run_jaxsample, Role.EAGER, is_traceable=False),
        make_host_peer("ArviZ", run_arviz, requirement="arviz"),
    ]
    title = f"Summary of {num_chains:,} chains × {num_draws:,} draws × 2"
    return Case(title, draws.size, "value", contenders, check_ess)


CASES = {"summary": lambda: build_summary_case(4096, 1000)}
