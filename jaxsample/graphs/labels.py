"""Site labels, and alignment of pandas objects to them without importing pandas."""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any

_MAX_LABELS_IN_MESSAGE = 5


class Labels:
    """Site labels with a cached hash, since every jitted call hashes its static fields."""

    def __init__(self, names: Sequence[Hashable]) -> None:
        self.names, self._hash = names, hash(names)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and (self is other or self.names == other.names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Labels, (self.names,)  # Strings hash differently in another process.

    @functools.cached_property
    def index_of_label(self) -> dict[Hashable, int]:
        return {name: site for site, name in enumerate(self.names)}


def is_pandas(value: Any) -> bool:
    """Return whether `value` is a Series or a DataFrame."""
    return hasattr(value, "iloc") and hasattr(value, "axes")


def match_labels(actual: Sequence[Hashable], expected: Sequence[Hashable], name: str) -> list[int]:
    """Return the index in `actual` of each label in `expected`.

    Raises:
        ValueError: `actual` is not a permutation of `expected`. `name` is the argument it labels.
    """
    counts, expected_set = collections.Counter(actual), set(expected)
    mismatches = {
        "missing": [label for label in expected if label not in counts],
        "unknown": [label for label in counts if label not in expected_set],
        "repeated": [label for label, count in counts.items() if count > 1],
    }
    if any(mismatches.values()):
        details = "; ".join(
            f"{kind} labels {labels[:_MAX_LABELS_IN_MESSAGE]!r}"
            + (
                f" and {len(labels) - _MAX_LABELS_IN_MESSAGE:,} more"
                if len(labels) > _MAX_LABELS_IN_MESSAGE
                else ""
            )
            for kind, labels in mismatches.items()
            if labels
        )
        raise ValueError(
            f"The labels of {name} do not match the model's: {details}. "
            "To match by position, pass its .to_numpy()."
        )
    index_of = {label: index for index, label in enumerate(actual)}
    return [index_of[label] for label in expected]


def align_sites(value: Any, labels: Sequence[Hashable] | None, name: str, axis: int = -1) -> Any:
    """Reorder `axis` of a pandas object to match `labels`. Other values are unchanged."""
    if labels is None or not is_pandas(value):
        return value
    axis %= value.ndim
    return value.take(match_labels(list(value.axes[axis]), labels, name), axis=axis)


def align_edges(value: Any, labels: Sequence[Hashable] | None, edges: Any, name: str) -> Any:
    """Return a Series indexed by pairs of labels, in either order, in the order of `edges`."""
    if labels is None or not is_pandas(value) or value.ndim != 1:
        return value
    pairs = [(labels[first], labels[second]) for first, second in edges.tolist()]
    pair_of = {pair[::-1]: pair for pair in pairs} | {pair: pair for pair in pairs}
    if len(set(pairs)) < len(pairs):
        raise ValueError(
            f"{name} cannot be matched by label, because the graph has repeated edges. "
            "Pass an array in the order of model.edges."
        )
    return value.take(match_labels([pair_of.get(key, key) for key in value.index], pairs, name))
