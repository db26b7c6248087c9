"""The ladder of inverse temperatures in parallel tempering, and its adaptation.

The round-trip rate is highest when all adjacent pairs have the same swap rejection rate. Each round
of adaptation spaces the βs evenly in the cumulative rejection rate, the communication barrier.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsample.core.pytree import select_tree

# A round lasts this many sweeps, or this fraction of all sweeps so far if that is more.
_MIN_ROUND_SWEEPS, _ROUND_FRACTION = 8, 0.3
# Added to each rejection rate, as a fraction of the mean, because early estimates are unreliable.
_REJECTION_FLOOR = 0.02


class Ladder(NamedTuple):
    """The adaptation state, shared by all chains. It does not depend on the length of burn-in."""

    betas: Array
    """In descending order."""
    rejection_sums: Array
    """Each pair's swap rejection probability, summed over the sweeps of this round."""
    round_sweep_count: Array
    sweep_count: Array

    @staticmethod
    def init_state(betas: Array) -> Ladder:
        return Ladder(betas, jnp.zeros_like(betas[1:]), jnp.int32(0), jnp.int32(0))

    def update_state(self, rejection_probabilities: Array) -> Ladder:
        """Return the ladder after one sweep. The first and last β never change."""
        round_sweep_count, sweep_count = self.round_sweep_count + 1, self.sweep_count + 1
        sums = self.rejection_sums + rejection_probabilities.astype(self.betas.dtype)
        rates = sums / round_sweep_count
        barrier = jnp.cumsum(jnp.pad(rates + _REJECTION_FLOOR * rates.mean() + 1e-6, (1, 0)))
        betas = jnp.interp(jnp.linspace(0, barrier[-1], len(barrier)), barrier, self.betas)
        next_round = Ladder.init_state(self.betas.at[1:-1].set(betas[1:-1]))
        round_length = jnp.maximum(_MIN_ROUND_SWEEPS, _ROUND_FRACTION * sweep_count)
        return select_tree(
            round_sweep_count >= round_length,
            next_round._replace(sweep_count=sweep_count),
            Ladder(self.betas, sums, round_sweep_count, sweep_count),
        )
