"""The jit cache and every pass that reads or rewrites a jaxpr."""
