import jax
import numpy as np
import pytest

from jaxsample.numerics.supports import Interval, as_interval

# Unbounded, bounded below, bounded above, and bounded on both sides.
INTERVAL = Interval(np.float32([-np.inf, 1, -np.inf, 1]), np.float32([np.inf, np.inf, 5, 5]))


@jax.jit
def take_step(interval, x, step):
    return interval.apply_step(x, interval.to_unconstrained(x), step)


@pytest.mark.parametrize("step", [0, 0.1, -2])
def test_step_and_log_jacobian_match_closed_form(step):
    x, log_jacobian = take_step(INTERVAL, np.full(4, 2, np.float32), np.float32(step))
    fraction = 1 / (1 + 3 * np.exp(-step))
    expected = [2 + step, 1 + np.exp(step), 5 - 3 * np.exp(-step), 1 + 4 * fraction]
    np.testing.assert_allclose(x, expected, atol=1e-6)
    jacobian = [1, np.exp(step), 3 * np.exp(-step), fraction * (1 - fraction)]
    np.testing.assert_allclose(log_jacobian, np.log(jacobian), atol=1e-6)


def test_small_step_is_resolved_in_wide_interval():
    interval = Interval(np.full(4, -1e6, np.float32), np.full(4, 1e6, np.float32))
    x, _ = take_step(interval, np.ones(4, np.float32), np.float32(2e-9))
    np.testing.assert_allclose(x, 1.001, rtol=1e-6)


@pytest.mark.parametrize(
    ("support", "message"),
    [("unit", "support must be"), (((0, 1), (0, 2)), "support must be"), ((2, 1), "low is 2")],
)
def test_invalid_support_raises(support, message):
    with pytest.raises(ValueError, match=message):
        as_interval(support)
