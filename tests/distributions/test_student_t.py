import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from jaxsample.distributions.student_t import StudentT
from tests.helpers import KEY, assert_ks_test_passes, make_random_precision


@pytest.mark.parametrize("degrees_of_freedom", [1, 5, 1e6])
def test_draws_and_density_agree_with_scipy(degrees_of_freedom):
    location, matrix = np.arange(3.0), make_random_precision(3)
    student = StudentT(
        js.Gaussian.from_covariance(location, matrix), jnp.float32(degrees_of_freedom)
    )
    points = np.asarray(student.sample(KEY, (100, 50)))
    expected = stats.multivariate_t(location, matrix, df=degrees_of_freedom).logpdf(points)
    np.testing.assert_allclose(student.log_prob(points), expected, rtol=1e-4)
    offsets = points - location
    f_statistics = (offsets @ np.linalg.inv(matrix) * offsets).mean(axis=-1)
    assert_ks_test_passes(f_statistics, stats.f(3, degrees_of_freedom).cdf)
