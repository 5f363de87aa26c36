"""What an engine does to fused sets and experts while it loads them."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.store import Store
from stages.models.model import model_of
from stages.models.spec import Module, Spec
from stages.numerics.quantized import Quantized, largest
from stages.numerics.served import with_one_scale


def input_sets(spec: Spec) -> list[list[Module]]:
    """The modules that get one static input scale: a fused set, taken over all of a layer's experts."""
    sets: dict[tuple[int | None, str], list[Module]] = {}
    for members in spec.all_fused_sets:
        sets.setdefault((members[0].layer, members[0].role), []).extend(members)
    return list(sets.values())


def quantized_among(store: Store, modules: Sequence[Module]) -> dict[str, Quantized]:
    return {module.weight: entry for module in modules if isinstance(entry := store[module.weight], Quantized)}


def as_served(store: Store) -> Store:
    spec, served = model_of(store).spec, Store(store, store.facts)
    for members in spec.all_fused_sets:
        if weights := quantized_among(served, members):
            served.update(zip(weights, with_one_scale(list(weights.values())), strict=True))
    for modules in input_sets(spec):
        if static := _static(served, modules):
            scale = largest([weight.parts["input_scale"] for weight in static.values()])
            served |= {name: Quantized(w.encoding, w.parts | {"input_scale": scale}) for name, w in static.items()}
    return served


def serving_warnings(store: Store) -> list[str]:
    """Where the stored scales are not those that will be used. Reads the scales."""
    spec, found = model_of(store).spec, []
    checks = [("input_scale", modules, "takes the largest") for modules in input_sets(spec)]
    checks += [("scales", list(members), "rounds them again to the largest") for members in spec.all_fused_sets]
    checks += [("global_scale", list(members), "computes wrong results") for members in spec.all_fused_sets]
    told = set()
    for part, modules, outcome in checks:
        weights = [w for w in quantized_among(store, modules).values() if part in w.parts]
        scales = {w.parts[part] for w in weights if part != "scales" or w.encoding.block == (0, 0)}
        if part not in told and len(scales) > 1 and len({scale.read().item() for scale in scales}) > 1:
            told.add(part)
            what = "weight scales" if part == "scales" else part.replace("_", " ") + "s"
            found.append(f"Layers that are fused have unequal {what}, first at {modules[0].name}: vLLM {outcome}.")
    return found


def _static(store: Store, modules: Sequence[Module]) -> dict[str, Quantized]:
    return {name: weight for name, weight in quantized_among(store, modules).items() if "input_scale" in weight.parts}
