import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample.core import errors
from jaxsample.core.checks import Check, Failure, reduce_check

IS_VALID = np.array([True, False])


@js.pytree_dataclass
class FakeResult(errors.Result):
    ok: bool

    def _format_failure(self):
        return "the cause"


def test_fill_invalid_writes_each_dtypes_sentinel():
    arrays = [np.ones((2, 1), dtype) for dtype in (np.float32, np.int32, np.uint8, bool)]
    filled = jax.jit(errors.fill_invalid)(IS_VALID, arrays)
    np.testing.assert_array_equal(np.hstack(filled), [[1] * 4, [np.nan, -(2**31), 255, 0]])
    masks = jax.jit(lambda arrays: list(map(errors.is_sentinel, arrays)))(filled)
    assert np.hstack(masks).tolist() == [[False] * 4, [True, True, False, False]]


@pytest.mark.parametrize(
    ("fill", "expected"), [(errors.fill_invalid, 0), (errors.fill_invalid_with_gradient, np.nan)]
)
def test_gradient_of_filled_entry(fill, expected):
    gradient = jax.jit(jax.grad(lambda x: fill(IS_VALID, x).sum()))(np.ones(2))
    np.testing.assert_array_equal(gradient, [1, expected])


def test_check_condition_reports_first_invalid_value():
    with pytest.raises(js.SamplingError, match=r"x is -2\.5"):
        errors.check_condition(IS_VALID, "x is {value}", np.array([1, -2.5]))


def test_result_check_raises_only_when_concrete():
    assert FakeResult(True).check().ok
    with pytest.raises(js.SamplingError, match="the cause"):
        FakeResult(False).check()
    jax.eval_shape(FakeResult.check_if_concrete, FakeResult(False))
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.eval_shape(FakeResult.check, FakeResult(True))


def test_failure_keeps_first_failed_check():
    @jax.jit
    def record_checks(is_valid):
        failure = Failure.create([], (2,)).extend([Check("first is {value}.", is_valid, 3.0)])
        return failure.extend([Check("second", np.False_)])

    failure = record_checks(IS_VALID)
    assert [failure.format_message(index) for index in (0, 1)] == ["second", "first is 3"]


@pytest.mark.parametrize("value", [-2.5, np.nan, np.inf, -np.inf])
def test_reduce_check_preserves_invalid_value(value):
    is_valid, reduced = jax.jit(reduce_check)(IS_VALID, np.array([7, value]))
    assert not is_valid
    np.testing.assert_array_equal(reduced, value)
