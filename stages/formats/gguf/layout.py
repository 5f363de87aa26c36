"""A model's family, and the tensors that a GGUF file makes of its weights."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pipeline.errors import UserError, listed
from stages.formats.gguf.families import FAMILIES, Family
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.targets.layout import Spot, TargetTensor, To, places_of, spot_of, target_tensors

_ALWAYS_FLOAT = re.compile(r"norm|ffn_gate_inp|position_embd|ssm_conv1d|shortconv\.conv|per_layer_model_proj")


@lru_cache(maxsize=4)
def family_of(model: Model) -> tuple[Family, Any]:
    """With the config of its language model."""
    config = model.live_config().get_text_config()
    if not (family := next((each for each in FAMILIES[::-1] if each.fits(config)), None)):
        known = listed(sorted({name for each in FAMILIES for name in each.model_types}), "and", limit=40)
        raise UserError(
            f"quantkiln cannot write a {model.model_type} as GGUF. That is our limit: it writes {known}. "
            "Use another export, such as compressed_tensors."
        )
    if model.table.head is None:
        raise UserError(f"{model.folder} has no head that predicts tokens, which GGUF needs. Use another export.")
    return family, config


@lru_cache(maxsize=4)
def layout_of(model: Model, is_tied: bool) -> tuple[TargetTensor, ...]:
    """Of the language model. A tied head is left out where llama.cpp takes the embedding for it."""
    (family, config), table = family_of(model), model.table
    outside, inside = family.outside(config), family.inside(config)
    if family.head == "never" and not is_tied:
        raise UserError(f"llama.cpp has no place for a {family.architecture}'s own head. Use another export.")

    def placed() -> Iterator[tuple[WeightInfo, Spot, To]]:
        for info in table.weights:
            if not (spot := spot_of(model, info)) or (info is table.head and is_tied and family.head != "required"):
                continue
            if (spot.layer or 0) >= table.sizes.layers and not family.drafts:
                continue
            if not (places := places_of(spot, outside if spot.layer is None else inside)):
                raise UserError(f"quantkiln knows no place for {info.weight} in a GGUF file. Use another export.")
            for to in places:
                name = to.name if spot.layer is None else f"blk.{spot.layer}.{to.name}"
                yield info, spot, To(name + ".weight" * name.endswith("_exps"), *to.transforms)

    return tuple(target_tensors(placed()))


@lru_cache(maxsize=4)
def matrices_of(model: Model, is_tied: bool) -> tuple[TargetTensor, ...]:
    return tuple(filter(is_matrix, layout_of(model, is_tied)))


def is_matrix(tensor: TargetTensor) -> bool:
    """llama.cpp wants all others as float32."""
    return len(tensor.shape) > 1 and tensor.name.endswith(".weight") and not _ALWAYS_FLOAT.search(tensor.name)
