"""The calls whose checkpoints, written by commit f5bb512, are in tests/checkpoints.

The checkpoints hold digests of the source text of the functions that are passed to jaxsample, so
those must not change. `PYTHONPATH=CHECKOUT python tests/released_calls.py DIRECTORY` writes the
checkpoints with the library in CHECKOUT. Each call adds `data_shift` to one number of its data.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
lazy import blackjax

import jaxsample as js

STORED_DRAW_COUNT = 12


def joint_log_density(position, data):
    scaled = (data - position["location"] - position["label"]) / position["scale"]
    log_scale = jnp.log(position["scale"])
    return -0.5 * (jnp.sum(scaled**2) + position["location"] ** 2 + log_scale**2) - 4 * log_scale


def compute_chain_energy(spins, couplings):
    return -jnp.sum(couplings * spins[:-1] * spins[1:])


def normal_log_density(value, rest, params):
    return -0.5 * jnp.sum((value - params["center"]) ** 2)


def draw_normal(key, rest, params):
    return params["center"] + js.random.normal(key)


def redraw_normal(key, value, rest, params):
    return params["center"] + js.random.normal(key)


def count_heads(heads, site, coin, weight, rest, params):
    return heads + weight * coin


def draw_coin(key, site, heads, rest, params):
    return js.random.bernoulli(key, (heads + 1) / 4)


def make_gaussian_kernel(rest, params):
    return params["gaussian"].gibbs()


def run_sampler(kernel, start, directory, options):
    options = {"num_chains": 2, "num_draws": STORED_DRAW_COUNT, "burn_in": 10} | options
    return js.sample(jax.random.key(0), kernel, start, checkpoint=directory, **options)


def run_from_density(directory, data_shift=0.0, **options):
    supports, data = {"location": "real", "scale": "positive"}, [0.5, 1.5, 2.0 + data_shift]
    kernel = js.gibbs_from_density(joint_log_density, supports, data, values={"label": range(2)})
    return run_sampler(kernel, {"location": 0.0, "scale": 1.0, "label": 0}, directory, options)


def run_from_energy(directory, data_shift=0.0, **options):
    kernel = js.gibbs_from_energy(compute_chain_energy, [-1, 1], [0.25, -0.5 + data_shift])
    return run_sampler(kernel, [1, 1, 1], directory, options)


def run_ising_energy(directory, data_shift=0.0, **options):
    model = js.Ising.lattice((3, 4), 0.5 + data_shift, 0.25, beta=0.5)
    return run_sampler(model.gibbs(), None, directory, {"record": model.energy} | options)


def run_blackjax(directory, data_shift=0.0, **options):
    blocks = {"x": js.from_blackjax(blackjax.mala, normal_log_density), "y": draw_normal}
    kernel = js.gibbs(blocks, {"center": 1.0 + data_shift})
    return run_sampler(kernel, {"x": [0.0, 0.0], "y": 0.0}, directory, options)


def run_other_blocks(directory, data_shift=0.0, **options):
    blocks = {
        "a": js.metropolis(normal_log_density, (-5, 5)),
        "b": js.transition(redraw_normal),
        "c": js.site_by_site(draw_coin, count_heads, empty=0),
        "d": js.sweep(make_gaussian_kernel),
    }
    gaussian = js.Gaussian.from_precision([0, 1], [[2, 0.5], [0.5, 1 + data_shift]])
    kernel = js.gibbs(blocks, {"center": 1.0, "gaussian": gaussian})
    start = {"a": 0.0, "b": 0.0, "c": [0, 0, 1], "d": [0.0, 0.0]}
    return run_sampler(kernel, start, directory, options)


def run_streamed_variables(directory, data_shift=0.0, **options):
    blocks = {"x": js.metropolis(normal_log_density), "y": draw_normal}
    kernel = js.gibbs(blocks, {"center": 1.0 + data_shift})
    store = js.streaming(covariance=True, histogram={"y": (-1, 3)}, bins=4)
    return run_sampler(kernel, {"x": [0.0, 0.0], "y": 0.0}, directory, {"store": store} | options)


CALLS = {
    "from_density": run_from_density,
    "from_energy": run_from_energy,
    "ising_energy": run_ising_energy,
    "blackjax": run_blackjax,
    "other_blocks": run_other_blocks,
    "streamed_variables": run_streamed_variables,
}


def select_results(run):
    """Return the arrays that a test compares with `expected.json`."""
    streamed = run.streamed and (run.streamed.mean, run.streamed.covariance)
    histogram = run.streamed and jax.tree.leaves(run.streamed.histogram)
    return jax.tree.leaves((run.draws, streamed, histogram, run.state.position))


def write_fixtures(output_directory):
    for name, call in CALLS.items():
        directory = Path(output_directory, name)
        results = [leaf.tolist() for leaf in select_results(call(directory))]
        (directory / "expected.json").write_text(json.dumps(results) + "\n")
        for receipt in directory.rglob("commit_success.txt"):
            receipt.write_text("Committed.\n")  # Orbax writes an absolute path here.


if __name__ == "__main__":
    write_fixtures(sys.argv[1])
