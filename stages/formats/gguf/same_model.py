"""Whether the tensors of a converter's file that match no weight are of the same model all the same.

They go into the output as the file has them, so those of another revision would make a model that never existed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from pipeline.entry import Entry
from pipeline.lazy import torch
from stages.formats.gguf.matching import matrices_in
from stages.sources.weights import in_row_blocks

NEAR = 0.1  # two small tensors that differ by less than this share, and are not equal, are two revisions of one
LEAST_SCALING = 0.02  # a factor nearer to 1 than this is a fine-tune's doing, and no converter's


def foreign_matrix(
    matrices: Mapping[str, Entry], weights: Iterable[Entry], dtype: torch.dtype
) -> str | None:
    """One of a layer's, unless each is one of the weights times a factor, or all are their values in another order."""
    weights = [weight for weight in weights if len(weight.shape) > 1]
    others = [
        name
        for name, matrix in matrices.items()
        if not any(_is_scaled(matrix, weight) for weight in weights)
    ]
    if not others:
        return None
    surplus = _histogram((matrices[name] for name in others), dtype) - _histogram(weights, dtype)
    return others[0] if (surplus[1:] > 0).any() else None  # zeros may be padding


def _is_scaled(matrix: Entry, weight: Entry) -> bool:
    if matrix.shape != weight.shape:
        return False
    ours, theirs = (
        in_row_blocks(matrices_in(entry)[0])[0].read().float() for entry in (weight, matrix)
    )
    rows = min(len(ours), len(theirs))
    ours, theirs = ours[:rows], theirs[:rows]
    factor = float((ours * theirs).sum() / ours.square().sum())
    return abs(factor - 1) > LEAST_SCALING and bool(
        (theirs - factor * ours).norm() <= 2**-7 * theirs.norm()
    )


def _histogram(entries: Iterable[Entry], dtype: torch.dtype) -> torch.Tensor:
    """How often each value of bfloat16 occurs. Zero comes first."""
    counts = torch.zeros(1 << 16, dtype=torch.int64)
    for entry in entries:
        for block in (block for matrix in matrices_in(entry) for block in in_row_blocks(matrix)):
            bits = block.read().to(dtype).to(torch.bfloat16).flatten().view(torch.int16)
            counts += torch.bincount(bits.int() & 0xFFFF, minlength=len(counts))
    return counts


def foreign_small_tensor(tensors: Mapping[str, Entry], weights: Iterable[Entry]) -> str | None:
    """One of a layer's norms, biases and routers that is nearly one of the model's. A converter may have added one."""
    sizes = {math.prod(entry.shape) for entry in tensors.values()}
    own = [entry.read().float().flatten() for entry in weights if math.prod(entry.shape) in sizes]
    own += [values + 1 for values in own]
    for name, entry in tensors.items():
        values = entry.read().float().flatten()
        alike = [other for other in own if len(other) == len(values)]
        if any(_has_same_values(values, other, entry.dtype) for other in alike):
            continue
        if any((values - other).norm() < NEAR * other.norm() for other in alike):
            return name
    return None


def _has_same_values(values: torch.Tensor, other: torch.Tensor, dtype: torch.dtype) -> bool:
    return torch.allclose(
        values.sort().values, other.to(dtype).float().sort().values, rtol=1e-6, atol=1e-7
    )
