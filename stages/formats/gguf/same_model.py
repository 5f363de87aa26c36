"""Checks that the tensors of a converter's file that match no weight are of the same model.

They go into the output as the file has them, so those of another revision would make a model that
never existed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from pipeline.entry import Entry
from pipeline.lazy import torch
from stages.formats.gguf.matching import matrices_in
from stages.sources.weights import in_row_blocks

# Two small tensors that differ by less than this share, and are not equal, are revisions of one.
NEAR = 0.1
# A factor nearer to 1 than this is a fine-tune's doing, and no converter's.
LEAST_SCALING = 0.02
_BFLOAT16_ERROR = 2**-7  # the share by which rounding may have moved a scaled weight


def foreign_matrix(
    matrices: Mapping[str, Entry], weights: Iterable[Entry], dtype: torch.dtype
) -> str | None:
    """The name of one of a layer's matrices that is not made of these weights, or None.

    A matrix may be a weight times a factor. The rest must be the weights' values in another order.
    """
    weights = [weight for weight in weights if len(weight.shape) > 1]
    unexplained = {}
    for name, matrix in matrices.items():
        if not any(_is_scaled(matrix, weight) for weight in weights):
            unexplained[name] = matrix
    if not unexplained:
        return None
    # No value may occur more often in the matrices than in the weights.
    surplus = _histogram(unexplained.values(), dtype) - _histogram(weights, dtype)
    if (surplus[1:] > 0).any():  # zeros may be padding
        return next(iter(unexplained))
    return None


def _is_scaled(matrix: Entry, weight: Entry) -> bool:
    """Whether the file's matrix is the weight times a factor, to judge by their first rows."""
    if matrix.shape != weight.shape:
        return False
    ours = _first_rows(weight)
    theirs = _first_rows(matrix)
    rows = min(len(ours), len(theirs))
    ours = ours[:rows]
    theirs = theirs[:rows]
    factor = float((ours * theirs).sum() / ours.square().sum())  # by least squares
    if abs(factor - 1) > LEAST_SCALING:
        error = (theirs - factor * ours).norm()
        return bool(error <= _BFLOAT16_ERROR * theirs.norm())
    return False


def _first_rows(entry: Entry) -> torch.Tensor:
    first_matrix = matrices_in(entry)[0]
    return in_row_blocks(first_matrix)[0].read().float()


def _histogram(entries: Iterable[Entry], dtype: torch.dtype) -> torch.Tensor:
    """How often each value of bfloat16 occurs. Zero comes first."""
    counts = torch.zeros(1 << 16, dtype=torch.int64)
    for entry in entries:
        for matrix in matrices_in(entry):
            for block in in_row_blocks(matrix):
                bits = block.read().to(dtype).to(torch.bfloat16).flatten().view(torch.int16)
                counts += torch.bincount(bits.int() & 0xFFFF, minlength=len(counts))
    return counts


def foreign_small_tensor(tensors: Mapping[str, Entry], weights: Iterable[Entry]) -> str | None:
    """The name of a layer's norm, bias or router that is nearly, but not quite, a weight, or None.

    One that is far from every weight passes, since a converter may have computed it from one.
    """
    sizes = {math.prod(entry.shape) for entry in tensors.values()}
    ours = [entry.read().float().flatten() for entry in weights if math.prod(entry.shape) in sizes]
    ours += [values + 1 for values in ours]  # a converter adds 1 to some families' norms
    for name, entry in tensors.items():
        values = entry.read().float().flatten()
        alike = [other for other in ours if len(other) == len(values)]
        if any(_has_same_values(values, other, entry.dtype) for other in alike):
            continue
        if any((values - other).norm() < NEAR * other.norm() for other in alike):
            return name
    return None


def _has_same_values(values: torch.Tensor, other: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether `other`, rounded to `dtype`, has the same values in any order."""
    rounded = other.to(dtype).float()
    return torch.allclose(values.sort().values, rounded.sort().values, rtol=1e-6, atol=1e-7)
