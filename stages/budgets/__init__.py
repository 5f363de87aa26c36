"""Choosing an encoding for each layer, for the most accurate checkpoint of a given size."""
