"""A benchmark case: one task, the contenders that perform it, and the check of their results."""

import dataclasses
import functools
import importlib.util
import shutil
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.results import Role
from jaxsample.experiments import Estimate
from jaxsample.tracing.compilation import COMPILER_OPTIONS

DEFAULT_ROUND_COUNT = 5

jit_with_options = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)


@dataclasses.dataclass(frozen=True, eq=False)
class Contender:
    """One implementation of a case's task.

    Attributes:
        name: The label in the tables. The roles of one jaxsample call share it.
        run: Performs the task. It takes a JAX key if `is_traceable`, and an integer seed if not.
        role: What the contender is.
        is_traceable: Whether `run` can be traced by `jax.jit`.
        requirement: The module or executable without which the contender is skipped.
        work_fraction: Its work relative to the case's `work`. Slow peers do less than 1.
        arguments: Passed after the key. In a closure they would be constants that XLA folds.
        extract_result: Selects the part of the result that the case checks.
    """

    name: str
    run: Callable[..., Any]
    role: Role
    is_traceable: bool = True
    requirement: str | None = None
    work_fraction: float = 1.0
    arguments: tuple[Any, ...] = ()
    extract_result: Callable[[Any], Any] = lambda result: result

    @property
    def is_installed(self) -> bool:
        name = self.requirement
        return bool(name is None or importlib.util.find_spec(name) or shutil.which(name))

    @property
    def uses_jax(self) -> bool:
        return self.is_traceable or not self.role.is_peer


@dataclasses.dataclass(frozen=True)
class Case:
    """A task and its contenders.

    Attributes:
        title: The task and its size.
        work: The number of units in the task, or a function that counts them in a result.
        unit: The unit of work, such as "sweep".
        contenders: The implementations, jaxsample's first.
        check: Returns estimates from a result, all of which must be within their tolerance.
        round_count: The number of timing rounds.
        measures_memory: Whether to measure peak memory, which compiles eager calls a second time.
    """

    title: str
    work: float | Callable[[Any], float]
    unit: str
    contenders: list[Contender]
    check: Callable[[Any], list[Estimate]]
    round_count: int = DEFAULT_ROUND_COUNT
    measures_memory: bool = True


def make_eager_and_jit(name: str, run: Callable[..., Any], **options: Any) -> list[Contender]:
    """Return the contenders that make a jaxsample call eagerly, and inside a user's `jax.jit`."""
    return [
        Contender(name, run, Role.EAGER, **options),
        Contender(name, jax.jit(run), Role.JIT, **options),
    ]


def make_plain_jax(
    run: Callable[..., Any], name: str = "plain JAX, Philox keys", **options: Any
) -> Contender:
    """Return a plain JAX contender, compiled with the options of jaxsample's eager calls."""
    return Contender(name, jit_with_options(run), Role.PLAIN_JAX, **options)


def make_jax_peer(name: str, run: Callable[..., Any], **options: Any) -> Contender:
    """Return a peer written in JAX, compiled with the options of jaxsample's eager calls."""
    return Contender(name, jit_with_options(run), Role.PEER, **options)


def make_host_peer(name: str, run: Callable[[int], Any], **options: Any) -> Contender:
    """Return a peer that runs on the host, without JAX."""
    return Contender(name, run, Role.PEER, is_traceable=False, **options)


def reduce_case(case: Case, is_included: Callable[[Contender], bool], max_rounds: int) -> Case:
    """Return a cheaper case: fewer contenders and rounds, and no memory measurement."""
    return dataclasses.replace(
        case,
        contenders=list(filter(is_included, case.contenders)),
        round_count=min(case.round_count, max_rounds),
        measures_memory=False,
    )


def remove_host_peers(case: Case) -> Case:
    """Return a reduced case with the contenders that run on JAX's device."""
    return reduce_case(case, lambda contender: contender.uses_jax, max_rounds=2)
