"""The uniform distribution on a box."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.errors import check_condition, fill_invalid
from jaxsample.core.float64_parameters import as_precise_floats, narrow_floats
from jaxsample.core.pytree import format_array
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import NumericInput, as_points, as_shape
from jaxsample.models.split_sums import format_resolution_failure, has_sufficient_resolution
from jaxsample.random.streams import as_key, make_stream
from jaxsample.random.transforms import draw_uniform
from jaxsample.tracing.compilation import jit_entry_point


@jax.tree_util.register_pytree_node_class
class Uniform:
    """The joint uniform distribution on a box: p(x) = 1 / Π (highᵢ − lowᵢ) for low ≤ x ≤ high.

    A scalar bound is broadcast. With two scalars, points are scalars.

    Args:
        low: The lower bound of each coordinate.
        high: The upper bound of each coordinate.

    Attributes:
        low: The lower bounds, with the shape of a point.
        high: The upper bounds, with the shape of a point.

    Raises:
        SamplingError: The bounds are not finite with low < high, or the spacing of floats there is
            too large for the width. Under `jit`, both bounds are NaN instead.

    Examples:
        >>> box = js.Uniform(-1, [1, 1, 3])
        >>> box.sample(key, (10,)).shape
        (10, 3)
        >>> float(box.log_prob([0, 0, 5]))
        -inf
    """

    low: Array
    high: Array

    def __init__(self, low: NumericInput, high: NumericInput) -> None:
        precise = as_precise_floats(low, "low"), as_precise_floats(high, "high")
        low, high = narrow_floats(*precise)
        if low.ndim and high.ndim and low.shape != high.shape:
            raise ValueError(f"low has shape {low.shape}, but high has shape {high.shape}.")
        (self.low, self.high), is_valid, is_resolved = _broadcast_bounds(low, high)
        # Distinct bounds may have been rounded to the same number.
        is_ordered = is_valid if is_traced(precise) else np.less(*jax.device_get(precise)).all()
        failure = format_resolution_failure("box", low.dtype)
        message = f"Uniform has low={{value}}: {failure}."
        check_condition(is_resolved | ~is_ordered, message, low)
        check_condition(
            is_valid, lambda: f"Uniform needs finite low < high, but got {low} and {high}."
        )

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draw independent points.

        Args:
            key: A JAX PRNG key.
            shape: The batch shape.

        Returns:
            An array with shape `(*shape, *low.shape)`.
        """
        return _sample(as_key(key), self, shape=as_shape(shape))

    def log_prob(self, x: NumericInput) -> Array:
        """Evaluate the normalized log density.

        Args:
            x: A point, or points along leading batch axes.

        Returns:
            -log(volume) for each point inside the box, -inf outside it, and NaN for NaN.
        """
        return _compute_log_prob(self, as_points(x, self.low.shape))

    def __repr__(self) -> str:
        return f"Uniform(low={format_array(self.low)}, high={format_array(self.high)})"

    def tree_flatten(self) -> tuple[tuple[Array, Array], None]:
        """Implement JAX's pytree protocol."""
        return (self.low, self.high), None

    @classmethod
    def tree_unflatten(cls, _: None, bounds: tuple[Any, Any]) -> Uniform:
        """Implement JAX's pytree protocol. It skips validation, as leaves may be placeholders."""
        box = object.__new__(cls)
        box.low, box.high = bounds
        return box


@jit_entry_point
def _broadcast_bounds(low: Array, high: Array) -> tuple[tuple[Array, Array], Array, Array]:
    dtype = jnp.result_type(low, high)
    low, high = jnp.broadcast_arrays(low.astype(dtype), high.astype(dtype))
    is_valid = ((low < high) & jnp.isfinite(high - low)).all()
    is_resolved = has_sufficient_resolution(jnp.maximum(abs(low), abs(high)), high - low)
    return fill_invalid(is_valid & is_resolved.all(), (low, high)), is_valid, is_resolved


@jit_entry_point
def _sample(key: Array, box: Uniform, *, shape: tuple[int, ...]) -> Array:
    return draw_uniform(make_stream(key), (*shape, *box.low.shape), box.low, box.high)


@jit_entry_point
def _compute_log_prob(box: Uniform, points: Array) -> Array:
    point_axes = tuple(range(points.ndim - box.low.ndim, points.ndim))
    is_outside = ((points < box.low) | (points > box.high)).any(point_axes)
    log_density = jnp.where(is_outside, -jnp.inf, -jnp.log(box.high - box.low).sum())
    return jnp.where(jnp.isnan(points).any(point_axes), jnp.nan, log_density)
