"""Cholesky factorization and triangular solves, unrolled for small matrices.

LAPACK processes one matrix at a time, whereas the unrolled steps vectorize across chains.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxsample.tracing.compilation import prevent_cpu_fusion

_MAX_UNROLLED_SIZE = 6


def cholesky(matrix: Array) -> Array:
    """Return each matrix's lower Cholesky factor, which has NaN unless it is positive definite."""
    size = matrix.shape[-1]
    if size > _MAX_UNROLLED_SIZE:
        return jnp.linalg.cholesky(matrix)
    rows: list[list[Array]] = []
    for i in range(size):
        row: list[Array] = []
        rows.append(row)
        for j in range(i + 1):
            residual = matrix[..., i, j] / 2 + matrix[..., j, i] / 2
            for k in range(j):
                residual -= row[k] * rows[j][k]
            row.append(prevent_cpu_fusion(jnp.sqrt(residual) if i == j else residual / rows[j][j]))
    zero = jnp.zeros_like(rows[0][0])
    return jnp.stack([jnp.stack(row + [zero] * (size - len(row)), -1) for row in rows], -2)


def solve_lower_triangular(factor: Array, columns: Array, *, transposed: bool = False) -> Array:
    """Return L⁻¹ B, or L⁻ᵀ B, for lower triangular L. Leading axes broadcast."""
    size = factor.shape[-1]
    if size > _MAX_UNROLLED_SIZE:
        solve_single = lambda a, b: lax.linalg.triangular_solve(  # noqa: E731
            a, b, left_side=True, lower=True, transpose_a=transposed
        )
        return jnp.vectorize(solve_single, signature="(n,n),(n,k)->(n,k)")(factor, columns)
    solved: dict[int, Array] = {}
    for i in reversed(range(size)) if transposed else range(size):
        residual = columns[..., i, :]
        for k, row in solved.items():
            residual -= (factor[..., k, i, None] if transposed else factor[..., i, k, None]) * row
        solved[i] = prevent_cpu_fusion(residual / factor[..., i, i, None])
    return jnp.stack([solved[i] for i in range(size)], -2)


def invert_lower_triangular(factor: Array) -> Array:
    """Return L⁻¹ for one lower triangular L."""
    return solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)


def is_symmetric(matrix: Array) -> Array:
    """Return whether each matrix is symmetric, to a tolerance that admits a computed inverse."""
    scales = jnp.sqrt(jnp.abs(jnp.diagonal(matrix, axis1=-2, axis2=-1)))
    tolerance = jnp.finfo(matrix.dtype).eps ** 0.5 * scales[..., None] * scales[..., None, :]
    return (jnp.abs(matrix - matrix.mT) <= tolerance).all((-2, -1))
