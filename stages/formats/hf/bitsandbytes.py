"""The folder with quant_method "bitsandbytes", in 8 and 4 bits. It is only read."""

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

# A 4-bit weight's settings are JSON in a tensor, such as `weight.quant_state.bitsandbytes__nf4`.
_STATE = ".quant_state.bitsandbytes__"
# The other tensors that lie beside a quantized weight.
_BESIDE_WEIGHT = re.compile(r"\.(SCB|weight_format|weight\.(nested_)?(absmax|quant_map))$")


@dataclass(frozen=True)
class Codebook(Grid):
    """The grid of NF4 or FP4, whose sixteen levels come with each weight."""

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
        shapes = {}
        unpacked_shapes = {}  # a 4-bit weight is stored flat, and its settings have its shape
        for name, entry in entries.items():
            if _STATE in name:
                weight_name = name.partition(_STATE)[0]
                unpacked_shapes[weight_name] = tuple(_settings(entry)["shape"])
            elif not _BESIDE_WEIGHT.search(name):
                shapes[name] = entry.shape
        return shapes | unpacked_shapes

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        """Reads a layer. Its outputs come first, even where the float layer is transposed."""
        if linear.has("SCB"):
            return _read_8_bits(linear, source)
        for kind in ("nf4", "fp4"):
            state_name = f"{linear.stored.tensor}{_STATE}{kind}"
            if state_name in linear.tensors:
                return _read_4_bits(linear, state_name)
        return None


def _read_8_bits(linear: StoredLinear, source: Source) -> Quantized:
    """Reads int8 codes and SCB, which has each row's largest magnitude."""
    rows, columns = linear.shape
    if linear.has("weight_format"):
        is_tiled = linear.take("weight_format", (), ("uint8",)).read().item()
        if is_tiled:
            raise UserError(
                f"{source.folder} has its 8 bits in a GPU's tiles. Load it, and save it again."
            )
    scales = linear.scale("SCB", rows).map(lambda peaks: peaks / INT8.high).reshape(rows, 1)
    codes = linear.tensors.take(linear.stored.tensor, (rows, columns), ("int8",))
    return Quantized(Encoding(INT8, precision="float32"), {"codes": codes, "scales": scales})


def _read_4_bits(linear: StoredLinear, state_name: str) -> Quantized:
    tensors = linear.tensors
    name = linear.stored.tensor
    rows, columns = linear.shape
    state = tensors.take(state_name, tensors.entries[state_name].shape, ("uint8",))
    settings = _settings(state)
    levels = tensors.take(f"{name}.quant_map", (16,)).read().tolist()

    # bitsandbytes cuts the flattened weight into blocks, so one can span two rows. Our groups
    # cannot, so each block is split into groups that divide a row, which all get its absmax.
    block_size = settings["blocksize"]
    group_size = math.gcd(block_size, columns)

    def for_each_group(block_peaks: torch.Tensor) -> torch.Tensor:
        group_peaks = block_peaks.repeat_interleave(block_size // group_size)
        return group_peaks[: rows * columns // group_size].view(rows, -1)

    peaks = _peaks(tensors, name, settings, count=math.ceil(rows * columns / block_size))
    scales = peaks.map(for_each_group, shape=(rows, columns // group_size))
    codes = _codes(tensors, name, rows, columns)
    grid = Codebook("nonlinear", 4, levels=tuple(levels))
    return Quantized(Encoding(grid, (1, group_size), "float32"), {"codes": codes, "scales": scales})


def _settings(state: Entry) -> dict[str, Any]:
    return dict(json.loads(bytes(state.read().tolist())))


def _codes(tensors: Tensors, name: str, rows: int, columns: int) -> Entry:
    """Unpacks the 4-bit codes, of which the first of two is in a byte's high half.

    For FSDP, the bytes are stored as floats.
    """
    width = tensors.entries[name].dtype.itemsize if name in tensors else 1

    def unpacked(stored: torch.Tensor) -> torch.Tensor:
        pairs = stored.view(torch.uint8).flatten()
        return torch.stack([pairs >> 4, pairs & 15], -1).view(rows, columns)

    stored = tensors.take(name, (rows * columns // 2 // width, 1), ("uint8", *FLOATS))
    return stored.map(unpacked, shape=(rows, columns), dtype=torch.uint8)


def _peaks(tensors: Tensors, name: str, settings: Mapping[str, Any], count: int) -> Entry:
    """Returns the largest magnitude in each of `count` blocks.

    Double quantization stores those less their mean, quantized in blocks of their own.
    """
    nested_size = settings.get("nested_blocksize")
    if not nested_size:
        return finite(tensors.take(f"{name}.absmax", (count,)), name, torch.float32)

    def decoded(codes: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        centred = levels[codes.int()] * scales.repeat_interleave(nested_size)[:count]
        return centred + float(settings["nested_offset"])

    levels = tensors.take(f"{name}.nested_quant_map", (256,), ("float32",))
    nested_count = math.ceil(count / nested_size)
    scales = tensors.take(f"{name}.nested_absmax", (nested_count,), ("float32",))
    codes = tensors.take(f"{name}.absmax", (count,), ("uint8",))
    peaks = codes.map(decoded, levels, scales, dtype=torch.float32)
    return finite(peaks, name, torch.float32)
