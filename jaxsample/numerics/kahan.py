"""Kahan summation, for sums of many small terms whose rounding errors would accumulate."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class KahanSum(NamedTuple):
    """A running sum, whose precise value is `total + compensation`."""

    total: Array
    compensation: Array
    """The accumulated rounding error of `total`."""

    @staticmethod
    def zeros_like(array: Array) -> KahanSum:
        """Return an empty sum with the shape and dtype of `array`."""
        return KahanSum(jnp.zeros_like(array), jnp.zeros_like(array))

    def add_term(self, term: Array) -> KahanSum:
        """Return the sum with `term` added. A non-finite total has no compensation."""
        term = term + self.compensation
        total = self.total + term
        return KahanSum(total, jnp.where(jnp.isfinite(total), term - (total - self.total), 0))
