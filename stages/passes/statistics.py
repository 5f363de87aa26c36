"""The calibration pass: per-channel extremes of every layer's activations.

They are kept by channel, so one pass serves any split into tensor-parallel ranks.
"""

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
_BYTES_PER_CHANNEL = 40  # that the cache holds of its extremes


@dataclass(frozen=True)
class Statistics:
    """The extremes that `Peaks` has observed."""

    layers: list[Part]  # and then the head's, if everything was observed

    def get(self, kind: str, layer: int, name: str) -> Extremes | None:
        """The extremes of one activation, or None if it was not observed, as for an idle expert.

        `kind` is "input" or "output" with a weight's name, or "reads" with "q", "k" or "v" for what
        attention reads. Of a fused set, only the first member's input is observed, unless
        everything is.
        """
        entry = self.layers[layer].tensors.get(f"{kind}:{name}")
        if entry is None:
            return None
        return Extremes(entry.read())

    def absmax(self, kind: str, layer: int, name: str) -> torch.Tensor:
        """Each channel's largest magnitude, or a single zero if nothing was seen."""
        extremes = self.get(kind, layer, name)
        if extremes is None:
            return torch.zeros(1)
        return extremes.absmax

    def norm_readers(self, layer: int) -> dict[str, list[str]]:
        """For each norm that can be smoothed, the weights that read it. All are given by name."""
        return dict(self.layers[layer].notes["readers"])


def usable_peak(peaks: torch.Tensor) -> torch.Tensor:
    """Raises peaks so that any grid's scale for them is above zero in float16.

    Where nothing was seen, 1 is a guess.
    """
    return peaks.where(peaks > 0, 1).clamp(min=2**-14)


@dataclass(frozen=True)
class Peaks(Pass):
    """Observes the input of each fused set, and whatever more its fields ask for.

    Its result is `Statistics`.
    """

    attention: bool = False  # q, k and v as attention reads them
    norms: bool = False  # the outputs of the norms that can be smoothed, and which layers read them
    everything: bool = False  # all inputs and outputs, with their means

    label = "calibrate"
    kind = "statistics"

    def samples_from(self, samples: Samples, store: Store) -> Samples:
        return without_variations(samples)

    def forward(self, layer: LayerVisit) -> None:
        from stages.runtime.trace import norm_readers

        table = layer.walk.model.table
        runner = layer.runner
        with runner.trying():
            readers = norm_readers(layer.layer, runner.probe) if self.norms else {}
        wanted = {f"input:{members[0].name}" for members in table.fused_sets}
        wanted |= {f"output:{norm.name}" for norm in readers}
        seen: dict[str, Extremes] = {}

        def observe(name: str, values: torch.Tensor) -> None:
            seen[name] = Extremes.of(values, self.everything) | seen.get(name)

        def observe_if_wanted(name: str, values: torch.Tensor) -> None:
            if name in wanted or self.everything:
                observe(name, values)

        def see_weight(call: WeightCall) -> None:
            observe_if_wanted(f"input:{call.info.name}", call.inputs)
            observe_if_wanted(f"output:{call.info.name}", call.outputs)

        def see_attention(call: AttentionCall) -> None:
            observe("reads:q", call.queries)
            observe("reads:k", call.keys)
            observe("reads:v", call.values)

        layer.run(weights=see_weight, attention=see_attention if self.attention else None)
        extremes = layer.walk.combined({name: observed.table for name, observed in seen.items()})
        if self.attention and layer.index in table.attention and "reads:k" not in extremes:
            raise UserError(
                "quantkiln cannot see this model's keys and values. That is our limit: use kv=none."
            )
        peak = max(layer.walk.ctx.peers.gather(float(layer.layer.peak)))
        reader_names = {}
        for norm, infos in readers.items():
            reader_names[norm.name] = [info.name for info in infos]
        notes = {"peak": peak, "readers": reader_names}
        layer.keep(extremes, notes)

    def at_head(self, head: HeadVisit) -> Findings:
        seen = None
        for number in head.streams[0]:
            seen = Extremes.of(head.inputs(number), means=True) | seen
        if not seen:
            return {}
        return {f"input:{HEAD_INPUT}": seen.table}

    def combine(self, name: str, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return (Extremes(one) | Extremes(other)).table

    def part_names(self, walk: Walk, step: Step) -> Sequence[str]:
        if step.method == "forward" or self.everything:
            return [step.name]
        return []

    def cost(self, walk: Walk) -> Cost:
        def cached_bytes() -> int:
            channels = 0
            for info in walk.model.table.weights:
                if info.is_linear and info.layer is not None:
                    channels += sum(info.shape)
            return _BYTES_PER_CHANNEL * channels

        return replace(super().cost(walk), cached=cached_bytes)

    def result(self, walk: Walk) -> Statistics:
        """Returns the statistics, and warns of overflows and of layers that saw nothing."""
        statistics = Statistics(walk.all_parts())
        peak = max(part.notes["peak"] for part in statistics.layers[: walk.layers])
        for warning in overflow(peak, walk.model):
            walk.ctx.warn(warning)
        unseen = []
        for members in walk.model.table.fused_sets:
            first = members[0]
            if not statistics.absmax("input", first.layer or 0, first.name).any():
                unseen.append(first.name)
        if unseen:
            walk.ctx.warn(
                f"{len(unseen)} layers saw no token, or only zeros (the manifest lists them), "
                f"first {unseen[0]}. Their scales are guesses: add calibration data.",
                {"unseen": unseen},
            )
        return statistics
