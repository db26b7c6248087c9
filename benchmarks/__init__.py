"""Check each sampler's result and time it against its peers: `python -m benchmarks`."""
