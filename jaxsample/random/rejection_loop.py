"""The bounded rejection loop over `Lanes`, and the per-lane choice between two samplers."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.errors import get_sentinel, is_sentinel
from jaxsample.core.pytree import PyTree
from jaxsample.numerics.compaction import WORD_BITS, MaskIndex
from jaxsample.random.bounded_loop import repeat_while
from jaxsample.random.lanes import MAX_ATTEMPTS, Lanes
from jaxsample.tracing.compilation import dispatch_by_platform, prevent_cpu_fusion

_MIN_COMPACTED_LANES = 512


def draw_until_accepted(
    attempt: Callable[..., Array],
    lanes: Lanes,
    *parameters: Array,
    squeeze_attempt: Callable[..., Array] | None = None,
) -> Array:
    """Return each lane's first result of `attempt(lanes, *parameters)` that is not the sentinel.

    A lane that is rejected `MAX_ATTEMPTS` times returns the sentinel. `squeeze_attempt` is a
    cheaper `attempt` for the first pass, which may reject a draw that `attempt` would accept.
    """
    attempt = jax.jit(attempt)  # To trace it once.
    count = len(lanes.counter)

    def retry_masked(draws: Array, first_attempt: int, lanes: Lanes, parameters: PyTree) -> Array:
        def has_pending(carry: tuple[Array, Array]) -> Array:
            return (carry[0] < MAX_ATTEMPTS) & is_sentinel(carry[1]).any()

        def attempt_pending(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            attempt_index, draws = carry
            new_draws = attempt(lanes.skip_attempts(attempt_index), *parameters)
            return attempt_index + 1, jnp.where(is_sentinel(draws), new_draws, draws)

        return repeat_while(has_pending, attempt_pending, (jnp.uint32(first_attempt), draws))[1]

    def retry_all_lanes() -> Array:
        sentinel = get_sentinel(jax.eval_shape(attempt, lanes, *parameters).dtype)
        return retry_masked(jnp.full(count, sentinel), 0, lanes, parameters)

    def retry_compacted() -> Array:
        draws = prevent_cpu_fusion((squeeze_attempt or attempt)(lanes, *parameters))
        mask_index = MaskIndex.from_mask(jnp.pad(is_sentinel(draws), (0, -count % WORD_BITS)))
        width = WORD_BITS * math.ceil(count / WORD_BITS / 64)

        def retry_window(window_index: Array, draws: Array) -> Array:
            ranks = window_index * width + jnp.arange(width, dtype=jnp.int32)
            index, is_pending = mask_index.find_indices(ranks), ranks < mask_index.true_count
            gathered = jax.tree.map(
                lambda x: x.at[index].get(mode="clip") if x.ndim else x, (lanes, parameters)
            )
            pending = jnp.where(is_pending, get_sentinel(draws.dtype), 0)
            retried = retry_masked(
                pending, 0 if squeeze_attempt else 1, *prevent_cpu_fusion(gathered)
            )
            return draws.at[jnp.where(is_pending, index, count)].set(retried, mode="drop")

        return lax.fori_loop(jnp.int32(0), -(-mask_index.true_count // width), retry_window, draws)

    if count < _MIN_COMPACTED_LANES:
        return retry_all_lanes()
    # An accelerator would synchronize with the host in each iteration of each window.
    return dispatch_by_platform(cpu=retry_compacted, accelerator=retry_all_lanes)


def mark_rejected(condition: Array, draws: Array) -> Array:
    """Return `draws` with the sentinel where `condition` is True, for `draw_until_accepted`."""
    return jnp.where(condition, get_sentinel(draws.dtype), draws)


def select_sampler[T](
    condition: Array, draw_true: Callable[[], T], draw_false: Callable[[], T]
) -> T:
    """Return `jnp.where(condition, draw_true(), draw_false())`, skipping an unused branch."""

    def draw_if_used(mask: Array, draw: Callable[[], T]) -> T:
        draw = jax.jit(draw)
        shapes = jax.eval_shape(draw)
        return lax.cond(mask.any(), draw, lambda: jax.tree.map(jnp.zeros_like, shapes))

    branches = draw_if_used(condition, draw_true), draw_if_used(~condition, draw_false)
    return jax.tree.map(
        lambda on_true, on_false: jnp.where(condition, on_true, on_false), *branches
    )
