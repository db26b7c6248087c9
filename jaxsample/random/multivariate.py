"""Vector and matrix variates. `shape` is the batch shape, as in `jax.random`.

Invalid parameters raise `SamplingError`. Under `jit`, their draws are NaN.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.core.checks import Check
from jaxsample.core.errors import fill_invalid_with_gradient
from jaxsample.core.validation import NumericInput, as_floats
from jaxsample.numerics.triangular import cholesky, is_symmetric, solve_lower_triangular
from jaxsample.random.arguments import (
    OptionalDType,
    OptionalShape,
    as_dtype,
    get_compute_dtype,
    get_result_shape,
    replace_invalid,
)
from jaxsample.random.gamma_sampling import (
    FactoredGamma,
    clip_to_positive,
    standard_gamma,
    transform_gammas,
)
from jaxsample.random.host_parameters import as_matrices, as_positive_floats
from jaxsample.random.lanes import draw_by_inversion
from jaxsample.random.streams import as_key, make_stream
from jaxsample.random.transforms import Shape, normal_quantile
from jaxsample.random.validation import (
    check_positive,
    combine_checks,
    compile_variate,
    is_positive,
    make_check,
)
from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.unrolling import unroll_small_reductions


def dirichlet(
    key: Array, alpha: NumericInput, shape: OptionalShape = None, dtype: OptionalDType = None
) -> Array:
    """Draw from the Dirichlet distribution: p(x) ∝ Π xᵢ^(alphaᵢ − 1), for x > 0 with Σ xᵢ = 1.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        alpha: Concentrations in (0, 1e30], with shape (..., d).
        shape: Batch shape of the result. The parameters' batch shapes must broadcast to it. By
            default, their broadcast batch shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Positive vectors with shape (*shape, d). They are differentiable in `alpha`.

    Raises:
        SamplingError: A concentration is out of range. Under `jit`, its vectors are NaN instead.
        ValueError: The shapes are inconsistent, or a concentration underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> round(float(np.sum(js.random.dirichlet(key, [1, 2, 3]))), 4)
        1.0
    """
    dtype = as_dtype(dtype)
    alpha = as_positive_floats(alpha, "alpha", dtype)
    if alpha.shape[-1:] in ((), (0,)):
        raise ValueError(f"alpha needs a last axis of concentrations, but has shape {alpha.shape}.")
    shape = get_result_shape(shape, alpha=alpha.shape[:-1])
    return _draw_dirichlet(as_key(key), alpha, shape=shape, dtype=dtype)


def normal_from_precision(
    key: Array,
    precision: NumericInput,
    linear: NumericInput,
    shape: OptionalShape = None,
    dtype: OptionalDType = None,
) -> Array:
    """Draw from a Gaussian in canonical form: p(x) ∝ exp(−½ xᵀ · precision · x + linearᵀx).

    The mean is precision⁻¹ · linear, as in the conditional of regression coefficients.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        precision: Symmetric positive definite matrices, with shape (..., d, d).
        linear: Linear coefficients, with shape (..., d).
        shape: Batch shape of the result. The parameters' batch shapes must broadcast to it. By
            default, their broadcast batch shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Vectors with shape (*shape, d). They are differentiable in both parameters.

    Raises:
        SamplingError: A parameter is out of range or not finite, or a matrix is not symmetric
            positive definite to the precision of `dtype`. Under `jit`, its draws are NaN instead.
        ValueError: The shapes are inconsistent, or a parameter underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> js.random.normal_from_precision(key, [[2, 1], [1, 2]], [0, 1]).shape
        (2,)
    """
    dtype = as_dtype(dtype)
    precision, linear = as_matrices(precision, "precision", dtype), as_floats(linear, "linear")
    if linear.shape[-1:] != precision.shape[-1:]:
        raise ValueError(f"linear has shape {linear.shape}, but precision has {precision.shape}.")
    shape = get_result_shape(shape, precision=precision.shape[:-2], linear=linear.shape[:-1])
    return _draw_normal(as_key(key), precision, linear, shape=shape, dtype=dtype)


def wishart(
    key: Array,
    df: NumericInput,
    scale: NumericInput,
    shape: OptionalShape = None,
    dtype: OptionalDType = None,
) -> Array:
    """Draw from the Wishart distribution: p(X) ∝ det(X)^((df − d − 1) / 2) exp(−½ tr(scale⁻¹ X)).

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        df: Degrees of freedom, in (d − 1, 1e30].
        scale: Symmetric positive definite matrices, with shape (..., d, d).
        shape: Batch shape of the result. The parameters' batch shapes must broadcast to it. By
            default, their broadcast batch shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Symmetric matrices with shape (*shape, d, d) and mean df · scale. They are differentiable
        in both parameters. With df below about d, some are singular in float32.

    Raises:
        SamplingError: A parameter is out of range or not finite, or a matrix is not symmetric
            positive definite to the precision of `dtype`. Under `jit`, its draws are NaN instead.
        ValueError: The shapes are inconsistent, or a parameter underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> js.random.wishart(key, 5, [[2, 1], [1, 2]]).shape
        (2, 2)
    """
    return _validate_and_draw_wishart(key, df, scale, shape, dtype, is_inverse=False)


def inverse_wishart(
    key: Array,
    df: NumericInput,
    scale: NumericInput,
    shape: OptionalShape = None,
    dtype: OptionalDType = None,
) -> Array:
    """Draw from the inverse Wishart: p(X) ∝ det(X)^(−(df + d + 1) / 2) exp(−½ tr(scale X⁻¹)).

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        df: Degrees of freedom, in (d − 1, 1e30].
        scale: Symmetric positive definite matrices, with shape (..., d, d).
        shape: Batch shape of the result. The parameters' batch shapes must broadcast to it. By
            default, their broadcast batch shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Symmetric matrices with shape (*shape, d, d) and mean scale / (df − d − 1). They are
        differentiable in both parameters. With df below about d, some are infinite in float32.

    Raises:
        SamplingError: A parameter is out of range or not finite, or a matrix is not symmetric
            positive definite to the precision of `dtype`. Under `jit`, its draws are NaN instead.
        ValueError: The shapes are inconsistent, or a parameter underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> js.random.inverse_wishart(key, 5, [[2, 1], [1, 2]]).shape
        (2, 2)
    """
    return _validate_and_draw_wishart(key, df, scale, shape, dtype, is_inverse=True)


def _validate_and_draw_wishart(
    key: Array, df: Any, scale: Any, shape: Any, dtype: Any, is_inverse: bool
) -> Array:
    dtype = as_dtype(dtype)
    df, scale = as_positive_floats(df, "df", dtype), as_matrices(scale, "scale", dtype)
    shape = get_result_shape(shape, df=df.shape, scale=scale.shape[:-2])
    return _draw_wishart(as_key(key), df, scale, shape=shape, dtype=dtype, is_inverse=is_inverse)


@compile_variate
def _draw_dirichlet(
    key: Array, alpha: Array, *, shape: Shape, dtype: Any
) -> tuple[Array, list[Check]]:
    alpha = alpha.astype(get_compute_dtype(dtype))
    check = check_positive("dirichlet", "concentrations alpha", alpha)
    gammas = transform_gammas(
        lambda draw: draw,
        make_stream(key),
        (*shape, alpha.shape[-1]),
        replace_invalid(check.is_valid, alpha),
    )
    draws = unroll_small_reductions(_normalize_gammas, gammas)
    return _fill_invalid_draws(draws, check.is_valid.all(-1), shape), [check]


def _normalize_gammas(gammas: FactoredGamma) -> Array:
    max_log_factor = lax.stop_gradient(gammas.log_factor).max(-1, keepdims=True)
    weights = prevent_cpu_fusion(gammas.mantissa * jnp.exp(gammas.log_factor - max_log_factor))
    return clip_to_positive(weights / weights.sum(-1, keepdims=True))


@compile_variate
def _draw_normal(
    key: Array, precision: Array, linear: Array, *, shape: Shape, dtype: Any
) -> tuple[Array, list[Check]]:
    name = "normal_from_precision"
    factor, checks = _factorize_matrix(name, "precision", precision, dtype)
    linear = linear.astype(factor.dtype)
    noise = draw_by_inversion(
        normal_quantile, make_stream(key), (*shape, linear.shape[-1]), factor.dtype
    )
    whitened = solve_lower_triangular(factor, linear[..., None]) + noise[..., None]
    draws = solve_lower_triangular(factor, whitened, transposed=True)[..., 0]
    check = make_check(name, "finite linear", jnp.isfinite(linear), linear)
    is_valid = combine_checks(checks) & check.is_valid.all(-1)
    return _fill_invalid_draws(draws, is_valid, shape), [*checks, check]


@compile_variate
def _draw_wishart(
    key: Array, df: Array, scale: Array, *, shape: Shape, dtype: Any, is_inverse: bool
) -> tuple[Array, list[Check]]:
    name = "inverse_wishart" if is_inverse else "wishart"
    factor, checks = _factorize_matrix(name, "scale", scale, dtype)
    stream, size = make_stream(key), scale.shape[-1]
    half_dfs = (df.astype(factor.dtype)[..., None] - np.arange(size, dtype=factor.dtype)) / 2
    is_valid_df = is_positive(half_dfs)
    # Bartlett's decomposition: A Aᵀ is Wishart with the identity as scale.
    chi_squares = 2 * standard_gamma(
        stream.fold_in(0), (*shape, size), replace_invalid(is_valid_df, half_dfs)
    )
    noise = draw_by_inversion(
        normal_quantile, stream.fold_in(1), (*shape, size, size), factor.dtype
    )
    bartlett = jnp.where(
        np.eye(size, dtype=bool), jnp.sqrt(chi_squares)[..., None], jnp.tril(noise)
    )
    root = solve_lower_triangular(bartlett, factor.mT).mT if is_inverse else factor @ bartlett
    draws = root @ root.mT
    symmetric = jnp.where(np.tri(size, dtype=bool), draws, draws.mT)
    checks.append(make_check(name, f"df > {size - 1}, up to 1e30", is_valid_df.all(-1), df))
    return _fill_invalid_draws(symmetric, combine_checks(checks), shape), checks


def _factorize_matrix(
    name: str, matrix_name: str, original: Array, dtype: Any
) -> tuple[Array, list[Check]]:
    """Return each matrix's Cholesky factor, and the checks that it exists."""
    matrix = original.astype(get_compute_dtype(dtype))
    factor = cholesky(matrix)
    diagonal, pivots = (jnp.diagonal(x, axis1=-2, axis2=-1) for x in (matrix, factor))
    # A singular matrix can factorize successfully, with a pivot of the size of the rounding error.
    is_definite = (pivots**2 > 8 * jnp.finfo(matrix.dtype).eps * diagonal).all(-1)
    definiteness = f"a positive definite {matrix_name}, to the precision of {matrix.dtype}"
    if matrix.dtype != jnp.float64:
        definiteness += ". If it is ill-conditioned, turn on jax_enable_x64"
    return factor, [
        make_check(name, f"a finite {matrix_name}", jnp.isfinite(matrix).all((-2, -1))),
        make_check(name, f"a symmetric {matrix_name}", is_symmetric(original)),
        make_check(name, definiteness, is_definite),
    ]


def _fill_invalid_draws(draws: Array, is_valid: Array, shape: Shape) -> Array:
    return fill_invalid_with_gradient(
        is_valid.reshape(is_valid.shape + (1,) * (draws.ndim - len(shape))), draws
    )
