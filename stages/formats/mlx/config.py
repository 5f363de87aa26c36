"""A language model's config.json, between transformers' terms and mlx-lm's.

`family` is an `MlxLayout` here: it says which keys mlx-lm reads for this model type, and what it
assumes for the others. `config` is transformers' config object, unless it is typed as a mapping.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.errors import UserError, refuse
from pipeline.tensorfile import dtype_name
from stages.engines.mlx import ignored_window
from stages.formats.mlx.layout import family_of
from stages.models.model import Model
from stages.models.obeyed import (
    FULL,
    USEFUL_CONTEXT,
    declared_settings,
    full_attention_rope,
    undeclared_settings,
)
from stages.targets.family_layout import Config
from stages.targets.mlx_layout import MlxLayout
from stages.targets.mlx_tower import MlxTower

_NOT_WRITTEN = (
    "_name_or_path",
    "architectures",
    "auto_map",
    "quantization",
    "quantization_config",
    "torch_dtype",
)
_ONLY_MLX_OBEYS = ("rope_traditional", "model_file")
_ONLY_MLX_VLM_READS = ("mm_tokens_per_image", "rope_global_base_freq")
# The keys that mlx-lm obeys in every family, or that `_departures` judges by itself.
_READ_BY_ALL = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim rms_norm_eps layer_types sliding_window"""
_NEARLY_INFINITE = 1e30


def config_for(model: Model, is_tied: bool, tower: MlxTower | None = None) -> Config:
    """The folder's config. A model that mlx-lm would compute otherwise is refused."""
    family, config = family_of(model)
    refuse(
        f"mlx-lm would run this {config.model_type} {how}. Use another export."
        for how in _departures(family, config)
    )
    language = _source_keys(model, family, config) | _engine_keys(family, config)
    language["model_type"] = family.model_type
    language["dtype"] = dtype_name(model.dtype)
    language["tie_word_embeddings"] = is_tied and family.head != "required"
    window = ignored_window(config)
    if window and full_attention_rope(config)["rope_type"] == "default":
        language["max_position_embeddings"] = window  # up to there, no layer would slide
    stop = {"eos_token_id": model.config.get("eos_token_id") or language.get("eos_token_id")}
    if tower:
        return tower.config_around(language) | stop
    if family.wrapper:
        return {"model_type": family.wrapper, "text_config": language} | stop
    return language | stop


def _source_keys(model: Model, family: MlxLayout, config: Any) -> Config:
    """The keys that the folder takes over from the source.

    They are those of its config.json, which other loaders read, and those that transformers fills
    in. The latter are written out because mlx-lm has other defaults.
    """
    resolved = json.loads(config.to_json_string(False), object_hook=_finite)
    saved = model.config.get("text_config") or model.config
    spelled = {key: value for key, value in saved.items() if not key.startswith("rope_")}
    keys = _without(spelled | resolved, (*_NOT_WRITTEN, *_ONLY_MLX_OBEYS))
    # rope_parameters stays if mlx-lm reads only that, or if it has an entry for each type of layer.
    # Otherwise the flat keys of `_engine_keys`, such as rope_theta, take its place.
    if not (family.rope_keys == "nested" or FULL in keys.get("rope_parameters", ())):
        keys.pop("rope_parameters", None)
    return keys


def _without(config: Mapping[str, Any], keys: tuple[str, ...]) -> Config:
    return {key: value for key, value in config.items() if key not in keys}


def _finite(value: Config) -> Any:
    """Replaces infinity, which is only ever a bound, by a large number.

    transformers writes it as an object, which other loaders do not know.
    """
    if value.keys() == {"__float__"}:
        return math.copysign(_NEARLY_INFINITE, float(value["__float__"]))
    return value


def language_config(config: Mapping[str, Any], is_tied: bool) -> Config:
    """The language model's part of a folder's config, which may be that of a vision model."""
    saved = config.get("text_config") or config
    language = _without(saved, (*_NOT_WRITTEN, *_ONLY_MLX_VLM_READS))
    if "eos_token_id" in config:
        language["eos_token_id"] = config["eos_token_id"]
    language["tie_word_embeddings"] = is_tied
    return language


def refuse_unmodelled(model: Model) -> None:
    """Refuses a folder with whose config mlx-lm and transformers compute different things."""
    family, config = family_of(model)
    written = model.config
    problems = list(_departures(family, config))
    if model.sees_later_tokens:
        problems.append("as if is_causal were true")
    if written.get("rope_traditional"):
        problems.append("with rope_traditional")
    # In such a family, mlx-lm does not look into rope_parameters.
    has_unread_rope = family.rope_keys == "flat" and "rope_parameters" in written
    for key, value in _engine_keys(family, config).items():
        if key in written:
            if isinstance(value, int | float) and written[key] not in (value, None):
                problems.append(f"with {key}={written[key]}, not {value}")
        elif key == "rope_theta" and has_unread_rope:
            problems.append(f"with its default {key}, not {value}")
    if problems:
        raise UserError(
            f"mlx-lm runs {model.folder} {problems[0]}, and transformers would not. "
            "Correct its config.json, or start from the model that it was made from."
        )


def _engine_keys(family: MlxLayout, config: Any) -> Config:
    """The settings that mlx-lm reads under other keys than transformers does."""
    if family.rope_keys == "nested":
        return family.keys(config)
    rope = full_attention_rope(config)
    if not rope:
        return family.keys(config)
    keys = {"rope_theta": rope.pop("rope_theta")}
    if family.has_partial_rope:
        keys["partial_rotary_factor"] = rope.pop("partial_rotary_factor", 1.0)
    if rope["rope_type"] == "default":
        keys["rope_scaling"] = None
    else:
        # On text alone, a RoPE with sections for pictures is the usual one.
        scaling = {key: value for key, value in rope.items() if "mrope" not in key}
        keys["rope_scaling"] = scaling | {"type": rope["rope_type"]}
    return keys | family.keys(config)


def _departures(family: MlxLayout, config: Any) -> Iterator[str]:
    """Yields each way in which mlx-lm would compute otherwise, worded to follow "would run it"."""
    for key, assumed in _assumed(family, config).items():
        value = vars(config).get(key, assumed)
        if not _means_the_same(value, assumed):
            yield f"with {key}={assumed}, where the model has {value}"
    rope = full_attention_rope(config)
    if rope and rope["rope_type"] not in family.ropes:
        yield f"without its RoPE's {rope['rope_type']} scaling"
    if rope.get("partial_rotary_factor", 1) != 1 and not family.has_partial_rope:
        yield "without its partial_rotary_factor"
    has_lone_mscale = rope.get("mscale", 1) != 1 and not rope.get("mscale_all_dim")
    if rope.get("attention_factor") or has_lone_mscale:
        yield "with another factor on its RoPE"
    window = ignored_window(config)
    if window and window < USEFUL_CONTEXT:
        yield f"without its sliding window of {window}"


def _assumed(family: MlxLayout, config: Any) -> Config:
    """The values that mlx-lm computes with for keys that it does not read.

    Unless `family.assumed` gives one, that is transformers' default, since a new key's default
    keeps the behaviour that models had without it.
    """
    read = f"{_READ_BY_ALL} {family.reads}".split()
    obeyed = declared_settings(config) | undeclared_settings(config)
    unread = [key for key in obeyed if key not in read]
    defaults = vars(type(config)()) if unread else {}
    return {key: defaults.get(key) for key in unread} | family.assumed(config)


def _means_the_same(value: Any, assumed: Any) -> bool:
    """Whether a model with this value computes what it would with the assumed one."""
    if value is None:  # it is left to the default
        return True
    if value == assumed:
        return True
    return not value and not assumed  # all values that switch something off are alike
