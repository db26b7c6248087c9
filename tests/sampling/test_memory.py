"""A run that cannot fit raises before it allocates anything."""

import jax.numpy as jnp
import pytest

import jaxsample as js
from tests.sampling.checksum_kernel import sample_checksums


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"800\.0 TB.*thin=.*record=.*streaming"),
        ({"store": "host"}, r"800\.0 TB.*host has.*thin="),
        (
            {"record": lambda _: jnp.zeros(10**6), "store": js.streaming(covariance=True)},
            "covariance=False",
        ),
    ],
)
def test_memory_error_gives_the_size_and_a_remedy(options, message):
    with pytest.raises(MemoryError, match=message):
        sample_checksums(num_chains=10**5, num_draws=10**9, **options)
