import gc
import weakref

import jax
import numpy as np
from jax.tree_util import Partial

from jaxsample.core.partition import partition_function, partition_tree, weaken_references


def test_arrays_and_floats_are_dynamic():
    value = {"array": np.ones(2), "float": 0.5, "int": 3, "text": "a"}
    partitioned = partition_tree(value)
    assert len(partitioned.dynamic_leaves) == 2
    assert len(partition_tree(value, arrays_only=True).dynamic_leaves) == 1
    assert all(partitioned.value[name] is leaf for name, leaf in value.items())


def test_new_partial_arguments_keep_treedef():
    first, second = (partition_function(Partial(np.subtract, x)) for x in (5.0, 7.0))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert (first(1), second(1)) == (4, 6)


def test_weakened_treedef_does_not_keep_function_alive():
    def function():
        pass

    reference = weakref.ref(function)
    treedef = jax.tree.structure(weaken_references(partition_function(function)))
    assert treedef == jax.tree.structure(weaken_references(partition_function(function)))
    del function
    gc.collect(0)
    assert reference() is None
