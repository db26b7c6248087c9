"""Dynamic indexing at non-negative indices, which omits JAX's negative-index normalization."""

import functools

from jax import lax

read_index = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)
write_slice = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
