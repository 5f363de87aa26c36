"""A model's family, and the tensors that an MLX folder makes of its weights."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pipeline.errors import UserError, listed
from stages.formats.mlx.families import FAMILIES, Family
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.targets.layout import Spot, TargetTensor, To, places_of, spot_of, target_tensors


@lru_cache(maxsize=4)
def family_of(model: Model) -> tuple[Family, Any]:
    """With the config of its language model."""
    config = model.live_config().get_text_config()
    if config.model_type not in FAMILIES:
        raise UserError(
            f"quantkiln has no MLX layout for a {model.model_type}. That is our limit: it knows "
            f"{listed(sorted(FAMILIES), 'and', limit=40)}. Use another export, such as compressed_tensors."
        )
    if model.table.head is None:
        raise UserError(f"{model.folder} has no head that predicts tokens, which mlx-lm needs. Use another export.")
    return FAMILIES[config.model_type], config


@lru_cache(maxsize=4)
def layout_of(model: Model, is_tied: bool) -> tuple[TargetTensor, ...]:
    """Of the language model, without the layers that draft further tokens, which mlx-lm drops."""
    (family, config), table = family_of(model), model.table
    outside, inside = family.outside(config), family.inside(config)
    if family.head == "never" and not is_tied:
        raise UserError(f"mlx-lm has no place for a {config.model_type}'s own head. Use another export.")

    def placed() -> Iterator[tuple[WeightInfo, Spot, To]]:
        for info in table.weights:
            spot = spot_of(model, info)
            if not spot or (spot.layer or 0) >= table.sizes.layers:
                continue
            if spot.layer is not None:
                for to in places_of(spot, inside) or [To(spot.name)]:
                    yield info, spot, To(f"{family.layers}.{spot.layer}.{to.name}", *to.transforms)
            elif not (info is table.head and is_tied and family.head != "required"):
                yield from ((info, spot, to) for to in places_of(spot, outside) or [To(f"model.{spot.name}")])

    return tuple(target_tensors(placed()))


@lru_cache(maxsize=4)
def matrices_of(model: Model, is_tied: bool) -> tuple[TargetTensor, ...]:
    """Those that are quantized by default. Routers, gates and a table of positions are small and delicate."""

    def is_taken(info: WeightInfo) -> bool:
        return info.is_quantized_by_default or (info.kind in ("embedding", "head") and info.part != "positions")

    return tuple(tensor for tensor in layout_of(model, is_tied) if is_taken(tensor.first))


def module_of(tensor: TargetTensor) -> str:
    return tensor.name.removesuffix(".weight")
