"""The variates of `js.random`, and adaptive rejection sampling."""

import functools

import jax
import numpy as np
from scipy import stats
from scipy.special import digamma
from scipy.stats.sampling import TransformedDensityRejection

import jaxsample as js
from benchmarks.cases import (
    Case,
    Contender,
    jit_with_options,
    make_eager_and_jit,
    make_host_peer,
    make_plain_jax,
)
from benchmarks.peers import make_numpy_generator
from benchmarks.results import Role
from jaxsample.experiments import estimate_mean

DRAW_COUNT = 1_000_000
VMAP_BATCH_SIZE = 10_000
PEER_WORK_FRACTIONS = {"NumPy": 1.0, "SciPy": 0.1, "polyagamma": 0.1}
LOGITS = np.linspace(-2, 2, 10, dtype=np.float32)
PROBABILITIES = np.exp(LOGITS, dtype=float) / np.exp(LOGITS, dtype=float).sum()
MATRIX = np.array([[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]], np.float32)
VECTOR = np.array([0.5, 2, 4], np.float32)


def draw_parameters(size, low, high, seed=0):
    """Return a uniformly distributed parameter for each of `size` draws."""
    return np.random.default_rng(seed).uniform(low, high, size).astype(np.float32)


def build_variate_case(name, arguments, peer, moment, order, size):
    """Return the case of `js.random.<name>(key, *arguments, shape=(size,))`.

    Args:
        name: The function of `js.random`.
        arguments: Its parameters. One with shape `(size,)` has a value for each draw.
        peer: The name of a library, and its function of (generator, size, *arguments).
        moment: The exact raw moment of a draw's first element, or an array of one for each draw.
        order: The order of that moment.
        size: The number of draws.
    """
    arguments = [np.float32(argument) for argument in arguments]
    device_arguments = jax.device_put(tuple(arguments))
    sample = getattr(js.random, name)
    batch_size = min(size, VMAP_BATCH_SIZE)
    peer_name, draw_with_peer = peer
    peer_size = round(size * PEER_WORK_FRACTIONS[peer_name])

    def is_per_draw(argument):
        return np.shape(argument) == (size,)

    def run_jaxsample(key, *arguments):
        return sample(key, *arguments, shape=(size,))

    def run_vmapped(key, *arguments):
        batched = [x.reshape(batch_size, -1) if is_per_draw(x) else x for x in arguments]
        in_axes = (0, *(0 if is_per_draw(x) else None for x in arguments))
        sample_element = functools.partial(sample, shape=(size // batch_size,))
        return jax.vmap(sample_element, in_axes)(jax.random.split(key, batch_size), *batched)

    peer_arguments = [x[:peer_size] if is_per_draw(x) else x for x in arguments]

    def run_peer(seed):
        return draw_with_peer(make_numpy_generator(seed), peer_size, *peer_arguments)

    def check_moment(draws):
        event_size = jax.eval_shape(run_jaxsample, jax.random.key(0), *arguments).size // size
        values = np.asarray(draws.reshape(-1, event_size)[:DRAW_COUNT, 0], float)
        return [estimate_mean("moment", values**order - np.ravel(moment)[: len(values)], 0.0)]

    contenders = [
        *make_eager_and_jit("js.random", run_jaxsample, arguments=device_arguments),
        Contender(
            "js.random", jit_with_options(run_vmapped), Role.VMAP, arguments=device_arguments
        ),
        make_host_peer(
            peer_name, run_peer, requirement=peer_name.lower(), work_fraction=peer_size / size
        ),
    ]
    if hasattr(jax.random, name):
        run_plain_jax = functools.partial(getattr(jax.random, name), shape=(size,))
        contenders.append(make_plain_jax(run_plain_jax, "jax.random", arguments=device_arguments))
    labels = ("per draw" if is_per_draw(x) else "…" if x.ndim else f"{x:g}" for x in arguments)
    title = f"{name}({', '.join(labels)}), {size:,} draws"
    return Case(title, size, "draw", contenders, check_moment)


def wrap_numpy_method(method, **options):
    return "NumPy", lambda rng, size, *x: getattr(rng, method)(*x, size=size, **options)


def wrap_float32_method(method):
    return wrap_numpy_method(method, dtype=np.float32)


def wrap_numpy_gamma(transform):
    return "NumPy", lambda rng, size, a: transform(rng.standard_gamma(a, size, np.float32))


def wrap_scipy_distribution(distribution):
    return "SciPy", lambda rng, size, *x: distribution.rvs(*x, size=size, random_state=rng)


def build_polya_gamma_case(size, max_b):
    b = draw_parameters(size, 0.1, max_b, seed=1) if max_b > 1 else 1
    z = draw_parameters(size, -4, 4)

    def draw_with_polyagamma(rng, size, b, z):
        from polyagamma import random_polyagamma

        return random_polyagamma(b, z, size=size, random_state=rng)

    peer, mean = ("polyagamma", draw_with_polyagamma), b * np.tanh(z / 2) / (2 * z)
    return build_variate_case("polya_gamma", (b, z), peer, mean, 1, size)


def build_truncated_normal_case(size):
    lower = draw_parameters(size, -3, 2)
    upper = lower + draw_parameters(size, 0.1, 3, seed=1)
    checked_bounds = lower[:DRAW_COUNT], upper[:DRAW_COUNT]
    densities, probabilities = stats.norm.pdf(checked_bounds), stats.norm.cdf(checked_bounds)
    mean = (densities[0] - densities[1]) / (probabilities[1] - probabilities[0])
    peer = wrap_scipy_distribution(stats.truncnorm)
    return build_variate_case("truncated_normal", (lower, upper), peer, mean, 1, size)


def build_normal_from_precision_case(size):
    def draw_with_numpy(rng, size, precision, linear):
        inverse_factor = np.linalg.inv(np.linalg.cholesky(precision))
        noise = rng.standard_normal((size, 3), np.float32)
        return (noise + inverse_factor @ linear) @ inverse_factor

    peer, mean = ("NumPy", draw_with_numpy), np.linalg.solve(MATRIX, VECTOR)[0]
    return build_variate_case("normal_from_precision", (MATRIX, VECTOR), peer, mean, 1, size)


def build_log_concave_case(size):
    """Gamma(3), with each sampler's setup time included."""

    class GammaDensity:
        def pdf(self, x):
            return x * x * np.exp(-x)

        def dpdf(self, x):
            return (2 - x) * x * np.exp(-x)

    def log_target(x):
        return 2 * jax.numpy.log(x) - x

    def run_scipy(seed):
        options = {"domain": (0, 200), "mode": 2.0, "random_state": make_numpy_generator(seed)}
        return TransformedDensityRejection(GammaDensity(), **options).rvs(size)

    def run_jaxsample(key):
        return js.rejection.adaptive(key, log_target, size, support="positive").draws

    def check_moment(draws):
        squares = np.square(np.asarray(draws[:DRAW_COUNT], float))
        return [estimate_mean("mean square", squares, 12.0)]

    contenders = [
        *make_eager_and_jit("rejection.adaptive", run_jaxsample),
        make_host_peer("SciPy TDR", run_scipy),
    ]
    return Case(f"Log-concave density, {size:,} draws", size, "draw", contenders, check_moment)


def defer_case(name, arguments, peer, moment, order=2, size_divisor=1):
    """Return a function of the size. `size_divisor` reduces it for a multivariate draw."""
    return lambda size: build_variate_case(
        name, arguments, peer, moment, order, size // size_divisor
    )


def defer_per_draw_case(name, peer, low, high):
    """Return a function of the size, for a variate whose one parameter is its mean."""

    def build_case(size):
        means = draw_parameters(size, low, high)
        return build_variate_case(name, (means,), peer, means, 1, size)

    return build_case


_BERNOULLI_PEER = "NumPy", lambda rng, size, p: rng.random(size, np.float32) < p
_BINOMIAL_PEER = "NumPy", lambda rng, size, n, p: rng.binomial(int(n), p, size)
_CATEGORICAL_PEER = "NumPy", lambda rng, size, _: rng.choice(len(LOGITS), size, p=PROBABILITIES)
_CHISQUARE_PEER = "NumPy", lambda rng, size, df: 2 * rng.standard_gamma(df / 2, size, np.float32)
_WALD_PEER = "NumPy", lambda rng, size, mean: rng.wald(mean, 1, size)

# Each is a function of the number of draws.
BUILDERS = {
    "uniform": defer_case("uniform", (), wrap_float32_method("random"), 1 / 3),
    "normal": defer_case("normal", (), wrap_float32_method("standard_normal"), 1.0),
    "exponential": defer_case("exponential", (), wrap_float32_method("standard_exponential"), 2.0),
    "bernoulli": defer_case("bernoulli", (0.3,), _BERNOULLI_PEER, 0.3),
    "categorical": defer_case(
        "categorical", (LOGITS,), _CATEGORICAL_PEER, PROBABILITIES @ np.arange(len(LOGITS)) ** 2
    ),
    "gamma": defer_case("gamma", (2.5,), wrap_float32_method("standard_gamma"), 8.75),
    "gamma_each": defer_per_draw_case("gamma", wrap_float32_method("standard_gamma"), 0.1, 5),
    "loggamma": defer_case("loggamma", (2.5,), wrap_numpy_gamma(np.log), digamma(2.5), order=1),
    "inverse_gamma": defer_case(
        "inverse_gamma", (3.5,), wrap_numpy_gamma(np.reciprocal), 0.4, order=1
    ),
    "chisquare": defer_case("chisquare", (5,), _CHISQUARE_PEER, 35.0),
    "t": defer_case("t", (6,), wrap_numpy_method("standard_t"), 1.5),
    "beta": defer_case("beta", (2, 3), wrap_numpy_method("beta"), 0.2),
    "dirichlet": defer_case(
        "dirichlet", (VECTOR,), wrap_numpy_method("dirichlet"), 1 / 13, order=1, size_divisor=5
    ),
    "poisson": defer_case("poisson", (3,), wrap_numpy_method("poisson"), 12.0),
    "poisson_large": defer_case("poisson", (100,), wrap_numpy_method("poisson"), 10_100.0),
    "poisson_each": defer_per_draw_case("poisson", wrap_numpy_method("poisson"), 0, 30),
    "binomial": defer_case("binomial", (10, 0.3), _BINOMIAL_PEER, 11.1),
    "binomial_large": defer_case("binomial", (1000, 0.3), _BINOMIAL_PEER, 90_210.0),
    "truncated_normal": build_truncated_normal_case,
    "wald": defer_case("wald", (2,), _WALD_PEER, 2.0, order=1),
    "wishart": defer_case(
        "wishart", (8, MATRIX), wrap_scipy_distribution(stats.wishart), 16.0, 1, size_divisor=10
    ),
    "inverse_wishart": defer_case(
        "inverse_wishart",
        (8, MATRIX),
        wrap_scipy_distribution(stats.invwishart),
        0.5,
        order=1,
        size_divisor=10,
    ),
    "normal_from_precision": build_normal_from_precision_case,
    "polya_gamma": functools.partial(build_polya_gamma_case, max_b=1),
    "polya_gamma_each": functools.partial(build_polya_gamma_case, max_b=40),
    "log_concave": build_log_concave_case,
}
CASES = {name: functools.partial(build, DRAW_COUNT) for name, build in BUILDERS.items()}
CASES["log_concave_small"] = lambda: build_log_concave_case(10_000)
