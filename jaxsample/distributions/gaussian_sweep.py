"""The Gibbs sweep of a dense Gaussian, as a few matrix products.

Let Q be the precision with its coordinates in scan order, and write the block diagonal of Q
as RᵀR with R lower triangular. Drawing each block from its conditional, in order, is the same as
solving row i of

    R⁻ᵀQ (x - mean) = z,    z ~ N(0, I)

for xᵢ, for i = 1, 2, … in place. A panel of consecutive rows is solved at once, by multiplying
with the inverse of its lower triangle, so the sweep is exact for any choice of panels.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxsample.core.pytree import PyTree, derived, format_tree, option, pytree_dataclass
from jaxsample.core.validation import as_floats
from jaxsample.kernel import Kernel
from jaxsample.models.model_sweep import find_first_failure
from jaxsample.models.split_sums import format_resolution_failure
from jaxsample.numerics import triangular
from jaxsample.numerics.reductions import MAX_MATRIX_COLUMNS, apply_matrix
from jaxsample.random.streams import Stream, as_key
from jaxsample.random.transforms import RandomWords, draw_uniform_words, normal_quantile
from jaxsample.tracing.compilation import jit_entry_point, prevent_cpu_fusion

# Two panels skip a quarter of the arithmetic, but narrow products are slow.
_MAX_SIZE_IN_ONE_PANEL = 128

INVALID_GAUSSIAN_MESSAGE = (
    "the Gaussian is not valid. Build it outside jit for an error that names the cause"
)

Panels = tuple[Array, ...]


@pytree_dataclass
class GaussianSweep(Kernel):
    """A systematic Gibbs sweep whose state is one (chain, width) array for each panel."""

    model: Any
    means: Panels = derived()
    weights: Panels = derived()
    """For each panel, the weights of its standard normals, and then of its input panels."""
    order: tuple[int, ...] = option("order")

    def random_start(self, key: Array) -> Array:
        return self.model._sample_unchecked(as_key(key))

    def init(self, positions: PyTree) -> Panels:
        return self._split_panels(
            _permute_last_axis(as_coordinates(positions, self.model.mean), self.order)
        )

    def step(self, stream: Stream, chains: Array, state: Panels) -> Panels:
        def draw_words(chain: Array) -> RandomWords:
            return draw_uniform_words(
                stream.for_chain(chain), (len(self.order),), self.means[0].dtype
            )

        panels = list(state)
        # Splitting the random words instead of the normals saves a pass over memory.
        panel_words = zip(*map(self._split_panels, jax.vmap(draw_words)(chains)), strict=True)
        for index, words in enumerate(panel_words):
            offsets = [panel - mean for panel, mean in zip(panels, self.means, strict=True)]
            inputs = normal_quantile(words), *_select_input_panels(index, offsets)
            panels[index] = prevent_cpu_fusion(
                self.means[index] + apply_matrix(self.weights[index], *inputs)
            )
        return tuple(panels)

    def position(self, state: Panels) -> Array:
        points = _permute_last_axis(jnp.concatenate(state, axis=1), tuple(np.argsort(self.order)))
        return points.reshape(len(points), *self.model.mean.shape)

    def status(self, state: Panels) -> Array:
        # The last coordinate is a weighted sum of all the others, so any NaN propagates to it.
        is_finite = jnp.isfinite(state[-1][:, -1])
        return find_first_failure({1: is_finite, 2: self.model._is_resolved().all()})

    @property
    def failures(self) -> tuple[str, ...]:
        return (
            INVALID_GAUSSIAN_MESSAGE,
            format_resolution_failure("Gaussian's mean", self.model.mean.dtype),
        )

    def _split_panels(self, array: Array) -> Panels:
        edges = list(itertools.accumulate(mean.size for mean in self.means))
        return tuple(jnp.split(array, edges[:-1], axis=-1))


@jit_entry_point
def build_gaussian_sweep(model: Any, *, blocks: tuple[tuple[int, ...], ...]) -> GaussianSweep:
    """Return the kernel that draws each block of coordinates jointly, in the order given."""
    order = tuple(itertools.chain(*blocks))
    size = len(order)
    mean = _permute_last_axis(model.mean.reshape(size), order)
    precision = _permute_last_axis(
        _permute_last_axis(model.precision.reshape(size, size), order).T, order
    )
    rows = _compute_sweep_matrix(
        precision, np.repeat(np.arange(len(blocks)), [len(b) for b in blocks])
    )

    panel_count = size if size <= MAX_MATRIX_COLUMNS else 1 + (size > _MAX_SIZE_IN_ONE_PANEL)
    edges = np.linspace(0, size, panel_count + 1).round().astype(int)
    means, weights = [], []
    for index, (start, stop) in enumerate(itertools.pairwise(edges)):
        panel = slice(start, stop)
        triangle = jnp.tril(rows[panel, panel])
        inverse = triangular.invert_lower_triangular(triangle)
        off_triangle = rows[panel].at[:, panel].subtract(triangle)
        state_weights = jnp.split(-inverse @ off_triangle, edges[1:-1], axis=1)
        means.append(mean[panel])
        weights.append(
            jnp.concatenate([inverse, *_select_input_panels(index, state_weights)], axis=1)
        )
    return GaussianSweep(model, tuple(means), tuple(weights), order)


def _select_input_panels(index: int, panels: list[Array]) -> list[Array]:
    """Return the inputs of the panel at `index`: all panels, but not itself if its width is 1."""
    return [panel for i, panel in enumerate(panels) if i != index or panel.shape[1] > 1]


def _compute_sweep_matrix(precision: Array, block_indices: np.ndarray) -> Array:
    """Return R⁻ᵀQ."""
    if block_indices[-1] == len(block_indices) - 1:  # Single coordinates: R is diagonal.
        return precision / jnp.sqrt(jnp.diag(precision))[:, None]
    indices = jnp.asarray(block_indices)
    is_same_block = indices[:, None] == indices
    r_transposed = jnp.flip(jnp.linalg.cholesky(jnp.flip(jnp.where(is_same_block, precision, 0))))
    return jnp.where(is_same_block, r_transposed.T, solve_triangular(r_transposed, precision))


def _permute_last_axis(array: Array, order: tuple[int, ...]) -> Array:
    return array if order == tuple(range(len(order))) else array[..., np.array(order)]


def as_coordinates(positions: PyTree, mean: Array) -> Array:
    """Return the chains' positions as (chain, coordinate). Each must have the shape of `mean`."""
    if isinstance(positions, tuple | list):
        positions = jnp.stack(positions, axis=1)
    if not isinstance(positions, jax.Array) or positions.shape[1:] != mean.shape:
        position = jax.tree.map(lambda leaf: leaf[0], positions)
        raise ValueError(
            f"A position of this Gaussian has shape {mean.shape}, but each chain got "
            f"{format_tree(position)}. For one start per chain, pass js.per_chain(positions)."
        )
    return as_floats(positions, "start").astype(mean.dtype).reshape(len(positions), -1)
