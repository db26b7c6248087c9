"""Infer the dtypes of the variables as a fixed point of the abstractly evaluated sweep."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsample.core.checks import Check
from jaxsample.core.errors import check_condition
from jaxsample.core.pytree import PyTree, format_tree, get_tree_signature
from jaxsample.core.truncation import eval_shape_without_truncation

type CheckedSweep = Callable[[dict[str, PyTree]], tuple[dict[str, PyTree], list[Check]]]


def infer_dtypes(
    sweep: CheckedSweep, start: dict[str, PyTree], block_count: int
) -> tuple[dict[str, PyTree], list[Check]]:
    """Return the abstract result of `sweep` once its dtypes equal those of its input.

    A start of 0 may mean 0.0, or the reverse. So if `sweep` cannot be traced from `start`, it is
    retried with the integer variables cast to float, each alone and then all together, and then
    likewise with the float variables cast to int.
    """
    try:
        return _find_fixed_point(sweep, start, block_count)
    except (TypeError, FutureWarning) as error:
        for kind, dtype in ((jnp.integer, float), (jnp.floating, int)):
            names = _find_names_of_kind(kind, start)
            for cast_names in (*([name] for name in names), names):
                with contextlib.suppress(Exception):
                    cast = {name: _cast_leaves(start[name], kind, dtype) for name in cast_names}
                    return _find_fixed_point(sweep, start | cast, block_count)
        if integer_names := _find_names_of_kind(jnp.integer, start):
            error.add_note(f"{integer_names} start as integers. Start a float variable at 0.0.")
        raise


def cast_like(tree: PyTree, template: PyTree) -> PyTree:
    """Cast each leaf of `tree` to the dtype of the corresponding leaf of `template`."""
    return jax.tree.map(lambda leaf, target: leaf.astype(target.dtype), tree, template)


def check_exact_cast(label: str, original: PyTree, cast: PyTree) -> None:
    """Check that casting `original` to the integer or Boolean dtypes of `cast` changed no value."""
    for before, after in zip(jax.tree.leaves(original), jax.tree.leaves(cast), strict=True):
        if not jnp.issubdtype(after.dtype, jnp.inexact) and before.dtype != after.dtype:
            message = f"{label} holds {{value}}, which does not fit its block's {after.dtype}."
            check_condition(after.astype(before.dtype) == before, message, before)


def _find_fixed_point(
    sweep: CheckedSweep, variables: dict[str, PyTree], block_count: int
) -> tuple[dict[str, PyTree], list[Check]]:
    # A dtype can take one sweep per block to propagate to every variable that depends on it.
    for _ in range(block_count + 1):
        previous, (variables, checks) = variables, eval_shape_without_truncation(sweep, variables)
        if get_tree_signature(previous) == get_tree_signature(variables):
            return variables, checks
    raise TypeError(
        f"The dtypes of the variables do not converge: a sweep maps {format_tree(previous)} to "
        f"{format_tree(variables)}. Return a fixed dtype from each block."
    )


def _find_names_of_kind(kind: Any, variables: dict[str, PyTree]) -> list[str]:
    return [
        name
        for name, value in variables.items()
        if any(jnp.issubdtype(leaf.dtype, kind) for leaf in jax.tree.leaves(value))
    ]


def _cast_leaves(tree: PyTree, kind: Any, dtype: type) -> PyTree:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, kind) else x, tree)
