"""Progress bars for long eager calls."""

import sys
from typing import Any

from tqdm import tqdm

_DELAY_SECONDS = 1


def make_progress_bar(is_enabled: bool | None, total: int, unit: str, initial: int = 0) -> Any:
    """Return a tqdm bar. With `is_enabled=None` it is delayed, and for interactive use only."""
    # tqdm's `disable=None` requires a TTY, which a notebook lacks. `tqdm.auto` needs ipywidgets.
    disable_by_default = False if "ipykernel" in sys.modules else None
    return tqdm(
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=total >= 10**4,
        disable=disable_by_default if is_enabled is None else not is_enabled,
        delay=0 if is_enabled else _DELAY_SECONDS,
    )
