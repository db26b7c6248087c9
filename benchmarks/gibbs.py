"""Gibbs sampling of Gaussians in 2 to 1,000 dimensions, and of spins from an energy function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxsample as js
from benchmarks.cases import Case, make_eager_and_jit, make_host_peer, make_plain_jax
from benchmarks.peers import make_numpy_generator
from jaxsample.experiments import (
    COUPLING,
    PRECISION,
    estimate_gibbs_statistics,
    estimate_mean,
    x_given_rest,
    y_given_rest,
)


def build_bivariate_case(num_chains, num_draws):
    built_in_kernel = js.Gaussian.from_precision(0, PRECISION).gibbs()
    user_kernel = js.gibbs({"x": x_given_rest, "y": y_given_rest}, params=COUPLING)
    sizes = {"num_chains": num_chains, "num_draws": num_draws}

    def run_built_in_kernel(key):
        return js.sample(key, built_in_kernel, [0.0, 0.0], **sizes).draws

    def run_user_kernel(key):
        return js.sample(key, user_kernel, {"x": 0.0, "y": 0.0}, **sizes).draws

    def run_plain_jax(key, impl):
        def run_sweep(y, key):
            noise = jax.random.normal(key, (2,))
            x = COUPLING * y + noise[0]
            y = COUPLING * x + noise[1]
            return y, jnp.stack([x, y])

        def run_chain(key):
            return lax.scan(run_sweep, 0.0, jax.random.split(key, num_draws))[1]

        key = jax.random.key(jax.random.bits(key), impl=impl)
        return jax.vmap(run_chain)(jax.random.split(key, num_chains))

    def run_numpy(seed):
        draws = np.empty((num_draws, 2, num_chains), np.float32)
        generator, y = make_numpy_generator(seed), np.zeros(num_chains, np.float32)
        for row in draws:
            generator.standard_normal(out=row, dtype=np.float32)
            row[0] += COUPLING * y
            row[1] += COUPLING * row[0]
            y = row[1]
        return draws.transpose(2, 0, 1)  # A view, so NumPy does not pay for the transposition.

    def check_draws(draws):
        if isinstance(draws, dict):
            draws = np.stack([draws["x"][:4096], draws["y"][:4096]], axis=-1)
        # Long batches of a chain are nearly independent, so they count as chains.
        batches = np.asarray(draws[:4096]).reshape(-1, min(num_draws, 1000), 2)
        return estimate_gibbs_statistics(batches[:, 50:])

    contenders = [
        *make_eager_and_jit("Gaussian.gibbs", run_built_in_kernel),
        *make_eager_and_jit("js.gibbs", run_user_kernel),
        make_plain_jax(functools.partial(run_plain_jax, impl="threefry2x32"), "plain JAX"),
        make_plain_jax(functools.partial(run_plain_jax, impl="philox4x32")),
        make_host_peer("NumPy", run_numpy),
    ]
    title = f"Bivariate Gaussian, {num_chains:,} chains × {num_draws:,} draws"
    return Case(title, num_chains * num_draws, "sweep", contenders, check_draws)


def build_dense_gaussian_case(dimension, num_chains, num_draws):
    factor = np.random.default_rng(dimension).normal(size=(dimension, dimension))
    precision = (factor @ factor.T / dimension + np.eye(dimension)).astype(np.float32)
    gaussian = js.Gaussian.from_precision(0, precision)
    kernel, start = gaussian.gibbs(), np.asarray(gaussian.sample(jax.random.key(1), num_chains))
    per_chain_start, diagonal = js.per_chain(jnp.asarray(start)), np.diag(precision)
    weights = np.eye(dimension, dtype=np.float32) - precision / diagonal[:, None]
    scales = diagonal**-0.5

    def run_jaxsample(key):
        return js.sample(key, kernel, per_chain_start, num_draws=num_draws).draws

    def run_plain_jax(key):
        def update_coordinate(x, inputs):
            index, row, noise = inputs
            return x.at[index].set(jnp.dot(row, x, precision="highest") + noise), None

        def run_sweep(x, key):
            noise = scales * jax.random.normal(key, (dimension,))
            x, _ = lax.scan(update_coordinate, x, (jnp.arange(dimension), weights, noise))
            return x, x

        def run_chain(key, x):
            return lax.scan(run_sweep, x, jax.random.split(key, num_draws))[1]

        return jax.vmap(run_chain)(jax.random.split(key, num_chains), start)

    def run_numpy(seed):
        generator, x = make_numpy_generator(seed), start.T.copy()
        draws = np.empty((num_draws, dimension, num_chains), np.float32)
        for buffer in draws:  # It holds the sweep's noise, and then its draw.
            generator.standard_normal(out=buffer, dtype=np.float32)
            for index in range(dimension):
                x[index] = weights[index] @ x + scales[index] * buffer[index]
            buffer[:] = x
        return draws.transpose(2, 0, 1)

    fortran_precision = np.asfortranarray(precision)
    upper_triangle = np.asfortranarray(np.triu(precision, 1))

    def run_scipy_blas(seed):
        """Run each sweep as one triangular product and one triangular solve."""
        from scipy.linalg import blas

        generator, x = make_numpy_generator(seed), start
        draws = np.empty((num_draws, num_chains, dimension), np.float32)
        for row in draws:
            generator.standard_normal(out=row, dtype=np.float32)
            row /= scales
            row -= blas.strmm(1.0, upper_triangle, x.T).T
            x = row[:] = blas.strsm(1.0, fortran_precision, row.T, lower=True, overwrite_b=True).T
        return draws.transpose(1, 0, 2)

    def check_draws(draws):
        last, previous = np.asarray(draws[:, -1]), np.asarray(draws[:, -2])
        # These are independent standard normals only if the transition is a Gibbs sweep.
        residuals = (last @ np.tril(precision).T + previous @ np.triu(precision, 1).T) * scales
        return [
            estimate_mean("energy", ((last @ precision) * last).ravel(), 1.0),
            estimate_mean("residual variance", (residuals**2).ravel(), 1.0),
        ]

    contenders = [
        *make_eager_and_jit("Gaussian.gibbs", run_jaxsample),
        make_plain_jax(run_plain_jax, "plain JAX"),
        make_host_peer("NumPy", run_numpy),
        make_host_peer("SciPy triangular BLAS", run_scipy_blas, requirement="scipy"),
    ]
    title = f"Gaussian in {dimension:,} dimensions, {num_chains:,} chains × {num_draws:,} draws"
    return Case(title, num_chains * num_draws * dimension, "coordinate", contenders, check_draws)


def compute_ring_energy(spins, coupling):
    return -coupling * jnp.sum(spins * jnp.roll(spins, 1))


def build_ring_case(num_sites, num_chains, num_draws, coupling=0.3):
    kernel = js.gibbs_from_energy(compute_ring_energy, [-1, 1], coupling)
    start = np.ones(num_sites, np.int32)

    def run_jaxsample(key):
        return js.sample(key, kernel, start, num_chains=num_chains, num_draws=num_draws).draws

    def run_plain_jax(key):
        def update_site(spins, inputs):
            site, key = inputs
            candidates = jnp.stack([spins.at[site].set(-1), spins.at[site].set(1)])
            energies = jax.vmap(compute_ring_energy, (0, None))(candidates, coupling)
            return candidates[jax.random.categorical(key, -energies)], None

        def run_sweep(spins, key):
            inputs = jnp.arange(num_sites), jax.random.split(key, num_sites)
            spins, _ = lax.scan(update_site, spins, inputs)
            return spins, spins

        def run_chain(key):
            return lax.scan(run_sweep, start, jax.random.split(key, num_draws))[1]

        return jax.vmap(run_chain)(jax.random.split(key, num_chains))

    def check_draws(draws):
        spins, tanh = np.asarray(draws[:, -1]), np.tanh(coupling)
        exact = (tanh + tanh ** (num_sites - 1)) / (1 + tanh**num_sites)
        return [estimate_mean("correlation", (spins * np.roll(spins, 1, axis=1)).ravel(), exact)]

    contenders = [
        *make_eager_and_jit("gibbs_from_energy", run_jaxsample),
        make_plain_jax(run_plain_jax, "plain JAX"),
    ]
    sizes = f"{num_chains:,} chains × {num_draws:,} draws"
    title = f"Ring of {num_sites} spins from its energy, {sizes}"
    return Case(title, num_chains * num_draws * num_sites, "spin", contenders, check_draws)


CASES = {
    "bivariate": lambda: build_bivariate_case(4096, 1000),
    "bivariate-odd": lambda: build_bivariate_case(30_011, 300),
    "four-chains": lambda: build_bivariate_case(4, 20_000),
    "one-chain": lambda: build_bivariate_case(1, 50_000),
    "gaussian-100": lambda: build_dense_gaussian_case(100, 1024, 50),
    "gaussian-1000": lambda: build_dense_gaussian_case(1000, 512, 10),
    "energy": lambda: build_ring_case(32, 1024, 30),
}
