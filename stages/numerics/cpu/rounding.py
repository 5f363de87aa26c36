"""Plain rounding to integers or FP8 in one pass over a weight, as `plain_codes` defines it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numba import prange, types
from numba.extending import overload

from stages.numerics.cpu.launching import compiled, kernel

_FP8_LEAST_NORMAL = np.float32(2**-6)
_LEAST_NORMAL_BITS = int(_FP8_LEAST_NORMAL.view(np.int32))
_EXPONENT_BITS = 0x7F800000
_FRACTION_BITS = 23  # that a float32 has after the point
_DROPPED_BITS = 20  # of those, which FP8 lacks


def codes(
    weight: torch.Tensor,
    blocks: torch.Tensor,
    block: tuple[int, int],
    limits: tuple[int, int],
    dtype: torch.dtype,
) -> torch.Tensor:
    """Returns the weight's nearest codes within the limits.

    `blocks` [3, row blocks, column blocks] has each block's offset, step and zero point.
    """
    # numba has no bfloat16, so the kernel gets the bits of one.
    values = weight.view(torch.int16) if weight.dtype == torch.bfloat16 else weight.float()
    result = torch.empty(weight.shape, dtype=torch.uint8)
    block_height = block[0] or weight.shape[0]
    block_width = block[1] or weight.shape[1]
    low, high = map(np.float32, limits)
    is_fp8 = dtype.is_floating_point
    _round(values.contiguous(), blocks, block_height, block_width, low, high, is_fp8, result)
    return result.view(dtype)


def _widened(value: Any) -> Any:
    """Returns a float32 as it is, or the bits of a bfloat16 as one. It works in kernels only."""


@overload(_widened)
def _widened_by_type(value: Any) -> Any:
    def from_bits(value: Any) -> Any:
        return np.int32(value << 16).view(np.float32)

    def unchanged(value: Any) -> Any:
        return value

    return from_bits if value == types.int16 else unchanged


@compiled
def _fp8_code(value: Any) -> Any:
    """Returns the nearest FP8 code, as a byte.

    A sum with a large power of two rounds the value to FP8's digits, and leaves those in its lowest
    bits. Each step is cast, as numba would go on in 64 bits, of which a vector holds half as many.
    """
    size = np.float32(abs(value))
    exponent = np.int32(np.float32(max(size, _FP8_LEAST_NORMAL)).view(np.int32) & _EXPONENT_BITS)
    rounder = np.int32(exponent + (_DROPPED_BITS << _FRACTION_BITS)).view(np.float32)
    # The digits include the leading one, which carries into the exponent.
    digits = np.float32(size + rounder).view(np.int32)
    binades = np.int32(np.int32(exponent - _LEAST_NORMAL_BITS) >> _DROPPED_BITS)
    sign = np.int32(np.float32(value).view(np.int32) >> 24) & 0x80
    return np.uint8(np.int32(digits + binades) | sign)


@compiled
def _round_block(
    values: Any, offset: Any, step: Any, zero: Any, low: Any, high: Any, is_fp8: bool, out: Any
) -> None:
    if is_fp8:  # which has no offsets and no zero points
        for column in range(len(values)):
            exact = _widened(values[column]) / step
            out[column] = _fp8_code(min(max(exact, low), high))
    else:
        for column in range(len(values)):
            exact = (_widened(values[column]) - offset) / step + zero
            out[column] = np.uint8(np.int32(np.rint(min(max(exact, low), high))))


@kernel
def _round(
    values: Any, blocks: Any, height: int, width: int, low: Any, high: Any, is_fp8: bool, out: Any
) -> None:
    """Writes the codes to `out`. `height` and `width` are those of a block."""
    for row in prange(len(values)):
        row_block = np.int64(row) // height
        for column_block in range(blocks.shape[2]):
            offset = blocks[0, row_block, column_block]
            step = blocks[1, row_block, column_block]
            zero = blocks[2, row_block, column_block]
            first = column_block * width
            end = (column_block + 1) * width
            _round_block(
                values[row, first:end], offset, step, zero, low, high, is_fp8, out[row, first:end]
            )
