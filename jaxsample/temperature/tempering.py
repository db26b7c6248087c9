"""Parallel tempering with deterministic even-odd swaps.

Syed, Bouchard-Côté, Deligiannidis and Doucet (2022), "Non-reversible parallel tempering".
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsample.core.checks import Check, Failure
from jaxsample.core.errors import check_condition
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import (
    PyTree,
    derived,
    get_tree_signature,
    option,
    pytree_dataclass,
    select_tree,
)
from jaxsample.core.sharding import ChainSharding, to_host
from jaxsample.core.validation import NumericInput, as_count, as_floats
from jaxsample.distributions.gaussian import Gaussian
from jaxsample.distributions.truncated_gaussian import TruncatedGaussian
from jaxsample.gibbs_sampling.block_statistics import (
    format_divergence_warnings,
    get_divergence_count,
)
from jaxsample.kernel import Kernel, KernelStatistics, apply_record_function
from jaxsample.models.base import EnergyModel
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import exponential_quantile
from jaxsample.temperature.annealing_path import build_path
from jaxsample.temperature.beta_spacing import make_beta_schedule
from jaxsample.temperature.ladder import Ladder
from jaxsample.temperature.replicas import (
    ModelReplicas,
    PathReplicas,
    Replicas,
    swap_adjacent_replicas,
)
from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.fma_barrier import disable_fma_contraction

MAX_REPLICAS = 2**12
_DEFAULT_CONTINUOUS_REPLICAS, _MAX_DEFAULT_REPLICAS = 16, 256
# The smallest β of a continuous model's default ladder, as a fraction of the largest.
_MIN_BETA_FRACTION = 0.01
# The phases of a round trip from the coldest β to the hottest and back.
_NOT_STARTED, _HEATING, _COOLING = range(3)

_BETA_REQUIREMENT = "must be finite, and zero or more"
_INVALID_LADDER_MESSAGE = f"the ladder is not valid: each beta {_BETA_REQUIREMENT}"
_INVALID_SWAP_MESSAGE = "the log density of a replica at an adjacent beta was NaN or +inf"


def tempering(
    model: Any,
    log_density: Callable[[Any, Array], ArrayLike] | None = None,
    *,
    betas: NumericInput | None = None,
    num_replicas: int | None = None,
    tune: bool = True,
    clamp: Any = None,
    record_all: bool = False,
) -> Kernel:
    """Build a parallel tempering kernel.

    Each chain has a replica xₖ at each βₖ of a ladder. After every sweep, the even or the odd
    adjacent pairs, alternately, swap positions with probability

        min(1, pₖ(xₖ₊₁) pₖ₊₁(xₖ) / (pₖ(xₖ) pₖ₊₁(xₖ₊₁))).

    pₖ is proportional to exp(−βₖ E) for a model, to a Gaussian's density to the power βₖ, or to
    exp(log_density(x, βₖ)). A chain's position is that of its coldest replica.

    Args:
        model: A built-in model, a Gaussian, or a function `make_kernel(beta)` that returns a
            kernel. β is traced.
        log_density: With `make_kernel`, the function `log_density(x, beta)` of the distribution
            that the kernel samples, up to a constant that may depend on β.
        betas: The initial ladder, in any order. Its largest β replaces the model's. The default
            for a discrete model goes from the model's β down to 0. Any other default goes from
            the model's β, or 1, down to a hundredth of that.
        num_replicas: The length of the default ladder. The default is about 1.3 √num_sites, from
            8 to 256, for a discrete model, and otherwise 16.
        tune: Whether burn-in adapts the interior βs to equalize the swap rates.
        clamp: As in `model.gibbs`.
        record_all: Whether to store every replica, as (chain, draw, replica, ...), coldest first.

    Returns:
        A kernel for `js.sample`. `run.stats` is then a `SwapStatistics`.

    Raises:
        TypeError: `log_density` or `clamp` does not apply to this `model`, or is missing.
        ValueError: The ladder does not have 2 to 4,096 values, `num_replicas` contradicts `betas`,
            or the model has a β for each chain and `betas` is not given.
        SamplingError: A β is negative or not finite, or is 0 for a Gaussian.

    Examples:
        >>> kernel = js.tempering(js.Ising.lattice(4), betas=[1, 0.5, 0])
        >>> js.sample(key, kernel, num_draws=2).draws.shape
        (4, 2, 4)
    """
    is_built_in = isinstance(model, EnergyModel | Gaussian | TruncatedGaussian)
    if is_built_in and log_density is not None:
        raise TypeError(
            f"log_density must be None for a built-in model, but got {log_density!r:.80}. Pass a "
            "ladder by keyword, as betas=…."
        )
    betas = make_ladder(model, betas, num_replicas)
    replicas: Replicas
    if isinstance(model, EnergyModel):
        replicas = ModelReplicas(model.gibbs(beta=betas[0], clamp=clamp), len(betas))
    elif clamp is not None:
        raise TypeError(
            f"clamp applies to models on graphs and RBMs, but model is {model!r:.80}. Clamp inside "
            "make_kernel instead."
        )
    else:
        if is_built_in:
            check_condition(
                betas > 0, "betas must be positive for a Gaussian, but one is {value}.", betas
            )
            log_density = Partial(_compute_gaussian_log_density, model)
            model = Partial(_build_gaussian_kernel, model)
        replicas = PathReplicas(build_path(model, log_density, betas[0]), len(betas))
    return Tempering(replicas, betas, bool(tune), bool(record_all), False, None)


@pytree_dataclass
class SwapStatistics(KernelStatistics):
    """The `run.stats` of `js.tempering`. Counts start at the end of burn-in.

    Attributes:
        betas: The ladder after burn-in, coldest first, with shape (replica,).
        swap_rates: The fraction of accepted swaps between each replica and the next, with shape
            (chain, replica − 1). If they are below about 0.2, add replicas.
        round_trips: How often a replica returned to the coldest β from the hottest, with shape
            (chain,).
        divergences: The number of divergent transitions of the coldest replica, with shape
            (chain,), or None if the kernel has no BlackJAX block.

    Examples:
        >>> kernel = js.tempering(js.Ising.lattice(4), betas=[1, 0.5, 0])
        >>> stats = js.sample(key, kernel, num_draws=2).stats
        >>> stats.swap_rates.shape, stats.round_trips.shape
        ((4, 2), (4,))
    """

    betas: Array
    swap_rates: Array
    round_trips: Array
    divergences: Array | None

    def get_problems(self) -> tuple[str, ...]:
        """Return warnings for divergences, and for fewer than one round trip per chain."""
        problems = format_divergence_warnings("The coldest replica", self.divergences)
        if (mean_round_trips := np.mean(to_host(self.round_trips))) >= 1:
            return problems
        return (
            *problems,
            f"Replicas made only {mean_round_trips:.2g} round trips per chain, so modes may have "
            "the wrong weights. Run longer, or add replicas if run.stats.swap_rates are below 0.2.",
        )

    def get_chain_arrays(self) -> dict[str, tuple[Array, tuple[str, ...]]]:
        """Return the statistics with a first axis of chains, and the names of their other axes."""
        betas = jnp.broadcast_to(self.betas, (len(self.round_trips), len(self.betas)))
        return {
            "ladder": (betas, ("replica",)),
            "swap_rate": (self.swap_rates, ("replica_pair",)),
            "round_trips": (self.round_trips, ()),
        }


class SwapCounters(NamedTuple):
    """The counts of swaps and round trips, and the state that is needed to update them."""

    parity: Array
    """Whether the even (0) or the odd (1) pairs are proposed next."""
    directions: Array
    """(chain, replica): `_NOT_STARTED`, `_HEATING` or `_COOLING`."""
    proposed: Array
    accepted: Array
    round_trips: Array

    def update_counts(self, is_proposed: Array, is_swapped: Array) -> SwapCounters:
        directions = swap_adjacent_replicas(is_swapped, self.directions)
        replica_indices = jnp.arange(len(is_proposed) + 1)
        has_returned = directions[:, 0] == _COOLING
        has_reached_hottest = (replica_indices == len(is_proposed)) & (directions == _HEATING)
        directions = jnp.where(has_reached_hottest, _COOLING, directions)
        return SwapCounters(
            1 - self.parity,
            jnp.where(replica_indices == 0, _HEATING, directions),
            self.proposed + is_proposed,
            self.accepted + is_swapped,
            self.round_trips + has_returned,
        )

    def reset_counts(self) -> SwapCounters:
        return SwapCounters(self.parity, self.directions, *map(jnp.zeros_like, self[2:]))


class TemperingState(NamedTuple):
    replicas: PyTree
    ladder: Ladder
    counters: SwapCounters
    failure: Failure


class TemperingTuning(NamedTuple):
    """What a run needs to continue, apart from the coldest position.

    Every leaf has a first axis of chains, so the last four fields, which are shared, are broadcast.
    """

    positions: PyTree
    replica_tuning: PyTree
    counters: SwapCounters
    """Without `parity` and `proposed`."""
    initial_betas: Array
    ladder: Ladder
    parity: Array
    proposed: Array


@pytree_dataclass
class Tempering(Kernel):
    """The kernel that `js.tempering` returns."""

    replicas: Replicas
    betas: Array
    tunes: bool = option("tunes")
    records_all: bool = option("records_all")
    is_burn_in: bool = derived(is_static=True)
    sharding: ChainSharding | None = derived(is_static=True)

    def find_computed_fields(self) -> tuple[str, ...]:
        """Name `betas` if it is the default ladder, which checkpoints compare with a tolerance."""
        betas, model = np.asarray(to_host(self.betas)), None
        if isinstance(self.replicas, ModelReplicas):
            model = dataclasses.replace(self.replicas.sweep.model, beta=betas[0])
        default_betas = to_host(make_ladder(model, None, len(betas)))
        return ("betas",) if np.array_equal(default_betas, betas) else ()

    @property
    def num_chains(self) -> int | None:
        return self.replicas.sweep.num_chains

    @property
    def chains_together(self) -> int:
        return self.replicas.chains_together

    def on(self, sharding: ChainSharding) -> Kernel:
        sweep = self.replicas.sweep.on(sharding)
        replicas = dataclasses.replace(self.replicas, sweep=sweep)
        return dataclasses.replace(self, replicas=replicas, sharding=sharding)

    def random_start(self, key: Array) -> PyTree:
        return self.replicas.sweep.random_start(key)

    def warming_up(self) -> Kernel:
        sweep = self.replicas.sweep.warming_up()
        replicas = dataclasses.replace(self.replicas, sweep=sweep)
        return dataclasses.replace(self, replicas=replicas, is_burn_in=True)

    def init(self, positions: PyTree) -> TemperingState:
        chain_count, replica_count = len(jax.tree.leaves(positions)[0]), self.replicas.replica_count
        as_count(chain_count * replica_count, "The number of chains times the number of replicas")
        positions = jax.tree.map(lambda x: jnp.repeat(x[:, None], replica_count, axis=1), positions)
        counters = SwapCounters(
            parity=jnp.zeros((), jnp.int32),
            directions=jnp.full((chain_count, replica_count), _NOT_STARTED, jnp.int32),
            proposed=jnp.zeros(replica_count - 1, jnp.int32),
            accepted=jnp.zeros((chain_count, replica_count - 1), jnp.int32),
            round_trips=jnp.zeros(chain_count, jnp.int32),
        )
        failure = Failure.create([_INVALID_LADDER_MESSAGE, _INVALID_SWAP_MESSAGE], (chain_count,))
        return TemperingState(
            self._init_replicas(positions, self.betas),
            Ladder.init_state(self.betas),
            counters,
            failure.update([Check(_INVALID_LADDER_MESSAGE, _is_valid_beta(self.betas).all())]),
        )

    def step(self, stream: Stream, chains: Array, state: TemperingState) -> TemperingState:
        ladder, pair_indices = state.ladder, jnp.arange(self.replicas.replica_count - 1)
        replica_state = self.replicas.step(stream.fold_in(0), chains, state.replicas)
        log_ratios = prevent_cpu_fusion(
            self.replicas.compute_swap_log_ratios(replica_state, ladder.betas)
        )
        words, _ = stream.fold_in(1).for_chain(chains[:, None]).draw_block(pair_indices)
        is_proposed = pair_indices % 2 == state.counters.parity
        is_accepted = log_ratios > -exponential_quantile((words,))
        is_swapped = prevent_cpu_fusion(is_proposed & is_accepted)
        replica_state = self.replicas.swap_replicas(is_swapped, replica_state)
        counters = state.counters.update_counts(is_proposed, is_swapped)
        is_valid = (log_ratios < jnp.inf).all(axis=1)
        failure = state.failure.update([Check(_INVALID_SWAP_MESSAGE, is_valid)])
        if self.is_burn_in:
            counters = counters.reset_counts()
        if self.is_burn_in and self.tunes:
            # The NaN of a failed chain must not propagate to the shared ladder.
            acceptance_probabilities = jnp.exp(jnp.minimum(jnp.nan_to_num(log_ratios), 0))
            sharding = self.sharding or ChainSharding.create(len(chains))
            ladder = ladder.update_state(1 - sharding.all_reduce_mean(acceptance_probabilities))
            is_new_round = ladder.round_sweep_count == 0
            replica_state = lax.cond(
                is_new_round, self.replicas.set_betas, lambda _, x: x, ladder.betas, replica_state
            )
        return TemperingState(replica_state, ladder, counters, failure)

    def position(self, state: TemperingState) -> PyTree:
        return self.replicas.sweep.position(self.replicas.get_coldest_state(state.replicas))

    def recorded(self, function: PartitionedPyTree | None, state: TemperingState) -> PyTree:
        if not self.records_all:
            coldest_state = self.replicas.get_coldest_state(state.replicas)
            return self.replicas.sweep.recorded(function, coldest_state)
        if function and (fast_path := self.replicas.get_record_fast_path(function)):
            return fast_path(state.replicas)
        positions = self.replicas.position(state.replicas)
        return jax.vmap(lambda x: apply_record_function(function, x))(positions)

    def tuning(self, state: TemperingState) -> TemperingTuning:
        counters, chain_count = state.counters, len(state.failure.code)
        shared = self.betas, state.ladder, counters.parity, counters.proposed
        return TemperingTuning(
            self.replicas.position(state.replicas),
            self.replicas.tuning(state.replicas),
            counters._replace(parity=None, proposed=None),  # type: ignore[arg-type]
            *jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (chain_count, *leaf.shape)), shared),
        )

    def with_tuning(self, state: TemperingState, tuning: PyTree) -> TemperingState:
        initial_tuning = self.tuning(state)
        if get_tree_signature(tuning) != get_tree_signature(initial_tuning):
            return state
        is_coldest = jnp.arange(self.replicas.replica_count)[None] == 0
        positions = select_tree(is_coldest, initial_tuning.positions, tuning.positions)
        betas, ladder, parity, proposed = jax.tree.map(lambda leaf: leaf[0], tuning[3:])
        saved = ladder, tuning.counters._replace(parity=parity, proposed=proposed)
        # The adapted ladder and the counters apply only to the same initial ladder.
        is_same = (abs(betas - self.betas) <= 1e-5 * self.betas).all() & (betas[0] == self.betas[0])
        ladder, counters = select_tree(is_same, saved, (state.ladder, state.counters))
        replica_state = self._init_replicas(positions, ladder.betas)
        replica_state = self.replicas.with_tuning(replica_state, tuning.replica_tuning)
        return TemperingState(replica_state, ladder, counters, state.failure)

    def statistics(self, tuning: TemperingTuning) -> SwapStatistics:
        swap_rates = tuning.counters.accepted / jnp.maximum(tuning.proposed, 1)
        divergences = jax.tree.map(lambda x: x[:, 0], get_divergence_count(tuning.replica_tuning))
        round_trips = tuning.counters.round_trips
        return SwapStatistics(tuning.ladder.betas[0], swap_rates, round_trips, divergences)

    def status(self, state: TemperingState) -> Array:
        return self.get_failure(state).code

    def get_failure(self, state: TemperingState) -> Failure:
        failures = self.replicas.get_failure(state.replicas)
        first_failed = (failures.code != 0).argmax(axis=1, keepdims=True)
        failure = jax.tree.map(lambda x: jnp.take_along_axis(x, first_failed, 1)[:, 0], failures)
        return failure.extend(state.failure.to_checks())

    def check_final_state(self, state: TemperingState) -> list[Check]:
        return self.replicas.check_final_state(state.replicas)

    def _init_replicas(self, positions: PyTree, betas: Array) -> PyTree:
        return disable_fma_contraction(self.replicas.init)(positions, betas)


def make_ladder(model: Any, betas: NumericInput | None, num_replicas: Any) -> Array:
    """Return the initial ladder in descending order: `betas`, or else the default for `model`."""
    if num_replicas is not None:
        num_replicas = as_count(num_replicas, "num_replicas", minimum=2, maximum=MAX_REPLICAS)
    if betas is None:
        return _make_default_ladder(model, num_replicas)
    betas = as_floats(betas, "betas")
    if betas.ndim != 1 or not 2 <= len(betas) <= MAX_REPLICAS:
        raise ValueError(
            f"betas must list from 2 to {MAX_REPLICAS:,} inverse temperatures, but has shape "
            f"{betas.shape}. For a ladder of a given length, pass num_replicas."
        )
    if num_replicas not in (None, len(betas)):
        raise ValueError(f"num_replicas is {num_replicas}, but betas has {len(betas)} values.")
    check_condition(
        _is_valid_beta(betas), f"betas {_BETA_REQUIREMENT}, but one is {{value}}.", betas
    )
    return jnp.sort(betas, descending=True)


def _make_default_ladder(model: Any, num_replicas: int | None) -> Array:
    max_beta = model.beta if isinstance(model, EnergyModel) else as_floats(1, "beta")
    if max_beta.ndim:
        raise ValueError(
            f"The model has a beta for each chain, with shape {max_beta.shape}. Pass one ladder "
            "as betas."
        )
    check_condition(
        _is_valid_beta(max_beta),
        f"For the default ladder, the model's beta {_BETA_REQUIREMENT}, but is {{value}}.",
        max_beta,
    )
    if not isinstance(model, EnergyModel) or model.values is None:
        count = num_replicas or _DEFAULT_CONTINUOUS_REPLICAS
        return max_beta * np.geomspace(1, _MIN_BETA_FRACTION, count).astype(max_beta.dtype)
    # The standard deviation of the energy grows as √num_sites, so the β spacing must shrink so.
    default_count = min(max(8 * math.ceil(model.num_sites**0.5 / 6), 8), _MAX_DEFAULT_REPLICAS)
    return make_beta_schedule(model, max_beta, count=num_replicas or default_count)[::-1]


def _is_valid_beta(beta: Array) -> Array:
    return (beta >= 0) & (beta < math.inf)


def _build_gaussian_kernel(model: Gaussian | TruncatedGaussian, beta: Array) -> Kernel:
    if isinstance(model, Gaussian):
        return model._temper(beta).gibbs()
    return dataclasses.replace(model, gaussian=model.gaussian._temper(beta)).gibbs()


def _compute_gaussian_log_density(
    model: Gaussian | TruncatedGaussian, x: Array, beta: Array
) -> Array:
    return beta * (model if isinstance(model, Gaussian) else model.gaussian).log_prob(x)
