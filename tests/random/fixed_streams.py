"""Streams with chosen bits, to test outcomes that are too rare to occur at random."""

import jax.numpy as jnp
import numpy as np

import jaxsample as js

_EDGE_WORDS = np.r_[0:5000, 2**31 - 5000 : 2**31 + 5000, -4999:0]
WORDS = np.r_[_EDGE_WORDS, 0 : 2**32 : 9973].astype(np.uint32)
"""The words near 0, 2³¹ and 2³², and a grid over the whole range."""


def make_fixed_stream(*words):
    """Return a stream that always yields `words`: one array, or the upper and the lower words."""

    class FixedStream(js.Stream):
        def draw_words(self, shape):
            return jnp.asarray(words[0], jnp.uint32)

        def draw_double_words(self, shape):
            return tuple(jnp.asarray(array, jnp.uint32) for array in words)

        def fold_in(self, index):
            return self

    return FixedStream(None, None)
