"""Walks over the layers of a model: statistics, solving, scoring and verification."""
