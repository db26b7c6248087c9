"""Bridges to other libraries, each loaded on use."""
