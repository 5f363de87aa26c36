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

EXPONENT_BIAS = 127  # E8M0 stores a scale that is a power of two as its exponent plus this


def scales_as(weight: Quantized, dtype: torch.dtype, name: str) -> Entry:
    """Casts a weight's scales to a narrower dtype, and refuses if that would round them.

    The codes were chosen for these very values.
    """
    problem = (
        f"The scales of {name} would be rounded when stored as {dtype_name(dtype)}. "
        "Set dtype= to the type that they have, or choose another export or quant.scale_precision."
    )
    scales = weight.parts["scales"]
    precision = weight.encoding.precision
    if precision in FLOATS:
        is_finer = torch.finfo(getattr(torch, precision)).eps < torch.finfo(dtype).eps
        # Scales that a `Work` has yet to compute will use all their digits, so they are refused
        # while planning. Those from a file may fit all the same, which `cast` checks by value.
        if is_finer and any(isinstance(node, Work) for node in upstream([scales])):
            raise UserError(problem)

    def cast(value: torch.Tensor) -> torch.Tensor:
        narrowed = value.to(dtype)
        if not torch.equal(narrowed.float(), value):
            raise UserError(problem)
        return narrowed

    return scales.map(cast, dtype=dtype)


def powers_of_two(exponents: Entry) -> Entry:
    """Decodes scales that are stored in a byte each, as their biased exponent."""
    return exponents.map(
        lambda value: (value.view(torch.uint8).float() - EXPONENT_BIAS).exp2(), dtype=torch.float32
    )


def exponents_of(scales: Entry) -> Entry:
    """The reverse of `powers_of_two`."""
    return scales.map(
        lambda value: (value.log2().round() + EXPONENT_BIAS).byte(), dtype=torch.uint8
    )


def drop_unused_zeros(store: Store) -> None:
    """Makes the store's grids symmetric if all of its zero points are zero.

    Some formats store zero points for a symmetric grid too, and the others must know which it is.
    """
    weights = {}
    for name, entry in store.items():
        if isinstance(entry, Quantized) and "zeros" in entry.parts:
            weights[name] = entry
    if any(weight.parts["zeros"].read().any() for weight in weights.values()):
        return
    for name, weight in weights.items():
        grid = replace(weight.encoding.grid, symmetric=True)
        parts = {part: entry for part, entry in weight.parts.items() if part != "zeros"}
        store[name] = Quantized(replace(weight.encoding, grid=grid), parts)
