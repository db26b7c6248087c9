"""The while loop shared by all samplers that repeat an attempt until every lane accepts."""

import functools
from collections.abc import Callable

import jax
from jax import Array, lax

from jaxsample.tracing.compilation import dispatch_by_platform

_ACCELERATOR_UNROLL = 4


def repeat_while[T](condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    """Like `lax.while_loop`, for a cheap `body` whose extra iterations do not change the result.

    On an accelerator, each evaluation of `condition` synchronizes with the host, so several
    iterations run between two evaluations.
    """
    body = jax.jit(body)  # To trace it once.

    def run_loop(unroll: int, carry: T) -> T:
        return lax.while_loop(
            condition,
            lambda carry: lax.fori_loop(0, unroll, lambda _, c: body(c), carry, unroll=True),
            carry,
        )

    return dispatch_by_platform(
        carry,
        cpu=functools.partial(run_loop, 1),
        accelerator=functools.partial(run_loop, _ACCELERATOR_UNROLL),
    )
