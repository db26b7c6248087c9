"""The time for each effective draw of a Bayesian model, compared with JAGS."""

import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import jaxsample as js
from benchmarks import posteriors
from benchmarks.cases import Case, make_eager_and_jit, make_host_peer
from benchmarks.data import find_data_directory

BURN_IN = 200
JAGS_DRAW_COUNT = 50_000

PUMPS = """
for (i in 1:length(x)) {
  theta[i] ~ dgamma(alpha, beta)
  x[i] ~ dpois(theta[i] * t[i])
}
alpha ~ dexp(1)
beta ~ dgamma(0.1, 1)
"""
RATS = """
for (i in 1:30) {
  for (j in 1:5) { Y[i, j] ~ dnorm(alpha[i] + beta[i] * (x[j] - 22), tau) }
  alpha[i] ~ dnorm(alpha.c, alpha.tau)
  beta[i] ~ dnorm(beta.c, beta.tau)
}
alpha.c ~ dnorm(0, 1.0E-6)
beta.c ~ dnorm(0, 1.0E-6)
tau ~ dgamma(0.001, 0.001)
alpha.tau ~ dgamma(0.001, 0.001)
beta.tau ~ dgamma(0.001, 0.001)
sigma <- 1 / sqrt(tau)
"""
SEEDS = """
for (i in 1:length(r)) {
  logit(p[i]) <- alpha[1] + alpha[2] * x1[i] + alpha[3] * x2[i] + alpha[4] * x1[i] * x2[i] + b[i]
  r[i] ~ dbin(p[i], n[i])
  b[i] ~ dnorm(0, 1 / sigma^2)
}
for (k in 1:4) { alpha[k] ~ dnorm(0, 1.0E-6) }
sigma ~ dunif(0, 10)
"""
# Each model's JAGS code, and the quantity whose effective draws are counted.
JAGS_MODELS = {"pumps": (PUMPS, "alpha"), "rats": (RATS, "sigma"), "seeds": (SEEDS, "sigma")}


def format_r_array(array):
    values = ", ".join(map(str, array.ravel("F")))
    return f"structure(c({values}), .Dim = c({', '.join(map(str, array.shape))}))"


def run_jags(code, data, quantity, modules, seed):
    """Return one chain's draws of `quantity`, with shape (1, JAGS_DRAW_COUNT)."""
    files = {
        "model": f"model {{{code}}}",
        "data": "\n".join(f'"{name}" <- {format_r_array(np.array(data[name]))}' for name in data),
        "start": f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {seed + 1}',
        "script": "".join(f"load {module}\n" for module in modules)
        + "model in model.txt\ndata in data.txt\ncompile\nparameters in start.txt\ninitialize\n"
        f"update 1000\nmonitor {quantity}\nupdate {JAGS_DRAW_COUNT}\ncoda *\nexit",
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, text in files.items():
            Path(directory, f"{name}.txt").write_text(text + "\n", encoding="utf-8")
        subprocess.run(["jags", "script.txt"], cwd=directory, check=True, capture_output=True)
        return np.loadtxt(Path(directory, "CODAchain1.txt"), usecols=1)[None]


def build_posterior_case(name, num_chains, num_draws):
    posterior = posteriors.load(name)
    code, quantity = JAGS_MODELS[name]
    kernel, start, record = posteriors.MODELS[name](posterior["data"])
    sizes = {"num_chains": num_chains, "num_draws": num_draws, "burn_in": BURN_IN}

    def record_quantity(position):
        return (record(position) if record else position)[quantity]

    def run_jaxsample(key):
        return js.sample(key, kernel, start, record=record_quantity, **sizes).draws

    def make_jags_peer(label, *modules):
        run = functools.partial(run_jags, code, posterior["data"], quantity, modules)
        return make_host_peer(label, run, requirement="jags")

    contenders = [
        *make_eager_and_jit("js.sample", run_jaxsample),
        make_jags_peer("JAGS"),
        *([] if name == "pumps" else [make_jags_peer("JAGS with glm", "glm")]),
    ]
    return Case(
        f"Effective draws of {quantity} in {name}, {num_chains:,} chains × {num_draws:,} draws",
        lambda draws: float(js.diagnostics.ess_bulk(draws)),
        "draw",
        contenders,
        lambda draws: posteriors.compare_with_reference({quantity: draws}, posterior),
    )


CASES = {}
if find_data_directory("posteriors"):
    for name in JAGS_MODELS:
        CASES[name] = functools.partial(build_posterior_case, name, 1024, 2000)
        CASES[f"{name}_few"] = functools.partial(build_posterior_case, name, 4, 10_000)
