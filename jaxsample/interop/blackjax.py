"""A BlackJAX algorithm as a block of a Gibbs sweep."""

import importlib
import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsample.core.errors import check_condition
from jaxsample.core.partition import PartitionedPyTree, partition_tree
from jaxsample.core.pytree import PyTree, derived, pytree_dataclass
from jaxsample.core.validation import as_floats
from jaxsample.gibbs_sampling.block_statistics import DivergenceCounter
from jaxsample.gibbs_sampling.blocks.base import Block
from jaxsample.gibbs_sampling.blocks.conditional_density import (
    ConditionalDensity,
    DensityEvaluation,
    check_current_log_density,
    check_gradient,
)
from jaxsample.gibbs_sampling.blocks.density import (
    DensityBlock,
    LogDensity,
    Support,
    TransitionResult,
    flatten_value,
    make_density_fields,
)
from jaxsample.gibbs_sampling.blocks.step_sizes import StepSizeState
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import standard_uniform

# For each of these, a test shows that the block leaves its target distribution invariant.
ALGORITHMS = (
    "additive_step_random_walk", "barker", "coordinate_slice", "dynamic_hmc", "hmc", "mala",
    "multinomial_hmc", "nuts", "rmh", "slice_sampling",
)  # fmt: skip
INTEGRATORS = "mclachlan", "omelyan", "velocity_verlet", "yoshida"


def from_blackjax(
    algorithm: Callable[..., Any],
    log_density: LogDensity,
    support: Support = "real",
    *,
    target_acceptance: float = 0.8,
    **settings: Any,
) -> Block:
    """Return a block that takes one step of a BlackJAX algorithm.

    The algorithm targets the unconstrained density f(u) of `js.slice`, with the value flattened
    to one vector. Its state is initialized again at every update, so the log density is never
    stale. Burn-in adapts the step size and a diagonal mass matrix, and each update multiplies an
    adapted step size by a Uniform(0.8, 1.2) jitter.

    Args:
        algorithm: BlackJAX's `nuts`, `hmc`, `multinomial_hmc`, `dynamic_hmc`, `mala`, `barker`,
            `rmh`, `additive_step_random_walk`, `normal_random_walk`, `slice_sampling` or
            `coordinate_slice`.
        log_density: `log_density(value, rest, params)` is the block's conditional log density, up
            to a constant.
        support: As for `js.slice`.
        target_acceptance: The acceptance rate that step size adaptation targets.
        **settings: Passed to `algorithm`. `step_size` disables adaptation, and
            `inverse_mass_matrix`, which must be an array, restricts it to the step size.
            `integrator` may be `velocity_verlet`, `mclachlan`, `yoshida` or `omelyan`.

    Returns:
        A block for `js.gibbs`. `run.stats.divergences` counts its divergent transitions.

    Raises:
        TypeError: If `algorithm` or `integrator` is not listed above, `inverse_mass_matrix` is a
            function, or `settings` do not match the parameters of `algorithm`.
        ValueError: If `support` is invalid, or `target_acceptance` is not in (0, 1).

    Examples:
        >>> import blackjax
        >>> block = js.from_blackjax(blackjax.mala, lambda x, rest, params: -(x @ x) / 2)
        >>> run = js.sample(key, js.gibbs({"x": block}), {"x": [0.0, 0.0]}, num_draws=10)
        >>> run.draws["x"].shape, run.stats.divergences["x"].tolist()
        ((4, 10, 2), [0, 0, 0, 0])
    """
    build_sampler = _get_builder(algorithm)
    _validate_settings(settings)
    signature = inspect.signature(build_sampler, annotation_format=Format.STRING)
    supplied_names = tuple(
        name
        for name in ("step_size", "inverse_mass_matrix")
        if name in signature.parameters and name not in settings
    )
    try:
        signature.bind(log_density, **dict.fromkeys(supplied_names), **settings)
    except TypeError as error:
        raise TypeError(f"settings do not match the parameters of algorithm: {error}.") from None
    target = as_floats(target_acceptance, "target_acceptance")
    message = "target_acceptance must be between 0 and 1, but got {value}."
    check_condition((target > 0) & (target < 1), message, target)
    return BlackjaxBlock(
        *make_density_fields(log_density, support),
        elementwise=False,
        algorithm=partition_tree((build_sampler, settings)),
        target_acceptance=target,
        supplied_names=supplied_names,
    )


def _get_builder(algorithm: Any) -> Callable[..., Any]:
    """Return the function that builds the `SamplingAlgorithm` of a supported `algorithm`."""
    blackjax = importlib.import_module("blackjax")
    supported = [getattr(blackjax, name).differentiable for name in ALGORITHMS]
    supported.append(blackjax.normal_random_walk)
    builder = getattr(algorithm, "differentiable", algorithm)
    if not any(builder is candidate for candidate in supported):
        raise TypeError(
            f"algorithm must be one of BlackJAX's {', '.join(ALGORITHMS)} or normal_random_walk, "
            f"but got {getattr(builder, '__module__', algorithm)!r:.80}. Other algorithms may be "
            "biased, add their own prior, or keep state between updates. To use one without this "
            "check, call it in js.transition."
        )
    return builder


def _validate_settings(settings: dict[str, Any]) -> None:
    module = importlib.import_module("blackjax.mcmc.integrators")
    integrator = settings.get("integrator", module.velocity_verlet)
    if not any(integrator is getattr(module, name) for name in INTEGRATORS):
        raise TypeError(
            f"integrator must be one of BlackJAX's {', '.join(INTEGRATORS)}, but got "
            f"{integrator!r:.80}."
        )
    if callable(settings.get("inverse_mass_matrix")):
        raise TypeError(
            "inverse_mass_matrix must be an array, but got a function. A metric that depends on "
            "the position would bias the draws."
        )


@pytree_dataclass
class BlackjaxBlock(DensityBlock):
    """The block of `js.from_blackjax`."""

    algorithm: PartitionedPyTree
    """The pair of the builder function and the user's settings."""
    target_acceptance: Array
    supplied_names: tuple[str, ...] = derived(is_static=True)
    """The parameters of the builder that the user omitted, and that this block supplies."""

    def init_tuning(self, value: PyTree) -> DivergenceCounter:
        state = StepSizeState.init_state(flatten_value(value)[0].ravel(), elementwise=False)
        return DivergenceCounter(state, jnp.int32(0))

    def freeze_tuning(self, previous: DivergenceCounter, adapted: DivergenceCounter) -> PyTree:
        return previous._replace(divergence_count=adapted.divergence_count)

    def apply_transition(
        self,
        stream: Stream,
        density: ConditionalDensity,
        position: Array,
        tuning: DivergenceCounter,
    ) -> TransitionResult:
        (build_sampler, settings), (adaptation, divergence_count) = self.algorithm.value, tuning
        adapts_step_size = "step_size" in self.supplied_names
        # Rescaling the coordinates is equivalent to a diagonal mass matrix, and also applies to
        # algorithms that have no such parameter.
        adapts_scale = adapts_step_size and "inverse_mass_matrix" not in settings
        scale = adaptation.relative_scales if adapts_scale else jnp.ones_like(adaptation.variance)
        # A fixed trajectory length could equal a period of the dynamics.
        jitter = 0.8 + 0.4 * standard_uniform(stream.fold_in(0), (), position.dtype)
        supplied = {
            "step_size": adaptation.step_size * jitter,
            "inverse_mass_matrix": jnp.ones_like(scale),
        }

        current, evaluate_step = density.center_at(position)
        # Offsets from `position` preserve its precision, but the user's settings, such as a
        # proposal generator, may depend on the absolute coordinates.
        if adapts_scale:
            origin = jnp.zeros_like(scale)
        else:
            origin = density.support.to_unconstrained(position).ravel()

        def evaluate_density(coordinates: Array) -> DensityEvaluation:
            return evaluate_step(((coordinates - origin) * scale).reshape(position.shape))

        sampler = build_sampler(
            lambda coordinates: evaluate_density(coordinates).unconstrained_log_density,
            **{name: supplied[name] for name in self.supplied_names},
            **settings,
        )
        state = sampler.init(origin, stream.fold_in(1).as_key())
        # From a non-finite log density or gradient, BlackJAX would silently reject every proposal.
        check_current_log_density(current.unconstrained_log_density)
        if (gradient := getattr(state, "logdensity_grad", None)) is not None:
            check_gradient(jnp.isfinite(gradient), gradient)
        state, info = sampler.step(stream.fold_in(2).as_key(), state)

        new_position, log_density, _ = evaluate_density(state.position)
        if adapts_step_size:
            acceptance_rate = jnp.nan_to_num(info.acceptance_rate)
            adaptation = adaptation.update_state(
                (state.position - origin) * scale, acceptance_rate, self.target_acceptance
            )
        divergence_count += getattr(info, "is_divergent", 0)
        if density.is_burn_in:
            divergence_count = jnp.int32(0)
        tuning = DivergenceCounter(adaptation, divergence_count)
        return TransitionResult(new_position, log_density, tuning)
