"""quant_method "bitsandbytes", in 8 and 4 bits. It is only read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.formats.format import Source
from stages.formats.hf.folder import HuggingFace
from stages.formats.hf.stored_linear import StoredLinear
from stages.models.discovery import Shapes
from stages.numerics.grids import INT8, Encoding, Grid
from stages.numerics.quantized import Quantized
from stages.sources.weights import FLOATS, Tensors, finite

_STATE = ".quant_state.bitsandbytes__"
_PARAMETER = re.compile(r"\.(SCB|weight_format|weight\.(nested_)?(absmax|quant_map))$")


@dataclass(frozen=True)
class Codebook(Grid):
    """NF4 or FP4, whose sixteen levels come with each weight."""

    levels: tuple[float, ...] = ()

    def __str__(self) -> str:
        return "bitsandbytes' 4 bits"

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return torch.tensor(self.levels, device=codes.device)[codes.int()]


@dataclass(frozen=True)
class Bitsandbytes(HuggingFace):
    name = method = "bitsandbytes"

    @classmethod
    def float_shapes(cls, entries: Mapping[str, Entry]) -> Shapes:
        shapes = {
            name: each.shape
            for name, each in entries.items()
            if not (_STATE in name or _PARAMETER.search(name))
        }
        states = {
            name.partition(_STATE)[0]: _settings(each)
            for name, each in entries.items()
            if _STATE in name
        }
        return shapes | {name: tuple(state["shape"]) for name, state in states.items()}

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        """Outputs come first, even where the float layer is transposed."""
        tensors, stored, (rows, columns) = linear.tensors, linear.stored, linear.shape
        if linear.has("SCB"):
            if (
                linear.has("weight_format")
                and linear.take("weight_format", (), ("uint8",)).read().item()
            ):
                raise UserError(
                    f"{source.folder} has its 8 bits in a GPU's tiles. Load it, and save it again."
                )
            scales = linear.scale("SCB", rows).map(lambda peaks: peaks / INT8.high).reshape(rows, 1)
            codes = tensors.take(stored.tensor, (rows, columns), ("int8",))
            return Quantized(
                Encoding(INT8, precision="float32"), {"codes": codes, "scales": scales}
            )
        names = (f"{stored.tensor}{_STATE}{kind}" for kind in ("nf4", "fp4"))
        if not (state := next(filter(tensors.__contains__, names), None)):
            return None
        settings = _settings(tensors.take(state, tensors.entries[state].shape, ("uint8",)))
        levels, block = (
            tensors.take(f"{stored.tensor}.quant_map", (16,)).read().tolist(),
            settings["blocksize"],
        )
        group = math.gcd(block, columns)  # blocks run on from one row into the next
        scales = _peaks(tensors, stored.tensor, settings, -(-rows * columns // block)).map(
            lambda peaks: peaks.repeat_interleave(block // group)[: rows * columns // group].view(
                rows, -1
            ),
            shape=(rows, columns // group),
        )
        parts = {"codes": _codes(tensors, stored.tensor, rows, columns), "scales": scales}
        return Quantized(
            Encoding(Codebook("nonlinear", 4, levels=tuple(levels)), (1, group), "float32"), parts
        )


def _settings(state: Entry) -> dict[str, Any]:
    return dict(json.loads(bytes(state.read().tolist())))


def _codes(tensors: Tensors, name: str, rows: int, columns: int) -> Entry:
    """The first of two is in a byte's high half. For FSDP, the bytes are stored as floats."""
    width = tensors.entries[name].dtype.itemsize if name in tensors else 1

    def unpacked(stored: torch.Tensor) -> torch.Tensor:
        pairs = stored.view(torch.uint8).flatten()
        return torch.stack([pairs >> 4, pairs & 15], -1).view(rows, columns)

    stored = tensors.take(name, (rows * columns // 2 // width, 1), ("uint8", *FLOATS))
    return stored.map(unpacked, shape=(rows, columns), dtype=torch.uint8)


def _peaks(tensors: Tensors, name: str, settings: Mapping[str, Any], count: int) -> Entry:
    """Each block's largest magnitude. Double quantization stores those less their mean, in blocks of their own."""
    if not (block := settings.get("nested_blocksize")):
        return finite(tensors.take(f"{name}.absmax", (count,)), name, torch.float32)

    def decoded(codes: torch.Tensor, levels: torch.Tensor, peaks: torch.Tensor) -> torch.Tensor:
        return levels[codes.int()] * peaks.repeat_interleave(block)[:count] + float(
            settings["nested_offset"]
        )

    levels = tensors.take(f"{name}.nested_quant_map", (256,), ("float32",))
    peaks = tensors.take(f"{name}.nested_absmax", (-(-count // block),), ("float32",))
    codes = tensors.take(f"{name}.absmax", (count,), ("uint8",))
    return finite(codes.map(decoded, levels, peaks, dtype=torch.float32), name, torch.float32)
