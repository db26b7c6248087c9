"""Chains on several devices, and in two processes, against the same chains on one device."""

import re
import socket

import jax
import numpy as np
import pytest

import jaxsample as js
from tests import stored_calls
from tests.helpers import KEY, START, assert_trees_close, assert_trees_equal, make_bivariate_kernel
from tests.sampling.checksum_kernel import sample_checksums

COLLECTIVES = r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


def make_lattice():
    return js.Ising.lattice((4, 4), beta=0.3)


def make_spin_kernel(rest, model):
    return model.gibbs(beta=rest["beta"])


def draw_beta(key, rest, model):
    return js.random.uniform(key)


def make_per_chain_clamp():
    return {0: np.resize([1, -1, -1], 70)}


ISING_CASES = {
    "tempering": lambda: (
        js.tempering(make_lattice(), num_replicas=6, clamp=make_per_chain_clamp()),
        None,
    ),
    "sweep block": lambda: (
        js.gibbs({"beta": draw_beta, "spins": js.sweep(make_spin_kernel)}, make_lattice()),
        js.per_chain({"beta": np.zeros(70), "spins": np.ones((70, 4, 4), int)}),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ISING_CASES)
def test_packed_sweeps_and_ladder_adaptation_are_independent_of_the_mesh(mesh, name):
    kernel, start = ISING_CASES[name]()
    options = {"num_chains": 70, "num_draws": 3, "burn_in": 30 if name == "tempering" else 0}
    assert_trees_equal(
        js.sample(KEY, kernel, start, mesh=mesh, **options),
        js.sample(KEY, kernel, start, **options),
    )


@pytest.fixture(scope="module")
def expected_checksums():
    return np.asarray(sample_checksums(num_chains=8, num_draws=10).draws)


@pytest.mark.parametrize(
    "num_chains", [6, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 8))]
)
def test_any_number_of_chains_continues_on_other_devices(mesh, expected_checksums, num_chains):
    first = sample_checksums(num_chains=num_chains, num_draws=5, mesh=mesh)
    local_chain_count = first.draws.addressable_shards[0].data.shape[0]
    assert local_chain_count == (2 if num_chains == 8 else num_chains)
    next_mesh = None if num_chains == 8 else jax.sharding.Mesh(mesh.devices[1], "chains")
    second = sample_checksums(first.state, num_draws=5, mesh=next_mesh)
    draws = np.concatenate(js.to_host([first.draws, second.draws]), axis=1)
    np.testing.assert_array_equal(draws, expected_checksums[:num_chains])


@pytest.mark.slow
def test_kernel_with_sharded_arrays_runs_without_a_mesh(mesh):
    def sample(means):
        kernel = js.gibbs({"x": stored_calls.noisy}, means)
        return js.sample(KEY, kernel, {"x": [0, 0]}, num_draws=3).draws["x"]

    means = np.linspace(0.1, 0.5, 8, dtype=np.float32)
    draws = sample(jax.device_put(means, jax.NamedSharding(mesh, jax.P(mesh.axis_names))))
    assert len(draws.devices()) == 1
    np.testing.assert_array_equal(draws, sample(means))


@pytest.mark.slow
def test_mesh_under_jit_and_under_set_mesh(mesh, expected_checksums):
    def sample(**options):
        return sample_checksums(num_chains=8, num_draws=10, mesh=mesh, **options)

    sample_jitted = jax.jit(sample)
    runs = [sample_jitted()]
    with jax.set_mesh(mesh):
        runs += [sample_jitted(), sample(store="host"), sample()]
        summary = runs[-1].discard(1).summary()
        assert len(js.diagnostics.rhat(runs[-1].draws)) == 2
    for run in runs:
        np.testing.assert_array_equal(run.draws, expected_checksums)
    assert summary["x[1]"].mean == pytest.approx(expected_checksums[:, 1:, 1].mean(), rel=1e-5)


@pytest.mark.slow
def test_only_ladder_adaptation_has_a_collective_inside_a_loop(mesh):
    def sample(key):
        options = {"store": js.streaming(covariance=True, histogram=(-1, 1)), "mesh": mesh}
        kernel = js.tempering(make_lattice(), num_replicas=4)
        return js.sample(key, kernel, num_chains=30, num_draws=200, burn_in=10, **options)

    loops, _, entry = jax.jit(sample).lower(KEY).compile().as_text().partition("\nENTRY")
    assert len(re.findall(rf" (?:{COLLECTIVES})\(", loops)) == 1
    assert re.search(COLLECTIVES, entry)


@pytest.mark.slow
def test_anneal_and_log_partition_are_independent_of_the_mesh(mesh):
    model, betas = make_lattice(), np.outer(np.linspace(0, 1, 20), np.linspace(1, 2, 70))
    options = {"clamp": make_per_chain_clamp()}
    assert_trees_equal(
        js.anneal(KEY, model, betas, mesh=mesh, **options), js.anneal(KEY, model, betas, **options)
    )
    options = {"num_chains": 100, "num_steps": 50}
    assert_trees_close(
        js.log_partition(KEY, model, mesh=mesh, **options), js.log_partition(KEY, model, **options)
    )


@pytest.mark.slow
def test_failure_gives_the_global_chain_index_and_ignores_padding(mesh):
    start = js.per_chain({name: [0, 0, 0, 0, 0, np.nan] for name in START})
    with pytest.raises(js.SamplingError, match=r"1 of 6 chains failed\. In chain 5"):
        js.sample(KEY, make_bivariate_kernel(), start, num_draws=2, mesh=mesh)


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [
        stored_calls.start_process("run_distributed_worker", tmp_path, port, index)
        for index in range(2)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()

    draws = np.asarray(sample_checksums(num_chains=8, num_draws=205).draws)
    streamed = stored_calls.run_streaming_with_checkpoint(None, num_chains=7).streamed
    expected = {
        "draws": draws[:, :200],
        "mean": draws[:, :200, 1].mean(),
        "covariance": streamed.covariance,
        "counts": streamed.histogram["x"].counts,
        "continued": draws[:, 200:],
    }
    for index in range(2):
        with np.load(tmp_path / f"{index}.npz") as actual:
            assert_trees_close(dict(actual), expected)
