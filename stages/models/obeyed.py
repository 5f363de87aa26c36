"""The keys of a language model's config that transformers obeys. A format that restates it must answer for each."""

from __future__ import annotations

import inspect
import re
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
USEFUL_CONTEXT = 2000  # tokens. A model is not written for an engine that runs it rightly on fewer
# Keys that are about training or about transformers' own work, or that are judged elsewhere.
_INERT = re.compile(
    r"drop|initializer|_token_id|^use_cache|^pretraining_tp|router_(logits|aux|jitter)|^summary_|chunk_size|nextn|mtp"
    r"|^time_step_(min|max|floor)|^use_mamba_kernels|cache_dtype|logits_to_keep|^residual_in_fp32|^rescale_prenorm"
    r"|^tie_word_embeddings|^rope_parameters|^max_position_embeddings|^max_window_layers|^use_sliding_window"
    r"|^num_labels|^_"
)
_READ_KEY = re.compile(r'config\.(\w+)|attr\(\s*[\w.]*config\w*,\s*"(\w+)"')


def declared_settings(config: Any) -> dict[str, Any]:
    """Those that its class declares, but for what is known to change nothing."""
    from transformers import PreTrainedConfig

    names = _field_names(type(config)) - _field_names(PreTrainedConfig) | {"per_layer_config"}
    settings = {
        key: value
        for key, value in config.to_dict().items()
        if key in names and not _INERT.search(key)
    }
    if SLIDING not in (settings.get("layer_types") or [SLIDING]):
        settings.pop("sliding_window", None)
    if settings.get("use_bidirectional_attention") == "vision":  # which an engine does for pictures
        del settings["use_bidirectional_attention"]
    if not settings.get("hidden_size_per_layer_input"):
        settings.pop("vocab_size_per_layer_input", None)
    if "n_group" in settings and settings["n_group"] == settings.get(
        "topk_group"
    ):  # so all experts can be chosen
        settings |= {"n_group": 1, "topk_group": 1}
    return settings | {"head_dim": head_size(config)}


def undeclared_settings(config: Any) -> dict[str, Any]:
    """Those that its class does not declare, and that the model's code reads all the same."""
    declared = _field_names(type(config)) | {"head_dim", "per_layer_config", *config.attribute_map}
    read = _keys_read_in(Path(inspect.getfile(type(config))).parent)
    given = {
        key: value
        for key, value in vars(config).items()
        if value is not None and not _INERT.search(key)
    }
    return {key: value for key, value in given.items() if key in read and key not in declared}


def _field_names(config_class: type) -> set[str]:
    return {field.name for field in fields(config_class)}


@cache
def _keys_read_in(folder: Path) -> set[str]:
    """By the code of a family of transformers. Importing that would take seconds."""
    code = "".join(file.read_text("utf-8") for file in folder.glob("modeling_*.py"))
    return {plain or optional for plain, optional in _READ_KEY.findall(code)}


def head_size(config: Any) -> int:
    return int(vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads)


def sliding_window(config: Any) -> int | None:
    """If any layer has one that is shorter than the context."""
    settings = vars(config)
    window = settings.get("sliding_window")
    slides = SLIDING in (settings.get("layer_types") or [SLIDING])
    return int(window) if slides and window and window < config.max_position_embeddings else None


def full_attention_rope(config: Any) -> dict[str, Any]:
    """The RoPE of the layers that see the whole text."""
    parameters = vars(config).get("rope_parameters") or {}
    return dict(parameters.get(FULL, parameters))
