"""Training of energy-based models, and Gibbs with gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxsample as js
from benchmarks import peers, spins
from benchmarks.cases import (
    Case,
    Contender,
    jit_with_options,
    make_eager_and_jit,
    make_host_peer,
    make_jax_peer,
    make_plain_jax,
)
from benchmarks.results import Role
from jaxsample.experiments import estimate_mean


def build_rbm_epoch_case(num_visible, num_hidden, batch_size, num_batches):
    """Persistent CD-1 with SGD, on noisy copies of four patterns."""
    generator, learning_rate = np.random.default_rng(0), 0.1
    patterns = generator.random((4, num_visible)) < 0.3
    noise = generator.random((num_batches * batch_size, num_visible)) < 0.05
    data = (patterns[np.arange(len(noise)) % len(patterns)] ^ noise).astype(np.float32)
    rbm = js.RBM.from_weights(0.01 * generator.normal(size=(num_visible, num_hidden)))
    optimizer = optax.sgd(learning_rate)

    def run_jaxsample(key, data):
        return js.fit(key, rbm, optimizer, data, num_epochs=1, batch_size=batch_size).params

    def run_scikit_learn(seed):
        from sklearn.neural_network import BernoulliRBM

        options = {"learning_rate": learning_rate, "batch_size": batch_size, "random_state": seed}
        fitted = BernoulliRBM(num_hidden, n_iter=1, **options).fit(data)
        return {
            "weights": fitted.components_.T,
            "visible_bias": fitted.intercept_visible_,
            "hidden_bias": fitted.intercept_hidden_,
        }

    def compute_hidden_logits(params, visible):
        return visible @ params["weights"] + params["hidden_bias"]

    def compute_visible_logits(params, hidden):
        return hidden @ params["weights"].T + params["visible_bias"]

    def compute_free_energy(params, visible):
        hidden_terms = jax.nn.softplus(compute_hidden_logits(params, visible)).sum(1)
        return jnp.mean(-visible @ params["visible_bias"] - hidden_terms)

    def compute_loss(params, batch, negative_samples):
        return compute_free_energy(params, batch) - compute_free_energy(params, negative_samples)

    def draw_layer(key, logits):
        return 1.0 * jax.random.bernoulli(key, jax.nn.sigmoid(logits))

    def run_training_step(carry, inputs):
        (params, hidden), (keys, batch) = carry, inputs
        visible = draw_layer(keys[0], compute_visible_logits(params, hidden))
        hidden = draw_layer(keys[1], compute_hidden_logits(params, visible))
        gradient = jax.grad(compute_loss)(params, batch, visible)
        return (jax.tree.map(lambda x, g: x - learning_rate * g, params, gradient), hidden), None

    def run_plain_jax(key, data):
        keys = jax.random.split(peers.make_philox_key(key), (num_batches, 2))
        carry = rbm.params, jnp.zeros((batch_size, num_hidden))
        inputs = keys, data.reshape(num_batches, -1, num_visible)
        return lax.scan(run_training_step, carry, inputs)[0][0]

    def check_params(params):
        hidden_means = jax.nn.sigmoid(compute_hidden_logits(params, data[:100]))
        reconstructed = compute_visible_logits(params, hidden_means) > 0
        is_correct = reconstructed == (data[:100] != noise[:100])
        estimate = estimate_mean("fraction of pixels denoised", np.mean(is_correct, axis=1), 0.98)
        return [estimate._replace(value=min(estimate.value, 0.98))]  # A one-sided test.

    arguments = (jnp.asarray(data),)
    contenders = [
        *make_eager_and_jit("js.fit", run_jaxsample, arguments=arguments),
        make_plain_jax(run_plain_jax, arguments=arguments),
        make_host_peer("scikit-learn", run_scikit_learn, requirement="sklearn"),
    ]
    title = f"Training an RBM {num_visible} × {num_hidden}, {num_batches:,} batches of {batch_size}"
    return Case(title, len(data), "example", contenders, check_params)


def make_thrml_gradient_peer(ising, num_visible, data, num_sweeps):
    """Return `estimate_kl_grad` with our coloring, Philox keys and one measurement at the end."""
    edges, classes = np.asarray(ising.edges), peers.find_color_classes(ising)
    hidden_classes = [
        sites[sites >= num_visible] for sites in classes if sites.max() >= num_visible
    ]

    @functools.cache
    @jax.ensure_compile_time_eval()
    def get_estimator():
        import thrml
        from thrml import models

        nodes = [thrml.SpinNode() for _ in range(ising.num_sites)]
        node_pairs = [(nodes[first], nodes[second]) for first, second in edges]

        def make_blocks(site_groups):
            return [thrml.Block([nodes[site] for site in sites]) for sites in site_groups]

        ebm = models.IsingEBM(nodes, node_pairs, ising.fields, ising.couplings, ising.beta)
        schedule = thrml.SamplingSchedule(num_sweeps, 1, 1)
        visible_blocks = make_blocks([range(num_visible)])
        phase_blocks = make_blocks(hidden_classes), make_blocks(classes)
        spec = models.IsingTrainingSpec(ebm, visible_blocks, [], *phase_blocks, schedule, schedule)
        return lambda key, *inputs: models.estimate_kl_grad(key, spec, nodes, node_pairs, *inputs)

    def run_thrml(key, data):
        start_key, key = jax.random.split(peers.make_philox_key(key))
        start = jax.random.bernoulli(start_key, shape=(len(data), ising.num_sites))
        positive_start = [start[None, :, sites] for sites in hidden_classes]
        negative_start = [start[:, sites] for sites in classes]
        return get_estimator()(key, [data > 0], [], positive_start, negative_start)[0]

    return make_jax_peer("THRML", run_thrml, requirement="thrml", arguments=(data,))


def build_boltzmann_step_case(num_sites, batch_size, num_sweeps):
    """One gradient of a Boltzmann machine of degree 6, half of whose spins are hidden."""
    ising, num_visible = spins.make_regular_ising(num_sites), num_sites // 2
    data = jax.random.rademacher(jax.random.key(1), (batch_size, num_visible), jnp.int8)
    objective = js.contrastive_divergence(
        ising, num_sweeps=num_sweeps, num_clamped_sweeps=num_sweeps, visible=range(num_visible)
    )
    state = objective.init(jax.random.key(2), ising.params, data)

    def run_jaxsample(key, params, state, data):
        gradient, state = jax.grad(objective.loss, has_aux=True)(params, state, key, data)
        return gradient["couplings"], state

    def estimate_correlations(**conditions):
        kernel, (first, second) = ising.gibbs(**conditions), np.asarray(ising.edges).T
        run = js.sample(jax.random.key(3), kernel, num_chains=batch_size, num_draws=1, burn_in=50)
        positions = np.asarray(run.draws)[:, 0]
        return np.mean(positions[:, first] * positions[:, second], axis=0)

    @functools.cache
    def get_expected_gradient():
        padded_data = jnp.pad(data, [(0, 0), (0, num_sites - num_visible)])
        clamp = np.arange(num_sites) < num_visible, padded_data
        return ising.beta * (estimate_correlations() - estimate_correlations(clamp=clamp))

    def check_gradient(result):
        errors = (jax.tree.leaves(result)[0] - get_expected_gradient()) * np.sign(ising.couplings)
        return [estimate_mean("gradient", errors, 0.0)]

    # A training step is always jitted, so the eager role has the options of an eager call.
    arguments = ising.params, state, data
    contenders = [
        Contender("grad of loss", jit_with_options(run_jaxsample), Role.EAGER, arguments=arguments),
        Contender("grad of loss", jax.jit(run_jaxsample), Role.JIT, arguments=arguments),
        make_thrml_gradient_peer(ising, num_visible, data, num_sweeps),
    ]
    sizes = f"{num_sites:,} spins, batch of {batch_size:,}, {num_sweeps} sweeps a phase"
    title = f"Gradient of a Boltzmann machine, {sizes}"
    return Case(title, batch_size, "example", contenders, check_gradient)


def build_gibbs_with_gradients_case(num_sites, width, num_chains, num_steps):
    """The energy is a network with one hidden layer of `width` units and no biases."""
    weights = jax.random.normal(jax.random.key(0), (num_sites, width)) / num_sites**0.5

    def compute_energy(x, weights):
        return -jnp.sqrt(1 + (x @ weights) ** 2).sum()

    def draw_start(key):
        return spins.draw_random_spins(key, (num_sites,))

    kernel = js.gibbs_with_gradients(compute_energy, [-1, 1], weights, num_steps=num_steps // 10)

    def run_jaxsample(key):
        run = js.sample(key, kernel, draw_start, num_chains=num_chains, num_draws=1, thin=10)
        return run.state.position

    def evaluate_position(x):
        """Return `x`, its energy, and the log probability of proposing to flip each site."""
        energy, gradient = jax.value_and_grad(compute_energy)(x, weights)
        return x, energy, jax.nn.log_softmax(gradient * x)

    def run_step(current, keys):
        x, energy, log_forward = current
        site = jax.random.categorical(keys[0], log_forward)
        proposal = _, proposal_energy, log_reverse = evaluate_position(x.at[site].multiply(-1))
        log_ratio = energy - proposal_energy + log_reverse[site] - log_forward[site]
        is_accepted = jnp.log(jax.random.uniform(keys[1])) < log_ratio
        return jax.tree.map(functools.partial(jnp.where, is_accepted), proposal, current), None

    def run_chain(keys):
        return lax.scan(run_step, evaluate_position(draw_start(keys[0, 0])), keys[1:])[0][0]

    def run_plain_jax(key):
        keys = jax.random.split(peers.make_philox_key(key), (num_chains, num_steps + 1, 2))
        return jax.vmap(run_chain)(keys)

    def check_positions(positions):
        """The ratio p(x with one spin flipped) / p(x) has the mean 1 under p."""
        x = np.asarray(positions, float)
        activations = x @ np.asarray(weights)
        flipped = activations[:, None] - 2 * x[:, :32, None] * np.asarray(weights[:32])
        log_ratios = (np.sqrt(1 + flipped**2) - np.sqrt(1 + activations**2)[:, None]).sum(axis=-1)
        return [estimate_mean("flip identity", np.exp(log_ratios).mean(axis=1), 1.0)]

    contenders = [
        *make_eager_and_jit("gibbs_with_gradients", run_jaxsample),
        make_plain_jax(run_plain_jax),
    ]
    sizes = f"{num_chains:,} chains × {num_steps:,} steps"
    title = f"Gibbs with gradients, {num_sites} × {width} network, {sizes}"
    return Case(title, num_chains * num_steps, "step", contenders, check_positions)


CASES = {
    "rbm-epoch": lambda: build_rbm_epoch_case(784, 128, 128, 200),
    "rbm-epoch-small": lambda: build_rbm_epoch_case(64, 16, 10, 2000),
    "boltzmann-step": lambda: build_boltzmann_step_case(2000, 512, 20),
    "boltzmann-step-small": lambda: build_boltzmann_step_case(300, 50, 10),
    "with-gradients": lambda: build_gibbs_with_gradients_case(256, 64, 128, 2000),
}
