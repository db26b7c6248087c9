"""Kernels and blocks declare the fields that a checkpoint compares."""

import dataclasses

import jaxsample as js
from jaxsample.core.pytree import get_options
from jaxsample.gibbs_sampling.blocks.base import Block


def find_dataclasses(base):
    for subclass in base.__subclasses__():
        if dataclasses.is_dataclass(subclass) and subclass.__module__.startswith("jaxsample."):
            yield subclass
        yield from find_dataclasses(subclass)


def test_every_static_field_is_an_option_or_derived():
    classes = {*find_dataclasses(js.Kernel), *find_dataclasses(Block)}
    assert type(js.Ising.lattice(3).gibbs()) in classes
    undeclared = [
        f"{cls.__name__}.{field.name}"
        for cls in classes
        for field in dataclasses.fields(cls)
        if field.metadata.get("static") and not {"option", "derived"} & field.metadata.keys()
    ]
    assert not undeclared, "Replace static() by option(name) or derived(is_static=True)."


def test_stored_option_names_are_stable():
    block = js.slice(lambda x, rest, params: -x * x, elementwise=True)
    assert get_options(block) == {"elementwise": True}
    assert get_options(js.gibbs({"x": block})) == {"names": ("x",), "random_scan": False}
