"""The matrix products that calibration spends its time in, each by the device's fastest route."""

from __future__ import annotations

from functools import cache
from typing import Any

from pipeline.lazy import torch

# The columns of a strip. Narrower strips skip more of a symmetric product, but run slower.
STRIP = 192
GPU_STRIP = 2048


@cache
def fast_dtype(device: torch.device) -> torch.dtype:
    """Returns bfloat16 where the hardware multiplies it natively, and float32 elsewhere."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":  # which cannot give a float32 product of bfloat16 factors
        native = False
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Computes what `torch.nn.functional.linear` does, through oneDNN where that is faster."""
    rows = inputs.flatten(0, -2)
    is_native = rows.is_cpu and rows.dtype in (torch.float32, fast_dtype(rows.device))
    if not is_native or not len(rows) or not torch.backends.mkldnn.is_available():
        return torch.nn.functional.linear(inputs, weight, bias)
    # oneDNN uses the full vector width on every x86 processor, which the default BLAS does not.
    outputs = torch.ops.mkldnn._linear_pointwise(
        zero_padded(rows).contiguous(), weight.contiguous(), bias, "none", [], ""
    )
    return outputs[: len(rows)].unflatten(0, inputs.shape[:-1])  # type: ignore[no-any-return]


def zero_padded(rows: torch.Tensor) -> torch.Tensor:
    """Appends rows of zeros up to a round number.

    oneDNN compiles and keeps a kernel for every shape that it sees, so it should see few.
    """
    # A multiple of 16 that has at most four significant bits.
    multiple = 1 << max(4, len(rows).bit_length() - 4)
    spare = -len(rows) % multiple
    if not spare:
        return rows
    return torch.nn.functional.pad(rows, (0, 0, 0, spare))


def add_product(
    total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype
) -> None:
    """Adds left.T @ right to `total`, with the factors rounded to `dtype` and sums in float32.

    A product that is itself rounded to bfloat16 is no longer positive definite. A GPU multiplies a
    strip of rows at a time, as the total may be in RAM.
    """
    if not left.is_cpu:
        left = left.to(dtype)
        right = right.to(dtype)
        options: dict[str, Any] = {}
        if dtype != torch.float32:
            options["out_dtype"] = torch.float32
        for first in range(0, len(total), GPU_STRIP):
            strip = slice(first, first + GPU_STRIP)
            total[strip].add_(torch.mm(left[:, strip].T, right, **options).to(total.device))
    elif dtype == torch.float32:
        total.addmm_(left.T, right)
    else:  # in this mode, oneDNN itself rounds the float32 factors to bfloat16
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        before = matmul.fp32_precision
        matmul.fp32_precision = "bf16"
        try:
            total.addmm_(left.T, right)
        finally:
            matmul.fp32_precision = before


def add_gram(total: torch.Tensor, rows: torch.Tensor, dtype: torch.dtype) -> None:
    """Adds rows.T @ rows to `total`, for the upper triangle only. `mirrored` fills in the rest."""
    width = rows.shape[1]
    if rows.is_cpu:
        strip_width = max(STRIP, width // 8)
    else:
        strip_width = GPU_STRIP
        rows = rows.to(dtype)
    for first in range(0, width, strip_width):
        strip = slice(first, first + strip_width)
        add_product(total[strip, first:], rows[:, strip], rows[:, first:], dtype)


def times(rows: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    """Returns rows @ sums, where `sums` is a matrix of moments, such as the Gram matrix.

    A GPU takes a strip of the sums at a time, as they may be in RAM.
    """
    if rows.is_cpu:
        return rows @ sums
    product = rows.new_zeros(len(rows), sums.shape[1])
    for first in range(0, len(sums), GPU_STRIP):
        strip = slice(first, first + GPU_STRIP)
        product.addmm_(rows[:, strip], sums[strip].to(rows.device))
    return product


def mirrored(upper: torch.Tensor) -> torch.Tensor:
    """Fills the lower triangle from the upper one, in place.

    It takes a strip at a time, as a whole transpose would leave the processor's cache.
    """
    for first in range(0, upper.shape[-1], STRIP):
        strip = slice(first, first + STRIP)
        later = slice(first + STRIP, None)
        corner = upper[..., strip, strip]
        corner.copy_(corner.triu() + corner.triu(1).mT)
        upper[..., later, strip] = upper[..., strip, later].mT
    return upper
