import jax
import numpy as np
import pytest

from jaxsample.numerics import reductions


@pytest.mark.parametrize("row_count", [0, 5, 35])
def test_sum_outer_products_covers_each_row_once(row_count):
    weights, rows = np.random.default_rng(0).integers(9, size=(2, row_count, 3))
    actual = jax.jit(reductions.sum_outer_products)(weights, rows)
    np.testing.assert_array_equal(actual, weights.T @ rows)


@pytest.mark.parametrize("column_count", [3, reductions.MAX_MATRIX_COLUMNS + 1])
def test_apply_matrix_concatenates_parts(column_count):
    matrix, vectors = np.random.default_rng(0).normal(size=(2, 4, column_count))
    actual = jax.jit(reductions.apply_matrix)(matrix, vectors[:, :1], vectors[:, 1:])
    np.testing.assert_allclose(actual, vectors @ matrix.T, atol=1e-5)
