"""`js.fit`: parameter recovery, resumption, optimizers and data formats."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import sparse, special

import jaxsample as js
from jaxsample.learning.optimizers import apply_gradient, get_evaluation_params, init_optimizer
from tests.helpers import KEY, assert_trees_close, assert_trees_equal, enumerate_states

RNG = np.random.default_rng(0)
RBM = js.RBM.from_weights(RNG.normal(size=(4, 2)))
BITS = (RNG.random((10, 4)) < 0.3).astype(np.float32)
ADAM = optax.adam(0.01)
SCHEDULE_FREE = optax.contrib.schedule_free_sgd(0.5)
LOOKAHEAD = optax.lookahead(ADAM, 3, 0.5)


def compute_linear_energy(x, params):
    return -x @ params["slope"]


def make_frozen_kernel(params):
    """Return a kernel whose chains stay at 0, so that the gradient is minus the batch mean."""
    return js.gibbs_from_energy(lambda x, _: 1e3 * x.sum(), [0, 1])


FROZEN_OBJECTIVE = js.contrastive_divergence(make_frozen_kernel, compute_linear_energy)


def get_mean_weight(params):
    return params["weights"].mean()


def fit_rbm(num_epochs, start=None, data=BITS, **options):
    """Train with the options that most tests share, and so with one compiled program."""
    options = {"batch_size": 4, "record": {"mean": get_mean_weight}} | options
    return js.fit(KEY, RBM, ADAM, data, start, num_epochs=num_epochs, **options)


def test_resumed_fit_equals_an_uninterrupted_fit():
    expected = fit_rbm(3)
    assert expected.records["mean"].shape == expected.losses.shape == (3,)
    assert_trees_close(np.asarray(expected.records["mean"])[-1], np.mean(expected.model.weights))
    resumed = fit_rbm(2, fit_rbm(1))
    assert_trees_equal((resumed.params, resumed.state), (expected.params, expected.state))
    assert repr(resumed).startswith("Fit(params=")


@pytest.mark.slow
def test_resuming_with_another_batch_size_restarts_the_chains():
    fit = jax.eval_shape(lambda start: fit_rbm(1, start, batch_size=5), fit_rbm(1))
    assert fit.state.status.shape == (5,)


def test_resuming_with_another_optimizer_raises():
    with pytest.raises(ValueError, match=r"pass start=fit\.params"):
        js.fit(KEY, RBM, optax.sgd(0.1), BITS, fit_rbm(1), num_epochs=1)


@pytest.mark.parametrize("sparse_type", [sparse.csr_matrix, sparse.coo_array, sparse.dok_array])
def test_sparse_data_gives_the_same_fit(sparse_type):
    assert_trees_equal(fit_rbm(1, data=sparse_type(BITS.astype(float))).params, fit_rbm(1).params)


@pytest.mark.parametrize("progress", [None, True])
def test_progress_bar_is_off_by_default_without_a_terminal(progress, capsys):
    fit_rbm(3, progress=progress)
    assert ("3/3" in capsys.readouterr().err) == bool(progress)


INVALID_DATA = np.where(np.arange(10)[:, None] == 5, 16, BITS)


def test_one_invalid_example_raises():
    with pytest.raises(js.SamplingError, match=r"epoch 1.*from 0 to 1"):
        fit_rbm(2, data=INVALID_DATA)


@pytest.mark.slow
def test_jit_gives_the_same_fit_and_nan_for_invalid_data():
    fit_under_jit = jax.jit(lambda data: fit_rbm(3, data=data))
    assert_trees_close(fit_under_jit(BITS).params, fit_rbm(3).params)
    failed = fit_under_jit(INVALID_DATA)
    assert all(np.isnan(leaf).all() for leaf in failed.params.values())
    with pytest.raises(js.SamplingError, match="from 0 to 1"):
        failed.check()


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [10, 4], ids=["in the last step", "in an earlier step"])
def test_divergence_raises(batch_size):
    with pytest.raises(js.SamplingError, match="learning rate"):
        js.fit(KEY, RBM, optax.sgd(np.inf), BITS, num_epochs=1, batch_size=batch_size)


@pytest.mark.slow
def test_each_epoch_visits_every_example_in_a_new_order():
    """Each slope counts how often the corresponding example was in a batch."""
    options = {"num_epochs": 3, "batch_size": 4, "record": dict}
    fit = js.fit(KEY, FROZEN_OBJECTIVE, optax.sgd(4.0), np.eye(10), {"slope": [0] * 10}, **options)
    counts = np.diff(fit.records["slope"], axis=0, prepend=0)
    assert (np.sort(counts) == [1] * 8 + [2] * 2).all()
    assert (counts != counts[0]).any()
    assert not hasattr(fit, "model")


def run_reference_optimizer(optimizer, step_count):
    """Return Optax's evaluation params after steps from 0 with a gradient of -1."""
    params = {"slope": jnp.zeros(2)}
    if optimizer is LOOKAHEAD:
        params = optax.LookaheadParams.init_synced(params)

    def step(_, carry):
        updates, state = optimizer.update({"slope": -jnp.ones(2)}, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    params, state = jax.lax.fori_loop(0, step_count, step, (params, optimizer.init(params)))
    if optimizer is LOOKAHEAD:
        return params.slow
    return optax.contrib.schedule_free_eval_params(state, params)


@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        (SCHEDULE_FREE, SCHEDULE_FREE),
        (
            optax.chain(optax.clip(9), optax.partition({"all": SCHEDULE_FREE}, {"slope": "all"})),
            SCHEDULE_FREE,
        ),
        (LOOKAHEAD, LOOKAHEAD),
    ],
    ids=["schedule-free", "nested schedule-free", "lookahead"],
)
def test_evaluation_params_match_optax(optimizer, reference):
    def step(_, carry):
        return apply_gradient(optimizer, {"slope": -jnp.ones(2)}, carry[1], carry[0])

    @jax.jit
    def run_optimizers(params):
        params, state = jax.lax.fori_loop(0, 5, step, (params, init_optimizer(optimizer, params)))
        return get_evaluation_params(state, params), run_reference_optimizer(reference, 5)

    assert_trees_close(*run_optimizers({"slope": np.zeros(2, np.float32)}), 1e-6)


@pytest.mark.slow
def test_resumed_fit_returns_and_records_the_evaluation_params():
    fit = {"slope": jnp.zeros(2)}
    for num_epochs in (2, 3):
        options = {"num_epochs": num_epochs, "record": dict}
        fit = js.fit(KEY, FROZEN_OBJECTIVE, LOOKAHEAD, np.ones((1, 2)), fit, **options)
    expected = jax.jit(lambda: run_reference_optimizer(LOOKAHEAD, 5))()
    assert_trees_close(fit.params, expected, 1e-6)
    assert_trees_close(np.asarray(fit.records["slope"])[-1], expected["slope"], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("is_mesh_set", [False, True])
def test_data_on_explicit_mesh_axes_gives_the_same_fit(mesh, is_mesh_set):
    model = js.Ising.lattice(4, values=(0, 1))
    expected = js.fit(KEY, model, ADAM, BITS, num_epochs=2, batch_size=4)
    data = jax.device_put(BITS, jax.NamedSharding(mesh, jax.P("rows")))
    with jax.set_mesh(mesh if is_mesh_set else None):
        fit = js.fit(KEY, model, ADAM, data, num_epochs=2, batch_size=4)
        actual = jax.device_get((fit.model.params, fit.losses))
    assert_trees_close(actual, jax.device_get((expected.params, expected.losses)))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.adamw(0.1), SCHEDULE_FREE])
def test_omitted_params_and_forbidden_states_do_not_change(optimizer):
    potts = js.Potts.lattice(4, 3, 0.5, [0, 0, -np.inf])
    model = js.fit(KEY, potts, optimizer, BITS, {"fields": potts.fields}, num_epochs=3).model
    np.testing.assert_array_equal(model.couplings, potts.couplings)
    assert np.isneginf(np.asarray(model.fields)[:, 2]).all()
    assert (np.asarray(model.fields)[:, :2] != 0).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((RBM, optax.adam, BITS), r"optax\.adam\(0\.01\)"),
        pytest.param((RBM, optax.lbfgs(), BITS), "line search", marks=pytest.mark.slow),
        ((RBM, ADAM, BITS[:0]), "examples along a first axis"),
        ((FROZEN_OBJECTIVE, ADAM, BITS), "as start"),
        ((FROZEN_OBJECTIVE, ADAM, BITS, "slope"), "arrays to train"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.fit(KEY, *arguments, num_epochs=1)


class ImageEnergy(eqx.Module):
    layers: eqx.nn.Sequential
    mask: jax.Array
    width: int = 2
    temperature: float = 2.0

    def __call__(self, x):
        image = (self.mask * x).reshape(1, self.width, self.width)
        return self.layers(image).sum() / self.temperature


def compute_module_energy(x, module):
    return module(2.0 * x - 1)


MODULE_OBJECTIVE = js.contrastive_divergence(
    lambda module: js.gibbs_with_gradients(compute_module_energy, [0, 1], module),
    compute_module_energy,
)


@pytest.mark.slow
def test_scalars_and_integer_arrays_of_a_module_are_not_trained():
    layers = [eqx.nn.Conv2d(1, 2, 2, key=KEY), eqx.nn.Dropout(inference=True)]
    start = ImageEnergy(eqx.nn.Sequential(layers), jnp.array([0, 1, 0, 1]))
    module = js.fit(KEY, MODULE_OBJECTIVE, ADAM, BITS, start, num_epochs=2).params
    assert (module.width, module.temperature, module.mask.tolist()) == (2, 2.0, [0, 1, 0, 1])
    assert not np.array_equal(module.layers[0].weight, layers[0].weight)


@pytest.mark.slow
def test_equinox_network_learns_parity():
    """No pairwise model can represent parity. The network's leaves include functions."""
    states = enumerate_states([0, 1], 3)
    is_even = states.sum(axis=1) % 2 == 0
    data = np.repeat(states, np.where(is_even, 90, 10), axis=0)
    start = eqx.nn.MLP(3, "scalar", 32, 1, jnp.tanh, key=KEY)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 1000))
    fit = js.fit(KEY, MODULE_OBJECTIVE, optimizer, data, start, num_epochs=250, batch_size=100)
    energies = jax.jit(jax.vmap(lambda x: compute_module_energy(x, fit.params)))(states)
    assert special.softmax(-np.asarray(energies))[is_even].sum() == pytest.approx(0.9, abs=0.03)


@pytest.mark.slow
@pytest.mark.optimized
class TestOptimized:
    def test_planted_ising_model_is_recovered(self):
        rng = np.random.default_rng(1)
        planted = js.Ising.lattice((4, 4), rng.normal(size=32) / 2, rng.normal(size=(4, 4)) / 4)
        states = enumerate_states([-1, 1], 16)
        first, second = np.asarray(planted.edges).T
        log_weights = (states[:, first] * states[:, second]) @ np.asarray(planted.couplings)
        log_weights += states @ np.asarray(planted.fields).ravel()
        data = rng.choice(states, 50_000, p=special.softmax(log_weights))
        optimizer = optax.adam(optax.cosine_decay_schedule(0.03, 2000))
        initial = js.Ising.lattice((4, 4), 0)
        model = js.fit(KEY, initial, optimizer, data, num_epochs=20, batch_size=500).model
        np.testing.assert_allclose(model.couplings, planted.couplings, atol=0.04)
        np.testing.assert_allclose(model.fields, planted.fields, atol=0.04)

    def test_rbm_of_digits_has_at_least_the_likelihood_of_scikit_learn(self):
        from sklearn.datasets import load_digits
        from sklearn.neural_network import BernoulliRBM

        digits = np.random.default_rng(0).permutation(load_digits().data > 7)
        train_data, test_data, num_epochs = digits[:1500], digits[1500:], 30

        def evaluate_reference(learning_rate):
            reference = BernoulliRBM(16, learning_rate=learning_rate, n_iter=num_epochs)
            reference.set_params(random_state=0).fit(train_data)
            biases = reference.intercept_visible_, reference.intercept_hidden_
            rbm = js.RBM.from_weights(reference.components_.T, *biases)
            return np.asarray(rbm.log_prob(test_data)).mean()

        initial = js.RBM.from_weights(0.01 * js.random.normal(KEY, (64, 16)))
        optimizer = optax.adam(optax.cosine_decay_schedule(0.02, num_epochs * 150))
        rbm = js.fit(
            KEY, initial, optimizer, train_data, num_epochs=num_epochs, batch_size=10
        ).model
        log_likelihood = np.asarray(rbm.log_prob(test_data)).mean()
        assert log_likelihood >= max(map(evaluate_reference, (0.02, 0.05, 0.1)))
        estimate = js.log_partition(KEY, rbm, num_steps=2000)
        np.testing.assert_allclose(estimate.value, rbm.log_partition(), rtol=0, atol=0.05)

    def test_gaussian_field_learns_a_precision_that_is_not_diagonally_dominant(self):
        covariance = np.linalg.inv(0.6 + 0.4 * np.eye(3))
        data = np.random.default_rng(0).multivariate_normal(np.zeros(3), covariance, 20_000)
        initial = js.GaussianField.from_edges([(0, 1), (0, 2), (1, 2)], 0, site_precisions=2)
        objective = js.contrastive_divergence(initial, num_sweeps=5)
        optimizer = optax.sgd(optax.cosine_decay_schedule(0.05, 4000))
        field = js.fit(KEY, objective, optimizer, data, num_epochs=100, batch_size=500).model
        np.testing.assert_allclose(field.couplings, -0.6, atol=0.05)
