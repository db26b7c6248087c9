"""Positive definiteness on the host, compared with eigenvalues."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsample.graphs.definiteness import is_positive_definite


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 10_000))
def test_definiteness_agrees_with_the_eigenvalues(seed):
    generator = np.random.default_rng(seed)
    edges, is_free = generator.integers(6, size=(7, 2)), np.append(generator.random(5) < 0.8, True)
    couplings, site_precisions = (
        generator.choice([1.0, 2, 2, 0, -1], 7),
        generator.choice([0.0, 0, 1, 3], 6),
    )
    incidence = np.eye(6)[edges[:, 0]] - np.eye(6)[edges[:, 1]]
    matrix = incidence.T * couplings @ incidence + np.diag(site_precisions)
    expected = np.linalg.eigvalsh(matrix[is_free][:, is_free])[0] > 1e-9
    assert (
        is_positive_definite(edges, np.float32(couplings), matrix.diagonal(), is_free) == expected
    )


@pytest.mark.parametrize(("shift", "expected"), [(0.01, True), (-0.01, False)])
def test_large_matrix_without_diagonal_dominance(shift, expected):
    """Squared second differences around a ring, whose lowest eigenvalue is `shift`."""
    sites = np.arange(2500)
    edges = np.vstack([np.stack([sites, np.roll(sites, step)], axis=1) for step in (1, 2)])
    arguments = np.float32([4, -1]).repeat(2500), np.full(2500, 6 + shift), sites >= 0
    assert is_positive_definite(edges, *arguments) == expected
