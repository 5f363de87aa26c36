"""Scales and zero points, in the forms that formats store them in."""

from __future__ import annotations

from dataclasses import replace

from pipeline.entry import Entry, upstream
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.tensorfile import dtype_name
from pipeline.work import Work
from stages.numerics.quantized import Quantized
from stages.sources.weights import FLOATS


def scales_as(weight: Quantized, dtype: torch.dtype, name: str) -> Entry:
    """In a narrower dtype, which must hold them: the codes were chosen for these very values."""
    problem = (
        f"The scales of {name} would be rounded when stored as {dtype_name(dtype)}. "
        "Set dtype= to the type that they have, or choose another export or quant.scale_precision."
    )
    scales, precision = weight.parts["scales"], weight.encoding.precision
    finer = (
        precision in FLOATS and torch.finfo(getattr(torch, precision)).eps < torch.finfo(dtype).eps
    )
    # Scales that are still to be computed will use all their digits. Stored ones may be coarser than their type.
    if finer and any(isinstance(each, Work) for each in upstream([scales])):
        raise UserError(problem)

    def cast(value: torch.Tensor) -> torch.Tensor:
        if not torch.equal((result := value.to(dtype)).float(), value):
            raise UserError(problem)
        return result

    return scales.map(cast, dtype=dtype)


def powers_of_two(exponents: Entry) -> Entry:
    """Scales that are stored in a byte each, as their exponent plus 127."""
    return exponents.map(
        lambda value: (value.view(torch.uint8).float() - 127).exp2(), dtype=torch.float32
    )


def exponents_of(scales: Entry) -> Entry:
    """The reverse of `powers_of_two`."""
    return scales.map(lambda value: (value.log2().round() + 127).byte(), dtype=torch.uint8)


def drop_unused_zeros(store: Store) -> None:
    """Some formats store zero points for a symmetric grid too, and the others must know which it is."""
    weights = {
        name: entry
        for name, entry in store.items()
        if isinstance(entry, Quantized) and "zeros" in entry.parts
    }
    if not any(weight.parts["zeros"].read().any() for weight in weights.values()):
        for name, weight in weights.items():
            encoding = replace(weight.encoding, grid=replace(weight.encoding.grid, symmetric=True))
            store[name] = Quantized(
                encoding, {part: each for part, each in weight.parts.items() if part != "zeros"}
            )
