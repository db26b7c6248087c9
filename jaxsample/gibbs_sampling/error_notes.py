"""Notes that add the block name and a remedy to an exception raised while tracing a block."""

import jax

from jaxsample.core.pytree import PyTree, format_tree

# Maps a substring of a JAX or Python error message to its remedy.
_REMEDIES = {
    "__array__() was called on traced": (
        "Inside a block, call jax.numpy rather than numpy, and pass in params any NumPy array "
        "that you index with a variable."
    ),
    "does not support string indexing": (
        "Check the order of the function's arguments. A DataFrame in params becomes one matrix; "
        "to access its columns by name, pass dict(frame)."
    ),
    "'NoneType' object": "If that object is params, pass it: js.gibbs(blocks, params).",
    "'Rest' object has no attribute": "rest is a mapping: write rest['name'].",
}


def add_block_notes(error: Exception, label: str, variables: PyTree, params: PyTree) -> None:
    """Add to `error` the block's `label`, the shapes of its inputs, and any known remedy."""
    error.add_note(
        f"Raised in the block {label}, with variables {format_tree(variables):.300} "
        f"and params {format_tree(params):.300}."
    )
    for substring, remedy in _REMEDIES.items():
        if substring in str(error):
            error.add_note(remedy)
    if paths := _find_pandas_paths(params):
        error.add_note(
            f"{', '.join(paths)} did not become arrays, because they have no single numeric dtype. "
            "Pass dict(frame) for a DataFrame, column.cat.codes for a Categorical, and "
            "pandas.factorize(column)[0] for strings."
        )


def _find_pandas_paths(params: PyTree) -> list[str]:
    return [
        f"params{jax.tree_util.keystr(path)}"
        for path, leaf in jax.tree.leaves_with_path(params)
        if type(leaf).__module__.startswith("pandas")
    ]
