"""Tracing the library's programs on a mesh with explicit axes, the default of `jax.make_mesh`.

On explicit axes a sharding is part of an array's type, and gathers, reshapes and loop carries
raise unless they are annotated. The library is written for automatic axes.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, use_abstract_mesh

from jaxsample.core.pytree import PyTree

_CLOSURE_NOTE = (
    "A function passed to jaxsample closes over an array on explicit mesh axes, so it is traced "
    "under JAX's explicit sharding rules. Pass that array in `params` or a jax.tree_util.Partial."
)


def call_on_any_mesh(
    function: Callable[..., PyTree],
    arguments: tuple[PyTree, ...],
    *,
    constants: list[Any],
    is_nested: bool,
    is_elementwise: bool,
) -> PyTree:
    """Trace `function(*arguments)`, whatever the axis types of the mesh and of the arguments.

    Args:
        function: A function of arrays that is written for automatic axes.
        arguments: Pytrees of tracers.
        constants: Everything that user-defined functions inside `function` may close over.
        is_nested: Whether the caller is another entry point of the library.
        is_elementwise: Whether a result takes the sharding of an argument that broadcasts to it.
            Other results are replicated over the explicit axes.
    """
    context, leaves = jax.sharding.get_abstract_mesh(), jax.tree.leaves(arguments)
    constants_mesh = _find_explicit_mesh(constants)
    mesh = context if context.explicit_axes else constants_mesh or _find_explicit_mesh(leaves)
    if mesh is None:
        return function(*arguments)
    if not context.empty and not context.explicit_axes:  # A sampler's `mesh` argument is active.
        return function(*_replicate_tree(arguments, context))
    # JAX rejects a constant whose axis types differ from the context's, and the jaxpr passes
    # assume one context. Then the axes stay explicit: replicated arrays need no annotation.
    automatic_axes = () if constants_mesh or is_nested else mesh.explicit_axes
    inner_mesh = mesh.update_axis_types(dict.fromkeys(automatic_axes, AxisType.Auto))
    with use_abstract_mesh(inner_mesh):
        results = function(*_replicate_tree(arguments, inner_mesh))
    templates = leaves if is_elementwise and not is_nested else []
    with use_abstract_mesh(mesh):
        return jax.reshard(results, _match_shardings(results, templates))


def add_closure_note(error: Exception, constants: list[Any]) -> None:
    """Add the remedy to JAX's sharding error, if a closed-over array kept the axes explicit."""
    is_new = _CLOSURE_NOTE not in getattr(error, "__notes__", ())
    if is_new and re.search("mesh|shard", str(error), re.I) and _find_explicit_mesh(constants):
        error.add_note(_CLOSURE_NOTE)


def _find_explicit_mesh(values: list[Any]) -> AbstractMesh | None:
    meshes = (jax.typeof(value).sharding.mesh for value in values if isinstance(value, jax.Array))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _replicate_tree(tree: PyTree, mesh: AbstractMesh) -> PyTree:
    """Type arrays as replicated on `mesh`. XLA still chooses the sharding on automatic axes."""
    return jax.reshard(tree, NamedSharding(mesh, PartitionSpec()))


def _match_shardings(results: PyTree, templates: list[Any]) -> PyTree:
    """Return the spec of the first sharded template whose shape ends each result's shape."""

    def match_sharding(result: jax.Array) -> PartitionSpec:
        for template in templates:
            spec, leading_count = jax.typeof(template).sharding.spec, result.ndim - template.ndim
            if any(spec) and result.shape[leading_count:] == template.shape:
                return PartitionSpec(*[None] * leading_count, *spec)
        return PartitionSpec()

    return jax.tree.map(match_sharding, results)
