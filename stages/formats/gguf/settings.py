"""What a model computes, between transformers' config and the keys under a GGUF file's architecture."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError, listed, refuse
from stages.formats.gguf.container import weight_shape
from stages.formats.gguf.layout import family_of, layout_of
from stages.models.family import Family
from stages.models.live import live_config
from stages.models.model import Model
from stages.models.obeyed import USEFUL_CONTEXT, declared_settings, undeclared_settings
from stages.targets import gguf_rope
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import HEAD_SIZE, HEADS, KV_HEADS, WINDOW, GgufLayout
from stages.targets.gguf_rope import Metadata
from stages.targets.transforms import Shape

DRAFTS = "nextn_predict_layers"
# Keys that llama.cpp obeys, with the values that change nothing.
_OBEYED = {
    gguf_rope.GAIN: 1.0, "rope.scaling.alpha": 0.0, "rope.scale_linear": 1.0, "rope.scaling.factor": 1.0,
    "attention.causal": True, "attention.temperature_scale": 0.0, "embedding_length_out": 0, "expert_group_count": 1,
    "rope.dimension_count": None, "attention.value_length": None, "expert_gating_func": None, "ssm.group_count": None,
    gguf_rope.FREQUENCIES: None,
}  # fmt: skip


def settings_for(model: Model, is_tied: bool, warn: Callable[[str], None]) -> Metadata:
    """What the file cannot say is refused."""
    (family, config), layout = family_of(model), layout_of(model, is_tied)
    shapes = {tensor.name: tensor.shape for tensor in layout}
    settings = family.settings(config, shapes)
    read_back = live_config(
        config_for(family, _filled(family, settings), shapes), model.folder, False
    )
    own, assumed = _computing(config, family), _computing(read_back, family)
    if (window := own.get("sliding_window")) and WINDOW not in settings:
        # Within one window, the layers that slide compute what full ones would.
        if window >= min(USEFUL_CONTEXT, settings["context_length"]):
            own = {
                key: value
                for key, value in own.items()
                if key not in ("sliding_window", "layer_types")
            }
        if USEFUL_CONTEXT <= window < settings["context_length"]:
            warn(
                f"llama.cpp has no sliding window in this family, so the file's context length is {window}."
            )
            settings["context_length"] = window
    refuse(
        f"llama.cpp would run this {family.architecture} with {key}={assumed.get(key)}, and the model has {value}. "
        "Use another export."
        for key, value in own.items()
        if not are_same(value or None, assumed.get(key) or None)
    )
    return settings


def _computing(config: Any, family: GgufLayout) -> Config:
    settings = declared_settings(config) | undeclared_settings(config)
    return {key: value for key, value in settings.items() if key not in family.inert}


def settings_in(
    metadata: Metadata, tensors: Mapping[str, Entry], known: Sequence[Family]
) -> tuple[GgufLayout, Metadata]:
    """A file's, with the defaults that llama.cpp fills in, and without the layers that draft further tokens."""
    name = metadata["general.architecture"]
    own = {
        key.removeprefix(f"{name}."): value
        for key, value in metadata.items()
        if key.startswith(f"{name}.")
    }
    layouts = [kind() for family in known for kind in family.gguf]
    of_architecture = [layout for layout in layouts if layout.architecture == name]
    marked = [layout for layout in of_architecture if layout.marker and own.get(layout.marker)]
    fitting = marked or [layout for layout in of_architecture if not layout.marker]
    if name == "clip":
        raise UserError(
            "This GGUF file is a vision tower. Name the folder that has it and its language model."
        )
    if not fitting:
        names = listed(sorted({layout.architecture for layout in layouts}), "and", limit=40)
        raise UserError(
            f"This GGUF file is a {name!r}. That is past our limit: quantkiln reads {names}."
        )
    most = max(weight_shape(entry)[0] for entry in tensors.values())
    if own["block_count"] > len(tensors) or own.get("expert_count", 0) > most:
        raise ValueError("it counts more layers or experts than it has tensors for")
    factors = {name: tensors[name].read().tolist() for name in gguf_rope.TENSORS if name in tensors}
    own["block_count"] -= own.pop(DRAFTS, 0)
    return fitting[0], _filled(fitting[0], own | factors)


def _filled(family: GgufLayout, own: Metadata) -> Metadata:
    size = own.get(HEAD_SIZE) or own["embedding_length"] // own[HEADS]
    sizes = dict.fromkeys((HEAD_SIZE, "attention.value_length", "rope.dimension_count"), size)
    scales = {"embedding_scale": 1.0, "residual_scale": 1.0, "attention.scale": size**-0.5}
    return (
        sizes | scales | {"rope.freq_base": 10000.0, KV_HEADS: own[HEADS]} | family.defaults | own
    )


def config_for(family: GgufLayout, settings: Metadata, shapes: Mapping[str, Shape]) -> Config:
    return {
        "model_type": family.model_type,
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "pad_token_id": None,
        **family.config(settings, shapes),
    }


def refuse_unmodelled(settings: Metadata, model: Model) -> None:
    """A file's keys that llama.cpp obeys must be those of the model that was read from it."""
    ours = _filled(family_of(model)[0], settings_for(model, model.table.tied, lambda _: None))
    own = settings | (
        {"rope.scaling.factor": 1.0} if settings.get("rope.scaling.type") == "none" else {}
    )
    for key, neutral in _OBEYED.items():
        is_given = own.get(key) or (
            key in own and key == "attention.causal"
        )  # a zero stands for no value
        if is_given and own[key] != neutral and not are_same(own[key], ours.get(key, neutral)):
            raise UserError(
                f"llama.cpp obeys this file's {key}, and no {model.model_type} of transformers computes so. "
                "That is our limit: start from the model that the file was made from."
            )


def differences(own: Metadata, wanted: Metadata) -> Iterator[str]:
    for key in {**wanted, **own}:
        if not are_same(found := own.get(key), expected := wanted.get(key)):
            shown = f": {found}, and not {expected}" if len(f"{found}{expected}") < 60 else ""
            yield f"The file's {key} is not the source's{shown}."


def are_same(own: Any, wanted: Any) -> bool:
    if own != wanted and isinstance(own, list) and isinstance(wanted, list):
        return len(own) == len(wanted) and all(map(are_same, own, wanted))
    return (
        math.isclose(own, wanted, rel_tol=1e-5)
        if type(own) is type(wanted) is float
        else bool(own == wanted)
    )
