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
    """Writes inputs_stats.pth, outputs_stats.pth, key_stats.pth and value_stats.pth."""

    def run(self, store: Store, ctx: Context) -> None:
        model = whole_model_of(store)
        model.declared()  # refuses a family that has no declaration
        observed = Peaks(attention=True, everything=True).plan(store, ctx)

        def content(kind: str) -> bytes:
            return as_bytes(named_table(kind, model, observed.result()))

        for kind in KINDS:
            ctx.save(file_name(kind), Work("tabulate", partial(content, kind), observed))


def named_table(kind: str, model: Model, observed: Statistics) -> Table:
    """One kind of statistics, under the names of the family's own modules."""
    if kind in ("key", "value"):
        return table_of(kind, _by_attention_layer(kind, model, observed))
    return table_of(kind, _by_module(kind, model, observed))


def _by_attention_layer(kind: str, model: Model, observed: Statistics) -> dict[str, Extremes]:
    """The extremes of the keys or of the values, by the name of each layer that has them."""
    which = "k" if kind == "key" else "v"
    layers = {}
    for layer in model.table.attention:
        if extremes := observed.get("reads", layer, which):
            layers[f"{model.table.layers}.{layer}"] = extremes
    return layers


def _by_module(kind: str, model: Model, observed: Statistics) -> dict[str, Extremes]:
    """The extremes of the modules' inputs or outputs. Norms come first, and have only outputs."""
    table = model.table

    def extremes_of(info: WeightInfo) -> Extremes | None:
        if info.part == "norm":  # the last norm, whose output is the head's input
            return observed.get("input", table.sizes.layers, HEAD_INPUT)
        if info.layer is None:
            return None
        return observed.get(kind.removesuffix("s"), info.layer, info.name)

    norms: dict[str, Extremes] = {}
    linears: dict[str, Extremes] = {}
    for stored in table.stored_with(set(table.weights)):
        for group in stored.groups:
            is_norm = len(group[0].shape) == 1
            # The weights of a group read the same input, and their outputs lie side by side.
            members = group if kind == "outputs" else group[:1]
            parts = [extremes_of(info) for info in members]
            if not all(parts) or (is_norm and kind != "outputs"):
                continue
            name = stored.name
            if len(stored.groups) != 1:
                name += f".{group[0].expert}"
            modules = norms if is_norm else linears
            modules[name] = Extremes(torch.cat([part.table for part in parts if part], 1))
    return norms | linears
