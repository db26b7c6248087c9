import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from tests.helpers import KEY, assert_ks_test_passes, assert_mean

INF = np.inf
CHAIN_COUNT = 4000
MEAN = np.array([0.5, 0.0, -0.3])
COVARIANCE = np.array([[1.0, 0.6, -0.3], [0.6, 2.0, 0.4], [-0.3, 0.4, 0.5]])
ORDERING = np.array([[-1, 1, 0], [0, -1, 1]])
SIMPLEX = np.vstack([np.eye(3), np.ones(3)])


def make_correlated_gaussian(correlation):
    return js.Gaussian.from_covariance(0, [[1, correlation], [correlation, 1]])


def sample_last_draws(truncated, start=None):
    run = js.sample(KEY, truncated.gibbs(), start, num_chains=CHAIN_COUNT, num_draws=1, burn_in=30)
    return np.asarray(run.draws[:, 0], np.float64)


def assert_same_distribution(draws, reference):
    """Compare the marginals of the coordinates, and of a sum that depends on their correlation."""
    for weights in [*np.eye(draws.shape[1]), (-1.0) ** np.arange(draws.shape[1])]:
        values = np.sort(reference @ weights)
        assert_ks_test_passes(draws @ weights, lambda x, v=values: np.searchsorted(v, x) / len(v))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lower", "upper", "matrix", "start"),
    [
        (0, INF, ORDERING, [0.0, 0.0, 0.0]),
        (0, INF, ORDERING[[0, 0]], [0.0, 0.0, 0.0]),
        ([0, 0, 0, -INF], [INF, INF, INF, 1], SIMPLEX, [1.0, 0.0, 0.0]),
    ],
    ids=["ordering", "repeated row", "simplex"],
)
def test_draws_agree_with_rejection_sampling(lower, upper, matrix, start):
    gaussian = js.Gaussian.from_covariance(MEAN, COVARIANCE)
    draws = sample_last_draws(gaussian.truncated(lower, upper, matrix), start)

    def is_feasible(points, tolerance):
        values = points @ matrix.T
        return (
            (values >= np.subtract(lower, tolerance)) & (values <= np.add(upper, tolerance))
        ).all(1)

    points = np.random.default_rng(0).multivariate_normal(MEAN, COVARIANCE, 2_000_000)
    assert is_feasible(draws, 1e-5).all()
    assert_same_distribution(draws, points[is_feasible(points, 0)])


@pytest.mark.parametrize(
    ("correlation", "lower", "upper"),
    [
        (0.5, [8, 8], [9, 9]),
        (0.9, [40, 39], [41, 40]),
        (-0.5, [-9, 39], [-8, 40]),
        (0.999, [-1, -3], [3, 2]),
    ],
)
def test_box_agrees_with_quadrature(correlation, lower, upper):
    draws = sample_last_draws(make_correlated_gaussian(correlation).truncated(lower, upper))
    assert ((draws >= lower) & (draws <= upper)).all()
    x, y = np.meshgrid(*np.linspace(lower, upper, 4001)[1::2].T, sparse=True)
    energy = (x * x - 2 * correlation * x * y + y * y) / (2 - 2 * correlation**2)
    weights = np.exp(energy.min() - energy)
    expected = [(weights * value).sum() / weights.sum() for value in (x, y, (x - y) ** 2)]
    assert_mean(np.column_stack([draws, np.diff(draws) ** 2]), expected)


@pytest.mark.slow
def test_chains_mix_along_a_thin_slab():
    draws = sample_last_draws(
        make_correlated_gaussian(0).truncated(0.999, 1.001, [1, 1]), [0.5, 0.5]
    )
    assert_ks_test_passes(draws[:, 0] - draws[:, 1], stats.norm(scale=2**0.5).cdf)


def build_x_kernel(rest, width):
    """The mean, precision and bounds depend on the label, and the truncated mass does not."""
    scale, mean = 1.0 + rest["label"], 0.5 * rest["label"]
    gaussian = js.Gaussian.from_precision(jnp.full(2, mean), jnp.eye(2) / scale**2)
    return gaussian.truncated(mean - width * scale, mean + 2 * width * scale).gibbs()


def compute_label_energy(label, rest, _):
    z = (rest["x"] - 0.5 * label) / (1.0 + label)
    return jnp.where(((z >= -1) & (z <= 2)).all(), z @ z / 2 + 2 * jnp.log1p(label), jnp.inf)


@pytest.mark.slow
def test_sweep_as_a_gibbs_block():
    blocks = {"x": js.sweep(build_x_kernel), "label": js.enumeration(compute_label_energy, [0, 1])}

    def sample_draws(width=1.0, x=0.0):
        start = {"x": [x, x], "label": 0}
        kernel = js.gibbs(blocks, width)
        return js.sample(KEY, kernel, start, num_chains=CHAIN_COUNT, num_draws=1, burn_in=40).draws

    draws = jax.device_get(sample_draws())
    label = draws["label"][:, 0]
    assert_mean(label, 0.5)
    assert_ks_test_passes(
        (draws["x"][:, 0].T - 0.5 * label) / (1 + label), stats.truncnorm(-1, 2).cdf
    )
    for options in ({"width": -1.0}, {"width": 0.0}, {"x": 5.0}):
        with pytest.raises(js.SamplingError, match=r"in its sweep, |lower equals upper"):
            sample_draws(**options)


@pytest.mark.slow
def test_draws_at_active_constraints_are_valid_starts():
    gaussian = js.Gaussian.from_covariance([1030, 1000, 970], 1e-2 * COVARIANCE)
    truncated = gaussian.truncated(0, INF, 0.3 * ORDERING)
    draws = np.float32(sample_last_draws(truncated, [0.0, 1.0, 2.0]))
    get_status = jax.jit(lambda kernel, positions: kernel.status(kernel.init(positions)))
    assert not np.any(get_status(truncated.gibbs(), draws))


@pytest.mark.parametrize(
    ("constraints", "start", "message"),
    [
        ({"lower": 1, "upper": 0}, None, "lower must be below upper"),
        ({"lower": [0, 1], "upper": 1}, None, "equality constraints"),
        ({"lower": np.nan}, None, "must not be NaN"),
        ({"matrix": [1, INF]}, None, "matrix must be finite"),
        ({"lower": [0, 0, 0]}, None, "one for each coordinate"),
        ({"upper": [0, 0], "matrix": [1, 1]}, None, "one for each row"),
        ({"matrix": np.eye(3)}, None, "a row of length 2"),
        ({"lower": 0, "matrix": [1, 1]}, None, "need a start"),
        ({"lower": 0}, [1.0, 1.0, 1.0], r"has shape \(2,\)"),
    ],
)
def test_invalid_arguments_raise(constraints, start, message):
    with pytest.raises(ValueError, match=message):
        sample_last_draws(make_correlated_gaussian(0).truncated(**constraints), start)


@pytest.mark.slow
@pytest.mark.parametrize(("matrix", "start"), [([1, 1], [1.0, -1.1]), (None, [1.0, -0.1])])
def test_infeasible_start_raises(matrix, start):
    with pytest.raises(js.SamplingError, match="start is outside"):
        sample_last_draws(make_correlated_gaussian(0).truncated(0, matrix=matrix), start)


@pytest.mark.slow
@pytest.mark.parametrize("argument", range(3))
def test_differentiation_raises(argument):
    def sum_draws(mean, lower, start):
        kernel = js.Gaussian.from_covariance(mean, 1).truncated(lower).gibbs()
        return js.sample(KEY, kernel, start, num_draws=2).draws.sum()

    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(sum_draws, argument), 0.0, 0.0, 1.0)


@pytest.mark.slow
def test_implied_equality_constraint_raises():
    gaussian = js.Gaussian.from_precision(0, np.eye(3))
    plane = gaussian.truncated([1, -np.inf], [np.inf, 1], matrix=[[1, 1, 0], [1, 1, 0]])
    with pytest.raises(js.SamplingError, match="zero width"):
        sample_last_draws(plane, [1.0, 0.0, 0.0])


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("mean", "upper", "cdf"),
    [
        (1.0, 2.0, stats.truncnorm(-1, 1, loc=1).cdf),
        (-1e5, INF, stats.expon(scale=1e-5).cdf),
        (3.0, 1e-7, stats.uniform(0, 1e-7).cdf),
        (500.0, 4e-3, lambda x: np.expm1(500 * x) / np.expm1(2)),
    ],
)
def test_scalar_is_accurate_far_from_the_mean(mean, upper, cdf):
    draws = sample_last_draws(js.Gaussian.from_covariance(mean, 1).truncated(0, upper))
    assert draws.shape == (CHAIN_COUNT,)
    assert_ks_test_passes(draws, cdf)
