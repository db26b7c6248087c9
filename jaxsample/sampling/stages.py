"""The stages of a `SamplingProgram`, compiled separately for the host loop."""

from collections.abc import Callable

from jax import Array

from jaxsample.sampling.batching import SweepRange
from jaxsample.sampling.program import LoopCarry, SamplingProgram
from jaxsample.tracing.compilation import (
    allow_scalar_transfers,
    get_jitted_function,
    jit_entry_point,
)

# Sweep counts are host scalars, which `jax.transfer_guard` must not reject.
init_carry = allow_scalar_transfers()(jit_entry_point(SamplingProgram.init_carry))
finalize_run = allow_scalar_transfers()(jit_entry_point(SamplingProgram.finalize_run))
remove_padding = allow_scalar_transfers()(jit_entry_point(SamplingProgram.remove_padding))


def get_run_sweeps(
    program: SamplingProgram,
) -> Callable[[SamplingProgram, LoopCarry, SweepRange], tuple[LoopCarry, Array, Array]]:
    """Return the compiled `SamplingProgram.run_sweeps`, which donates its carry."""
    jitted = get_jitted_function(SamplingProgram.run_sweeps, program, donated=1)
    return allow_scalar_transfers()(jitted)
