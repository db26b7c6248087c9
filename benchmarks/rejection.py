"""Rejection sampling of a 3-D Gaussian from a uniform box."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxsample as js
from benchmarks.cases import Case, make_eager_and_jit, make_host_peer, make_plain_jax
from benchmarks.peers import make_numpy_generator
from jaxsample.experiments import (
    BOX_VARIANCES,
    HALF_WIDTH,
    box_log_target,
    estimate_box_statistics,
)

LOG_BOUND = 3 * math.log(2 * HALF_WIDTH)
ACCEPTANCE_RATE = 0.01758
# A batch of the peers' proposals of this size stays in a CPU's cache.
BATCH_SIZE = 2**15


def propose_with_jax(key, num_proposals):
    """Return proposals, with shape (num_proposals, 3), and their acceptance mask."""
    proposal_key, acceptance_key = jax.random.split(key)
    points = jax.random.uniform(
        proposal_key, (num_proposals, 3), minval=-HALF_WIDTH, maxval=HALF_WIDTH
    )
    probabilities = jnp.exp(jax.vmap(box_log_target)(points))
    return points, jax.random.uniform(acceptance_key, (num_proposals,)) < probabilities


def propose_with_numpy(generator, points):
    """Fill `points`, of shape (3, n), with proposals, and return their acceptance mask."""
    for row in points:
        generator.random(out=row, dtype=np.float32)
    points *= 2 * HALF_WIDTH
    points -= HALF_WIDTH
    probabilities = np.exp((-0.5 / BOX_VARIANCES).astype(np.float32) @ (points * points))
    return generator.random(points.shape[1], dtype=np.float32) < probabilities


def build_masked_case(num_proposals):
    box = js.Uniform(-HALF_WIDTH, [HALF_WIDTH] * 3)

    def run_jaxsample(key):
        result = js.rejection.masked(key, box_log_target, box, LOG_BOUND, num_proposals)
        return result.proposals, result.mask

    def run_numpy(seed):
        generator = make_numpy_generator(seed)
        points, mask = np.empty((3, num_proposals), np.float32), np.empty(num_proposals, bool)
        for offset in range(0, num_proposals, BATCH_SIZE):
            batch = slice(offset, offset + BATCH_SIZE)
            mask[batch] = propose_with_numpy(generator, points[:, batch])
        return points.T, mask

    def check_proposals(result):
        points, mask = (np.asarray(array[:1_000_000]) for array in result)
        return estimate_box_statistics(mask, points[mask])

    contenders = [
        *make_eager_and_jit("rejection.masked", run_jaxsample),
        make_plain_jax(lambda key: propose_with_jax(key, num_proposals), "plain JAX"),
        make_host_peer("NumPy", run_numpy),
    ]
    title = f"Rejection from a 3-D box, {num_proposals:,} proposals"
    return Case(title, num_proposals, "proposal", contenders, check_proposals)


def build_exact_count_case(num_draws):
    box = js.Uniform(-HALF_WIDTH, [HALF_WIDTH] * 3)

    def run_jaxsample(key):
        return js.rejection.sample(key, box_log_target, box, LOG_BOUND, num_draws).draws

    def run_plain_jax(key):
        batch_size = BATCH_SIZE if jax.default_backend() == "cpu" else 16 * num_draws

        def append_batch(carry):
            key, accepted_count, draws = carry
            key, batch_key = jax.random.split(key)
            points, mask = propose_with_jax(batch_key, batch_size)
            indices = jnp.where(mask, accepted_count + jnp.cumsum(mask) - 1, num_draws)
            return key, accepted_count + mask.sum(), draws.at[indices].set(points, mode="drop")

        carry = key, 0, jnp.zeros((num_draws, 3))
        return lax.while_loop(lambda carry: carry[1] < num_draws, append_batch, carry)[2]

    def run_numpy(seed):
        generator, points = make_numpy_generator(seed), np.empty((3, BATCH_SIZE), np.float32)
        batches, accepted_count = [], 0
        while accepted_count < num_draws:
            indices = np.flatnonzero(propose_with_numpy(generator, points))
            batches.append(points.take(indices, axis=1))
            accepted_count += len(indices)
        return np.concatenate(batches, axis=1)[:, :num_draws].T

    def check_draws(draws):
        _, variance = estimate_box_statistics([True, False], draws)  # There is no mask to check.
        return [variance]

    contenders = [
        *make_eager_and_jit("rejection.sample", run_jaxsample),
        make_plain_jax(run_plain_jax, "plain JAX"),
        make_host_peer("NumPy", run_numpy),
    ]
    title = f"Rejection from a 3-D box, exactly {num_draws:,} draws"
    return Case(title, num_draws / ACCEPTANCE_RATE, "proposal", contenders, check_draws)


# Each is a function of the number of proposals or draws.
BUILDERS = {"masked": build_masked_case, "exact-count": build_exact_count_case}
CASES = {
    "masked": lambda: build_masked_case(1_000_000),
    "masked-small": lambda: build_masked_case(30_000),
    "exact-count": lambda: build_exact_count_case(100_000),
}
