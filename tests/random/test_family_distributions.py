"""The parameterized families against SciPy and closed forms, over their whole range."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxsample as js
from jaxsample.random import transforms
from jaxsample.random.lanes import Lanes
from jaxsample.random.streams import make_stream
from tests.helpers import KEY, assert_frequencies, assert_ks_test_passes, assert_mean

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

SIZE = 300_000  # More than one chunk.
INF = np.inf


def draw(name, *parameters, **options):
    """Draw with one parameter for each element, so that each family compiles once."""
    arrays = (np.broadcast_to(parameter, SIZE) for parameter in parameters)
    return np.asarray(getattr(js.random, name)(KEY, *arrays, **options), float)


CONTINUOUS = [
    *[("gamma", (a,), stats.gamma(a)) for a in (0.1, 0.999, 1, 2.5, 40, 1e7)],
    *[("loggamma", (a,), stats.loggamma(a)) for a in (1e-6, 0.3, 500)],
    *[("inverse_gamma", (a,), stats.invgamma(a)) for a in (0.2, 1e5)],
    *[("chisquare", (df,), stats.chi2(df)) for df in (0.4, 1e4)],
    *[("t", (df,), stats.t(df)) for df in (0.1, 4.5, 1e12)],
    *[("beta", ab, stats.beta(*ab)) for ab in ((0.1, 2), (0.5, 0.5), (2, 1e9), (1e6, 3e6))],
    *[("wald", (mean,), stats.invgauss(mean)) for mean in (1e-5, 1, 1e8)],
    ("wald", (INF,), stats.levy()),
    ("truncated_normal", (-INF, INF), stats.norm()),
]
BINOMIALS = [(1, 0.25), (19, 0.5), (20, 0.5), (21, 0.52), (40, 0.875), (1000, 0.3)]
BINOMIALS += [(10**9, 3e-9), (10**9, 1e-7), (10**9 + 1, 0.75)]
COUNTS = [
    *[("poisson", (lam,), stats.poisson(lam)) for lam in (1e-3, 1, 9.99, 10, 37.5, 1e4, 1e8, 2e9)],
    *[("binomial", (n, p), stats.binom(n, p)) for n, p in BINOMIALS],
]


@pytest.mark.parametrize(("name", "parameters", "reference"), CONTINUOUS)
def test_continuous_family_matches_cdf(name, parameters, reference):
    assert_ks_test_passes(draw(name, *parameters), reference.cdf)


def test_ks_test_detects_wrong_shape_parameter():
    with pytest.raises(AssertionError):
        assert_ks_test_passes(draw("gamma", 2.53), stats.gamma(2.5).cdf)


def test_scalar_parameter_gives_same_draws_as_broadcast_parameter():
    np.testing.assert_allclose(js.random.gamma(KEY, 0.5, SIZE), draw("gamma", 0.5), rtol=1e-4)


def test_wald_scale():
    assert_ks_test_passes(draw("wald", 2, scale=7), stats.invgauss(2 / 7, scale=7).cdf)


def test_extreme_gamma_shape_parameters():
    assert_mean(((draw("gamma", 2.0**36) - 2.0**36) / 2.0**18) ** 2, 1)
    assert (draw("gamma", 0.001) > 0).all()
    assert np.isfinite(draw("inverse_gamma", 0.001)).all()
    assert_mean(draw("loggamma", 0.001), -1000.576)
    for name in ("gamma", "loggamma", "inverse_gamma", "t"):
        for a in (1e-37, 1e30):
            assert np.isfinite(draw(name, a)).all()
    fractions = draw("beta", 1e-4, 3e-4)
    assert ((fractions > 0) & (fractions < 1)).all()
    assert_mean(fractions, 0.25)


def test_parameters_differ_per_element():
    a = np.geomspace(0.2, 300, SIZE, dtype=np.float32)
    assert_ks_test_passes(stats.gamma.cdf(draw("gamma", a), a), stats.uniform.cdf)
    jitter = np.random.default_rng(0).random(SIZE)
    for x, reference in [
        (draw("poisson", a), stats.poisson(a)),
        (draw("binomial", np.ceil(a), 0.7, dtype=int), stats.binom(np.ceil(a), 0.7)),
    ]:
        assert_ks_test_passes(reference.cdf(x) - jitter * reference.pmf(x), stats.uniform.cdf)


@pytest.mark.parametrize(
    ("lower", "upper", "mean"),
    [
        (4, INF, 4.225607),
        (8, INF, 8.121368),
        (40, INF, 40.024969),
        (8, 9, 8.121189),
        (5, 5.01, 5.004958),
        (5.5, 1e6, 5.671410),
        (-420, -20, (0.999751 - 1.1) / 0.005),
    ],
)
def test_truncated_normal_mean_in_tails(lower, upper, mean):
    for sign, bounds in ((1, (lower, upper)), (-1, (-upper, -lower))):
        x = sign * draw("truncated_normal", *bounds)
        assert np.float32(lower) < x.min() < x.max() < np.float32(upper)
        assert abs(x.mean() - mean) < 5 * x.std() / np.sqrt(SIZE) + 1e-4 * (lower == -420)


def compute_truncated_quantile(lower, upper, u, complement):
    """Return the exact quantile for upper > 0: from erf near 0, and from the log tail elsewhere."""
    erf = complement * special.erf(lower / 2**0.5) + u * special.erf(upper / 2**0.5)

    def invert_tail(sign):
        tails = special.log_ndtr(-sign * lower), special.log_ndtr(-sign * upper)
        log_tail = np.logaddexp(np.log(complement) + tails[0], np.log(u) + tails[1])
        return -sign * special.ndtri_exp(log_tail)

    tail = np.where(erf < 0, invert_tail(-1), invert_tail(1))
    return np.where(abs(erf) < 0.5, 2**0.5 * special.erfinv(erf), tail)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 6e-7), (np.float64, 1e-12)])
def test_truncated_normal_matches_exact_quantile(dtype, tolerance):
    @jax.jit
    def draw_uniforms(key):
        lanes = Lanes.from_shape(make_stream(key).fold_in(0), (SIZE,))
        return transforms.to_uniform_and_complement(*lanes.draw_words(1, dtype))

    rng = np.random.default_rng(0)
    lower = (rng.choice([-1, 1], SIZE) * 10 ** rng.uniform(-6, 3, SIZE)).astype(dtype)
    upper = (abs(lower) + 10 ** rng.uniform(-6, 3, SIZE)).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        x = draw("truncated_normal", lower, upper)
        u, complement = np.array(draw_uniforms(KEY), float)
    expected = compute_truncated_quantile(lower.astype(float), upper.astype(float), u, complement)
    # In an interval that contains 0, the error is relative to the nearer bound.
    scale = np.maximum(abs(expected), np.where(lower < 0, np.minimum(-lower, 1), 0))
    assert (abs(x - expected) / scale).max() < tolerance


def test_truncated_normal_with_degenerate_or_huge_bounds():
    bounds = np.resize([3, 1e30, -INF, 0], SIZE), np.resize([3, INF, -1e20, 0], SIZE)
    x = draw("truncated_normal", *bounds)
    np.testing.assert_allclose(x, np.resize([3, 1e30, -1e20, 0], SIZE), rtol=2e-7)


@pytest.mark.parametrize(("name", "parameters", "reference"), COUNTS)
def test_count_family_matches_pmf(name, parameters, reference):
    parameters = (float(parameter) for parameter in parameters)
    x = draw(name, *parameters, dtype=int)
    edges = np.unique(reference.ppf(stats.norm.cdf(np.linspace(-3.6, 3.6, 60))))
    assert_frequencies(np.searchsorted(edges, x), np.diff(np.r_[0, reference.cdf(edges), 1]))
    if reference.std() > 100:  # Every integer occurs, although float32 cannot represent them all.
        assert_frequencies(x.astype(int) % 16, np.ones(16))


def test_counts_at_parameter_limits():
    assert_mean((draw("poisson", 1e8) - 1e8) ** 2, 1e8)
    assert not draw("poisson", 0.0).any()
    assert not draw("poisson", 1e-12).any()
    n, p = np.resize([0, 7, 7, 10**9 + 1, 2.0**24 + 3], SIZE), np.resize([0.5, 0, 1, 1, 1], SIZE)
    np.testing.assert_array_equal(draw("binomial", n, p, dtype=int), n * p)
