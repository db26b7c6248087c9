import jax
import numpy as np
import pytest

from jaxsample.core.sharding import ChainSharding


def test_shard_boundaries_are_multiples(mesh):
    sharding = ChainSharding.create(70, mesh, multiple=32)
    assert (sharding.chains_per_device, sharding.padding_count) == (32, 58)


def test_invalid_mesh_raises():
    with pytest.raises(TypeError, match="mesh must be a"):
        ChainSharding.create(4, jax.devices())


def test_indices_and_mean_exclude_padding(mesh):
    sharding = ChainSharding.create(6, mesh)

    def subtract_mean(_, fractions):
        return sharding.get_chain_indices(), fractions - sharding.all_reduce_mean(fractions)

    @jax.jit
    def run_sharded(fractions):
        padded = sharding.pad_chains(fractions)
        return sharding.remove_padding(sharding.shard_map(subtract_mean, None, padded))

    fractions = np.linspace(0, 1, 6, dtype=np.float32)
    indices, centered = run_sharded(sharding.put_on_mesh(fractions))
    np.testing.assert_array_equal(indices, np.arange(6))
    np.testing.assert_allclose(centered, fractions - 0.5, atol=1e-6)
