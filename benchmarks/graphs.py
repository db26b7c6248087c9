"""Potts models, Gaussian fields and restricted Boltzmann machines."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxsample as js
from benchmarks import peers
from benchmarks.cases import (
    Case,
    Contender,
    jit_with_options,
    make_eager_and_jit,
    make_host_peer,
    make_plain_jax,
)
from benchmarks.results import Role
from benchmarks.spins import estimate_residual_mean, make_sweep_runner
from jaxsample.experiments import estimate_mean


def gather_neighbors(grids):
    """Return the four neighbors of each site of periodic lattices shaped (chain, row, column)."""
    return [np.roll(grids, shift, axis) for shift in (1, -1) for axis in (1, 2)]


def build_potts_case(side, num_states, num_chains, num_sweeps, beta=0.6):
    model = js.Potts.lattice((side, side), num_states, beta=beta)
    peer_sweeps = peers.get_peer_sweep_count(num_chains, num_sweeps)
    peer_sizes = num_chains, peer_sweeps, peer_sweeps / num_sweeps

    def draw_sites(key, sites, neighbor_values, couplings):
        matches = (neighbor_values[..., None] == jnp.arange(num_states)) * couplings[..., None]
        return jax.random.categorical(key, beta * matches.sum(axis=1))

    def draw_start(key):
        return jax.random.randint(key, (side * side,), 0, num_states)

    def check_positions(positions):
        grids = np.asarray(positions[:128]).reshape(-1, side, side, 1)
        matches = sum(neighbor == np.arange(num_states) for neighbor in gather_neighbors(grids))
        weights = np.exp(beta * matches)
        expected = (weights * matches).sum(axis=-1) / weights.sum(axis=-1)
        residuals = np.take_along_axis(matches, grids, axis=-1)[..., 0] - expected
        return [estimate_residual_mean("conditional mean of matching neighbors", residuals)]

    contenders = [
        *make_eager_and_jit("Potts.gibbs", make_sweep_runner(model, num_chains, num_sweeps)),
        peers.make_chromatic_plain_jax(model, draw_sites, draw_start, *peer_sizes),
        peers.make_thrml_peer(model, *peer_sizes),
    ]
    sizes = f"{num_chains:,} chains × {num_sweeps:,} sweeps"
    title = f"Potts {side} × {side}, {num_states} states, {sizes}"
    return Case(title, num_chains * num_sweeps * side**2, "site", contenders, check_positions)


def build_gaussian_field_case(side, num_chains, num_sweeps):
    model, diagonal = js.GaussianField.lattice((side, side), site_precision=1.0), 5.0
    peer_sweeps = peers.get_peer_sweep_count(num_chains, num_sweeps)
    work_fraction = peer_sweeps / num_sweeps

    def draw_sites(key, sites, neighbor_values, couplings):
        noise = jax.random.normal(key, sites.shape)
        return (neighbor_values * couplings).sum(axis=1) / diagonal + noise * diagonal**-0.5

    def run_scipy_sparse(seed):
        from scipy import sparse

        edges, classes = np.asarray(model.edges), peers.find_color_classes(model)
        weights = np.full(len(edges), 1 / diagonal, np.float32)
        directed = sparse.csr_array((weights, edges.T), shape=(side**2,) * 2)
        symmetric = directed + directed.T
        matrices = [symmetric[rows][:, columns] for rows, columns in (classes, classes[::-1])]
        generator = peers.make_numpy_generator(seed)
        values = [np.zeros((len(sites), num_chains), np.float32) for sites in classes]
        for _ in range(peer_sweeps):
            for updated, fixed, matrix in zip(values, values[::-1], matrices, strict=True):
                generator.standard_normal(out=updated, dtype=np.float32)
                updated *= diagonal**-0.5
                updated += matrix @ fixed
        return np.vstack(values)[np.argsort(np.concatenate(classes))].T

    def check_positions(positions):
        grids = np.asarray(positions[:128]).reshape(-1, side, side)
        quadratic_terms = grids * (diagonal * grids - sum(gather_neighbors(grids)))
        return [estimate_residual_mean("xᵀQx for each site", quadratic_terms - 1)]

    run_jaxsample = make_sweep_runner(model, num_chains, num_sweeps)
    contenders = [
        *make_eager_and_jit("GaussianField.gibbs", run_jaxsample),
        peers.make_chromatic_plain_jax(
            model, draw_sites, lambda _: jnp.zeros(side**2), num_chains, peer_sweeps, work_fraction
        ),
        make_host_peer(
            "SciPy sparse", run_scipy_sparse, requirement="scipy", work_fraction=work_fraction
        ),
    ]
    title = f"Gaussian field {side} × {side}, {num_chains:,} chains × {num_sweeps:,} sweeps"
    return Case(title, num_chains * num_sweeps * side**2, "site", contenders, check_positions)


def build_rbm_case(num_visible, num_hidden, num_chains, num_sweeps):
    shape = num_visible, num_hidden
    weights = np.random.default_rng(0).normal(size=shape).astype(np.float32) / 20
    model, peer_sweeps = js.RBM.from_weights(weights), num_sweeps // 4

    def draw_layer(key, matrix, other_layer):
        probabilities = jax.nn.sigmoid(jnp.dot(matrix, other_layer, precision="highest"))
        return jax.random.bernoulli(key, probabilities).astype(probabilities.dtype)

    def run_sweep(visible, keys):
        return draw_layer(keys[1], weights, draw_layer(keys[0], weights.T, visible)), None

    def run_chain(key):
        keys = jax.random.split(key, (peer_sweeps, 2))
        return {"visible": lax.scan(run_sweep, jnp.zeros(num_visible), keys)[0]}

    def run_scikit_learn(seed):
        from sklearn.neural_network import BernoulliRBM

        rbm = BernoulliRBM(num_hidden, random_state=seed)
        rbm.components_ = weights.T
        rbm.intercept_visible_ = np.zeros(num_visible, np.float32)
        rbm.intercept_hidden_ = np.zeros(num_hidden, np.float32)
        visible = np.zeros((num_chains, num_visible), np.float32)
        for _ in range(peer_sweeps):
            visible = rbm.gibbs(visible).astype(np.float32)
        return {"visible": visible}

    def run_matrix_products(key):
        def multiply_twice(visible, _):
            return weights @ (weights.T @ visible), None

        with jax.default_matmul_precision("highest"):
            start = jnp.zeros((num_visible, num_chains)).at[0, 0].set(jax.random.normal(key))
            return {"products": lax.scan(multiply_twice, start, length=num_sweeps)[0]}

    def check_positions(positions):
        if "products" in positions:
            return []
        # Drawing h given v completes a joint sample, in which v given h has the mean σ(Wh).
        visible = np.asarray(positions["visible"][:1024], np.float64)
        uniforms = peers.make_numpy_generator(0).random((len(visible), num_hidden))
        local_fields = (uniforms < 1 / (1 + np.exp(-visible @ weights))) @ weights.T
        residuals = (visible - 1 / (1 + np.exp(-local_fields))) * local_fields
        return [estimate_mean("v given h", residuals.ravel(), 0.0)]

    contenders = [
        *make_eager_and_jit("RBM.gibbs", make_sweep_runner(model, num_chains, num_sweeps)),
        Contender("matrix products only", jit_with_options(run_matrix_products), Role.LOWER_BOUND),
        make_plain_jax(peers.vmap_over_chains(run_chain, num_chains), work_fraction=0.25),
        make_host_peer("scikit-learn", run_scikit_learn, requirement="sklearn", work_fraction=0.25),
    ]
    title = f"RBM {num_visible} × {num_hidden}, {num_chains:,} chains × {num_sweeps:,} sweeps"
    return Case(title, num_chains * num_sweeps * sum(shape), "unit", contenders, check_positions)


CASES = {
    "potts": lambda: build_potts_case(32, 3, 1024, 100),
    "potts-20": lambda: build_potts_case(16, 20, 256, 100),
    "gaussian-field": lambda: build_gaussian_field_case(32, 1024, 100),
    "rbm": lambda: build_rbm_case(784, 128, 1024, 200),
    "rbm-one-chain": lambda: build_rbm_case(784, 128, 1, 2000),
}
