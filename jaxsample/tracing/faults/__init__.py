"""Checks of user-defined functions, for the faults that JAX does not report."""
