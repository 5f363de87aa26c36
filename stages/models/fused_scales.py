"""What an engine does to the scales of fused sets and experts while it loads them.

vLLM runs a fused set as one layer, which has room for only one of each per-tensor scale. There are
three such parts of a `Quantized`: `input_scale` is the static scale of the activations, `scales` is
the weights' if the encoding has one for the whole tensor, and `global_scale` is NVFP4's
second-level scale over its blocks' scales.
"""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.entry import Entry
from pipeline.store import Store
from stages.models.model import model_of
from stages.models.table import WeightInfo
from stages.numerics.quantized import Quantized, largest
from stages.numerics.rounding import round_to

_WHOLE_TENSOR = (0, 0)  # the block of an encoding with one scale for each tensor


def quantized_among(store: Store, infos: Sequence[WeightInfo]) -> dict[str, Quantized]:
    """The store's entries for those weights, by name, where they are quantized."""
    quantized = {}
    for info in infos:
        entry = store[info.weight]
        if isinstance(entry, Quantized):
            quantized[info.weight] = entry
    return quantized


def with_fused_scales(store: Store) -> Store:
    """A copy of the store, with the weights that an engine computes with.

    Each fused set gets its largest per-tensor weight scale, and each of `Table.input_sets` its
    largest input scale. Global scales are left alone.
    """
    table = model_of(store).table
    loaded = store.copy()
    for members in table.fused_sets:
        if weights := quantized_among(loaded, members):
            rescaled = with_one_scale(list(weights.values()))
            loaded.update(zip(weights, rescaled, strict=True))
    for infos in table.input_sets:
        weights = quantized_among(loaded, infos)
        static = {name: weight for name, weight in weights.items() if "input_scale" in weight.parts}
        if not static:
            continue
        scale = largest([weight.parts["input_scale"] for weight in static.values()])
        for name, weight in static.items():
            loaded[name] = Quantized(weight.encoding, weight.parts | {"input_scale": scale})
    return loaded


def unequal_scale_warnings(store: Store) -> list[str]:
    """Says where the stored scales are not those that will be used. It reads the scales."""
    table = model_of(store).table
    checks: list[tuple[str, str, Sequence[Sequence[WeightInfo]], str]] = [
        ("input_scale", "input scales", table.input_sets, "takes the largest"),
        ("scales", "weight scales", table.fused_sets, "rounds them again to the largest"),
        ("global_scale", "global scales", table.fused_sets, "computes wrong results"),
    ]
    warnings = []
    for part, what, sets, outcome in checks:
        for infos in sets:
            if _has_unequal_scales(store, infos, part):
                warnings.append(
                    f"Layers that are fused have unequal {what}, first at {infos[0].name}: "
                    f"vLLM {outcome}."
                )
                break
    return warnings


def _has_unequal_scales(store: Store, infos: Sequence[WeightInfo], part: str) -> bool:
    """Whether the weights differ in that part, where it is one scale for a whole tensor."""
    scales = set()
    for weight in quantized_among(store, infos).values():
        is_per_tensor = part != "scales" or weight.encoding.block == _WHOLE_TENSOR
        if part in weight.parts and is_per_tensor:
            scales.add(weight.parts[part])
    if len(scales) <= 1:  # one entry needs no reading
        return False
    return len({scale.read().item() for scale in scales}) > 1


def with_one_scale(members: Sequence[Quantized]) -> list[Quantized]:
    """A fused set as vLLM loads it.

    Members with a smaller per-tensor scale are rounded again to the largest.
    """
    scales = [member.parts["scales"] for member in members]
    if len(set(scales)) == 1 or members[0].encoding.block != _WHOLE_TENSOR:
        return list(members)
    scale = largest(scales).reshape(1, 1)

    def rounded_again(member: Quantized) -> Quantized:
        encoding = member.encoding
        codes = Entry(
            member.shape,
            encoding.grid.code_dtype,
            lambda weight, new_scale: round_to(weight, encoding, {"scales": new_scale}),
            member,
            scale,
        )
        return Quantized(encoding, member.parts | {"codes": codes, "scales": scale})

    return [rounded_again(member) for member in members]
