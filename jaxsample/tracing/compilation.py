"""The jit cache of the library's entry points, and platform-specific compilation controls."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsample.core.partition import (
    StaticLeaf,
    WeakStaticLeaf,
    find_partitioned_trees,
    restore_references,
    weaken_references,
)
from jaxsample.core.pytree import PyTree
from jaxsample.core.trace_state import is_eager
from jaxsample.tracing.closure_hash import compute_fingerprint, find_reachable_arrays
from jaxsample.tracing.explicit_axes import add_closure_note, call_on_any_mesh

# XLA's default width is 256 bits. The option is per program, and has no effect without AVX-512.
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}

# The name scope of the library's own equations, in which the fault checks detect no faults.
LIBRARY_SCOPE = "jaxsample"

_IS_CPU_ONLY = jax.make_user_context(False)
_IS_NESTED = jax.make_user_context(False)


def get_default_device() -> Any:
    """Return the device on which uncommitted arrays are computed, by `jax.default_device`."""
    default = jax.config.jax_default_device
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def jit_entry_point[F: Callable[..., Any]](function: F, is_elementwise: bool = False) -> F:
    """Like `jax.jit`, with static keyword arguments and the cache of `get_jitted_function`.

    Arguments may be sharded over explicit mesh axes. Results are replicated over those axes, unless
    `is_elementwise`: then a result has the sharding of an argument that broadcasts to it.
    """

    @functools.wraps(function)
    def call_jitted(*arguments: Any, **static_arguments: Any) -> Any:
        static_items = tuple(static_arguments.items())
        jitted = get_jitted_function(function, arguments, static_items, (), is_elementwise)
        return jitted(*arguments)

    return cast(F, call_jitted)


def get_jitted_function(
    function: Callable[..., Any],
    example: PyTree,
    static_items: tuple[tuple[str, Any], ...] = (),
    donated: int | tuple[int, ...] = (),
    is_elementwise: bool = False,
) -> Callable[..., Any]:
    """Return `function` jitted, from a cache that is invalidated when a user's global changes.

    Args:
        function: Takes pytrees as positional arguments.
        example: Has the same static leaves in its `PartitionedPyTree` nodes as the arguments. If
            a value that those leaves reference has changed, `function` is traced again.
        static_items: Hashable keyword arguments of `function`, as (name, value) pairs.
        donated: The indices of the arguments whose buffers are donated.
        is_elementwise: As for `jit_entry_point`.
    """
    trees = find_partitioned_trees(example)
    leaves = tuple(leaf.to_weak_leaf() for tree in trees for leaf in tree.static_leaves if leaf)
    # JAX accepts compiler options only for the outermost program.
    is_outermost = is_eager()
    entry = _get_cache_entry(leaves, function, static_items, donated, is_elementwise, is_outermost)
    node_types = [tree.node_types for tree in trees]

    def get_static_values() -> list[Any]:
        return [[leaf.value for leaf in leaves], node_types]

    jitted = entry.jitted
    if jitted is not None and entry.fingerprint == compute_fingerprint(get_static_values()):
        return jitted

    @functools.wraps(function)
    def call_in_library_context(*tracers: Any) -> Any:
        is_cpu_only = _is_cpu_only() if is_outermost else _IS_CPU_ONLY.value
        is_nested = _IS_NESTED.value
        with (
            use_standard_config(),
            _IS_CPU_ONLY(is_cpu_only),
            _IS_NESTED(True),
            jax.named_scope(LIBRARY_SCOPE),
        ):
            result = call_on_any_mesh(
                functools.partial(function, **dict(static_items)),
                restore_references(tracers),
                constants=find_reachable_arrays(get_static_values()),
                is_nested=is_nested,
                is_elementwise=is_elementwise,
            )
        # Computed after tracing, so that a function's side effects do not invalidate the entry.
        entry.fingerprint = compute_fingerprint(get_static_values())
        return result

    # The checks of user-defined functions read their jaxprs, so they need `jit` enabled.
    call_jitted = jax.disable_jit(False)(
        jax.jit(
            call_in_library_context,
            compiler_options=COMPILER_OPTIONS if is_outermost else None,
            inline=not is_outermost,
            donate_argnums=donated,
        )
    )

    def call_with_weak_references(*arguments: Any) -> Any:
        try:
            # JAX's caches hold the treedef of the arguments for the lifetime of the program.
            return call_jitted(*weaken_references(arguments))
        except Exception as error:
            add_closure_note(error, find_reachable_arrays(get_static_values()))
            raise

    jitted = entry.jitted = call_with_weak_references if leaves else call_jitted
    return jitted


def _is_cpu_only() -> bool:
    return jax.default_backend() == get_default_device().platform == "cpu"


@contextlib.contextmanager
def use_standard_config() -> Iterator[None]:
    """Fix the JAX options that affect tracing, whatever values the user has set."""
    with (
        # By default a GPU rounds matmul operands to 10 bits and a TPU to 7, which biases draws.
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@contextlib.contextmanager
def allow_scalar_transfers() -> Iterator[None]:
    """Allow host-to-device transfers, for eager setup code that uses Python scalars."""
    with jax.transfer_guard_host_to_device("allow"):
        yield


class _CacheEntry:
    """A jitted function, released with its constants once any weakly held static leaf is freed."""

    def __init__(self, static_leaves: tuple[StaticLeaf, ...]) -> None:
        self.jitted: Callable[..., Any] | None = None
        self.fingerprint: list[Any] | None = None
        self._references = [
            weakref.ref(leaf.value, self._release_program)
            for leaf in static_leaves
            if isinstance(leaf, WeakStaticLeaf)
        ]

    def _release_program(self, _: Any) -> None:
        self.jitted = self.fingerprint = None


@functools.lru_cache(maxsize=256)
def _get_cache_entry(static_leaves: tuple[StaticLeaf, ...], *cache_key: Any) -> _CacheEntry:
    return _CacheEntry(static_leaves)


def dispatch_by_platform[T](
    *operands: Any, cpu: Callable[..., T], accelerator: Callable[..., T]
) -> T:
    """Return `cpu(*operands)` or `accelerator(*operands)`, by the platform of the program.

    Both are traced, except in an eager call of an entry point on a CPU.
    """
    if _IS_CPU_ONLY.value:
        return cpu(*operands)
    return lax.platform_dependent(*operands, cpu=cpu, default=accelerator)


def prevent_cpu_fusion(tree: PyTree) -> PyTree:
    """Return `tree` with an optimization barrier on each leaf on a CPU, and unchanged elsewhere.

    On a CPU, a large fusion is one long dependency chain with little instruction-level parallelism.
    On a GPU, it saves kernel launches.
    """
    add_barriers = functools.partial(jax.tree.map, lax.optimization_barrier)
    return dispatch_by_platform(tree, cpu=add_barriers, accelerator=lambda tree: tree)


@custom_vmap
def reduce_any_over_vmap(condition: Array) -> Array:
    """Return the logical OR of a scalar `condition` over the axes of every enclosing `vmap`.

    The result is unbatched, so a `lax.cond` on it does not become a select of both branches.
    """
    return condition


reduce_any_over_vmap.def_vmap(
    lambda axis_size, is_batched, conditions: (reduce_any_over_vmap(conditions.any()), False)
)
