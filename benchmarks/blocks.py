"""A user-defined model for each kind of Gibbs block, compared with the update in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxsample as js
from benchmarks import peers
from benchmarks.cases import Case, make_eager_and_jit, make_plain_jax
from jaxsample.experiments import COUPLING, VARIANCE, estimate_mean

BURN_IN = 50


def build_block_case(title, kernel, plain_updates, start, exact_mean, num_chains, num_draws):
    """Return a case that records and checks the mean of the first variable of `start`.

    `plain_updates` maps each variable to a function of (key, position). If it is None, the case
    has no peer.
    """
    checked_name = next(iter(start))

    def record_mean(position):
        return position[checked_name].mean()

    def run_jaxsample(key):
        sizes = {"num_chains": num_chains, "num_draws": num_draws, "burn_in": BURN_IN}
        return js.sample(key, kernel, start, record=record_mean, **sizes).draws

    def run_sweep(position, key):
        block_keys = jax.random.split(key, len(plain_updates))
        for (name, update), block_key in zip(plain_updates.items(), block_keys, strict=True):
            position = position | {name: update(block_key, position)}
        return position, record_mean(position)

    def run_chain(key):
        return lax.scan(run_sweep, start, jax.random.split(key, BURN_IN + num_draws))[1][BURN_IN:]

    def check_mean(draws):
        # With few chains, the means of long batches of a chain are nearly independent.
        batch_means = np.asarray(draws).reshape(max(num_chains, 20), -1).mean(axis=1)
        return [estimate_mean(f"mean of {checked_name}", batch_means, exact_mean)]

    contenders = make_eager_and_jit("js.sample", run_jaxsample)
    if plain_updates:
        contenders.append(make_plain_jax(peers.vmap_over_chains(run_chain, num_chains)))
    title = f"{title}, {num_chains:,} chains × {num_draws:,} draws"
    return Case(title, num_chains * (BURN_IN + num_draws), "sweep", contenders, check_mean)


# The normal-gamma model: x ~ Gamma(3) is the precision of y ~ N(0, 1/x).
# The argument `random` is `js.random` or `jax.random`.
def log_density_x(x, rest, params=None):
    return 2.5 * jnp.log(x) - x * (1 + rest["y"] ** 2 / 2)


def draw_x(random, key, rest, params=None):
    return random.gamma(key, 3.5) / (1 + rest["y"] ** 2 / 2)


def draw_y(random, key, rest, params=None):
    return random.normal(key) / jnp.sqrt(rest["x"])


def make_unconstrained_log_density(position):
    """Return the conditional log density of log x."""
    return lambda log_x: log_density_x(jnp.exp(log_x), position) + log_x


def update_x_by_metropolis(key, position):
    log_density, current = make_unconstrained_log_density(position), jnp.log(position["x"])
    proposal_key, acceptance_key = jax.random.split(key)
    proposal = current + 1.3 * jax.random.normal(proposal_key)
    log_ratio = log_density(proposal) - log_density(current)
    is_accepted = jnp.log(jax.random.uniform(acceptance_key)) < log_ratio
    return jnp.exp(jnp.where(is_accepted, proposal, current))


def update_x_by_slice(key, position, width=2.0):
    log_density, current = make_unconstrained_log_density(position), jnp.log(position["x"])
    threshold_key, offset_key, key = jax.random.split(key, 3)
    log_threshold = log_density(current) - jax.random.exponential(threshold_key)
    left = current - width * jax.random.uniform(offset_key)

    def step_out(end, step):
        return lax.while_loop(
            lambda end: log_density(end) > log_threshold, lambda end: end + step, end
        )

    def shrink_interval(carry):
        key, left, right, *_ = carry
        key, proposal_key = jax.random.split(key)
        proposal = jax.random.uniform(proposal_key, minval=left, maxval=right)
        left = jnp.where(proposal < current, proposal, left)
        right = jnp.where(proposal < current, right, proposal)
        return key, left, right, proposal, log_density(proposal) < log_threshold

    carry = key, step_out(left, -width), step_out(left + width, width), current, True
    return jnp.exp(lax.while_loop(lambda carry: carry[-1], shrink_interval, carry)[3])


def make_normal_gamma_kernel(x_block):
    return js.gibbs({"x": x_block, "y": functools.partial(draw_y, js.random)})


def build_normal_gamma_case(title, kernel, update_x, *sizes):
    plain_updates = update_x and {"x": update_x, "y": functools.partial(draw_y, jax.random)}
    return build_block_case(title, kernel, plain_updates, {"x": 3.0, "y": 0.0}, 3.0, *sizes)


def build_conjugate_case(*sizes):
    kernel = make_normal_gamma_kernel(functools.partial(draw_x, js.random))
    update_x = functools.partial(draw_x, jax.random)
    return build_normal_gamma_case("Gamma block", kernel, update_x, *sizes)


def build_slice_case(*sizes):
    kernel = make_normal_gamma_kernel(js.slice(log_density_x, "positive"))
    return build_normal_gamma_case("Slice block", kernel, update_x_by_slice, *sizes)


def build_metropolis_case(*sizes):
    kernel = make_normal_gamma_kernel(js.metropolis(log_density_x, "positive"))
    return build_normal_gamma_case("Metropolis block", kernel, update_x_by_metropolis, *sizes)


def build_log_concave_case(*sizes):
    kernel = make_normal_gamma_kernel(js.log_concave(log_density_x, "positive"))
    return build_normal_gamma_case("Log-concave block", kernel, None, *sizes)


def build_joint_density_case(*sizes):
    kernel = js.gibbs_from_density(
        lambda position, _: log_density_x(position["x"], position), {"x": "positive", "y": "real"}
    )
    return build_normal_gamma_case("Gibbs from a joint density", kernel, None, *sizes)


def build_truncated_normal_case(*sizes):
    """The bivariate Gaussian, conditioned on x > 0."""

    def make_conditionals(random):
        def draw_positive_x(key, rest, params=None):
            mean = COUPLING * rest["y"]
            return mean + random.truncated_normal(key, -mean, jnp.inf)

        def draw_normal_y(key, rest, params=None):
            return COUPLING * rest["x"] + random.normal(key)

        return {"x": draw_positive_x, "y": draw_normal_y}

    kernel, plain_updates = js.gibbs(make_conditionals(js.random)), make_conditionals(jax.random)
    start, mean = {"x": 1.0, "y": 1.0}, (2 * VARIANCE / np.pi) ** 0.5
    return build_block_case("Truncated normal block", kernel, plain_updates, start, mean, *sizes)


def build_enumeration_case(*sizes):
    """k is uniform on 0, …, 9, and y ~ N(k, 3²)."""

    def energy(k, rest, params=None):
        return (rest["y"] - k) ** 2 / 18

    def draw_normal_y(random, key, rest, params=None):
        return rest["k"] + 3 * random.normal(key)

    kernel = js.gibbs(
        {"k": js.enumeration(energy, range(10)), "y": functools.partial(draw_normal_y, js.random)}
    )
    plain_updates = {
        "k": lambda key, rest: jax.random.categorical(key, -energy(jnp.arange(10), rest)),
        "y": functools.partial(draw_normal_y, jax.random),
    }
    start = {"k": 4, "y": 4.5}
    return build_block_case("Enumeration block", kernel, plain_updates, start, 4.5, *sizes)


def build_collapsed_case(*sizes, num_sites=40, num_colors=5):
    """Pólya's urn."""

    def draw_color(random, key, site, counts, *_):
        return random.categorical(key, jnp.log(counts + 10.0))

    def update_counts(counts, site, value, weight, *_):
        return counts.at[value].add(weight)

    def update_site(counts, key_and_value):
        key, value = key_and_value
        other_counts = update_counts(counts, None, value, -1)
        new_value = draw_color(jax.random, key, None, other_counts)
        return update_counts(other_counts, None, new_value, 1), new_value

    def update_all_sites(key, position):
        counts = jnp.bincount(position["z"], length=num_colors)
        return lax.scan(update_site, counts, (jax.random.split(key, num_sites), position["z"]))[1]

    block = js.site_by_site(
        functools.partial(draw_color, js.random), update_counts, np.zeros(num_colors, int)
    )
    title, kernel = f"Collapsed urn of {num_sites} sites", js.gibbs({"z": block})
    start, mean = {"z": np.arange(num_sites) % num_colors}, (num_colors - 1) / 2
    return build_block_case(title, kernel, {"z": update_all_sites}, start, mean, *sizes)


# Each is a function of (num_chains, num_draws).
BUILDERS = {
    "conjugate": build_conjugate_case,
    "slice": build_slice_case,
    "metropolis": build_metropolis_case,
    "log-concave-block": build_log_concave_case,
    "from-density": build_joint_density_case,
    "truncated-block": build_truncated_normal_case,
    "enumeration": build_enumeration_case,
    "collapsed": build_collapsed_case,
}
CASES = {name: functools.partial(build, 1024, 200) for name, build in BUILDERS.items()}
