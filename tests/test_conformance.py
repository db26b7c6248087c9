"""The contract of every kernel. To test a new kernel, add a line to `KERNELS`.

Each kernel compiles three programs. Properties that depend on the driver, and not on the kernel,
are tested on one kernel of each state layout.
"""

import dataclasses
import functools
import operator

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxsample as js
from jaxsample.core.validation import as_arrays
from jaxsample.sampling.program import SamplingProgram
from tests.helpers import (
    KEY,
    START,
    assert_trees_close,
    assert_trees_equal,
    make_bivariate_kernel,
    make_random_precision,
)


def make_gaussian_case(size, blocks=None):
    return lambda a: (
        js.Gaussian.from_precision(a, a * make_random_precision(size)).gibbs(blocks),
        None,
    )


def chain_energy(spins, coupling):
    return -coupling * spins[1:] @ spins[:-1]


def label_energy(label, rest, a):
    return 0.5 * (rest["x"] - a * label) ** 2


def update_autoregression(key, x, rest, a):
    return 0.6 * (x - a * rest["label"]) + a * rest["label"] + 0.8 * js.random.normal(key)


def make_model_case(build):
    return lambda a: (build(a).gibbs(), None)


def spins_given_rest(rest, a):
    return js.Ising.lattice((3, 4), a).gibbs(beta=rest["beta"])


def beta_given_rest(key, rest, a):
    return js.random.uniform(key) * a


def rates_given_rest(key, rest, a):
    return js.random.gamma(key, rest["shape"] + jnp.arange(3)) / a


def shape_log_density(shape, rest, a):
    return shape * (jnp.log(a * rest["rates"]).sum() - 1) - 3 * jax.lax.lgamma(shape)


def sample_variates(key, rest, a):
    first, second, third = jax.random.split(key, 3)
    count = js.random.poisson(first, 15 * a * rest["shape"])
    return js.random.polya_gamma(second, count + a, a) + js.random.beta(third, a, 2)


def make_hierarchical_case(**blocks):
    start = {"rates": np.ones(3), "shape": 1} | dict.fromkeys(blocks, 1)
    return lambda a: (js.gibbs({"rates": rates_given_rest, **blocks}, a), start)


def make_truncated_case(a):
    gaussian = js.Gaussian.from_precision(0, make_random_precision(3))
    return gaussian.truncated(upper=a, matrix=[[1, -1, 0], [0, 1, -1]]).gibbs(), [0, 1, 2]


def make_annealing_path(a):
    return Partial(make_path_kernel, a), Partial(path_joint_log_density, a)


def path_log_density(x, rest, precision):
    return -0.5 * precision * x**2


def make_path_kernel(a, beta):
    return js.gibbs({"x": js.metropolis(path_log_density)}, a * beta)


def path_joint_log_density(a, position, beta):
    return path_log_density(position["x"], None, a * beta)


KERNEL_BLOCKS = {"beta": beta_given_rest, "spins": js.sweep(spins_given_rest)}
MIXED_BLOCKS = {
    "label": js.enumeration(label_energy, range(3)),
    "x": js.transition(update_autoregression),
}

# Each maps one parameter to a kernel and a start.
KERNELS = {
    "conditionals": lambda a: (make_bivariate_kernel(a), START),
    "random scan": lambda a: (make_bivariate_kernel(a, scan="random"), START),
    "mixed blocks": lambda a: (js.gibbs(MIXED_BLOCKS, a), {"label": 0, "x": 0}),
    "energy": lambda a: (js.gibbs_from_energy(chain_energy, [-1, 1], a), [1] * 5),
    "small Gaussian": make_gaussian_case(3),
    "blocked Gaussian": make_gaussian_case(6, [[5, 0], [1, 2, 4], [3]]),
    "large Gaussian": make_gaussian_case(130),
    "packed Ising": make_model_case(lambda a: js.Ising.lattice((4, 4), a, beta=0.5)),
    "real Ising": make_model_case(lambda a: js.Ising.lattice(5, a * np.sqrt(np.arange(1, 6)) / 2)),
    "dense Ising": make_model_case(lambda a: js.Ising.from_matrix(a * make_random_precision(9))),
    "Potts": make_model_case(lambda a: js.Potts.lattice((3, 3), 3, a)),
    "MRF": make_model_case(lambda a: js.MRF.lattice(4, a * make_random_precision(3))),
    "Gaussian field": make_model_case(lambda a: js.GaussianField.lattice(5, a, site_precision=1)),
    "RBM": make_model_case(lambda a: js.RBM.from_weights(a * make_random_precision(4)[:3])),
    "truncated Gaussian": make_truncated_case,
    "slice": make_hierarchical_case(shape=js.slice(shape_log_density, "positive")),
    "Metropolis and variates": make_hierarchical_case(
        shape=js.metropolis(shape_log_density, "positive"), y=sample_variates
    ),
    "log-concave": make_hierarchical_case(shape=js.log_concave(shape_log_density, "positive")),
    "with gradients": lambda a: (js.gibbs_with_gradients(chain_energy, [-1, 1], a), [1] * 5),
    "tempered Ising": lambda a: (js.tempering(js.Ising.lattice((4, 4), a), num_replicas=3), None),
    "tempered path": lambda a: (js.tempering(*make_annealing_path(a), num_replicas=3), {"x": 0}),
    "kernel block": lambda a: (
        js.gibbs(KERNEL_BLOCKS, a),
        {"beta": 0.1, "spins": np.ones((3, 4), int)},
    ),
}


# Their draws are floats, so a difference in rounding between two programs is visible.
CONTINUOUS_KERNELS = {
    "conditionals",
    "mixed blocks",
    "small Gaussian",
    "blocked Gaussian",
    "large Gaussian",
    "Gaussian field",
    "truncated Gaussian",
    "slice",
    "Metropolis and variates",
    "log-concave",
    "tempered path",
}
FAST_KERNELS = {"conditionals"}
CHAIN_COUNT, DRAW_COUNT = 13, 12


def make_parameter(name):
    marks = [] if name in FAST_KERNELS else [pytest.mark.slow]
    return pytest.param(name, marks=marks + [pytest.mark.optimized] * (name in CONTINUOUS_KERNELS))


def run_kernel(name, key=KEY, parameter=0.5, start=None, **options):
    kernel, default_start = KERNELS[name](parameter)
    options = {"num_chains": CHAIN_COUNT, "num_draws": DRAW_COUNT} | options
    return js.sample(key, kernel, start or default_start, **options)


def get_tolerance(name):
    # A hull's shape, and so its draw, amplifies the rounding of a gradient near the mode.
    return 1e-2 if name == "log-concave" else 1e-4


@functools.cache
def make_initial_state(name):
    """Return a start with the structure of `run.state`, so that continuing compiles nothing."""
    kernel, start = KERNELS[name](0.5)

    @jax.jit
    def initialize(kernel):
        def get_position(key):
            return kernel.random_start(key) if start is None else as_arrays(start, "start")

        state = kernel.init(jax.vmap(get_position)(jax.random.split(KEY, CHAIN_COUNT)))
        return dataclasses.replace(
            js.per_chain(kernel.position(state)), tuning=kernel.tuning(state)
        )

    return initialize(kernel)


# The module scope groups the tests by kernel, so that they share its programs.
@pytest.fixture(params=[make_parameter(name) for name in KERNELS], scope="module")
def name(request):
    return request.param


@pytest.fixture
def run(name):
    return functools.partial(run_kernel, name, start=make_initial_state(name))


def test_draws_depend_only_on_the_key(run):
    draws = jax.device_get(run().draws)
    assert_trees_equal(jax.device_get(run(jax.random.PRNGKey(0)).draws), draws)
    other_draws = jax.device_get(run(jax.random.key(1)).draws)
    for leaf, other_leaf in zip(*map(jax.tree.leaves, (draws, other_draws)), strict=True):
        assert leaf.shape[:2] == (CHAIN_COUNT, DRAW_COUNT)
        assert leaf.dtype in (np.float32, np.int32)
        assert (leaf != other_leaf).any()
        assert (leaf[0] != leaf[1]).any()


def test_continuing_one_sweep_at_a_time_is_bitwise_equal(run):
    expected, segments = run(), [run(num_draws=1)]
    for _ in range(DRAW_COUNT - 1):
        segments.append(run(start=segments[-1].state, num_draws=1))
    draws = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *(x.draws for x in segments))
    assert_trees_equal(draws, jax.device_get(expected.draws))
    assert_trees_equal(segments[-1].state, expected.state)


def test_new_parameters_do_not_recompile(run, caplog):
    other_key = jax.random.key(1)
    run(parameter=0.5)
    with jax.log_compiles():
        run(other_key, parameter=0.6)
        assert not caplog.records
        jax.jit(lambda: 0)()
        assert caplog.records


def test_jit_of_vmap_matches_eager_and_fills_nan_parameter_with_sentinel(name, run):
    keys, parameters = jax.random.split(KEY, 3), [0.5, 0.7, np.nan]
    batched = jax.device_get(jax.jit(jax.vmap(run))(keys, np.float32(parameters)))
    assert batched.ok.tolist() == [True, True, False]
    for index in 0, 1:
        expected = run(keys[index], parameters[index])
        actual = jax.tree.map(operator.itemgetter(index), batched)
        assert_trees_close(actual, expected, get_tolerance(name))
    for leaf in jax.tree.leaves(batched.draws):
        assert (np.isnan(leaf[2]) | (leaf[2] == np.iinfo(np.int32).min)).all()


def test_lowers_for_accelerators(name):
    traced = jax.jit(functools.partial(run_kernel, name)).trace(KEY, 0.5)
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "stablehlo.while" in text
    assert "callback" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)


def test_no_float32_draws_with_x64(name, float64):
    draws = jax.eval_shape(lambda: run_kernel(name).draws)
    assert all(leaf.dtype != np.float32 for leaf in jax.tree.leaves(draws))


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("kernel_name", ["conditionals", "blocked Gaussian"])
def test_burn_in_and_thinning_are_bitwise_equal(kernel_name):
    expected = run_kernel(kernel_name)
    actual = run_kernel(kernel_name, num_draws=3, burn_in=3, thin=3)
    assert_trees_equal(actual.draws, jax.tree.map(lambda x: x[:, 5::3], expected.draws))
    assert_trees_equal(actual.state, expected.state)


@pytest.mark.slow
@pytest.mark.parametrize("kernel_name", ["conditionals", "Potts"])
def test_new_parameters_under_jit_do_not_retrace(kernel_name, monkeypatch):
    chex.clear_trace_counter()
    counted = chex.assert_max_traces(SamplingProgram.complete_run, n=1)
    monkeypatch.setattr(SamplingProgram, "complete_run", counted)
    for parameter in 0.5, 0.7:  # Each call has a new outer trace, so only our cache can hit.
        jax.eval_shape(functools.partial(run_kernel, kernel_name, num_draws=7), KEY, parameter)
    with pytest.raises(AssertionError, match="is traced > 1 times"):
        jax.eval_shape(functools.partial(run_kernel, kernel_name, num_draws=8), KEY, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel_name", ["random scan", "real Ising", "RBM", "tempered Ising", "kernel block"]
)
def test_four_devices_in_chunks_match_one_device(kernel_name, mesh):
    assert_trees_close(run_kernel(kernel_name, mesh=mesh, progress=True), run_kernel(kernel_name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel_name", ["small Gaussian", "Gaussian field", "truncated Gaussian", "slice"]
)
def test_draws_have_float64_precision_with_x64(kernel_name, float64):
    for leaf in jax.tree.leaves(jax.device_get(run_kernel(kernel_name).draws)):
        assert (leaf != leaf.astype(np.float32)).any()


@pytest.mark.slow
@pytest.mark.parametrize("kernel_name", ["dense Ising", "RBM"])
def test_draws_do_not_depend_on_chain_count(kernel_name):
    few, many = (run_kernel(kernel_name, num_chains=count, num_draws=30).draws for count in (3, 37))
    assert_trees_close(few, jax.tree.map(lambda draws: draws[:3], many))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel_name", ["packed Ising", "real Ising", "Potts", "Gaussian field", "slice"]
)
def test_accelerator_code_path_gives_the_same_draws(kernel_name, as_accelerator):
    expected = run_kernel(kernel_name, num_chains=37, num_draws=3).draws
    as_accelerator()
    assert_trees_close(run_kernel(kernel_name, num_chains=37, num_draws=3).draws, expected)
