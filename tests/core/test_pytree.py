import dataclasses

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample.core.pytree import format_array, format_tree, get_tree_signature, select_tree


@js.pytree_dataclass
class Labeled:
    values: np.ndarray
    label: str = js.static(default="a")


@js.pytree_dataclass
class Summarized:
    values: np.ndarray

    def __repr__(self):
        return f"Summarized(total={self.values.sum()})"


def test_pytree_dataclass_is_frozen_and_excludes_static_fields_from_leaves():
    node = Labeled(1.5)
    assert jax.tree.leaves(node) == [1.5]
    with pytest.raises(dataclasses.FrozenInstanceError):
        node.label = "b"


def test_signature_compares_structure_shape_and_dtype_only():
    values = np.zeros(2, np.float32)
    signature = get_tree_signature(Labeled(values))
    assert signature == get_tree_signature(Labeled(values + 1))
    assert signature == get_tree_signature(Labeled(jax.ShapeDtypeStruct((2,), np.float32)))
    for other in Labeled(values[:1]), Labeled(values.astype(np.int32)), Labeled(values, "b"):
        assert signature != get_tree_signature(other)


def test_signature_distinguishes_trees_with_equal_display_strings():
    short, long = Summarized(np.zeros(2)), Summarized(np.zeros(3))
    assert format_tree(short) == format_tree(long)
    assert get_tree_signature(short) != get_tree_signature(long)


def test_format_tree_uses_custom_repr_in_any_module():
    values = np.ones((4, 2), np.float32)
    assert format_tree([Labeled(values), Summarized(values)]) == (
        "[Labeled(values=float32[4,2], label='a'), Summarized(total=8.0)]"
    )


def test_format_array_abbreviates_large_arrays():
    assert format_array(np.arange(2)) == "[0 1]"
    assert format_array(np.arange(9)) == "int64[9]"


def test_select_tree_matches_condition_to_leading_axes():
    selected = select_tree(np.array([True, False]), [np.ones((2, 2))], [np.zeros((2, 2))])
    assert selected[0].tolist() == [[1, 1], [0, 0]]
