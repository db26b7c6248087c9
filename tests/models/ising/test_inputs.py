"""The factories and arguments of an Ising model, and the errors for invalid ones."""

import pickle

import dimod
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxsample as js
from tests import oracles
from tests.helpers import KEY, assert_trees_close, assert_trees_equal, enumerate_states

EDGES, COUPLINGS, FIELDS = [(0, 1), (2, 1), (0, 3)], [1.0, -2.0, 0.3], [0.5, 0.0, -1.0, 0.2]
ONE_SIDED_MATRIX = sparse.coo_array((COUPLINGS, np.transpose(EDGES)), shape=(4, 4))
MATRIX = (ONE_SIDED_MATRIX + ONE_SIDED_MATRIX.T).toarray()
SPINS = enumerate_states([-1, 1], 4)
RING = js.Ising.lattice(4)


def make_networkx_graph():
    graph = nx.Graph()
    graph.add_nodes_from((name, {"field": h}) for name, h in zip("wxyz", FIELDS, strict=True))
    graph.add_weighted_edges_from(("wxyz"[i], "wxyz"[j], MATRIX[i, j]) for i, j in EDGES)
    return graph


@pytest.mark.parametrize(
    "build",
    [
        lambda: js.Ising.from_edges(EDGES, COUPLINGS, FIELDS),
        lambda: js.Ising.from_edges(iter(EDGES), tuple(COUPLINGS), jnp.array(FIELDS)),
        lambda: js.Ising.from_edges(np.array(EDGES, float), np.array(COUPLINGS), FIELDS),
        lambda: js.Ising.from_edges(np.array(EDGES, np.uint8), COUPLINGS, FIELDS),
        lambda: js.Ising.from_matrix(MATRIX.tolist(), FIELDS),
        lambda: js.Ising.from_matrix(sparse.coo_matrix(MATRIX), FIELDS),
        lambda: js.Ising.from_matrix(sparse.csc_array(MATRIX), FIELDS),
        lambda: jax.jit(js.Ising.from_matrix)(MATRIX, np.array(FIELDS)),
        lambda: js.Ising.from_networkx(make_networkx_graph()),
        lambda: js.Ising.from_matrix(
            nx.to_pandas_adjacency(make_networkx_graph())[list("zxyw")],
            pd.Series(FIELDS, list("wxyz"))[::-1],
        ),
        lambda: pickle.loads(pickle.dumps(js.Ising.from_networkx(make_networkx_graph()))),
    ],
)
def test_input_formats_give_same_energies(build):
    assert_trees_close(
        build().energy(SPINS),
        oracles.make_ising_oracle(EDGES, COUPLINGS, FIELDS).compute_energy(SPINS),
    )


@pytest.mark.parametrize("values", [(-1, 1), (0, 1)])
@pytest.mark.parametrize("size", [4, 10], ids=["sparse", "dense"])
def test_matrix_diagonal_contributes_to_energy(values, size):
    half = np.random.default_rng(0).normal(size=(size, size))
    matrix, states = half + half.T, enumerate_states(values, size)
    model = js.Ising.from_matrix(matrix, 0.5, values=values, offset=2)
    assert_trees_close(model.energy(states), 2 - ((states @ matrix / 2 + 0.5) * states).sum(axis=1))


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
def test_bqm_preserves_labels_and_offset(vartype):
    bqm = dimod.BQM({"b": 1, ("a", 0): -0.5, 7: 0}, {("b", 7): 2, (7, ("a", 0)): -1.25}, 3, vartype)
    model = js.Ising.from_bqm(bqm)
    states = enumerate_states(model.values, 3)
    assert set(model.labels) == set(bqm.variables)
    assert_trees_close(model.energy(states), bqm.energies((states, model.labels)))


def test_qubo_preserves_labels_and_offset():
    qubo = {("a", "b"): 2, ("b", "a"): -0.5, ("c", "c"): -1, ("b", "c"): 4, ("a", "a"): 3}
    model, states = js.Ising.from_qubo(qubo, offset=1.5), enumerate_states([0, 1], 3)
    expected = [
        dimod.qubo_energy(dict(zip(model.labels, x, strict=True)), qubo, 1.5) for x in states
    ]
    assert_trees_close(model.energy(states), np.array(expected))


@pytest.mark.parametrize(
    ("shape", "periodic"),
    [((1,), True), ((2,), True), ((1, 5), True), ((3, 2, 5), True), ((3, 2, 5), False)],
)
def test_lattice_energy(shape, periodic):
    generator = np.random.default_rng(0)
    couplings, fields = generator.normal(size=(len(shape), *shape)), generator.normal(size=shape)
    spins, expected = generator.choice([-1, 1], shape), 0
    for axis, size in enumerate(shape):
        bonds = couplings[axis] * spins * np.roll(spins, -1, axis)
        expected -= bonds.take(range(size - (size == 1 or not periodic)), axis).sum()
    model = js.Ising.lattice(shape, couplings, fields, periodic=periodic)
    assert_trees_close(model.energy(spins), expected - (fields * spins).sum())


def test_coupling_and_periodicity_for_each_axis():
    model = js.Ising.lattice((3, 4), [1, 10], periodic=[True, False])
    assert model.energy(np.ones((3, 4))) == -(12 + 10 * 9)


def test_energy_gradient_with_respect_to_params():
    spins = np.array([1, -1, -1, 1])
    gradient = jax.jit(jax.grad(lambda params: RING.with_params(params).energy(spins)))(RING.params)
    assert_trees_close(
        gradient, {"couplings": -1.0 * spins * np.roll(spins, -1), "fields": -1.0 * spins}
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.Ising.from_edges(EDGES, [1, np.nan, 1]), "NaN"),
        (lambda: js.Ising.from_edges(EDGES, 1, np.inf), "infinity"),
        (lambda: js.Ising.from_edges(EDGES, 1, [0, 0, 0]), r"Edge 2 is \[0, 3\]"),
        (lambda: js.Ising.from_edges([(0, -1)]), "indices must be from 0"),
        (lambda: js.Ising.from_edges([(0, 2**40)]), "indices must be from 0"),
        (lambda: js.Ising.from_edges([(0, 1.5)]), "integer site indices"),
        (lambda: js.Ising.from_edges([("a", "b")]), "NetworkX"),
        (lambda: js.Ising.from_edges(np.transpose(EDGES)), r"\(number of edges, 2\)"),
        (lambda: js.Ising.from_edges({(0, 1): -2}), "got a dict"),
        (lambda: js.Ising.from_edges(frozendict({(0, 1): -2})), "got a dict"),
        (lambda: js.Ising.from_edges(make_networkx_graph(), num_sites=7), "has 4 nodes"),
        (lambda: js.Ising.from_edges([]), "num_sites"),
        (lambda: js.Ising.from_edges(EDGES, [1, 2]), r"couplings must .* shape \(3,\)"),
        (lambda: js.Ising.from_edges(EDGES, values=(1, 2)), "values must be"),
        (lambda: jax.jit(js.Ising.from_edges)(np.array(EDGES)), "with_params"),
        (lambda: js.Ising.from_matrix(np.triu(MATRIX)), "symmetric"),
        (lambda: js.Ising.from_matrix(ONE_SIDED_MATRIX), "symmetric"),
        (lambda: js.Ising.from_matrix(np.ones((2, 3))), "square"),
        (lambda: js.Ising.from_networkx(make_networkx_graph(), coupling="J"), "attribute 'J'"),
        (lambda: js.Ising.from_qubo({"a": 1}), "pairs"),
        (lambda: js.Ising.lattice((10**6, 10**6)), "number of sites"),
        (lambda: js.Ising.lattice((4, 0)), "number of sites"),
        (lambda: js.Ising.lattice(4, beta=-1), "zero or more"),
        (lambda: RING.with_params({"weights": 1}), "couplings"),
        (lambda: RING.energy([0, 1, 1, 0]), "-1 or 1"),
        (lambda: RING.energy(np.full(4, 255, np.uint8)), "-1 or 1"),
        (lambda: RING.energy([1, 1]), r"shape \(4,\)"),
        (lambda: RING.gibbs(clamp={4: 1}), "no site 4"),
        (lambda: RING.gibbs(clamp={0: 0}), "-1 or 1"),
        (lambda: RING.gibbs(clamp=([0, 1, 2, 3], 1)), "Boolean"),
        (lambda: RING.gibbs(clamp={0: [1, 1]}, beta=[1, 2, 3]), "2 and 3"),
        (lambda: js.sample(KEY, RING.gibbs(beta=[1, 2]), num_chains=3, num_draws=1), "is for 2"),
        (lambda: js.sample(KEY, RING.gibbs(), [0, 1, 1, 0], num_draws=3), "not -1 or 1"),
        (lambda: js.sample(KEY, RING.gibbs(), np.ones((4, 4)), num_draws=1), "per_chain"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_structural_properties():
    model = js.Ising.lattice((2, 2), periodic=False)
    assert (model.shape, model.num_sites, model.labels) == ((2, 2), 4, range(4))
    assert model.edges.tolist() == [[0, 2], [1, 3], [0, 1], [2, 3]]
    assert repr(model) == "Ising(shape=(2, 2), edges=4, beta=1.0)"


def test_magnetization_and_random_start():
    position = np.asarray(RING.random_start(KEY))
    assert set(position) <= {-1, 1}
    assert RING.magnetization(position) == position.mean()


def get_initial_positions(kernel, starts):
    return np.asarray(jax.jit(lambda kernel: kernel.position(kernel.init(starts)))(kernel))


def test_sites_are_clamped_by_label_index_or_coordinates():
    kernel = js.Ising.from_networkx(make_networkx_graph()).gibbs(clamp={"y": [1, -1], "w": -1})
    positions = get_initial_positions(kernel, np.ones((2, 4)))
    assert positions.tolist() == [[-1, 1, 1, 1], [-1, 1, -1, 1]]
    kernel = js.Ising.lattice((2, 3)).gibbs(clamp={(1, 0): -1, 5: -1})
    assert get_initial_positions(kernel, np.ones((1, 2, 3))).tolist() == [[[1, 1, 1], [-1, 1, -1]]]


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_start_may_have_any_numeric_dtype(dtype):
    starts = np.array([[1, -1, 1, 1]], np.int32)
    assert_trees_equal(get_initial_positions(RING.gibbs(), starts.astype(dtype)), starts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_kernel",
    [
        lambda x: RING.gibbs(beta=x - 1),
        lambda x: RING.gibbs(clamp={0: x}),
        lambda x: js.Ising.from_matrix(jnp.triu(MATRIX + x)).gibbs(),
    ],
    ids=["negative beta", "invalid clamp", "asymmetric matrix"],
)
def test_invalid_traced_argument_fills_draws_with_sentinel(make_kernel):
    run = jax.jit(lambda x: js.sample(KEY, make_kernel(x), num_draws=2))(0.5)
    assert not run.ok
    assert (np.asarray(run.draws) == -(2**31)).all()
