"""The order in which TensorRT-LLM's mixed-precision kernels want integer weights. The file does not record it."""

from __future__ import annotations

from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from stages.models.sharding import KERNEL_TILE
from stages.numerics.packing import pack_bytes, signed, unpack_bytes, unsigned

ARCHITECTURES = ("sm75", "sm80", "sm86", "sm87", "sm89", "sm90", "sm120", "sm121")
ANY = "any"


def architecture_named(name: str, key: str) -> str:
    spelled = name.lower().replace("_", "").replace(".", "")
    spelled = f"sm{spelled}" if spelled.isdigit() else spelled
    if spelled in ("sm100", "sm103"):
        raise UserError(
            f"The kernel layout of {spelled} differs between TensorRT-LLM releases. Use {key}={ANY}."
        )
    if spelled not in (*ARCHITECTURES, ANY):
        raise UserError(
            f"{key}={name} is no known GPU. Choose from {listed([*ARCHITECTURES, ANY], limit=20)}."
        )
    return spelled


def interleaves(architecture: str, experts: bool) -> bool:
    return experts or architecture != "sm90"


def _axes(rows: int, columns: int, bits: int, interleaved: bool) -> tuple[int, ...]:
    """[N, K] cut so that the whole layout is one permutation of axes."""
    together = 16 // bits if interleaved else 1  # output channels whose tiles alternate
    return (
        rows // together,
        together,
        columns // KERNEL_TILE,
        KERNEL_TILE * bits // 128,
        16 // bits,
        4,
        2,
    )


def lay_out(codes: torch.Tensor, bits: int, interleaved: bool) -> torch.Tensor:
    """Signed codes [N, K] to the kernel's stream, in its container int8 [K, N*bits/8]."""
    rows, columns = codes.shape
    stream = (
        unsigned(codes, bits)
        .reshape(_axes(rows, columns, bits, interleaved))
        .permute(0, 2, 1, 3, 5, 6, 4)
    )
    return pack_bytes(stream.reshape(columns, rows), bits).view(torch.int8)


def read_out(stream: torch.Tensor, bits: int, interleaved: bool) -> torch.Tensor:
    columns, rows = stream.shape[0], stream.shape[1] * 8 // bits
    axes = _axes(rows, columns, bits, interleaved)
    values = unpack_bytes(stream.view(torch.uint8), bits).reshape(
        [axes[axis] for axis in (0, 2, 1, 3, 5, 6, 4)]
    )
    return signed(values.permute(0, 2, 1, 3, 6, 4, 5).reshape(rows, columns), bits)
