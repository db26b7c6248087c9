"""Four classic experiments with exact reference values. `python -m jaxsample` runs them."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxsample as js

MAX_STANDARD_ERRORS = 5
COUPLING = 0.8
PRECISION = [[1.0, -COUPLING], [-COUPLING, 1.0]]
VARIANCE = 1 / (1 - COUPLING**2)
HALF_WIDTH = 10.0
BOX_VARIANCES = np.array([2.0, 4.0, 10.0])


class Estimate(NamedTuple):
    """A Monte Carlo estimate of a quantity whose exact value is known."""

    name: str
    value: float
    standard_error: float
    exact: float

    @property
    def is_within_tolerance(self) -> bool:
        """Whether `value` is within `MAX_STANDARD_ERRORS` standard errors of `exact`."""
        return abs(self.value - self.exact) <= MAX_STANDARD_ERRORS * self.standard_error


class Experiment(NamedTuple):
    """A sampling task and the check of its result.

    Attributes:
        title: The heading in the report.
        run: Maps a key to the result.
        compute_estimates: Maps that result to the estimates to check.
        work: The number of units that one call of `run` processes.
        unit: The plural name of those units, such as "sweeps".
    """

    title: str
    run: Callable[[Array], Any]
    compute_estimates: Callable[[Any], list[Estimate]]
    work: int
    unit: str


def estimate_mean(name: str, independent_values: Any, exact: float) -> Estimate:
    """Estimate an expectation from independent values."""
    values = np.asarray(independent_values, np.float64)
    return Estimate(name, values.mean(), values.std(ddof=1) / math.sqrt(values.size), exact)


def estimate_bivariate_moments(chains: Any) -> list[Estimate]:
    """Estimate the moments from draws shaped (chain, draw, 2), with between-chain errors."""
    x, y = np.moveaxis(np.asarray(chains), -1, 0)
    return [
        estimate_mean("mean", x.mean(axis=1), 0.0),
        estimate_mean("variance", (x * x).mean(axis=1), VARIANCE),
        estimate_mean("covariance", (x * y).mean(axis=1), COUPLING * VARIANCE),
    ]


def estimate_gibbs_statistics(chains: Any) -> list[Estimate]:
    """Estimate the moments, and the lag-1 autocorrelation, which tests the transition kernel."""
    x = np.asarray(chains)[..., 0]
    lagged, squared = (x[:, 1:] * x[:, :-1]).mean(axis=1), (x[:, 1:] ** 2).mean(axis=1)
    ratio = lagged.mean() / squared.mean()
    # The delta method: linearized, the ratio has one independent value for each chain.
    per_chain = ratio + (lagged - ratio * squared) / squared.mean()
    return [
        *estimate_bivariate_moments(chains),
        estimate_mean("lag-1 autocorrelation", per_chain, COUPLING**2),
    ]


def estimate_box_statistics(mask: Any, accepted: Any) -> list[Estimate]:
    """Estimate the rejection rate, and the third variance, which the box truncates measurably."""
    probabilities = [math.erf(HALF_WIDTH / math.sqrt(2 * variance)) for variance in BOX_VARIANCES]
    integrals = np.sqrt(2 * math.pi * BOX_VARIANCES) * probabilities
    density_at_bound = math.exp(-(HALF_WIDTH**2) / (2 * BOX_VARIANCES[-1])) / integrals[-1]
    truncated_variance = BOX_VARIANCES[-1] * (1 - 2 * HALF_WIDTH * density_at_bound)
    return [
        estimate_mean(
            "rejection rate", ~np.asarray(mask), 1 - np.prod(integrals / (2 * HALF_WIDTH))
        ),
        estimate_mean("third variance", np.asarray(accepted)[:, -1] ** 2, truncated_variance),
    ]


def x_given_rest(key: Array, rest: Mapping[str, Array], coupling: Array) -> Array:
    return coupling * rest["y"] + js.random.normal(key)


def y_given_rest(key: Array, rest: Mapping[str, Array], coupling: Array) -> Array:
    return coupling * rest["x"] + js.random.normal(key)


def standard_log_target(x: Array) -> Array:
    return -0.5 * x**2


def box_log_target(x: Array) -> Array:
    return -0.5 * jnp.sum(x**2 / BOX_VARIANCES)


def make_classic_experiments() -> list[Experiment]:
    """Return the four experiments."""
    gaussian = js.Gaussian.from_precision([0, 0], PRECISION)
    kernel = js.gibbs({"x": x_given_rest, "y": y_given_rest}, params=COUPLING)
    start = {"x": 10.0, "y": -10.0}
    interval, box = js.Uniform(-HALF_WIDTH, HALF_WIDTH), js.Uniform(-HALF_WIDTH, [HALF_WIDTH] * 3)
    log_width = math.log(2 * HALF_WIDTH)
    return [
        Experiment(
            "Direct draws from the Gaussian with precision [[1, -0.8], [-0.8, 1]]",
            lambda key: gaussian.sample(key, (30_000,)),
            lambda draws: estimate_bivariate_moments(draws[:, None]),
            30_000,
            "draws",
        ),
        Experiment(
            "Gibbs on the same, 4,096 chains from (10, -10)",
            lambda key: js.sample(key, kernel, start, num_chains=4096, num_draws=1000, burn_in=100),
            lambda run: estimate_gibbs_statistics(
                np.stack([run.draws["x"], run.draws["y"]], axis=-1)
            ),
            4096 * 1100,
            "sweeps",
        ),
        Experiment(
            "Rejection of N(0, 1) from Uniform(-10, 10)",
            lambda key: js.rejection.masked(key, standard_log_target, interval, log_width, 10**6),
            lambda result: [
                estimate_mean(
                    "acceptance rate", result.mask, math.sqrt(2 * math.pi) / (2 * HALF_WIDTH)
                ),
                estimate_mean("variance", np.square(result.accepted()), 1.0),
            ],
            10**6,
            "proposals",
        ),
        Experiment(
            "Rejection of N(0, diag(2, 4, 10)) from the box [-10, 10]^3",
            # Enough proposals to distinguish the truncated variance from 10.
            lambda key: js.rejection.masked(key, box_log_target, box, 3 * log_width, 2 * 10**7),
            lambda result: estimate_box_statistics(result.mask, result.accepted()),
            2 * 10**7,
            "proposals",
        ),
    ]


def run_experiments(experiments: list[Experiment]) -> bool:
    """Run and print the experiments, and return whether every estimate is within tolerance."""
    device = jax.devices()[0]
    print(f"Device: {device.device_kind} ({device.platform}), JAX {jax.__version__}")
    all_passed = True
    for index, experiment in enumerate(experiments, start=1):
        key, durations = jax.random.key(index), []
        for _ in range(3):  # The first call compiles.
            start_time = time.perf_counter()
            result = jax.block_until_ready(experiment.run(key))
            durations.append(time.perf_counter() - start_time)
        print(f"\n{index}. {experiment.title}")
        for estimate in experiment.compute_estimates(result):
            all_passed &= estimate.is_within_tolerance
            verdict = "ok" if estimate.is_within_tolerance else "FAILED"
            print(
                f"   {estimate.name:<22}{estimate.value:9.5f} +/- {estimate.standard_error:.5f}"
                f"   exact {estimate.exact:.5f}   {verdict}"
            )
        throughput = experiment.work / min(durations)
        print(f"   {throughput / 1e6:,.0f} million {experiment.unit} a second")
    return all_passed
