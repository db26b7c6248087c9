import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxsample.random import transforms
from jaxsample.random.lanes import draw_lanes
from jaxsample.random.rejection_loop import draw_until_accepted, mark_rejected
from jaxsample.random.streams import make_stream
from tests.helpers import KEY, assert_ks_test_passes, assert_trees_close


def attempt_uniform(lanes, acceptance_rate):
    u = transforms.uniform_quantile(*lanes.draw_words(1, jnp.float32))
    return mark_rejected(u >= acceptance_rate, u / acceptance_rate)


@jax.jit
def draw(key, acceptance_rates):
    def draw_accepted(lanes, rates):
        return draw_until_accepted(attempt_uniform, lanes, rates)

    return draw_lanes(draw_accepted, make_stream(key), acceptance_rates.shape, acceptance_rates)


@pytest.mark.parametrize("size", [200, 5000], ids=["masked", "compacted"])
def test_loop_is_bounded_and_attempts_are_independent(size):
    x = np.asarray(draw(KEY, np.where(np.arange(size) == 3, 0, 0.2)))
    assert np.flatnonzero(np.isnan(x)).tolist() == [3]
    assert_ks_test_passes(np.delete(x, 3), stats.uniform.cdf)


@pytest.mark.slow
def test_accelerator_loop_matches_chunked_cpu_loop(as_accelerator):
    acceptance_rates = np.full(300_000, 0.9)
    expected = draw(KEY, acceptance_rates)
    as_accelerator()
    assert_trees_close(draw(KEY, acceptance_rates), expected)


def test_too_many_lanes_raises():
    with pytest.raises(ValueError, match="Split the key"):
        draw_lanes(attempt_uniform, make_stream(KEY), (2**16, 2**15), np.float32(1))
