"""The four .pth files of Aphrodite's and LMDeploy's calibration, and the INT8 KV parameters made from two of them."""

from __future__ import annotations

import io
import struct
from collections.abc import Mapping
from pathlib import Path

from pipeline.errors import UserError, reading
from pipeline.lazy import torch
from pipeline.store import Fact
from stages.numerics.extremes import Extremes
from stages.sources.weights import load_pickle

Table = dict[str, dict[str, "torch.Tensor"]]
"""{statistic: {module name: float16 tensor}}"""

SAVED_STATISTICS = Fact[Path](
    "saved_statistics", "load"
)  # a folder of them, loaded in place of a model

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
    table: Table = {statistic: {} for statistic in KINDS[kind]}
    for name, extremes in modules.items():
        if not extremes.absmax.half().isfinite().all():
            raise UserError(
                f"The {kind} of {name} reach {extremes.absmax.max():.6g}, which these float16 files cannot hold."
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
    tables = []
    for kind in ("key", "value"):
        with reading(folder / file_name(kind), "Write it again with recipe=calibration_stats."):
            content = load_pickle(folder / file_name(kind))
            table: Table = {statistic: dict(content[statistic]) for statistic in _EXTREMES}  # type: ignore[call-overload]
            tables.append(table)
            layers = list(tables[0]["max"])
            for each in table.values():
                if (
                    not layers
                    or list(each) != layers
                    or not all(t.ndim == 2 and t.isfinite().all() for t in each.values())
                ):
                    raise ValueError(
                        "it does not hold a finite [KV heads, head size] for each layer"
                    )
    return tables


def kv_parameters(
    tables: list[Table], layer: int, rank: int, tp: int, symmetric: bool, padded: bool
) -> bytes:
    """Bare float32 values for K and then V: a scale and, unless symmetric and not `padded`, an offset."""
    values = []
    for table in tables:
        top, bottom, peak = (
            list(table[statistic].values())[layer].float().chunk(tp)[rank]
            for statistic in _EXTREMES
        )
        if symmetric:
            scale, offset = peak.max().item() / 127, [0.0] if padded else []
        else:
            scale, offset = (
                (top.max() - bottom.min()).item() / 255,
                [(top.max() + bottom.min()).item() / 2],
            )
        values += [max(scale, 2**-24), *offset]
    return struct.pack(f"<{len(values)}f", *values)
