"""Import of optional dependencies."""

import importlib
from typing import Any


def import_optional(module: str, extra: str) -> Any:
    """Import `module`. If it is missing, add a note that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        error.add_note(f'This feature needs an extra: pip install "jaxsample[{extra}]"')
        raise
