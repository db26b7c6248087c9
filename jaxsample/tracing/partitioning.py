"""Partitioning the equations of a jaxpr by data dependence, and running each partition."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxsample.tracing.interpreter import evaluate_jaxpr


class EquationPartition(NamedTuple):
    """Equations in program order, by whether they depend on some source variables."""

    independent: list[JaxprEqn]
    dependent: list[JaxprEqn]
    dependent_variables: set[Var]
    """The sources and the results of `dependent`."""

    def is_dependent(self, equation: JaxprEqn) -> bool:
        """Return whether an operand of `equation` depends on the sources."""
        return not self.dependent_variables.isdisjoint(list_variables(equation.invars))


def partition_equations(
    equations: Iterable[JaxprEqn],
    sources: Iterable[Var],
    is_pinned: Callable[[JaxprEqn], bool] = lambda equation: False,
) -> EquationPartition:
    """Partition `equations` by transitive dependence on `sources`.

    Args:
        equations: In program order.
        sources: The variables to track.
        is_pinned: Selects equations that count as dependent whatever their operands. Equations
            with effects always do, so that they run as often as the dependent partition.
    """
    partition = EquationPartition([], [], set(sources))
    for equation in equations:
        if equation.effects or partition.is_dependent(equation) or is_pinned(equation):
            partition.dependent.append(equation)
            partition.dependent_variables.update(equation.outvars)
        else:
            partition.independent.append(equation)
    return partition


def list_variables(atoms: Iterable[Any]) -> list[Var]:
    """Return the distinct variables in `atoms`, in order and without the literals."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def collect_results(equations: Iterable[JaxprEqn]) -> set[Var]:
    """Return the variables that `equations` define."""
    return {variable for equation in equations for variable in equation.outvars}


def find_free_variables(equations: Sequence[JaxprEqn], outputs: Iterable[Any]) -> list[Var]:
    """Return the variables that `equations` or `outputs` read and `equations` do not define."""
    operands = [atom for equation in equations for atom in equation.invars]
    results = collect_results(equations)
    return [x for x in list_variables([*operands, *outputs]) if x not in results]


def extract_function(
    jaxpr: Jaxpr, equations: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Any]
) -> Callable[..., list[Array]]:
    """Return a function from `inputs` to `outputs` that runs a subset of the equations of `jaxpr`.

    It closes over the constants of `jaxpr`.
    """
    subprogram = jaxpr.replace(invars=inputs, outvars=outputs, eqns=equations)
    return lambda *values: evaluate_jaxpr(subprogram, values)
