"""Continuous distributions with a density, and their Gibbs sweeps."""
