"""A Gaussian restricted to lower ≤ matrix @ x ≤ upper, and the validation of its constraints."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.errors import check_condition, fill_invalid, is_tree_finite
from jaxsample.core.float64_parameters import as_precise_floats, narrow_floats
from jaxsample.core.pytree import format_tree, pytree_dataclass
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import NumericInput, as_floats
from jaxsample.distributions.truncated_sweep import build_truncated_sweep
from jaxsample.kernel import Kernel
from jaxsample.models.split_sums import (
    MAX_ROUNDING_ERROR,
    compute_residual,
    format_resolution_failure,
)
from jaxsample.tracing.compilation import jit_entry_point
lazy from jaxsample.distributions.gaussian import Gaussian


@pytree_dataclass
class TruncatedGaussian:
    """p(x) ∝ N(x; μ, Q⁻¹) where lower ≤ matrix @ x ≤ upper. Build it with `Gaussian.truncated`.

    Attributes:
        gaussian: The unconstrained distribution.
        lower: The lower bound of each constraint.
        upper: The upper bound of each constraint.
        matrix: One row for each constraint, or None for a box.

    Examples:
        >>> truncated = js.Gaussian.from_covariance(0, 1).truncated(lower=8)
        >>> run = js.sample(key, truncated.gibbs(), num_draws=1)
        >>> bool(np.min(run.draws) >= 8)
        True
    """

    gaussian: Gaussian
    lower: Array
    upper: Array
    matrix: Array | None

    def gibbs(self) -> Kernel:
        """Build the kernel that draws exactly along each of a fixed set of directions, in order.

        Along a direction d, it sets x ← x + t d, with t ~ N(dᵀQ(μ − x) / dᵀQd, 1 / dᵀQd) truncated
        to the constraints. In a box, chains need burn-in but no start. With a matrix, they need a
        start that satisfies the constraints. The draws cannot be differentiated.

        Returns:
            A kernel for `js.sample`.
        """
        return build_truncated_sweep(self)

    def __repr__(self) -> str:
        region = "box" if self.matrix is None else f"matrix={format_tree(self.matrix)}"
        return f"TruncatedGaussian({self.gaussian}, {region})"


def truncate_gaussian(
    gaussian: Gaussian, lower: NumericInput, upper: NumericInput, matrix: NumericInput | None
) -> TruncatedGaussian:
    """Validate the constraints, and return `gaussian` restricted to them."""
    size = constraint_count = gaussian.mean.size
    if matrix is not None:
        matrix = as_floats(matrix, "matrix")
        if matrix.ndim > 2 or matrix.shape[-1:] != (size,) or matrix.size == 0:
            raise ValueError(
                f"matrix must have a row of length {size} for each constraint, but has shape "
                f"{matrix.shape}."
            )
        constraint_count = matrix.size // size
        matrix = matrix.reshape(constraint_count, size)
    precise_bounds = as_precise_floats(lower, "lower"), as_precise_floats(upper, "upper")
    lower, upper = narrow_floats(*precise_bounds)
    constrained = "coordinate" if matrix is None else "row of matrix"
    for name, bound in (("lower", lower), ("upper", upper)):
        if bound.shape not in ((), (constraint_count,)):
            raise ValueError(
                f"{name} must be a scalar or have {constraint_count} entries, one for each "
                f"{constrained}, but has shape {bound.shape}."
            )
    model, conditions = _apply_constraints(gaussian, lower, upper, matrix)
    is_not_nan, is_finite, is_ordered, is_distinct = conditions
    check_condition(
        is_not_nan, lambda: f"lower and upper must not be NaN, but got {lower} and {upper}."
    )
    check_condition(is_finite, "matrix must be finite, but contains NaN or infinity.")
    check_condition(is_ordered, lambda: f"lower must be below upper, but got {lower} and {upper}.")
    if not is_traced(precise_bounds):
        _check_bounds_rounding(*jax.device_get((*precise_bounds, lower, upper)))
    check_condition(
        is_distinct,
        f"lower equals upper for some constraint in {gaussian.mean.dtype}, and equality "
        "constraints are not supported. Fix a coordinate with gaussian.conditional, or eliminate "
        "one by solving for it.",
    )
    return model


def _check_bounds_rounding(precise_lower: Any, precise_upper: Any, lower: Any, upper: Any) -> None:
    lower_error = abs(compute_residual(precise_lower, lower))
    upper_error = abs(compute_residual(precise_upper, upper))
    with np.errstate(invalid="ignore"):
        width = precise_upper - precise_lower
    check_condition(
        ~((width > 0) & (lower_error + upper_error > MAX_ROUNDING_ERROR * width)),
        lambda: (
            f"lower is {precise_lower} and upper is {precise_upper}: "
            f"{format_resolution_failure('interval', lower.dtype)}."
        ),
    )


@jit_entry_point
def _apply_constraints(
    gaussian: Gaussian, lower: Array, upper: Array, matrix: Array | None
) -> tuple[TruncatedGaussian, tuple[Array, ...]]:
    dtype, count = gaussian.mean.dtype, gaussian.mean.size if matrix is None else len(matrix)
    lower, upper = (jnp.broadcast_to(bound.astype(dtype), count) for bound in (lower, upper))
    matrix = None if matrix is None else matrix.astype(dtype)
    is_not_nan = ~jnp.isnan(jnp.stack([lower, upper])).any()
    conditions = is_not_nan, is_tree_finite(matrix), (lower <= upper).all(), (lower != upper).all()
    lower, upper = fill_invalid(jnp.stack(conditions).all(), (lower, upper))
    return TruncatedGaussian(gaussian, lower, upper, matrix), conditions
