"""Runs and recipes side by side, for `quantkiln compare` and `quantkiln diff`."""
