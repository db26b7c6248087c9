"""Validate the shape, dtype and parameters of a `js.random` function, and draw its variate."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsample.core.checks import Check
from jaxsample.core.errors import fill_invalid_with_gradient
from jaxsample.core.validation import as_shape
from jaxsample.random.streams import as_key, make_stream
from jaxsample.random.transforms import Shape
from jaxsample.random.validation import combine_checks, compile_variate
from jaxsample.tracing.gradients import forbid_differentiation

ShapeLike = int | Sequence[int]
OptionalShape = ShapeLike | None
OptionalDType = DTypeLike | None


class Variate(NamedTuple):
    """A univariate distribution, whose parameters may differ for each element."""

    name: str
    draw: Callable[..., Array]
    """Takes (stream, shape, *parameters). It must accept 1 for every parameter."""
    check_parameters: Callable[..., list[Check]]
    """Takes (name, *parameters)."""
    is_differentiable: bool = True
    check_dtype: Callable[..., list[Check]] | None = None
    """Takes (name, dtype, draws, *parameters), for draws that are then cast to `dtype`."""

    def __call__(self, key: Array, shape: ShapeLike | None, dtype: Any, **arrays: Array) -> Array:
        shape = get_result_shape(shape, **{name: array.shape for name, array in arrays.items()})
        parameters = list(arrays.values())
        return _draw_variate(as_key(key), parameters, variate=self, shape=shape, dtype=dtype)


@compile_variate
def _draw_variate(
    key: Array, parameters: list[Array], *, variate: Variate, shape: Shape, dtype: Any
) -> tuple[Array, list[Check]]:
    compute_dtype = get_compute_dtype(dtype)
    parameters = [
        p.astype(compute_dtype) if jnp.issubdtype(p.dtype, jnp.floating) else p for p in parameters
    ]
    checks = variate.check_parameters(variate.name, *parameters)
    is_valid = combine_checks(checks)

    def draw_valid() -> Array:
        if 0 in shape:
            return jnp.zeros(shape, dtype)
        return variate.draw(
            make_stream(key), shape, *(replace_invalid(is_valid, p) for p in parameters)
        )

    draws = (
        draw_valid()
        if variate.is_differentiable
        else draw_without_gradient(variate.name, draw_valid)
    )
    if variate.check_dtype:
        checks += variate.check_dtype(variate.name, dtype, draws, *parameters)
    return fill_invalid_with_gradient(combine_checks(checks), draws.astype(dtype)), checks


def draw_without_gradient[T](name: str, draw: Callable[[], T]) -> T:
    """Return `draw()`. Raise `TypeError` if a parameter of the variate is being differentiated."""
    return forbid_differentiation(
        draw, f"A draw of {name} is not a smooth function of its parameters."
    )


def replace_invalid(is_valid: Array, parameter: Array) -> Array:
    """Replace invalid entries of `parameter` with 1, so that rejection loops terminate early."""
    return jnp.where(is_valid, fill_invalid_with_gradient(is_valid, parameter), 1)


def get_compute_dtype(dtype: Any) -> Any:
    """Return the floating-point dtype in which to compute draws of `dtype`."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.result_type(float)
    if dtype.itemsize < 4:
        raise TypeError(
            f"dtype={dtype} cannot represent the range of the draws. Use float32, and cast."
        )
    return dtype


def as_dtype(dtype: DTypeLike | None, kind: Any = jnp.floating) -> Any:
    """Return the canonical `dtype`, which must be a subtype of `kind`. None means `float`."""
    dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
    if not jnp.issubdtype(dtype, kind):
        raise TypeError(f"dtype must be a subtype of jnp.{kind.__name__}, but got {dtype}.")
    return dtype


def get_result_shape(shape: ShapeLike | None, **parameters: Shape) -> Shape:
    """Return the shape of the draws. Raise unless each parameter's shape broadcasts to it."""
    shape = np.broadcast_shapes(*parameters.values()) if shape is None else as_shape(shape)
    for name, batch_shape in parameters.items():
        pairs = zip(reversed(batch_shape), reversed(shape), strict=False)
        if len(batch_shape) > len(shape) or any(
            size not in (1, expected) for size, expected in pairs
        ):
            raise ValueError(
                f"{name} has batch shape {batch_shape}, which does not broadcast to shape={shape}. "
                "Pass the full shape of the result."
            )
    return shape
