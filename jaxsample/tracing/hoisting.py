"""Hoisting random number generation out of the loop over sweeps.

In `a * y + normal(key)`, nearly all the cost is the normal variate, which does not depend on the
state `y`. Vectorized over many sweeps, it saturates a CPU or a GPU even with few chains.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Var

from jaxsample.core.pytree import PyTree, count_tree_bytes
from jaxsample.tracing.costs import estimate_jaxpr_cost
from jaxsample.tracing.fma_barrier import apply_fma_barrier, has_float_accumulation
from jaxsample.tracing.interpreter import iterate_equations, trace_function
from jaxsample.tracing.partitioning import (
    extract_function,
    find_free_variables,
    partition_equations,
)
from jaxsample.tracing.rewriting import is_call_of


class SplitSweep(NamedTuple):
    """`update_state(compute_noise(stream), state)` equals `sweep(stream, state)`."""

    compute_noise: Callable[[PyTree], list[Array]]
    update_state: Callable[[list[Array], PyTree], PyTree]
    noise_bytes: int
    """The size of the result of `compute_noise`."""
    update_operation_count: float
    """The number of equations in `update_state`. Infinite if it contains a loop."""
    has_effects: bool
    """Whether the sweep has a side effect, such as a callback. Collectives do not count."""
    cost: int
    """The estimated cost of the whole sweep, in the units of `costs.estimate_cost`."""


def split_sweep(
    sweep: Callable[[PyTree, PyTree], PyTree], stream: PyTree, state: PyTree
) -> SplitSweep:
    """Trace `sweep(stream, state)` once, and separate the equations that do not read the state."""
    jaxpr, _ = trace_function(sweep, stream, state)
    stream_count = len(jax.tree.leaves(stream))
    stream_inputs, state_inputs = jaxpr.invars[:stream_count], jaxpr.invars[stream_count:]

    by_stream = partition_equations(jaxpr.eqns, stream_inputs)
    # Vectorizing an accumulation over sweeps could change its order, and so its rounding.
    by_state = partition_equations(
        jaxpr.eqns,
        state_inputs,
        is_pinned=lambda x: by_stream.is_dependent(x) and has_float_accumulation(x),
    )
    noise_variables = by_stream.dependent_variables - by_state.dependent_variables
    noise_equations = list(filter(by_stream.is_dependent, by_state.independent))
    invariant_equations = _exclude_equations(by_state.independent, noise_equations)

    # XLA would repeat a reduction of the data, such as a check of its indices, in every sweep.
    # The other loop-invariant equations go in both functions, where XLA fuses or removes them.
    reductions = list(filter(_is_reduction, invariant_equations))
    reduced_variables = [equation.outvars[0] for equation in reductions]
    prologue = extract_function(jaxpr, invariant_equations, [], reduced_variables)
    reduced_values = prologue() if reductions else []
    stateless_equations = _exclude_equations(by_state.independent, reductions)
    update_equations = _exclude_equations(jaxpr.eqns, [*noise_equations, *reductions])

    def find_noise_inputs(equations: list[JaxprEqn]) -> list[Var]:
        return [x for x in find_free_variables(equations, jaxpr.outvars) if x in noise_variables]

    # An FMA barrier on a noise output moves to its consumer. Otherwise it costs a pass over memory.
    boundary = set(find_noise_inputs(update_equations))
    barriers = [
        equation
        for equation in noise_equations
        if is_call_of(equation, apply_fma_barrier) and equation.outvars[0] in boundary
    ]
    update_equations = barriers + update_equations
    noise_outputs = find_noise_inputs(update_equations)

    run_noise = extract_function(
        jaxpr, stateless_equations, [*reduced_variables, *stream_inputs], noise_outputs
    )
    run_update = extract_function(
        jaxpr, update_equations, [*reduced_variables, *noise_outputs, *state_inputs], jaxpr.outvars
    )

    def compute_noise(stream: PyTree) -> list[Array]:
        return run_noise(*reduced_values, *jax.tree.leaves(stream))

    def update_state(noise: list[Array], state: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, run_update(*reduced_values, *noise, *leaves))

    return SplitSweep(
        compute_noise,
        update_state,
        noise_bytes=count_tree_bytes([variable.aval for variable in noise_outputs]),
        update_operation_count=_count_operations(update_equations),
        has_effects=any("Axis" not in type(effect).__name__ for effect in jaxpr.effects),
        cost=estimate_jaxpr_cost(jaxpr),
    )


def _exclude_equations(equations: Sequence[JaxprEqn], excluded: list[JaxprEqn]) -> list[JaxprEqn]:
    excluded_ids = set(map(id, excluded))
    return [equation for equation in equations if id(equation) not in excluded_ids]


def _is_reduction(equation: JaxprEqn) -> bool:
    return equation.primitive.name.startswith("reduce_") and "axes" in equation.params


def _count_operations(equations: list[JaxprEqn]) -> float:
    names = [equation.primitive.name for equation in iterate_equations(equations)]
    return math.inf if "while" in names or "scan" in names else len(names)
