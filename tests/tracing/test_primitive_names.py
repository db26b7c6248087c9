"""Every primitive name and `params` key that the tracing package matches exists in JAX.

A pass that matches a renamed primitive raises no error: it silently stops applying. So each
identifier-like string in the package must have a case here, or be in `OTHER_STRINGS`.
"""

import ast
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsample import tracing
from jaxsample.core.checks import mark_check
from jaxsample.tracing.interpreter import iterate_equations


@jax.custom_jvp
def negate_with_jvp(x):
    return -x


@jax.custom_vjp
def negate_with_vjp(x):
    return -x


negate_with_jvp.defjvps(lambda tangent, result, x: -tangent)
negate_with_vjp.defvjp(lambda x: (-x, None), lambda _, cotangent: (-cotangent,))

INDICES = np.int32([0, 1])
UNARY = (
    "abs", "ceil", "digamma", "exp", "floor", "is_finite", "lgamma", "log", "logistic", "neg",
    "round", "square",
)  # fmt: skip
BINARY = "add", "div", "eq", "ge", "gt", "le", "lt", "max", "min", "ne", "pow", "rem", "sub"
CUMULATIVE = "cumlogsumexp", "cumprod", "cumsum"
REDUCTIONS = "reduce_max", "reduce_min", "reduce_prod", "reduce_sum"

# For each primitive: a function of a float32[2,2] that binds it, and the `params` keys in use.
PRIMITIVES = {
    **{name: (getattr(lax, name),) for name in UNARY},
    **{name: (lambda x, name=name: getattr(lax, name)(x, x),) for name in BINARY},
    **{name: (getattr(lax, name), "axis", "reverse") for name in CUMULATIVE},
    **{name: (functools.partial(getattr(lax, name), axes=(0,)), "axes") for name in REDUCTIONS},
    "and": (lambda x: (x > 0) & (x < 1),),
    "argmax": (jnp.argmax, "axes"),
    "argmin": (jnp.argmin, "axes"),
    "broadcast_in_dim": (lambda x: jnp.broadcast_to(x, (3, 2, 2)),),
    "cholesky": (jnp.linalg.cholesky,),
    "concatenate": (lambda x: jnp.concatenate([x, x]), "dimension"),
    "cond": (
        lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
        "branches",
        "branches_platforms",
    ),
    "conv_general_dilated": (lambda x: jnp.convolve(x[0], x[1]), "window_strides"),
    "convert_element_type": (lambda x: x.astype(int), "new_dtype"),
    "copy": (jnp.copy,),
    "custom_jvp_call": (negate_with_jvp, "call_jaxpr"),
    "custom_vjp_call": (negate_with_vjp, "call_jaxpr"),
    "debug_print": (lambda x: jax.debug.print("{}", x),),
    "dot_general": (lambda x: x @ x, "dimension_numbers", "preferred_element_type"),
    "dynamic_slice": (lambda x: lax.dynamic_slice(x, (0, 0), (1, 1)), "slice_sizes"),
    "dynamic_update_slice": (lambda x: lax.dynamic_update_slice(x, x[:1], (0, 0)),),
    "fft": (jnp.fft.fft, "fft_type"),
    "gather": (lambda x: x[INDICES], "dimension_numbers", "fill_value", "mode", "slice_sizes"),
    "integer_pow": (lambda x: x**3,),
    "iota": (lambda x: lax.iota(int, 2), "dimension"),
    "jit": (jax.jit(lambda x: x + 1), "jaxpr", "name"),
    "mul": (lambda x: x * x, "out_dtype"),
    "or": (lambda x: (x > 0) | (x < 1),),
    "pad": (lambda x: jnp.pad(x, 1),),
    "random_bits": (lambda x: jax.random.normal(jax.random.key(0)),),
    "random_clone": (lambda x: jax.random.clone(jax.random.key(0)),),
    "random_fold_in": (lambda x: jax.random.fold_in(jax.random.key(0), 1),),
    "random_gamma": (lambda x: jax.random.gamma(jax.random.key(0), x),),
    "random_unwrap": (lambda x: jax.random.key_data(jax.random.key(0)),),
    "random_wrap": (lambda x: jax.random.normal(np.uint32([0, 0])),),
    "reduce_and": (jnp.all, "axes"),
    "reduce_or": (jnp.any, "axes"),
    "reduce_window_sum": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2)), "window_strides"),
    "remat2": (jax.checkpoint(jnp.sin), "jaxpr", "prevent_cse"),
    "reshape": (jnp.ravel,),
    "rev": (jnp.flip,),
    "scan": (lambda x: lax.map(jnp.sin, x), "jaxpr", "length", "reverse", "unroll"),
    "scatter": (lambda x: x.at[INDICES].set(1), "dimension_numbers", "mode"),
    "scatter-add": (lambda x: x.at[INDICES].add(1), "dimension_numbers", "mode"),
    "select_n": (lambda x: jnp.where(x > 0, x, 0),),
    "slice": (lambda x: x[:1],),
    "sort": (jnp.sort, "dimension"),
    "split": (lambda x: jnp.split(x, 2),),
    "squeeze": (lambda x: x[:1].squeeze(),),
    "stack": (lambda x: jnp.stack([x, x]),),
    "stop_gradient": (lax.stop_gradient,),
    "tile": (lambda x: jnp.tile(x, 2),),
    "transpose": (jnp.transpose,),
    "triangular_solve": (lambda x: jax.scipy.linalg.solve_triangular(x, x),),
    "unstack": (jnp.unstack,),
    "while": (
        lambda x: lax.while_loop(lambda y: y[0, 0] < 1, jnp.exp, x),
        "body_jaxpr",
        "body_nconsts",
        "cond_jaxpr",
        "cond_nconsts",
    ),
}

# For each substring of a name that is matched: the primitives that it must select.
NAME_FRAGMENTS = {
    "arg": ["argmax", "argmin"],
    "argm": ["argmax", "argmin"],
    "cum": CUMULATIVE,
    "reduce": REDUCTIONS,
    "reduce_": REDUCTIONS,
}


def collect_equations(function):
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2, 2), np.float32))
    return list(iterate_equations(jaxpr.eqns))


def collect_names(function, get_names):
    return {name for equation in collect_equations(function) for name in get_names(equation)}


def get_jit_names(equation):
    return [equation.params["name"]] if equation.primitive.name == "jit" else []


def get_frame_names(equation):
    return [frame.function_name for frame in equation.source_info.traceback.frames]


def get_name_stack(equation):
    return [entry.name for entry in equation.source_info.name_stack.stack]


def count_labels(x):
    return jnp.bincount(x[0].astype(int), length=2)


# For each other name that JAX defines: a function, and where in its equations the name appears.
JAX_NAMES = {
    "_one_hot": (lambda x: jax.nn.one_hot(x.astype(int), 2), get_jit_names),
    "_where": (lambda x: jnp.where(x > 0, x, 0), get_jit_names),
    "bincount": (count_labels, get_frame_names),
    "clip": (count_labels, get_jit_names),
    "jvp": (jax.jacfwd(jnp.sin), get_name_stack),
    "message": (lambda x: mark_check(x > 0, "x is not positive"), lambda equation: equation.params),
    "vmap": (jax.vmap(jnp.sin), get_name_stack),
}

CALLBACKS = [
    lambda x: jax.debug.callback(print, x),
    lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    lambda x: jax.experimental.io_callback(print, None, x),
]

# Attribute names, option values, dtype kinds and the library's own labels.
OTHER_STRINGS = {
    "__file__", "__name__", "__notes__", "allow", "cpu", "dist-packages", "dtype", "f", "highest",
    "i", "iu", "jaxsample", "jaxsample_opaque_", "shape", "site-packages", "standard", "u",
    "xla_cpu_prefer_vector_width",
}  # fmt: skip


@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitive_has_expected_name_and_params(name):
    function, *keys = PRIMITIVES[name]
    equations = [x for x in collect_equations(function) if x.primitive.name == name]
    assert equations
    assert set(keys) <= set(equations[0].params)


@pytest.mark.parametrize("name", JAX_NAMES)
def test_jax_name_appears_in_trace(name):
    assert name in collect_names(*JAX_NAMES[name])


@pytest.mark.parametrize("function", CALLBACKS)
def test_callback_primitive_name_contains_callback(function):
    (equation,) = collect_equations(function)
    assert "callback" in equation.primitive.name


def test_effect_name_of_collective_contains_axis():
    jaxpr = jax.make_jaxpr(lambda x: lax.psum(x, "chains"), axis_env=[("chains", 2)])(1.0)
    assert {"Axis" in type(effect).__name__ for effect in jaxpr.effects} == {True}


def test_every_matched_name_has_a_case():
    strings = {
        node.value
        for file in Path(tracing.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    names = {string for string in strings if re.fullmatch(r"[A-Za-z_][\w-]*", string)}
    keys = {key for _, *keys in PRIMITIVES.values() for key in keys}
    tested = {*PRIMITIVES, *keys, *NAME_FRAGMENTS, *JAX_NAMES, "callback", "Axis"}
    assert names == tested | OTHER_STRINGS
    for fragment, selected in NAME_FRAGMENTS.items():
        assert all(name in PRIMITIVES and name.startswith(fragment) for name in selected)
