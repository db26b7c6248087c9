"""Saving, resuming and loading a run. docs/long_runs.md specifies the stored formats."""
