"""`js.gibbs`: validate the blocks and options, and construct the kernel."""

from collections.abc import Mapping
from typing import Any, Literal

import jax

from jaxsample.core.partition import partition_tree
from jaxsample.core.validation import as_arrays
from jaxsample.gibbs_sampling.blocks.user_block import as_block
from jaxsample.gibbs_sampling.kernel import GibbsKernel, get_variable_names
from jaxsample.kernel import Kernel

Scan = Literal["systematic", "random"]


def gibbs(
    blocks: Mapping[Any, Any],
    params: Any = None,
    *,
    scan: Scan = "systematic",
    pathwise: bool = False,
) -> Kernel:
    """Return a Gibbs kernel that updates each block given the latest values of the others.

    One sweep draws `x_b ~ p(x_b | all other variables)` for each block `b` in turn. A variable is
    an array or a pytree of arrays. It has the shape of its start and the dtype that its block
    returns.

    Args:
        blocks: Maps a variable name to `conditional(key, rest, params)`, written for one chain, or
            to a block such as `js.slice(...)`. `rest` maps the names of the other variables to
            their values. A tuple of names is drawn jointly: its conditional returns a tuple in the
            same order, or a dict with those names.
        params: Any pytree, passed to every block. Its numeric leaves are traced, so new values do
            not recompile. A list of numbers becomes an array.
        scan: "systematic" updates the blocks in the order of `blocks`. "random" updates each once,
            in a permutation that is independent for every chain and sweep. With n blocks, that
            costs n times as much.
        pathwise: Declares that every draw is a smooth function of its inputs for a fixed key,
            which allows differentiation through the chain.

    Returns:
        A kernel for `js.sample`, whose position is a dict of the variables.

    Raises:
        TypeError: If `blocks` is not a non-empty mapping, a name is not a string or a tuple of
            strings, or a conditional does not take `(key, rest, params)`.
        ValueError: If a tuple repeats a name, or `scan` is unknown.
        SamplingError: If the conversion of `params` to float32 would erase the data's variation.

    Examples:
        >>> def draw_x(key, rest, a):
        ...     return a * rest["y"] + js.random.normal(key)
        >>> def draw_y(key, rest, a):
        ...     return a * rest["x"] + js.random.normal(key)
        >>> kernel = js.gibbs({"x": draw_x, "y": draw_y}, params=0.8)
        >>> js.sample(key, kernel, {"x": 0.0, "y": 0.0}, num_draws=10).draws["x"].shape
        (4, 10)
    """
    if not isinstance(blocks, Mapping) or not blocks:
        raise TypeError(
            f"blocks must be a dict from names to conditionals, but got {blocks!r:.80}."
        )
    for block_name in blocks:
        _validate_block_name(block_name)
    return GibbsKernel(
        blocks=tuple(as_block(block, repr(name)) for name, block in blocks.items()),
        params=jax.device_put(partition_tree(as_arrays(params, "params", keep_non_numeric=True))),
        names=tuple(blocks),
        random_scan=is_random_scan(scan),
        pathwise=pathwise,
        is_burn_in=False,
    )


def is_random_scan(scan: Scan) -> bool:
    """Validate `scan`, and return whether it is "random"."""
    if scan not in ("systematic", "random"):
        raise ValueError(f"scan must be 'systematic' or 'random', but got {scan!r}.")
    return scan == "random"


def _validate_block_name(block_name: Any) -> None:
    names = get_variable_names(block_name)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"Each key of blocks must be a string or a tuple of strings, but got {block_name!r}."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"The key {block_name!r} of blocks has a duplicate variable name.")
