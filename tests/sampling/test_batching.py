"""Sweep counts and batch schedules, which are integer arithmetic."""

import pytest

from jaxsample.sampling.batching import (
    ACCELERATOR_POLICY,
    CPU_POLICY,
    SweepCounts,
    find_even_size,
)


@pytest.mark.parametrize(
    ("total", "max_size", "expected"),
    [(500, 128, 125), (1499, 128, 128), (128, 256, 256), (36, 7, 6), (2**31 - 2, 2**30, 2**30 - 1)],
)
def test_even_size_is_the_largest_divisor_above_half_the_limit(total, max_size, expected):
    assert find_even_size(total, max_size) == expected


@pytest.mark.parametrize("policy", [CPU_POLICY, ACCELERATOR_POLICY], ids=["cpu", "accelerator"])
def test_schedule_covers_every_step_once(policy):
    for step_count in range(1, 300):
        for max_size in (1, 2, 50, 128):
            batch_count, size, short_count = policy.make_schedule(step_count, max_size)
            assert batch_count * size - short_count == step_count
            assert size <= max_size
            assert 0 <= short_count < batch_count


@pytest.mark.parametrize(
    ("sweep_count", "expected"),
    [(0, (10, 4, 3)), (4, (6, 4, 3)), (11, (0, 1, 2)), (22, (0, 1, 3)), (25, (0, 0, 3))],
)
def test_segment_continues_from_any_sweep(sweep_count, expected):
    assert SweepCounts(10, 5, 3).get_segment(sweep_count, max_draws=4) == expected
