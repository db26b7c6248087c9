"""Locate the public reference problems, which are not in the repository."""

import os
from pathlib import Path

DATA_VARIABLE = "JAXSAMPLE_DATA"


def find_data_directory(name: str) -> Path | None:
    """Return the subdirectory `name` of $JAXSAMPLE_DATA, or None if there is none."""
    root = os.environ.get(DATA_VARIABLE)
    return Path(root, name) if root and Path(root, name).is_dir() else None
