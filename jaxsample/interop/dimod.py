"""`js.anneal` as a dimod sampler."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxsample.core.optional_imports import import_optional
from jaxsample.core.validation import as_count
from jaxsample.models.arguments import as_beta
from jaxsample.models.ising.model import Ising
from jaxsample.sampling.start import per_chain
from jaxsample.temperature.anneal import DEFAULT_NUM_SWEEPS, anneal, make_annealing_schedule

dimod = import_optional("dimod", "dimod")


class AnnealingSampler(dimod.Sampler, dimod.Initialized):  # type: ignore[name-defined,misc]
    """`js.anneal` as a `dimod.Sampler`, with the arguments of D-Wave's `SimulatedAnnealingSampler`.

    It minimizes dimod's energy, E(x) = offset + Σ aᵢ xᵢ + Σ bᵢⱼ xᵢ xⱼ, by Gibbs updates, and
    inherits `sample_ising` and `sample_qubo`. It needs the `dimod` extra.

    Examples:
        >>> import dimod
        >>> from jaxsample.interop.dimod import AnnealingSampler
        >>> bqm = dimod.BQM({"a": -1, "b": -2}, {("a", "b"): 3}, 0, "BINARY")
        >>> samples = AnnealingSampler().sample(bqm, num_reads=8, num_sweeps=10, seed=0)
        >>> samples.first.sample == {"a": 0, "b": 1}
        True
    """

    @property
    def parameters(self) -> dict[str, list[str]]:
        """The keyword arguments of `sample`, each mapped to an empty list of properties."""
        return {name: [] for name in AnnealingSampler.sample.__kwdefaults__ or ()}

    @property
    def properties(self) -> dict[str, Any]:
        """The accepted values of `beta_schedule_type`, under `"beta_schedule_options"`."""
        return {"beta_schedule_options": ("linear", "geometric", "custom")}

    def sample(
        self,
        bqm: Any,
        *,
        num_reads: int | None = None,
        num_sweeps: int | None = None,
        beta_range: Sequence[float] | None = None,
        beta_schedule_type: str = "geometric",
        beta_schedule: Sequence[float] | None = None,
        num_sweeps_per_beta: int = 1,
        seed: int | None = None,
        initial_states: Any = None,
        initial_states_generator: str = "random",
        **unknown: Any,
    ) -> Any:
        """Anneal one chain for each read, in float64 regardless of `jax_enable_x64`.

        With the default schedule, a sample is its chain's lowest-energy state. If any argument
        other than `num_sweeps` changes the schedule, it is the chain's final state, so that a
        constant β gives Boltzmann samples.

        Args:
            bqm: A `dimod.BinaryQuadraticModel`.
            num_reads: The number of chains. Defaults to the number of `initial_states`, or to 1.
            num_sweeps: The number of sweeps. Defaults to the length of a custom schedule, or to
                1,000. With 0, the initial states are returned.
            beta_range: The first and last β. Defaults to the finite range of `js.anneal`'s default
                schedule.
            beta_schedule_type: `"geometric"`, `"linear"` or `"custom"`.
            beta_schedule: The βs of a `"custom"` schedule.
            num_sweeps_per_beta: The number of sweeps at each β. It must divide `num_sweeps`.
            seed: An integer from 0 to 2³² - 1. Defaults to a random seed.
            initial_states: Samples in any form that dimod accepts, matched by label.
            initial_states_generator: How to extend `initial_states` to `num_reads`: `"random"`,
                `"tile"` or `"none"`.
            **unknown: Ignored, with a warning.

        Returns:
            A `dimod.SampleSet` with one sample for each read. Its `info` has `timing` and, if any
            sweep ran, `beta_range` and `beta_schedule_type`.

        Raises:
            ValueError: An argument is out of range, or the schedule arguments are inconsistent.
        """
        start_ns = time.perf_counter_ns()
        self.remove_unknown_kwargs(**unknown)
        if seed is None:
            seed = int(np.random.default_rng().integers(2**32))
        seed = as_count(seed, "seed", minimum=0, maximum=2**32 - 1)
        starts = self.parse_initial_states(
            bqm, initial_states, initial_states_generator, num_reads, seed
        ).initial_states
        if num_sweeps == 0 or not bqm.num_variables:
            sampling_ns = time.perf_counter_ns()
            return _add_timing(starts, start_ns, sampling_ns, sampling_ns)

        with jax.enable_x64():
            # Without labels, all problems of one shape share a compiled program.
            linear, (first, second, quadratic), _ = bqm.to_numpy_vectors(starts.variables)
            model = Ising.from_edges(
                np.stack([first, second], axis=1),
                -quadratic.astype(float),
                -linear.astype(float),
                values=sorted(bqm.vartype.value),
            )
            # A schedule of another type takes only its endpoints from the default schedule.
            has_default_range = beta_range is None and beta_schedule is None
            if has_default_range and (beta_schedule_type, num_sweeps_per_beta) != ("geometric", 1):
                beta_range = _get_finite_range(
                    make_annealing_schedule(model, num_sweeps=DEFAULT_NUM_SWEEPS)
                )
            betas = _make_betas(
                beta_range, beta_schedule_type, beta_schedule, num_sweeps, num_sweeps_per_beta
            )
            key, start = jax.random.key(np.uint32(seed)), per_chain(starts.record.sample)
            sampling_ns = time.perf_counter_ns()
            result = anneal(key, model, betas, num_sweeps=num_sweeps, start=start)
            samples = result.best_position if betas is None else result.run.state.position
            samples = np.asarray(samples, np.int8)
            postprocessing_ns = time.perf_counter_ns()
            info = {
                "beta_range": _get_finite_range(result.betas),
                "beta_schedule_type": beta_schedule_type,
            }
        sample_set = dimod.SampleSet.from_samples_bqm((samples, starts.variables), bqm, info=info)
        return _add_timing(sample_set, start_ns, sampling_ns, postprocessing_ns)


def _add_timing(sample_set: Any, start_ns: int, sampling_ns: int, postprocessing_ns: int) -> Any:
    """Set `info["timing"]` as dwave-samplers does, given the time at which each stage began."""
    sample_set.info["timing"] = {
        "preprocessing_ns": sampling_ns - start_ns,
        "sampling_ns": postprocessing_ns - sampling_ns,
        "postprocessing_ns": time.perf_counter_ns() - postprocessing_ns,
    }
    return sample_set


def _get_finite_range(betas: Any) -> list[float]:
    finite = np.asarray(betas)[np.isfinite(betas)].tolist()
    return finite[:1] + finite[-1:]


def _make_betas(
    beta_range: Any, schedule_type: str, custom_betas: Any, num_sweeps: Any, sweeps_per_beta: Any
) -> Any:
    """Return the β of each sweep, or None for the default schedule."""
    sweeps_per_beta = as_count(sweeps_per_beta, "num_sweeps_per_beta")
    spacings: dict[str, Any] = {"linear": np.linspace, "geometric": np.geomspace}
    if schedule_type not in (*spacings, "custom"):
        raise ValueError(
            "beta_schedule_type must be 'geometric', 'linear' or 'custom', "
            f"but got {schedule_type!r}."
        )
    if schedule_type == "custom" and custom_betas is None:
        raise ValueError("beta_schedule_type='custom' needs a beta_schedule.")
    if schedule_type != "custom" and custom_betas is not None:
        raise ValueError(
            f"beta_schedule needs beta_schedule_type='custom', but got {schedule_type!r}."
        )
    if custom_betas is not None:
        return np.repeat(custom_betas, sweeps_per_beta)
    if beta_range is None:
        return None
    endpoints = np.asarray(as_beta(beta_range, "beta_range"))
    if endpoints.shape != (2,) or not np.isfinite(endpoints).all():
        raise ValueError(f"beta_range must be two finite numbers, but got {beta_range!r}.")
    if schedule_type == "geometric" and not endpoints.all():
        raise ValueError(
            f"A geometric schedule needs a positive beta_range, but got {beta_range!r}."
        )
    sweep_count = DEFAULT_NUM_SWEEPS if num_sweeps is None else as_count(num_sweeps, "num_sweeps")
    if sweep_count % sweeps_per_beta:
        raise ValueError(
            f"num_sweeps_per_beta={sweeps_per_beta} does not divide num_sweeps={sweep_count}."
        )
    # Generate in reverse, so that a schedule of length 1 holds the final β.
    return np.repeat(
        spacings[schedule_type](*endpoints[::-1], sweep_count // sweeps_per_beta)[::-1],
        sweeps_per_beta,
    )
