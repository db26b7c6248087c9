"""The support of a variable, and its bijection to the unconstrained real line."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample.core.errors import check_condition
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import as_floats

_NAMED_SUPPORTS = {"real": (-np.inf, np.inf), "positive": (0.0, np.inf)}


class Interval(NamedTuple):
    """The open interval from `low` to `high`, for each element. Either may be infinite."""

    low: Any
    high: Any

    def contains(self, x: Array) -> Array:
        """Return a mask of the elements of `x` that are strictly inside the interval."""
        return (x > self.low) & (x < self.high)

    def shrink_to(self, mask: Array, x: Array, interior_point: Array) -> Interval:
        """Where `mask` is True, move to `x` the bound on that side of `interior_point`."""
        return Interval(
            jnp.where(mask & (x < interior_point), jnp.maximum(x, self.low), self.low),
            jnp.where(mask & (x > interior_point), jnp.minimum(x, self.high), self.high),
        )

    def to_unconstrained(self, x: Array) -> Array:
        """Return x, log(x - low), -log(high - x) or their sum, depending on the finite bounds."""
        has_low, has_high, low, high = self._get_bounds(x)
        log_to_low = _select_lazily(has_low, lambda: jnp.log(x - low), lambda: jnp.zeros_like(x))
        log_to_high = _select_lazily(has_high, lambda: jnp.log(high - x), lambda: jnp.zeros_like(x))
        return _select_lazily(has_low | has_high, lambda: log_to_low - log_to_high, lambda: x)

    def to_constrained(self, y: Array) -> tuple[Array, Array]:
        """Invert `to_unconstrained`. Also return the log Jacobian log(dx/dy), up to a constant."""
        has_low, has_high, low, high = self._get_bounds(y)

        def map_two_sided() -> tuple[Array, Array]:
            distance = jnp.where(y < 0, -y, y)
            odds = jnp.exp(-distance)
            gap = (high - low) * (odds / (1 + odds))
            return jnp.where(y < 0, low + gap, high - gap), -distance - 2 * jnp.log1p(odds)

        def map_one_sided() -> tuple[Array, Array]:
            log_gap = jnp.where(has_low == has_high, 0, jnp.where(has_low, y, -y))
            gap = jnp.exp(log_gap)
            return jnp.where(has_low, low + gap, high - gap), log_gap

        def map_bounded() -> tuple[Array, Array]:
            return _select_lazily(has_low & has_high, map_two_sided, map_one_sided)

        return _select_lazily(has_low | has_high, map_bounded, lambda: (y, jnp.zeros_like(y)))

    def apply_step(self, x: Array, y: Array, step: Array) -> tuple[Array, Array]:
        """Return `to_constrained(y + step)`, where `y` is `to_unconstrained(x)`.

        A small step is applied to `x` directly, since `y` can have a much coarser resolution, for
        example in (-1e6, 1e6).
        """
        has_low, has_high, low, high = self._get_bounds(x)

        def step_bounded() -> tuple[Array, Array]:
            from_y, log_jacobian = self.to_constrained(y + step)
            is_small = jnp.abs(step) < 0.5
            expm1_step = jnp.expm1(jnp.where(is_small, step, 0))
            to_low, to_high = (
                jnp.where(has_low, x - low, jnp.inf),
                jnp.where(has_high, high - x, jnp.inf),
            )
            denominator = 1 / to_low + (1 + expm1_step) * (1 / to_high)
            from_x = x + expm1_step / jnp.where(has_low | has_high, denominator, 1)
            return jnp.where(is_small, from_x, from_y), log_jacobian

        return _select_lazily(
            has_low | has_high, step_bounded, lambda: (x + step, jnp.zeros_like(x))
        )

    def get_inward_direction(self, x: Array) -> Array:
        """Return 1 where `x` is within 4 spacings of `low`, -1 likewise for `high`, and else 0."""
        has_low, has_high, low, high = self._get_bounds(x)
        limits = jnp.finfo(x.dtype)

        def is_near(bound: Array) -> Array:
            return jnp.abs(x - bound) < 4 * jnp.maximum(limits.eps * jnp.abs(bound), limits.tiny)

        return (has_low & is_near(low)).astype(x.dtype) - (has_high & is_near(high)).astype(x.dtype)

    def _get_bounds(self, x: Array) -> tuple[Any, Any, Array, Array]:
        """Return masks of the finite bounds, and the bounds with 0 for an infinite one."""
        has_low, has_high = self.low > -np.inf, self.high < np.inf
        low, high = jnp.where(has_low, self.low, 0), jnp.where(has_high, self.high, 0)
        return has_low, has_high, low.astype(x.dtype), high.astype(x.dtype)


def as_interval(support: Any) -> Interval:
    """Return the interval for "real", "positive" or (low, high)."""
    bounds: Any = _NAMED_SUPPORTS.get(support) if isinstance(support, str) else support
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    # A tuple as a bound is more likely the (low, high) of one element.
    if not is_pair or any(bound is None or isinstance(bound, str | tuple) for bound in bounds):
        raise ValueError(
            "support must be 'real', 'positive' or (low, high), whose bounds are scalars, ±inf or "
            f"arrays; or for a joint block a dict of these. Got {support!r:.80}."
        )
    low, high = (
        as_floats(bounds[0], "support's lower bound"),
        as_floats(bounds[1], "support's upper bound"),
    )
    check_condition(low < high, "support needs low < high, but low is {value}.", low)
    return Interval(low, high)


def _select_lazily(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Like `jnp.where` on two thunks. If `condition` is concrete and uniform, call only one."""
    if not is_traced(condition) and np.all(condition) == np.any(condition):
        return if_true() if np.all(condition) else if_false()
    return jax.tree.map(lambda *branches: jnp.where(condition, *branches), if_true(), if_false())
