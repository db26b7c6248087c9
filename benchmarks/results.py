"""The results of a benchmark run, and their JSON file."""

import dataclasses
import enum
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

import jax

_PEER_PACKAGES = "numpy", "scipy", "arviz", "dwave-samplers", "polyagamma", "scikit-learn", "thrml"


class Role(enum.StrEnum):
    """What a contender is, which decides its column in the tables."""

    EAGER = "eager"
    """jaxsample, called outside any JAX transformation."""
    JIT = "jit"
    """jaxsample, inside a user's `jax.jit`."""
    VMAP = "vmap"
    """jaxsample, inside `jax.jit` and `jax.vmap`."""
    PLAIN_JAX = "plain_jax"
    """The same algorithm written with `jax.random` and `lax.scan`."""
    PEER = "peer"
    """Another library, or the baseline against which the cost of a feature is measured."""
    LOWER_BOUND = "lower_bound"
    """A part of the work that every sampler must do. It enters no ratio."""

    @property
    def is_peer(self) -> bool:
        return self in (Role.PLAIN_JAX, Role.PEER)

    @property
    def is_jaxsample(self) -> bool:
        return self in (Role.EAGER, Role.JIT, Role.VMAP)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The result of one contender.

    Attributes:
        name: The contender's name, which the roles of one jaxsample call share.
        role: The contender's role.
        nanoseconds: The minimum time for one unit of work, or None if it is not installed.
        compile_seconds: The first call's time less the minimum, or None if it does not use JAX.
        peak_bytes: The peak memory of a call, or None if it was not measured.
        failed_check: The name of the first estimate that is outside its tolerance, if any.
    """

    name: str
    role: Role
    nanoseconds: float | None = None
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    failed_check: str | None = None

    @property
    def is_valid(self) -> bool:
        """Whether the contender ran and its result passed the check."""
        return self.nanoseconds is not None and self.failed_check is None


@dataclasses.dataclass(frozen=True)
class CaseResult:
    """The measurements of one case, or the `repr` of the exception that it raised."""

    name: str
    title: str = ""
    unit: str = ""
    measurements: list[Measurement] = dataclasses.field(default_factory=list)
    error: str | None = None

    @property
    def has_failed(self) -> bool:
        return self.error is not None or any(item.failed_check for item in self.measurements)

    def find_fastest(self, *roles: Role) -> Measurement | None:
        """Return the fastest valid measurement that has one of `roles`."""
        candidates = [item for item in self.measurements if item.role in roles and item.is_valid]
        return min(candidates, key=lambda item: item.nanoseconds, default=None)


@dataclasses.dataclass(frozen=True)
class Environment:
    """The hardware and software of a run. `platform` is "cpu", "gpu" or "tpu"."""

    platform: str
    device_name: str
    core_count: int
    float_dtype: str
    versions: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Results:
    """One run. `cases` is shorter than `requested_cases` if the run was interrupted."""

    command: str
    environment: Environment
    requested_cases: list[str]
    cases: list[CaseResult] = dataclasses.field(default_factory=list)


def describe_environment() -> Environment:
    """Return the environment of this process and of JAX's default device."""
    device = jax.devices()[0]
    versions = {"Python": platform.python_version(), "JAX": jax.__version__}
    for package in "jaxsample", *_PEER_PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return Environment(
        platform=device.platform,
        device_name=_read_cpu_name() if device.platform == "cpu" else device.device_kind,
        core_count=os.cpu_count() or 1,
        float_dtype="float64" if jax.config.jax_enable_x64 else "float32",
        versions=versions,
    )


def _read_cpu_name() -> str:
    """Return the processor's model, with its widest x86 vector extension on Linux."""
    path = Path("/proc/cpuinfo")
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    model = re.search(r"^model name\s*: (.*)", text, re.MULTILINE)
    name = model[1] if model else platform.processor() or platform.machine()
    flags = text.split()
    return name + (" (AVX-512)" if "avx512f" in flags else " (AVX2)" if "avx2" in flags else "")


def save_results(results: Results, path: Path) -> None:
    """Write `results` atomically, so that an interrupted run leaves a valid file."""
    temporary_path = path.with_name(f"{path.name}.tmp")
    text = json.dumps(dataclasses.asdict(results), indent=2, ensure_ascii=False)
    temporary_path.write_text(text + "\n", encoding="utf-8")
    temporary_path.replace(path)


def load_results(path: Path) -> Results:
    """Read a file that `save_results` wrote. Raise `ValueError` for any other content."""

    def parse_case(fields: dict) -> CaseResult:
        measurements = [
            Measurement(**item | {"role": Role(item["role"])}) for item in fields["measurements"]
        ]
        return CaseResult(**fields | {"measurements": measurements})

    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        environment = Environment(**fields["environment"])
        cases = [parse_case(case) for case in fields["cases"]]
        return Results(fields["command"], environment, fields["requested_cases"], cases)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} was not written by --json: {error!r}") from error
