"""The calibration pass: per-channel extremes of every layer's activations, once for all ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pipeline.cache import Part
from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.work import Work
from stages.data.samples import SAMPLES
from stages.data.variations import without_variations
from stages.models.model import whole_model_of
from stages.numerics.extremes import Extremes
from stages.passes.duration import Duration
from stages.passes.footprint import Footprint, budget_for
from stages.passes.overflow import overflow

HEAD_INPUT = "head"  # the name under which the last layer's statistics hold it


@dataclass(frozen=True)
class Subjects:
    """What is observed besides the input of each fused set."""

    attention: bool = False  # q, k and v as attention reads them
    norms: bool = False  # the outputs of the norms that can be smoothed, and which layers read them
    everything: bool = False  # all inputs and outputs, with their means


@dataclass(frozen=True)
class Statistics:
    layers: list[Part]

    def get(self, kind: str, layer: int, name: str) -> Extremes | None:
        """None for an expert that saw no token. `kind` and `name` are what a `Watch` is shown."""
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


def statistics(store: Store, ctx: Context, subjects: Subjects) -> Work[Statistics]:
    """Of the model as it is in the store now."""
    store = store.copy()
    model, samples = whole_model_of(store), SAMPLES.require(store)

    def gather() -> Statistics:
        with ctx.cached_result("statistics", samples.digest(), subjects) as cached:
            parts = [cached.get(str(index)) for index in range(model.table.sizes.layers)]
            if not all(parts):
                _observe(store, ctx, subjects, parts, cached.put)
        statistics = Statistics([part for part in parts if part])
        for warning in overflow(max(part.notes["peak"] for part in statistics.layers), model):
            ctx.warn(warning)
        inputs = ((members[0].layer or 0, members[0].name) for members in model.table.fused_sets)
        if unseen := [name for layer, name in inputs if not statistics.absmax("input", layer, name).any()]:
            ctx.warn(
                f"{len(unseen)} layers saw no token, or only zeros (the manifest lists them), first {unseen[0]}. "
                "Their scales are guesses: add calibration data.",
                {"unseen": unseen},
            )
        return statistics

    needs = Footprint(ctx, model, samples).calibrate()
    matrices = [info for info in model.table.weights if info.is_linear and info.layer is not None]
    needs |= {
        "cached": lambda: sum(40 * sum(info.shape) for info in matrices),
        "seconds": Duration(ctx, model, samples).calibrate,
    }
    return Work("calibrate", gather, samples.drawn, *store.values(), key=lambda: ctx.outline(subjects), **needs)


def _observe(
    store: Store, ctx: Context, subjects: Subjects, parts: list[Part | None], put: Callable[..., Part]
) -> None:
    from stages.runtime.runner import Runner
    from stages.runtime.trace import norm_readers

    runner = Runner(store, budget_for(ctx), sees_attention=subjects.attention)
    table, seen = runner.model.table, dict[str, Extremes]()
    wanted = {f"input:{members[0].name}" for members in table.fused_sets} | {f"reads:{which}" for which in "qkv"}

    def watch(kind: str, name: str, values: torch.Tensor) -> None:
        if (key := f"{kind}:{name}") in wanted or subjects.everything:
            seen[key] = Extremes.of(values, subjects.everything) | seen.get(key)

    inputs = runner.embed(without_variations(SAMPLES.require(store)).batches(ctx))
    with ctx.progress.track("calibrate", len(parts)) as advance:
        for layer in runner.layers():
            index = layer.index
            with runner.trying():
                readers = norm_readers(layer, runner.probe) if subjects.norms else {}
            wanted |= {f"output:{norm.name}" for norm in readers}
            layer.watch = None if parts[index] else watch
            for number in inputs:
                layer.track(layer.advance(inputs, number))
                if subjects.everything and index + 1 == len(parts):
                    watch("input", HEAD_INPUT, runner.head_inputs(inputs, number))
            layer.check()
            if not parts[index]:
                shares = ctx.peers.gather((float(layer.peak), {key: each.table.cpu() for key, each in seen.items()}))
                merged: dict[str, Extremes] = {}
                for _, share in shares:
                    merged |= {key: Extremes(values) | merged.get(key) for key, values in share.items()}
                if subjects.attention and index in table.attention and "reads:k" not in merged:
                    raise UserError(
                        "quantkiln cannot see this model's keys and values. That is our limit: use kv=none."
                    )
                notes = {
                    "peak": max(peak for peak, _ in shares),
                    "readers": {norm.name: [info.name for info in infos] for norm, infos in readers.items()},
                }
                parts[index] = put(str(index), {key: each.table for key, each in merged.items()}, notes)
            seen.clear()
            advance(1)
