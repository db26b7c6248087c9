"""Measure how often a summary reports outlier chains for correct, stationary samplers.

Run `python -m tests.diagnostics.outlier_simulation [draws per case]` for the table in
docs/diagnostics.md.
"""

import collections
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxsample as js
from jaxsample.diagnostics.convergence import map_over_scalars
from jaxsample.diagnostics.estimators import ScalarDraws
from jaxsample.diagnostics.outliers import classify_chains
from jaxsample.diagnostics.streamed import compute_streamed_statistics

SHAPES = [(4, 100), (4, 500), (16, 8), (32, 60), (256, 4), (256, 200), (4096, 4), (4096, 100)]
_GRID = np.linspace(-7, 7, 1401)
_GAMMA_QUANTILES = stats.gamma.isf(special.ndtr(-_GRID), 0.01)
# Each maps standard normal draws, shaped (chain, draw, scalar), to a marginal distribution.
MARGINALS = {
    "normal": lambda z: z,
    "Cauchy": lambda z: np.tan(np.pi * (special.ndtr(z.astype(float)) - 0.5)),
    "log-normal": lambda z: np.exp(2 * z),
    "gamma(0.01)": lambda z: _GAMMA_QUANTILES[np.rint(100 * z + 700).astype(int)],
    "spin": np.sign,
    "count": lambda z: np.floor(np.exp(z)),
    # Each scalar has a different probability, from 0.3 to 1e-5.
    "rare value": lambda z: z > np.linspace(0.5, 4.3, z.shape[2]),
}


def sample_autoregression(rng, shape, correlation):
    """Return stationary AR(1) draws with a standard normal marginal distribution."""
    draws = rng.standard_normal((shape[1], shape[0], *shape[2:]), np.float32)
    for index in range(1, len(draws)):
        draws[index] = correlation * draws[index - 1] + (1 - correlation**2) ** 0.5 * draws[index]
    return draws.swapaxes(0, 1)


def sample_metropolis(rng, shape):
    """Return stationary random-walk Metropolis draws of N(0, 1), with 20% acceptance."""
    draws = sample_autoregression(rng, shape, 0)
    for index in range(1, shape[1]):
        current = draws[:, index - 1]
        proposal = current + 6 * draws[:, index]
        is_accepted = 2 * rng.exponential(size=current.shape) > proposal**2 - current**2
        draws[:, index] = np.where(is_accepted, proposal, current)
    return draws


def generate_cases(rng, shape):
    """Yield the name and the draws of each sampler."""
    for correlation in (0, 0.9, 0.99):
        normal = sample_autoregression(rng, shape, correlation)
        for name, transform in MARGINALS.items():
            yield f"{name}, correlation {correlation}", transform(normal).astype(np.float32)
    yield "Metropolis", sample_metropolis(rng, shape)
    for correlation in (0, 0.9):
        is_slab = MARGINALS["rare value"](sample_autoregression(rng, shape, correlation))
        draws = sample_autoregression(rng, shape, 0) * np.where(is_slab, 100, 1)
        yield f"spike and slab, correlation {correlation}", draws.astype(np.float32)


@jax.jit
def stream_draws(draws, store=None):
    """Return the `Streamed` of a run that stores these (chain, draw, ...) draws in `store`."""
    chain_count, num_draws = jax.tree.leaves(draws)[0].shape[:2]
    store = (store or js.streaming()).plan_batches(chain_count, num_draws)
    chain_mask, draw_count = jnp.ones(chain_count, bool), jnp.int32(num_draws)
    sums = store.init_sums(jax.tree.map(lambda leaf: leaf[:, 0], draws))
    rows = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), draws)
    sums = store.update_sums(sums, rows, jnp.int32(0), num_draws, chain_mask)
    sums = store.finalize_sums(sums, draw_count, chain_mask)
    return compute_streamed_statistics(store, sums, draw_count, jnp.array(True))


STORES = {
    "stored": functools.partial(map_over_scalars, ScalarDraws.compute_chain_statistics),
    "streamed": lambda draws: stream_draws(draws).summary_inputs[0].chains,
}


def count_false_alarms(draws, store, scalars_per_summary):
    """Return, for each number of scalars, the counts of summaries with outliers and in all."""
    statistics, counts = jax.device_get(STORES[store](draws)), []
    for scalar_count in scalars_per_summary:
        has_outlier = classify_chains(statistics, scalar_count).any(axis=1)
        summary_count = len(has_outlier) // scalar_count
        summaries = has_outlier[: summary_count * scalar_count].reshape(scalar_count, summary_count)
        counts.append((summaries.any(axis=0).sum(), summary_count))
    return np.array(counts)


def main(draws_per_case):
    rng, totals = np.random.default_rng(2), collections.defaultdict(int)
    for shape in SHAPES:
        scalar_count = min(max(draws_per_case // (shape[0] * shape[1]), 1), 1500)
        for name, draws in generate_cases(rng, (*shape, scalar_count)):
            for store in STORES:
                counts = count_false_alarms(draws, store, (1, 500))
                if counts[:, 0].any():
                    print("False alarms:", store, shape, name, counts.tolist(), flush=True)
                for group in ("all", name.partition(",")[0], str(shape)):
                    totals[store, group] += counts
    print("[false alarms, summaries] with 1 scalar and with 500 scalars")
    for group, counts in sorted(totals.items()):
        print(*group, counts.tolist())


if __name__ == "__main__":
    main(int(float(sys.argv[1])) if len(sys.argv) > 1 else 1_000_000)
