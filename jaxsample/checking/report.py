"""The result of `js.check_blocks`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, Self

from jaxsample.core.errors import SamplingError
from jaxsample.gibbs_sampling.kernel import BlockName


class BlockTestResult(NamedTuple):
    """The result for one block: a value of a `BlockReport`.

    Attributes:
        verdict: "passed", "wrong" or "inconclusive".
        reason: Why the block did not pass, or "".
        score: The largest deviation from the joint density, in standard errors.
        limit: The critical value: the score above which the block is wrong.
        num_draws: The number of draws behind `score`, or 0 if none could be tested.

    Examples:
        >>> kernel = js.gibbs({"x": lambda key, rest, params: js.random.normal(key)})
        >>> log_density = lambda position, params: -position["x"] ** 2 / 2
        >>> result = js.check_blocks(key, kernel, log_density, {"x": 0}, num_draws=4096)["x"]
        >>> result.verdict, result.score < result.limit, result.num_draws
        ('passed', True, 4096)
    """

    verdict: Literal["passed", "wrong", "inconclusive"]
    reason: str = ""
    score: float = 0.0
    limit: float = 0.0
    num_draws: int = 0


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BlockReport(Mapping[BlockName, BlockTestResult]):
    """A mapping from each block's name to its `BlockTestResult`. It prints as a table.

    Attributes:
        results: The mapping as a dict.
        false_alarm_rate: The significance level for all blocks together.

    Examples:
        >>> kernel = js.gibbs({"x": lambda key, rest, params: js.random.normal(key)})
        >>> log_density = lambda position, params: -position["x"] ** 2 / 2
        >>> report = js.check_blocks(key, kernel, log_density, {"x": 0}, num_draws=4096).check()
        >>> list(report), report.ok, report.wrong, report.inconclusive
        (['x'], True, (), ())
    """

    results: dict[BlockName, BlockTestResult]
    false_alarm_rate: float

    @property
    def ok(self) -> bool:
        """Whether every block passed. An inconclusive block has not passed."""
        return not self.wrong and not self.inconclusive

    @property
    def wrong(self) -> tuple[BlockName, ...]:
        """The names of the blocks that disagree with the joint density."""
        return self._filter_names("wrong")

    @property
    def inconclusive(self) -> tuple[BlockName, ...]:
        """The names of the blocks that could not be tested."""
        return self._filter_names("inconclusive")

    def check(self) -> Self:
        """Raise an error unless every block passed.

        Returns:
            This report.

        Raises:
            SamplingError: A block is wrong or inconclusive. The message has the names and reasons.
        """
        if not self.ok:
            raise SamplingError(
                " ".join(
                    f"The block {name!r} is {self[name].verdict}: {self[name].reason}."
                    for name in (*self.wrong, *self.inconclusive)
                )
            )
        return self

    def __getitem__(self, name: BlockName) -> BlockTestResult:
        return self.results[name]

    def __iter__(self) -> Iterator[BlockName]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __repr__(self) -> str:
        rows = [["block", "verdict", "score", "limit", "draws", ""]]
        for name, (verdict, reason, score, limit, count) in self.items():
            numbers = [f"{score:.1f}", f"{limit:.1f}", f"{count:,}"] if count else ["-"] * 3
            label = name if isinstance(name, str) else ", ".join(name)
            rows.append([label, verdict, *numbers, reason])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{align}{width}" for align, width in zip("<<>>><", widths, strict=True)]
        lines = ["  ".join(map(format, row, formats, strict=True)).rstrip() for row in rows]
        footer = f"False-alarm rate for all blocks together: {self.false_alarm_rate:g}."
        return "\n".join([*lines, "", footer])

    def _filter_names(self, verdict: str) -> tuple[BlockName, ...]:
        return tuple(name for name in self if self[name].verdict == verdict)
