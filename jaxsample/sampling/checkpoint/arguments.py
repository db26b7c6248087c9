"""The values that a call passes to its compiled program: data, weights, options and the start."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsample.core.partition import PartitionedPyTree, is_traceable
from jaxsample.core.pytree import PyTree, get_options
from jaxsample.distributions.gaussian import Gaussian
from jaxsample.models.base import EnergyModel
from jaxsample.models.graph_model import GraphModel
from jaxsample.models.ising.model import Ising
from jaxsample.sampling.checkpoint.digests import (
    format_array,
    format_object,
    shorten_text,
    to_numpy,
)
from jaxsample.sampling.checkpoint.trees import (
    find_computed_keys,
    get_children,
    get_derived_keys,
    is_node,
)

DERIVED_TOLERANCE = 1e-5
"""Relative. A value that the library computed can be rounded differently on another machine."""


class SignatureValue(NamedTuple):
    """One compared value. A checkpoint stores every field except `label`."""

    label: str
    texts: list[str]
    """Representations of the value. Two values are equal if any representation is."""
    is_derived: bool = False
    """Whether a representation depends on the library's rounding."""
    approximation: list[float] | None = None
    """Numbers that are compared with `DERIVED_TOLERANCE`, if the user supplied none of them."""

    def matches(self, stored: SignatureValue) -> bool:
        if not set(self.texts).isdisjoint(stored.texts):
            return True
        if self.approximation is None or stored.approximation is None:
            return False
        return are_close(np.array(self.approximation), np.array(stored.approximation))


def are_close(actual: np.ndarray, stored: np.ndarray) -> bool:
    """Return whether two derived arrays differ by rounding at most."""
    return actual.shape == stored.shape and np.allclose(actual, stored, DERIVED_TOLERANCE, atol=0)


def iterate_arguments(label: str, node: PyTree) -> Iterator[SignatureValue]:
    """Yield the numbers, dict keys and options in a pytree, except its `derived` fields."""
    if isinstance(node, PartitionedPyTree):
        yield from iterate_arguments(label, node.value)
    elif isinstance(node, EnergyModel):
        for name, array in _get_model_arrays(node).items():
            yield SignatureValue(f"{label}.{name}", [format_array(array)])
    elif isinstance(node, Gaussian):
        yield SignatureValue(f"{label}.mean", [format_array(node.mean)])
        # The user supplied one of the two matrices, and the library inverted it.
        matrices = {"covariance": node.covariance, "precision": node.precision}
        texts = [f"{name}={format_array(matrix)}" for name, matrix in matrices.items()]
        yield SignatureValue(f"{label}.covariance", texts, is_derived=True)
    elif is_node(node):
        for name, option in sorted(get_options(node).items()):
            yield SignatureValue(f"{label}.{name}", [shorten_text(format_object(option))])
        children = get_children(node)
        derived_keys, computed_keys = get_derived_keys(node), find_computed_keys(node)
        if isinstance(node, dict) and node:
            keys = format_object([key.key for key, _ in children])
            yield SignatureValue(f"{label}.keys()", [shorten_text(keys)])
        for key, child in children:
            if key in computed_keys:
                yield SignatureValue(
                    f"{label}{key}", [format_array(child)], True, to_numpy(child).tolist()
                )
            elif key not in derived_keys:
                yield from iterate_arguments(f"{label}{key}", child)
    elif is_traceable(node):
        yield SignatureValue(label, [format_array(node)])


def _get_model_arrays(model: EnergyModel) -> dict[str, Any]:
    """Return what defines a built-in model, independently of its internal representation."""
    arrays: dict[str, Any] = dict(sorted(model.params.items()))
    arrays |= {"beta": model.beta, "values": model.values or ()}
    if isinstance(model, GraphModel):
        arrays |= {"edges": model.edges, "shape": model.shape}
    # Residuals change the draws only if the weights are large enough to be summed in parts.
    rounding = model.rounding
    if rounding and max(rounding.num_energy_parts, rounding.num_sweep_parts) > 1:
        arrays |= {f"{name} (low digits)": x for name, x in sorted(rounding.residuals.items())}
    if isinstance(model, Ising):
        arrays |= {"offset": model.offset}
    return arrays
