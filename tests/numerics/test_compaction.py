import jax
import numpy as np
import pytest

from jaxsample.numerics.compaction import append_accepted


@pytest.mark.parametrize("acceptance_rate", [0, 0.1, 1])
def test_append_accepted_copies_distinct_points_up_to_capacity(acceptance_rate):
    is_accepted = np.random.default_rng(0).random(256) < acceptance_rate
    results = jax.jit(append_accepted)(np.full(50, -1), 7, np.arange(256), is_accepted)
    buffer, accepted_count = jax.device_get(results)
    appended = buffer[7 : 7 + accepted_count]
    assert accepted_count == is_accepted.sum()
    assert (buffer[:7] == -1).all()
    assert len(set(appended)) == len(appended)
    assert set(appended) <= set(np.flatnonzero(is_accepted))
