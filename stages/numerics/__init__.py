"""Grids, scales, packing and the solver: pure functions on tensors."""
