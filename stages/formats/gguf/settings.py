"""Translates between transformers' config and the keys under a GGUF file's architecture.

*Settings* are those keys without their prefix: block_count for llama.block_count. `family` is a
`GgufLayout` here, which translates in both directions for one architecture.
"""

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

DRAFTS = "nextn_predict_layers"  # the key that counts the layers that draft further tokens
_LONGEST_SHOWN = 60  # characters. Two values that take as many are left out of a message
# Keys that llama.cpp obeys, with the values that change nothing. None means that there is no such
# value, so whatever a file sets must be the model's.
_OBEYED = {
    gguf_rope.GAIN: 1.0,
    "rope.scaling.alpha": 0.0,
    "rope.scale_linear": 1.0,
    "rope.scaling.factor": 1.0,
    "attention.causal": True,
    "attention.temperature_scale": 0.0,
    "embedding_length_out": 0,
    "expert_group_count": 1,
    "rope.dimension_count": None,
    "attention.value_length": None,
    "expert_gating_func": None,
    "ssm.group_count": None,
    gguf_rope.FREQUENCIES: None,
}


def settings_for(model: Model, is_tied: bool, warn: Callable[[str], None]) -> Metadata:
    """A model's keys under its architecture. What the file cannot say is refused.

    To find that, the keys are turned back into a config, which must compute what the model's does.
    """
    family, config = family_of(model)
    shapes = {tensor.name: tensor.shape for tensor in layout_of(model, is_tied)}
    settings = family.settings(config, shapes)
    read_back = config_for(family, _filled(family, settings), shapes)
    config_of_file = live_config(read_back, model.folder, False)
    of_model = _computing(config, family)
    of_file = _computing(config_of_file, family)

    window = of_model.get("sliding_window")
    if window and WINDOW not in settings:
        # The file cannot state the sliding window. Up to a context of one window, the layers that
        # slide compute what full ones would, so there are three cases:
        # - The window is at least the context: the model passes as it is.
        # - It is shorter, but at least USEFUL_CONTEXT: the context is cut to it, with a warning.
        # - It is shorter than both: it stays in `of_model`, and is refused below.
        if window >= min(USEFUL_CONTEXT, settings["context_length"]):
            del of_model["sliding_window"]
            of_model.pop("layer_types", None)
        if USEFUL_CONTEXT <= window < settings["context_length"]:
            warn(
                "llama.cpp has no sliding window in this family, "
                f"so the file's context length is {window}."
            )
            settings["context_length"] = window

    problems = []
    for key, value in of_model.items():
        assumed = of_file.get(key)
        # All values that switch something off are alike.
        if not are_same(value or None, assumed or None):
            problems.append(
                f"llama.cpp would run this {family.architecture} with {key}={assumed}, "
                f"and the model has {value}. Use another export."
            )
    refuse(problems)
    return settings


def _computing(config: Any, family: GgufLayout) -> Config:
    """The settings of a config that change what the model computes."""
    settings = declared_settings(config) | undeclared_settings(config)
    return {key: value for key, value in settings.items() if key not in family.inert}


def settings_in(
    metadata: Metadata, tensors: Mapping[str, Entry], known: Sequence[Family]
) -> tuple[GgufLayout, Metadata]:
    """A file's layout, and its settings with the defaults that llama.cpp fills in.

    The layers that draft further tokens are not counted.
    """
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    settings = {}
    for key, value in metadata.items():
        if key.startswith(prefix):
            settings[key.removeprefix(prefix)] = value
    family = _layout_for(architecture, settings, known)
    # Stacked experts lie along a tensor's first axis, so their count cannot exceed the longest.
    most_rows = max(weight_shape(entry)[0] for entry in tensors.values())
    if settings["block_count"] > len(tensors) or settings.get("expert_count", 0) > most_rows:
        raise ValueError("it counts more layers or experts than it has tensors for")
    for name in gguf_rope.TENSORS:  # settings that a file holds as tensors
        if name in tensors:
            settings[name] = tensors[name].read().tolist()
    settings["block_count"] -= settings.pop(DRAFTS, 0)
    return family, _filled(family, settings)


def _layout_for(architecture: str, settings: Metadata, known: Sequence[Family]) -> GgufLayout:
    """The layout of a file's architecture. Where several share it, a marker key tells which."""
    if architecture == "clip":
        raise UserError(
            "This GGUF file is a vision tower. Name the folder that has it and its language model."
        )
    layouts = []
    for family in known:
        layouts += [kind() for kind in family.gguf]
    candidates = [layout for layout in layouts if layout.architecture == architecture]
    for layout in candidates:
        if layout.marker and settings.get(layout.marker):
            return layout
    for layout in candidates:
        if not layout.marker:
            return layout
    names = listed(sorted({layout.architecture for layout in layouts}), "and", limit=40)
    raise UserError(
        f"This GGUF file is a {architecture!r}. That is past our limit: quantkiln reads {names}."
    )


def _filled(family: GgufLayout, settings: Metadata) -> Metadata:
    """The settings, with what llama.cpp assumes for the keys that they lack."""
    head_size = settings.get(HEAD_SIZE) or settings["embedding_length"] // settings[HEADS]
    defaults = {
        HEAD_SIZE: head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": head_size,
        "embedding_scale": 1.0,
        "residual_scale": 1.0,
        "attention.scale": head_size**-0.5,
        "rope.freq_base": 10000.0,
        KV_HEADS: settings[HEADS],
    }
    return defaults | family.defaults | settings


def config_for(family: GgufLayout, settings: Metadata, shapes: Mapping[str, Shape]) -> Config:
    """transformers' config for a file with these settings and these shapes of tensors."""
    return {
        "model_type": family.model_type,
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "pad_token_id": None,
        **family.config(settings, shapes),
    }


def refuse_unmodelled(settings: Metadata, model: Model) -> None:
    """Refuses a file with a key that llama.cpp obeys, and the model read from it does not."""
    family, _ = family_of(model)
    of_model = _filled(family, settings_for(model, model.table.tied, warn=lambda _: None))
    of_file = dict(settings)
    if of_file.get("rope.scaling.type") == "none":
        of_file["rope.scaling.factor"] = 1.0
    for key, neutral in _OBEYED.items():
        value = of_file.get(key, neutral)
        # A zero stands for no value, except in this flag.
        is_unset = not value and key != "attention.causal"
        # The model was read from this file, so the danger is a key that the reading passed over.
        # One that is missing or neutral asks nothing of llama.cpp, and so nothing was lost.
        if is_unset or value == neutral:
            continue
        if not are_same(value, of_model.get(key, neutral)):
            raise UserError(
                f"llama.cpp obeys this file's {key}, "
                f"and no {model.model_type} of transformers computes so. "
                "That is our limit: start from the model that the file was made from."
            )


def differences(of_file: Metadata, of_source: Metadata) -> Iterator[str]:
    """Yields a sentence for each key in which a file differs from its source."""
    for key in of_source | of_file:
        actual = of_file.get(key)
        expected = of_source.get(key)
        if are_same(actual, expected):
            continue
        if len(f"{actual}{expected}") < _LONGEST_SHOWN:
            yield f"The file's {key} is not the source's: {actual}, and not {expected}."
        else:
            yield f"The file's {key} is not the source's."


def are_same(actual: Any, wanted: Any) -> bool:
    """Whether two values or lists are equal, but for the rounding of floats."""
    if actual == wanted:
        return True
    if isinstance(actual, list) and isinstance(wanted, list):
        return len(actual) == len(wanted) and all(map(are_same, actual, wanted))
    if type(actual) is float and type(wanted) is float:
        return math.isclose(actual, wanted, rel_tol=1e-5)
    return False
