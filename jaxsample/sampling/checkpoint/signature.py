"""Determining whether a call is the one that wrote a checkpoint.

Settings and arguments are always compared. The traced program identifies everything else exactly,
but its text changes with JAX and with this library. After such a change, the dependencies of the
user's functions are compared instead.
"""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample.core.partition import find_custom_nodes, find_partitioned_trees
from jaxsample.core.pytree import PyTree
from jaxsample.core.sharding import ChainSharding
from jaxsample.models.graph_model import GraphModel
from jaxsample.sampling.batching import SweepCounts
from jaxsample.sampling.checkpoint.arguments import SignatureValue, iterate_arguments
from jaxsample.sampling.checkpoint.dependencies import collect_dependencies
from jaxsample.sampling.checkpoint.digests import compute_digest, get_bytes, to_numpy
from jaxsample.sampling.checkpoint.trees import is_library_node
from jaxsample.sampling.program import SamplingProgram
from jaxsample.tracing.compilation import use_standard_config
from jaxsample.tracing.inspection import lower_program


class Signature(NamedTuple):
    """What identifies a call, apart from its devices and its number of stored draws."""

    settings: dict[str, Any]
    arguments: list[SignatureValue]
    dependencies: dict[str, SignatureValue]
    program: str
    calls_host: bool
    """Whether the program uses results of Python callbacks, whose code its text omits."""
    environment: list[str]
    """What changes the text of the program without changing the call."""

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "arguments": [value[1:] for value in self.arguments],
            "dependencies": {path: value[1:] for path, value in self.dependencies.items()},
        }

    @staticmethod
    def from_json(metadata: dict[str, Any]) -> Signature:
        values: dict[str, Any] = {
            "arguments": [SignatureValue("", *fields) for fields in metadata["arguments"]],
            "dependencies": {
                path: SignatureValue("", *fields)
                for path, fields in metadata["dependencies"].items()
            },
        }
        return Signature(**metadata | values)

    def find_difference(self, stored: Signature) -> str | None:
        """Return how the stored call differs from this one, or None. Settings are not compared."""
        if difference := _find_changed_value(zip(self.arguments, stored.arguments, strict=False)):
            return difference
        if len(self.arguments) != len(stored.arguments):
            return (
                f"the kernel, record and start had {len(stored.arguments)} arrays and options, "
                f"and now have {len(self.arguments)}"
            )
        is_same_program = self.program == stored.program
        if is_same_program and not self.calls_host:
            return None
        pairs = [
            (value, stored.dependencies[path])
            for path, value in self.dependencies.items()
            if path in stored.dependencies
        ]
        if difference := _find_changed_value(pairs):
            return difference
        is_rounded_differently = any(
            new.is_derived and new.texts != old.texts for new, old in pairs
        )
        if is_same_program or is_rounded_differently or self.environment != stored.environment:
            return None
        return "the kernel, record or start traced to a different program"


def compute_signature(program: SamplingProgram, start: PyTree) -> Signature:
    """Return the signature of a call whose arrays are on the devices."""
    inputs = {
        "kernel": program.kernel,
        "record": program.record,
        "start": start,
        "store": program.streaming,
    }
    arguments = [value for name, tree in inputs.items() for value in iterate_arguments(name, tree)]
    trees = list(inputs.values())
    functions = [captured.value for captured in find_partitioned_trees(trees)]
    custom_nodes = [node for node in find_custom_nodes(trees) if not is_library_node(node)]
    digest, calls_host = _trace_program(program, start)
    dtypes = compute_digest(str(leaf.dtype).encode() for leaf in jax.tree.leaves(trees))
    environment = [jax.__version__, jax.default_backend(), _compute_library_digest(), dtypes]
    dependencies = collect_dependencies([functions, custom_nodes])
    return Signature(
        get_settings(program), arguments, dependencies, digest, calls_host, environment
    )


def get_settings(program: SamplingProgram) -> dict[str, Any]:
    """Return the scalar arguments of a call, as every format stores them."""
    streaming = program.streaming
    return {
        "key": to_numpy(program.key).tolist(),
        "num_chains": program.sharding.num_chains,
        "burn_in": program.sweep_counts.burn_in,
        "thin": program.sweep_counts.thin,
        "jax_enable_x64": jax.dtypes.canonicalize_dtype(float) == np.float64,
        "streaming": streaming
        and [streaming.batch_edges[-1], streaming.has_covariance, streaming.bins],
    }


def find_changed_setting(settings: dict[str, Any], stored: dict[str, Any]) -> str | None:
    """Return the first difference between two results of `get_settings`, or None."""
    for name, value in settings.items():
        if stored[name] != value:
            label = "streaming [num_draws, covariance, bins]" if name == "streaming" else name
            return f"{label} was {stored[name]}, and is now {value}"
    return None


def _find_changed_value(pairs: Iterable[tuple[SignatureValue, SignatureValue]]) -> str | None:
    for value, stored in pairs:
        if value.matches(stored):
            continue
        old, new = stored.texts[0], value.texts[0]
        if "sha256:" in old + new:
            return f"{value.label} has changed"
        return f"{value.label} was {old}, and is now {new}"
    return None


def _trace_program(program: SamplingProgram, start: PyTree) -> tuple[str, bool]:
    """Return a digest of the program for one draw, and whether it uses a callback's results."""

    def run_one_draw(program: SamplingProgram, start: PyTree) -> PyTree:
        with use_standard_config():
            return program.complete_run(program.init_carry(start, check_memory=False))

    short_program = dataclasses.replace(
        program,
        sharding=ChainSharding.create(program.sharding.num_chains),
        sweep_counts=SweepCounts(min(program.sweep_counts.burn_in, 1), 1, 1),
        streaming=None,
    )
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (short_program, start))
    text, constants, uses_callback_results = lower_program(run_one_draw, *shapes)
    # A graph's coloring determines the order of a sweep, and like the text can change on upgrade.
    graphs = [
        node.graph for node in find_custom_nodes(program.kernel) if isinstance(node, GraphModel)
    ]
    buffers = (get_bytes(to_numpy(array)) for array in constants + jax.tree.leaves(graphs))
    return compute_digest([text.encode(), *buffers]), uses_callback_results


@functools.cache
def _compute_library_digest() -> str:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return compute_digest(file.read_bytes() for file in files)
