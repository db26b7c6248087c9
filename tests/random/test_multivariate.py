import jax
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from tests.helpers import KEY, assert_ks_test_passes, assert_mean, make_random_precision

SIZE = 50_000


@pytest.mark.parametrize("size", [2, pytest.param(7, marks=pytest.mark.slow)])
def test_batched_parameters_fill_only_invalid_draws(size):
    scales = np.array([1, 100, -1])[:, None, None] * np.eye(size)
    shape = (80, 3)

    @jax.jit
    def draw(scales):
        return (
            js.random.wishart(KEY, [9, 20, 9], scales, shape),
            js.random.inverse_wishart(KEY, size + 11, scales, shape),
            js.random.normal_from_precision(KEY, scales, np.ones(size), shape)[..., None],
        )

    for draws, mean in zip(draw(scales), ([9, 2000], [0.1, 10], [1, 0.01]), strict=True):
        assert_mean(np.asarray(draws)[:, :2, 0, 0], mean)
        assert np.isnan(np.asarray(draws)[:, 2]).all()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("dirichlet", ([1, 0],), "alpha > 0"),
        ("dirichlet", (1,), "last axis"),
        ("wishart", (0.5, np.eye(2)), "df > 1, up to 1e30, but got 0.5"),
        ("wishart", (3, np.full((2, 2), np.nan)), "needs a finite scale"),
        ("wishart", (3, [[1, 2], [2, 1]]), "positive definite"),
        ("inverse_wishart", (3, [1, 2]), "square matrix"),
        ("normal_from_precision", ([[1, 0.5], [0, 1]], [0, 0]), "symmetric"),
        ("normal_from_precision", (np.outer([0.3, 0.7], [0.3, 0.7]), [0, 0]), "positive definite"),
        ("normal_from_precision", (np.eye(2), [0, np.nan]), "finite linear"),
        ("normal_from_precision", (np.eye(2), [0, 0, 0]), "linear has shape"),
    ],
)
def test_invalid_argument_raises(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(js.random, name)(KEY, *arguments)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("alpha", [[0.2, 1, 30], [1e6, 2e6, 5], np.linspace(0.3, 4, 12)])
def test_dirichlet_marginals_match_beta(alpha):
    x = np.asarray(js.random.dirichlet(KEY, alpha, SIZE))
    np.testing.assert_allclose(x.sum(axis=1), 1, rtol=1e-6)
    for column, a in zip(x.T, alpha, strict=True):
        assert_ks_test_passes(column, stats.beta(a, sum(alpha) - a).cdf)


@pytest.mark.slow
@pytest.mark.optimized
def test_sparse_dirichlet_is_positive():
    x = np.asarray(js.random.dirichlet(KEY, [1e-4] * 3, SIZE))
    assert (x > 0).all()
    assert_mean(x, 1 / 3)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("size", [3, 8], ids=["unrolled", "lapack"])
def test_normal_from_precision_matches_mean_and_covariance(size):
    precision, linear = make_random_precision(size), np.arange(1.0, size + 1)
    x = np.asarray(js.random.normal_from_precision(KEY, precision, linear, SIZE))
    offsets = x - np.linalg.solve(precision, linear)
    assert_mean(offsets, 0)
    assert_mean(offsets[:, None] * offsets[..., None], np.linalg.inv(precision))


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("size", "df"), [(1, 0.5), (3, 2.4), (3, 1e4), (8, 20)])
def test_wishart_quadratic_forms_match_chi_square(size, df):
    """A quadratic form of a Wishart matrix is a χ², and that of its inverse an inverse χ²."""
    scale = make_random_precision(size)
    direct = np.asarray(js.random.wishart(KEY, df, scale, SIZE))
    inverse = np.asarray(js.random.inverse_wishart(KEY, df, scale, SIZE))
    assert (direct == direct.mT).all()
    assert (inverse == inverse.mT).all()
    for v in np.random.default_rng(0).normal(size=(4, size)):
        assert_ks_test_passes(v @ direct @ v / (v @ scale @ v), stats.chi2(df).cdf)
        assert_ks_test_passes(v @ scale @ v / (v @ inverse @ v), stats.chi2(df - size + 1).cdf)
