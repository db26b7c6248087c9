"""Arrays on the explicit axes of `jax.make_mesh` give the same draws as unsharded arrays."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_trees_close

pytestmark = pytest.mark.slow

VALUES = np.linspace(0.5, 4, 8, dtype=np.float32)
BOX = js.Uniform(-10, 10)


def shard_rows(array, mesh):
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P("rows")))


def draw_x(key, rest, values):
    return js.random.normal(key) + values[0] + values.mean()


def compute_log_target(values, x):
    return -0.5 * (x - values[1]) ** 2


def draw_variates(key, values):
    return [
        js.random.gamma(key, values, (3, 8)),
        js.random.categorical(key, values, shape=3),
        js.random.dirichlet(key, values),
    ]


def draw_by_rejection(key, values):
    log_target = jax.tree_util.Partial(compute_log_target, values)
    return js.rejection.sample(key, log_target, BOX, 3.0, 10).draws


def run_chains(key, values):
    kernel = js.gibbs({"x": draw_x}, values)
    return js.sample(key, kernel, js.per_chain({"x": values}), num_draws=1).draws


def enter_mesh(mesh, is_mesh_set):
    return jax.set_mesh(mesh) if is_mesh_set else contextlib.nullcontext()


# Sharding errors arise while tracing. So each combination is traced, and only some are compiled.
@pytest.mark.parametrize("call", [draw_variates, draw_by_rejection, run_chains])
def test_sharded_parameters_give_the_same_draws(call, mesh):
    expected, values = call(KEY, VALUES), shard_rows(VALUES, mesh)
    is_mesh_set = call is not draw_by_rejection
    with enter_mesh(mesh, is_mesh_set):
        result = call(KEY, values)
    assert_trees_close(jax.device_get(result), expected)
    with enter_mesh(mesh, not is_mesh_set):
        jax.jit(call).trace(KEY, values)


@pytest.mark.parametrize(
    ("call", "is_mesh_set"), [(draw_variates, False), (draw_by_rejection, True)]
)
def test_vmap_over_sharded_keys_gives_sharded_results(call, is_mesh_set, mesh):
    keys = shard_rows(jax.random.split(KEY, 4), mesh)
    with enter_mesh(mesh, is_mesh_set):
        shapes = jax.eval_shape(jax.vmap(lambda key: call(key, VALUES)), keys)
    assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves(shapes)} == {"rows"}


def test_vmap_over_sharded_keys_gives_the_same_draws(mesh):
    keys = jax.random.split(KEY, 4)
    expected = np.stack([run_chains(key, VALUES)["x"] for key in keys])
    result = jax.vmap(lambda key: run_chains(key, VALUES))(shard_rows(keys, mesh))["x"]
    assert_trees_close(jax.device_get(result), expected)
    assert jax.typeof(result).sharding.spec[0] == "rows"


def test_variates_and_their_gradients_are_sharded_like_their_parameters(mesh):
    compute_gradient = jax.grad(lambda a: js.random.gamma(KEY, a).sum())
    values = shard_rows(VALUES, mesh)
    with jax.set_mesh(mesh):
        draws, gradient = js.random.gamma(KEY, values, (3, 8)), compute_gradient(values)
    assert jax.typeof(draws).sharding.spec == jax.P(None, "rows")
    assert_trees_close(jax.device_get(gradient), compute_gradient(VALUES))


def test_conditional_may_close_over_a_sharded_array(mesh):
    def compute_draws(values, key):
        kernel = js.gibbs({"x": lambda key, *_: js.random.gamma(key, values).sum() + values.sum()})
        return js.sample(key, kernel, {"x": 1.0}, num_draws=1).draws

    expected, values = compute_draws(jnp.asarray(VALUES), KEY), shard_rows(VALUES, mesh)
    with jax.set_mesh(mesh):
        assert_trees_close(jax.device_get(compute_draws(values, KEY)), expected)


def test_sharded_closure_error_names_the_remedy(mesh):
    values = shard_rows(VALUES, mesh)
    kernel = js.gibbs({"x": lambda *_: values[0]})
    with jax.set_mesh(mesh), pytest.raises(Exception, match="Pass that array in `params`"):
        js.sample(KEY, kernel, {"x": 1.0}, num_draws=1)


def test_sharded_params_with_a_mesh_of_chains_under_jit(mesh):
    def compute_draws(values):
        kernel = js.gibbs({"x": draw_x}, values)
        return js.sample(KEY, kernel, js.per_chain({"x": VALUES}), num_draws=1, mesh=mesh).draws

    values = shard_rows(VALUES, mesh)
    jax.jit(compute_draws).trace(values)
    with jax.set_mesh(mesh):
        result = jax.jit(compute_draws)(values)
    assert_trees_close(jax.device_get(result), run_chains(KEY, VALUES))
