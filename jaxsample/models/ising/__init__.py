"""The Ising model and its bit-packed sweeps."""
