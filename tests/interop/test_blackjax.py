"""`js.from_blackjax` accepts only algorithms that sample the target distribution."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blackjax.mcmc import integrators, random_walk
from scipy import stats

import jaxsample as js
from jaxsample.interop.blackjax import ALGORITHMS, INTEGRATORS
from tests.gibbs_sampling.helpers import apply_first_block, run_sweeps
from tests.helpers import KEY, assert_ks_test_passes, assert_mean

HMC = {"num_integration_steps": 3}
SETTINGS = {
    "additive_step_random_walk": {"random_step": random_walk.normal(1.5 * jnp.ones(2))},
    "hmc": HMC,
    "multinomial_hmc": HMC,
    "normal_random_walk": {"sigma": 1.5 * jnp.ones(2)},
    "nuts": {"max_num_doublings": 3},
    "rmh": {"proposal_generator": lambda key, x: x + 1.5 * jax.random.normal(key, x.shape)},
}
# The length of burn-in and of sampling, for algorithms that mix in fewer than 40 expensive sweeps.
SWEEP_COUNTS = {"coordinate_slice": 4, "slice_sampling": 12, "hmc": 20, "nuts": 20}
CASES = {name: (name, SETTINGS.get(name, {})) for name in (*ALGORITHMS, "normal_random_walk")} | {
    name: ("hmc", HMC | {"integrator": getattr(integrators, name)})
    for name in INTEGRATORS
    if name != "velocity_verlet"  # The default.
}


def compute_log_density(x, rest, params):
    """x[0] is N(2, 1), and x[1] is Gamma(3)."""
    return -((x[0] - 2) ** 2) / 2 + 2 * jnp.log(x[1]) - x[1]


def compute_funnel_log_density(x, rest, params):
    return -(x[0] ** 2) / 18 - x[0] / 2 - x[1] ** 2 * jnp.exp(-x[0]) / 2


def compute_masked_log_density(x, rest, params):
    data = jnp.array([1, jnp.nan])
    return jnp.where(jnp.isnan(data), 0, -((data - x) ** 2)).sum()


def compute_joint_log_density(value, rest, scales):
    """x / scales[0] and y are standard normal with correlation 0.8. z is N(0.03, scales[1]²)."""
    x, z = value
    log_density = -(((x / scales[0] - 0.8 * rest["y"]) / 0.6) ** 2) / 2
    return log_density - (((z - 0.03) / scales[1]) ** 2).sum() / 2


def draw_y(key, rest, scales):
    return 0.8 * rest["x"] / scales[0] + 0.6 * js.random.normal(key)


@pytest.mark.parametrize(
    "algorithm",
    [
        blackjax.elliptical_slice,
        blackjax.ghmc,
        blackjax.irmh,
        blackjax.mclmc,
        blackjax.mgrad_gaussian,
        blackjax.rmhmc,
        lambda log_density, step_size: blackjax.mala(log_density, step_size),
    ],
)
def test_unsupported_algorithm_raises(algorithm):
    with pytest.raises(TypeError, match=r"must be one of BlackJAX's.*nuts.*js\.transition"):
        js.from_blackjax(algorithm, compute_log_density)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        (HMC | {"integrator": integrators.isokinetic_mclachlan}, TypeError, "integrator must be"),
        (HMC | {"inverse_mass_matrix": lambda x: x**2}, TypeError, "inverse_mass_matrix must be"),
        (HMC | {"target_acceptance": 80}, ValueError, "between 0 and 1, but got 80"),
        ({}, TypeError, "num_integration_steps"),
    ],
)
def test_invalid_settings_raise(settings, error, message):
    with pytest.raises(error, match=message):
        js.from_blackjax(blackjax.hmc, compute_log_density, **settings)


@pytest.mark.parametrize(
    ("start", "message"),
    [(0.0, "outside its support"), (1.0, "gradient of its log density is NaN")],
)
def test_invalid_start_or_gradient_fails(start, message):
    block = js.from_blackjax(blackjax.mala, compute_masked_log_density, "positive")
    with pytest.raises(js.SamplingError, match=message):
        apply_first_block(js.gibbs({"x": block}), {"x": start}, chain_count=1)


@pytest.mark.slow
def test_explicit_step_size_disables_adaptation():
    block = js.from_blackjax(blackjax.mala, lambda x, *_: -(x**2) / 2, step_size=1e-6)
    x = run_sweeps(js.gibbs({"x": block}), {"x": 5.0}, burn_in=60, chain_count=4)["x"]
    assert 0 < abs(x - 5).max() < 0.1


@pytest.mark.slow
def test_divergences_are_counted_after_burn_in_and_reported():
    def sample_funnel(step_size, start):
        block = js.from_blackjax(
            blackjax.hmc, compute_funnel_log_density, step_size=step_size, **HMC
        )
        return js.sample(KEY, js.gibbs({"x": block}), start, num_chains=64, num_draws=20)

    start = {"x": [-3.0, 0.1]}
    run = sample_funnel(1.0, start)
    counts, summary = np.asarray(run.stats.divergences["x"]), run.summary()
    assert 0 < counts.max() <= 20
    assert f"The block 'x' had {counts.sum()} divergent transitions" in str(summary)
    assert not summary.converged
    np.testing.assert_array_equal(run.to_arviz().sample_stats["divergences_x"].values[:, 0], counts)
    assert not sample_funnel(1e-3, start).stats.get_problems()

    # A continued run adds to the counts, and a burn-in update resets them.
    continued = np.asarray(sample_funnel(1.0, run.state).stats.divergences["x"])
    assert (continued >= counts).all()
    assert continued.sum() > counts.sum()
    block = js.from_blackjax(blackjax.hmc, compute_funnel_log_density, step_size=1.0, **HMC)
    kernel = js.gibbs({"x": block}).warming_up()
    update = jax.jit(jax.vmap(lambda x, tuning: kernel.update_block(0, KEY, x, tuning).tuning))
    assert not np.any(update(run.state.position, run.state.tuning[0]).divergence_count)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("name", "settings"), CASES.values(), ids=CASES)
def test_supported_algorithm_samples_the_target(name, settings):
    support = np.array([-np.inf, 0]), np.inf
    block = js.from_blackjax(getattr(blackjax, name), compute_log_density, support, **settings)
    kernel, count = js.gibbs({"x": block}), SWEEP_COUNTS.get(name, 40)
    x = run_sweeps(kernel, {"x": [0.0, 1.0]}, count, count, chain_count=4000)["x"]
    assert_ks_test_passes(x[:, 0], stats.norm(2).cdf)
    assert_ks_test_passes(x[:, 1], stats.gamma(3).cdf)
    assert_mean((x - np.array([2, 3])) ** 2, [1, 3])


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("bound", "x_scale", "z_scale", "burn_in"), [(50.0, 1.0, 5.0, 100), (1e6, 1e-8, 0.01, 600)]
)
def test_joint_block_with_supports_and_a_changing_conditional(bound, x_scale, z_scale, burn_in):
    """A log density that was cached before y changed would bias the variance of x.

    In the second case the support of z is far wider than its density. `x_scale` keeps the scale of
    x comparable to the unconstrained scale of z.
    """
    support = {"z": ([-bound, -bound, -np.inf], [bound, np.inf, bound])}
    block = js.from_blackjax(blackjax.mala, compute_joint_log_density, support)
    kernel = js.gibbs({("x", "z"): block, "y": draw_y}, (x_scale, z_scale))
    draws = run_sweeps(kernel, {"x": 0.0, "z": np.zeros(3), "y": 0.0}, burn_in, 100)
    x, y = draws["x"] / x_scale, draws["y"]
    assert_mean(np.c_[x, x * x, x * y], [0, 1, 0.8])
    assert_ks_test_passes(draws["z"], stats.norm(0.03, z_scale).cdf)


@pytest.mark.slow
@pytest.mark.optimized
def test_nuts_adapts_to_each_scale_during_burn_in_only():
    scales = np.array([1e-3, 1, 1e3], np.float32)
    block = js.from_blackjax(
        blackjax.nuts, lambda x, _, s: -((x / s) ** 2).sum() / 2, max_num_doublings=5
    )
    options = {"num_chains": 16, "num_draws": 500, "burn_in": 2000}
    run = js.sample(KEY, js.gibbs({"x": block}, scales), {"x": np.zeros(3)}, **options)
    x = np.asarray(run.draws["x"])
    assert np.all(run.state.tuning[0].step_size_state.update_count == 2000)
    assert (stats.pearsonr(x[:, :-1], x[:, 1:], axis=1).statistic.mean(axis=0) < 0.25).all()
    assert_mean(((x / scales) ** 2).mean(axis=1), 1)
