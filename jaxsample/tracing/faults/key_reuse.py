"""Detecting PRNG key misuse in a user-defined function, by abstract interpretation of its jaxpr."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxsample.core.pytree import PyTree, format_tree
from jaxsample.core.trace_state import is_traced
from jaxsample.tracing.inspection import collect_constants
from jaxsample.tracing.interpreter import count_scan_operands, interpret_jaxpr, trace_function
from jaxsample.tracing.rewriting import is_call_of, mark_opaque

# Unwrapping consumes a key, because `js.random` generates from the raw key data.
_KEY_CONSUMERS = ("random_bits", "random_gamma", "random_unwrap")
_ELEMENTWISE_PRIMITIVES = {
    "abs", "add", "convert_element_type", "div", "exp", "ge", "gt", "le", "log", "logistic", "lt",
    "mul", "neg", "select_n", "sub",
}  # fmt: skip


def trace_with_key_checks[T](
    update: Callable[[Array], T], key: Array, params: PyTree, is_conditional: bool
) -> tuple[Jaxpr, Callable[[Sequence[Any]], T]]:
    """Return the jaxpr of `update(key)`, and a function that unflattens its outputs.

    Raises:
        ValueError: `update` reuses `key`, draws from a key that is neither derived from `key` nor
            in `params`, or draws from a generator on the host. Or `is_conditional` is true, and
            `update` broadcasts its noise over the elements of its result.
    """
    remedy = "Draw with js.random or jax.random, and the key that is its first argument."
    jaxpr, unflatten, outputs = _check_key_usage(update, [key], params, "The function", remedy)
    # A joint block may return a variable together with arrays that are functions of it.
    if is_conditional and len(outputs) == 1 and outputs[0].has_broadcast_noise:
        result_type = format_tree(unflatten(jaxpr.out_avals))
        raise ValueError(
            f"The function broadcasts its noise over its result, {result_type}, so the elements "
            "would be correlated. Pass the shape to the draw, as in js.random.normal(key, "
            "means.shape). To share noise on purpose, apply jnp.broadcast_to to it."
        )
    return jaxpr, unflatten


def check_deterministic(function: Callable[[], PyTree], name: str) -> None:
    """Raise `ValueError` if `function`, which has no key argument, draws random numbers."""
    remedy = "It has no key argument: draw from run.draws afterwards, or in a block of js.gibbs."
    _check_key_usage(function, [], None, name, remedy)


@mark_opaque
def mark_run_stream(stream: PyTree) -> PyTree:
    """Mark `stream` as the root stream of a run, whose key is read repeatedly by design."""
    return stream


def _check_key_usage[T](
    function: Callable[..., T], keys: list[Array], params: PyTree, name: str, remedy: str
) -> tuple[Jaxpr, Callable[[Sequence[Any]], T], list[_KeyFacts]]:
    def trace_uncached() -> Any:  # A new lambda bypasses JAX's tracing cache.
        return trace_function(lambda *keys: function(*keys), *keys)

    jaxpr, unflatten = trace_uncached()
    analysis = _KeyAnalysis({id(leaf) for leaf in jax.tree.leaves(params) if _may_be_key(leaf)})
    outputs = analysis.analyze_jaxpr(jaxpr, [analysis.make_key_argument() for _ in keys], 0)
    if analysis.join_facts(outputs).has_fixed_noise:
        raise ValueError(
            f"{name} draws with a fixed key, so that noise would be the same in every sweep and "
            f"chain. {remedy} If the noise is meant to be fixed, draw it outside, or with "
            "jax.random.clone(fixed_key)."
        )
    if analysis.unmapped_keys - analysis.run_keys:
        raise ValueError(
            f"{name} draws with one key in all the batch elements of a jax.vmap, so they would get "
            "the same noise. Map over jax.random.split(key, count), or draw once with a shape. To "
            "share noise on purpose, draw with jax.random.clone(key) inside the vmap."
        )
    if analysis.reused_keys - analysis.run_keys:
        raise ValueError(
            f"{name} draws more than once with the same key, so the draws may not be "
            "independent. Use a separate key for each: first, second = jax.random.split(key), or "
            "jax.random.fold_in(key, i) in a loop. To repeat noise on purpose, draw with "
            "jax.random.clone(key)."
        )
    if _serialize_constants(jaxpr) != _serialize_constants(trace_uncached()[0]):
        raise ValueError(
            f"{name} computes different constants on each call, as with numpy.random or random. "
            f"It is compiled once, so every sweep and chain would get the same values. {remedy}"
        )
    return jaxpr, unflatten, outputs


class _KeyFacts(NamedTuple):
    """The abstract value of one variable: its dependence on keys and on draws."""

    value_number: int | None
    """Equal for variables that the same expression computes. None if it derives from an untracked
    key: one in `params`, or one that a sampler constructed from raw key data."""
    loop_depth: int
    """The nesting depth of the innermost loop in which it varies."""
    is_fresh: bool
    """Whether it depends on the function's key argument."""
    has_fixed_noise: bool
    """Whether it depends on a draw from a key that is not fresh."""
    draws: dict[Hashable, frozenset[int]]
    """For each key that it depends on, the id of the draw, or those of which one is selected."""
    vmap_depth: int = 0
    """The number of enclosing vmaps in which it was cloned, whose batch elements may share it."""
    is_broadcast: bool = False
    """Whether it is an array of copies of a key."""
    has_broadcast_noise: bool = False
    """Whether elementwise arithmetic has broadcast all its noise from a smaller array."""


# A key in `params` fixes its noise on purpose.
_PARAMS_KEY = _KeyFacts(None, 0, True, False, {})


class _KeyAnalysis:
    """A dataflow analysis with value numbering, which finds two draws from one key that combine."""

    def __init__(self, params_key_ids: set[int]) -> None:
        self.reused_keys: set[Hashable] = set()
        self.unmapped_keys: set[Hashable] = set()
        """The keys that all the batch elements of a vmap draw from."""
        self.run_keys: set[Hashable] = set()
        """The keys that `mark_run_stream` exempts."""
        self._params_key_ids = params_key_ids
        self._vmap_depth = 0
        self._value_numbers: dict[Hashable, int] = {}
        self._unwrapped_keys: dict[int | None, _KeyFacts] = {}

    def make_key_argument(self) -> _KeyFacts:
        return _KeyFacts(self._make_value_number(), 0, True, False, {})

    def join_facts(self, values: Sequence[_KeyFacts], are_alternatives: bool = False) -> _KeyFacts:
        """Return the facts of a function of `values`, and record the keys that it reuses."""
        draws: dict[Hashable, frozenset[int]] = {}
        for value in values:
            for key, draw_ids in value.draws.items():
                if not are_alternatives and draw_ids.isdisjoint(draws.get(key, draw_ids)):
                    self.reused_keys.add(key)
                draws[key] = draw_ids | draws.get(key, draw_ids)
        is_untracked = any(value.value_number is None for value in values)
        return _KeyFacts(
            value_number=None if is_untracked else self._make_value_number(),
            loop_depth=max((value.loop_depth for value in values), default=0),
            is_fresh=any(value.is_fresh for value in values),
            has_fixed_noise=any(value.has_fixed_noise for value in values),
            draws=draws,
            vmap_depth=max((value.vmap_depth for value in values), default=0),
            is_broadcast=any(value.is_broadcast for value in values),
        )

    def analyze_jaxpr(
        self, jaxpr: Jaxpr, inputs: Sequence[_KeyFacts], loop_depth: int
    ) -> list[_KeyFacts]:
        outer_vmap_depth = self._vmap_depth

        def analyze_equation(equation: JaxprEqn, operands: list[_KeyFacts]) -> list[_KeyFacts]:
            self._vmap_depth = outer_vmap_depth + _count_vmaps(equation)
            return self._analyze_equation(equation, operands, loop_depth)

        outputs = interpret_jaxpr(jaxpr, inputs, analyze_equation, self._analyze_constant)
        self._vmap_depth = outer_vmap_depth
        return outputs

    def _analyze_constant(self, constant: Any) -> _KeyFacts:
        if id(constant) in self._params_key_ids:
            return _PARAMS_KEY
        is_known_scalar = _is_concrete_number(constant) and not np.shape(constant)
        expression = repr(constant) if is_known_scalar else id(constant)
        return _KeyFacts(self._get_value_number(expression), 0, False, False, {})

    def _analyze_equation(
        self, equation: JaxprEqn, operands: list[_KeyFacts], loop_depth: int
    ) -> list[_KeyFacts]:
        name, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if is_call_of(equation, mark_run_stream):
            self.run_keys.update(*(operand.draws for operand in operands))
        if name == "select_n":
            result = self._analyze_selection(operands[0], operands[1:])
            return [result._replace(has_broadcast_noise=_has_broadcast_noise(equation, operands))]
        if name == "cond":
            branches = (self.analyze_jaxpr(body, operands[1:], loop_depth) for body in bodies)
            return [self._analyze_selection(operands[0], x) for x in zip(*branches, strict=True)]
        if name in ("scan", "while"):
            return self._analyze_loop(equation, operands, loop_depth)
        if len(bodies) == 1 and _is_call(equation, bodies[0]):
            return self.analyze_jaxpr(bodies[0], operands, loop_depth)

        result = self.join_facts(operands)
        result = result._replace(is_broadcast=_is_broadcast_key(equation, result.is_broadcast))
        if not self._vmap_depth:
            result = result._replace(has_broadcast_noise=_has_broadcast_noise(equation, operands))
        if name in _KEY_CONSUMERS:
            result = self._record_draw(result, equation, operands[0], loop_depth)
            if name == "random_unwrap" and result.value_number is not None:
                self._unwrapped_keys[result.value_number] = operands[0]
            return [result]
        if name == "random_wrap":  # `jax.random` wraps raw key data again, which undoes that draw.
            untracked_key = result._replace(value_number=None)
            return [self._unwrapped_keys.get(operands[0].value_number, untracked_key)]
        if name == "random_clone" or equation.effects:
            result = result._replace(
                loop_depth=loop_depth,
                is_fresh=True,
                vmap_depth=self._vmap_depth,
                is_broadcast=False,
            )
        elif result.value_number is not None and not bodies:
            expression = name, repr(equation.params), *(x.value_number for x in operands)
            return [
                result._replace(value_number=self._get_value_number((expression, index)))
                for index in range(len(equation.outvars))
            ]
        return [self._renumber_value(result) for _ in equation.outvars]

    def _record_draw(
        self, result: _KeyFacts, equation: Any, key: _KeyFacts, loop_depth: int
    ) -> _KeyFacts:
        if not key.is_fresh:
            return result._replace(has_fixed_noise=True)
        if key.value_number is None:
            return result
        key_id = key.value_number, equation.primitive.name
        if key.loop_depth < loop_depth:
            self.reused_keys.add(key_id)
        # Each vmap that maps over a key adds an axis to it.
        if key.is_broadcast or equation.invars[0].aval.ndim < self._vmap_depth - key.vmap_depth:
            self.unmapped_keys.add(key_id)
        draw_ids = frozenset([self._make_value_number()])
        return result._replace(draws=result.draws | {key_id: draw_ids})

    def _analyze_selection(self, selector: _KeyFacts, cases: Sequence[_KeyFacts]) -> _KeyFacts:
        result = self.join_facts([selector, self.join_facts(cases, are_alternatives=True)])
        if result.value_number is None:
            return result
        expression = selector.value_number, *(case.value_number for case in cases)
        return result._replace(value_number=self._get_value_number(expression))

    def _analyze_loop(
        self, equation: JaxprEqn, operands: list[_KeyFacts], loop_depth: int
    ) -> list[_KeyFacts]:
        params = equation.params
        if equation.primitive.name == "while":
            body, start = params["body_jaxpr"], params["cond_nconsts"]
            stop, loop_depth = start + params["body_nconsts"], loop_depth + 1
        else:
            body, start, stop = params["jaxpr"], 0, count_scan_operands(equation)[0]
            loop_depth += params["length"] > 1
        # After some iterations, a carry may depend on any operand of the loop.
        varying = self.join_facts(operands, are_alternatives=True)
        varying = varying._replace(loop_depth=loop_depth, draws={})
        inputs = operands[start:stop] + [
            self._renumber_value(
                varying._replace(value_number=x.value_number, is_broadcast=x.is_broadcast)
            )
            for x in operands[stop:]
        ]
        outputs = self.analyze_jaxpr(body, inputs, loop_depth)
        result = self.join_facts([*operands, *outputs], are_alternatives=True)
        return [self._renumber_value(result) for _ in equation.outvars]

    def _renumber_value(self, value: _KeyFacts) -> _KeyFacts:
        if value.value_number is None:
            return value
        return value._replace(value_number=self._make_value_number())

    def _make_value_number(self) -> int:
        return self._get_value_number(object())

    def _get_value_number(self, expression: Hashable) -> int:
        return self._value_numbers.setdefault(expression, len(self._value_numbers))


def _is_call(equation: JaxprEqn, body: Jaxpr) -> bool:
    """Return whether an equation only calls `body`, as `jit` does and a scatter does not."""

    def get_shapes(*groups: Iterable[Any]) -> list[list[Any]]:
        return [[getattr(atom.aval, "shape", None) for atom in atoms] for atoms in groups]

    return get_shapes(equation.invars, equation.outvars) == get_shapes(body.invars, body.outvars)


def _count_vmaps(equation: Any) -> int:
    """Return the number of calls of `jax.vmap` that enclose an equation within its jaxpr."""
    names = [entry.name for entry in equation.source_info.name_stack.stack]
    # `jax.jacfwd` maps over tangents, which must share the noise.
    return sum(a == "vmap" and b != "jvp" for a, b in itertools.pairwise([*names, ""]))


def _has_broadcast_noise(equation: Any, operands: list[_KeyFacts]) -> bool:
    if equation.primitive.name not in _ELEMENTWISE_PRIMITIVES:
        return False

    def is_broadcast(aval: Any, operand: _KeyFacts) -> bool:
        is_smaller = aval.size < equation.outvars[0].aval.size
        return operand.has_broadcast_noise or (is_smaller and aval.dtype.kind == "f")

    pairs = zip(equation.invars, operands, strict=True)
    flags = [is_broadcast(atom.aval, operand) for atom, operand in pairs if operand.is_fresh]
    return bool(flags) and all(flags)


def _is_broadcast_key(equation: Any, has_broadcast_operand: bool) -> bool:
    name, operands, results = equation.primitive.name, equation.invars, equation.outvars
    if not (operands and results and _is_key(results[0].aval)):
        return False
    if name == "broadcast_in_dim" and results[0].aval.size > operands[0].aval.size:
        return True
    is_folded = name == "random_fold_in" and operands[1].aval.size > 1
    return has_broadcast_operand and results[0].aval.size > 1 and not is_folded


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _may_be_key(leaf: Any) -> bool:
    return _is_key(leaf) or (
        getattr(leaf, "dtype", None) == np.uint32 and leaf.shape[-1:] in ((2,), (4,))
    )


def _is_concrete_number(constant: Any) -> bool:
    return not (is_traced(constant) or _is_key(constant))


def _serialize_constants(jaxpr: Jaxpr) -> list[bytes]:
    constants = collect_constants(jaxpr, include_outputs=True)
    return [np.asarray(x).tobytes() for x in constants if _is_concrete_number(x)]
