"""The passes that rewrite, partition or inspect a jaxpr preserve the function's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsample.tracing.costs import COST_PER_SECOND, estimate_cost
from jaxsample.tracing.fma_barrier import apply_fma_barrier, disable_fma_contraction
from jaxsample.tracing.hoisting import split_sweep
from jaxsample.tracing.inspection import find_largest_array_size, lower_program
from jaxsample.tracing.interpreter import iterate_equations
from jaxsample.tracing.partial_evaluation import partially_evaluate
from jaxsample.tracing.rewriting import is_call_of, mark_opaque
from jaxsample.tracing.unrolling import unroll_small_reductions
from tests.helpers import assert_trees_close

MATRIX = np.float32([[0.3, -1.2, 0.7], [1.5, 0.4, -0.6]])
VECTOR = MATRIX[0]


def collect_equations(function, *arguments):
    return list(iterate_equations(jax.make_jaxpr(function)(*arguments).eqns))


def collect_primitive_names(function, *arguments):
    return {equation.primitive.name for equation in collect_equations(function, *arguments)}


def compute_reductions(x):
    return {
        "sum": x.sum(),
        "product": x.prod(axis=0),
        "extrema": x.max(axis=1, keepdims=True) - x.min(),
        "Booleans": ((x > 0).all(axis=0), (x > 0).any(), (x > 0).sum()),
        "matrix product": x @ x.T,
        "vector products": x[0] @ x.T + x[0] @ x[1],
        "batched product": jnp.einsum("ij,ij->i", x, x),
        "leading axis": jnp.einsum("ij,i->j", x, x[:, 0]),
        "empty axis": x[:, :0].sum(axis=1),
        "nested calls": jax.nn.softmax(x) + jax.scipy.special.logsumexp(x),
        "branches": lax.cond(x.sum() > 0, jnp.sum, jnp.max, x),
    }


def test_unrolling_preserves_values():
    unrolled = jax.jit(lambda x: unroll_small_reductions(compute_reductions, x))(MATRIX)
    assert_trees_close(unrolled, jax.jit(compute_reductions)(MATRIX))


@pytest.mark.parametrize(("size", "is_unrolled"), [(8, True), (9, False)])
def test_only_small_reductions_are_unrolled(size, is_unrolled):
    names = collect_primitive_names(
        lambda x: unroll_small_reductions(lambda x: x.sum() + x @ x, x), np.ones(size)
    )
    assert names & {"reduce_sum", "dot_general"} == (
        set() if is_unrolled else {"reduce_sum", "dot_general"}
    )


def test_long_scatter_sum_keeps_float32_precision():
    values, groups = np.full(10**6, 0.1, np.float32), np.zeros(10**6, np.int32)

    @jax.jit
    def compute_sums(*arguments):
        def sum_groups(values, groups):
            return jax.ops.segment_sum(values, groups, 2)[0]

        return unroll_small_reductions(sum_groups, *arguments), sum_groups(*arguments)

    chunked_sum, sequential_sum = compute_sums(values, groups)
    assert float(chunked_sum) == pytest.approx(1e5, rel=1e-5)
    assert float(sequential_sum) != pytest.approx(1e5, rel=1e-3)


@pytest.mark.parametrize(
    ("function", "expected_count"),
    [
        (lambda x: x * x + x, 1),
        (lambda x: lax.map(jax.jit(lambda y: y * y), x), 1),
        (jax.checkpoint(lambda x: x / 3), 1),
        (lambda x: x.astype(int) * 3, 0),
        (mark_opaque(lambda x: x * x), 0),
    ],
)
def test_fma_barrier_follows_each_float_product(function, expected_count):
    equations = collect_equations(disable_fma_contraction(function), VECTOR)
    assert sum(is_call_of(equation, apply_fma_barrier) for equation in equations) == expected_count


def test_split_sweep_hoists_state_independent_equations():
    def run_sweep(stream, state):
        return {"x": jnp.cos(state["x"]) + jnp.sin(stream) + stream.sum() + jnp.max(MATRIX)}

    state = {"x": MATRIX[1]}
    split = split_sweep(run_sweep, VECTOR, state)
    noise = split.compute_noise(VECTOR)
    assert_trees_close(split.update_state(noise, state), run_sweep(VECTOR, state))
    # The sum of the noise is not hoisted, and the maximum of the data is computed only once.
    names = collect_primitive_names(split.update_state, noise, state)
    assert names & {"cos", "sin", "reduce_sum", "reduce_max"} == {"cos", "reduce_sum"}
    assert split.noise_bytes == 2 * VECTOR.nbytes
    assert split.update_operation_count < np.inf
    assert not split.has_effects


def test_split_sweep_does_not_hoist_effects():
    def run_sweep(stream, state):
        jax.debug.print("{}", stream)
        return lax.map(jnp.sin, state)

    split = split_sweep(run_sweep, VECTOR, VECTOR)
    assert "debug_print" not in collect_primitive_names(split.compute_noise, VECTOR)
    assert split.has_effects
    assert split.update_operation_count == np.inf


def test_partial_evaluation_precomputes_factors_and_drops_constant_terms():
    def compute_log_density(x):
        return 1e9 + x * jnp.exp(VECTOR).sum() - jnp.log(2.0)

    log_density = partially_evaluate(compute_log_density, np.float32(0))
    assert collect_primitive_names(log_density, np.float32(0)).isdisjoint({"exp", "log"})
    assert float(log_density(np.float32(2))) == pytest.approx(2 * np.exp(VECTOR).sum())


def test_cost_counts_matrix_products_loops_and_callbacks():
    def estimate_seconds(function, *shape):
        return estimate_cost(function, jax.ShapeDtypeStruct(shape, np.float32)) / COST_PER_SECOND

    assert estimate_seconds(jnp.sin, 1000) < 1e-6
    assert 0.1 < estimate_seconds(lambda x: x @ x, 4000, 4000) < 10
    assert estimate_seconds(lambda x: lax.fori_loop(0, 10**8, lambda _, y: y + 1, x)) > 0.1
    assert estimate_seconds(lambda x: jax.debug.print("{}", x)) == 1


def test_largest_array_may_be_in_a_nested_jaxpr():
    def compute_row_sums(x):
        return lax.map(lambda row: jnp.outer(row, row).sum(), x)

    assert find_largest_array_size(compute_row_sums, MATRIX) == 9


def test_lowered_program_has_nested_constants_and_detects_callback_results():
    def add_constants(x):
        jax.debug.callback(print, x)
        return jax.jit(lambda x: x + MATRIX)(x) * 7

    program = lower_program(add_constants, VECTOR)
    assert [np.asarray(x).tolist() for x in program.constants] == [MATRIX.tolist(), 7]
    assert not program.uses_callback_results
    assert lower_program(lambda x: jax.pure_callback(np.sin, x, x), VECTOR).uses_callback_results
