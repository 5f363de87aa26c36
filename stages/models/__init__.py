"""Architectures as data, and running a model one layer at a time."""
