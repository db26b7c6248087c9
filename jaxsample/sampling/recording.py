"""The `record` argument: the functions whose values are stored instead of the position."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxsample.core.checks import Check
from jaxsample.core.partition import PartitionedPyTree, partition_function
from jaxsample.core.pytree import PyTree, format_tree
from jaxsample.core.validation import as_arrays, check_callable
from jaxsample.tracing.faults.key_reuse import check_deterministic
from jaxsample.tracing.faults.tracking import collect_fault_checks

Record = Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]] | Sequence[str]
CapturedRecord = PartitionedPyTree | dict[str, PartitionedPyTree] | None


def capture_record(record: Record | None) -> CapturedRecord:
    """Validate `record`, and return it as a pytree that can be an argument of `jit`."""

    def validate_and_partition(function: Any, label: str) -> PartitionedPyTree:
        check_callable(function, label, ("position",))
        return partition_function(function)

    names = [record] if isinstance(record, str) else record
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        record = {name: jax.tree_util.Partial(_get_variable, name) for name in names}
    if isinstance(record, Mapping):
        return {
            name: validate_and_partition(function, f"record[{name!r}]")
            for name, function in record.items()
        }
    return None if record is None else validate_and_partition(record, "record")


def map_record(evaluate: Callable[[Any], PyTree], record: CapturedRecord) -> PyTree:
    """Return `evaluate(record)`, or for a dict of functions the dict of `evaluate(function)`."""
    if isinstance(record, dict):
        values = {name: evaluate(function) for name, function in record.items()}
    else:
        values = evaluate(record)
    if not jax.tree.leaves(values):
        raise ValueError(f"record must return at least one array, but returned {values}.")
    return values


def check_record(record: CapturedRecord, get_positions: Callable[[], PyTree]) -> list[Check]:
    """Return per-chain checks of the user's `record` functions. Raise if one is random."""
    functions = record if isinstance(record, dict) else {None: record}
    user_functions = {
        "record" if name is None else f"record[{name!r}]": function
        for name, function in functions.items()
        if function and not _is_library_function(function)
    }
    positions = get_positions() if user_functions else None
    return [
        check
        for label, function in user_functions.items()
        for check in jax.vmap(functools.partial(_check_function, function, label))(positions)
    ]


def _get_variable(name: str, position: PyTree) -> PyTree:
    if not isinstance(position, Mapping) or name not in position:
        raise ValueError(
            f"record names {name!r}, which is not a variable of {format_tree(position):.300}. "
            "For any other value, pass a function, as in record={'energy': model.energy}."
        )
    return position[name]


def _is_library_function(function: PartitionedPyTree) -> bool:
    return str(getattr(function.value[0], "__module__", "")).startswith("jaxsample.")


def _check_function(function: PartitionedPyTree, label: str, position: PyTree) -> list[Check]:
    check_deterministic(lambda: as_arrays(function(position), "a recorded value"), label)
    return collect_fault_checks(function, label, position=position)
