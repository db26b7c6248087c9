"""The rejection samplers in float64, which read two words for each uniform variate."""

import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from tests.helpers import KEY, assert_ks_test_passes, assert_mean

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]

SIZE = 100_000


@pytest.mark.parametrize(
    ("name", "a", "reference"),
    [
        ("gamma", 0.5, stats.gamma(0.5)),
        ("t", 1, stats.t(1)),
        ("t", 4.5, stats.t(4.5)),
        ("wald", 50, stats.invgauss(50)),
    ],
)
def test_continuous_family_matches_cdf(name, a, reference):
    x = np.asarray(getattr(js.random, name)(KEY, a, SIZE))
    assert_ks_test_passes(x, reference.cdf)
    assert (x != x.astype(np.float32)).any()


@pytest.mark.parametrize("lam", [1, 1e8])
def test_poisson_matches_mean_and_variance(lam):
    x = np.asarray(js.random.poisson(KEY, lam, SIZE), float)
    assert_mean(np.c_[x, (x - lam) ** 2], lam)


@pytest.mark.parametrize(("n", "p"), [(19, 0.5), (10**9, 1e-7), (10**9 + 1, 0.75)])
def test_binomial_matches_mean_and_variance(n, p):
    x = np.asarray(js.random.binomial(KEY, n, p, SIZE))
    assert_mean(np.c_[x, (x - n * p) ** 2], stats.binom(n, p).stats())
