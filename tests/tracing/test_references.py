"""The order of a walk over Python references, on which the digests in checkpoints depend."""

import numpy as np
import pytest

from jaxsample.tracing.references import ReferenceWalk, get_referenced_values, is_user_function


@pytest.mark.parametrize(
    ("is_breadth_first", "expected"), [(False, [1, 2, 3, 4]), (True, [4, 1, 3, 2])]
)
def test_walk_order_on_a_cyclic_graph(is_breadth_first, expected):
    root = [1, [2], 3]
    root.append(root)
    walk, leaves = ReferenceWalk([root, 4], is_breadth_first), []
    for item in walk:
        if isinstance(item, int):
            leaves.append(item)
        elif not walk.is_visited(item):
            walk.mark_visited(item)
            walk.push(item)
    assert leaves == expected


def test_referenced_values_are_sorted_globals_then_closure_then_defaults():
    namespace = {"__name__": "notebook", "a": 1, "b": 2, "unused": 5}
    exec("function = (lambda c: lambda d=4: b + c + (lambda: a)())(3)", namespace)
    assert get_referenced_values(namespace["function"]) == [1, 2, 3, (4,), None]
    assert is_user_function(namespace["function"])
    assert not is_user_function(np.ones)
