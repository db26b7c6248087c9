"""Collapsed Gibbs sampling: draw each site given the sufficient statistics of the other sites."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.errors import check_condition
from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.pytree import PyTree, format_tree, pytree_dataclass
from jaxsample.core.truncation import eval_shape_without_truncation
from jaxsample.core.validation import as_array, as_arrays, as_floats, check_callable
from jaxsample.gibbs_sampling.blocks.base import Block, BlockInput, BlockOutput, check_finite_result
from jaxsample.random.streams import make_stream

type _SiteAndValue = tuple[Array, Array]


def site_by_site(conditional: Callable[..., Any], tally: Callable[..., Any], empty: Any) -> Block:
    """Return a collapsed Gibbs block, which draws the entries along its first axis in turn.

    Each update recomputes the sufficient statistics S of all sites from `empty`, so they never
    become stale or accumulate rounding error. Then, for each site i:

        S ← tally(S, i, xᵢ, −1, rest, params)
        xᵢ ← conditional(key, i, S, rest, params)
        S ← tally(S, i, xᵢ, +1, rest, params)

    The value must be one array, and its start sets the number of sites. A chain fails if `tally`
    ignores `weight` or uses an out-of-bounds index.

    Args:
        conditional: `conditional(key, site, statistics, rest, params)` returns the new value of
            the site with index `site`. `statistics` excludes that site.
        tally: `tally(statistics, site, value, weight, rest, params)` returns the statistics with
            the site's value added (`weight=1`) or removed (`weight=-1`).
        empty: The statistics of zero sites: any pytree of arrays.

    Returns:
        A block for `js.gibbs`.

    Raises:
        TypeError: If `conditional` or `tally` has other parameters, or `empty` is not numeric.

    Examples:
        Three Bernoulli variables whose shared uniform probability is integrated out:

        >>> def tally(count, site, value, weight, rest, params):
        ...     return count + weight * value
        >>> def draw_site(key, site, count, rest, params):
        ...     return js.random.bernoulli(key, (count + 1) / 4)
        >>> kernel = js.gibbs({"z": js.site_by_site(draw_site, tally, empty=0)})
        >>> js.sample(key, kernel, {"z": [0, 0, 1]}, num_draws=10).draws["z"].shape
        (4, 10, 3)
    """
    check_callable(conditional, "conditional", ("key", "site", "statistics", "rest", "params"))
    check_callable(tally, "tally", ("statistics", "site", "value", "weight", "rest", "params"))
    return CollapsedGibbsBlock(
        partition_function(conditional), partition_function(tally), as_arrays(empty, "empty")
    )


@pytree_dataclass
class CollapsedGibbsBlock(Block):
    """The block of `js.site_by_site`."""

    conditional: PartitionedPyTree
    tally: PartitionedPyTree
    empty: PyTree

    def update(self, inputs: BlockInput) -> BlockOutput:
        key, values, rest, params, *_ = inputs
        if not isinstance(values, jax.Array) or values.shape[:1] in ((), (0,)):
            raise ValueError(
                "The value of a js.site_by_site block must be one array with a non-empty first "
                f"axis, but got {format_tree(values)}."
            )
        stream, sites = make_stream(key), jnp.arange(len(values))

        def apply_tally(statistics: PyTree, site: Array, value: Array, weight: int) -> PyTree:
            result = self.tally(statistics, site, value, weight, rest, params)
            if jax.tree.map(jnp.shape, result) != jax.tree.map(jnp.shape, statistics):
                raise ValueError(
                    f"tally must return statistics like {format_tree(statistics)}, "
                    f"but returned {format_tree(result)}."
                )
            return result

        def resample_site(statistics: PyTree, entry: _SiteAndValue) -> tuple[PyTree, Array]:
            site, value = entry
            statistics = apply_tally(statistics, site, value, -1)

            def draw_value(key: Array) -> Array:
                result = self.conditional(key, site, statistics, rest, params)
                return as_array(result, "the site's new value")

            site_inputs = inputs._replace(key=stream.fold_in(site).as_key())
            new_value = site_inputs.draw_with_checks(
                self.conditional, draw_value, is_conditional=True, site=site, statistics=statistics
            )
            check_finite_result(new_value, "its conditional")
            return apply_tally(statistics, site, new_value, 1), new_value

        def add_site(statistics: PyTree, entry: _SiteAndValue) -> tuple[PyTree, None]:
            site, value = entry
            arguments = {"site": site, "statistics": statistics, "a site's value": value}
            result = inputs.call_with_checks(
                self.tally, lambda: apply_tally(statistics, site, value, 1), **arguments
            )
            return result, None

        empty = _cast_to_result_dtypes(
            lambda statistics: resample_site(statistics, (sites[0], values[0]))[0], self.empty
        )
        totals, _ = lax.scan(add_site, empty, (sites, values))
        check_condition(
            _uses_weight(lambda x, weight: apply_tally(x, sites[0], values[0], weight), empty),
            "its tally returned the same statistics for weight=1 and weight=-1. Multiply each "
            "increment by the weight.",
        )
        return BlockOutput(lax.scan(resample_site, totals, (sites, values))[1])


def _cast_to_result_dtypes(update: Callable[[PyTree], PyTree], empty: PyTree) -> PyTree:
    """Cast `empty` to the dtypes of `update(empty)`, so that it can be a loop carry."""
    try:
        template = eval_shape_without_truncation(update, empty)
    except FutureWarning:  # A scatter would truncate: an integer 0 in `empty` means 0.0.
        floats = jax.tree.map(lambda leaf: as_floats(leaf, "empty"), empty)
        template = eval_shape_without_truncation(update, floats)
    return jax.tree.map(lambda leaf, target: jnp.asarray(leaf, target.dtype), empty, template)


def _uses_weight(apply_tally: Callable[[PyTree, int], PyTree], empty: PyTree) -> Array:
    """Return False if some statistic accumulates the same increment for both weights."""

    def are_different(first: Array, second: Array) -> Array:
        first, second = jnp.asarray(first) * 1.0, jnp.asarray(second) * 1.0
        return (abs(first - second) > 1e-3 * abs(second)).any()

    def ignores_weight(empty: Array, added: Array, removed: Array, reverted: Array) -> Array:
        # Toggling a parity (reverted == empty) or overwriting an entry (reverted == added) is
        # correct without the weight.
        is_symmetric = jnp.all(added == removed)
        return is_symmetric & are_different(reverted, empty) & are_different(reverted, added)

    added = apply_tally(empty, 1)
    flags = jax.tree.map(
        ignores_weight, empty, added, apply_tally(empty, -1), apply_tally(added, -1)
    )
    return ~jnp.array(jax.tree.leaves(flags), bool).any()
