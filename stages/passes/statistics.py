"""The calibration pass: per-channel extremes of every layer's activations, once for all ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.cache import Part
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Cost
from stages.data.samples import Samples
from stages.data.variations import without_variations
from stages.numerics.extremes import Extremes
from stages.passes.layer_pass import Pass
from stages.passes.overflow import overflow
from stages.passes.walk import Findings, Step, Walk
from stages.runtime.calls import AttentionCall, WeightCall

if TYPE_CHECKING:
    from stages.passes.visits import HeadVisit, LayerVisit

HEAD_INPUT = "head"


@dataclass(frozen=True)
class Statistics:
    layers: list[Part]  # and then the head's, if everything was observed

    def get(self, kind: str, layer: int, name: str) -> Extremes | None:
        """None for an expert that saw no token. `kind` is a weight's "input" or "output", or what attention "reads"."""
        entry = self.layers[layer].tensors.get(f"{kind}:{name}")
        return None if entry is None else Extremes(entry.read())

    def absmax(self, kind: str, layer: int, name: str) -> torch.Tensor:
        found = self.get(kind, layer, name)
        return torch.zeros(1) if found is None else found.absmax

    def norm_readers(self, layer: int) -> dict[str, list[str]]:
        """By the names of weights."""
        return dict(self.layers[layer].notes["readers"])


def usable_peak(peaks: torch.Tensor) -> torch.Tensor:
    """Where nothing was seen, 1 is a guess. Elsewhere, any grid's scale for it is above zero in float16."""
    return peaks.where(peaks > 0, 1).clamp(min=2**-14)


@dataclass(frozen=True)
class Peaks(Pass):
    """Observes the input of each fused set, and what its fields add. Its result is `Statistics`."""

    attention: bool = False  # q, k and v as attention reads them
    norms: bool = False  # the outputs of the norms that can be smoothed, and which layers read them
    everything: bool = False  # all inputs and outputs, with their means

    label = "calibrate"
    kind = "statistics"

    def samples_from(self, samples: Samples, store: Store) -> Samples:
        return without_variations(samples)

    def forward(self, layer: LayerVisit) -> None:
        from stages.runtime.trace import norm_readers

        table, runner = layer.walk.model.table, layer.runner
        with runner.trying():
            readers = norm_readers(layer.layer, runner.probe) if self.norms else {}
        wanted = {f"input:{members[0].name}" for members in table.fused_sets}
        wanted |= {f"output:{norm.name}" for norm in readers}
        seen: dict[str, Extremes] = {}

        def observe(name: str, values: torch.Tensor) -> None:
            seen[name] = Extremes.of(values, self.everything) | seen.get(name)

        def see_weight(call: WeightCall) -> None:
            for name, values in (
                (f"input:{call.info.name}", call.inputs),
                (f"output:{call.info.name}", call.outputs),
            ):
                if name in wanted or self.everything:
                    observe(name, values)

        def see_attention(call: AttentionCall) -> None:
            for which, heads in zip("qkv", (call.queries, call.keys, call.values), strict=True):
                observe(f"reads:{which}", heads)

        layer.run(weights=see_weight, attention=see_attention if self.attention else None)
        extremes = layer.walk.combined({name: found.table for name, found in seen.items()})
        if self.attention and layer.index in table.attention and "reads:k" not in extremes:
            raise UserError(
                "quantkiln cannot see this model's keys and values. That is our limit: use kv=none."
            )
        notes = {
            "peak": max(layer.walk.ctx.peers.gather(float(layer.layer.peak))),
            "readers": {
                norm.name: [info.name for info in infos] for norm, infos in readers.items()
            },
        }
        layer.keep(extremes, notes)

    def at_head(self, head: HeadVisit) -> Findings:
        seen = None
        for number in head.streams[0]:
            seen = Extremes.of(head.inputs(number), means=True) | seen
        return {f"input:{HEAD_INPUT}": seen.table} if seen else {}

    def combine(self, name: str, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return (Extremes(one) | Extremes(other)).table

    def part_names(self, walk: Walk, step: Step) -> Sequence[str]:
        return [step.name] if step.method == "forward" or self.everything else []

    def cost(self, walk: Walk) -> Cost:
        matrices = [
            info for info in walk.model.table.weights if info.is_linear and info.layer is not None
        ]
        return replace(
            super().cost(walk), cached=lambda: sum(40 * sum(info.shape) for info in matrices)
        )

    def result(self, walk: Walk) -> Statistics:
        """Also warns of what the statistics show."""
        statistics = Statistics([part for step in walk.steps for part in walk.parts_of(step)])
        peak = max(part.notes["peak"] for part in statistics.layers[: walk.layers])
        for warning in overflow(peak, walk.model):
            walk.ctx.warn(warning)
        firsts = [members[0] for members in walk.model.table.fused_sets]
        unseen = [
            info.name
            for info in firsts
            if not statistics.absmax("input", info.layer or 0, info.name).any()
        ]
        if unseen:
            walk.ctx.warn(
                f"{len(unseen)} layers saw no token, or only zeros (the manifest lists them), first {unseen[0]}. "
                "Their scales are guesses: add calibration data.",
                {"unseen": unseen},
            )
        return statistics
