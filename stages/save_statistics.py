"""The stage that writes calibration statistics."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from pipeline import Context, Stage, Store
from pipeline.lazy import torch
from pipeline.work import Work
from stages.formats.statistics_files import KINDS, Table, as_bytes, file_name, table_of
from stages.models.model import Model, whole_model_of
from stages.models.table import WeightInfo
from stages.numerics.extremes import Extremes
from stages.passes.statistics import HEAD_INPUT, Peaks, Statistics


@dataclass(frozen=True)
class SaveStatistics(Stage):
    """inputs_stats.pth, outputs_stats.pth, key_stats.pth and value_stats.pth."""

    def run(self, store: Store, ctx: Context) -> None:
        model = whole_model_of(store)
        model.declared()
        observed = Peaks(attention=True, everything=True).plan(store, ctx)

        def content(kind: str) -> bytes:
            return as_bytes(named_table(kind, model, observed.result()))

        for kind in KINDS:
            ctx.save(file_name(kind), Work("tabulate", partial(content, kind), observed))


def named_table(kind: str, model: Model, observed: Statistics) -> Table:
    """Under the names of the family's own modules."""
    table = model.table
    if kind in ("key", "value"):
        layers = {
            f"{table.layers}.{layer}": observed.get("reads", layer, kind[0])
            for layer in table.attention
        }
        return table_of(kind, {name: each for name, each in layers.items() if each})

    def extremes(info: WeightInfo) -> Extremes | None:
        if info.part == "norm":
            return observed.get("input", table.sizes.layers, HEAD_INPUT)
        return (
            None
            if info.layer is None
            else observed.get(kind.removesuffix("s"), info.layer, info.name)
        )

    norms: dict[str, Extremes] = {}
    linears: dict[str, Extremes] = {}
    for stored in table.stored_with(set(table.weights)):
        for group in stored.groups:
            name = stored.name if len(stored.groups) == 1 else f"{stored.name}.{group[0].expert}"
            is_norm = len(group[0].shape) == 1
            parts = [extremes(info) for info in (group if kind == "outputs" else group[:1])]
            if all(parts) and (kind == "outputs" or not is_norm):
                (norms if is_norm else linears)[name] = Extremes(
                    torch.cat([part.table for part in parts if part], 1)
                )
    return table_of(kind, norms | linears)
