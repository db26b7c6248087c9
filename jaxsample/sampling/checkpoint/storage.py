"""Named entries of arrays in a directory. Each is complete or absent, and has a checksum."""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample.core.optional_imports import import_optional
from jaxsample.sampling.checkpoint.digests import compute_digest, get_bytes
from jaxsample.sampling.checkpoint.storage_format1 import is_cloud_path, read_orbax_entry

FORMAT_VERSION = 2
ENTRY_KINDS = "call", "draws", "state"


class CheckpointError(RuntimeError):
    """The `RuntimeError` for a checkpoint that cannot be read, resumed or written.

    The checkpoint is damaged, belongs to a different call, is in use, is not writable, or has no
    draws to load. What was saved is unchanged.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     try:
        ...         js.load_run(directory)
        ...     except js.CheckpointError as error:
        ...         print(str(error).startswith("There is no checkpoint"))
        True
    """


class Entry(NamedTuple):
    """The verified contents of one entry, and the format version that it was written in."""

    format: int
    arrays: list[np.ndarray]
    metadata: Any


def resolve_directory(directory: Any, name: str) -> Path:
    """Return the absolute path of a local directory, given as the argument `name`."""
    text = os.fspath(directory) if isinstance(directory, str | os.PathLike) else ""
    # pathlib reduces the "://" of a URL to ":/". A single letter is a Windows drive.
    if not text or re.search(r"://|(^|[/\\])[a-z][a-z0-9+]+:[/\\]", text):
        raise TypeError(f"{name} must be the path of a local directory, but got {directory!r:.80}.")
    return Path(text).expanduser().resolve()


class Storage:
    """A checkpoint directory. Any process can read it; only the holder of the lock can write."""

    def __init__(self, directory: Path) -> None:
        self._lock_error: OSError | None = None
        self.directory = directory

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other writers. The operating system releases the lock of a killed process."""
        filelock = import_optional("filelock", "checkpoint")
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.directory / "lock", timeout=0))
            except filelock.Timeout:
                raise self._make_lock_error() from None
            except OSError as error:
                self._lock_error = error  # A finished run in a read-only directory needs no lock.
            else:
                self._remove_temporary_entries()
            yield

    def list_indices(self, kind: str) -> list[int]:
        """Return the indices of the entries of one kind, in ascending order."""
        matches = (re.fullmatch(rf"{kind}-(\d+)", path.name) for path in self.directory.glob("*"))
        return sorted(int(match[1]) for match in matches if match)

    def write_entry(
        self, kind: str, index: int, arrays: list[np.ndarray], metadata: Any = None
    ) -> None:
        """Add or replace an entry. It is flushed to the disk before it is renamed into place."""
        path = self._get_path(kind, index)
        if self._lock_error:
            raise _make_write_error(path, self._lock_error) from self._lock_error
        layout = [[array.dtype.name, list(array.shape)] for array in arrays]
        header = {"format": FORMAT_VERSION, "entry": path.name, "layout": layout, "facts": metadata}
        header["sha256"] = _compute_checksum(header, arrays)
        members = {str(i): _to_builtin_dtype(array) for i, array in enumerate(arrays)}
        members["header"] = np.array(json.dumps(header).encode())
        temporary_path = path.with_suffix(".tmp")
        try:
            # Not Orbax, which writes NumPy arrays only in process 0, and does not flush them.
            with temporary_path.open("wb") as file:
                np.savez(file, allow_pickle=False, **members)
                file.flush()
                os.fsync(file.fileno())
            if path.is_dir():  # Draws of format 1, from a save that did not complete.
                self.remove_entry(kind, index)
            temporary_path.replace(path)
            _flush_directory(self.directory)
            if kind == "call":  # The directory itself can be new.
                with contextlib.suppress(PermissionError):
                    _flush_directory(self.directory.parent)
        except OSError as error:
            self._remove_temporary_entries()
            raise _make_write_error(path, error) from error

    def read_entry(self, kind: str, index: int) -> Entry:
        """Return an entry, after verifying its checksum."""
        path = self._get_path(kind, index)
        if path.is_dir() and is_cloud_path(path):
            raise CheckpointError(
                f"{path} has format 1, and Orbax would read that path as a {path.parts[1]}:// URL. "
                f"Copy {self.directory} to a directory outside /{path.parts[1]}."
            )
        try:
            header, arrays = read_orbax_entry(path) if path.is_dir() else _read_npz_entry(path)
        except ModuleNotFoundError, MemoryError:
            raise
        except Exception as error:
            raise self.make_corruption_error(f"{path.name} cannot be read") from error
        if header["format"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format {header['format']}, but this jaxsample reads formats up to "
                f"{FORMAT_VERSION}. Upgrade jaxsample."
            )
        checksum = header.pop("sha256", None)
        if checksum != _compute_checksum(header, arrays) or header["entry"] != path.name:
            raise self.make_corruption_error(f"{path.name} does not match its checksum")
        return Entry(header["format"], arrays, header["facts"])

    def read_call(self) -> Entry:
        """Return the latest entry that identifies the call."""
        return self.read_entry("call", max(self.list_indices("call"), default=0))

    def iterate_draws(self, draw_count: int) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Yield the first index and the arrays of each entry of the first `draw_count` draws."""
        first_index = 0
        while first_index < draw_count:
            arrays = self.read_entry("draws", first_index).arrays
            yield first_index, arrays
            first_index += arrays[0].shape[1]
        if first_index != draw_count:
            raise self.make_corruption_error(
                f"it has {first_index} draws, but its state follows {draw_count}"
            )

    def remove_entry(self, kind: str, index: int) -> None:
        """Remove an entry. If that fails, as on Windows during a read, a later save retries."""
        _remove_path(self._get_path(kind, index))

    def make_corruption_error(self, cause: str) -> CheckpointError:
        """Return the error for a missing or corrupted entry."""
        return CheckpointError(
            f"The checkpoint in {self.directory} is damaged: {cause}. Nothing was changed. "
            "Restore it from a copy, or start again in a different directory."
        )

    def _make_lock_error(self) -> CheckpointError:
        message = (
            f"Checkpoint directory {self.directory} is in use by another call of js.sample. Wait "
            "for that call to end, or pass a different directory as `checkpoint`. js.load_run "
            "reads the draws saved so far."
        )
        if jax.process_count() > 1:
            message += (
                f" The {jax.process_count()} JAX processes share a run only if `mesh` spans them; "
                "otherwise each needs a separate directory."
            )
        return CheckpointError(message)

    def _remove_temporary_entries(self) -> None:
        pattern = rf"({'|'.join(ENTRY_KINDS)})-\d+\.(tmp|orbax-checkpoint-tmp)"
        for path in self.directory.glob("*"):
            if re.match(pattern, path.name):
                _remove_path(path)

    def _get_path(self, kind: str, index: int) -> Path:
        return self.directory / f"{kind}-{index}"


def _read_npz_entry(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as members:
        header = json.loads(members["header"].item())
        layout = header["layout"] if header["format"] <= FORMAT_VERSION else []
        return header, [
            members[str(index)].view(jax.numpy.dtype(dtype))
            for index, (dtype, _) in enumerate(layout)
        ]


def _to_builtin_dtype(array: np.ndarray) -> np.ndarray:
    """View a dtype that `.npy` cannot describe, such as bfloat16, as unsigned integers."""
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"u{array.itemsize}")


def _remove_path(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _flush_directory(path: Path) -> None:
    if os.name == "nt":
        return  # Windows cannot open a directory.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems lack this call.
            raise
    finally:
        os.close(descriptor)


def _make_write_error(path: Path, cause: Exception) -> CheckpointError:
    return CheckpointError(
        f"Could not write {path}; is the disk full, or the directory read-only? The previous save "
        f"is intact, and the same call resumes from it. The cause: {cause!s:.300}"
    )


def _compute_checksum(header: dict[str, Any], arrays: list[np.ndarray]) -> str:
    return compute_digest([json.dumps(header, sort_keys=True).encode(), *map(get_bytes, arrays)])
