import jax
import numpy as np
import pytest

from jaxsample.numerics.kahan import KahanSum

pytestmark = pytest.mark.optimized


@jax.jit
def sum_terms(terms):
    start = KahanSum.zeros_like(terms[0])
    return jax.lax.scan(lambda total, term: (total.add_term(term), None), start, terms)[0]


def test_small_terms_are_not_rounded_away():
    result = sum_terms(np.float32([1] + [1e-8] * 10_000))
    assert float(result.total) + float(result.compensation) == pytest.approx(1.0001, abs=1e-7)


def test_infinite_total_does_not_become_nan():
    assert float(sum_terms(np.float32([-np.inf] + [1] * 10_000)).total) == -np.inf
