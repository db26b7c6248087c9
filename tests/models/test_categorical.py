"""Potts models and pairwise Markov random fields with general tables."""

import jax
import networkx as nx
import numpy as np
import pytest

import jaxsample as js
from tests import oracles
from tests.helpers import (
    KEY,
    assert_frequencies,
    assert_mean,
    assert_trees_close,
    enumerate_states,
)

# A triangle with a repeated edge and a self-loop, and an isolated site.
SMALL_GRAPH = [(0, 1), (1, 0), (1, 2), (2, 2), (2, 0)]
SKEWED_GRAPH = (20 * np.random.default_rng(0).random((60, 2)) ** 2).astype(int)


def make_model_and_oracle(kind, num_sites, edges, num_states):
    generator = np.random.default_rng(0)
    fields = generator.normal(size=(num_sites, num_states))
    fields[0, 0] = -np.inf
    if kind == "Potts":
        couplings = generator.normal(size=len(edges))
        tables = couplings[:, None, None] * np.eye(num_states)
        model = js.Potts.from_edges(edges, num_states, couplings, fields, beta=0.5)
    else:
        leading_shape = (len(edges),) if kind == "edge tables" else ()
        tables = generator.normal(size=(*leading_shape, num_states, num_states))
        model = js.MRF.from_edges(edges, tables, fields, beta=0.5)
    return model, oracles.make_table_oracle(edges, tables, fields)


@pytest.mark.parametrize(
    ("kind", "num_states", "num_chains"),
    [
        pytest.param("Potts", 260, 1, marks=pytest.mark.slow),
        ("edge tables", 5, 33),
    ],
)
def test_transitions_match_oracle(kind, num_states, num_chains):
    model, oracle = make_model_and_oracle(kind, 20, SKEWED_GRAPH, num_states)
    oracles.assert_gibbs_transitions(model, oracle, num_chains, np.linspace(1.5, 0.2, num_chains))


@pytest.mark.slow
def test_extreme_betas_keep_states_forbidden_and_break_ties_uniformly():
    model = js.Potts.from_edges([], 4, fields=[[-np.inf, 1, 0, 1]])
    draws = np.asarray(js.sample(KEY, model.gibbs(beta=[0, np.inf]), num_draws=3000).draws)
    assert_frequencies(draws[0], [0, 1, 1, 1])
    assert_frequencies(draws[1], [0, 1, 0, 1])


def test_factories_give_same_energies():
    ring, states = nx.cycle_graph("abcd"), enumerate_states(range(3), 4)
    expected = -(states == np.roll(states, 1, axis=1)).sum(axis=1)
    for model in (
        js.Potts.lattice(4, 3),
        js.Potts.from_edges(ring, 3),
        js.Potts.from_matrix(nx.to_scipy_sparse_array(ring), 3),
        js.MRF.lattice(4, np.eye(3)),
    ):
        assert (model.num_states, model.values) == (3, range(3))
        np.testing.assert_array_equal(model.energy(states), expected)


@pytest.mark.slow
def test_clamped_potts_model_matches_enumeration_and_records_energy():
    model, clamp = js.Potts.lattice((2, 2), 3, beta=0.4), {(0, 0): 2}
    record = {"position": lambda position: position, "energy": model.energy}
    options = {"num_chains": 9000, "num_draws": 1, "thin": 30, "record": record}
    draws = jax.device_get(js.sample(KEY, model.gibbs(clamp=clamp), **options).draws)
    assert_trees_close(draws["energy"], model.energy(draws["position"]))
    marginals = np.asarray(js.exact(model, clamp=clamp).marginals)
    assert_mean(np.eye(3)[draws["position"][:, 0]], marginals.round(5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.Potts.lattice(4, 1), "number of states"),
        (lambda: js.Potts.lattice(4, 3, field=[1, 2]), r"fields must have shape \(3,\)"),
        (lambda: js.Potts.lattice(4, 3, field=[-np.inf] * 3), "every state of a site"),
        (lambda: js.Potts.lattice(4, 3).energy([0, 0, 0, 3]), "from 0 to 2"),
        (lambda: js.Potts.lattice(4, 3).energy([0, 0, 0, 0.5]), "from 0 to 2"),
        (lambda: js.Potts.lattice(4, 3, field=[0, -np.inf, 0]).gibbs(clamp={0: 1}), "forbidden"),
        (lambda: js.MRF.lattice(4, np.ones((2, 3))), "square"),
        (lambda: js.MRF.lattice(4, np.diag([0, -np.inf, 0])), "large negative"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("kind", "num_states"), [("Potts", 4), ("shared table", 2)])
def test_small_graph_matches_enumeration(kind, num_states):
    model, oracle = make_model_and_oracle(kind, 4, SMALL_GRAPH, num_states)
    oracles.assert_stationary_distribution(model.gibbs(), oracle, 0.5)
