"""The keys of a language model's config that change what transformers computes.

GGUF and MLX write the config anew in their own terms. They hold what they write against these keys,
so that no setting is lost in silence. Here a key is *declared* if it is a field of transformers'
config class, which has nothing to do with a declared family.
"""

from __future__ import annotations

import inspect
import re
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
# In tokens. A model is not written for an engine that would compute it rightly only in a shorter
# context than this, as one does that ignores a short sliding window.
USEFUL_CONTEXT = 2000
# Keys that are about training or about transformers' own work, or that are judged elsewhere.
_INERT = re.compile(
    r"drop|initializer|_token_id|^use_cache|^pretraining_tp|router_(logits|aux|jitter)|^summary_"
    r"|chunk_size|nextn|mtp|^time_step_(min|max|floor)|^use_mamba_kernels|cache_dtype"
    r"|logits_to_keep|^residual_in_fp32|^rescale_prenorm|^tie_word_embeddings|^rope_parameters"
    r"|^max_position_embeddings|^max_window_layers|^use_sliding_window|^num_labels|^_"
)
# Matches `config.key` and `getattr(config, "key"` in a model's code.
_READ_KEY = re.compile(r'config\.(\w+)|attr\(\s*[\w.]*config\w*,\s*"(\w+)"')


def declared_settings(config: Any) -> dict[str, Any]:
    """The settings that a config's class declares, but for those known to change nothing.

    Settings that have no effect in this config are dropped or given one form, so that two configs
    which compute the same compare equal.
    """
    from transformers import PreTrainedConfig

    names = _field_names(type(config)) - _field_names(PreTrainedConfig)
    names.add("per_layer_config")
    settings = {}
    for key, value in config.to_dict().items():
        if key in names and not _INERT.search(key):
            settings[key] = value
    if not _may_slide(settings):
        settings.pop("sliding_window", None)
    if settings.get("use_bidirectional_attention") == "vision":  # which an engine does for pictures
        del settings["use_bidirectional_attention"]
    if not settings.get("hidden_size_per_layer_input"):
        settings.pop("vocab_size_per_layer_input", None)
    if "n_group" in settings and settings["n_group"] == settings.get("topk_group"):
        # All groups are taken, so all experts can be chosen.
        settings |= {"n_group": 1, "topk_group": 1}
    return settings | {"head_dim": head_size(config)}


def undeclared_settings(config: Any) -> dict[str, Any]:
    """The settings that a config's class does not declare, and that the model's code reads."""
    declared = _field_names(type(config)) | {"head_dim", "per_layer_config", *config.attribute_map}
    read = _keys_read_in(Path(inspect.getfile(type(config))).parent)
    settings = {}
    for key, value in vars(config).items():
        is_obeyed = key in read and not _INERT.search(key)
        if is_obeyed and key not in declared and value is not None:
            settings[key] = value
    return settings


def _may_slide(settings: dict[str, Any]) -> bool:
    """Whether any layer is of the sliding type, or the config names no types."""
    layer_types = settings.get("layer_types")
    return not layer_types or SLIDING in layer_types


def _field_names(config_class: type) -> set[str]:
    return {field.name for field in fields(config_class)}


@cache
def _keys_read_in(folder: Path) -> set[str]:
    """The config keys that the code of a family of transformers reads.

    They are found in its text, as importing it would take seconds.
    """
    code = "".join(file.read_text("utf-8") for file in folder.glob("modeling_*.py"))
    return {plain or optional for plain, optional in _READ_KEY.findall(code)}


def head_size(config: Any) -> int:
    return int(vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads)


def sliding_window(config: Any) -> int | None:
    """The sliding window, if any layer has one that is shorter than the context."""
    settings = vars(config)
    window = settings.get("sliding_window")
    if _may_slide(settings) and window and window < config.max_position_embeddings:
        return int(window)
    return None


def full_attention_rope(config: Any) -> dict[str, Any]:
    """The RoPE of the layers that see the whole text."""
    parameters = vars(config).get("rope_parameters") or {}
    return dict(parameters.get(FULL, parameters))
