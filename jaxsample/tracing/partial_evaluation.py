"""Partial evaluation: computing once the part of a log density that is constant in its argument.

A slice sampler evaluates `(a - 1) * jnp.log(theta).sum()` a dozen times with the same `theta`, and
a joint density has terms that do not depend on the block's variable at all.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from jaxsample.tracing.check_collection import collect_checks
from jaxsample.tracing.interpreter import trace_function
from jaxsample.tracing.partitioning import (
    EquationPartition,
    collect_results,
    extract_function,
    find_free_variables,
    list_variables,
    partition_equations,
)
from jaxsample.tracing.unrolling import unroll_small_reductions


def partially_evaluate(
    log_density: Callable[[Array], Array], example: Array
) -> Callable[[Array], Array]:
    """Return `log_density` up to an additive constant, with its constant subexpressions evaluated.

    Args:
        log_density: A function of one array. The checks that it marks are discarded.
        example: Has the shape and the dtype of the argument.
    """

    def evaluate_unchecked(x: Array) -> Array:  # A proposal may make a parameter invalid.
        return collect_checks(lambda: unroll_small_reductions(log_density, x))[0]

    jaxpr, _ = trace_function(evaluate_unchecked, example)
    partition = partition_equations(jaxpr.eqns, jaxpr.invars)
    residual = _zero_constant_terms(partition, jaxpr.outvars)

    precomputed = collect_results(partition.independent)
    variables = [x for x in find_free_variables(residual, jaxpr.outvars) if x in precomputed]
    values = extract_function(jaxpr, partition.independent, [], variables)()
    run_residual = extract_function(jaxpr, residual, [*variables, *jaxpr.invars], jaxpr.outvars)
    return lambda x: run_residual(*values, x)[0]


def _zero_constant_terms(partition: EquationPartition, outputs: list[Any]) -> list[JaxprEqn]:
    """Return the dependent equations, with 0 for each constant term of the final sum.

    A large constant would round away the other terms.
    """
    dependent_variables = partition.dependent_variables
    use_counts = collections.Counter(
        atom
        for equation in partition.dependent
        for atom in equation.invars
        if isinstance(atom, Var)
    )
    terms, equations = set(list_variables(outputs)) - set(use_counts), []
    for equation in reversed(partition.dependent):
        if _is_additive(equation) and equation.outvars[0] in terms:
            varying = [x for x in list_variables(equation.invars) if x in dependent_variables]
            terms.update(variable for variable in varying if use_counts[variable] == 1)
            operands = [x if x in varying else _make_zero(x.aval) for x in equation.invars]
            if all(_get_shape(variable) == _get_shape(equation.outvars[0]) for variable in varying):
                equation = equation.replace(invars=operands)
        equations.append(equation)
    return equations[::-1]


def _is_additive(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        atoms = *equation.invars, *equation.outvars
        return all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in atoms)
    return name in ("add", "neg", "reshape", "squeeze", "sub")


def _get_shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape


def _make_zero(aval: Any) -> Literal:
    return Literal(np.zeros((), aval.dtype), aval.update(shape=()))
