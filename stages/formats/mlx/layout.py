"""A model's family, and the tensors that an MLX folder makes of its weights."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from pipeline.errors import UserError, listed
from stages.families import built_in
from stages.models.family import Family
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.targets.layout import TargetTensor
from stages.targets.mlx_layout import MlxLayout


@lru_cache(maxsize=4)
def family_of(model: Model) -> tuple[MlxLayout, Any]:
    """The `MlxLayout` of the model's family, and transformers' config of its language model."""
    if not model.family.mlx:
        known: list[str] = []
        for family in built_in(Family):
            if family.mlx:
                known += family.model_types
        known.sort()
        raise UserError(
            f"quantkiln has no MLX layout for a {model.model_type}. That is our limit: it knows "
            f"{listed(known, 'and', limit=50)}. "
            "Add yours with model.family, or use another export."
        )
    return model.family.mlx(), model.live_config().get_text_config()


@lru_cache(maxsize=4)
def layout_of(model: Model, is_tied: bool) -> tuple[TargetTensor, ...]:
    layout, config = family_of(model)
    return layout.tensors(model, config, is_tied)


@lru_cache(maxsize=4)
def matrices_of(model: Model, is_tied: bool) -> tuple[TargetTensor, ...]:
    """The tensors that are quantized by default.

    Routers, gates and a table of positions are not: they are small and delicate.
    """

    def is_taken(info: WeightInfo) -> bool:
        is_token_table = info.kind in ("embedding", "head") and info.part != "positions"
        return info.is_quantized_by_default or is_token_table

    return tuple(tensor for tensor in layout_of(model, is_tied) if is_taken(tensor.first))


def module_of(tensor: TargetTensor) -> str:
    return tensor.name.removesuffix(".weight")
