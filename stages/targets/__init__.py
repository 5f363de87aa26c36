"""Layouts in which an engine wants a model's tensors renamed, split, reordered or transposed."""
