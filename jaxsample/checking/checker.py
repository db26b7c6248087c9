"""`js.check_blocks`: a hypothesis test of each block of a kernel against the joint density."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsample.checking.block_test import DrawBudget, run_block_test
from jaxsample.checking.block_under_test import BlockUnderTest
from jaxsample.checking.report import BlockReport, BlockTestResult
from jaxsample.checking.states import find_states
from jaxsample.checking.statistics import StatisticSums, compute_scores, make_statistic_labels
from jaxsample.core.partition import partition_function
from jaxsample.core.trace_state import is_traced
from jaxsample.core.validation import as_count, check_callable
from jaxsample.gibbs_sampling.kernel import UNNAMED_VARIABLE, GibbsKernel
from jaxsample.kernel import Kernel
from jaxsample.random.streams import as_key

MAX_ELEMENTS = 2048
_MIN_MOVED_DRAWS = 200


def check_blocks(
    key: Array,
    kernel: Kernel,
    log_density: Callable[[Any, Any], ArrayLike],
    start: Any,
    *,
    num_draws: int | None = None,
    false_alarm_rate: float = 1e-3,
) -> BlockReport:
    """Test each block of a Gibbs kernel against the joint density.

    Metropolis steps on the joint density move independent draws x of each block to x′. With m
    statistics D = f(x) − f(x′), the block is wrong if, for any of them,

        |ΣD| / √ΣD² > √(2 log(2m · number of blocks / false_alarm_rate)),

    after an allowance for rounding.

    Args:
        key: A JAX key.
        kernel: The result of `js.gibbs`, or of another function that builds named blocks.
        log_density: The joint log density up to a constant, as `log_density(position, params)`,
            for one chain's position and the kernel's `params`.
        start: As in `js.sample`. The blocks are tested at the final states of a short run.
        num_draws: The number of independent draws of each block, at least 1,000. Four times as
            many detect an error of half the size. The default is from 2¹⁵ for an expensive model
            to 2²⁰ for a small one, and from 2¹³ to 2¹⁵ for a block that reads its current value.
        false_alarm_rate: An upper bound on the probability that any correct, exact conditional is
            reported as wrong.

    Returns:
        A `BlockReport`, which maps block names to results, and has `ok`, `wrong`, `inconclusive`
        and `check()`.

    Raises:
        TypeError: `kernel` has no blocks, `log_density` has the wrong signature, or the call is
            under `jit`, `vmap` or `scan`.
        ValueError: `num_draws` or `false_alarm_rate` is out of range.
        SamplingError: `log_density` is not finite at the start or at any state reached from it.

    Examples:
        >>> kernel = js.gibbs({"x": lambda key, rest, params: js.random.normal(key)})
        >>> log_density = lambda position, params: -position["x"] ** 2 / 2
        >>> js.check_blocks(key, kernel, log_density, {"x": 0}, num_draws=4096).ok
        True
    """
    key = as_key(key)
    if not isinstance(kernel, GibbsKernel):
        raise TypeError(
            "kernel must have blocks, as the result of js.gibbs or js.gibbs_from_energy does, but "
            f"got {kernel!r:.80}."
        )
    check_callable(log_density, "log_density", ("position", "params"))
    if num_draws is not None:
        num_draws = as_count(num_draws, "num_draws", minimum=1000)
    if not isinstance(false_alarm_rate, numbers.Real) or not 0 < float(false_alarm_rate) < 1:
        raise ValueError(f"false_alarm_rate must be between 0 and 1, but got {false_alarm_rate!r}.")
    state_key, *block_keys = jax.random.split(key, len(kernel.blocks) + 1)
    if is_traced((state_key, kernel, start)):
        raise TypeError(
            "check_blocks requires concrete values, so it cannot run under jit, vmap or scan."
        )

    joint = partition_function(log_density)
    states = find_states(state_key, kernel, joint, start)
    results = {}
    for index, name in enumerate(kernel.names):
        block_at_states = [
            BlockUnderTest(kernel, joint, variables, tuning[index] if tuning else None, index)
            for variables, tuning, *_ in states
        ]
        results["x" if name == UNNAMED_VARIABLE else name] = _check_block(
            block_keys[index], block_at_states, num_draws, false_alarm_rate / len(kernel.blocks)
        )
    return BlockReport(results, false_alarm_rate)


def _check_block(
    key: Array,
    block_at_states: list[BlockUnderTest],
    num_draws: int | None,
    false_alarm_rate: float,
) -> BlockTestResult:
    block, state_count = block_at_states[0], len(block_at_states)
    if not 0 < (size := sum(block.leaf_sizes)) <= MAX_ELEMENTS:
        reason = f"it has {size:,} elements, and only 1 to {MAX_ELEMENTS:,} can be tested"
        return BlockTestResult("inconclusive", reason)
    if any(map(jnp.iscomplexobj, jax.tree.leaves(block.value))):
        return BlockTestResult("inconclusive", "complex values cannot be tested")

    budget = _compute_budget(block, num_draws, state_count)
    starts = jax.tree.map(lambda *leaves: np.stack(leaves), *(x.value for x in block_at_states))
    outcomes = [
        run_block_test(jax.random.fold_in(key, index), jax.device_put(x), starts, budget)
        for index, x in enumerate(block_at_states)
    ]
    state_sums = [outcome for outcome in outcomes if isinstance(outcome, StatisticSums)]
    early_results = [outcome for outcome in outcomes if isinstance(outcome, BlockTestResult)]
    failures = [result for result in early_results if result.verdict == "wrong"]
    if not state_sums:
        return (failures or early_results)[0]
    result = _compute_verdict(block, state_sums, state_count, false_alarm_rate)
    result = result._replace(num_draws=len(state_sums) * math.prod(budget))
    if failures and result.verdict != "wrong":
        # A bug in another block may have produced a state that is invalid for this one.
        reason = f"at {len(failures)} of {state_count} states, {failures[0].reason}"
        return result._replace(verdict="inconclusive", reason=reason)
    return result


def _compute_budget(block: BlockUnderTest, num_draws: int | None, state_count: int) -> DrawBudget:
    """Choose the batch size to bound memory, and the default number of draws to bound time."""
    cost = 2 ** math.ceil(math.log2(block.estimate_cost()))
    if num_draws is None:
        num_draws = min(max(2**26 // cost, 2**15), 2**20)
        num_draws = num_draws if block.is_exact else max(num_draws // 32, 2**13)
    draws_per_state = math.ceil(num_draws / state_count)
    batch_size = min(max(2**19 // cost, 16), 8192 if block.is_exact else 1024, draws_per_state)
    return DrawBudget(batch_size, math.ceil(draws_per_state / batch_size))


def _compute_verdict(
    block: BlockUnderTest,
    state_sums: list[StatisticSums],
    state_count: int,
    false_alarm_rate: float,
) -> BlockTestResult:
    # The sign of an error may or may not depend on the state, so test pooled and separate sums.
    scores = np.stack([compute_scores(state_sums), *(compute_scores([x]) for x in state_sums)])
    test_count = (state_count + 1) * scores.shape[1]
    limit = math.sqrt(2 * (math.log(2 * test_count) - math.log(false_alarm_rate)))
    max_score = float(abs(scores).max())
    if max_score > limit:
        extreme_scores = (max(column, key=abs) for column in scores.T)
        pairs = zip(make_statistic_labels(block), extreme_scores, strict=True)
        significant = [(label, score) for label, score in pairs if abs(score) > limit]
        label, score = max(significant, key=lambda pair: pair[0].priority * abs(pair[1]))
        reason = label.positive if score > 0 else label.negative
        return BlockTestResult("wrong", reason, max_score, limit)
    moved_counts = np.sum([sums.moved_count for sums in state_sums], axis=0)
    for name, size, count in zip(
        block.get_leaf_names(), block.leaf_sizes, moved_counts, strict=True
    ):
        if size and count < _MIN_MOVED_DRAWS:
            reason = (
                f"too few draws of {name} could be moved: they are almost constant, lie on a "
                "curved manifold, or have no finite log_density"
            )
            return BlockTestResult("inconclusive", reason, max_score, limit)
    return BlockTestResult("passed", "", max_score, limit)
