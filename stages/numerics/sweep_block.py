"""What a routine of the sweep is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pipeline.lazy import torch
from stages.numerics.grids import Grid

BLOCK = 32  # columns that one call of a routine rounds


@dataclass(frozen=True)
class SweepState:
    """What the sweep reads and writes, for a batch of B weights with K columns and N rows.

    The tensors are float32 and contiguous. The weights are transposed, with their columns in the
    order of rounding and any offsets taken off, so that each is to be near level * step.
    """

    weights: torch.Tensor  # [B, K, N]
    steps: torch.Tensor  # [B, K, N]: each weight's scale, which is never zero
    # [B, K, K]: at [k, i] with i < k, the share of column i's error that column k takes.
    feedback: torch.Tensor
    roots: torch.Tensor  # [B, K]: the root of what a squared error costs in each column
    # [B, K, N]: the weights, with their shares of earlier blocks' errors. They become the levels.
    aims: torch.Tensor
    errors: torch.Tensor  # [B, K, N]: weight - level * step, for the columns that are rounded
    grid: Grid
    low: int  # the lowest level that may be taken


BlockRoutine = Callable[[SweepState, int, int], None]
"""Rounds the columns from a first one up to an end, and writes their levels and errors.

It is given at most BLOCK columns, whose aims already hold the shares of all earlier blocks. Each
column first makes up for those before it in the block. Its levels overwrite its aims.
"""
