"""What an engine does to the scales of fused sets and experts while it loads them."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.entry import Entry
from pipeline.store import Store
from stages.models.model import model_of
from stages.models.table import WeightInfo
from stages.numerics.quantized import Quantized, largest
from stages.numerics.rounding import round_to


def quantized_among(store: Store, infos: Sequence[WeightInfo]) -> dict[str, Quantized]:
    return {
        info.weight: entry for info in infos if isinstance(entry := store[info.weight], Quantized)
    }


def with_fused_scales(store: Store) -> Store:
    """The weights that an engine computes with."""
    table, loaded = model_of(store).table, store.copy()
    for members in table.fused_sets:
        if weights := quantized_among(loaded, members):
            loaded.update(zip(weights, with_one_scale(list(weights.values())), strict=True))
    for infos in table.input_sets:
        if static := {
            name: w
            for name, w in quantized_among(loaded, infos).items()
            if "input_scale" in w.parts
        }:
            scale = largest([weight.parts["input_scale"] for weight in static.values()])
            loaded |= {
                name: Quantized(w.encoding, w.parts | {"input_scale": scale})
                for name, w in static.items()
            }
    return loaded


def unequal_scale_warnings(store: Store) -> list[str]:
    """Where the stored scales are not those that will be used. Reads the scales."""
    table, found = model_of(store).table, []
    checks = [("input_scale", infos, "takes the largest") for infos in table.input_sets]
    checks += [
        ("scales", list(members), "rounds them again to the largest")
        for members in table.fused_sets
    ]
    checks += [
        ("global_scale", list(members), "computes wrong results") for members in table.fused_sets
    ]
    told = set()
    for part, infos, outcome in checks:
        weights = [w for w in quantized_among(store, infos).values() if part in w.parts]
        scales = {w.parts[part] for w in weights if part != "scales" or w.encoding.block == (0, 0)}
        if (
            part not in told
            and len(scales) > 1
            and len({scale.read().item() for scale in scales}) > 1
        ):
            told.add(part)
            what = "weight scales" if part == "scales" else part.replace("_", " ") + "s"
            found.append(
                f"Layers that are fused have unequal {what}, first at {infos[0].name}: vLLM {outcome}."
            )
    return found


def with_one_scale(members: Sequence[Quantized]) -> list[Quantized]:
    """A fused set as vLLM loads it: members with a smaller per-tensor scale are rounded again to the largest."""
    if len({member.parts["scales"] for member in members}) == 1 or members[0].encoding.block != (
        0,
        0,
    ):
        return list(members)
    scale = largest([member.parts["scales"] for member in members]).reshape(1, 1)

    def again(member: Quantized) -> Quantized:
        encoding = member.encoding
        codes = Entry(
            member.shape,
            encoding.grid.code_dtype,
            lambda w, s: round_to(w, encoding, {"scales": s}),
            member,
            scale,
        )
        return Quantized(encoding, member.parts | {"codes": codes, "scales": scale})

    return [again(member) for member in members]
