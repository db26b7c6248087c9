"""log Z by annealed importance sampling (AIS): Neal (2001), "Annealed importance sampling"."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsample.core.errors import Result, check_condition, fill_invalid
from jaxsample.core.pytree import PyTree, format_array, pytree_dataclass, select_tree
from jaxsample.core.sharding import ChainSharding, to_host
from jaxsample.core.validation import NumericInput, as_count, as_floats, as_scalar
from jaxsample.distributions.gaussian import Gaussian
from jaxsample.distributions.truncated_gaussian import TruncatedGaussian
from jaxsample.models.base import EnergyModel
from jaxsample.models.gaussian_field import GaussianField
from jaxsample.models.model_sweep import find_first_failure
from jaxsample.models.split_sums import UNSPLIT_WEIGHTS_MESSAGE
from jaxsample.numerics.kahan import KahanSum
from jaxsample.random.streams import as_key
from jaxsample.sampling.batching import SweepCounts
from jaxsample.sampling.chunked_execution import Interrupted
from jaxsample.sampling.execution import execute_program
from jaxsample.sampling.program import SamplingProgram
from jaxsample.sampling.run import Run
from jaxsample.sampling.start import State, normalize_start
from jaxsample.temperature.annealing_path import build_path
from jaxsample.temperature.beta_spacing import make_beta_schedule
from jaxsample.temperature.schedule import ScheduledKernel, ScheduledState, remove_accumulator
from jaxsample.tracing.compilation import allow_scalar_transfers, jit_entry_point

_DEFAULT_NUM_CHAINS, _DEFAULT_NUM_STEPS = 1024, 1000
MIN_CHAINS, MAX_STEPS = 16, 2**24
_MAX_ROUNDING_BIAS = 0.25
_SCHEDULE_REQUIREMENT = "betas must start at 0, and be non-decreasing and finite"
_INVALID_SCHEDULE, _INVALID_BASE, _NAN_WEIGHT, _LOW_ESS = range(1, 5)
_LARGE_ENERGY, _LARGE_DENSITY, _LARGE_WEIGHT = range(5, 8)


@pytree_dataclass
class LogPartition(Result):
    """The result of `js.log_partition`, from the importance weights w of n chains.

    Attributes:
        value: The estimate of log Z, log w̄.
        standard_error: sd(w) / (w̄ √n), plus an allowance for rounding.
        ess: The effective sample size of the weights, (Σ w)² / Σ w².
        log_weights: log w of each chain. Each w is an unbiased estimate of Z.
        run: The chains. `run.state.position`, weighted by w, follows the model.
        ok: False if a chain failed or `status` is nonzero.
        status: 0, or the code of the check that the weights failed.

    Examples:
        >>> rbm = js.RBM.from_weights([[0.1], [-0.1]])
        >>> estimate = js.log_partition(key, rbm, num_chains=64, num_steps=20)
        >>> estimate.log_weights.shape, bool(estimate.ess > 32)
        ((64,), True)
    """

    value: Array
    standard_error: Array
    ess: Array
    log_weights: Array
    run: Run
    ok: Array
    status: Array

    def _format_failure(self) -> str:
        if not self.run.ok.all():
            return self.run._format_failure()
        # Under `vmap` the fields have batch axes. Report the first estimate that failed.
        index = np.argmin(jax.device_get(self.ok))
        chain_count = self.log_weights.shape[-1]
        log_weights = np.reshape(to_host(self.log_weights), (-1, chain_count))[index]
        dtype = log_weights.dtype
        messages = {
            _INVALID_SCHEDULE: f"{_SCHEDULE_REQUIREMENT}.",
            _INVALID_BASE: "base_log_partition must be finite, but is NaN or infinite.",
            _NAN_WEIGHT: "A weight is NaN: log_density(x, beta) was NaN or +inf at the next beta.",
            _LARGE_ENERGY: f"In this model, {UNSPLIT_WEIGHTS_MESSAGE}.",
            _LARGE_DENSITY: (
                f"The {dtype} rounding error of log_density biases log Z by over "
                f"{_MAX_ROUNDING_BIAS}. Drop its constant terms, lower num_steps, or turn on "
                "jax_enable_x64."
            ),
            _LARGE_WEIGHT: (
                f"The log weights are too large for {dtype} to resolve their differences. Reduce "
                "beta or the model's largest weights, or turn on jax_enable_x64."
            ),
        }
        if (status := int(np.ravel(self.status)[index])) in messages:
            return messages[status]
        return (
            f"The importance weights have collapsed: their effective sample size is "
            f"{np.nan_to_num(np.ravel(self.ess)[index]):.1f} of {chain_count:,}, and an estimate "
            f"of log Z and its error requires {_compute_min_ess(chain_count):.0f}. The mean log "
            f"weight, {log_weights.mean():.6g}, is an approximate lower bound. Raise num_steps."
        )

    def __repr__(self) -> str:
        names = "value", "standard_error", "ess"
        fields = (f"{name}={format_array(getattr(self, name))}" for name in names)
        return f"LogPartition({', '.join(fields)})"


@allow_scalar_transfers()
def log_partition(
    key: Array,
    model: Any,
    log_density: Callable[[Any, Array], ArrayLike] | None = None,
    *,
    num_chains: int | None = None,
    num_steps: int | None = None,
    betas: NumericInput | None = None,
    clamp: Any = None,
    start: Any = None,
    base_log_partition: NumericInput | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> LogPartition:
    """Estimate log Z = log Σ exp(−β E) by annealed importance sampling.

    Each chain takes one sweep at each β of 0 = β₀ ≤ β₁ ≤ …. If xₖ is its position after the sweep
    at βₖ, and fₖ is exp(−βₖ E) or exp(log_density(·, βₖ)), its importance weight is

        w = Z₀ Πₖ fₖ₊₁(xₖ) / fₖ(xₖ),

    and log Z is estimated by the log of the mean weight.

    Args:
        key: A JAX key.
        model: A discrete built-in model, or a function `make_kernel(beta)` that returns a kernel.
        log_density: With `make_kernel`, the function `log_density(x, beta)`. Z is the sum or the
            integral of its exponential at the last β.
        num_chains: At least 16. The default is 1,024.
        num_steps: The number of sweeps. The default is 1,000. The variance of the estimate falls
            approximately as 1 / `num_steps`.
        betas: `num_steps + 1` non-decreasing values that start at 0. The last replaces the model's
            β. The default ends at the model's β, or at 1 with `make_kernel`.
        clamp: As in `model.gibbs`, for one chain. Z then sums over the states that agree with it,
            so the difference from the unclamped log Z is their log probability.
        start: With `make_kernel`, a function from a key to an exact draw at β = 0, or
            `js.per_chain` of such draws.
        base_log_partition: With `make_kernel`, log Z₀ at β = 0.
        mesh: As in `js.sample`.
        progress: As in `js.sample`.

    Returns:
        A `LogPartition` with `value`, `standard_error`, `ess`, `log_weights` and `run`.

    Raises:
        TypeError: `model` is Gaussian, or an argument is missing or does not apply to it.
        ValueError: A count is out of range, `betas` has the wrong shape, or `clamp` or the model's
            β has a value for each chain.
        SamplingError: `betas` is invalid, a chain failed, the effective sample size is below
            4 + 2 √num_chains, or rounding biases the estimate, as it does in float32 for log
            weights beyond ±2²¹ (excluding a model's offset). Under `jit`, `value` and
            `standard_error` are NaN instead, and `ok` is False.

    Examples:
        >>> rbm = js.RBM.from_weights([[0.1], [-0.1]])
        >>> round(float(js.log_partition(key, rbm, num_chains=64, num_steps=20).value), 1)
        2.1
    """
    key = as_key(key)
    if num_steps is not None:
        num_steps = as_count(num_steps, "num_steps", maximum=MAX_STEPS)
    betas = _make_schedule(model, betas, num_steps)
    sweep: Any
    if isinstance(model, EnergyModel):
        path_arguments = {
            "log_density": log_density,
            "start": start,
            "base_log_partition": base_log_partition,
        }
        if names := [name for name, value in path_arguments.items() if value is not None]:
            raise TypeError(
                f"{names[0]} applies to make_kernel only, but model is the built-in "
                f"{type(model).__name__}. Omit {names[0]}."
            )
        # The precision of the sweep is checked at the largest β.
        sweep = model.gibbs(beta=betas[-1], clamp=clamp)
        if sweep.num_chains:
            raise ValueError(
                f"js.log_partition takes one clamp, but clamp has values for {sweep.num_chains} "
                "chains. Use jax.vmap for several."
            )
        log_constant = _compute_log_constant(model, sweep.conditions.clamp, betas[-1])
        is_precise = _has_precise_energies(sweep.model, betas[-1])
    else:
        sweep = build_path(model, log_density, betas[0])
        if clamp is not None:
            raise TypeError(
                f"clamp applies to built-in models, but model is {model!r:.80}. Clamp inside "
                "make_kernel instead."
            )
        if not (callable(start) or isinstance(start, State)):
            raise TypeError(
                "With make_kernel, start must be a function from a key to an exact draw at "
                f"beta = 0, or js.per_chain of such draws, but got {start!r:.80}."
            )
        if base_log_partition is None:
            raise TypeError(
                "With make_kernel, base_log_partition must be log Z at beta = 0, but got None. It "
                "is 0 if log_density(x, 0) is normalized."
            )
        log_constant = as_scalar(base_log_partition, "base_log_partition")
        is_precise = jnp.array(True)
    if num_chains is None and not isinstance(start, State):
        num_chains = _DEFAULT_NUM_CHAINS
    start, num_chains = normalize_start(start, num_chains, sweep)
    as_count(num_chains, "For a standard error, num_chains", minimum=MIN_CHAINS)
    kernel = AISKernel(sweep, betas)
    sharding = ChainSharding.create(num_chains, mesh, kernel.chains_together)
    program = SamplingProgram(key, kernel, sharding, SweepCounts(len(betas) - 1, 0, 1))
    build_result = functools.partial(_compute_estimate, log_constant, is_precise, betas)
    try:
        return execute_program(program, start, progress, build_result)
    except Interrupted:  # Partial weights estimate Z at an intermediate β.
        raise KeyboardInterrupt from None


class LogWeights(NamedTuple):
    """Each chain's log importance weight, without log Z₀ and the model's offset."""

    log_ratio_sum: KahanSum
    rounding_variance: Array
    """The variance that rounding has added to the sum. It biases log Z by half its value."""


@pytree_dataclass
class AISKernel(ScheduledKernel):
    """The scheduled kernel whose accumulator is `LogWeights`."""

    def init_accumulator(self, sweep_state: PyTree) -> LogWeights:
        log_ratio = self.sweep.compute_log_ratio(sweep_state, self.betas[0], self.betas[0])
        zeros = jnp.zeros_like(log_ratio)
        return LogWeights(KahanSum.zeros_like(zeros), zeros)

    def update_accumulator(self, state: ScheduledState) -> LogWeights:
        sweep_state, sweep_index, (log_ratio_sum, rounding_variance) = state
        beta, next_beta = self.get_beta(sweep_index), self.get_beta(sweep_index + 1)
        log_ratio = self.sweep.compute_log_ratio(sweep_state, beta, next_beta)
        log_ratio = fill_invalid(self.sweep.status(sweep_state) == 0, log_ratio)
        updated = LogWeights(
            log_ratio_sum.add_term(log_ratio),
            rounding_variance + self.sweep.estimate_rounding_variance(sweep_state),
        )
        return select_tree(jnp.isneginf(log_ratio_sum.total), state.accumulator, updated)

    def tuning(self, state: ScheduledState) -> LogWeights:
        return state.accumulator

    def status(self, state: ScheduledState) -> Array:
        # A chain outside the support of the next β has weight 0, so its later failures are ignored.
        has_zero_weight = jnp.isneginf(state.accumulator.log_ratio_sum.total)
        return jnp.where(has_zero_weight, 0, super().status(state))


@jit_entry_point
def _compute_estimate(
    log_constant: Array, is_precise: Array, betas: Array, run: Run
) -> LogPartition:
    (log_ratios, compensation), rounding_variance = run.state.tuning
    max_log_ratio, chain_count = log_ratios.max(), len(log_ratios)
    weights = jnp.exp(log_ratios - max_log_ratio + compensation)
    mean = weights.mean()
    value = log_constant + max_log_ratio + jnp.log(mean)
    ess = weights.sum() ** 2 / (weights**2).sum()
    bias = (weights * rounding_variance).sum() / weights.sum() / 2
    epsilon = jnp.finfo(value.dtype).eps
    rounding_error = epsilon * (abs(log_constant) + abs(max_log_ratio))
    error = jnp.hypot(weights.std(ddof=1) / mean / math.sqrt(chain_count), rounding_error) + bias
    checks = {
        _INVALID_SCHEDULE: _is_valid_schedule(betas),
        _INVALID_BASE: jnp.isfinite(log_constant),
        _NAN_WEIGHT: (log_ratios < jnp.inf).all(),
        _LARGE_ENERGY: is_precise,
        _LARGE_DENSITY: ~(bias > _MAX_ROUNDING_BIAS),
        _LARGE_WEIGHT: epsilon * abs(jnp.nan_to_num(max_log_ratio, neginf=0)) <= _MAX_ROUNDING_BIAS,
        _LOW_ESS: ess >= _compute_min_ess(chain_count),
    }
    status = find_first_failure(checks)
    log_weights = fill_invalid((status == 0) | (status == _LOW_ESS), log_constant + log_ratios)
    ok = run.ok & (status == 0)
    value, error = fill_invalid(ok, (value, error))
    return LogPartition(value, error, ess, log_weights, remove_accumulator(run), ok, status)


def _compute_min_ess(chain_count: int) -> float:
    """Return the ESS below which the sample usually lacks the weights that dominate the mean."""
    return 4 + 2 * math.sqrt(chain_count)


@jit_entry_point
def _compute_log_constant(model: EnergyModel, clamp: Any, beta: Array) -> Array:
    """Return log Z at β = 0, minus `beta` times the energy offset that the weights exclude."""
    log_counts = jnp.log(model._count_allowed_values())
    if clamp is not None:
        log_counts = jnp.where(clamp.mask, 0, log_counts)
    return log_counts.sum() - beta * model._offset


_has_precise_energies = jit_entry_point(EnergyModel._has_precise_energies)


def _is_valid_schedule(betas: Array) -> Array:
    return (betas[0] == 0) & (betas[1:] >= betas[:-1]).all() & (betas[-1] < math.inf)


def _make_schedule(model: Any, betas: NumericInput | None, num_steps: int | None) -> Array:
    """Return `betas` after validation, or else the default schedule for `model`."""
    if isinstance(model, Gaussian | TruncatedGaussian | GaussianField):
        raise TypeError(
            f"The chains start at beta = 0, where a {type(model).__name__} has no distribution. "
            "Pass an Ising, Potts, MRF or RBM model, or make_kernel and log_density."
        )
    if betas is None:
        count = (num_steps or _DEFAULT_NUM_STEPS) + 1
        if not isinstance(model, EnergyModel):
            return as_floats(np.linspace(0, 1, count) ** 3, "betas")
        if model.beta.ndim:
            raise ValueError(
                f"log Z requires one beta, but the model's beta has shape {model.beta.shape}."
            )
        check_condition(
            model.beta < math.inf,
            "log Z requires a finite beta, but the model's beta is {value}.",
            model.beta,
        )
        return make_beta_schedule(model, model.beta, count=count)
    betas = as_floats(betas, "betas")
    if betas.ndim != 1 or len(betas) < 2 or num_steps not in (None, len(betas) - 1):
        raise ValueError(
            f"betas must list num_steps + 1 values, at least 2, but has shape {betas.shape}."
        )
    check_condition(_is_valid_schedule(betas), lambda: f"{_SCHEDULE_REQUIREMENT}, but got {betas}.")
    return betas
