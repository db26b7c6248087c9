"""The public diagnostics: each statistic, mapped over the scalars of a pytree of draws."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.core.errors import Result
from jaxsample.core.pytree import PyTree
from jaxsample.core.sharding import clear_context_mesh, to_host
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import as_array, as_count, is_number_list
from jaxsample.diagnostics.estimators import MIN_DRAWS, ScalarDraws
from jaxsample.tracing.compilation import jit_entry_point

# Scalars are processed in batches, so that memory does not grow with their count.
_MAX_BATCH_DRAWS = 2**20
_MAX_TRANSFER_BYTES = 2**28


def rhat(draws: PyTree) -> PyTree:
    """Compute the rank-normalized split R-hat (Vehtari et al., 2021).

    Each chain is split in two, so one chain suffices. For split chains of n draws, let W be the
    mean of their variances, B the variance of their means, and V = B + W (n − 1) / n. Then

        R-hat = √(V / W).

    The result is the larger of R-hat for the normal scores of x and of |x − median|. The normal
    score of one of N draws is Φ⁻¹((rank − ⅜) / (N + ¼)). Above 1.01, the chains have not mixed.

    Args:
        draws: An array shaped (chain, draw, ...), or a pytree of such arrays.

    Returns:
        A pytree like `draws`, without the chain and draw axes.

    Raises:
        ValueError: An array has fewer than 2 axes, or fewer than 4 draws in a chain.

    Examples:
        >>> draws = np.random.default_rng(0).normal(size=(4, 500))
        >>> bool(js.diagnostics.rhat(draws) < 1.01)
        True
    """
    return map_over_scalars(ScalarDraws.compute_rhat, draws)


def nested_rhat(draws: PyTree, num_superchains: int) -> PyTree:
    """Compute nested R-hat (Margossian et al., 2024), for many chains of as few as one draw.

    A superchain is a group of consecutive chains that share a start. The superchains' starts must
    be dispersed. Let S be the variance of the superchains' means, W the mean of the chains'
    variances, and C the mean variance of the chains' means within a superchain. Then

        nested R-hat = √(1 + S / (W + C)).

    Args:
        draws: An array shaped (chain, draw, ...), or a pytree of such arrays.
        num_superchains: The number of superchains, at least 2.

    Returns:
        A pytree like `draws`, without the chain and draw axes.

    Raises:
        ValueError: `num_superchains` does not divide the number of chains, or a superchain has
            only one draw.

    Examples:
        >>> draws = np.random.default_rng(0).normal(size=(4, 500))
        >>> bool(js.diagnostics.nested_rhat(draws, num_superchains=2) < 1.01)
        True
    """
    num_superchains = as_count(num_superchains, "num_superchains", minimum=2)
    return map_over_scalars(_compute_nested_rhat, draws, num_superchains, min_draws=1)


def ess_bulk(draws: PyTree) -> PyTree:
    """Compute the effective sample size of the split chains' normal scores.

    With N draws, W and V as in `rhat`, and cₜ as in `autocorrelation`,

        ESS = N / (2 Σₖ Pₖ − 1),    Pₖ = ρ₂ₖ + ρ₂ₖ₊₁,    ρ₀ = 1,    ρₜ = 1 − (W − cₜ) / V.

    The Pₖ form Geyer's initial monotone sequence: they are made non-increasing, and end before the
    first that is not positive. That pair's even term is added to the denominator if it is
    positive. The result is at most N log₁₀ N.

    Args:
        draws: An array shaped (chain, draw, ...), or a pytree of such arrays.

    Returns:
        A pytree like `draws`, without the chain and draw axes.

    Raises:
        ValueError: An array has fewer than 2 axes, or fewer than 4 draws in a chain.

    Examples:
        >>> draws = np.random.default_rng(0).normal(size=(4, 500))
        >>> bool(js.diagnostics.ess_bulk(draws) > 1000)
        True
    """
    return map_over_scalars(ScalarDraws.compute_ess_bulk, draws)


def ess_tail(draws: PyTree) -> PyTree:
    """Compute the smaller of the effective sample sizes of the 5% and 95% quantiles.

    Each is the ESS of `ess_bulk`, applied to the split indicators [x ≤ quantile] instead of the
    normal scores.

    Args:
        draws: An array shaped (chain, draw, ...), or a pytree of such arrays.

    Returns:
        A pytree like `draws`, without the chain and draw axes.

    Raises:
        ValueError: An array has fewer than 2 axes, or fewer than 4 draws in a chain.

    Examples:
        >>> draws = np.random.default_rng(0).normal(size=(4, 500))
        >>> bool(js.diagnostics.ess_tail(draws) > 1000)
        True
    """
    return map_over_scalars(ScalarDraws.compute_ess_tail, draws)


def mcse(draws: PyTree) -> PyTree:
    """Compute the Monte Carlo standard error of the mean, sd / √ESS.

    The ESS is that of `ess_bulk`, applied to the split draws instead of their normal scores.

    Args:
        draws: An array shaped (chain, draw, ...), or a pytree of such arrays.

    Returns:
        A pytree like `draws`, without the chain and draw axes.

    Raises:
        ValueError: An array has fewer than 2 axes, or fewer than 4 draws in a chain.

    Examples:
        >>> draws = np.random.default_rng(0).normal(size=(4, 500))
        >>> bool(abs(draws.mean()) < 5 * js.diagnostics.mcse(draws))
        True
    """
    return map_over_scalars(ScalarDraws.compute_mcse, draws)


def autocorrelation(draws: PyTree, max_lag: int | None = None) -> PyTree:
    """Compute the autocorrelation within chains, cₜ / c₀.

    cₜ is the mean over chains of Σᵢ (xᵢ − x̄)(xᵢ₊ₜ − x̄) / n, where x̄ is the mean of that chain's n
    draws.

    Args:
        draws: An array shaped (chain, draw, ...), or a pytree of such arrays.
        max_lag: The largest lag. The default is n − 1.

    Returns:
        A pytree like `draws`, with an axis of lags from 0 in place of the chain and draw axes.

    Raises:
        ValueError: An array has fewer than 2 axes, or n is below 2 or at most `max_lag`.

    Examples:
        >>> draws = np.random.default_rng(0).normal(size=(4, 500))
        >>> bool(abs(js.diagnostics.autocorrelation(draws, max_lag=1)[1]) < 0.1)
        True
    """
    stop = None if max_lag is None else as_count(max_lag, "max_lag", minimum=0) + 1
    return map_over_scalars(_compute_autocorrelation, draws, stop, min_draws=max(stop or 0, 2))


@clear_context_mesh()
def map_over_scalars(
    statistic: Callable[..., Any], draws: PyTree, *options: Any, min_draws: int = MIN_DRAWS
) -> PyTree:
    """Apply `statistic(scalar, *options)` to each scalar in (chain, draw, ...) arrays."""
    if isinstance(draws, Result):
        raise TypeError(
            f"draws must be arrays, such as run.draws, but is a {type(draws).__name__}."
        )

    def apply_to_leaf(leaf: Any) -> Any:
        is_large = isinstance(leaf, np.ndarray) and leaf.nbytes > _MAX_TRANSFER_BYTES
        array = leaf if is_large else _convert_draws(leaf)
        if array.ndim < 2 or array.shape[0] < 1 or array.shape[1] < min_draws:
            raise ValueError(
                f"draws must have shape (chain, draw, ...) with at least {min_draws} draws, but "
                f"have shape {array.shape}. For a single chain, pass draws[None]."
            )
        return _apply_in_chunks(apply_statistic, array) if is_large else apply_statistic(array)

    def apply_statistic(array: Array) -> Any:
        if is_traced(array) or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
            return _map_statistic(array, statistic=statistic, options=options)
        # 64-bit draws without jax_enable_x64. The result goes to the host, because JAX would
        # narrow it in the caller's next operation. A TPU has no float64 FFT.
        device = "cpu" if jax.default_backend() == "tpu" else jax.config.jax_default_device
        with jax.core.eval_context(), jax.enable_x64(True), jax.default_device(device):
            result = to_host(_map_statistic(array, statistic=statistic, options=options))
        return jax.tree.map(lambda leaf: leaf[()], result)

    return jax.tree.map(apply_to_leaf, draws, is_leaf=is_number_list)


def _convert_draws(draws: Any) -> Array:
    """Return the draws as an array, without narrowing 64-bit values."""
    if isinstance(draws, jax.Array):
        return as_array(draws, "draws")
    with jax.enable_x64(True):
        return as_array(draws, "draws")


def _apply_in_chunks(statistic: Callable[[Array], PyTree], draws: Any) -> PyTree:
    """Apply a statistic to chunks of scalars, since all of them may not fit in device memory."""
    columns = draws.reshape(*draws.shape[:2], -1)
    width = max(_MAX_TRANSFER_BYTES // columns[..., 0].nbytes, 1)
    with jax.core.eval_context():
        chunks = [
            to_host(statistic(_convert_draws(columns[..., start : start + width])))
            for start in range(0, columns.shape[2], width)
        ]
    concatenated = jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=-1), *chunks)
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[:-1] + draws.shape[2:]), concatenated)


@jit_entry_point
def _map_statistic(draws: Array, *, statistic: Callable[..., Any], options: tuple[Any, ...]) -> Any:
    chain_count, length, *shape = draws.shape

    def apply_to_column(column: Array) -> Any:
        return statistic(ScalarDraws(column), *options)

    columns = jnp.moveaxis(draws.reshape(chain_count, length, math.prod(shape)), 2, 0)
    max_batch_size = max(_MAX_BATCH_DRAWS // (chain_count * length), 1)
    # If the batch size divides the column count, `lax.map` compiles the statistic only once.
    sizes = range(min(max_batch_size, len(columns)), 1, -1)
    batch_size = next((size for size in sizes if len(columns) % size == 0), None)
    results = lax.map(apply_to_column, columns, batch_size=batch_size)
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1).reshape((*x.shape[1:], *shape)), results)


def _compute_nested_rhat(scalar: ScalarDraws, num_superchains: int) -> Array:
    return scalar.compute_nested_rhat(num_superchains)


def _compute_autocorrelation(scalar: ScalarDraws, stop: int | None) -> Array:
    return scalar.compute_autocorrelation()[:stop]
