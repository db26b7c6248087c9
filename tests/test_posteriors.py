"""Classic Bayesian models, compared with their published or recomputed posteriors."""

import pytest

import jaxsample as js
from benchmarks import posteriors
from benchmarks.data import find_data_directory
from tests.helpers import KEY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.skipif(
        not find_data_directory("posteriors"), reason="needs $JAXSAMPLE_DATA/posteriors"
    ),
]
# A sweep of the mixture updates 1,000 labels, and its reference's error dominates the tolerance.
CHAIN_COUNTS = {"low_dim_gauss_mix": 32}


@pytest.mark.parametrize("name", posteriors.MODELS)
def test_means_and_sds_match_the_reference(name):
    posterior = posteriors.load(name)
    kernel, start, record = posteriors.MODELS[name](posterior["data"])
    sizes = {"num_chains": CHAIN_COUNTS.get(name, 128), "num_draws": 2000, "burn_in": 300}
    run = js.sample(KEY, kernel, start, record=record, **sizes)
    estimates = posteriors.compare_with_reference(run.draws, posterior)
    assert len(estimates) == 2 * len(posterior.get("recomputed") or posterior["reference"])
    assert [estimate for estimate in estimates if not estimate.is_within_tolerance] == []
