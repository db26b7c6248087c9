"""Reading an entry of format 1, which is an Orbax checkpoint."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsample.core.optional_imports import import_optional

# Orbax's path class maps these top-level directories to gs://, s3://, az:// and hf://.
_CLOUD_ROOTS = {("/", "gs"), ("/", "s3"), ("/", "az"), ("/", "hf")}


def is_cloud_path(path: Path) -> bool:
    """Return whether Orbax would treat an absolute local path as a URL."""
    return path.parts[:2] in _CLOUD_ROOTS


def read_orbax_entry(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Return the header and the arrays of an entry."""
    orbax, process = import_optional("orbax.checkpoint", "checkpoint"), jax.process_index()
    # The arrays are complete host arrays, so no process waits for another.
    options = orbax.options.MultiprocessingOptions(
        primary_host=process,
        active_processes={process},
        barrier_sync_key_prefix=f"jaxsample{process}",
    )
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=options)
    checkpointer = orbax.Checkpointer(handler, multiprocessing_options=options)
    header, tree = dict(checkpointer.metadata(path).custom_metadata), checkpointer.restore(path)
    # Empty arrays were omitted, and scalars were stored as vectors.
    return header, [
        np.asarray(tree.get(str(index), ()), jax.numpy.dtype(dtype)).reshape(shape)
        for index, (dtype, shape) in enumerate(header["layout"])
    ]
