"""Univariate families whose parameters may differ for each element.

Invalid parameters raise `SamplingError`. Under `jit`, their elements are the sentinel.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.checks import VALUE_PLACEHOLDER, Check
from jaxsample.core.validation import NumericInput, as_array, as_floats
from jaxsample.random import counts, polya_gamma_sampling
from jaxsample.random.arguments import OptionalDType, OptionalShape, Variate, as_dtype
from jaxsample.random.gamma_sampling import (
    FactoredGamma,
    clip_to_positive,
    standard_gamma,
    transform_gammas,
)
from jaxsample.random.host_parameters import (
    as_interval_bounds,
    as_positive_floats,
    as_probabilities,
)
from jaxsample.random.lanes import draw_lanes
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import Shape, standard_normal
from jaxsample.random.truncated import standard_truncated_normal
from jaxsample.random.validation import check_positive, make_check


def gamma(
    key: Array, a: NumericInput, shape: OptionalShape = None, dtype: OptionalDType = None
) -> Array:
    """Draw from the gamma distribution with scale 1: p(x) ∝ xᵃ⁻¹ exp(−x) for x > 0.

    Divide the draws by a rate, or multiply them by a scale. They are differentiable in `a`.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        a: Shape parameter, in (0, 1e30].
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Positive draws. One that would underflow is the smallest normal float: see `loggamma`.

    Raises:
        SamplingError: A parameter is out of range. Under `jit`, its elements are NaN instead.
        ValueError: A parameter does not broadcast to `shape`, or underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> precision = js.random.gamma(key, 2.5) / 3  # With rate 3.
        >>> bool(precision > 0)
        True
    """
    return _draw_from_positive(_GAMMA, key, shape, dtype, a=a)


def loggamma(
    key: Array, a: NumericInput, shape: OptionalShape = None, dtype: OptionalDType = None
) -> Array:
    """Draw the logarithm of a gamma variate: p(y) ∝ exp(a y − eʸ).

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        a: Shape parameter, in (0, 1e30].
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Draws that do not underflow for small `a`. They are differentiable in `a`.

    Raises:
        SamplingError: A parameter is out of range. Under `jit`, its elements are NaN instead.
        ValueError: A parameter does not broadcast to `shape`, or underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> bool(js.random.loggamma(key, 1e-9) < -100)
        True
    """
    return _draw_from_positive(_LOGGAMMA, key, shape, dtype, a=a)


def inverse_gamma(
    key: Array, a: NumericInput, shape: OptionalShape = None, dtype: OptionalDType = None
) -> Array:
    """Draw the reciprocal of a gamma variate: p(x) ∝ x⁻ᵃ⁻¹ exp(−1 / x) for x > 0.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        a: Shape parameter, in (0, 1e30].
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Draws with scale 1, at most 8.5e37 in float32. They are differentiable in `a`.

    Raises:
        SamplingError: A parameter is out of range. Under `jit`, its elements are NaN instead.
        ValueError: A parameter does not broadcast to `shape`, or underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> variance = 3 * js.random.inverse_gamma(key, 2.5)  # With scale 3.
        >>> bool(variance > 0)
        True
    """
    return _draw_from_positive(_INVERSE_GAMMA, key, shape, dtype, a=a)


def chisquare(
    key: Array, df: NumericInput, shape: OptionalShape = None, dtype: OptionalDType = None
) -> Array:
    """Draw from the χ² distribution: p(x) ∝ x^(df/2 − 1) exp(−x / 2) for x > 0.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        df: Degrees of freedom, in (0, 1e30].
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Twice a gamma draw with a = df / 2, which is differentiable in `df`.

    Raises:
        SamplingError: A parameter is out of range. Under `jit`, its elements are NaN instead.
        ValueError: A parameter does not broadcast to `shape`, or underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> bool(js.random.chisquare(key, 4) > 0)
        True
    """
    return _draw_from_positive(_CHISQUARE, key, shape, dtype, df=df)


def t(
    key: Array, df: NumericInput, shape: OptionalShape = None, dtype: OptionalDType = None
) -> Array:
    """Draw from Student's t distribution: p(x) ∝ (1 + x² / df)^(−(df + 1) / 2).

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        df: Degrees of freedom, in (0, 1e30].
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Draws whose magnitude is capped near 1e32 in float32. They are differentiable in `df`.

    Raises:
        SamplingError: A parameter is out of range. Under `jit`, its elements are NaN instead.
        ValueError: A parameter does not broadcast to `shape`, or underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> js.random.t(key, [1, 4]).shape
        (2,)
    """
    return _draw_from_positive(_T, key, shape, dtype, df=df)


def beta(
    key: Array,
    a: NumericInput,
    b: NumericInput,
    shape: OptionalShape = None,
    dtype: OptionalDType = None,
) -> Array:
    """Draw from the beta distribution: p(x) ∝ xᵃ⁻¹ (1 − x)ᵇ⁻¹ on (0, 1).

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        a: First shape parameter, in (0, 1e30].
        b: Second shape parameter, in (0, 1e30].
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Draws that are never exactly 0 or 1. They are differentiable in `a` and `b`.

    Raises:
        SamplingError: A parameter is out of range. Under `jit`, its elements are NaN instead.
        ValueError: A parameter does not broadcast to `shape`, or underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> bool(0 < js.random.beta(key, 0.5, 2) < 1)
        True
    """
    return _draw_from_positive(_BETA, key, shape, dtype, a=a, b=b)


def truncated_normal(
    key: Array,
    lower: NumericInput,
    upper: NumericInput,
    shape: OptionalShape = None,
    dtype: OptionalDType = None,
) -> Array:
    """Draw from the truncated normal distribution: p(x) ∝ exp(−x² / 2) for lower < x < upper.

    The draws are accurate arbitrarily far in the tails, and differentiable in both bounds.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        lower: Lower bound, which may be −∞.
        upper: Upper bound, at least `lower`, which may be ∞.
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Draws strictly between the bounds, if `dtype` has a value there.

    Raises:
        SamplingError: A bound is NaN, lower > upper, or both are the same infinity. Under `jit`,
            those elements are NaN instead.
        ValueError: A bound does not broadcast to `shape`, or `dtype` cannot resolve the interval.
        TypeError: `dtype` is not float32 or float64.

    Examples:
        >>> bool(40 < js.random.truncated_normal(key, 40, np.inf) < 41)
        True
    """
    dtype = as_dtype(dtype)
    return _TRUNCATED_NORMAL(
        key, shape, dtype, **as_interval_bounds(dtype, lower=lower, upper=upper)
    )


def wald(
    key: Array,
    mean: NumericInput,
    shape: OptionalShape = None,
    dtype: OptionalDType = None,
    *,
    scale: NumericInput = 1.0,
) -> Array:
    """Draw from the inverse Gaussian: p(x) ∝ x^(−3/2) exp(−scale · (x / mean − 1)² / 2x).

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        mean: Mean, at least √scale / 1e30. It may be ∞, which gives the Lévy distribution.
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: float32 or float64. By default, JAX's default float.
        scale: The parameter λ, in (0, 1e30].

    Returns:
        Positive draws with variance mean³ / scale.

    Raises:
        SamplingError: A parameter is out of range. Under `jit`, its elements are NaN instead.
        ValueError: A parameter does not broadcast to `shape`, or underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64, or a parameter is being differentiated.

    Examples:
        >>> bool(js.random.wald(key, 2, scale=3) > 0)
        True
    """
    return _draw_from_positive(_WALD, key, shape, dtype, mean=mean, scale=scale)


def polya_gamma(
    key: Array,
    b: NumericInput,
    z: NumericInput,
    shape: OptionalShape = None,
    dtype: OptionalDType = None,
) -> Array:
    """Draw from the Pólya-Gamma distribution PG(b, z).

    It is the law of Σₖ gₖ / (2π² (k − ½)² + z² / 2) over k = 1, 2, …, for independent
    gₖ ~ Gamma(b).

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        b: Shape parameter, in (0, 1e30]. It need not be an integer.
        z: Tilting parameter, which must be finite.
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        Positive draws with mean b tanh(z / 2) / 2z.

    Raises:
        SamplingError: A parameter is out of range. Under `jit`, its elements are NaN instead.
        ValueError: A parameter does not broadcast to `shape`, or underflows in `dtype`.
        TypeError: `dtype` is not float32 or float64, or a parameter is being differentiated.

    Examples:
        >>> bool(abs(js.random.polya_gamma(key, 10_000, 0) - 2500) < 150)
        True
    """
    dtype = as_dtype(dtype)
    return _POLYA_GAMMA(key, shape, dtype, b=as_positive_floats(b, "b", dtype), z=as_floats(z, "z"))


def poisson(
    key: Array, lam: NumericInput, shape: OptionalShape = None, dtype: OptionalDType = None
) -> Array:
    """Draw from the Poisson distribution: P(k) = lamᵏ exp(−lam) / k!.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        lam: Mean, from 0 to 2e9.
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: An integer dtype, float32 or float64. By default, JAX's default integer.

    Returns:
        Counts.

    Raises:
        SamplingError: `lam` is out of range, or a draw overflows `dtype`. Under `jit`, those
            elements are NaN or the extreme integer instead.
        ValueError: `lam` does not broadcast to `shape`.
        TypeError: `dtype` is a 16-bit float, or `lam` is being differentiated.

    Examples:
        >>> js.random.poisson(key, 3.5).dtype
        dtype('int32')
    """
    dtype = as_dtype(int if dtype is None else dtype, jnp.number)
    return _POISSON(key, shape, dtype, lam=as_floats(lam, "lam"))


def binomial(
    key: Array,
    n: NumericInput,
    p: NumericInput,
    shape: OptionalShape = None,
    dtype: OptionalDType = None,
) -> Array:
    """Draw from the binomial distribution: P(k) = C(n, k) pᵏ (1 − p)ⁿ⁻ᵏ.

    Args:
        key: A PRNG key, typed or from `jax.random.PRNGKey`.
        n: Number of trials, an integer value from 0 to 2e9.
        p: Success probability, from 0 to 1.
        shape: Shape of the result. The parameters must broadcast to it. By default, their
            broadcast shape.
        dtype: An integer dtype, float32 or float64. By default, JAX's default float, as in
            `jax.random`. Float32 rounds counts above 2²⁴, whereas `dtype=int` is exact.

    Returns:
        Counts of successes.

    Raises:
        SamplingError: A parameter is out of range, or `dtype` cannot represent the draws. Under
            `jit`, those elements are NaN or the extreme integer instead.
        ValueError: A parameter does not broadcast to `shape`.
        TypeError: `dtype` is a 16-bit float, or a parameter is being differentiated.

    Examples:
        >>> js.random.binomial(key, 10, [0, 1], dtype=int).tolist()
        [0, 10]
    """
    dtype = as_dtype(dtype, jnp.number)
    return _BINOMIAL(key, shape, dtype, n=_as_trial_counts(n), **as_probabilities(p))


def _draw_from_positive(
    variate: Variate, key: Array, shape: OptionalShape, dtype: OptionalDType, **values: NumericInput
) -> Array:
    """Draw a variate whose parameters must all be positive."""
    dtype = as_dtype(dtype)
    parameters = {name: as_positive_floats(value, name, dtype) for name, value in values.items()}
    return variate(key, shape, dtype, **parameters)


def _as_trial_counts(n: NumericInput) -> Array:
    """Return integral host floats as integers, since float32 would round large ones."""
    trials = as_array(n, "n")
    if isinstance(trials, np.ndarray) and np.all(np.abs(trials) <= counts.MAX_COUNT_PARAMETER):
        original = np.asarray(n)
        return original.astype(np.int32) if np.all(original % 1 == 0) else trials
    return trials


def _draw_t(stream: Stream, shape: Shape, df: Array) -> Array:
    mantissa, log_factor = transform_gammas(lambda draw: draw, stream.fold_in(0), shape, df / 2)
    exponent = jnp.minimum(-log_factor / 2, math.log(jnp.finfo(df.dtype).max) - 12)
    scale = jnp.sqrt(df / 2 / mantissa) * jnp.exp(exponent)
    return standard_normal(stream.fold_in(1), shape, df.dtype) * scale


def _combine_beta(first: FactoredGamma, second: FactoredGamma) -> Array:
    log_ratio = first.log_factor - second.log_factor
    decay = jnp.exp(-jnp.where(log_ratio < 0, -log_ratio, log_ratio))
    x, y = (
        first.mantissa * jnp.where(log_ratio < 0, decay, 1),
        second.mantissa * jnp.where(log_ratio < 0, 1, decay),
    )
    # The smaller of the two fractions has full relative precision.
    draws = jnp.where(x < y, x / (x + y), 1 - y / (x + y))
    return jnp.minimum(clip_to_positive(draws), 1 - jnp.finfo(draws.dtype).epsneg)


def _draw_binomial(stream: Stream, shape: Shape, n: Array, *probabilities: Array) -> Array:
    return draw_lanes(counts.draw_binomial, stream, shape, n.astype(int), *probabilities)


def _make_positive_checks(*parameter_names: str) -> Callable[..., list[Check]]:
    return lambda name, *parameters: [
        check_positive(name, *pair) for pair in zip(parameter_names, parameters, strict=True)
    ]


def _check_bounds(name: str, lower: Array, upper: Array) -> list[Check]:
    return [
        make_check(name, "lower < inf", lower < jnp.inf, lower),
        make_check(name, "upper > -inf", upper > -jnp.inf, upper),
        make_check(
            name,
            f"lower ≤ upper, but upper - lower is {VALUE_PLACEHOLDER}",
            lower <= upper,
            upper - lower,
        ),
    ]


def _check_wald(name: str, mean: Array, scale: Array) -> list[Check]:
    is_valid_mean = jnp.sqrt(scale) <= 1e30 * mean
    return [
        check_positive(name, "scale", scale),
        make_check(name, "mean > 0, and at least √scale / 1e30", is_valid_mean, mean),
    ]


def _check_polya_gamma(name: str, b: Array, z: Array) -> list[Check]:
    return [check_positive(name, "b", b), make_check(name, "a finite z", jnp.isfinite(z), z)]


def _check_poisson(name: str, lam: Array) -> list[Check]:
    return [make_check(name, f"lam {_COUNT_RANGE}", _is_in_count_range(lam), lam)]


def _check_binomial(name: str, n: Array, p: Array, *_: Array) -> list[Check]:
    return [
        make_check(
            name, f"an integer n {_COUNT_RANGE}", _is_in_count_range(n) & (n == jnp.floor(n)), n
        ),
        make_check(name, "p from 0 to 1", (p >= 0) & (p <= 1), p),
    ]


def _is_in_count_range(x: Array) -> Array:
    return (x >= 0) & (x.astype(float) <= counts.MAX_COUNT_PARAMETER)


def _check_count_dtype(name: str, dtype: Any, draws: Array, *_: Array) -> list[Check]:
    if not jnp.issubdtype(dtype, jnp.integer) or jnp.iinfo(dtype).max >= jnp.iinfo(draws.dtype).max:
        return []
    requirement = f"a dtype that holds the draws, but {VALUE_PLACEHOLDER} overflows {dtype}"
    return [make_check(name, requirement, draws <= jnp.iinfo(dtype).max, draws)]


def _check_binomial_dtype(
    name: str, dtype: Any, draws: Array, n: Array, p: Array, complement: Array | None = None
) -> list[Check]:
    if jnp.issubdtype(dtype, jnp.integer):
        return _check_count_dtype(name, dtype, draws)
    # With p near 1, the spacing of floats near the mean can exceed the standard deviation.
    mean = n * p
    spacing = mean * jnp.finfo(dtype).eps
    variance = mean * (1 - p if complement is None else complement)
    requirement = (
        f"dtype=int, or jax_enable_x64, because {dtype} cannot resolve counts "
        f"near {VALUE_PLACEHOLDER}"
    )
    return [make_check(name, requirement, (spacing < 2) | (16 * spacing**2 <= variance), mean)]


_COUNT_RANGE = f"from 0 to {counts.MAX_COUNT_PARAMETER:.0e}"
_CHECK_SHAPE, _CHECK_DF = map(_make_positive_checks, ("a shape a", "degrees of freedom df"))
_GAMMA = Variate("gamma", standard_gamma, _CHECK_SHAPE)
_LOGGAMMA = Variate("loggamma", partial(transform_gammas, FactoredGamma.to_log), _CHECK_SHAPE)
_INVERSE_GAMMA = Variate("inverse_gamma", lambda *x: 1 / standard_gamma(*x), _CHECK_SHAPE)
_CHISQUARE = Variate(
    "chisquare", lambda stream, shape, df: 2 * standard_gamma(stream, shape, df / 2), _CHECK_DF
)
_T = Variate("t", _draw_t, _CHECK_DF)
_BETA = Variate("beta", partial(transform_gammas, _combine_beta), _make_positive_checks("a", "b"))
_TRUNCATED_NORMAL = Variate("truncated_normal", standard_truncated_normal, _check_bounds)
_WALD = Variate(
    "wald",
    partial(draw_lanes, polya_gamma_sampling.draw_wald),
    _check_wald,
    is_differentiable=False,
)
_POLYA_GAMMA = Variate(
    "polya_gamma",
    partial(draw_lanes, polya_gamma_sampling.draw_polya_gamma),
    _check_polya_gamma,
    is_differentiable=False,
)
_POISSON = Variate(
    "poisson",
    partial(draw_lanes, counts.draw_poisson),
    _check_poisson,
    is_differentiable=False,
    check_dtype=_check_count_dtype,
)
_BINOMIAL = Variate(
    "binomial",
    _draw_binomial,
    _check_binomial,
    is_differentiable=False,
    check_dtype=_check_binomial_dtype,
)
