"""The multivariate Student-t distribution, a proposal with heavy tails."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betaln

from jaxsample.core.pytree import format_tree, pytree_dataclass
from jaxsample.core.validation import NumericInput, as_points, as_shape
from jaxsample.distributions.gaussian import Gaussian
from jaxsample.numerics.reductions import apply_matrix
from jaxsample.random.gamma_sampling import standard_gamma
from jaxsample.random.streams import as_key, make_stream
from jaxsample.random.transforms import standard_normal
from jaxsample.tracing.compilation import jit_entry_point


@pytree_dataclass
class StudentT:
    """The multivariate Student-t distribution, which `js.rejection.fit_envelope` returns.

    It is a Gaussian whose offsets from its mean are divided by √(χ²(ν) / ν). In d dimensions,

        p(x) ∝ (1 + (x − μ)ᵀ Σ⁻¹ (x − μ) / ν)^(−(ν + d) / 2).

    Attributes:
        gaussian: Its mean is the location μ, and its covariance is the scale matrix Σ.
        degrees_of_freedom: ν.

    Examples:
        >>> from jaxsample.distributions.student_t import StudentT
        >>> cauchy = StudentT(js.Gaussian.from_covariance(0, 1), jnp.array(1.0))
        >>> cauchy.sample(key, 5).shape
        (5,)
        >>> round(float(cauchy.log_prob(0.0)), 2)  # -log(π)
        -1.14
    """

    gaussian: Gaussian
    degrees_of_freedom: Array

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draw independent points.

        Args:
            key: A JAX PRNG key.
            shape: The batch shape.

        Returns:
            An array with shape `(*shape, *gaussian.mean.shape)`.
        """
        return _sample(as_key(key), self, shape=as_shape(shape))

    def log_prob(self, x: NumericInput) -> Array:
        """Evaluate the normalized log density.

        Args:
            x: A point, or points along leading batch axes.

        Returns:
            log p(x), with the batch shape.
        """
        return _compute_log_prob(self, as_points(x, self.gaussian.mean.shape))

    def __repr__(self) -> str:
        location = format_tree(self.gaussian.mean)
        return f"StudentT(location={location}, degrees_of_freedom={self.degrees_of_freedom})"


def compute_unnormalized_log_prob(whitened: Array, degrees_of_freedom: Array) -> Array:
    """Return the log density at each whitened point, minus the log density at 0."""
    power = (degrees_of_freedom + whitened.shape[-1]) / 2
    return -power * jnp.log1p((whitened**2).sum(axis=-1) / degrees_of_freedom)


@jit_entry_point
def _sample(key: Array, student: StudentT, *, shape: tuple[int, ...]) -> Array:
    stream, mean = make_stream(key), student.gaussian.mean
    gamma_shape = student.degrees_of_freedom / 2
    normals = standard_normal(stream.fold_in(0), (*shape, mean.size), mean.dtype)
    scale_factors = jnp.sqrt(gamma_shape / standard_gamma(stream.fold_in(1), shape, gamma_shape))
    offsets = apply_matrix(student.gaussian.scale, normals) * scale_factors[..., None]
    return mean + offsets.reshape((*shape, *mean.shape))


@jit_entry_point
def _compute_log_prob(student: StudentT, points: Array) -> Array:
    gaussian, degrees_of_freedom = student.gaussian, student.degrees_of_freedom
    half_size = gaussian.mean.size / 2
    # A difference of two log-gammas would cancel if `degrees_of_freedom` is large.
    log_gamma_ratio = math.lgamma(half_size) - betaln(degrees_of_freedom / 2, half_size)
    log_volume = (
        half_size * jnp.log(math.pi * degrees_of_freedom)
        - jnp.log(jnp.diag(gaussian.whitener)).sum()
    )
    log_prob_at_mode = log_gamma_ratio - log_volume
    return log_prob_at_mode + compute_unnormalized_log_prob(
        gaussian.whiten(points), degrees_of_freedom
    )
