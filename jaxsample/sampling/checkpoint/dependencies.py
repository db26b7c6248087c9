"""The code and the values that the user's functions reach through Python references.

These identify a call when its traced program cannot: after an upgrade, which changes the text of
the program, and when the program calls back to Python.
"""

import ast
import collections
import dis
import enum
import functools
import importlib.util
import inspect
import numbers
import os
import sys
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np

from jaxsample.core.partition import find_partitioned_trees
from jaxsample.sampling.checkpoint.arguments import SignatureValue, iterate_arguments
from jaxsample.sampling.checkpoint.digests import (
    compute_digest,
    format_array,
    format_object,
    shorten_text,
)
from jaxsample.sampling.checkpoint.trees import is_library_node
from jaxsample.tracing.references import (
    ReferenceWalk,
    is_user_function,
    is_user_module,
    iterate_code_objects,
    read_closure,
)

# The elements of a longer container share one stored digest.
_MAX_STORED_ELEMENTS = 64
# Code that uses one of these can read an attribute without naming it.
_DYNAMIC_ACCESS = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_IGNORED_METHODS = {
    *("__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"),
    *("__annotate__", "__annotate_func__"),
}
_CONSTRUCTORS = "__init__", "__post_init__"
_SCALARS = (
    *(str, bytes, collections.UserString, numbers.Number, types.NoneType),
    *(range, slice, enum.Enum, os.PathLike),
)

type Children = list[tuple[str, Any]]


def collect_dependencies(roots: Sequence[Any]) -> dict[str, SignatureValue]:
    """Return the values reachable from `roots`, by an access path that any process reproduces.

    The value of a container, a user-defined object or a function includes the names of its
    children, so comparing the paths that two results share detects added and removed children.
    The exception is an object of an installed package, whose private attributes vary over time.
    """
    collector = _DependencyCollector()
    while True:
        name_count, values = len(collector.attribute_names), collector.collect_values(roots)
        if len(collector.attribute_names) == name_count:
            return values


class _DependencyCollector:
    def __init__(self) -> None:
        self.attribute_names = {"_fields"}
        """The names that occur in the user's code visited so far, and a namedtuple's fields."""
        self._arrays: dict[int, tuple[Any, str]] = {}

    def collect_values(self, roots: Sequence[Any]) -> dict[str, SignatureValue]:
        groups: dict[str, list[SignatureValue]] = collections.defaultdict(list)
        entries = ((str(index), "argument", root, "") for index, root in enumerate(roots))
        walk = ReferenceWalk(entries, is_breadth_first=True)
        for path, label, item, group in walk:
            if walk.is_visited(item):
                alias = SignatureValue(label, [f"alias of {walk.get_label(item)}"])
                groups[group or path].append(alias)
                continue
            if is_user_function(item):
                label = item.__qualname__
            value, children = self._inspect_item(label, item)
            groups[group or path].append(value)
            # Whether equal tuples are one object depends on the compiler.
            if children and not isinstance(item, tuple | frozenset | types.MethodType):
                walk.mark_visited(item, path)
            if len(children) > _MAX_STORED_ELEMENTS and isinstance(item, Mapping | Sequence | Set):
                group = group or path
            walk.push(
                (shorten_text(path + step), label + step, child, group) for step, child in children
            )
        return {path: _merge_values(values) for path, values in groups.items()}

    def _inspect_item(self, label: str, item: Any) -> tuple[SignatureValue, Children]:
        if isinstance(item, SignatureValue):
            return item._replace(label=label + item.label), []
        if is_user_function(item):
            children = self._get_function_children(item)
            steps = " ".join(step for step, _ in children).encode()
            texts = [
                compute_digest([text.encode(errors="backslashreplace"), steps])
                for text in _get_code_texts(item.__code__)
            ]
            return SignatureValue(
                f"the code of {label}", [f"sha256:{text}" for text in texts]
            ), children
        try:
            text, children = self._inspect_data(item)
        except Exception:  # Such as a closed file, which the user's code cannot read either.
            text, children = f"an unreadable {type(item).__name__}", []
        return SignatureValue(label, [shorten_text(text)]), children

    def _inspect_data(self, item: Any) -> tuple[str, Children]:
        if isinstance(item, jax.Array | np.ndarray | np.generic):
            return self._format_array(item), []
        if isinstance(item, _SCALARS):
            return repr(item), []
        if is_library_node(item):
            values = [
                *iterate_arguments("", item),
                *(part.value for part in find_partitioned_trees(item)),
            ]
            return _describe_children([(f"#{index}", value) for index, value in enumerate(values)])
        if isinstance(item, types.MethodType):
            return "method", [(".__func__", item.__func__), (".__self__", item.__self__)]
        if isinstance(item, functools.partial):
            return "partial", [(".func", item.func), (".args", (item.args, item.keywords))]
        if isinstance(item, property | functools.cached_property):
            return "property", [(".fget", item.fget if isinstance(item, property) else item.func)]
        if isinstance(item, types.ModuleType):
            if not is_user_module(item.__name__):
                return item.__name__, []
            return _describe_children(self._select_attributes(vars(item)))
        if isinstance(item, type):
            if not is_user_module(item.__module__):
                return _get_public_name(item), []
            bases = [base for base in item.__bases__ if is_user_module(base.__module__)]
            attributes = self._select_attributes(_get_class_attributes(item))
            return _describe_children([*attributes, (".__bases__", bases)])
        is_function = (callable(item) and hasattr(item, "__name__")) or isinstance(
            item, classmethod
        )
        if is_function and not is_user_module(type(item).__module__):
            return _get_public_name(item), _get_installed_function_children(item)
        return self._inspect_instance(item)

    def _inspect_instance(self, item: Any) -> tuple[str, Children]:
        cls, state = type(item), _get_instance_attributes(item)
        elements: Children = []
        if isinstance(item, Mapping):
            elements = [(f"[{format_object(key)}]", value) for key, value in item.items()]
        elif isinstance(item, Set):
            elements = _index_elements(sorted(item, key=format_object))
        elif isinstance(item, Sequence):
            if len(item) > _MAX_STORED_ELEMENTS and set(map(type, item)) <= {int, float, str}:
                return repr(list(item)), []
            elements = _index_elements(item)
        elif hasattr(cls, "__array__") and hasattr(cls, "keys"):  # A Series or a DataFrame.
            return self._format_array(item), [(".keys()", list(item.keys()))]
        elif hasattr(cls, "__array__") and hasattr(cls, "dtype"):
            return self._format_array(item), []
        elif not state and not is_user_module(cls.__module__):
            return format_object(item), []

        attributes = _get_class_attributes(cls) | state
        for name in _CONSTRUCTORS:  # They have run, and they name every attribute.
            attributes.pop(name, None)
        text, children = _describe_children(elements + self._select_attributes(attributes))
        is_installed = not all(
            is_user_module(base.__module__) or _is_stdlib(base) for base in cls.__mro__
        )
        if is_installed and not elements:
            # The package's own code can read any attribute.
            text, selected = cls.__name__, dict(children)
            children = list((selected | {f".{name}": state[name] for name in state}).items())
        return text, children

    def _get_function_children(self, function: types.FunctionType) -> Children:
        global_names, names = _get_code_names(function.__code__)
        self.attribute_names |= names
        variables = {
            name: function.__globals__[name]
            for name in global_names
            if name in function.__globals__
        }
        variables |= read_closure(function)
        if function.__defaults__ or function.__kwdefaults__:
            variables["__defaults__"] = function.__defaults__, function.__kwdefaults__
        variables |= {name: value for name, value in vars(function).items() if name in names}
        return [(f": {name}", variables[name]) for name in sorted(variables)]

    def _select_attributes(self, attributes: Mapping[str, Any]) -> Children:
        """Return the attributes that the user's code can read, and its special methods."""
        is_dynamic = not self.attribute_names.isdisjoint(_DYNAMIC_ACCESS)

        def is_selected(name: str) -> bool:
            if name.startswith("__"):
                return is_user_function(attributes[name]) and name not in _IGNORED_METHODS
            return name in self.attribute_names or is_dynamic

        return [(f".{name}", attributes[name]) for name in filter(is_selected, sorted(attributes))]

    def _format_array(self, array: Any) -> str:
        if id(array) not in self._arrays:
            self._arrays[id(array)] = array, format_array(array)
        return self._arrays[id(array)][1]


def _merge_values(values: list[SignatureValue]) -> SignatureValue:
    if len(values) == 1:
        return values[0]
    digest = compute_digest(f"{value.texts[0]};".encode() for value in values)
    return SignatureValue(values[0].label, [f"sha256:{digest}"])


def _describe_children(children: Children) -> tuple[str, Children]:
    return f"an object with {' '.join(step for step, _ in children) or 'no elements'}", children


def _index_elements(elements: Sequence[Any]) -> Children:
    return [(f"[{index}]", element) for index, element in enumerate(elements)]


def _is_stdlib(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in sys.stdlib_module_names


def _get_public_name(item: Any) -> str:
    """Return the name of an installed function or class, unless an upgrade may change it."""
    name = getattr(item, "__name__", "_")
    return "a private function" if name.startswith("_") else name


def _get_installed_function_children(function: Any) -> Children:
    """Return what an installed function wraps or is bound to, such as the `f` of `jax.jit(f)`."""
    children = [
        (f".{name}", getattr(function, name))
        for name in ("__wrapped__", "__self__")
        if hasattr(function, name) and not inspect.ismodule(getattr(function, name))
    ]
    return children + [
        (f": {name}", value)
        for name, value in (read_closure(function) if inspect.isfunction(function) else {}).items()
        if isinstance(value, numbers.Number | np.ndarray | jax.Array) or is_user_function(value)
    ]


def _get_class_attributes(cls: type) -> dict[str, Any]:
    """Return the attributes that a class has from user-defined classes."""
    return {
        name: value
        for base in reversed(cls.__mro__)
        if is_user_module(base.__module__)
        for name, value in vars(base).items()
        if not inspect.isdatadescriptor(value) or isinstance(value, property)
    }


def _get_instance_attributes(item: Any) -> dict[str, Any]:
    """Return the attributes in the `__dict__` and the slots of an instance."""
    state = object.__getstate__(item)
    dictionaries: Any = state if isinstance(state, tuple) else [state]
    return {str(name): value for part in dictionaries if part for name, value in part.items()}


def _get_code_names(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Return the globals that `code` loads, and every name or string that occurs in it."""
    global_names, names = set(), set()
    for nested in iterate_code_objects(code):
        names |= {*nested.co_names, *(text for text in nested.co_consts if isinstance(text, str))}
        global_names |= {
            instruction.argval
            for instruction in dis.get_instructions(nested)
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        }
    return global_names, names


def _get_code_texts(code: types.CodeType) -> list[str]:
    """Return the bytecode, which ignores comments, and the source, which any Python reproduces."""

    def format_constant(constant: Any) -> str:
        if isinstance(constant, frozenset):
            return repr(sorted(map(repr, constant)))
        return "code" if isinstance(constant, types.CodeType) else repr(constant)

    parts = [
        (
            nested.co_code,
            nested.co_names,
            nested.co_varnames,
            *map(format_constant, nested.co_consts),
        )
        for nested in iterate_code_objects(code)
    ]
    bytecode = repr((importlib.util.MAGIC_NUMBER, parts))
    try:
        return [bytecode, _get_source(code)]
    except OSError, SyntaxError, ValueError:  # The source file is absent or has been edited.
        return [bytecode]


def _get_source(code: types.CodeType) -> str:
    if code.co_name != "<lambda>":
        return inspect.getsource(code)
    # The rest of the line can hold other lambdas, or the call itself with its num_draws.
    end = max((line or 0, column or 0) for _, line, _, column in code.co_positions())
    candidates = [
        ((node.end_lineno or 0, node.end_col_offset or 0), ast.unparse(node))
        for node in ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
    ]
    return min(candidate for candidate in candidates if candidate[0] >= end)[1]
