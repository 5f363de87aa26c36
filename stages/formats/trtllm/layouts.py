"""The order in which TensorRT-LLM's mixed-precision kernels want integer weights.

The order depends on the GPU, and the file does not record it. In shapes, N is a layer's outputs
and K is its inputs. TensorRT-LLM's own routine for it is `preprocess_weights_for_mixed_gemm`.

The *stream* is a layer's codes in that order, as unsigned values. A *tile* is `KERNEL_TILE`
neighbouring inputs of one output channel. The stream's shape in the file only gives its size: its
rows and columns are not the weight's.
"""

from __future__ import annotations

from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from stages.models.sharding import KERNEL_TILE
from stages.numerics.packing import pack_bytes, signed, unpack_bytes, unsigned

ARCHITECTURES = ("sm75", "sm80", "sm86", "sm87", "sm89", "sm90", "sm120", "sm121")
# No layout: the export takes a form that needs none, or that TensorRT-LLM lays out as it loads it.
# That is plain W4A16_AWQ for 4-bit groups, and float weights for per-channel scales.
ANY = "any"

# The order in which the kernel's stream has the axes that `_axes` gives, and its inverse.
_STREAM_ORDER = (0, 2, 1, 3, 5, 6, 4)
_PLAIN_ORDER = (0, 2, 1, 3, 6, 4, 5)


def architecture_named(name: str, key: str) -> str:
    """Returns our spelling of a GPU's name: "sm80" for "SM_80" or "8.0". `key` is the option."""
    spelled = name.lower().replace("_", "").replace(".", "")
    if spelled.isdigit():
        spelled = f"sm{spelled}"
    if spelled in ("sm100", "sm103"):
        raise UserError(
            f"The kernel layout of {spelled} differs between TensorRT-LLM releases. "
            f"Use {key}={ANY}."
        )
    choices = [*ARCHITECTURES, ANY]
    if spelled not in choices:
        raise UserError(f"{key}={name} is no known GPU. Choose from {listed(choices, limit=20)}.")
    return spelled


def interleaves(architecture: str, experts: bool) -> bool:
    """Says whether the tiles of neighbouring output channels alternate in the stream.

    On sm90 only dense layers have a layout of Hopper's own. TensorRT-LLM lays experts out as for
    sm80 there, as their mixed-precision kernel has no version for Hopper.
    """
    return experts or architecture != "sm90"


def _axes(rows: int, columns: int, bits: int, interleaved: bool) -> tuple[int, ...]:
    """Cuts [N, K] into seven axes, so that the whole layout is one permutation of them.

    The last three, (16 // bits, 4, 2), cut a run into sets of eight inputs, a set into four pairs,
    and a pair into its two inputs. The kernel's `ldmatrix` deals a run out to four threads, 32 bits
    each, and the tensor cores want thread i to hold pair i of every set. Within its 32 bits, the
    pairs' first inputs come before their second ones, which takes fewer shifts to unpack. So the
    stream has these axes as (pair, input of the pair, set), and a run's inputs in this order:

        8 bits:  0 8 1 9 | 2 10 3 11 | 4 12 5 13 | 6 14 7 15
        4 bits:  0 8 16 24 1 9 17 25 | 2 10 18 26 3 11 19 27 | ...
    """
    together = 16 // bits if interleaved else 1  # output channels whose tiles alternate
    row_axes = (rows // together, together)
    tiles = columns // KERNEL_TILE
    runs_in_tile = KERNEL_TILE * bits // 128  # a run is 128 bits
    within_run = (16 // bits, 4, 2)
    return (*row_axes, tiles, runs_in_tile, *within_run)


def lay_out(codes: torch.Tensor, bits: int, interleaved: bool) -> torch.Tensor:
    """Turns signed codes [N, K] into the kernel's stream, which is stored as int8 [K, N*bits/8]."""
    rows, columns = codes.shape
    axes = _axes(rows, columns, bits, interleaved)
    stream = unsigned(codes, bits).reshape(axes).permute(_STREAM_ORDER)
    return pack_bytes(stream.reshape(columns, rows), bits).view(torch.int8)


def read_out(stream: torch.Tensor, bits: int, interleaved: bool) -> torch.Tensor:
    """Reverses `lay_out`."""
    columns = stream.shape[0]
    rows = stream.shape[1] * 8 // bits
    axes = _axes(rows, columns, bits, interleaved)
    stream_axes = [axes[axis] for axis in _STREAM_ORDER]
    values = unpack_bytes(stream.view(torch.uint8), bits).reshape(stream_axes)
    return signed(values.permute(_PLAIN_ORDER).reshape(rows, columns), bits)
