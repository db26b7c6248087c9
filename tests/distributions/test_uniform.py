import jax
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_ks_test_passes

sample_under_jit = jax.jit(lambda low, high: js.Uniform(low, high).sample(KEY))


def test_box_is_one_joint_distribution():
    box = js.Uniform([0, -2], 2)
    assert_ks_test_passes((np.asarray(box.sample(KEY, (200, 100))) - [0, -2]) / [2, 4], "uniform")
    log_probs = box.log_prob([[1, 1], [1, 3], [np.nan, 1]])
    np.testing.assert_allclose(log_probs, [-np.log(8), -np.inf, np.nan], rtol=1e-6)


@pytest.mark.parametrize(("low", "high"), [(1.0, 0.0), (1.0, 1.0), (0.0, np.inf)])
def test_invalid_bounds_raise_or_give_nan(low, high):
    with pytest.raises(js.SamplingError, match="finite low < high"):
        js.Uniform(low, high)
    assert np.isnan(sample_under_jit(low, high))
