"""The Gibbs kernel: a sweep over named blocks, vectorized over chains."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.core.checks import Check, Failure, all_checks_pass
from jaxsample.core.errors import UNKNOWN_CAUSE_MESSAGE, fill_invalid
from jaxsample.core.partition import PartitionedPyTree
from jaxsample.core.pytree import (
    PyTree,
    count_rows,
    derived,
    format_tree,
    get_structure_and_shapes,
    option,
    pytree_dataclass,
    select_tree,
)
from jaxsample.gibbs_sampling.block_statistics import collect_block_statistics
from jaxsample.gibbs_sampling.blocks.base import Block, BlockInput, BlockOutput, Rest
from jaxsample.gibbs_sampling.dtype_inference import cast_like, check_exact_cast, infer_dtypes
from jaxsample.gibbs_sampling.error_notes import add_block_notes
from jaxsample.kernel import Kernel, KernelStatistics
from jaxsample.random.streams import Stream
from jaxsample.random.transforms import draw_permutation
from jaxsample.tracing.check_collection import collect_checks
from jaxsample.tracing.compilation import prevent_cpu_fusion
from jaxsample.tracing.gradients import forbid_differentiation
from jaxsample.tracing.unrolling import unroll_small_reductions

BlockName = str | tuple[str, ...]
Variables = dict[str, Any]

# The name of the only variable of a kernel whose position is not a dict. Checkpoints store it.
UNNAMED_VARIABLE = "<x>"

_NOT_DIFFERENTIABLE_MESSAGE = (
    "Differentiating through a Gibbs sweep is wrong unless every draw is a smooth function of "
    "its inputs for a fixed key; if so, pass pathwise=True to js.gibbs."
)


class GibbsState(NamedTuple):
    """The variables, the first failed check, and the tuning state (or None) of each block."""

    variables: Variables
    failure: Failure
    tunings: tuple[PyTree, ...]


class BlockResult(NamedTuple):
    """All variables of one chain after a block update, with that block's checks and tuning."""

    variables: Variables
    checks: list[Check]
    tuning: PyTree


@pytree_dataclass
class GibbsKernel(Kernel):
    """A sweep over blocks that are written for one chain, vectorized with `vmap`."""

    blocks: tuple[Block, ...]
    params: PartitionedPyTree
    names: tuple[BlockName, ...] = option("names")
    random_scan: bool = option("random_scan")
    pathwise: bool = derived(is_static=True)
    is_burn_in: bool = derived(is_static=True)

    def init(self, positions: PyTree) -> GibbsState:
        if self.names == (UNNAMED_VARIABLE,):
            positions = {UNNAMED_VARIABLE: positions}
        _validate_start_names(self.names, positions)
        first_chain = jax.tree.map(lambda leaf: leaf[0], positions)
        template, checks = infer_dtypes(self._trace_sweep, first_chain, len(self.blocks))
        variables = cast_like(positions, template)
        failure = Failure.create((check.message for check in checks), (count_rows(variables),))
        failure = failure.extend(jax.vmap(self._check_start)(positions, variables))
        return GibbsState(variables, failure, jax.vmap(self._init_tunings)(variables))

    @property
    def chains_together(self) -> int:
        return max(block.chains_together for block in self.blocks)

    def statistics(self, tuning: PyTree) -> KernelStatistics | None:
        tunings = {
            "_".join(get_variable_names(name)): block_tuning
            for name, block_tuning in zip(self.names, tuning or (), strict=False)
            if block_tuning is not None
        }
        return collect_block_statistics(tunings) if tunings else None

    def warming_up(self) -> Kernel:
        has_burn_in = any(block.has_burn_in for block in self.blocks)
        return dataclasses.replace(self, is_burn_in=True) if has_burn_in else self

    def tuning(self, state: GibbsState) -> PyTree:
        return state.tunings if jax.tree.leaves(state.tunings) else None

    def with_tuning(self, state: GibbsState, tuning: PyTree) -> GibbsState:
        # Every tuning state preserves the target, so a compatible one may be another kernel's.
        if get_structure_and_shapes(tuning) != get_structure_and_shapes(state.tunings):
            return state
        return state._replace(tunings=cast_like(tuning, state.tunings))

    def step(self, stream: Stream, chains: Array, state: GibbsState) -> GibbsState:
        # One stream per block, and a last one for the permutation of a random scan.
        stream_fields = list(zip(*stream.fold_in(jnp.arange(len(self.blocks) + 1)), strict=True))

        def sweep_chain(chain_index: Array, state: GibbsState) -> GibbsState:
            streams = [Stream(*fields).for_chain(chain_index) for fields in stream_fields]
            return self._sweep_chain(streams, chain_index, state)

        def sweep_chains() -> GibbsState:
            return jax.vmap(sweep_chain)(chains, state)

        if self.pathwise:
            return sweep_chains()
        return forbid_differentiation(sweep_chains, _NOT_DIFFERENTIABLE_MESSAGE)

    def position(self, state: GibbsState) -> PyTree:
        return state.variables.get(UNNAMED_VARIABLE, state.variables)

    def status(self, state: GibbsState) -> Array:
        return state.failure.code

    def get_failure(self, state: GibbsState) -> Failure:
        return state.failure

    def check_final_state(self, state: GibbsState) -> list[Check]:
        def check_block(index: int, variables: Variables) -> list[Check]:
            inputs = self._make_block_input(index, jax.random.key(0), variables, None, 0)
            check = functools.partial(self.blocks[index].check_final_value, inputs)
            return self._collect_block_checks(index, check)[1]

        def check_chain(variables: Variables) -> list[Check]:
            indices = range(len(self.blocks))
            return [check for index in indices for check in check_block(index, variables)]

        return jax.vmap(check_chain)(lax.stop_gradient(state.variables))

    def update_block(
        self,
        block_index: int,
        key: Array,
        variables: Variables,
        tuning: PyTree = None,
        chain_index: Any = 0,
    ) -> BlockResult:
        """Update one block of one chain. If a check fails, its new value is the sentinel."""
        name, block = self.names[block_index], self.blocks[block_index]
        value = _get_block_value(name, variables)

        def update_value() -> BlockOutput:
            block_tuning = block.init_tuning(value) if tuning is None else tuning
            inputs = self._make_block_input(block_index, key, variables, block_tuning, chain_index)
            return block.update(inputs)

        try:
            output, checks = unroll_small_reductions(
                lambda: self._collect_block_checks(block_index, update_value)
            )
        except Exception as error:
            add_block_notes(error, repr(name), variables, self.params.value)
            raise
        new_value = _match_structure(name, output.value, value)
        new_value = prevent_cpu_fusion(fill_invalid(all_checks_pass(checks), new_value))
        updates = {name: new_value} if isinstance(name, str) else zip(name, new_value, strict=True)
        return BlockResult(variables | dict(updates), checks, output.tuning)

    def _sweep_chain(
        self, streams: list[Stream], chain_index: Array, state: GibbsState
    ) -> GibbsState:
        def apply_block(index: int, state: GibbsState) -> GibbsState:
            key, tunings = streams[index].as_key(), list(state.tunings)
            result = self.update_block(index, key, state.variables, tunings[index], chain_index)
            tunings[index] = cast_like(result.tuning, tunings[index])
            failure = state.failure.update(result.checks)
            return GibbsState(cast_like(result.variables, state.variables), failure, tuple(tunings))

        def apply_selected_block(state: GibbsState, selected: Array) -> tuple[GibbsState, None]:
            # `selected` differs between chains, so every block runs and one result is kept.
            for index in range(len(self.blocks)):
                state = select_tree(selected == index, apply_block(index, state), state)
            return state, None

        if self.random_scan:
            order = draw_permutation(streams[-1], len(self.blocks))
            return lax.scan(apply_selected_block, state, order)[0]
        for index in range(len(self.blocks)):
            state = apply_block(index, state)
        return state

    def _trace_sweep(self, variables: Variables) -> tuple[Variables, list[Check]]:
        """Update every block without casting its result, for abstract evaluation."""
        checks: list[Check] = []
        for index in range(len(self.blocks)):
            variables, block_checks, _ = self.update_block(index, jax.random.key(0), variables)
            checks += block_checks
        return variables, checks

    def _make_block_input(
        self, index: int, key: Array, variables: Variables, tuning: PyTree, chain_index: Any
    ) -> BlockInput:
        names = get_variable_names(self.names[index])
        rest = Rest({name: variables[name] for name in variables if name not in names}, names)
        value = _get_block_value(self.names[index], variables)
        return BlockInput(key, value, rest, self.params.value, tuning, self.is_burn_in, chain_index)

    def _collect_block_checks[T](
        self, index: int, compute: Callable[[], T]
    ) -> tuple[T, list[Check]]:
        """Return `compute()` and its checks, with the block name prefixed to their messages."""
        result, checks = collect_checks(compute)
        # Generic messages go last: a kernel built from an invalid model names the cause later.
        checks.sort(key=lambda check: check.message == UNKNOWN_CAUSE_MESSAGE)
        name = self.names[index]
        prefix = (
            "the kernel failed: " if name == UNNAMED_VARIABLE else f"the block {name!r} failed: "
        )
        return result, [dataclasses.replace(x, message=prefix + x.message) for x in checks]

    def _check_start(self, start: Variables, variables: Variables) -> list[Check]:
        """Return the checks of one chain's `start`, whose cast values are `variables`."""

        def check_casts() -> None:
            for name in variables:
                label = "the start" if name == UNNAMED_VARIABLE else f"the start of {name!r}"
                check_exact_cast(label, start[name], variables[name])

        checks = collect_checks(check_casts)[1]
        for index, (name, block) in enumerate(zip(self.names, self.blocks, strict=True)):
            check = functools.partial(block.check_start, _get_block_value(name, variables))
            checks += self._collect_block_checks(index, check)[1]
        return checks

    def _init_tunings(self, variables: Variables) -> tuple[PyTree, ...]:
        pairs = zip(self.names, self.blocks, strict=True)
        return tuple(block.init_tuning(_get_block_value(name, variables)) for name, block in pairs)


def get_variable_names(block_name: BlockName) -> tuple[str, ...]:
    """Return the names of the variables that a block updates."""
    return block_name if isinstance(block_name, tuple) else (block_name,)


def _get_block_value(block_name: BlockName, variables: Variables) -> PyTree:
    if isinstance(block_name, str):
        return variables[block_name]
    return tuple(variables[name] for name in block_name)


def _match_structure(block_name: BlockName, result: PyTree, value: PyTree) -> PyTree:
    """Return a block's `result` in the structure of its `value`, or raise `ValueError`."""
    if isinstance(block_name, tuple):
        if isinstance(result, Mapping) and set(result) == set(block_name):
            result = tuple(result[name] for name in block_name)
        elif isinstance(result, list) or getattr(result, "shape", ())[:1] == (len(block_name),):
            result = tuple(result)
    if get_structure_and_shapes(result) != get_structure_and_shapes(value):
        raise ValueError(
            f"The block {block_name!r} returned {format_tree(result)}, but its start is "
            f"{format_tree(value)}. Their shapes must match: a start is not broadcast, and a "
            "column in params can broadcast a vector to a matrix. Blocks are written for one "
            "chain; for one start per chain, pass js.per_chain(positions)."
        )
    return result


def _validate_start_names(block_names: tuple[BlockName, ...], start: PyTree) -> None:
    expected = list(dict.fromkeys(name for x in block_names for name in get_variable_names(x)))
    requirement = f"start must be a dict with the blocks' variables, {expected}"
    if not isinstance(start, dict):
        raise ValueError(f"{requirement}, but got {type(start).__name__}.")
    missing = [name for name in expected if name not in start]
    extra = [name for name in start if name not in expected]
    if missing and extra:
        remedy = f"It lacks {missing}, and no block draws {extra}: check the spelling."
    elif missing:
        remedy = f"Add {missing}: even a variable that is drawn first needs a start, for its shape."
    elif extra:
        remedy = f"No block draws {extra}. Values that are not sampled belong in params."
    else:
        return
    raise ValueError(f"{requirement}, but got {list(start)}. {remedy}")
