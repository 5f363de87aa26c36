"""The stage that writes calibration statistics."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from pipeline import Context, Stage, Store
from pipeline.entry import Work
from pipeline.lazy import torch
from stages.formats.statistics_files import KINDS, Table, as_bytes, file_name, table_of
from stages.models.model import Model, whole_model_of
from stages.models.spec import Module
from stages.models.statistics import Statistics, statistics
from stages.numerics.extremes import Extremes


@dataclass(frozen=True)
class SaveStatistics(Stage):
    """inputs_stats.pth, outputs_stats.pth, key_stats.pth and value_stats.pth."""

    def run(self, store: Store, ctx: Context) -> None:
        model, observed = whole_model_of(store), statistics(store, ctx, everything=True)

        def content(kind: str) -> bytes:
            return as_bytes(named_table(kind, model, observed.result()))

        for kind in KINDS:
            ctx.save(file_name(kind), Work("tabulate", partial(content, kind), observed))


def named_table(kind: str, model: Model, observed: Statistics) -> Table:
    """Under the names of the family's own modules."""
    family, spec = model.architecture, model.spec
    if kind in ("key", "value"):
        layers = {
            f"{family.layers}.{layer}": observed.get("reads", Module(kind[0], layer)) for layer in range(spec.layers)
        }
        return table_of(kind, {name: each for name, each in layers.items() if each})
    norms: dict[str, Extremes] = {}
    linears: dict[str, Extremes] = {}
    for place in family.places(spec, unstacked=range(spec.layers)):
        for group in place.groups:
            name = place.name if len(place.groups) == 1 else f"{place.name}.{group[0].expert}"
            is_norm = len(spec.shape(group[0].role)) == 1
            parts = [observed.get(kind[:-1], module) for module in (group if kind == "outputs" else group[:1])]
            if all(parts) and (kind == "outputs" or not is_norm):
                (norms if is_norm else linears)[name] = Extremes(torch.cat([part.table for part in parts if part], 1))
    return table_of(kind, norms | linears)
