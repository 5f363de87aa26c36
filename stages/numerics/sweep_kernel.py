"""A block of the sweep as one Triton kernel. The plain routine takes six launches for each column."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from stages.numerics.grids import Grid

TILE = 64  # outputs that one program takes through the block


@triton.jit
def _block(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    weights, feedback, steps, aims, errors, columns, outputs, batch_stride, feedback_batch_stride, feedback_stride,
    low, high, COLUMNS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    batch = tl.program_id(1).to(tl.int64)
    output, column = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, COLUMNS)
    places, is_output = batch * batch_stride + output, output < outputs
    is_there = (column < columns)[:, None] & is_output[None, :]
    held = tl.load(aims + places[None, :] + column[:, None] * outputs, mask=is_there, other=0.0)
    shares = feedback + batch * feedback_batch_stride + column * feedback_stride
    for k in range(COLUMNS):
        at, is_real = places + k * outputs, is_output & (tl.full([TILE], k, tl.int32) < columns)
        step = tl.load(steps + at, mask=is_real, other=1.0)
        aim = tl.sum(tl.where(column[:, None] == k, held, 0.0), 0)
        level = tl.minimum(tl.maximum(tl.floor(aim / step + 0.5), low), high)
        error = tl.load(weights + at, mask=is_real, other=0.0) - level * step
        tl.store(aims + at, level, mask=is_real)
        tl.store(errors + at, error, mask=is_real)
        held += tl.load(shares + k, mask=(column > k) & (column < columns), other=0.0)[:, None] * error[None, :]


def fused_block(
    weights: torch.Tensor,
    feedback: torch.Tensor,
    steps: torch.Tensor,
    aims: torch.Tensor,
    errors: torch.Tensor,
    grid: Grid,
    low: int,
) -> None:
    """For a uniform grid. Each tensor is a run of columns of a contiguous one."""
    batches, columns, outputs = weights.shape
    tensors, strides = (weights, feedback, steps, aims, errors), (weights.stride(0), *feedback.stride()[:2])
    if outputs:
        limits = float(low), float(grid.high), triton.next_power_of_2(columns), TILE
        with torch.cuda.device_of(weights):
            _block[triton.cdiv(outputs, TILE), batches](*tensors, columns, outputs, *strides, *limits)
