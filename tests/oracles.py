"""Pairwise models in NumPy, independent of the library's energies, and tests against them."""

import json
from typing import NamedTuple

import numpy as np
import pytest
from scipy import special

import jaxsample as js
from benchmarks.data import find_data_directory
from tests.helpers import KEY, assert_frequencies, enumerate_states, get_state_indices

UAI_DIRECTORY = find_data_directory("spin_models")
needs_uai = pytest.mark.skipif(not UAI_DIRECTORY, reason="$JAXSAMPLE_DATA/spin_models is missing")


def load_uai_problem(name):
    """Return a model, with its published log Z and marginals."""
    data = json.loads((UAI_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))
    model = js.Ising.from_edges(data["edges"], data["couplings"], data["fields"])
    return model, float(data["log_z"]), np.array(data["probability_up"])


class PairwiseOracle(NamedTuple):
    """E(s) = -Σ tables[e, sᵢ, sⱼ] - Σ fields[i, sᵢ], where sᵢ indexes `values`."""

    values: np.ndarray
    edges: np.ndarray
    tables: np.ndarray
    fields: np.ndarray

    def compute_energy(self, states):
        value_indices = np.searchsorted(self.values, np.reshape(states, (-1, len(self.fields))))
        first, second = value_indices[:, self.edges[:, 0]], value_indices[:, self.edges[:, 1]]
        pairs = self.tables[np.arange(len(self.edges)), first, second].sum(axis=1)
        return -pairs - self.fields[np.arange(len(self.fields)), value_indices].sum(axis=1)

    def compute_log_weights(self, beta):
        return -beta * self.compute_energy(enumerate_states(self.values, len(self.fields)))

    def compute_conditional(self, site, value_indices, beta):
        """Return (chain, state) probabilities, given each chain's indices into `values`."""
        scores = np.tile(self.fields[site], (len(value_indices), 1))
        for edge in np.flatnonzero((self.edges == site).any(axis=1)):
            (first, second), table = self.edges[edge], self.tables[edge]
            if first == second:
                scores += np.diag(table)
            else:
                scores += (
                    table.T[value_indices[:, second]]
                    if first == site
                    else table[value_indices[:, first]]
                )
        return special.softmax(np.reshape(beta, (-1, 1)) * scores, axis=1)


def make_ising_oracle(edges, couplings, fields, values=(-1, 1)):
    values, edges = np.array(values), np.reshape(edges, (-1, 2)).astype(int)
    tables = np.broadcast_to(couplings, len(edges))[:, None, None] * np.outer(values, values)
    return PairwiseOracle(values, edges, tables, np.outer(fields, values).astype(float))


def make_table_oracle(edges, tables, fields):
    size, edges = np.shape(fields)[-1], np.reshape(edges, (-1, 2)).astype(int)
    tables = np.broadcast_to(tables, (len(edges), size, size))
    return PairwiseOracle(np.arange(size), edges, tables, np.array(fields, float).reshape(-1, size))


def make_rbm_oracle(weights, visible_bias, hidden_bias):
    visible, hidden = np.indices(np.shape(weights))
    edges = np.stack([visible, len(visible_bias) + hidden], axis=-1)
    return make_ising_oracle(edges, np.ravel(weights), [*visible_bias, *hidden_bias], (0, 1))


def flatten_position(position):
    """Return an array of sites, with the visible units of an RBM first."""
    if isinstance(position, dict):
        return np.concatenate([position["visible"], position["hidden"]], axis=-1)
    return np.asarray(position)


def assert_stationary_distribution(kernel, oracle, beta, num_chains=30_011, num_sweeps=60):
    """Compare the final states of independent chains with the enumerated distribution."""
    run = js.sample(KEY, kernel, num_chains=num_chains, num_draws=1, thin=num_sweeps)
    sites = flatten_position(run.state.position).reshape(num_chains, -1)
    expected = special.softmax(oracle.compute_log_weights(beta))
    # The χ² test needs large expected counts, so rare states are pooled with the mode.
    is_rare = (expected * num_chains < 10) & (expected > 0)
    bins = np.where(is_rare, expected.argmax(), np.arange(len(expected)))
    indices = get_state_indices(sites, oracle.values)
    assert_frequencies(bins[indices], np.bincount(bins, expected, len(expected)))


def get_scan_order(model):
    """Return the site indices in an order equivalent to that of a sweep."""
    tiling = model.graph.tiling
    return np.argsort(tiling.row_of_site) if tiling else np.arange(model.num_sites)


def compute_transition_z_scores(draws, oracle, beta, order):
    """Compare each site update with its conditional given the current values of the other sites.

    The result has an absolute z-score for each site, one for each chain, and one for all updates.
    """
    value_indices = np.searchsorted(oracle.values, np.reshape(draws, (*draws.shape[:2], -1)))
    current, new = (
        x.reshape(-1, len(order)).copy() for x in (value_indices[:, :-1], value_indices[:, 1:])
    )
    beta = np.repeat(np.broadcast_to(beta, len(draws)), draws.shape[1] - 1)
    errors, variances = [], []
    for site in order:
        probabilities = oracle.compute_conditional(site, current, beta)
        current[:, site] = new[:, site]
        mode_probability = probabilities.max(axis=1)
        errors.append((new[:, site] == probabilities.argmax(axis=1)) - mode_probability)
        variances.append(mode_probability * (1 - mode_probability))
    errors, variances = (np.reshape(x, (len(order), len(draws), -1)) for x in (errors, variances))
    # The added variance covers counts that are too small for the normal approximation.
    scores = [
        errors.sum(axes) / np.sqrt(variances.sum(axes) + 2) for axes in ((1, 2), (0, 2), None)
    ]
    return np.abs(np.hstack(scores))


def assert_gibbs_transitions(model, oracle, num_chains, beta=None, num_steps=4000):
    """Test about `num_steps` sweeps, over all chains, against the oracle's conditionals."""
    beta = model.beta if beta is None else beta
    num_draws = num_steps // num_chains + 2
    run = js.sample(KEY, model.gibbs(beta=beta), num_chains=num_chains, num_draws=num_draws)
    draws = np.asarray(run.draws)
    assert compute_transition_z_scores(draws, oracle, beta, get_scan_order(model)).max() < 5
