"""Invalid indices, integer overflow and NaN data in user functions, and similar valid code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxsample as js
from jaxsample.core.checks import Failure
from jaxsample.tracing.check_collection import collect_checks
from jaxsample.tracing.faults.tracked import SourceKind
from jaxsample.tracing.faults.tracking import call_with_fault_checks, name_sources
from tests.helpers import KEY

STATE = np.float32([1, 2, 3])
VALID, ONE_BASED, MISSING = np.int32([0, 2, 1, 1]), np.int32([1, 3, 2, 2]), np.int32([0, -1, 1, 2])
WITH_NAN = np.float32([1, np.nan, -2])
LARGE = np.int32([2**30, 2**30, 2**30, 5])


def run_with_checks(function, x, data):
    sources = name_sources(SourceKind.DATA, "data", data)
    result, checks = collect_checks(
        lambda: call_with_fault_checks(lambda: function(x, data), sources)
    )
    return result, Failure.create([]).extend(checks)


def compile_checks(function):
    """Return a function from data to its `Failure`, which asserts that the result is unaltered."""
    run_both = jax.jit(lambda x, data: (*run_with_checks(function, x, data), function(x, data)))

    def get_failure(data):
        result, failure, expected = jax.device_get(run_both(STATE, data))
        if not failure.code:
            jax.tree.map(np.testing.assert_allclose, result, expected)
        return failure

    return get_failure


def find_failure(function, data):
    """Return the message of the first failed check, or ""."""
    failure = compile_checks(function)(data)
    return failure.format_message() if failure.code else ""


@jax.custom_jvp
def multiply_by_two(x):
    return 2 * x


multiply_by_two.defjvp(lambda primals, tangents: (multiply_by_two(*primals), 2 * tangents[0]))

INDEXING = {
    "gather": lambda x, g: x[g],
    "take": lambda x, g: jnp.take(x, g).sum(),
    "take_along_axis": lambda x, g: jnp.take_along_axis(x, g, 0),
    "scalar": lambda x, g: x[g[1]],
    "two axes": lambda x, g: jnp.outer(x, x)[jnp.arange(4) % 3, g],
    "rows": lambda x, g: jnp.outer(x, x)[g] @ x,
    "columns": lambda x, g: jnp.outer(x, x)[:, g],
    "float labels": lambda x, g: x[g.astype(float).astype(int)],
    "add": lambda x, g: x.at[g].add(1),
    "set": lambda x, g: x.at[g[1]].set(1),
    "segment_sum": lambda x, g: jax.ops.segment_sum(jnp.ones(4), g, 3),
    "bincount": lambda x, g: jnp.bincount(g, length=3),
    "one_hot": lambda x, g: jax.nn.one_hot(g, 3) @ x,
    "nonzero weights": lambda x, g: jnp.einsum("i,i", g + 2, x[g]) + (x[0] * (g + 2) * x[g]),
    "update slice": lambda x, g: lax.dynamic_update_slice(x, x[:1], [g[1]]),
    "vmap": lambda x, g: jax.vmap(lambda i: x[i])(g),
    "scan": lambda x, g: lax.map(lambda i: x[i], g),
    "while": lambda x, g: lax.while_loop(
        lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] + x[g[c[0]]]), (0, 0.0)
    ),
    "cond": lambda x, g: lax.cond(x[0] > 0, lambda: x[g].sum(), lambda: x[0]),
    "jit and checkpoint": lambda x, g: jax.checkpoint(jax.jit(lambda x: x[g]))(x),
    "custom derivative": lambda x, g: multiply_by_two(x[g]),
    "sort": lambda x, g: jnp.sort(x[g]),
    "variate": lambda x, g: js.random.gamma(KEY, x[g]),
    "another mask": lambda x, g: jnp.where(jnp.arange(4) < 3, x[g], 0),
}


@pytest.mark.parametrize("function", INDEXING.values(), ids=INDEXING)
def test_index_from_data_must_be_in_bounds(function):
    get_failure = compile_checks(function)
    assert not get_failure(VALID).code
    message = get_failure(ONE_BASED).format_message()
    assert message.startswith(
        "data gives the index 3, which is out of bounds for an axis of size 3"
    )
    assert get_failure(MISSING).format_message().startswith("data gives the negative index -1")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, _: x[3], "the function gives the index 3"),
        (lambda x, _: x[np.array([1, 3])], "in a global or a closure gives the index 3"),
        (lambda x, _: x[x.astype(int)], "the chain's state gives the index 3"),
        (lambda x, _: lax.dynamic_slice(x, [x[1].astype(int)], [2]), "a slice of size 2"),
    ],
)
def test_other_indices_must_be_in_bounds(function, expected):
    assert expected in find_failure(function, None)


@pytest.mark.parametrize(
    ("function", "data"),
    [
        (lambda x, _: x[-1] + x[np.array([-1, 0])] + x[jnp.arange(2) - 1], None),
        (lambda x, _: x[x.astype(int) - 2], None),
        (lambda x, g: x[g % 3] + x[jnp.clip(g, 0, 2)], MISSING * 4),
        (lambda x, g: jnp.where(g >= 0, jnp.exp(x[g]), 0).sum(), MISSING),
        (lambda x, g: jnp.where((g < 3) & (x[0] > 0), x[g], 0), ONE_BASED),
        (lambda x, g: (x[g] * (g >= 0)).sum(), MISSING),
        (lambda x, g: jnp.where(g >= 0, jnp.outer(x, x)[g] @ x, 0), MISSING),
        (lambda x, g: jnp.where(g >= 0, multiply_by_two(x[g]), 0), MISSING),
        (lambda x, g: jnp.einsum("i,i", g + 1, x[g]) + x[g] @ (g + 1), MISSING),
        (lambda x, g: x[0] * (g + 1) * x[g], MISSING),
        (lambda x, g: lax.map(lambda item: item[0] * x[item[1]], (g + 1.0, g)), MISSING),
        (lambda x, g: lax.map(lambda item: item[0] * x[item[1]], ((g >= 0) * 1.0, g)), MISSING),
        (lambda x, g: jnp.where(g < 0, g + 24, g), MISSING),
        (lambda x, g: jax.vmap(lambda n: lax.fori_loop(0, n, lambda i, s: s + x[i], 0.0))(g),
         ONE_BASED),
        (lambda x, g: (g < 3) & (x[g] > 0), ONE_BASED),
        (lambda x, g: x.at[g].add(x[0] * (g < 3)), ONE_BASED),
        (lambda x, g: x.at[jnp.where(g < 0, 3, g)].set(1, mode="drop"), MISSING),
        (lambda x, g: x.at[g].get(mode="clip") + jnp.take(x, g, fill_value=0), ONE_BASED),
        (lambda x, _: lax.map(lambda i: jnp.where(i < 2, x[i + 1], 0), jnp.arange(3)), None),
        (lambda x, g: lax.while_loop(lambda i: (i < 3) & (x[i] > 0), lambda i: i + 1, 0), None),
        (lambda x, g: jnp.repeat(x, g[:3], total_repeat_length=3), VALID),
        (lambda x, g: jnp.unique(g, size=4, return_counts=True, return_inverse=True), ONE_BASED),
        (lambda x, g: (jnp.nonzero(g, size=2), jnp.histogram(g, x), jnp.isin(g, g[:2])), MISSING),
        (lambda x, g: (jnp.searchsorted(x, g * 2), jnp.interp(g * 2, x, x)), MISSING),
        (lambda x, g: (jnp.roll(x, g[1]), jnp.quantile(x, 1.0), jnp.median(g)), MISSING),
        (lambda x, g: (jnp.diag(x), jnp.tril_indices(3), jnp.linalg.inv(jnp.diag(x))), None),
        (lambda x, g: jnp.linalg.slogdet(jnp.outer(x, g[:3]) + jnp.eye(3)), MISSING),
        (lambda x, g: jax.random.choice(KEY, x, (5,), p=x / 6), None),
        (lambda x, g: jax.random.permutation(KEY, g) + jax.random.randint(KEY, (4,), g, 9), VALID),
        (lambda x, g: jax.random.poisson(KEY, g * 9) + jax.random.binomial(KEY, g, 0.3), VALID),
        (lambda x, g: js.random.poisson(KEY, 20 * g, (200, 4)), VALID),
        (lambda x, g: js.Ising.lattice(3).energy(jnp.sign(x)), None),
    ],
)  # fmt: skip
@pytest.mark.slow
def test_valid_indexing_passes(function, data):
    assert find_failure(function, data) == ""


@pytest.mark.parametrize(
    ("function", "magnitude"),
    [
        (lambda x, n: n.sum(), 3 * 2**30),
        (lambda x, n: n.cumsum(), 3 * 2**30),
        (lambda x, n: (n[:2] // 2**14).prod(), 2**32),
        (lambda x, n: n[0] + n[1], 2**31),
        (lambda x, n: -n[2] - n[1], 2**31),
        (lambda x, n: (n // 2**14) ** 2, 2**32),
        (lambda x, n: (n * x[2].astype(int)).astype(float), 3 * 2**30),
        (lambda x, n: n @ jnp.ones(4, int), 3 * 2**30),
        (lambda x, n: jax.ops.segment_sum(n, jnp.zeros(4, int), 2), 3 * 2**30),
        (lambda x, n: lax.scan(lambda c, y: (c.at[1].add(y), None), jnp.zeros(2, int), n), 2**31),
        (lambda x, n: lax.scan(lambda c, y: (c + y, None), 0, n), 2**31),
        (lambda x, n: n.astype(jnp.int16), 2**30),
        (lambda x, n: (n.astype(float) * 3).astype(int), 3 * 2**30),
    ],
)
def test_integer_overflow_fails(function, magnitude):
    get_failure = compile_checks(function)
    assert not get_failure(np.int32([3, 5000, 7, 0])).code
    failure = get_failure(LARGE + np.int32([0, 1000, 0, 2**20]))
    assert "computed from data" in failure.format_message()
    assert "overflows int" in failure.format_message()
    assert float(failure.value) == pytest.approx(magnitude, rel=0.01)


@pytest.mark.slow
def test_sum_is_checked_exactly_where_it_wraps():
    get_failure = compile_checks(lambda x, n: n.sum())

    @settings(derandomize=True, deadline=None, max_examples=200)
    @given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=4, max_size=4))
    def check_sum(numbers):
        if abs(abs(sum(numbers)) - 2**31) > 1024:  # The check has float32 resolution.
            assert bool(get_failure(np.int32(numbers)).code) == (abs(sum(numbers)) > 2**31)

    check_sum()


def test_overflow_of_many_small_constants_fails():
    counts, groups = np.full(10**5, 50_000, np.int32), np.zeros(10**5, np.int32)
    assert "overflows int32" in find_failure(
        lambda *_: jax.ops.segment_sum(counts, groups, 2), None
    )


def test_narrowing_cast_of_the_state_fails():
    assert "overflows int8" in find_failure(lambda x, _: (x * 99).astype(int).astype("int8"), None)


def test_hash_arithmetic_may_wrap():
    assert find_failure(lambda x, n: n * np.uint32(2654435761) + n, np.uint32([7, 2**31])) == ""


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (y - x).sum(),
        lambda x, y: jnp.where(y > 0, x, -x),
        lambda x, y: (y > 0) & (y < 5),
        lambda x, y: jax.random.bernoulli(KEY, jax.nn.sigmoid(x @ y)),
        lambda x, y: js.random.bernoulli(KEY, jax.nn.sigmoid(x * y)),
        lambda x, y: jax.random.categorical(KEY, jax.nn.softplus(x + y)),
        lambda x, y: x[jnp.abs(y).astype(int)],
        lambda x, y: y[1:] == 1,
        lambda x, y: ((y > 0) & (x > 0)).sum(),
        lambda x, y: jnp.where(x > 0, y > 0, 0),
        lambda x, y: jnp.cumsum(y) > 0,
        lambda x, y: jax.ops.segment_sum((y > 0) * 1.0, x.astype(int), 4),
        lambda x, y: y[x[0].astype(int)] > 0,
        lambda x, y: jax.ops.segment_sum(y, np.array([0, 0, 1]), 2) > x[:2],
    ],
)
def test_nan_data_that_reaches_the_result_fails(function):
    get_failure = compile_checks(function)
    assert not get_failure(np.nan_to_num(WITH_NAN)).code
    assert get_failure(WITH_NAN).format_message().startswith("data holds NaN")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: jnp.where(jnp.isnan(y), 0, (y - x) ** 2).sum(),
        lambda x, y: jnp.where(jnp.isfinite(y) & (x > 0), y - x, 0),
        lambda x, y: jnp.nansum(y) + jnp.nanmean(y) + jnp.nanmax(y),
        lambda x, y: jnp.nan_to_num(y),
        lambda x, y: jnp.fmax(x, y),
        lambda x, y: jnp.where(jnp.isnan(y) | jnp.isinf(y), 0, y) + jnp.isinf(y),
        lambda x, y: ~jnp.isnan(y) & (y > 0),
        lambda x, y: (y > 0) * ~jnp.isnan(y),
        lambda x, y: y[::2] + y[np.array([0, 2])] + y[x[1].astype(int)],
        lambda x, y: y.at[1].set(x[0]).sum(),
        lambda x, y: jnp.where(jnp.isnan(y), 0, jnp.outer(y, x) @ x),
        lambda x, y: lax.map(lambda item: jnp.where(jnp.isnan(item), 0, item), y),
        lambda x, y: y.size * x,
        lambda x, y: (y > 0) & (~jnp.isnan(y) & (x > 0)),
        lambda x, y: jax.ops.segment_sum((y > 0) * ~jnp.isnan(y) * 1.0, x.astype(int), 4),
    ],
)  # fmt: skip
def test_masked_nan_data_passes(function):
    assert find_failure(function, WITH_NAN) == ""


def test_nan_in_a_closure_fails():
    assert "a closure holds NaN" in find_failure(lambda x, _: x > WITH_NAN, None)


def test_checks_keep_derivatives():
    def compute_total(x, g):
        return lax.map(lambda i: multiply_by_two(x[i]) ** 2, g).sum()

    checked_gradient = jax.grad(lambda *arguments: run_with_checks(compute_total, *arguments)[0])
    np.testing.assert_allclose(jax.jit(checked_gradient)(STATE, VALID), [8, 32, 24])
