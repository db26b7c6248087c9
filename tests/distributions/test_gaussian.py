import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from tests.helpers import (
    KEY,
    assert_ks_test_passes,
    assert_mean,
    assert_trees_equal,
    make_random_precision,
)

FACTORIES = [js.Gaussian.from_precision, js.Gaussian.from_covariance]
CHAIN_COUNT = 20_000


def run_one_sweep(kernel, start=None):
    run = js.sample(KEY, kernel, start, num_chains=CHAIN_COUNT, num_draws=1)
    return np.asarray(run.draws)[:, 0]


@pytest.mark.parametrize("size", [2, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("factory", FACTORIES)
def test_draws_and_density_agree_with_scipy(size, factory):
    mean, matrix = np.arange(size), make_random_precision(size)
    covariance = matrix if factory is js.Gaussian.from_covariance else np.linalg.inv(matrix)
    gaussian = factory(mean, matrix)
    draws = np.asarray(gaussian.sample(KEY, (50_000,)))
    assert_mean(draws, mean)
    assert_mean((draws - mean)[:, None] * (draws - mean)[..., None], covariance)
    expected = stats.multivariate_normal(mean, covariance).logpdf(draws[:20])
    np.testing.assert_allclose(gaussian.log_prob(draws[:20]), expected, rtol=1e-5)
    np.testing.assert_allclose(gaussian.covariance, covariance, atol=1e-5)


def test_whiten_inverts_the_scale():
    gaussian = js.Gaussian.from_covariance([1, 2], [[4, 2], [2, 2]])
    np.testing.assert_allclose(gaussian.whiten([3, 5]), [1, 2], rtol=1e-6)


@pytest.mark.slow
def test_density_at_the_mean_in_three_dimensions():
    gaussian = js.Gaussian.from_covariance(0, np.diag([2, 4, 10]))
    assert np.exp(gaussian.log_prob([0, 0, 0])) == pytest.approx(0.0070988, rel=1e-5)


@pytest.mark.slow
def test_two_scalars_give_scalar_points():
    gaussian = js.Gaussian.from_covariance(3, 4)
    assert jax.eval_shape(gaussian.sample, KEY).shape == ()
    assert_ks_test_passes(gaussian.sample(KEY, 50_000), stats.norm(3, 2).cdf)
    np.testing.assert_allclose(gaussian.log_prob([0, 1]), stats.norm(3, 2).logpdf([0, 1]), 1e-6)
    run = jax.eval_shape(lambda: js.sample(KEY, gaussian.gibbs(), num_draws=5))
    assert run.draws.shape == (4, 5)


@pytest.mark.parametrize("index", [2, -1, [3, 0]])
def test_conditional_is_the_schur_complement(index):
    mean, covariance, x = np.arange(5.0), make_random_precision(5), np.linspace(-2, 2, 5)
    block = np.atleast_1d(index) % 5
    rest = np.setdiff1d(range(5), block)
    gain = covariance[np.ix_(block, rest)] @ np.linalg.inv(covariance[np.ix_(rest, rest)])
    schur_complement = covariance[np.ix_(block, block)] - gain @ covariance[np.ix_(rest, block)]
    conditional = jax.device_get(
        js.Gaussian.from_covariance(mean, covariance).conditional(index, x)
    )
    assert conditional.mean.shape == np.shape(index)
    expected_mean = mean[block] + gain @ (x - mean)[rest]
    np.testing.assert_allclose(conditional.mean.ravel(), expected_mean, 1e-4, 1e-4)
    np.testing.assert_allclose(conditional.covariance.ravel(), schur_complement.ravel(), 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("index", [5, -6, [0, 0]])
def test_invalid_coordinate_raises_or_gives_nan(index):
    gaussian = js.Gaussian.from_covariance(np.arange(5.0), np.eye(5))
    with pytest.raises(js.SamplingError, match="distinct coordinates"):
        gaussian.conditional(index, np.zeros(5))
    conditional = jax.jit(js.Gaussian.conditional)(gaussian, np.array(index), np.zeros(5))
    assert np.isnan(conditional.mean).all()


@pytest.mark.parametrize("factory", FACTORIES)
@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 0.5], [0.1, 1]], "not symmetric"),
        ([[1, 2], [2, 1]], "not positive definite"),
        ([[-1, 0], [0, -1]], "not positive definite"),
        ([[1, 1], [1, 1]], "not positive definite"),
        ([[1, 1 - 1e-7], [1 - 1e-7, 1]], "singular"),
        ([[1, 0], [0, np.nan]], "finite"),
    ],
)
def test_invalid_matrix_raises_or_gives_nan(factory, matrix, message):
    with pytest.raises(js.SamplingError, match=message):
        factory([0, 0], matrix)
    gaussian = jax.jit(factory)(0, np.array(matrix, float))
    assert np.isnan(gaussian.sample(KEY, (50_000,))).all()
    with pytest.raises(js.SamplingError, match="Gaussian is not valid"):
        run_one_sweep(gaussian.gibbs(), [0, 0])


def test_invalid_shapes_raise():
    with pytest.raises(ValueError, match="square matrix"):
        js.Gaussian.from_covariance([0, 0], [1, 1])
    with pytest.raises(ValueError, match="mean has shape"):
        js.Gaussian.from_covariance([0, 0, 0], np.eye(2))
    gaussian = js.Gaussian.from_covariance([0, 0], np.eye(2))
    with pytest.raises(ValueError, match="shape of one point"):
        gaussian.log_prob(np.zeros((2, 1)))
    with pytest.raises(ValueError, match="per_chain"):
        js.sample(KEY, gaussian.gibbs(), np.zeros((4, 2)), num_draws=1)


@pytest.mark.parametrize("blocks", [[[0]], [[0, 1], [1]], [[0, 1], []], [0, 2]])
def test_blocks_must_be_a_partition(blocks):
    with pytest.raises(ValueError, match="exactly once"):
        js.Gaussian.from_precision([0, 0], np.eye(2)).gibbs(blocks)


@pytest.mark.slow
def test_integer_sequences_are_equivalent_to_arrays():
    gaussian = js.Gaussian.from_precision(jnp.array([1.0, 2]), jnp.array([[2.0, 1], [1, 2]]))
    assert_trees_equal(js.Gaussian.from_precision((1, 2), [[2, 1], [1, 2]]), gaussian)
    expected = run_one_sweep(gaussian.gibbs(), jnp.array([1.0, 0.0]))
    for start in ([1, 0], (1, 0), np.array([1, 0])):
        assert_trees_equal(run_one_sweep(gaussian.gibbs(), start), expected)


def test_sweep_is_accurate_for_coordinates_of_any_scale():
    gaussian = js.Gaussian.from_covariance([0, 0], [[1e-12, 0.5], [0.5, 1e12]])
    standardized = run_one_sweep(gaussian.gibbs()) * np.array([1e6, 1e-6])
    assert_mean(standardized * standardized[:, :1], [1, 0.5])


def test_chains_without_a_start_are_stationary():
    gaussian = js.Gaussian.from_covariance([5, 5], [[1, 0.99], [0.99, 1]])
    assert_ks_test_passes(run_one_sweep(gaussian.gibbs())[:, 0], stats.norm(5).cdf)


def compute_sweep_moments(precision, blocks, start):
    """Return the mean and covariance after one sweep from `start`, one conditional at a time."""
    mean, covariance = start.copy(), np.zeros_like(precision)
    for block in map(np.atleast_1d, blocks):
        block_covariance = np.linalg.inv(precision[np.ix_(block, block)])
        update = np.eye(len(precision))
        update[block] -= block_covariance @ precision[block]
        mean, covariance = update @ mean, update @ covariance @ update.T
        covariance[np.ix_(block, block)] += block_covariance
    return mean, covariance


SLOW = pytest.mark.slow
SLOW_OPTIMIZED = pytest.mark.slow, pytest.mark.optimized


# The sizes give a panel for each coordinate, one panel, and two panels.
@pytest.mark.parametrize(
    ("size", "blocks"),
    [
        (2, None),
        pytest.param(4, [[3, 0], 2, [1]], marks=SLOW),
        pytest.param(9, [8, 7, 6, 5, 4, 3, 2, 1, 0], marks=SLOW),
        pytest.param(
            150, [range(100, 150), range(0, 100, 2), range(1, 100, 2)], marks=SLOW_OPTIMIZED
        ),
    ],
)
def test_one_sweep_has_the_exact_transition(size, blocks):
    precision, center = make_random_precision(size), np.arange(size)
    offset = np.linspace(-4, 9, size)
    kernel = js.Gaussian.from_precision(center, precision).gibbs(blocks)
    draws = run_one_sweep(kernel, center + offset)
    mean, covariance = compute_sweep_moments(precision, blocks or range(size), offset)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (draws - center - mean).T).T
    assert_mean(whitened, 0)
    errors = whitened.T @ whitened / CHAIN_COUNT - np.eye(size)
    assert np.abs(errors).max() < 5 * (2 / CHAIN_COUNT) ** 0.5
