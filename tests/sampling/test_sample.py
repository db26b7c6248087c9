"""The arguments of `js.sample`, its result, and its use under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from tests.helpers import (
    KEY,
    START,
    assert_ks_test_passes,
    assert_trees_close,
    assert_trees_equal,
    make_bivariate_kernel,
)
from tests.sampling.checksum_kernel import ChecksumKernel, sample_checksums


@pytest.fixture(scope="module")
def run():
    return sample_checksums(num_draws=5, thin=10)


def add_noise(key, x, rest, scale):
    return x + scale * js.random.normal(key)


def test_kind_of_start_is_not_inferred_from_shapes():
    square = np.arange(4).reshape(2, 2)
    kernel = js.gibbs({"x": js.transition(lambda key, x, rest, params: x)})
    shared = js.sample(KEY, kernel, {"x": square}, num_chains=2, num_draws=1).draws["x"]
    separate = js.sample(KEY, kernel, js.per_chain({"x": square}), num_draws=1).draws["x"]
    np.testing.assert_array_equal(np.asarray(shared)[:, 0], [square] * 2)
    np.testing.assert_array_equal(np.asarray(separate)[:, 0], square)


@pytest.mark.slow
def test_random_start_is_independent_of_the_first_sweep():
    kernel = js.gibbs({"x": js.transition(add_noise)}, 1.0)
    run = js.sample(KEY, kernel, lambda k: {"x": js.random.normal(k)}, num_chains=9000, num_draws=1)
    assert_ks_test_passes(run.draws["x"], stats.norm(0, 2**0.5).cdf)


@pytest.mark.slow
def test_record_function_replaces_the_draws(run):
    recorded = sample_checksums(num_draws=5, thin=10, record=lambda x: x[1])
    np.testing.assert_array_equal(recorded.draws, np.asarray(run.draws)[..., 1])


def test_record_dict_replaces_the_draws_but_not_the_state(run):
    record = {"is_odd": lambda x: x % 2 == 1, "constant": lambda x: 7}
    recorded = sample_checksums(num_draws=5, thin=10, record=record)
    expected = np.asarray(run.draws) % 2 == 1
    np.testing.assert_array_equal(recorded.draws["is_odd"], expected, strict=True)
    np.testing.assert_array_equal(recorded.draws["constant"], np.full((4, 5), 7))
    np.testing.assert_array_equal(recorded.state.position, run.state.position)


def test_discard_counts_stored_draws(run):
    assert np.asarray(run.discard(3).draws)[0, :, 0].tolist() == [40, 50]
    assert_trees_equal(run.discard(3).state, run.state)
    for num_draws in (-1, 5):
        with pytest.raises(ValueError, match="from 0 to 4"):
            run.discard(num_draws)


def test_counts_may_be_integral_floats(run):
    same = sample_checksums(num_chains=np.int64(4), num_draws=5.0, thin=1e1)
    np.testing.assert_array_equal(same.draws, run.draws)


def test_repr_shows_shapes(run):
    assert repr(run) == "Run(draws=uint32[4,5,2], ok=True)"
    assert repr(run.state) == "State(position=uint32[4,2])"


@pytest.mark.slow
def test_repr_is_short_for_large_objects():
    model = js.Ising.lattice((30, 30), beta=np.linspace(0, 1, 500))
    tempered = js.tempering(js.Ising.lattice(40))
    store = js.streaming(covariance=True, histogram=(-1, 1), bins=900)
    sample_batch = jax.vmap(lambda key: js.sample(key, ChecksumKernel(), [0, 0], num_draws=1))
    shapes = jax.eval_shape(
        lambda: (
            js.sample(KEY, tempered, num_chains=300, num_draws=4, store=store),
            sample_batch(jax.random.split(KEY, 500)),
        )
    )
    run, runs = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    kernels = model.gibbs(), tempered, js.gibbs({"x": lambda *_: 0}, np.ones(900))
    for value in (model, *kernels, runs, run, run.state, run.stats, run.streamed.histogram):
        assert len(repr(value)) < 200, repr(value)


@pytest.mark.slow
def test_vmap_over_parameters():
    def sample(coupling):
        return js.sample(KEY, make_bivariate_kernel(coupling), START, num_draws=20)

    runs = jax.vmap(sample)(jnp.array([0.1, 0.8]))
    assert_trees_close(runs.discard(5).draws["x"][1], sample(0.8).draws["x"][:, 5:])
    with pytest.raises(ValueError, match=r"batch shape \(2,\).*Select one"):
        runs.summary()
    with pytest.raises(ValueError, match=r"status has shape \(2, 4\)"):
        js.sample(KEY, make_bivariate_kernel(), runs.state, num_draws=1)
    failed = jax.vmap(sample)(jnp.array([0.1, jnp.nan]))
    assert failed.ok.tolist() == [True, False]
    with pytest.raises(js.SamplingError, match=r"chain \(1, 0\)"):
        failed.check()
    with pytest.raises(js.SamplingError, match="start holds NaN"):
        js.sample(KEY, make_bivariate_kernel(0.8), {"x": np.nan, "y": 0.0}, num_draws=20)


@pytest.mark.slow
def test_continuing_inside_a_scan(run):
    def continue_run(state, _):
        segment = sample_checksums(state, num_draws=1, thin=10)
        return segment.state, segment.draws

    _, draws = jax.lax.scan(continue_run, js.per_chain(jnp.zeros((4, 2), jnp.uint32)), length=5)
    np.testing.assert_array_equal(np.concatenate(np.asarray(draws), axis=1), run.draws)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_draws": 0}, ValueError, "num_draws must be from 1"),
        ({"num_draws": 2.5}, TypeError, "num_draws must be an integer"),
        ({"num_chains": -1}, ValueError, "num_chains"),
        ({"thin": 0}, ValueError, "thin"),
        ({"burn_in": -1}, ValueError, "burn_in"),
        ({"num_draws": 10**6, "thin": 10**6}, ValueError, "number of sweeps"),
        ({"record": [len]}, TypeError, "record must be a function"),
        ({"record": {}}, ValueError, "record must return"),
        ({"record": lambda x: None}, ValueError, "record must return"),
        ({"record": ["z"]}, ValueError, "record names 'z'"),
        ({"store": js.streaming}, ValueError, r"js\.streaming\(\)"),
        ({"mesh": jax.devices()}, TypeError, "make_mesh"),
        ({"start": js.per_chain([[0, 0]]), "num_chains": 2}, ValueError, "start has 1 chains"),
        ({"start": lambda: [0, 0]}, TypeError, r"start must be a function of \(key\)"),
    ],
)
def test_invalid_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        sample_checksums(**{"num_draws": 1} | options)


def test_user_errors_name_the_remedy(run):
    with pytest.raises(TypeError, match=r"run\.state"):
        sample_checksums(run, num_draws=1)
    with pytest.raises(TypeError, match=r"\.gibbs\(\)"):
        js.sample(KEY, js.Uniform, num_draws=1)
    with pytest.raises(ValueError, match="first axis"):
        js.per_chain({"x": [0, 0], "y": [0, 0, 0]})
    with pytest.raises(TypeError, match="static_argnames"):
        jax.eval_shape(lambda count: sample_checksums(num_draws=count), 3)
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.eval_shape(lambda: sample_checksums(num_draws=1).check())


@pytest.mark.parametrize("options", [{"store": "host"}, {"checkpoint": "unused"}])
def test_host_loop_options_raise_under_jit(options):
    with pytest.raises(TypeError, match="requires an eager call"):
        jax.eval_shape(lambda: sample_checksums(num_draws=5, **options))


def test_error_in_a_block_formats_a_model_in_params():
    kernel = js.gibbs({"x": lambda *_: 1 / 0}, js.Ising.lattice(9, -1))
    with pytest.raises(ZeroDivisionError, match=r"params Ising\(shape"):
        js.sample(KEY, kernel, {"x": 0}, num_draws=1)
