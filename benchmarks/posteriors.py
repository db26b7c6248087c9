"""Seven classic Bayesian models, written as a user would write them.

Their data is not in the repository. $JAXSAMPLE_DATA/posteriors has a JSON file for
each, which holds `data` and the `reference` or `recomputed` mean and sd of each quantity.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks.data import find_data_directory
from jaxsample.experiments import Estimate

VAGUE_PRECISION = 1e-6


class PosteriorModel(NamedTuple):
    """The arguments of `js.sample` for one model."""

    kernel: js.Kernel
    start: dict[str, Any]
    record: Callable[[Any], Any] | None = None


def draw_normal(key, precision, linear):
    """Draw independent values with density ∝ exp(-½·precision·x² + linear·x)."""
    return (linear + jnp.sqrt(precision) * js.random.normal(key, jnp.shape(linear))) / precision


def draw_precision(key, residuals):
    """Draw the precision of normal residuals, under a Gamma(0.001, 0.001) prior."""
    return js.random.gamma(key, 0.001 + residuals.size / 2) / (0.001 + (residuals**2).sum() / 2)


def build_pumps(data):
    """x ~ Poisson(theta·t), theta ~ Gamma(alpha, beta), alpha ~ Exp(1), beta ~ Gamma(0.1, 1)."""

    def draw_theta(key, rest, data):
        return js.random.gamma(key, rest["alpha"] + data["x"]) / (rest["beta"] + data["t"])

    def draw_beta(key, rest, data):
        shape = 0.1 + rest["theta"].size * rest["alpha"]
        return js.random.gamma(key, shape) / (1 + rest["theta"].sum())

    def log_density_alpha(value, rest, data):
        linear_term = jnp.log(rest["beta"] * rest["theta"]).sum() - 1
        return value * linear_term - rest["theta"].size * jax.lax.lgamma(value)

    blocks = {
        "theta": draw_theta,
        "beta": draw_beta,
        "alpha": js.slice(log_density_alpha, support="positive"),
    }
    return PosteriorModel(
        js.gibbs(blocks, data), {"theta": np.ones(len(data["x"])), "beta": 1, "alpha": 1}
    )


def build_rats(data):
    """A growth line for each rat, with normal intercepts and slopes."""

    def make_coefficient_blocks(name, covariate):
        # The ages are centered, so intercept and slope are conditionally independent.
        def draw_coefficients(key, rest, data):
            prior_precision, x = rest[f"{name}.tau"], covariate(data)
            precision = prior_precision + rest["tau"] * (x**2).sum()
            linear = prior_precision * rest[f"{name}.c"] + rest["tau"] * (data["Y"] @ x)
            return draw_normal(key, precision, linear)

        def draw_prior_mean(key, rest, data):
            values, tau = rest[name], rest[f"{name}.tau"]
            return draw_normal(key, VAGUE_PRECISION + tau * values.size, tau * values.sum())

        def draw_prior_precision(key, rest, data):
            return draw_precision(key, rest[name] - rest[f"{name}.c"])

        return {
            name: draw_coefficients,
            f"{name}.c": draw_prior_mean,
            f"{name}.tau": draw_prior_precision,
        }

    def draw_tau(key, rest, data):
        fitted = rest["alpha"][:, None] + rest["beta"][:, None] * (data["x"] - 22)
        return draw_precision(key, data["Y"] - fitted)

    def record_quantities(x):
        alpha0 = x["alpha.c"] - 22 * x["beta.c"]
        return {"alpha0": alpha0, "beta.c": x["beta.c"], "sigma": x["tau"] ** -0.5}

    blocks = {
        **make_coefficient_blocks("alpha", lambda data: jnp.ones_like(data["x"])),
        **make_coefficient_blocks("beta", lambda data: data["x"] - 22),
        "tau": draw_tau,
    }
    start = dict.fromkeys(blocks, 1) | dict.fromkeys(["alpha", "beta"], np.zeros(len(data["Y"])))
    return PosteriorModel(
        js.gibbs(blocks, data), start | {"alpha.c": 250, "beta.c": 6}, record_quantities
    )


def build_seeds(data):
    """Logistic regression with a random effect for each plate, through Pólya-Gamma weights."""
    x1, x2, n = (np.array(data[name]) for name in ("x1", "x2", "n"))
    params = {"X": np.c_[np.ones(len(n)), x1, x2, x1 * x2], "n": n, "excess": data["r"] - n / 2}

    def draw_omega(key, rest, data):
        return js.random.polya_gamma(key, data["n"], data["X"] @ rest["alpha"] + rest["b"])

    def draw_alpha_and_b(key, rest, data):
        alpha_key, b_key = jax.random.split(key)
        X, omega, variance = data["X"], rest["omega"], rest["sigma"] ** 2
        shrinkage = 1 / (1 + omega * variance)  # With b integrated out.
        precision = (X.T * omega * shrinkage) @ X + VAGUE_PRECISION * jnp.eye(4)
        alpha = js.random.normal_from_precision(
            alpha_key, precision, (data["excess"] * shrinkage) @ X
        )
        return alpha, draw_normal(b_key, omega + 1 / variance, data["excess"] - omega * (X @ alpha))

    def log_density_sigma(value, rest, data):
        return -rest["b"].size * jnp.log(value) - (rest["b"] ** 2).sum() / (2 * value**2)

    def record_quantities(x):
        names = "alpha0", "alpha1", "alpha2", "alpha12"
        return dict(zip(names, x["alpha"], strict=True), sigma=x["sigma"])

    blocks = {
        "omega": draw_omega,
        ("alpha", "b"): draw_alpha_and_b,
        "sigma": js.slice(log_density_sigma, (0, 10)),
    }
    start = {"omega": np.ones(len(n)), "alpha": np.zeros(4), "b": np.zeros(len(n)), "sigma": 1}
    return PosteriorModel(js.gibbs(blocks, params), start, record_quantities)


def build_eight_schools(data):
    """From the joint density alone, with theta = mu + tau·eta."""

    def record_quantities(x):
        return {"theta": x["mu"] + x["tau"] * x["eta"], "mu": x["mu"], "tau": x["tau"]}

    def log_density(x, data):
        residuals = (data["y"] - record_quantities(x)["theta"]) / data["sigma"]
        squares = (residuals**2).sum() + (x["eta"] ** 2).sum() + (x["mu"] / 5) ** 2
        return -squares / 2 - jnp.log1p((x["tau"] / 5) ** 2)

    kernel = js.gibbs_from_density(
        log_density, {"eta": "real", "mu": "real", "tau": "positive"}, data
    )
    return PosteriorModel(
        kernel, {"eta": np.zeros(data["J"]), "mu": 0, "tau": 1}, record_quantities
    )


def build_sblrc(data):
    """Linear regression with beta ~ N(0, 10²) and sigma ~ half-N(10²)."""

    def draw_beta(key, rest, data):
        X, weight = data["X"], rest["sigma"] ** -2
        precision = weight * (X.T @ X) + jnp.eye(X.shape[1]) / 100
        return js.random.normal_from_precision(key, precision, weight * (data["y"] @ X))

    def log_density_sigma(value, rest, data):
        residuals = data["y"] - data["X"] @ rest["beta"]
        return log_scale_density(value, residuals.size, (residuals**2).sum(), prior_scale=10)

    kernel = js.gibbs({"beta": draw_beta, "sigma": js.slice(log_density_sigma, "positive")}, data)
    return PosteriorModel(kernel, {"beta": np.zeros(data["D"]), "sigma": 1})


def log_scale_density(sigma, count, sum_of_squares, prior_scale):
    """Return the log density of the sd of normal residuals, under a half-normal prior."""
    return (
        -count * jnp.log(sigma) - sum_of_squares / (2 * sigma**2) - (sigma / prior_scale) ** 2 / 2
    )


def build_low_dim_gauss_mix(data):
    """Two normal components with ordered means, and a label for each point."""

    def get_membership(rest):
        return jnp.stack([rest["is_first"], ~rest["is_first"]])

    def draw_is_first(key, rest, y):
        mu, sigma = rest["mu"][:, None], rest["sigma"][:, None]
        log_likelihoods = -jnp.log(sigma) - ((y - mu) / sigma) ** 2 / 2
        log_odds = jax.scipy.special.logit(rest["theta"]) + log_likelihoods[0] - log_likelihoods[1]
        return js.random.bernoulli(key, jax.nn.sigmoid(log_odds))

    def draw_theta(key, rest, y):
        return js.random.beta(key, *(5 + get_membership(rest).sum(axis=1)))

    def make_mu_kernel(rest, y):
        weights = get_membership(rest) / rest["sigma"][:, None] ** 2
        precision = weights.sum(axis=1) + 1 / 4
        gaussian = js.Gaussian.from_precision(weights @ y / precision, jnp.diag(precision))
        return gaussian.truncated(lower=0, matrix=[[-1, 1]]).gibbs()

    def log_density_sigma(value, rest, y):
        squares = (get_membership(rest) * (y - rest["mu"][:, None]) ** 2).sum(axis=1)
        return log_scale_density(value, get_membership(rest).sum(axis=1), squares, prior_scale=2)

    blocks = {
        "is_first": draw_is_first,
        "theta": draw_theta,
        "mu": js.sweep(make_mu_kernel),
        "sigma": js.slice(log_density_sigma, "positive", elementwise=True),
    }
    start = {
        "is_first": np.zeros(data["N"], bool),
        "theta": 0.5,
        "mu": [-1.0, 1.0],
        "sigma": [1, 1],
    }
    return PosteriorModel(
        js.gibbs(blocks, data["y"]), start, lambda x: {n: x[n] for n in x if n != "is_first"}
    )


def build_coal(data):
    """Poisson counts whose rate changes from `early` to `late` in year k."""

    def make_rate_block(is_in_period):
        def draw_rate(key, rest, y):
            years = is_in_period(jnp.arange(y.size), rest["k"])
            return js.random.gamma(key, 1 + (y * years).sum()) / (1 + years.sum())

        return draw_rate

    def draw_k(key, rest, y):
        early, late = rest["early"], rest["late"]
        logits = (y.cumsum() - y) * jnp.log(early / late) - jnp.arange(y.size) * (early - late)
        return js.random.categorical(key, logits)

    blocks = {
        "early": make_rate_block(jnp.less),
        "late": make_rate_block(jnp.greater_equal),
        "k": draw_k,
    }
    return PosteriorModel(js.gibbs(blocks, data["y"]), {"early": 1, "late": 1, "k": 50})


MODELS = {
    "coal": build_coal,
    "eight_schools": build_eight_schools,
    "low_dim_gauss_mix": build_low_dim_gauss_mix,
    "pumps": build_pumps,
    "rats": build_rats,
    "sblrc": build_sblrc,
    "seeds": build_seeds,
}


def load(name):
    """Return the contents of the JSON file of the model `name`."""
    path = find_data_directory("posteriors") / f"{name}.json"
    return json.loads(path.read_text(encoding="utf-8"))


def compare_with_reference(draws, posterior):
    """Return an estimate of each mean and sd. Its standard error includes the reference's."""
    estimates = []
    for name, reference in (posterior.get("recomputed") or posterior["reference"]).items():
        variable, _, index = name.rstrip("]").partition("[")
        if variable not in draws:
            continue
        x = np.asarray(draws[variable], np.float64)
        x = x[..., int(index) - 1] if index else x
        squares = (x - x.mean()) ** 2
        sd, kurtosis = np.sqrt(squares.mean()), (squares**2).mean() / squares.mean() ** 2
        reference_mcse = reference.get("mcse", 0)
        mean_error = np.hypot(js.diagnostics.mcse(x), reference_mcse)
        sd_error = np.hypot(
            js.diagnostics.mcse(squares) / (2 * sd), reference_mcse * np.sqrt(kurtosis - 1) / 2
        )
        estimates += [
            Estimate(f"mean of {name}", x.mean(), mean_error, reference["mean"]),
            Estimate(f"sd of {name}", sd, sd_error, reference["sd"]),
        ]
    return estimates
