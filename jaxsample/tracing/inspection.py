"""Read-only queries of a traced program: its constants, its array sizes and its text."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, Literal, subjaxprs

from jaxsample.tracing.interpreter import iterate_equations, trace_function


class LoweredProgram(NamedTuple):
    """Everything that determines the results of a traced function, apart from its arguments."""

    text: str
    """The StableHLO module, which omits the values of large constants."""
    constants: list[Any]
    uses_callback_results: bool
    """Whether it reads the result of a Python callback, whose code is not in `text`."""


def lower_program(function: Callable[..., Any], *arguments: Any) -> LoweredProgram:
    """Trace and lower `function(*arguments)` without compiling it. Arguments may be abstract."""
    traced = jax.jit(function).trace(*arguments)
    jaxpr = traced.jaxpr
    uses_callback_results = any(
        "callback" in equation.primitive.name and equation.outvars
        for equation in iterate_equations(jaxpr.eqns)
    )
    return LoweredProgram(traced.lower().as_text(), collect_constants(jaxpr), uses_callback_results)


def collect_constants(jaxpr: Jaxpr, include_outputs: bool = False) -> list[Any]:
    """Return the constants and the literal operands of `jaxpr` and of its nested jaxprs.

    The order is part of the program digest that checkpoints store.

    Args:
        jaxpr: The program.
        include_outputs: Whether to append the literals that are outputs of a jaxpr.
    """
    jaxprs = _list_jaxprs(jaxpr)
    atoms = [atom for nested in jaxprs for equation in nested.eqns for atom in equation.invars]
    if include_outputs:
        atoms += [atom for nested in jaxprs for atom in nested.outvars]
    constants = [constant for nested in jaxprs for constant in nested.consts]
    return constants + [atom.val for atom in atoms if isinstance(atom, Literal)]


def find_largest_array_size(function: Callable[..., Any], *arguments: Any) -> int:
    """Return the element count of the largest operand or result in `function(*arguments)`."""
    equations = iterate_equations(trace_function(function, *arguments)[0].eqns)
    atoms = (atom for equation in equations for atom in (*equation.invars, *equation.outvars))
    return max(map(count_elements, atoms), default=0)


def count_elements(atom: Any) -> int:
    """Return the element count of a variable or a literal. A token counts as one element."""
    return math.prod(getattr(atom.aval, "shape", ()))


def _list_jaxprs(jaxpr: Jaxpr) -> list[Jaxpr]:
    return [jaxpr, *(nested for body in subjaxprs(jaxpr) for nested in _list_jaxprs(body))]
