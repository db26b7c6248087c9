"""`Run.to_arviz`, and jaxsample's samplers inside a NumPyro model."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
lazy import arviz
lazy import matplotlib.pyplot as plt
lazy from numpyro.infer import MCMC, NUTS, HMCGibbs

import jaxsample as js
from tests.helpers import KEY, assert_mean, enumerate_states

pytestmark = pytest.mark.slow


def sample_theta(key, rest, params):
    return rest["mu"] + js.random.normal(key, (3,))


def compute_mu_log_density(mu, rest, params):
    return -0.5 * (mu**2 + ((rest["theta"] - mu) ** 2).sum())


@pytest.fixture(scope="module")
def run():
    kernel = js.gibbs({"theta": sample_theta, "mu": js.slice(compute_mu_log_density)})
    start = {"theta": np.zeros(3), "mu": 0}
    return js.sample(KEY, kernel, start, num_draws=210, burn_in=100, thin=3).discard(10)


def test_arviz_names_dimensions_and_sample_stats(run):
    data = run.to_arviz(dims={"theta": ["school"]}, coords={"school": list("abc")})
    assert data.posterior["theta"].dims == ("chain", "draw", "school")
    assert (data.posterior["theta"].sel(school="b").values == run.draws["theta"][..., 1]).all()
    assert data.sample_stats["sweep"].values[0, [0, -1]].tolist() == [133, 730]
    assert (data.sample_stats["step_size_mu"].values[:, 7] == run.stats.step_sizes["mu"]).all()


@pytest.mark.filterwarnings("ignore:::matplotlib")
def test_arviz_plots_and_summary(run):
    plt.switch_backend("agg")
    data = run.to_arviz()
    table = arviz.summary(data, round_to="none")
    for name, row in run.summary().items():
        assert table.loc[name, "ess_bulk"] == pytest.approx(row.ess_bulk, rel=1e-3)
    for plot in (arviz.plot_trace, arviz.plot_rank):
        plot(data)
        assert sum(axes.has_data() for axes in plt.gcf().axes) >= 4
        plt.close("all")


def test_many_short_tempered_chains_with_a_recorded_statistic():
    ising = js.Ising.lattice((2, 3))
    record = {"spins": lambda s: {"all": s}, "energy": ising.energy, "ladder": jnp.sum}
    kernel = js.tempering(ising, num_replicas=4)
    run = js.sample(KEY, kernel, num_chains=9, num_draws=2, record=record, store="host")
    data = run.to_arviz(stats="energy")
    assert set(data.posterior.data_vars) == {"spins.all", "ladder"}
    assert data.sample_stats["sampler_ladder"].shape == (9, 2, 4)
    assert data.posterior["spins.all"].shape == (9, 2, 2, 3)
    assert data.sample_stats["swap_rate"].dims == ("chain", "draw", "replica_pair")
    assert (data.sample_stats["energy"].values == run.draws["energy"]).all()


def test_unknown_variable_and_missing_arviz_raise(run, monkeypatch):
    with pytest.raises(ValueError, match="no variable 'thetas'"):
        run.to_arviz(dims={"thetas": ["school"]})
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "jaxsample\[arviz\]"'):
        run.to_arviz()


def test_sweep_and_variate_inside_numpyro_hmc_gibbs():
    """Compare with quadrature: spins and a precision from jaxsample, and an offset from NUTS."""
    prior, y = js.Ising.lattice(3, 0.5), np.array([1.2, -0.3, 0.8])

    def model():
        spins = numpyro.sample("spins", dist.Normal().expand([3]).mask(False))
        precision = numpyro.sample("precision", dist.Gamma(3.0, 2.0))
        offset = numpyro.sample("offset", dist.Normal())
        numpyro.sample("y", dist.Normal(spins + offset, precision**-0.5), obs=y)

    def gibbs_fn(rng_key, gibbs_sites, hmc_sites):
        first, second = jax.random.split(rng_key)
        residuals = y - hmc_sites["offset"]
        kernel = prior.with_params({"fields": gibbs_sites["precision"] * residuals}).gibbs()
        start = jnp.where(gibbs_sites["spins"] > 0, 1, -1)
        spins = js.sample(first, kernel, start, num_chains=1, num_draws=1).draws[0, 0]
        rate = 2 + ((residuals - spins) ** 2).sum() / 2
        return {"spins": spins.astype(float), "precision": js.random.gamma(second, 4.5) / rate}

    kernel = HMCGibbs(NUTS(model), gibbs_fn, ["spins", "precision"])
    mcmc = MCMC(kernel, num_warmup=200, num_samples=20_000, progress_bar=False)
    mcmc.run(KEY)

    states, offsets = enumerate_states([-1, 1], 3), np.linspace(-5, 5, 501)[:, None]
    rates = 2 + ((y - states - offsets[..., None]) ** 2).sum(axis=-1) / 2
    weights = special.softmax(
        stats.norm.logpdf(offsets) - np.asarray(prior.energy(states)) - 4.5 * np.log(rates)
    )
    expected = {"offset": (weights * offsets).sum(), "precision": (weights * 4.5 / rates).sum()}
    for name, mean in (expected | {"spins": weights.sum(axis=0) @ states}).items():
        draws = np.asarray(mcmc.get_samples()[name])
        assert_mean(draws.reshape(40, 500, *draws.shape[1:]).mean(axis=1), mean)
