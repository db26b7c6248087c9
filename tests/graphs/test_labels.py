"""pandas objects are matched to a model's sites by label, and directed graphs count a pair once."""

import networkx as nx
import numpy as np
import optax
import pandas as pd
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_trees_equal

GRAPH = nx.Graph([("a", "b"), ("b", "c")])
MODEL = js.Ising.from_edges(GRAPH, 0.0, [1, 2, 4])
# At β = ∞ aligned pairs never flip, so the draws show the start.
FERROMAGNETIC_PAIRS = js.Ising.from_edges(nx.Graph([("a", "b"), ("c", "d")]), beta=np.inf)
FIELDS = pd.Series({"c": 3.0, "a": 1.0, "b": 2.0})
COUPLINGS = pd.Series({("c", "b"): 2.0, ("a", "b"): 1.0})
POSITION = pd.Series({"c": 1, "b": -1, "a": -1})
MISLABELED = POSITION.rename({"a": "A"})
DATA = pd.DataFrame(np.random.default_rng(0).choice([-1, 1], (8, 3)), columns=list("cab"))


@pytest.mark.parametrize(
    "build",
    [
        lambda: js.Ising.from_edges(GRAPH, COUPLINGS, FIELDS),
        lambda: MODEL.with_params({"couplings": COUPLINGS, "fields": FIELDS}),
        lambda: js.GaussianField.from_edges(GRAPH, COUPLINGS, FIELDS, site_precisions=FIELDS),
    ],
)
def test_weights_are_aligned(build):
    model = build()
    assert (model.couplings.tolist(), model.fields.tolist()) == ([1, 2], [1, 2, 3])


def test_potts_fields_index_sites_in_dataframe_and_states_in_series():
    model = js.Potts.from_edges(GRAPH, 2, COUPLINGS, pd.DataFrame({0: FIELDS, 1: -FIELDS}))
    assert model.fields.tolist() == [[1, -1], [2, -2], [3, -3]]
    assert model.couplings.tolist() == [1, 2]
    assert js.Potts.from_edges(GRAPH, 3, 1, pd.Series([5, 6, 7])).fields.tolist() == [[5, 6, 7]] * 3


def test_positions_are_aligned():
    assert MODEL.energy(POSITION) == -1
    assert_trees_equal(MODEL.energy(DATA), MODEL.energy(DATA[list("abc")].to_numpy()))


@pytest.mark.slow
def test_clamp_is_aligned():
    mask = pd.Series({"c": True, "b": False, "a": False})
    kernel = MODEL.gibbs(beta=np.inf, clamp=(mask, -POSITION))
    assert (js.sample(KEY, kernel, num_draws=1).draws == np.array([1, 1, -1])).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_start",
    [
        lambda start: start,
        lambda start: lambda key: start,
        lambda start: js.per_chain(start.to_frame().T),
    ],
    ids=["one position", "function", "per_chain"],
)
def test_start_is_aligned(make_start):
    start, expected = (
        make_start(pd.Series({"d": 1, "a": -1, "c": 1, "b": -1})),
        np.array([-1, -1, 1, 1]),
    )
    assert (js.sample(KEY, FERROMAGNETIC_PAIRS.gibbs(), start, num_draws=1).draws == expected).all()


@pytest.mark.slow
def test_anneal_start_is_aligned():
    start = pd.Series({"d": 1, "a": -1, "c": 1, "b": -1})
    best_position = js.anneal(KEY, FERROMAGNETIC_PAIRS, [np.inf], start=start).best_position
    assert (np.asarray(best_position) == [-1, -1, 1, 1]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("visible", "columns"),
    [(["b", "a"], "ba"), (pd.Series({"c": True, "b": False, "a": True}), "ac")],
)
def test_training_data_is_aligned(visible, columns):
    objective = js.contrastive_divergence(MODEL, visible=visible)
    frame, array = DATA[list(columns[::-1])], DATA[list(columns)].to_numpy()
    assert_trees_equal(
        objective.init(KEY, MODEL.params, frame), objective.init(KEY, MODEL.params, array)
    )


@pytest.mark.slow
def test_fit_aligns_data_and_start():
    optimizer = optax.sgd(0.1)
    actual = js.fit(KEY, MODEL, optimizer, DATA, {"fields": FIELDS}, num_epochs=1)
    data, start = DATA[list("abc")].to_numpy(), {"fields": [1, 2, 3]}
    assert_trees_equal(
        actual.params, js.fit(KEY, MODEL, optimizer, data, start, num_epochs=1).params
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: js.Ising.from_edges(GRAPH, fields=MISLABELED),
        lambda: js.Ising.from_matrix(nx.to_pandas_adjacency(GRAPH).rename(columns={"a": "A"})),
        lambda: MODEL.with_params({"fields": MISLABELED}),
        lambda: MODEL.magnetization(MISLABELED),
        lambda: MODEL.gibbs(clamp=(MISLABELED > 0, 1)),
        lambda: js.sample(KEY, MODEL.gibbs(), MISLABELED, num_draws=1),
        lambda: js.sample(KEY, js.tempering(MODEL, betas=[1, 0]), MISLABELED, num_draws=1),
        lambda: js.anneal(KEY, MODEL, [1], start=js.per_chain(MISLABELED.to_frame().T)),
        lambda: js.fit(KEY, MODEL, optax.sgd(1), MISLABELED.to_frame().T, num_epochs=1),
    ],
)
def test_mismatch_error_lists_labels(call):
    with pytest.raises(ValueError, match=r"missing labels \['a'\]; unknown labels \['A'\]"):
        call()


def test_repeated_label_raises():
    with pytest.raises(ValueError, match=r"repeated labels \['c'\]"):
        MODEL.energy(pd.concat([POSITION, POSITION[:1]]))


def test_unlabeled_model_ignores_index():
    assert js.Ising.from_edges([(0, 1), (1, 2)], 0, FIELDS).fields.tolist() == [3, 1, 2]


@pytest.mark.parametrize("graph_class", [nx.Graph, nx.MultiGraph])
def test_reciprocal_edges_count_once(graph_class):
    graph = graph_class()
    graph.add_weighted_edges_from([("b", "a", 2.0), ("a", "b", 0.5), ("b", "b", 3.0)])
    directed = graph.to_directed()
    directed.add_edge("b", "c", weight=-7.0)
    graph.add_edge("b", "c", weight=-7.0)
    spins = np.array([[1, 1, 1], [1, -1, 1], [-1, 1, 1]])
    expected = js.Ising.from_networkx(graph).energy(spins)
    assert_trees_equal(js.Ising.from_networkx(directed).energy(spins), expected)
    with pytest.raises(ValueError, match="to_undirected"):
        js.Potts.from_edges(directed, 3)


def test_reciprocal_edges_with_different_couplings_raise():
    graph = nx.DiGraph([("a", "b", {"weight": 1}), ("b", "a", {"weight": 2})])
    with pytest.raises(ValueError, match=r"1.0 for \('a', 'b'\) and 2.0 for \('b', 'a'\)"):
        js.Ising.from_networkx(graph)
