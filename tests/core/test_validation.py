import numpy as np
import pytest

from jaxsample.core import validation
from jaxsample.core.truncation import eval_shape_without_truncation


def test_conversions():
    assert validation.as_count(1e4, "n") == 10_000
    assert validation.as_floats(np.float16(1), "x").dtype == np.float32
    arrays = validation.as_arrays({"x": [1, 2], "name": "a"}, "params", keep_non_numeric=True)
    assert (arrays["x"].dtype, arrays["name"]) == (np.int32, "a")


@pytest.mark.parametrize(
    ("convert", "value", "error", "message"),
    [
        (validation.as_count, True, TypeError, "x must be an integer, but got True"),
        (validation.as_count, 0, ValueError, "x must be from 1 to .*, but got 0"),
        (validation.as_array, "a", TypeError, "x must be numeric"),
        (validation.as_array, 2**40, ValueError, f"x contains {2**40}, too large for int32"),
        (validation.as_array, [[1], [1, 2]], ValueError, "x must be a rectangular array"),
        (validation.as_array, np.ma.masked_less([0, 1], 1), ValueError, "x has masked entries"),
        (validation.as_floats, 1j, TypeError, "x must be real"),
        (validation.as_scalar, [1, 2], ValueError, r"x must be a scalar, but has shape \(2,\)"),
    ],
)
def test_error_names_argument(convert, value, error, message):
    with pytest.raises(error, match=message):
        convert(value, "x")


def test_check_callable_detects_wrong_arity_and_order():
    validation.check_callable(lambda key, position: None, "f", ("key", "rest"))
    with pytest.raises(TypeError, match=r"f must be a function of \(key, rest\), but it takes"):
        validation.check_callable(lambda key: None, "f", ("key", "rest"))
    with pytest.raises(TypeError, match="in that order"):
        validation.check_callable(lambda rest, key: None, "f", ("key", "rest"))


def test_truncating_update_raises():
    with pytest.raises(FutureWarning, match="incompatible types"):
        eval_shape_without_truncation(lambda x: x.at[0].set(0.5), np.zeros(2, np.int32))
