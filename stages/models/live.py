"""transformers' own config and module tree for a checkpoint, with no weights in it.

Throughout the project, *live* means as transformers has it in memory, as against *stored*, which
means as the files have it.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, reading
from pipeline.lazy import torch


@contextmanager
def quietly() -> Iterator[None]:
    """Lets transformers log only errors.

    It advises on kernels and on generating, which have no part in our work.
    """
    levels = {handler: handler.level for handler in logging.getLogger("transformers").handlers}
    for handler in levels:
        handler.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)


def live_config(settings: Mapping[str, Any], folder: Path, trust_remote_code: bool) -> Any:
    """Builds transformers' config object from the settings, without any quantization_config."""
    from transformers import CONFIG_MAPPING, AutoConfig, __version__

    with reading(folder / "config.json", "Restore the model's own file."), quietly():
        kind = settings["model_type"]
        if kind in CONFIG_MAPPING:
            text = json.dumps(settings)
            config = CONFIG_MAPPING[kind].from_dict(json.loads(text, object_hook=_special_float))
        elif "auto_map" not in settings:
            raise UserError(
                f"{folder} has the model_type {kind!r}, which transformers {__version__} does not "
                "know. Upgrade transformers, or check config.json."
            )
        elif not trust_remote_code:
            raise UserError(
                f"{folder} is a {kind!r}, which brings its own code. If you trust it, "
                "set model.trust_remote_code=true, or give inspect and verify --trust."
            )
        else:
            own_class = type(AutoConfig.from_pretrained(folder, trust_remote_code=True))
            config = own_class.from_dict({**settings, "_name_or_path": str(folder)})
    vars(config).pop("quantization_config", None)
    return config


def _special_float(value: dict[str, Any]) -> Any:
    """Reads infinity and NaN, which transformers writes as objects, since JSON has neither."""
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return value


def empty_model(config: Any, folder: Path, trust_remote_code: bool, as_saved: bool) -> Any:
    """Builds the model in float32 on the meta device.

    `as_saved` builds the class in the config's `architectures`, if transformers has it. Otherwise
    the Auto class for image-text-to-text models or for causal language models chooses.
    """
    import transformers

    remedy = "transformers cannot build that model."
    with reading(folder / "config.json", remedy), quietly(), torch.device("meta"):
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        speaks = is_causal_lm or hasattr(config, "auto_map")
        if getattr(config, "is_encoder_decoder", False) or not (sees or speaks):
            raise UserError(
                f"{folder} is a {config.model_type!r}, "
                "and quantkiln takes only decoder-only language models."
            )
        if as_saved:
            class_names = config.architectures or [""]
            saved_class: Any = getattr(transformers, str(class_names[0]), None)
            if type(config) is getattr(saved_class, "config_class", None):
                return saved_class._from_config(config, dtype=torch.float32).eval()
        if sees:
            auto_class = transformers.AutoModelForImageTextToText
        else:
            auto_class = transformers.AutoModelForCausalLM
        model = auto_class.from_config(
            config, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
        return model.eval()


def with_text_settings(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Changes the language model's part of a config.json, and any copy of those keys at its top."""
    if "text_config" not in config:
        return {**config, **settings}
    copies = {key: value for key, value in settings.items() if key in config}
    return {**config, **copies, "text_config": {**config["text_config"], **settings}}
