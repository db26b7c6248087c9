"""Gradients of expectations, by the score-function (covariance) identity."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample.core.errors import Result, fill_invalid_with_gradient
from jaxsample.core.pytree import PyTree, count_rows, format_tree
from jaxsample.core.validation import as_arrays, as_floats, as_scalar, check_callable
from jaxsample.rejection import AdaptiveDraws, Draws, Masked
from jaxsample.sampling.run import Run
from jaxsample.tracing.compilation import use_standard_config


def expectation(
    function: Callable[[Any], Any], log_density: Callable[[Any], ArrayLike], draws: Any
) -> PyTree:
    """Compute the mean of `function` over draws, with the score-function derivative.

    For n draws xᵢ from p ∝ exp(`log_density`), f = `function`, and a parameter θ that either
    function reads from its closure, the derivative of the result is

        Σ ∂f(xᵢ)/∂θ / n + Σ (f(xᵢ) − f̄) ∂log p(xᵢ)/∂θ / (n − 1),

    which estimates d/dθ E[f] = E[∂f/∂θ] + Cov[f, ∂log p/∂θ]. Generate the draws with
    `jax.lax.stop_gradient(θ)`. The support of p must not depend on θ.

    Args:
        function: Maps one point to an array or a pytree of arrays.
        log_density: Maps one point to log p, up to a constant that may depend on θ.
        draws: The result of `js.sample` or of a rejection sampler, or points along a first axis.

    Returns:
        The mean, with the structure of the result of `function`. Under a transformation it is NaN
        if the sampler failed.

    Raises:
        TypeError: `function` or `log_density` is not a function of one argument.
        ValueError: There are fewer than two draws, or `draws` is a result batched by `jax.vmap`.
        SamplingError: The sampler that produced `draws` failed.

    Examples:
        >>> @jax.jit
        ... def mean_square(mu):
        ...     draws = jax.lax.stop_gradient(mu) + js.random.normal(key, (10_000,))
        ...     return js.expectation(lambda x: x**2, lambda x: -((x - mu) ** 2) / 2, draws)
        >>> round(float(jax.grad(mean_square)(1.0)))
        2
    """
    check_callable(function, "function", ("x",))
    check_callable(log_density, "log_density", ("x",))
    points, mask, ok = _unpack_draws(draws)
    with use_standard_config():
        # A pathwise derivative of the draws would count the dependence on θ twice.
        points = lax.stop_gradient(points)
        log_densities = jax.vmap(lambda x: as_scalar(log_density(x), "log_density"))(points)
        values = jax.vmap(lambda x: as_arrays(function(x), "function's result"))(points)

        count = mask.sum().astype(log_densities.dtype)
        weights = fill_invalid_with_gradient(ok, mask / count)
        # Equal to `weights`, but with the derivatives of importance weights.
        ratios = weights * jnp.exp(log_densities - lax.stop_gradient(log_densities))
        # Bessel's correction makes the covariance of independent draws unbiased.
        score_weights = (ratios / ratios.sum() - weights / weights.sum()) * (count / (count - 1))

        def compute_mean(leaf: Array) -> Array:
            leaf = as_floats(leaf, "function's result")
            # Subtracting one of the values keeps a large mean from rounding away the covariance.
            shift = lax.stop_gradient(leaf[mask.argmax()])
            return shift + jnp.tensordot(weights + score_weights, leaf - shift, axes=1)

        return jax.tree.map(compute_mean, values)


def _unpack_draws(draws: Any) -> tuple[PyTree, Array, ArrayLike]:
    """Return the points along one axis, the mask of accepted points, and the sampler's `ok`."""
    ok: Any = True
    points, mask = draws, None
    if isinstance(draws, Result):
        ok = draws.check_if_concrete().ok
        if ok.ndim:
            raise ValueError(
                f"draws is a result of jax.vmap, with batch shape {ok.shape}. Call js.expectation "
                "under the same jax.vmap."
            )
    if isinstance(draws, Run):
        points = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), draws._get_draws())
    elif isinstance(draws, Masked):
        # The functions may be NaN at a rejected point, so an accepted point replaces it.
        mask = draws.mask
        rows = jnp.where(mask, jnp.arange(len(mask)), mask.argmax())
        points = jax.tree.map(lambda leaf: leaf[rows], draws.proposals)
    elif isinstance(draws, Draws | AdaptiveDraws):
        points = draws.draws
    points = as_arrays(points, "draws")
    if (count := count_rows(points)) < 2:
        raise ValueError(
            f"draws must hold two or more points along a first axis, but got {format_tree(points)}."
        )
    return points, jnp.ones(count, bool) if mask is None else mask, ok
