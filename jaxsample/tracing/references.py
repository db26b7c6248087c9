"""Walking the Python objects that a user-defined function references.

The jit cache uses this to detect a changed global or closure variable, and checkpoints use it to
identify a call. The order of a walk determines the digests that checkpoints store.
"""

import collections
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


class ReferenceWalk:
    """An iterative traversal of an object graph, which may have cycles.

    Iterating yields the roots and every entry that is passed to `push` meanwhile, in preorder or
    breadth first. The caller selects the children of an object, and whether to mark it as visited.
    """

    def __init__(self, roots: Iterable[Any], is_breadth_first: bool = False) -> None:
        self._is_breadth_first = is_breadth_first
        self._pending: collections.deque[Any] = collections.deque()
        # Holds each visited object, so that its id is not reused during the walk.
        self._visited: dict[int, tuple[Any, Any]] = {}
        self.push(roots)

    def __iter__(self) -> Iterator[Any]:
        pending = self._pending
        pop_entry = pending.popleft if self._is_breadth_first else pending.pop
        while pending:
            yield pop_entry()

    def push(self, entries: Iterable[Any]) -> None:
        """Schedule `entries`, in their order."""
        self._pending.extend(entries if self._is_breadth_first else reversed(list(entries)))

    def mark_visited(self, item: Any, label: Any = None) -> None:
        """Record that `item` was visited, with a label that identifies the visit."""
        self._visited[id(item)] = item, label

    def is_visited(self, item: Any) -> bool:
        """Return whether `mark_visited` was called with this object."""
        return id(item) in self._visited

    def get_label(self, item: Any) -> Any:
        """Return the label of a visited object."""
        return self._visited[id(item)][1]


def is_user_function(item: Any) -> bool:
    """Return whether `item` is a Python function that is defined in a user module."""
    return isinstance(item, types.FunctionType) and is_user_module(item.__globals__.get("__name__"))


@functools.cache
def is_user_module(module_name: str | None) -> bool:
    """Return whether a module is outside jaxsample, the standard library and installed packages."""
    package = str(module_name).partition(".")[0]
    if package == "jaxsample" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.intersection(Path(file).parts)


def get_referenced_values(function: types.FunctionType) -> list[Any]:
    """Return the globals, closure values, user module attributes and defaults of `function`."""
    codes = iterate_code_objects(function.__code__)
    names = sorted({name for code in codes for name in code.co_names})
    values = [*map(function.__globals__.get, names), *read_closure(function).values()]
    modules = [x for x in values if isinstance(x, types.ModuleType) and is_user_module(x.__name__)]
    values += [vars(module).get(name) for module in modules for name in names]
    return [*values, function.__defaults__, function.__kwdefaults__]


def read_closure(function: types.FunctionType) -> dict[str, Any]:
    """Return the closure variables of `function` that have a value, by name."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    empty_cell = types.CellType()  # Comparing a cell with an empty one ignores its contents.
    return {name: cell.cell_contents for name, cell in cells if cell != empty_cell}


def iterate_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and the code of the functions and classes nested in it, in preorder."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iterate_code_objects(constant)
