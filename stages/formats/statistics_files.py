"""The four .pth files of Aphrodite's and LMDeploy's calibration.

The INT8 KV parameters are made from two of them, the keys' and the values'.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, reading
from pipeline.lazy import torch
from pipeline.store import Fact
from stages.numerics.extremes import Extremes
from stages.sources.weights import load_pickle

Table = dict[str, dict[str, "torch.Tensor"]]
"""{statistic: {module name: float16 tensor}}"""

# A folder of these files, which is loaded in place of a model.
SAVED_STATISTICS = Fact[Path]("saved_statistics", "load")

_LEAST_SCALE = 2**-24  # the smallest positive float16

_EXTREMES = ("max", "min", "absmax")
KINDS = {
    "inputs": (*_EXTREMES, "mean", "absmean"),
    "outputs": (*_EXTREMES, "mean", "absmean"),
    "key": _EXTREMES,
    "value": _EXTREMES,
}


def file_name(kind: str) -> str:
    return f"{kind}_stats.pth"


def table_of(kind: str, modules: Mapping[str, Extremes]) -> Table:
    """The content of one kind's file, from what was observed at each module."""
    table: Table = {statistic: {} for statistic in KINDS[kind]}
    for name, extremes in modules.items():
        if not extremes.absmax.half().isfinite().all():
            raise UserError(
                f"The {kind} of {name} reach {extremes.absmax.max():.6g}, "
                "which these float16 files cannot hold."
            )
        named = extremes.named()
        for statistic in table:
            table[statistic][name] = named[statistic].half().cpu()
    return table


def as_bytes(table: Table) -> bytes:
    buffer = io.BytesIO()
    torch.save(table, buffer)
    return buffer.getvalue()


def read_kv_tables(folder: Path) -> list[Table]:
    """Reads the keys' table and the values', which must have the same layers."""
    tables = []
    for kind in ("key", "value"):
        file = folder / file_name(kind)
        with reading(file, "Write it again with recipe=calibration_stats."):
            content: Any = load_pickle(file)
            table: Table = {statistic: dict(content[statistic]) for statistic in _EXTREMES}
            tables.append(table)
            layers = list(tables[0]["max"])
            if not all(_covers(by_layer, layers) for by_layer in table.values()):
                raise ValueError("it does not hold a finite [KV heads, head size] for each layer")
    return tables


def _covers(by_layer: Mapping[str, torch.Tensor], layers: list[str]) -> bool:
    """Whether a statistic has a finite matrix for each of these layers, in their order."""
    if not layers or list(by_layer) != layers:
        return False
    return all(values.ndim == 2 and values.isfinite().all() for values in by_layer.values())


def kv_parameters(
    tables: list[Table], layer: int, rank: int, tp: int, symmetric: bool, padded: bool
) -> bytes:
    """The parameters of one layer and rank, as bare float32 values for K and then for V.

    Each has a scale and an offset. Symmetric ones have no offset, or a zero if they are `padded`.

    Over the rank's KV heads, a symmetric scale is absmax / 127. Otherwise the scale is (max - min)
    / 255, and the offset is (max + min) / 2. `tables` are the keys' and the values'.
    """

    def of_rank(by_layer: Mapping[str, torch.Tensor]) -> torch.Tensor:
        all_heads = list(by_layer.values())[layer]  # [KV heads, head size]
        return all_heads.float().chunk(tp)[rank]

    values = []
    for table in tables:
        if symmetric:
            scale = of_rank(table["absmax"]).max().item() / 127
            values.append(max(scale, _LEAST_SCALE))
            if padded:
                values.append(0.0)
        else:
            top = of_rank(table["max"]).max()
            bottom = of_rank(table["min"]).min()
            scale = (top - bottom).item() / 255
            offset = (top + bottom).item() / 2
            values += [max(scale, _LEAST_SCALE), offset]
    return struct.pack(f"<{len(values)}f", *values)
