"""A language model's config.json, between transformers' terms and mlx-lm's."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pipeline.errors import UserError, refuse
from pipeline.tensorfile import dtype_name
from stages.formats.mlx.families import FULL, SLIDING, Config, Family
from stages.formats.mlx.layout import family_of
from stages.models.model import Model

USEFUL_CONTEXT = 2000
_NOT_WRITTEN = ("_name_or_path", "architectures", "auto_map", "quantization", "quantization_config", "torch_dtype")


def config_for(model: Model, is_tied: bool, warn: Callable[[str], None]) -> Config:
    """With transformers' defaults filled in, as mlx-lm has others. What it would compute otherwise is refused."""
    family, config = family_of(model)
    refuse(
        f"mlx-lm would run this {config.model_type} {how}. Use another export." for how in _departures(family, config)
    )
    for caveat in _caveats(family, config):
        warn(caveat)
    own = {key: value for key, value in json.loads(config.to_json_string(False)).items() if key not in _NOT_WRITTEN}
    if not (family.rope_keys == "nested" or FULL in own.get("rope_parameters", ())):
        own.pop("rope_parameters", None)
    own |= _engine_keys(family, config) | {
        "model_type": family.model_types[0],
        "dtype": dtype_name(model.dtype),
        "tie_word_embeddings": is_tied and family.head != "required",
    }
    stop = {"eos_token_id": model.config.get("eos_token_id") or own.get("eos_token_id")}
    return {"model_type": family.wrapper, "text_config": own} | stop if family.wrapper else own | stop


def language_config(config: Mapping[str, Any], is_tied: bool) -> Config:
    """Of a folder, which mlx-lm may have written with a vision model's config around it."""
    own = {key: value for key, value in (config.get("text_config") or config).items() if key not in _NOT_WRITTEN}
    stop = {"eos_token_id": config["eos_token_id"]} if "eos_token_id" in config else {}
    return own | stop | {"tie_word_embeddings": is_tied}


def refuse_unmodelled(model: Model) -> None:
    """mlx-lm must compute with a folder's config what transformers does."""
    (family, config), written = family_of(model), model.config
    problems = list(_departures(family, config))
    if written.get("rope_traditional"):
        problems.append("with rope_traditional")
    for key, value in _engine_keys(family, config).items():
        is_lost = (
            (key, family.rope_keys) == ("rope_theta", "flat") and key not in written and "rope_parameters" in written
        )
        if is_lost or (isinstance(value, int | float) and written.get(key) not in (value, None)):
            problems.append(f"with {f'{key}={written[key]}' if key in written else f'its default {key}'}, not {value}")
    if problems:
        raise UserError(
            f"mlx-lm runs {model.folder} {problems[0]}, and transformers would not. "
            "Correct its config.json, or start from the model that it was made from."
        )


def _rope(config: Any) -> Config:
    """That of the layers which see the whole text."""
    parameters = vars(config).get("rope_parameters") or {}
    return dict(parameters.get(FULL, parameters))


def _engine_keys(family: Family, config: Any) -> Config:
    if family.rope_keys == "nested" or not (rope := _rope(config)):
        return family.keys(config)
    keys = {"rope_theta": rope.pop("rope_theta")}
    keys |= {"partial_rotary_factor": rope.pop("partial_rotary_factor", 1.0)} if family.has_partial_rope else {}
    # On text alone, a RoPE with sections for pictures is the usual one.
    scaling = {key: value for key, value in rope.items() if "mrope" not in key} | {"type": rope["rope_type"]}
    return keys | {"rope_scaling": None if rope["rope_type"] == "default" else scaling} | family.keys(config)


def _ignored_window(family: Family, config: Any) -> int | None:
    settings = vars(config)
    window = SLIDING in (settings.get("layer_types") or [SLIDING]) and settings.get("sliding_window")
    return window if window and not family.slides and window < config.max_position_embeddings else None


def _departures(family: Family, config: Any) -> Iterator[str]:
    for key, assumed in family.assumed(config).items():
        if (value := vars(config).get(key, assumed)) != assumed and (value or (value is not None and assumed)):
            yield f"with {key}={assumed}, where the model has {value}"
    rope = _rope(config)
    if rope and rope["rope_type"] not in family.ropes:
        yield f"without its RoPE's {rope['rope_type']} scaling"
    if rope.get("partial_rotary_factor", 1) != 1 and not family.has_partial_rope:
        yield "without its partial_rotary_factor"
    if rope.get("attention_factor") or (rope.get("mscale", 1) != 1 and not rope.get("mscale_all_dim")):
        yield "with another factor on its RoPE"
    if (window := _ignored_window(family, config)) and window < USEFUL_CONTEXT:
        yield f"without its sliding window of {window}"


def _caveats(family: Family, config: Any) -> Iterator[str]:
    """Where mlx-lm departs from published models, whoever has converted them."""
    if window := _ignored_window(family, config):
        yield f"mlx-lm has no sliding window in this family. Keep its context to {window} tokens."
    if (rope := _rope(config)).get("truncate") is False:
        yield "mlx-lm rounds the ends of YaRN's ramp, which moves a few long wavelengths."
    if rope.get("long_factor") != rope.get("short_factor"):
        yield "mlx-lm uses this RoPE's factors for long texts on short ones too."
