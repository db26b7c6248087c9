"""The Gaussian distribution in any dimension."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.errors import check_condition, fill_invalid
from jaxsample.core.pytree import format_tree, pytree_dataclass, require_factory_methods
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import NumericInput, as_array, as_floats, as_points, as_shape
from jaxsample.distributions.gaussian_sweep import build_gaussian_sweep
from jaxsample.distributions.truncated_gaussian import TruncatedGaussian, truncate_gaussian
from jaxsample.kernel import Kernel
from jaxsample.models.split_sums import format_resolution_failure, has_sufficient_resolution
from jaxsample.numerics import triangular
from jaxsample.numerics.reductions import apply_matrix
from jaxsample.random.streams import as_key, make_stream
from jaxsample.random.transforms import standard_normal
from jaxsample.tracing.compilation import jit_entry_point


@require_factory_methods
@pytree_dataclass
class Gaussian:
    """The Gaussian distribution. Build it with `from_precision` or `from_covariance`.

    With mean μ and precision Q,

        p(x) = √det(Q / 2π) · exp(−½ (x − μ)ᵀ Q (x − μ)).

    With a matrix, points are vectors, and a scalar mean is broadcast. With two scalars, points are
    scalars.

    Attributes:
        mean: μ.
        precision: Q.
        covariance: Q⁻¹.
        scale: A triangular matrix L with L Lᵀ = Q⁻¹.
        whitener: L⁻¹.

    Examples:
        >>> gaussian = js.Gaussian.from_precision(0, [[2, -1, 0], [-1, 2, -1], [0, -1, 2]])
        >>> points = gaussian.sample(key, (10,))
        >>> points.shape, gaussian.log_prob(points).shape, gaussian.whiten(points).shape
        ((10, 3), (10,), (10, 3))
        >>> conditional = gaussian.conditional(1, [1, 0, 3])
        >>> float(conditional.mean), float(conditional.precision)
        (2.0, 2.0)
        >>> float(js.Gaussian.from_covariance(0, 4).precision)
        0.25
    """

    mean: Array
    precision: Array
    covariance: Array
    scale: Array
    whitener: Array

    @staticmethod
    def from_precision(mean: NumericInput, precision: NumericInput) -> Gaussian:
        """Build the Gaussian with density ∝ exp(−½ (x − mean)ᵀ precision (x − mean)).

        Args:
            mean: A vector, or a scalar for all coordinates.
            precision: A symmetric positive definite matrix, or a positive scalar.

        Returns:
            The distribution.

        Raises:
            SamplingError: An argument is not finite, or `precision` is not symmetric positive
                definite to the precision of its dtype. Under `jit`, every field is NaN instead.
        """
        return _build_gaussian(mean, precision, "precision")

    @staticmethod
    def from_covariance(mean: NumericInput, covariance: NumericInput) -> Gaussian:
        """Build the Gaussian N(mean, covariance).

        Args:
            mean: A vector, or a scalar for all coordinates.
            covariance: A symmetric positive definite matrix, or a positive scalar variance.

        Returns:
            The distribution.

        Raises:
            SamplingError: An argument is not finite, or `covariance` is not symmetric positive
                definite to the precision of its dtype. Under `jit`, every field is NaN instead.
        """
        return _build_gaussian(mean, covariance, "covariance")

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draw independent points.

        Args:
            key: A JAX PRNG key.
            shape: The batch shape.

        Returns:
            An array with shape `(*shape, *mean.shape)`.

        Raises:
            SamplingError: The spacing of floats at the mean is too large for the standard
                deviations. Under `jit`, the result is NaN instead.
        """
        draws, is_resolved = _sample(as_key(key), self, shape=as_shape(shape))
        self._check_resolution(is_resolved)
        return draws

    def log_prob(self, x: NumericInput) -> Array:
        """Evaluate the normalized log density.

        Args:
            x: A point, or points along leading batch axes.

        Returns:
            log p(x), with the batch shape.

        Raises:
            SamplingError: As for `sample`.
        """
        log_prob, is_resolved = _compute_log_prob(self, as_points(x, self.mean.shape))
        self._check_resolution(is_resolved)
        return log_prob

    def whiten(self, x: NumericInput) -> Array:
        """Transform points to standard normal coordinates, z = L⁻¹ (x − μ).

        Args:
            x: A point, or points along leading batch axes.

        Returns:
            The vector z of each point, along the last axis.
        """
        offsets = as_points(x, self.mean.shape) - self.mean
        return apply_matrix(self.whitener, offsets if self.mean.ndim else offsets[..., None])

    def conditional(self, i: Any, x: NumericInput) -> Gaussian:
        """Condition the coordinates `i` on the remaining coordinates r of a point.

        Args:
            i: A coordinate index, or a list of distinct indices.
            x: One point. Its values at `i` are ignored.

        Returns:
            The Gaussian with precision Qᵢᵢ and mean μᵢ − Qᵢᵢ⁻¹ Qᵢᵣ (xᵣ − μᵣ).

        Raises:
            SamplingError: An index is repeated or out of range. Under `jit`, the result is NaN
                instead.
        """
        index, point = as_array(i, "i"), as_floats(x, "x")
        if point.shape != self.mean.shape:
            raise ValueError(
                f"x must be one point with shape {self.mean.shape}, but has shape {point.shape}. "
                "Use jax.vmap for a batch."
            )
        if index.ndim > 1 or not jnp.issubdtype(index.dtype, jnp.integer):
            raise TypeError(
                f"i must be an integer or a list of integers, but got {format_tree(index)}."
            )
        mean, precision, is_valid = _compute_conditional(self, index, point)
        check_condition(
            is_valid, lambda: f"i must be distinct coordinates below {point.size}, but got {i}."
        )
        return Gaussian.from_precision(mean, precision)

    def gibbs(self, blocks: Sequence[Any] | None = None) -> Kernel:
        """Build the kernel that draws each coordinate or block from its `conditional`, in order.

        Without a start, chains begin at exact draws. The draws are differentiable with respect to
        the mean and the matrix.

        Args:
            blocks: A partition of the coordinates, such as `[[0, 2], [1]]`. By default, each
                coordinate is a block.

        Returns:
            A kernel for `js.sample`.

        Raises:
            ValueError: `blocks` does not list every coordinate exactly once.

        Examples:
            >>> kernel = js.Gaussian.from_covariance(0, np.eye(3)).gibbs(blocks=[[0, 2], [1]])
            >>> js.sample(key, kernel, num_chains=4, num_draws=1).draws.shape
            (4, 1, 3)
        """
        return build_gaussian_sweep(self, blocks=_as_partition(blocks, self.mean.size))

    def truncated(
        self,
        lower: NumericInput = -math.inf,
        upper: NumericInput = math.inf,
        matrix: NumericInput | None = None,
    ) -> TruncatedGaussian:
        """Restrict this Gaussian to lower ≤ matrix @ x ≤ upper.

        Args:
            lower: The lower bound of each constraint, or a scalar for all. May be -inf.
            upper: The upper bound of each constraint, or a scalar for all. May be +inf.
            matrix: One row for each constraint. By default the identity, which gives a box.

        Returns:
            A distribution with a `gibbs()` method. It has no `sample` or `log_prob`.

        Raises:
            SamplingError: A bound is NaN, `lower` is not below `upper` in the dtype, or `matrix`
                is not finite. Under `jit`, the bounds are NaN instead, and the chains fail.

        Examples:
            >>> gaussian = js.Gaussian.from_covariance(0, np.eye(3))
            >>> gaussian.truncated(lower=0, matrix=[[-1, 1, 0], [0, -1, 1]]).lower.shape
            (2,)
        """
        return truncate_gaussian(self, lower, upper, matrix)

    @property
    def _conditional_sds(self) -> Array:
        """Each coordinate's standard deviation given the others."""
        return jnp.diag(jnp.atleast_2d(self.precision)) ** -0.5

    def _sample_unchecked(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """Return draws without the resolution check, for kernels that report it in their status."""
        normals = standard_normal(make_stream(key), (*shape, self.mean.size), self.mean.dtype)
        return self.mean + apply_matrix(self.scale, normals).reshape(*shape, *self.mean.shape)

    def _is_resolved(self) -> Array:
        """Return, for each coordinate, whether floats near its mean resolve its conditional sd."""
        return has_sufficient_resolution(self.mean, self._conditional_sds.reshape(self.mean.shape))

    def _check_resolution(self, is_resolved: Array) -> None:
        cause = format_resolution_failure("mean", self.mean.dtype)
        check_condition(is_resolved, f"The Gaussian's mean holds {{value}}: {cause}.", self.mean)

    def _temper(self, beta: Array) -> Gaussian:
        """Return the Gaussian with density ∝ p(x) ** beta."""
        powers = 0, 1, -1, -0.5, 0.5
        fields = self.mean, self.precision, self.covariance, self.scale, self.whitener
        beta = beta.astype(self.mean.dtype)
        return Gaussian(*(field * beta**power for field, power in zip(fields, powers, strict=True)))

    def __repr__(self) -> str:
        return f"Gaussian(mean={format_tree(self.mean)}, covariance={format_tree(self.covariance)})"


def _build_gaussian(mean: NumericInput, matrix: NumericInput, matrix_name: str) -> Gaussian:
    mean, matrix = as_floats(mean, "mean"), as_floats(matrix, matrix_name)
    if matrix.shape != matrix.shape[:1] * 2 or matrix.size == 0:
        raise ValueError(
            f"{matrix_name} must be a square matrix or a scalar, but has shape {matrix.shape}. "
            "For independent coordinates, pass jnp.diag(values)."
        )
    if mean.shape not in ((), matrix.shape[:1]):
        raise ValueError(
            f"mean has shape {mean.shape}, but {matrix_name} has shape {matrix.shape}. Pass a "
            "scalar mean, or one entry for each row."
        )
    gaussian, conditions = _factorize_matrix(mean, matrix, matrix_name=matrix_name)
    requirement = f"{matrix_name} must be symmetric positive definite"
    messages = (
        "mean must be finite, but contains NaN or infinity.",
        f"{matrix_name} must be finite, but contains NaN or infinity.",
        f"{requirement}, but is not symmetric.",
        f"{requirement}, but is not positive definite.",
        f"{requirement}, but is singular to the precision of {gaussian.mean.dtype}. Add a small "
        "constant to its diagonal, or enable jax_enable_x64.",
    )
    for is_valid, message in zip(conditions, messages, strict=True):
        check_condition(is_valid, message)
    return gaussian


@jit_entry_point
def _factorize_matrix(
    mean: Array, matrix: Array, *, matrix_name: str
) -> tuple[Gaussian, tuple[Array, ...]]:
    """Return the Gaussian, and the conditions in the order of `_build_gaussian`'s messages."""
    dtype, shape = jnp.result_type(mean, matrix), matrix.shape
    square = jnp.atleast_2d(matrix).astype(dtype)
    diagonal_roots = jnp.sqrt(jnp.abs(jnp.diag(square)))
    entry_scales = diagonal_roots[:, None] * diagonal_roots
    is_mean_finite, is_finite = jnp.isfinite(mean).all(), jnp.isfinite(square).all()
    is_symmetric = triangular.is_symmetric(jnp.atleast_2d(matrix))

    square = square / 2 + square.T / 2
    factor = jnp.linalg.cholesky(square)
    inverse_factor = triangular.invert_lower_triangular(factor)
    inverse = inverse_factor.T @ inverse_factor
    is_definite = (jnp.diag(factor) > 0).all()
    # With rounding, Cholesky succeeds on some singular matrices. Their scaled inverse is large.
    is_nonsingular = jnp.linalg.norm(inverse * entry_scales) < 1 / (8 * jnp.finfo(dtype).eps)

    mean = jnp.broadcast_to(mean.astype(dtype), shape[:1])
    matrix, inverse = square.reshape(shape), inverse.reshape(shape)
    if matrix_name == "precision":
        gaussian = Gaussian(mean, matrix, inverse, scale=inverse_factor.T, whitener=factor.T)
    else:
        gaussian = Gaussian(mean, inverse, matrix, scale=factor, whitener=inverse_factor)
    is_valid = is_mean_finite & is_finite & is_symmetric & is_definite & is_nonsingular
    conditions = is_mean_finite, is_finite, is_symmetric, is_definite, is_nonsingular
    return fill_invalid(is_valid, gaussian), conditions


@jit_entry_point
def _sample(key: Array, gaussian: Gaussian, *, shape: tuple[int, ...]) -> tuple[Array, Array]:
    is_resolved = gaussian._is_resolved()
    checked = dataclasses.replace(gaussian, mean=fill_invalid(is_resolved.all(), gaussian.mean))
    return checked._sample_unchecked(key, shape), is_resolved


@jit_entry_point
def _compute_log_prob(gaussian: Gaussian, points: Array) -> tuple[Array, Array]:
    is_resolved = gaussian._is_resolved()
    log_prob_at_mean = jnp.log(jnp.diag(gaussian.whitener) / math.sqrt(2 * math.pi)).sum()
    squared_distances = (gaussian.whiten(points) ** 2).sum(axis=-1)
    return fill_invalid(is_resolved.all(), log_prob_at_mean) - 0.5 * squared_distances, is_resolved


@jit_entry_point
def _compute_conditional(
    gaussian: Gaussian, index: Array, point: Array
) -> tuple[Array, Array, Array]:
    """Return the conditional mean and precision, and whether `index` is valid."""
    size = point.size
    indices = jnp.atleast_1d(jnp.where(index < 0, index + size, index))
    index_counts = (indices[:, None] == jnp.arange(size)).sum(axis=0)
    is_valid = (index_counts == 1).sum() == len(indices)

    mean = gaussian.mean.reshape(size)
    rows = gaussian.precision.reshape(size, size)[indices]
    precision = rows[:, indices]
    cross_term = apply_matrix(rows, jnp.where(index_counts > 0, 0, point.reshape(size) - mean))
    new_mean = fill_invalid(is_valid, mean[indices] - jnp.linalg.solve(precision, cross_term))
    return new_mean.reshape(index.shape), precision.reshape(index.shape * 2), is_valid


def _as_partition(blocks: Sequence[Any] | None, size: int) -> tuple[tuple[int, ...], ...]:
    if blocks is None:
        return tuple((coordinate,) for coordinate in range(size))
    if is_traced(blocks):
        raise TypeError("blocks is static, so it cannot be traced. Pass Python integers.")
    partition = tuple(tuple(np.ravel(block).tolist()) for block in blocks)
    coordinates = [coordinate for block in partition for coordinate in block]
    if not all(partition) or sorted(coordinates) != list(range(size)):
        missing = sorted(set(range(size)) - set(coordinates))
        raise ValueError(
            f"blocks must list each coordinate from 0 to {size - 1} exactly once, with no empty "
            f"block, but got {blocks!r:.200}"
            + (f", which lacks {missing!r:.80}." if missing else ".")
        )
    return tuple(tuple(map(int, block)) for block in partition)
