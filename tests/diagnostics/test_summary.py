import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample.diagnostics import summary
from jaxsample.diagnostics.names import name_scalars, name_variables
from tests.diagnostics.outlier_simulation import stream_draws
from tests.helpers import KEY, START, make_bivariate_kernel

DRAWS = np.random.default_rng(0).normal(size=(4, 1000))


def test_rows_have_the_statistics_of_each_scalar():
    table = summary({"a": DRAWS, "b": {"c": 1000 + 0.1 * DRAWS}})
    assert list(table) == ["a", "b.c"]
    assert table["b.c"].mean == pytest.approx(1000 + 0.1 * DRAWS.mean(), rel=1e-7)
    assert table["b.c"].sd == pytest.approx(0.1 * DRAWS.std(ddof=1), rel=1e-4)
    assert table.converged
    assert str(table).splitlines()[0].split() == list(table["a"]._fields)
    assert "No problems detected" in str(table)


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (DRAWS * [[0], [1], [1], [1]], "have not converged: R-hat is above 1.01 for x"),
        (DRAWS + np.linspace(0, 2, 1000), "have not converged"),
        (np.ones((4, 1000)), "Every draw of x is the same"),
        (np.arange(4.0).repeat(1000).reshape(4, 1000), "each is stuck"),
        (np.where(DRAWS > 3, np.nan, DRAWS), "NaN or infinite"),
        (DRAWS[:, :50].repeat(20, axis=1), "too few effective draws"),
    ],
)
def test_summary_reports_convergence_problems(draws, message):
    table = summary(draws)
    assert not table.converged
    assert message in str(table)
    assert message in table._repr_html_()


def test_names_are_escaped_in_html():
    page = summary({"<script>&": np.ones((4, 1000))})._repr_html_()
    assert "<script>" not in page
    assert page.count("&lt;script&gt;&amp;") == 2


def test_summary_under_jit_raises():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(summary)(DRAWS)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"a": {"b": 0}, "a.b": 0, "c.d": 0}, ["['a']['b']", "['a.b']", "c.d"]),
        ({"a": np.zeros(1), "a[0]": 0}, ["['a'][0]", "['a[0]']"]),
        ({"a": 0, "a[0]": 0}, ["a", "a[0]"]),
    ],
)
def test_colliding_names_are_made_distinct(variables, expected):
    paths, leaves = zip(*jax.tree.leaves_with_path(variables), strict=True)
    shapes = [np.shape(leaf) for leaf in leaves]
    names = map(name_scalars, name_variables(paths, shapes), shapes, strict=True)
    assert [name for group in names for name in group] == expected


@pytest.mark.slow
def test_long_table_shows_the_highest_rhats_and_skips_empty_variables():
    draws = np.random.default_rng(0).normal(size=(4, 200, 100))
    draws[0, :, 77] += 5
    table = summary({"x": draws, "empty": np.zeros((4, 9, 0))})
    assert list(table) == [f"x[{index}]" for index in range(100)]
    assert len(str(table).splitlines()) < 40
    assert "\nx[77]" in str(table)


@pytest.mark.slow
def test_stored_streamed_and_arviz_names_agree():
    def record(position):
        return {"a": {"b": position["x"]}, "a.b": position["y"] + 100}

    run = js.sample(KEY, make_bivariate_kernel(), START, num_draws=100, record=record)
    means = {name: float(draws.mean()) for name, draws in run.to_arviz().posterior.items()}
    assert means["['a.b']"] > means["['a']['b']"] + 90
    for table in (run.summary(), stream_draws(run.draws).summary()):
        assert {name: row.mean for name, row in table.items()} == pytest.approx(means, abs=1e-3)
