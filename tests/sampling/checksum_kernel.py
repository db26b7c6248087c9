"""A kernel that compiles quickly, and whose draws change with any error in the order of noise."""

import jax
import jax.numpy as jnp

import jaxsample as js


@js.pytree_dataclass
class ChecksumKernel(js.Kernel):
    """A position is (the number of sweeps, an order-dependent checksum of all noise)."""

    cache_key: str = js.static(default="cpu")
    """Separates the programs that are compiled while a test patches a module constant."""

    failures = ()

    def init(self, positions):
        return positions.astype(jnp.uint32).T

    def step(self, stream, chains, state):
        word = jax.vmap(lambda chain: stream.for_chain(chain).draw_words(()))(chains)
        return jnp.stack([state[0] + 1, 31 * state[1] + word])

    def position(self, state):
        return state.T

    def status(self, state):
        return jnp.zeros(state.shape[1], jnp.int32)


def sample_checksums(start=(0, 0), cache_key="cpu", **options):
    start = list(start) if isinstance(start, tuple) else start
    return js.sample(jax.random.key(0), ChecksumKernel(cache_key), start, **options)
