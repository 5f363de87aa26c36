"""A language model's config.json, between transformers' terms and mlx-lm's."""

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
# What every family obeys, or what `_departures` judges by itself.
_READ_BY_ALL = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    head_dim rms_norm_eps layer_types sliding_window"""


def config_for(model: Model, is_tied: bool, tower: MlxTower | None = None) -> Config:
    """What mlx-lm would compute otherwise is refused.

    It has the source's own keys, which other loaders read, and transformers' defaults, since mlx-lm has others.
    """
    family, config = family_of(model)
    refuse(
        f"mlx-lm would run this {config.model_type} {how}. Use another export."
        for how in _departures(family, config)
    )
    resolved = json.loads(config.to_json_string(False), object_hook=_finite)
    given = model.config.get("text_config") or model.config
    spelled = {key: value for key, value in given.items() if not key.startswith("rope_")}
    own = {
        key: value
        for key, value in (spelled | resolved).items()
        if key not in (*_NOT_WRITTEN, *_ONLY_MLX_OBEYS)
    }
    if not (family.rope_keys == "nested" or FULL in own.get("rope_parameters", ())):
        own.pop("rope_parameters", None)
    own |= _engine_keys(family, config) | {
        "model_type": family.model_type,
        "dtype": dtype_name(model.dtype),
        "tie_word_embeddings": is_tied and family.head != "required",
    }
    if (window := ignored_window(config)) and full_attention_rope(config)["rope_type"] == "default":
        own["max_position_embeddings"] = window  # up to there, no layer would slide
    stop = {"eos_token_id": model.config.get("eos_token_id") or own.get("eos_token_id")}
    if tower:
        return tower.config_around(own) | stop
    return (
        {"model_type": family.wrapper, "text_config": own} | stop if family.wrapper else own | stop
    )


def _finite(value: Config) -> Any:
    """transformers writes infinity as an object, which other loaders do not know. It is only ever a bound."""
    return (
        math.copysign(1e30, float(value["__float__"])) if value.keys() == {"__float__"} else value
    )


def language_config(config: Mapping[str, Any], is_tied: bool) -> Config:
    """Of a folder, which mlx-lm may have written with a vision model's config around it."""
    given = config.get("text_config") or config
    own = {
        key: value
        for key, value in given.items()
        if key not in (*_NOT_WRITTEN, *_ONLY_MLX_VLM_READS)
    }
    stop = {"eos_token_id": config["eos_token_id"]} if "eos_token_id" in config else {}
    return own | stop | {"tie_word_embeddings": is_tied}


def refuse_unmodelled(model: Model) -> None:
    """mlx-lm must compute with a folder's config what transformers does."""
    (family, config), written = family_of(model), model.config
    problems = list(_departures(family, config))
    if model.sees_later_tokens:
        problems.append("as if is_causal were true")
    if written.get("rope_traditional"):
        problems.append("with rope_traditional")
    for key, value in _engine_keys(family, config).items():
        is_lost = (
            (key, family.rope_keys) == ("rope_theta", "flat")
            and key not in written
            and "rope_parameters" in written
        )
        if is_lost or (isinstance(value, int | float) and written.get(key) not in (value, None)):
            problems.append(
                f"with {f'{key}={written[key]}' if key in written else f'its default {key}'}, not {value}"
            )
    if problems:
        raise UserError(
            f"mlx-lm runs {model.folder} {problems[0]}, and transformers would not. "
            "Correct its config.json, or start from the model that it was made from."
        )


def _engine_keys(family: MlxLayout, config: Any) -> Config:
    if family.rope_keys == "nested" or not (rope := full_attention_rope(config)):
        return family.keys(config)
    keys = {"rope_theta": rope.pop("rope_theta")}
    keys |= (
        {"partial_rotary_factor": rope.pop("partial_rotary_factor", 1.0)}
        if family.has_partial_rope
        else {}
    )
    # On text alone, a RoPE with sections for pictures is the usual one.
    scaling = {key: value for key, value in rope.items() if "mrope" not in key} | {
        "type": rope["rope_type"]
    }
    return (
        keys
        | {"rope_scaling": None if rope["rope_type"] == "default" else scaling}
        | family.keys(config)
    )


def _departures(family: MlxLayout, config: Any) -> Iterator[str]:
    for key, assumed in _assumed(family, config).items():
        value = vars(config).get(key, assumed)
        if not _means_the_same(value, assumed):
            yield f"with {key}={assumed}, where the model has {value}"
    rope = full_attention_rope(config)
    if rope and rope["rope_type"] not in family.ropes:
        yield f"without its RoPE's {rope['rope_type']} scaling"
    if rope.get("partial_rotary_factor", 1) != 1 and not family.has_partial_rope:
        yield "without its partial_rotary_factor"
    if rope.get("attention_factor") or (
        rope.get("mscale", 1) != 1 and not rope.get("mscale_all_dim")
    ):
        yield "with another factor on its RoPE"
    if (window := ignored_window(config)) and window < USEFUL_CONTEXT:
        yield f"without its sliding window of {window}"


def _assumed(family: MlxLayout, config: Any) -> Config:
    """The values that mlx-lm computes with for keys that it does not read.

    Of a key that the family does not list, that is transformers' default, which is how models were before it came.
    """
    read = f"{_READ_BY_ALL} {family.reads}".split()
    unread = [
        key for key in declared_settings(config) | undeclared_settings(config) if key not in read
    ]
    usual = vars(type(config)()) if unread else {}
    return {key: usual.get(key) for key in unread} | family.assumed(config)


def _means_the_same(value: Any, assumed: Any) -> bool:
    """None leaves it to the default. All values that switch something off are alike."""
    return bool(value is None or value == assumed or not (value or assumed))
