import jax
import numpy as np
import pytest

from jaxsample.numerics.triangular import cholesky, solve_lower_triangular
from tests.helpers import make_random_precision


@pytest.mark.parametrize("size", [1, 3, 7])
def test_cholesky_solve_matches_numpy(size):
    @jax.jit
    def solve(matrices, columns):
        factor = cholesky(matrices)
        whitened = solve_lower_triangular(factor, columns)
        return solve_lower_triangular(factor, whitened, transposed=True)

    matrix, columns = make_random_precision(size), np.arange(2.0 * size).reshape(size, 2)
    solution, indefinite_solution = np.asarray(solve(np.stack([matrix, -matrix]), columns))
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, columns), atol=1e-4)
    assert np.isnan(indefinite_solution).all()
