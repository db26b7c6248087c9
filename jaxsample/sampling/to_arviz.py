"""Converting a run to ArviZ's groups of labeled arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxsample.core.optional_imports import import_optional
from jaxsample.core.pytree import PyTree
from jaxsample.core.sharding import to_host
from jaxsample.diagnostics.names import name_variables


def convert_to_arviz(
    run: Any, coords: Any, dims: Mapping[str, Any] | None, stats: Sequence[str]
) -> Any:
    """Implement `Run.to_arviz`."""
    arviz = import_optional("arviz", "arviz")
    posterior = _flatten_by_name(run.draws)
    dims = {name: _as_list(axes) for name, axes in (dims or {}).items()}
    for name in (*dims, *_as_list(stats)):
        if name not in posterior:
            raise ValueError(f"The run has no variable {name!r}; it has {list(posterior)}.")
    if reserved := {"chain", "draw"} & set(posterior):
        raise ValueError(
            f"ArviZ reserves the names {sorted(reserved)} for axes. Rename those variables with "
            "record=."
        )

    shape = next(iter(posterior.values())).shape[:2]
    high, low = to_host(run.state.sweep_count).tolist()
    sweep_indices = (high << 32) + low - run.unstored_sweeps - run.thin * np.arange(shape[1])[::-1]
    sample_stats = {"sweep": np.broadcast_to(sweep_indices, shape)}
    for name, (array, axes) in (run.stats.get_chain_arrays() if run.stats else {}).items():
        # ArviZ looks up a variable's axes by its name alone, in every group.
        name, values = f"sampler_{name}" if name in posterior else name, to_host(array)
        sample_stats[name] = np.broadcast_to(values[:, None], shape + values.shape[1:])
        dims[name] = list(axes)
    sample_stats |= {name: posterior.pop(name) for name in _as_list(stats)}

    groups = {"posterior": posterior, "sample_stats": sample_stats}
    # ArviZ's convention check mistakes many short chains for a transposed array.
    data = arviz.from_dict(groups, coords=coords, dims=dims, check_conventions=False)
    data.posterior.attrs["inference_library"] = "jaxsample"
    return data


def _flatten_by_name(draws: PyTree) -> dict[str, np.ndarray]:
    paths, leaves = zip(*jax.tree.leaves_with_path(to_host(draws)), strict=True)
    names = name_variables(paths, [leaf.shape[2:] for leaf in leaves])
    return dict(zip(names, leaves, strict=True))


def _as_list(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
