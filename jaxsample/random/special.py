"""Special functions, as short branch-free formulas that a CPU vectorizes."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxsample.tracing.rewriting import mark_opaque

# JAX 0.12 contracts a * b + c for some shapes only, so the last bits of a draw would depend on the
# length of the run. JAX 0.11, on which the GPU benchmark also runs, has no `fma` and always
# contracts.
_multiply_add = getattr(lax, "fma", lambda a, b, c: a * b + c)

# Minimax fits, highest power first. -log(1.5 + t) for |t| ≤ 0.5, absolute error 3e-8:
_MINUS_LOG = (
    0.00629994947, -0.0102438904, 0.0142641047, -0.0259673027, 0.0494212175,
    -0.098791755, 0.222220788, -0.666666166, -0.405465099,
)  # fmt: skip
# erfcx(x/√2)/t in 2t - 1, with t = 2/(x + 2), relative error 3e-8:
_SCALED_TAIL = (
    4.445746016e-05, -0.0001459687344, -7.804091999e-05, 0.0008288396511, -0.0008740366672,
    -0.001946124266, 0.006754426213, -0.0004710868275, -0.03672256663, 0.02879746121,
    0.3314046141, 0.6724080045,
)  # fmt: skip
# The same for float64, relative error 8e-16:
_DOUBLE_SCALED_TAIL = (
    6.199294370138592e-08, -2.993773437360917e-08, -4.674705740760603e-07,
    3.819536159569815e-07, 1.3310829120243491e-06, -1.7019035957150027e-06,
    -1.1213960595780337e-06, 2.9185078600896345e-06, -2.1769379111059743e-06,
    1.6697432110149269e-06, 1.5664679828571968e-06, -1.1948547657896927e-05,
    2.1897983759623053e-05, -9.908777661082159e-06, -4.611197768997098e-05,
    0.00012860858964039489, -0.00011568131353142416, -0.0002070010752413454,
    0.00082719740507135, -0.0007851171972578379, -0.0019511240344755047, 0.00672490702277295,
    -0.00046959683984983797, -0.03671836096743724, 0.02879736034545635, 0.33140444238876926,
    0.6724080048926822,
)  # fmt: skip
# k times the error of Stirling's formula, in 1/k², at integer k ≥ 1; absolute error 3e-10:
_STIRLING = (0.0001757933275, -0.0004499311621, 0.000779532743, -0.002777256126, 0.08333332822)


def evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate at `x` the polynomial with these `coefficients`, highest power first."""
    return _evaluate_horner(
        tuple(jnp.asarray(coefficient, x.dtype) for coefficient in coefficients), x
    )


@mark_opaque
def _evaluate_horner(coefficients: tuple[Array, ...], x: Array) -> Array:
    value, *rest = (jnp.full_like(x, coefficient) for coefficient in coefficients)
    for coefficient in rest:
        value = _multiply_add(value, x, coefficient)
    return value


@mark_opaque
def negative_log(x: Array) -> Array:
    """Return -log(x) for positive normal numbers, without `jnp.log`'s special cases."""
    if x.dtype != jnp.float32:
        return -jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = (127 - (bits >> 23)).astype(jnp.float32)
    mantissa = lax.bitcast_convert_type(bits & 0x007FFFFF | 0x3F800000, jnp.float32)
    return _multiply_add(
        exponent, jnp.float32(math.log(2)), evaluate_polynomial(_MINUS_LOG, mantissa - 1.5)
    )


def x_minus_log1p(t: Array, one_plus_t: Array) -> Array:
    """Return t - log(1 + t) to full relative precision, given a precise `one_plus_t`."""
    terms = 7 if t.dtype == jnp.float32 else 16
    z = t / (2 + t)  # log(1 + t) = 2 artanh(z)
    series = evaluate_polynomial([2 / (2 * n + 1) for n in range(terms, 0, -1)], z * z)
    return jnp.where(jnp.abs(t) < 0.5, z * (t - z * z * series), t + negative_log(one_plus_t))


def stirling_error(k: Array) -> Array:
    """Return log(k!) - log(√(2πk) (k/e)ᵏ), for integer values k ≥ 1."""
    inverse = 1 / k
    return inverse * evaluate_polynomial(_STIRLING, inverse * inverse)


def scaled_normal_tail(x: Array) -> Array:
    """Return P(|N| > x) · exp(x²/2) for x ≥ 0, which never underflows."""
    t = 2 / (x + 2)
    fit = _SCALED_TAIL if x.dtype == jnp.float32 else _DOUBLE_SCALED_TAIL
    return t * evaluate_polynomial(fit, 2 * t - 1)
