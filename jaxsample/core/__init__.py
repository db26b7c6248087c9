"""Pytrees, argument validation, errors and sharding."""
