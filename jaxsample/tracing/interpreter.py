"""The jaxpr interpreter that every pass of this package is built on.

It traces a function, evaluates the jaxpr one equation at a time over values of any type, and
rebuilds control flow around a transformed body.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxsample.core.pytree import PyTree

CONTROL_FLOW = frozenset({"cond", "remat2", "scan", "while"})

type BodyEvaluator = Callable[[Jaxpr, range, list[Array], PyTree], tuple[list[Array], PyTree]]
"""Maps (body, indices of the operands that it reads, their values, state) to (outputs, state)."""


def trace_function[T](
    function: Callable[..., T], *arguments: Any
) -> tuple[Jaxpr, Callable[[Sequence[Any]], T]]:
    """Return the jaxpr of `function(*arguments)`, and a function that unflattens its outputs."""
    jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jaxpr, functools.partial(jax.tree.unflatten, jax.tree.structure(output_shapes))


def evaluate_jaxpr(jaxpr: Jaxpr, inputs: Iterable[Any]) -> list[Array]:
    """Return the outputs of `jaxpr`, with every equation unchanged."""
    return jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *inputs)


def iterate_equations(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yield `equations` and those of their nested jaxprs, in program order."""
    for equation in equations:
        yield equation
        for body in jaxprs_in_params(equation.params):
            yield from iterate_equations(body.eqns)


def wrap_scalar(constant: Any) -> Any:
    """Convert a Python scalar to an array. Return any other constant unchanged."""
    return constant if hasattr(constant, "shape") else jax.numpy.asarray(constant)


def interpret_jaxpr[V](
    jaxpr: Jaxpr,
    inputs: Sequence[V],
    evaluate_equation: Callable[[JaxprEqn, list[V]], Sequence[V]],
    wrap_constant: Callable[[Any], V] = wrap_scalar,
) -> list[V]:
    """Return the outputs of `jaxpr`, over values of any type.

    Args:
        jaxpr: The program, with its constants.
        inputs: One value for each input variable.
        evaluate_equation: Maps an equation and its operands to its results.
        wrap_constant: Maps a constant or a literal to a value.
    """
    constants = map(wrap_constant, jaxpr.consts)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read_atom(atom: Any) -> V:
        return values[atom] if isinstance(atom, Var) else wrap_constant(atom.val)

    for equation in jaxpr.eqns:
        results = evaluate_equation(equation, list(map(read_atom, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def bind_equation(equation: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """Apply an equation's primitive to `operands`, under its original name stack."""
    variables: list[Any] = [Var(atom.aval) for atom in equation.invars]
    jaxpr = _EMPTY_JAXPR.replace(
        invars=variables, outvars=equation.outvars, eqns=[equation.replace(invars=variables)]
    )
    return evaluate_jaxpr(jaxpr, operands)


def rebuild_control_flow(
    equation: JaxprEqn, operands: Sequence[Array], evaluate_body: BodyEvaluator, state: PyTree
) -> tuple[list[Array], PyTree]:
    """Run a loop, a branch or a remat through `evaluate_body`, threading `state` through it."""
    rebuilders = {
        "cond": _rebuild_cond,
        "remat2": _rebuild_remat,
        "scan": _rebuild_scan,
        "while": _rebuild_while,
    }
    return rebuilders[equation.primitive.name](equation, list(operands), evaluate_body, state)


def is_rebuildable(equation: Any) -> bool:
    """Return whether `rebuild_control_flow` supports an equation.

    A while loop with a batched predicate is unsupported: it also runs its body for the batch
    elements that have finished, and discards the results.
    """
    if equation.primitive.name == "while":
        return equation.params["cond_jaxpr"].outvars[0].aval.ndim == 0
    return equation.primitive.name in CONTROL_FLOW


def find_carry_indices(equation: JaxprEqn) -> range:
    """Return the indices of the operands that are loop carries. Other control flow has none."""
    if equation.primitive.name == "scan":
        constant_count, carry_count = count_scan_operands(equation)
        return range(constant_count, constant_count + carry_count)
    carry_count = len(equation.outvars) if equation.primitive.name == "while" else 0
    return range(len(equation.invars) - carry_count, len(equation.invars))


def count_scan_operands(equation: Any) -> tuple[int, int]:
    """Return the numbers of a scan's constants and carries. Its other operands are scanned."""

    def count_same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    body = equation.params["jaxpr"]
    carry_count = count_same_rank(equation.outvars, body.outvars)
    return count_same_rank(equation.invars, body.invars) - carry_count, carry_count


def _rebuild_scan(
    equation: JaxprEqn, operands: list[Array], evaluate_body: BodyEvaluator, state: PyTree
) -> tuple[list[Array], PyTree]:
    constant_count, carry_count = count_scan_operands(equation)
    constants, loop_operands = operands[:constant_count], operands[constant_count:]
    body, indices = equation.params["jaxpr"], range(len(operands))

    def run_iteration(carry: Any, slices: list[Array]) -> Any:
        outputs, state = evaluate_body(body, indices, [*constants, *carry[0], *slices], carry[1])
        return (outputs[:carry_count], state), outputs[carry_count:]

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    initial_carry, scanned = (loop_operands[:carry_count], state), loop_operands[carry_count:]
    (carries, state), stacked_outputs = lax.scan(run_iteration, initial_carry, scanned, **options)
    return [*carries, *stacked_outputs], state


def _rebuild_while(
    equation: JaxprEqn, operands: list[Array], evaluate_body: BodyEvaluator, state: PyTree
) -> tuple[list[Array], PyTree]:
    params = equation.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]

    def evaluate_predicate(carries: list[Array], state: PyTree) -> Any:
        inputs = [*operands[:body_start], *carries]
        (predicate,), state = evaluate_body(params["cond_jaxpr"], range(body_start), inputs, state)
        return predicate, carries, state

    def run_iteration(carry: Any) -> Any:
        inputs = [*operands[body_start:carry_start], *carry[1]]
        indices = range(body_start, len(operands))
        return evaluate_predicate(*evaluate_body(params["body_jaxpr"], indices, inputs, carry[2]))

    initial_carry = evaluate_predicate(operands[carry_start:], state)
    return lax.while_loop(lambda carry: carry[0], run_iteration, initial_carry)[1:]


def _rebuild_cond(
    equation: JaxprEqn, operands: list[Array], evaluate_body: BodyEvaluator, state: PyTree
) -> tuple[list[Array], PyTree]:
    def make_branch(body: Jaxpr) -> Callable[[], Any]:
        return lambda: evaluate_body(body, range(1, len(operands)), operands[1:], state)

    return lax.switch(operands[0], list(map(make_branch, equation.params["branches"])))


def _rebuild_remat(
    equation: JaxprEqn, operands: list[Array], evaluate_body: BodyEvaluator, state: PyTree
) -> tuple[list[Array], PyTree]:
    params, indices = equation.params, range(len(operands))
    body, unflatten = trace_function(
        lambda inputs: evaluate_body(params["jaxpr"], indices, inputs, state), operands
    )
    # `jax.checkpoint` would reset `differentiated`, so the primitive is bound directly. It takes
    # no constants: they become leading operands.
    open_body = jax.make_jaxpr(
        lambda constants, inputs: jax.core.eval_jaxpr(body, constants, *inputs)
    )(body.consts, operands)
    prevent_cse = params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * len(body.consts) + prevent_cse
    changes = {"jaxpr": open_body, "prevent_cse": prevent_cse}
    return unflatten(equation.primitive.bind(*body.consts, *operands, **params | changes))


with jax.core.eval_context():
    _EMPTY_JAXPR = jax.make_jaxpr(lambda: None)()
