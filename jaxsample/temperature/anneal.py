"""`js.anneal`: simulated annealing by Gibbs sweeps, which tracks each chain's lowest energy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxsample.core.checks import Failure
from jaxsample.core.errors import Result, fill_invalid
from jaxsample.core.pytree import PyTree, format_array, format_tree, pytree_dataclass, select_tree
from jaxsample.core.sharding import ChainSharding
from jaxsample.core.validation import NumericInput, as_count
from jaxsample.models.arguments import as_beta
from jaxsample.models.base import EnergyModel
from jaxsample.models.model_sweep import ModelSweep, SweepState, record_failure
from jaxsample.models.split_sums import MAX_ROUNDING_ERROR, UNSPLIT_WEIGHTS_MESSAGE, add_parts
from jaxsample.random.streams import as_key
from jaxsample.sampling.batching import SweepCounts
from jaxsample.sampling.execution import execute_program
from jaxsample.sampling.program import SamplingProgram
from jaxsample.sampling.recording import Record, capture_record
from jaxsample.sampling.run import Run
from jaxsample.sampling.start import normalize_start
from jaxsample.temperature.schedule import ScheduledKernel, ScheduledState, remove_accumulator
from jaxsample.tracing.compilation import allow_scalar_transfers, jit_entry_point

DEFAULT_NUM_SWEEPS = 1000
# β times an energy scale at the three knots of the default schedule. The values were fitted on
# max-cut, spin glass and QUBO instances.
_INITIAL_KNOT, _FREEZING_KNOT, _FINAL_KNOT = 2.0, 14.0, 6.0
# The density of sweeps in log β after the freezing knot, relative to that before it.
_FINAL_SWEEP_DENSITY = 0.3
_TIE_ULPS = 8


@pytree_dataclass
class AnnealingResult(Result):
    """The result of `js.anneal`.

    Attributes:
        best_position: Each chain's position of lowest energy, at its start or after any sweep.
        best_energy: The energy of `best_position`, with shape (chain,).
        betas: The schedule that was used.
        run: The chains. `run.state` is their final state, and `run.draws` has the values of
            `record`.
        ok: False if a chain failed, or if rounding makes `best_energy` tie between chains with
            different energies.

    Examples:
        >>> triangle = js.Ising.from_edges([(0, 1), (1, 2), (2, 0)], couplings=-1)
        >>> result = js.anneal(key, triangle, [0.5, 1, 2, 4])
        >>> result.best_position.shape, result.best_energy.shape
        ((4, 3), (4,))
    """

    best_position: PyTree
    best_energy: Array
    betas: Array
    run: Run
    ok: Array

    def _format_failure(self) -> str:
        if not self.run.ok.all():
            return self.run._format_failure()
        return (
            f"Chains reached different energies that all round to the lowest best_energy in "
            f"{self.best_energy.dtype}. Turn on jax_enable_x64, or give the model an offset that "
            "brings its lowest energy near 0."
        )

    def __repr__(self) -> str:
        position, ok = format_tree(self.best_position), format_array(self.ok)
        return f"AnnealingResult(best_position={position}, ok={ok})"


@allow_scalar_transfers()
def anneal(
    key: Array,
    model: EnergyModel,
    betas: NumericInput | None = None,
    *,
    num_chains: int | None = None,
    num_sweeps: int | None = None,
    start: Any = None,
    clamp: Any = None,
    record: Record | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> AnnealingResult:
    """Minimize a model's energy by simulated annealing.

    xₜ is one Gibbs sweep of xₜ₋₁ at βₜ. Each chain reports minₜ E(xₜ), the start included, and the
    position that attains it.

    Args:
        key: A JAX key.
        model: A built-in model with an energy. Its `beta` is ignored.
        betas: The schedule, with shape (sweep,) or (sweep, chain). The default is computed from
            the weights of a discrete model.
        num_chains: The default is the number of chains in the other arguments, or else 4.
        num_sweeps: The length of the default schedule. The default is 1,000.
        start: As in `js.sample`. The default is random.
        clamp: As in `model.gibbs`.
        record: As in `js.sample`. It is stored after every sweep, in `result.run.draws`. By
            default nothing is stored.
        mesh: As in `js.sample`.
        progress: As in `js.sample`.

    Returns:
        An `AnnealingResult` with `best_energy`, `best_position`, `betas` and `run`.

    Raises:
        TypeError: `model` is not a built-in model.
        ValueError: `num_sweeps` contradicts `betas`.
        SamplingError: A β is NaN or negative, a chain failed, or rounding hides differences
            between energies. Under `jit`, `best_energy` is NaN instead and `ok` is False.
        Interrupted: After Ctrl-C. Its `result` has the best positions so far.

    Examples:
        >>> triangle = js.Ising.from_edges([(0, 1), (1, 2), (2, 0)], couplings=-1)
        >>> float(js.anneal(key, triangle, [0.5, 1, 2, 4]).best_energy.min())
        -1.0
    """
    key = as_key(key)
    if not isinstance(model, EnergyModel):
        raise TypeError(f"model must be a model such as js.Ising, but got {model!r:.80}.")
    num_sweeps = None if num_sweeps is None else as_count(num_sweeps, "num_sweeps")
    if betas is None:
        betas = make_annealing_schedule(model, num_sweeps=num_sweeps or DEFAULT_NUM_SWEEPS)
    betas = as_beta(betas, "betas", axes=("sweep",))
    if num_sweeps not in (None, len(betas)):
        raise ValueError(f"num_sweeps is {num_sweeps}, but betas has {len(betas)} sweeps.")
    sweep = model.gibbs(beta=betas[0], clamp=clamp)
    start, num_chains = normalize_start(start, num_chains, sweep)
    kernel = AnnealingKernel(sweep, betas)
    counts = SweepCounts(0, 1, len(betas)) if record is None else SweepCounts(0, len(betas), 1)
    sharding = ChainSharding.create(num_chains, mesh, kernel.chains_together)

    def build_result(run: Run) -> AnnealingResult:
        (position, energy, energy_parts), ok = run.state.tuning, run.ok
        if len(energy_parts) > 1:
            position, energy, ok = _check_ranking(position, energy, energy_parts, ok)
        return AnnealingResult(position, energy, jnp.asarray(betas), remove_accumulator(run), ok)

    program = SamplingProgram(key, kernel, sharding, counts, capture_record(record))
    return execute_program(program, start, progress, build_result)


@jit_entry_point
def make_annealing_schedule(model: EnergyModel, *, num_sweeps: int) -> Array:
    """Return piecewise geometric βs that concentrate on the freezing range and end at β = ∞."""
    site_scales, weight_scales = model._compute_energy_scales()

    def compute_quantile(scales: Array, fraction: float) -> Array:
        significant_scales = jnp.where(scales > 1e-6 * scales.max(), scales, jnp.nan)
        return jnp.nan_to_num(jnp.nanquantile(significant_scales, fraction), nan=1.0)

    # Most models freeze at the scale of their typical local field. The range of log β that only
    # resolves smaller weights gets fewer sweeps.
    initial = jnp.log(_INITIAL_KNOT / compute_quantile(site_scales, 0.9))
    freezing = jnp.log(_FREEZING_KNOT / compute_quantile(site_scales, 0.1))
    final = jnp.maximum(jnp.log(_FINAL_KNOT / compute_quantile(weight_scales, 0.05)), freezing)
    durations = [0, freezing - initial, _FINAL_SWEEP_DENSITY * (final - freezing) + 1e-3]
    knot_times = jnp.cumsum(jnp.array(durations))
    times = jnp.linspace(0, knot_times[-1], num_sweeps)
    betas = jnp.exp(jnp.interp(times, knot_times, jnp.array([initial, freezing, final])))
    return betas.at[-1 - num_sweeps // 100 :].set(jnp.inf)


@jit_entry_point
def _check_ranking(
    position: PyTree, energy: Array, energy_parts: tuple[Array, ...], ok: Array
) -> tuple[PyTree, Array, Array]:
    """Fail unless the chains that tie for the lowest `energy` also tie before it is rounded."""
    index = jnp.where(jnp.isnan(energy), jnp.inf, energy).argmin()
    differences = add_parts(part - part[index] for part in energy_parts)
    is_ranked = ~((energy == energy[index]) & (abs(differences) > MAX_ROUNDING_ERROR)).any()
    return fill_invalid(is_ranked, position), fill_invalid(is_ranked, energy), ok & is_ranked


class BestState(NamedTuple):
    """Each chain's state of lowest energy so far, in the layout of the sweep."""

    values: PyTree
    energy_parts: tuple[Array, ...]


@pytree_dataclass
class AnnealingKernel(ScheduledKernel):
    """The scheduled kernel whose accumulator is a `BestState`."""

    sweep: ModelSweep

    def init(self, positions: PyTree) -> ScheduledState:
        state, is_precise = super().init(positions), self.sweep.model._has_precise_energies(1)
        status = record_failure(state.sweep_state.status, is_precise, len(self.failures))
        return state._replace(sweep_state=state.sweep_state._replace(status=status))

    @property
    def failures(self) -> tuple[str, ...]:
        return *self.sweep.failures, UNSPLIT_WEIGHTS_MESSAGE

    def get_failure(self, state: ScheduledState) -> Failure:
        return Failure(self.failures, self.status(state))

    def init_accumulator(self, sweep_state: SweepState) -> BestState:
        energy_parts = self.sweep.compute_energy_parts(sweep_state, self.sweep.model)
        return BestState(sweep_state.values, energy_parts)

    def update_accumulator(self, state: ScheduledState) -> BestState:
        current, best = self.init_accumulator(state.sweep_state), state.accumulator
        change = add_parts(jax.tree.map(jnp.subtract, current.energy_parts, best.energy_parts))
        is_lower = change < 0
        if self.sweep.model.values is None:
            # Rounding makes a quadratic energy constant near its minimum. In a tie, prefer the
            # later state, whose β is larger.
            is_lower = change <= _TIE_ULPS * jnp.finfo(change.dtype).eps * abs(best.energy_parts[0])
        values = self.sweep.select_chains(is_lower, current.values, best.values)
        return BestState(values, select_tree(is_lower, current.energy_parts, best.energy_parts))

    def tuning(self, state: ScheduledState) -> tuple[PyTree, Array, tuple[Array, ...]]:
        values, energy_parts = state.accumulator
        position = self.sweep.position(state.sweep_state._replace(values=values))
        energy = self.sweep.model._add_energy_parts(energy_parts)
        return fill_invalid(self.status(state) == 0, (position, energy, energy_parts))
