"""The gradient of contrastive divergence, against that of the enumerated likelihood."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_mean, assert_trees_close, enumerate_states

RNG = np.random.default_rng(0)
RBM = js.RBM.from_weights(RNG.normal(size=(4, 3)), RNG.normal(size=4), 0.3, beta=0.8)
SPARSE = js.Ising.lattice((2, 3), RNG.normal(size=12) / 2, RNG.normal(size=(2, 3)), beta=0.7)
BINARY = js.Ising.from_edges([(0, 1), (1, 2), (2, 3), (3, 3)], 1, values=(0, 1))
DENSE = js.Ising.from_edges(np.transpose(np.triu_indices(8, 1)), RNG.normal(size=28) / 4, 0.1)
POTTS = js.Potts.lattice(4, 3, 0.5, [0, 0.3, 0])
BITS = np.array([[1, 0, 1, 1], [0, 0, 1, 0], [1, 1, 0, 0]])
CD_30 = {"persistent": False, "num_sweeps": 30}


def compute_network_energy(x, params):
    return jnp.tanh(x @ params["weights"] + params["hidden_bias"]).sum()


def make_network_kernel(params):
    return js.gibbs_with_gradients(compute_network_energy, [0, 1], params, num_steps=3)


def estimate_gradients(objective, params, batch, step_count=1):
    """Return 40 independent estimates along a first axis, each from the last of some steps."""

    def estimate_gradient(key):
        def step(state, _):
            return jax.grad(objective.loss, has_aux=True)(params, state, key, batch)[::-1]

        gradients = jax.lax.scan(step, objective.init(key, params, batch), length=step_count)[1]
        return jax.tree.map(lambda leaf: leaf[-1], gradients)

    return jax.lax.map(estimate_gradient, jax.random.split(KEY, 40))


def compute_exact_gradient(model, examples, visible_sites=range(4)):
    """Return the gradient of the mean negative log-likelihood, by enumerating all states."""
    states = enumerate_states(list(model.values), model.num_sites)
    is_consistent = (states[:, visible_sites] == examples[:, None]).all(axis=-1)
    if isinstance(model, js.RBM):
        positions = {"visible": states[:, :4], "hidden": states[:, 4:]}
    else:
        positions = states.reshape(-1, *model.shape)

    def compute_loss(params):
        log_weights = -model.beta * model.with_params(params).energy(positions)
        clamped = jax.nn.logsumexp(jnp.where(is_consistent, log_weights, -jnp.inf), axis=1)
        return jax.nn.logsumexp(log_weights) - clamped.mean()

    return jax.jit(jax.grad(compute_loss))(model.params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "examples", "visible_sites", "options"),
    [
        (RBM, BITS, range(4), CD_30),
        (SPARSE, 2 * BITS - 1, [5, 1, 3, 0], {"visible": [5, (0, 1), 3, 0], "num_chains": 70}),
        (BINARY, BITS, range(4), CD_30),
        (DENSE, 2 * BITS - 1, range(0, 8, 2), {"visible": np.arange(8) % 2 == 0}),
        (POTTS, BITS[:, :2] + BITS[:, 2:], [3, 1], {"visible": [3, 1]} | CD_30),
    ],
    ids=["RBM", "sparse", "binary", "dense", "Potts"],
)
def test_gradient_matches_the_likelihood_gradient(model, examples, visible_sites, options):
    objective = js.contrastive_divergence(model, **options)
    step_count = 60 if objective.phases.persistent else 1
    estimates = estimate_gradients(objective, model.params, np.tile(examples, (50, 1)), step_count)
    jax.tree.map(assert_mean, estimates, compute_exact_gradient(model, examples, visible_sites))


@pytest.mark.slow
def test_cd_1_has_the_bias_of_its_transition_matrix():
    visible = enumerate_states([0, 1], 4)
    joint = np.asarray(js.exact(RBM).probabilities).reshape(len(visible), -1)
    transitions = (joint / joint.sum(axis=1, keepdims=True)) @ (joint / joint.sum(axis=0)).T
    reconstruction = transitions[BITS @ [8, 4, 2, 1]].mean(axis=0)

    @jax.jit
    @jax.grad
    def compute_gradient(params, probabilities):
        rbm = RBM.with_params(params)
        return rbm.beta * (rbm.free_energy(BITS).mean() - probabilities @ rbm.free_energy(visible))

    objective = js.contrastive_divergence(RBM, persistent=False)
    estimates = estimate_gradients(objective, RBM.params, np.tile(BITS, (1000, 1)))
    jax.tree.map(assert_mean, estimates, compute_gradient(RBM.params, reconstruction))
    with pytest.raises(AssertionError):
        jax.tree.map(assert_mean, estimates, compute_gradient(RBM.params, joint.sum(axis=1)))


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [True, False])
def test_custom_energy_gradient_matches_the_likelihood_gradient(persistent):
    def compute_loss(params):
        compute_energies = jax.vmap(compute_network_energy, (0, None))
        log_z = jax.nn.logsumexp(-compute_energies(enumerate_states([0, 1], 4), params))
        return compute_energies(BITS, params).mean() + log_z

    params = {name: RBM.params[name] for name in ("weights", "hidden_bias")}
    num_sweeps, step_count = (1, 40) if persistent else (40, 1)
    objective = js.contrastive_divergence(
        make_network_kernel, compute_network_energy, num_sweeps=num_sweeps, persistent=persistent
    )
    estimates = estimate_gradients(objective, params, np.tile(BITS, (50, 1)), step_count)
    jax.tree.map(assert_mean, estimates, jax.jit(jax.grad(compute_loss))(params))


@pytest.mark.slow
def test_tempered_chains_persist():
    objective = js.contrastive_divergence(
        lambda params: js.tempering(BINARY.with_params(params), num_replicas=3),
        lambda x, params: BINARY.with_params(params).energy(x),
    )
    estimates = estimate_gradients(objective, BINARY.params, np.tile(BITS, (20, 1)), 30)
    jax.tree.map(assert_mean, estimates, compute_exact_gradient(BINARY, BITS))


@pytest.mark.slow
@pytest.mark.parametrize("model", [RBM, BINARY], ids=["RBM", "Ising"])
def test_scanned_epoch_traces_once_without_callbacks(model):
    chex.clear_trace_counter()
    objective, optimizer = js.contrastive_divergence(model), optax.adam(0.1)

    @chex.assert_max_traces(n=1)
    def step(carry, batch):
        params, state, optimizer_state = carry
        (loss, state), gradient = jax.value_and_grad(objective.loss, has_aux=True)(
            params, state, KEY, batch
        )
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(params, updates), state, optimizer_state), loss

    run_epoch = jax.jit(lambda carry: jax.lax.scan(step, carry, np.tile(BITS, (5, 1, 1))))
    carry = model.params, objective.init(KEY, model.params, BITS), optimizer.init(model.params)
    carry, losses = run_epoch(run_epoch(carry)[0])
    assert np.isfinite(losses).all()
    assert np.asarray(carry[1].sweep_count)[1] == 10
    text = run_epoch.trace(carry).lower(lowering_platforms=("cpu", "cuda", "tpu")).as_text()
    assert "callback" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "params"),
    [
        pytest.param(js.contrastive_divergence(RBM), RBM.params, id="RBM"),
        pytest.param(js.contrastive_divergence(BINARY), BINARY.params, id="Ising"),
        pytest.param(
            js.contrastive_divergence(js.Ising.lattice(6, values=(0, 1)), visible=range(4)),
            {},
            id="hidden sites",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            js.contrastive_divergence(make_network_kernel, compute_network_energy),
            RBM.params,
            id="custom",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_invalid_data_raises(objective, params):
    state = objective.init(KEY, params, BITS)
    assert np.isfinite(objective.loss(params, state, KEY, BITS)[0])
    with pytest.raises(js.SamplingError, match="the data must be"):
        objective.loss(params, state, KEY, 2 * BITS - 1)


def test_batch_type_does_not_change_the_result():
    objective = js.contrastive_divergence(RBM)
    state = objective.init(KEY, RBM.params, BITS)
    expected = objective.loss(RBM.params, state, KEY, BITS)
    for batch in (BITS.tolist(), list(BITS), *map(BITS.astype, (bool, np.uint8, float))):
        assert_trees_close(objective.loss(RBM.params, state, KEY, batch), expected)


@pytest.mark.slow
def test_uint8_batch_does_not_overflow_in_a_custom_energy():
    def compute_energy(x, params):
        return params * (2 * x - 1).sum()

    objective = js.contrastive_divergence(
        lambda params: js.gibbs_from_energy(compute_energy, [0, 1], params), compute_energy
    )
    zeros = np.zeros((3, 4), np.uint8)
    # The chains stay at 0, so the loss is 0 unless -1 wraps around to 255.
    assert objective.loss(50.0, objective.init(KEY, 50.0, zeros), KEY, zeros)[0] == 0


def test_invalid_batch_gives_a_nan_gradient_and_leaves_the_state_valid():
    objective = js.contrastive_divergence(RBM)
    compute_gradient = jax.jit(jax.grad(objective.loss, has_aux=True))
    state = objective.init(jax.random.PRNGKey(0), RBM.params, BITS)
    gradient, state = compute_gradient(RBM.params, state, KEY, 255 * BITS)
    assert np.isnan(gradient["weights"]).all()
    assert np.isfinite(compute_gradient(RBM.params, state, KEY, BITS)[0]["weights"]).all()

    def compute_scaled_loss(scale):
        return objective.loss(RBM.params, state, KEY, scale * BITS)[0]

    with pytest.raises(TypeError, match="with respect to batch"):
        jax.eval_shape(jax.grad(compute_scaled_loss), 0.5)


@pytest.mark.slow
def test_pathwise_chains_are_constants_even_through_a_closure():
    data = np.random.default_rng(0).normal(size=20_000).astype(np.float32)

    def compute_loss(precision):
        kernel = js.Gaussian.from_precision(0, precision).gibbs()
        objective = js.contrastive_divergence(lambda _: kernel, lambda x, _: precision * x**2 / 2)
        return objective.loss(None, js.per_chain(data), KEY, data)[0]

    assert abs(float(jax.jit(jax.grad(compute_loss))(1.0))) < 0.05


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((RBM.gibbs(),), {}, "model must be a built-in model"),
        ((make_network_kernel,), {}, "energy must be a function"),
        ((RBM, compute_network_energy), {}, "Omit energy"),
        ((RBM,), {"visible": [0]}, "models on graphs"),
        ((RBM,), {"persistent": False, "num_chains": 3}, "omit num_chains"),
        ((BINARY,), {"visible": 2}, r"range\(10\)"),
        ((BINARY,), {"visible": [0, 0]}, "site 0 more than once"),
        ((BINARY,), {"visible": [9]}, "no site 9"),
        ((BINARY,), {"visible": [True, False]}, "mask has shape"),
        ((BINARY,), {"num_clamped_sweeps": 3}, "pass visible"),
    ],
)
def test_invalid_arguments_raise(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.contrastive_divergence(*arguments, **options)


def test_batch_of_the_wrong_shape_raises():
    with pytest.raises(ValueError, match=r"rows have shape \(4,\)"):
        js.contrastive_divergence(RBM).init(KEY, RBM.params, BITS.T)


@pytest.mark.slow
def test_accelerator_code_skips_the_visible_sites(as_accelerator):
    def sample_hidden_sites():
        objective = js.contrastive_divergence(SPARSE, visible=[4, 0, 1, 2])
        return np.asarray(objective.init(KEY, SPARSE.params, 2 * BITS - 1).position).reshape(3, 6)

    expected = sample_hidden_sites()
    np.testing.assert_array_equal(expected[:, [4, 0, 1, 2]], 2 * BITS - 1)
    as_accelerator()
    np.testing.assert_array_equal(sample_hidden_sites(), expected)


@pytest.mark.slow
@pytest.mark.optimized
def test_persistent_rbm_gradient_matches_the_likelihood_gradient():
    objective = js.contrastive_divergence(RBM, num_chains=200)
    estimates = estimate_gradients(objective, RBM.params, np.tile(BITS, (50, 1)), 30)
    jax.tree.map(assert_mean, estimates, compute_exact_gradient(RBM, BITS))
