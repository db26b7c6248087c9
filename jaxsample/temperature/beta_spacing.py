"""The default spacing of inverse temperatures for a built-in model."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsample.models.base import EnergyModel
from jaxsample.tracing.compilation import jit_entry_point

# The approximate freezing transition, as β times the energy change of updating a typical site.
_FREEZING_POINT = 3.0


@jit_entry_point
def make_beta_schedule(model: EnergyModel, beta: Array, *, count: int) -> Array:
    """Return `count` βs from 0 to `beta`: linear up to the freezing point, then geometric."""
    relative_beta = (
        beta * jnp.sqrt(jnp.mean(model._compute_energy_scales()[0] ** 2)) / _FREEZING_POINT + 1e-3
    )
    fractions = (
        jnp.sinh(jnp.linspace(0, 1, count, dtype=beta.dtype) * jnp.arcsinh(relative_beta))
        / relative_beta
    )
    # `cummax` keeps the schedule monotonic despite rounding.
    return beta * lax.cummax(jnp.minimum(fractions, 1).at[0].set(0).at[-1].set(1))
