"""Batching, chunking, segmenting and continuing a run change none of its bits."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.experiments import x_given_rest
from jaxsample.sampling import chunked_execution, driver, stores
from tests.helpers import KEY, START, assert_trees_equal, make_bivariate_kernel
from tests.sampling.checksum_kernel import sample_checksums


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def all_sweeps():
    return np.asarray(sample_checksums(num_chains=256, num_draws=1500).draws)


@pytest.fixture
def sample_and_compare(all_sweeps, monkeypatch):
    """Return a function that runs a platform's batching policy on a CPU, and checks the draws."""

    def run_case(platform, num_chains, burn_in, num_draws, thin, **options):
        if platform == "accelerator":
            monkeypatch.setattr(driver, "CPU_POLICY", driver.ACCELERATOR_POLICY)
        options |= {"num_chains": num_chains, "burn_in": burn_in, "thin": thin}
        run = sample_checksums(cache_key=platform, num_draws=num_draws, **options)
        expected = all_sweeps[:num_chains, burn_in + thin - 1 :: thin][:, :num_draws]
        np.testing.assert_array_equal(run.draws, expected, strict=True)
        np.testing.assert_array_equal(run.state.position, expected[:, -1])
        assert run.state.sweep_count.tolist() == [0, burn_in + num_draws * thin]
        return run

    return run_case


def test_start_is_not_stored(all_sweeps):
    assert (all_sweeps[..., 0] == np.arange(1, 1501)).all()


@pytest.mark.parametrize(
    ("platform", "num_chains", "burn_in", "num_draws", "thin"),
    [
        ("cpu", 256, 131, 647, 1),
        mark_slow("cpu", 1, 1, 1, 1),
        mark_slow("cpu", 5, 7, 53, 3),
        mark_slow("cpu", 4, 9, 3, 301),
        ("accelerator", 5, 7, 53, 3),
        mark_slow("accelerator", 256, 131, 647, 1),
        mark_slow("accelerator", 2, 0, 11, 41),
    ],
)
def test_burn_in_thinning_and_chain_count_change_no_bit(
    sample_and_compare, platform, num_chains, burn_in, num_draws, thin
):
    sample_and_compare(platform, num_chains, burn_in, num_draws, thin)


@pytest.mark.parametrize(
    ("platform", "store", "burn_in", "num_draws", "thin"),
    [
        ("cpu", "host", 0, 1499, 1),
        mark_slow("cpu", "device", 263, 131, 7),
        mark_slow("cpu", "host", 3, 5, 277),
        mark_slow("accelerator", "host", 263, 131, 7),
        mark_slow("accelerator", "device", 3, 5, 277),
    ],
)
def test_one_batch_per_chunk_changes_no_bit(
    sample_and_compare, monkeypatch, platform, store, burn_in, num_draws, thin
):
    monkeypatch.setattr(chunked_execution, "_CHUNK_SECONDS", 0)
    monkeypatch.setattr(stores, "MAX_SEGMENT_BYTES", 500 * 256 * 8)
    run = sample_and_compare(platform, 256, burn_in, num_draws, thin, store=store, progress=True)
    assert isinstance(run.draws, np.ndarray) == (store == "host")


def test_normals_are_generated_once_per_batch():
    kernel = make_bivariate_kernel()
    program = jax.jit(lambda: js.sample(KEY, kernel, START, num_chains=7, num_draws=500)).lower()
    shapes = re.findall(r"@jaxsample_opaque_normal_quantile\w*\(%\w+: (\S+)", program.as_text())
    assert shapes
    assert all(shape.startswith("tensor<100x") for shape in shapes)


def test_noise_is_not_reused_when_the_low_word_of_the_sweep_count_wraps(all_sweeps):
    start = dataclasses.replace(
        js.per_chain([[0, 0]]), sweep_count=jnp.array([0, 2**32 - 1], jnp.uint32)
    )
    run = sample_checksums(start, num_draws=2)
    assert run.state.sweep_count.tolist() == [1, 1]
    first, second = np.asarray(run.draws)[0, :, 1].tolist()
    assert (second - 31 * first) % 2**32 != all_sweeps[0, 0, 1]


def draw_with_many_products(key, rest, a):
    x, normals = rest["x"], js.random.normal(key, 20)
    y = jax.lax.fori_loop(0, 3, lambda _, value: a * value + 0.1, x)
    y = jax.checkpoint(lambda z, y: a * y + 0.37 * z)(normals[1], y)
    y = jax.nn.softplus(-a * y)
    return a * jnp.tanh(x) + jnp.exp(-(x**2)) / 1.7 + 0.3 * normals[0] + a * normals.sum() + y


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("num_chains", [1, 512])
def test_float_chains_continue_bit_for_bit(num_chains):
    kernel = js.gibbs({"x": x_given_rest, "y": draw_with_many_products}, 0.4)
    whole = js.sample(KEY, kernel, START, num_chains=num_chains, num_draws=300)
    first = js.sample(KEY, kernel, START, num_chains=num_chains, num_draws=1)
    second = js.sample(KEY, kernel, first.state, num_draws=137, thin=2, burn_in=25)
    assert_trees_equal(second.draws, jax.tree.map(lambda x: x[:, 27::2], whole.draws))
    assert_trees_equal(second.state, whole.state)


@pytest.mark.slow
@pytest.mark.optimized
def test_rounding_of_few_gaussian_chains_is_independent_of_num_draws():
    kernel = js.Gaussian.from_covariance(0, [[1, 0.5], [0.5, 1]]).gibbs()
    whole = np.asarray(js.sample(KEY, kernel, num_draws=300).draws)
    for num_draws in (20, 100):
        draws = js.sample(KEY, kernel, num_draws=num_draws).draws
        np.testing.assert_array_equal(draws, whole[:, :num_draws])
