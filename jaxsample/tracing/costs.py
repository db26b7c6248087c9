"""Estimating the run time of a traced program, to within about a factor of ten."""

import math
from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxsample.tracing.inspection import count_elements
from jaxsample.tracing.interpreter import trace_function

# The unit of cost is one fused operation on one element, which takes a CPU about 0.02 ns.
COST_PER_SECOND = 2**35

_OPERATION_OVERHEAD = 200
_UNFUSED_COST_PER_ELEMENT = 16
_ASSUMED_WHILE_ITERATIONS = 16
_UNFUSED_PREFIXES = ("arg", "cum", "gather", "reduce", "scatter", "sort")
_PARTIAL_READS = ("dynamic_slice", "gather", "slice")
_MATRIX_PRIMITIVES = ("cholesky", "conv_general_dilated", "dot_general", "triangular_solve")


def estimate_cost(function: Callable[..., Any], *arguments: Any) -> int:
    """Trace `function(*arguments)`, and return its estimated cost. See `COST_PER_SECOND`."""
    return estimate_jaxpr_cost(trace_function(function, *arguments)[0])


def estimate_jaxpr_cost(jaxpr: Jaxpr) -> int:
    """Return the estimated cost of `jaxpr`. A host callback is unbounded, and counts as 1 s."""
    return sum(map(_estimate_equation_cost, jaxpr.eqns))


def _estimate_equation_cost(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    is_unfused = name.startswith(_UNFUSED_PREFIXES)
    if body_costs := list(map(estimate_jaxpr_cost, jaxprs_in_params(params))):
        if name in ("scan", "while"):
            return sum(body_costs) * params.get("length", _ASSUMED_WHILE_ITERATIONS)
        if not is_unfused:
            return max(body_costs)
    if "callback" in name or name == "debug_print":
        return COST_PER_SECOND
    operand_sizes = list(map(count_elements, equation.invars)) or [0]
    result_sizes = list(map(count_elements, equation.outvars)) or [0]
    size = max(result_sizes if name in _PARTIAL_READS else operand_sizes + result_sizes)
    if name in _MATRIX_PRIMITIVES:
        size += math.isqrt(math.prod(operand_sizes) * max(result_sizes)) // 2
    return _OPERATION_OVERHEAD + size * (_UNFUSED_COST_PER_ELEMENT if is_unfused else 1)
