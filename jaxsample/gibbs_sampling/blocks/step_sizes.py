"""Robbins–Monro adaptation of a step size, with a running variance for each element.

No schedule depends on the length of burn-in, so adaptation can stop or continue after any sweep.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class StepSizeState(NamedTuple):
    """The adaptation state of one chain, in unconstrained coordinates."""

    update_count: Array
    log_step_size: Array
    deviation: Array
    """The position minus its running mean."""
    variance: Array

    @staticmethod
    def init_state(position: Array, elementwise: bool) -> StepSizeState:
        """Return unit variances and a step size of 1, one per element if `elementwise`."""
        log_step_size = jnp.zeros(position.shape if elementwise else (), position.dtype)
        return StepSizeState(
            update_count=jnp.zeros((), position.dtype),
            log_step_size=log_step_size,
            deviation=jnp.zeros_like(position),
            variance=jnp.ones_like(position),
        )

    @property
    def step_size(self) -> Array:
        return jnp.exp(self.log_step_size)

    @property
    def relative_scales(self) -> Array:
        """The standard deviations of the elements, divided by their geometric mean."""
        log_variance = jnp.log(self.variance)
        return jnp.exp((log_variance - log_variance.mean()) / 2)

    def update_state(
        self, displacement: Array, acceptance_rate: Array, target_acceptance: Array | float
    ) -> StepSizeState:
        """Return the state after a transition that moved the position by `displacement`."""
        learning_rate = 3 * (self.update_count + 1) ** -0.6
        # Recent positions have more weight, which discounts the initial transient.
        weight = 4 / (self.update_count + 16)
        deviation = self.deviation + displacement
        variance = (1 - weight) * (self.variance + weight * deviation**2)
        return StepSizeState(
            self.update_count + 1,
            self.log_step_size + learning_rate * (acceptance_rate - target_acceptance),
            (1 - weight) * deviation,
            jnp.maximum(variance, jnp.finfo(displacement.dtype).tiny),
        )
