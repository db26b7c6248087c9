"""Numerical building blocks that do not depend on a sampler."""
