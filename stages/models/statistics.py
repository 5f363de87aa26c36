"""The calibration pass: per-channel extremes of every layer's activations, once for all ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.entry import Work
from pipeline.lazy import torch
from pipeline.store import Store
from stages.models.model import whole_model_of
from stages.models.passes import Samples, footprint, room_for
from stages.models.spec import NORM, Module
from stages.numerics.extremes import Extremes

_ESSENTIAL = {
    "input": ("q", "out", "up", "down"),  # one member of each fused set
    "output": ("attention_norm", "mlp_norm"),
    "reads": ("q", "k", "v"),
}


@dataclass(frozen=True)
class Statistics:
    layers: list[Part]

    def get(self, kind: str, module: Module) -> Extremes | None:
        """None for an expert that saw no token. `kind` is one that a `Watch` is shown."""
        entry = self.layers[-1 if module.layer is None else module.layer].tensors.get(f"{kind}:{module.name}")
        return None if entry is None else Extremes(entry.read())

    def absmax(self, kind: str, module: Module) -> torch.Tensor:
        found = self.get(kind, module)
        return torch.zeros(1) if found is None else found.absmax


def statistics(store: Store, ctx: Context, everything: bool = False) -> Work[Statistics]:
    """Of the model as it is in the store now. `everything` adds all inputs and outputs, and their means."""
    store = Store(store, store.facts)
    model = whole_model_of(store)
    samples: Samples = store.fact("samples", "calibrate")

    def gather() -> Statistics:
        with ctx.shelf("statistics", samples.digest(), everything) as shelf:
            parts = [shelf.get(str(index)) for index in range(model.spec.layers)]
            if not all(parts):
                _observe(store, ctx, everything, parts, shelf.put)
        statistics = Statistics([part for part in parts if part])
        peak = max(part.notes for part in statistics.layers)
        if peak > torch.finfo(model.dtype).max:
            ctx.warn(
                f"Activations reach {peak:.3g}, which overflows the model's dtype when served. Use dtype=bfloat16."
            )
        return statistics

    needs = footprint(ctx, model, samples, per_token=4 * model.spec.hidden, layers=1.5)
    return Work("calibrate", gather, samples.ids, *store.values(), **needs)


def _observe(store: Store, ctx: Context, everything: bool, parts: list[Part | None], put: Callable[..., Part]) -> None:
    from stages.models.runner import Runner, checked

    runner, seen = Runner(store, room_for(ctx)), dict[str, Extremes]()

    def watch(kind: str, module: Module, values: torch.Tensor) -> None:
        if everything or module.role in _ESSENTIAL[kind]:
            key = f"{kind}:{module.name}"
            seen[key] = Extremes.of(values, everything) | seen.get(key)

    hidden = runner.embed(store.facts["samples"].batches(ctx))
    with ctx.session.progress.track("calibrate", len(parts)) as advance:
        for layer in runner.layers():
            layer.watch, peak = None if parts[layer.index] else watch, 0.0
            norm = runner.final_norm() if layer.index + 1 == len(parts) else None
            for number in hidden:
                hidden[number] = output = layer(hidden[number])
                peak = max(peak, checked(output, layer.index))
                if norm:
                    watch("output", NORM, norm(output).flatten(0, 1))
            if not parts[layer.index]:
                shares = ctx.session.peers.gather((peak, {key: each.table.cpu() for key, each in seen.items()}))
                merged: dict[str, Extremes] = {}
                for _, share in shares:
                    merged |= {key: Extremes(table) | merged.get(key) for key, table in share.items()}
                tables = {key: each.table for key, each in merged.items()}
                parts[layer.index] = put(str(layer.index), tables, max(peak for peak, _ in shares))
            seen.clear()
            advance(1)
