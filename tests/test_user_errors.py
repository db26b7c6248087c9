"""Bugs in users' code that would otherwise give incorrect draws or an error with no remedy."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.random import fold_in, split

import jaxsample as js
from jaxsample.random import normal
from tests.helpers import KEY, START, assert_trees_equal, make_bivariate_kernel

LEGACY_KEY = jax.random.PRNGKey(1)
RNG = np.random.default_rng(0)


def sample_blocks(blocks, start, params=None, **options):
    return js.sample(KEY, js.gibbs(blocks, params), start, num_draws=2, **options)


def trace_conditional(draw):
    jax.eval_shape(lambda: sample_blocks({"x": lambda key, rest, params: draw(key)}, {"x": 0.0}))


def sum_in_loop(draw):
    return lax.fori_loop(0, 3, lambda i, partial_sum: partial_sum + draw(i), 0.0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: normal(key) + normal(key),
        lambda key: jax.random.normal(key) * jax.random.uniform(key),
        lambda key: jnp.where(js.random.bernoulli(key), normal(key), 0),
        lambda key: normal(split(key)[0]) + normal(split(key)[0]),
        lambda key: normal(fold_in(key, 1)) + jax.jit(normal)(fold_in(key, 1)),
        lambda key: (normal(key), normal(key)),
        lambda key: sum_in_loop(lambda i: normal(key)),
        lambda key: lax.while_loop(lambda x: x < 1, lambda x: x + normal(key) ** 2, 0.0),
        lambda key: lax.scan(lambda k, _: (split(k)[0], normal(key)), key, length=3)[1].sum(),
    ],
)
def test_reused_key_raises(draw):
    with pytest.raises(ValueError, match=r"(?s)same key.*split.*block 'x'"):
        trace_conditional(draw)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda key: normal(KEY), "draws with a fixed key"),
        (lambda key: jax.random.normal(LEGACY_KEY), "draws with a fixed key"),
        (lambda key: normal(key) + normal(jax.random.key(3)), "draws with a fixed key"),
        (lambda key: jnp.sum(RNG.normal(size=3)), "numpy.random"),
        (lambda key: random.random(), "numpy.random"),
        (lambda key: normal(key) + RNG.normal(), "numpy.random"),
        (lambda key: sum_in_loop(lambda i: RNG.normal()), "numpy.random"),
    ],
)
def test_noise_independent_of_the_key_raises(draw, message):
    with pytest.raises(ValueError, match=message):
        trace_conditional(draw)


@pytest.mark.parametrize("draw", [normal, jax.random.uniform])
@pytest.mark.parametrize(
    "map_draw",
    [
        lambda draw, key: jax.vmap(lambda mean: mean + draw(key))(jnp.zeros(2)),
        lambda draw, key: jax.vmap(jax.jit(lambda k, x: x + draw(k)), (None, 0))(key, jnp.ones(2)),
        lambda draw, key: jax.vmap(lambda x: x + jax.vmap(draw)(split(key)))(jnp.zeros(2)),
        lambda draw, key: jax.vmap(lambda x: sum_in_loop(lambda i: x + draw(fold_in(key, i))))(
            jnp.ones(2)
        ),
        lambda draw, key: jax.vmap(lambda x: lax.cond(x > 0, draw, normal, key))(jnp.ones(2)),
        lambda draw, key: jax.vmap(lambda a: jax.random.gamma(key, a))(jnp.ones(2)),
        lambda draw, key: jnp.vectorize(lambda mean: mean + draw(key))(jnp.zeros(2)),
    ],
)
def test_key_shared_across_vmap_raises(map_draw, draw):
    with pytest.raises(ValueError, match=r"all the batch elements of a jax\.vmap"):
        trace_conditional(lambda key: map_draw(draw, key).sum())


@pytest.mark.parametrize(
    "draw",
    [
        lambda key, means: means + normal(key),
        lambda key, means: jnp.exp(means + means * jax.random.normal(key, (2,))),
        lambda key, means: js.random.gamma(key, 2) / means,
        lambda key, means: jnp.where(js.random.uniform(key) < means, 1.0, means),
    ],
)
def test_noise_broadcast_over_a_conditional_raises(draw):
    means = np.ones((3, 2))
    with pytest.raises(ValueError, match=r"broadcasts its noise over its result, float32\[3,2\]"):
        sample_blocks({"x": lambda key, rest, means: draw(key, means)}, {"x": means}, means)


@pytest.mark.slow
@pytest.mark.parametrize(
    "block",
    [
        lambda key, rest, x: x + jnp.broadcast_to(normal(key), x.shape),
        lambda key, rest, x: x * js.random.gamma(split(key)[0], 2) + normal(split(key)[1], 2),
        lambda key, rest, x: (jnp.outer(x, x) * normal(key, 2)).sum(axis=1),
        lambda key, rest, x: x * jax.nn.one_hot(js.random.categorical(key, x), 2),
        js.transition(lambda key, value, rest, x: value + x * normal(key)),
    ],
)
def test_deliberately_shared_noise_passes(block):
    jax.eval_shape(lambda: sample_blocks({"x": block}, {"x": np.ones(2)}, np.ones(2)))


@pytest.mark.slow
def test_key_in_params_does_not_exempt_a_constant_key():
    def draw_x(key, rest, fixed_key):
        return normal(key) + normal(fixed_key)

    assert sample_blocks({"x": draw_x}, {"x": 0.0}, jax.random.key(1)).ok
    with pytest.raises(ValueError, match="draws with a fixed key"):
        sample_blocks(
            {"x": lambda *arguments: draw_x(*arguments) + normal(KEY)}, {"x": 0.0}, LEGACY_KEY
        )


@pytest.mark.parametrize(
    ("draw_noise", "message"),
    [(lambda: normal(KEY), "draws with a fixed key"), (RNG.normal, "computes different constants")],
)
def test_noise_in_record_raises(draw_noise, message):
    record = {"y": lambda position: position["x"] + draw_noise()}
    with pytest.raises(ValueError, match=rf"record\['y'\] {message}"):
        js.sample(KEY, make_bivariate_kernel(), START, num_draws=2, record=record)


def scan_with_key_in_carry(key):
    def draw_noise(key, _):
        key, noise_key = split(key)
        return key, normal(noise_key)

    return lax.scan(draw_noise, key, length=3)[1].sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jnp.where(normal(fold_in(key, 0)) > 0, normal(key), -abs(normal(key))),
        lambda key: lax.cond(jnp.array(True), normal, js.random.exponential, key),
        lambda key: normal(split(key)[0]) + normal(split(key)[1]),
        lambda key: normal(key) - normal(jax.random.clone(key)),
        lambda key: sum_in_loop(lambda i: normal(fold_in(key, i))),
        lambda key: sum_in_loop(lambda i: normal(split(key, 3)[i])),
        lambda key: lax.map(normal, split(key, 3)).sum(),
        scan_with_key_in_carry,
        lambda key: jax.jacfwd(lambda x: x * normal(key))(jnp.ones(2)).sum(),
        lambda key: jax.vmap(jax.random.binomial)(split(key), jnp.ones(2), jnp.ones(2) / 2).sum(),
        lambda key: jax.vmap(jax.vmap(normal))(split(key, (2, 3))).sum(),
        lambda key: jax.vmap(lambda i: jax.random.normal(fold_in(key, i)))(jnp.arange(3)).sum(),
        lambda key: jax.vmap(lambda k: sum_in_loop(lambda i: normal(fold_in(k, i))))(
            split(key)
        ).sum(),
        lambda key: jax.vmap(lambda x: x + normal(jax.random.clone(key)))(jnp.zeros(2)).sum(),
        lambda key: jax.vmap(jnp.add, (0, None))(jnp.zeros(2), normal(key)).sum(),
        lambda key: jax.vmap(jax.random.gamma)(split(key), jnp.ones(2)).sum(),
        lambda key: jax.random.dirichlet(key, jnp.ones(3), (2,)).sum(),
        lambda key: lax.map(jax.random.normal, split(key, 5), batch_size=2).sum(),
        lambda key: sum(normal(fold_in(jax.random.key_data(key), i)) for i in range(2)),
        lambda key: normal(key) + normal(jax.random.clone(KEY)),
        lambda key: js.sample(
            key, js.Ising.lattice(3).gibbs(), num_draws=2, burn_in=1
        ).draws.mean(),
    ],
)
def test_valid_key_usage_passes(draw):
    trace_conditional(draw)


@pytest.mark.parametrize(
    ("conditional", "params", "message"),
    [
        (lambda rest, key, params: 0, None, r"\(key, rest, params\), in that order"),
        (lambda key, params, rest: 0, None, "in that order"),
        (lambda key, rest, data: np.exp(data), 1.0, "jax.numpy rather than numpy"),
        (lambda key, rest, data: data["a"], pd.DataFrame({"a": [1]}), r"dict\(frame\)"),
        (lambda key, rest, data: jnp.exp(data), pd.Series(["a"]), "factorize"),
        (
            lambda key, rest, data: jnp.ones(2)[data["group"]],
            {"group": pd.Series(["u", "v"], dtype="category")},
            r"params\['group'\] did not become.*cat\.codes",
        ),
        (lambda key, rest, data: data["a"], None, r"js.gibbs\(blocks, params\)"),
        (lambda key, rest, data: rest.y, None, "rest is a mapping"),
    ],
)
def test_errors_in_a_conditional_name_their_remedy(conditional, params, message):
    with pytest.raises((TypeError, AttributeError, IndexError), match=message):
        sample_blocks({"x": conditional}, {"x": 0.0}, params)


@pytest.mark.parametrize(
    ("start", "message"), [({"x": 0}, r"Add \['y'\]"), ({"x": 0, "Y": 0}, r"\['Y'\]: check the")]
)
def test_start_with_mismatched_variables_names_them(start, message):
    with pytest.raises(ValueError, match=message):
        js.sample(KEY, make_bivariate_kernel(), start, num_draws=1)


def update_counts(counts, site, label, weight, rest, words):
    return counts.at[words[site], label].add(weight)


def draw_label_given_counts(key, site, counts, rest, words):
    return js.random.categorical(key, jnp.log1p(counts[words[site]]))


def sample_labels(
    words=(0, 1, 2), start=(0, 1, 1), tally=update_counts, conditional=draw_label_given_counts
):
    block = js.site_by_site(conditional, tally, np.zeros((3, 2)))
    return sample_blocks({"z": block}, {"z": list(start)}, list(words)).draws["z"]


@pytest.mark.slow
def test_labels_may_start_as_integer_valued_floats():
    assert_trees_equal(sample_labels(start=(0.0, 1.0, 1.0)), sample_labels())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"words": (1, 2, 3)}, "params gives the index 3.*axis of size 3"),
        ({"start": (0, 1, 2)}, "a site's value gives the index 2.*axis of size 2"),
        ({"start": (0, 1, 1, 0)}, "site gives the index 3"),
        (
            {
                "tally": lambda counts, site, label, _, *rest: update_counts(
                    counts, site, label, 1, *rest
                )
            },
            "the same statistics for weight=1 and weight=-1",
        ),
    ],
)
def test_incorrect_tally_fails_with_its_cause(options, message):
    with pytest.raises(js.SamplingError, match=message):
        sample_labels(**options)


@pytest.mark.slow
def test_tally_may_drop_padding_with_weight_zero():
    def tally_unless_padding(counts, site, label, weight, rest, words):
        return counts.at[words[site], label].add(weight * (words[site] < 3), mode="drop")

    def draw_label(key, site, counts, rest, words):
        return js.random.categorical(key, jnp.log1p(counts.sum(axis=0)))

    assert sample_labels((0, 3, 2), tally=tally_unless_padding, conditional=draw_label).max() == 1


@pytest.mark.slow
def test_tally_may_overwrite_or_clip():
    def overwrite_entry(table, site, label, weight, rest, words):
        return table.at[site + 1, 0].set(label + 1.0, mode="clip")

    assert set(np.unique(sample_labels(tally=overwrite_entry))) <= {0, 1}


def test_site_conditional_with_a_constant_key_raises():
    with pytest.raises(ValueError, match="draws with a fixed key"):
        sample_labels(conditional=lambda key, *others: draw_label_given_counts(KEY, *others))


@pytest.mark.slow
def test_record_accepts_variable_names():
    all_draws = js.sample(KEY, make_bivariate_kernel(), START, num_draws=2).draws
    for record in ("x", ["x"]):
        run = js.sample(KEY, make_bivariate_kernel(), START, num_draws=2, record=record)
        assert_trees_equal(run.draws, {"x": all_draws["x"]})
    with pytest.raises(ValueError, match=r"'energy', which is not a variable.*model\.energy"):
        js.sample(KEY, js.Ising.lattice(3).gibbs(), num_draws=1, record="energy")


def test_invalid_coupling_shape_lists_the_valid_shapes():
    with pytest.raises(ValueError, match=r"\(2, 4, 4\) for each axis at each site"):
        js.Ising.lattice((4, 4), np.ones((4, 4, 2)))


@pytest.mark.slow
def test_truncated_summary_shows_every_variable():
    draws = np.random.default_rng(0).normal(size=(4, 50, 41))
    unmixed = draws[..., 1:] + np.arange(4)[:, None, None]
    table = str(js.diagnostics.summary({"slope": draws[..., 0], "z": unmixed}))
    assert "slope" in table.split("z[")[0]


@pytest.mark.parametrize("name", ["Gaussian", "Ising", "Potts", "MRF", "GaussianField", "RBM"])
def test_calling_a_model_class_names_its_factories(name):
    with pytest.raises(TypeError, match=rf"not called directly.*js\.{name}\.from_"):
        getattr(js, name)(np.zeros(2), np.eye(2))


def test_annotations_may_use_names_that_are_undefined_at_runtime():
    def draw_x(key: Unimported, rest, params) -> Unimported:  # noqa: F821
        return normal(key)

    assert sample_blocks({"x": draw_x}, {"x": 0.0}).draws["x"].std() > 0
