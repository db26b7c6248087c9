"""Pólya-Gamma draws, against the distribution that their Laplace transform defines."""

import jax
import numpy as np
import pytest
from scipy import special

import jaxsample as js
from jaxsample.random import polya_gamma_sampling
from tests.helpers import KEY, assert_mean

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

SIZE = 300_000


def compute_log_laplace(b, z, t):
    def log_cosh(r):
        return r + np.log1p(np.exp(-2 * r))

    return b * (log_cosh(abs(z) / 2) - log_cosh(np.sqrt(z * z / 4 + t / 2)))


def draw(b, z):
    """Draw with one parameter for each element, so that all tests share one program."""
    return np.asarray(
        js.random.polya_gamma(KEY, *(np.broadcast_to(x, SIZE) for x in (b, z))), float
    )


@pytest.mark.parametrize("b", [1e-3, 0.2, 0.7, 1, 1.01, 2.7, 30, 1e4])
@pytest.mark.parametrize("z", [0, 0.5, -1.6, 3.5, 7, 12, -200])
def test_draws_match_laplace_transform(b, z):
    x = draw(b, z)
    assert (x > 0).all()
    # The offset makes the transform sensitive to the shape of a narrow distribution.
    offset = x.min()
    for t in np.array([0.1, 0.5, 1.5]) / min(x.std(), np.median(x)):
        assert_mean(np.exp(-t * (x - offset)), np.exp(t * offset + compute_log_laplace(b, z, t)))
    assert_mean(x, b / 4 if z == 0 else b * np.tanh(z / 2) / (2 * z))


def test_moments_for_large_z_and_fractional_b():
    assert_mean(draw(1, 200), 0.0025)
    np.testing.assert_allclose(draw(1e4, -2.117394518799e14), 2.36139e-11, rtol=2e-6)
    x = draw(2.7, 0)
    assert_mean(np.c_[x, (x - 0.675) ** 2], [0.675, 0.1125])


def test_extreme_and_mixed_parameters():
    b, z = np.meshgrid(10.0 ** np.arange(-30, 31, 3), [0, 1e-30, 1, 17.9, 18.1, 1e3, 1e30])
    b, z = np.resize(b, SIZE), np.resize(z, SIZE)
    x = draw(b, z)
    assert ((x > 0) & np.isfinite(x)).all()
    is_concentrated, z = b > 1e14, np.maximum(z, 1e-9)
    np.testing.assert_allclose(
        x[is_concentrated], (b * np.tanh(z / 2) / (2 * z))[is_concentrated], rtol=1e-6
    )
    b, z = np.tile([[0.3, 1, 5, 5], [1, 0.1, 1, 9]], SIZE // 4)
    assert_mean((draw(b, z) - b * np.tanh(z / 2) / (2 * z)).reshape(-1, 4), 0)


@pytest.mark.parametrize("b", [1, 2, 10, 100, 1e3, 1e4])
def test_gamma_sum_cdf_error_is_below_3e_8(b):
    """The distance between distribution functions is at most ∫ |φ - φ'| / (π t) dt."""
    for z in np.linspace(0, np.log(10 * b), 5):
        t = np.geomspace(1e-3, 1e4, 2000) / np.sqrt(b)
        scales = polya_gamma_sampling._SCALES / (1 + polya_gamma_sampling._SCALES * z * z / 4) / 2
        shapes = polya_gamma_sampling._WEIGHTS / polya_gamma_sampling._SCALES / 2
        approximation = (
            1j * t * polya_gamma_sampling._CONSTANT / 4
            - np.log1p(-1j * t[:, None] * scales) @ shapes
        )
        difference = abs(np.exp(b * approximation) - np.exp(compute_log_laplace(b, z, -1j * t)))
        assert np.trapezoid(difference, np.log(t)) / np.pi < 3e-8


def test_gamma_sum_relative_mean_error_is_below_4e_8():
    c = np.linspace(0.01, polya_gamma_sampling._MIN_FIRST_TERM_C, 50)
    approximation = polya_gamma_sampling._CONSTANT + (
        polya_gamma_sampling._WEIGHTS / (1 + np.outer(c * c, polya_gamma_sampling._SCALES))
    ).sum(axis=1)
    np.testing.assert_allclose(approximation, np.tanh(c) / c, rtol=4e-8)


def test_series_is_accurate_and_bounded(float64):
    b, x = np.linspace(1e-3, 1, 50)[:, None], np.linspace(0.01, 25, 2000)
    n = np.arange(40)[:, None, None]
    terms = special.poch(b, n) / special.factorial(n) * (1 + 2 * n / b)
    exact = ((-1) ** n * terms * np.exp(-2 * n * (n + b) / x)).sum(axis=0)
    np.testing.assert_allclose(
        jax.jit(polya_gamma_sampling._evaluate_series)(b, x), exact, atol=1e-8
    )
    assert (
        exact
        <= np.minimum(1, polya_gamma_sampling._TILT_BOUND * np.exp(-polya_gamma_sampling._TILT * x))
    ).all()
