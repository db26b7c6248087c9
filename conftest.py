"""Configuration and fixtures of the tests and of the doctests in the package."""

import gc
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js

# Otherwise the first worker allocates most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The workers already occupy every core, so splitting a module for code generation only adds work.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 " + os.getenv("XLA_FLAGS", "")
# A shell makes its background jobs ignore SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
jax.config.update("jax_num_cpu_devices", 4)
# Tracing allocates many long-lived objects, which each collection would traverse again.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption(
        "--optimized", action="store_true", help="compile every test as for users, not at -O0"
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _populate_doctest_namespace(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, js=js, key=jax.random.key(0))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Disable LLVM's optimizations, which halves compile time, unless the test is `optimized`."""
    is_optimized = item.config.getoption("optimized") or item.get_closest_marker("optimized")
    is_disabled = not is_optimized and jax.default_backend() == "cpu"
    if jax.config.read("jax_disable_most_optimizations") != is_disabled:
        jax.config.update("jax_disable_most_optimizations", is_disabled)
        jax.clear_caches()  # The option is not part of the key of JAX's in-memory caches.


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("rows", "columns"), devices=jax.devices("cpu"))


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def as_accelerator(monkeypatch):
    """Return a function that makes later calls on a CPU run the code for accelerators."""

    def switch_platform():
        jax.clear_caches()
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))

    yield switch_platform
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Free compiled programs, whose memory maps would exceed the limit for a process."""
    yield
    jax.clear_caches()
