"""Raising `MemoryError` before a run starts if its arrays cannot fit."""

import os
from pathlib import Path

from jaxsample.core.pytree import PyTree, count_tree_bytes
from jaxsample.core.sharding import ChainSharding
from jaxsample.tracing.compilation import get_default_device

_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")
# A run holds its start, its state and its last position.
_POSITION_COPY_COUNT = 3
_STORE_LESS_ADVICE = (
    "Store less with thin= or record=, or keep only statistics with store=js.streaming()"
)


def check_device_memory(
    sharding: ChainSharding, position: PyTree, output: PyTree, *, is_streamed: bool
) -> None:
    """Raise `MemoryError` unless one device's `position` and `output` buffers fit on it."""
    mesh = sharding.mesh
    device = mesh.local_devices[0] if mesh else get_default_device()
    is_cpu = device.platform == "cpu"
    available_bytes = (
        get_host_memory_bytes() / (len(mesh.local_devices) if mesh else 1)
        if is_cpu
        else (device.memory_stats() or {}).get("bytes_limit")
    )
    chain_bytes = _POSITION_COPY_COUNT * count_tree_bytes(position)
    output_bytes = count_tree_bytes(output)
    if sharding.padding_count:
        # Removing the padding makes a copy, which is replicated if it cannot be sharded evenly.
        is_replicated = sharding.num_chains % sharding.device_count
        output_bytes *= 1 + (sharding.device_count if is_replicated else 1)
    if not available_bytes or chain_bytes + output_bytes <= available_bytes:
        return
    if output_bytes <= chain_bytes:
        advice = "Reduce num_chains, or divide the chains among more devices with mesh="
    elif is_streamed:
        advice = "Stream fewer values with record=, or use covariance=False, or fewer bins"
    else:
        advice = _STORE_LESS_ADVICE
        advice += "" if is_cpu else ", or move draws to the host with store='host'"
    raise MemoryError(
        f"This run needs {_format_bytes(output_bytes)} for its output and "
        f"{_format_bytes(chain_bytes)} for its chains, but a device has "
        f"{_format_bytes(available_bytes)}. {advice}."
    )


def check_host_memory(draw_bytes: int) -> None:
    """Raise `MemoryError` unless `draw_bytes` bytes of draws fit in the host's memory."""
    if 0 < (available_bytes := get_host_memory_bytes()) < draw_bytes:
        raise MemoryError(
            f"The draws need {_format_bytes(draw_bytes)}, but the host has "
            f"{_format_bytes(available_bytes)}. {_STORE_LESS_ADVICE}."
        )


def get_host_memory_bytes() -> int:
    """Return the smaller of the physical memory and the cgroup limit, or 0 on Windows."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 0
    limit = _CGROUP_LIMIT_PATH.read_text().strip() if _CGROUP_LIMIT_PATH.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.3g} GB" if byte_count < 1e12 else f"{byte_count / 1e12:,.1f} TB"
