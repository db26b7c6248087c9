"""Exact enumeration, compared with closed forms and published values."""

import jax
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import assert_trees_close

RBM = js.RBM.from_weights([[1.0]])


def test_log_partition_of_smallest_rbm():
    assert_trees_close(js.exact(RBM).log_partition, 1.743668)


@pytest.mark.slow
def test_critical_lattice_matches_kaufman():
    """The values are from Kaufman (1949)."""
    distribution = js.exact(js.Ising.lattice((4, 4), beta=0.4406867935))
    assert_trees_close(distribution.log_partition, 15.5219155)
    assert_trees_close(distribution.mean_energy / 16, -1.5656238)


@pytest.mark.slow
def test_gradient_of_log_partition_is_expectation():
    def compute_log_partition(params):
        return js.exact(RBM.with_params(params), beta=0.8).log_partition

    gradient = jax.jit(jax.grad(compute_log_partition))(RBM.params)
    marginals = js.exact(RBM, beta=0.8).marginals
    assert_trees_close(gradient["visible_bias"], 0.8 * marginals["visible"][:, 1])


@pytest.mark.slow
def test_infinite_beta_is_uniform_over_ground_states():
    distribution = js.exact(js.Ising.lattice(3, beta=np.inf))
    assert_trees_close(distribution.probabilities, np.array([0.5, 0, 0, 0, 0, 0, 0, 0.5]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.exact(js.Ising.lattice((100, 100))), r"2\^10000 states"),
        (lambda: js.exact(js.GaussianField.lattice(3, site_precision=1)), "must be an Ising"),
        (lambda: js.exact(RBM, beta=[1, 2]), "one beta .* 2 chains"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
