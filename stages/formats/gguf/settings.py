"""What a model computes, between transformers' config and the keys under a GGUF file's architecture."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError, listed, refuse
from stages.formats.gguf import rope
from stages.models.gguf_families import GGUF_FAMILIES, GgufFamily, gguf_family
from stages.models.model import Model
from stages.models.table import MODULE_LIMIT
from stages.sources.gguf_file import Metadata, weight_shape

_WINDOW, _PERIOD, _LOCAL_BASE = "attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"


def settings_for(model: Model, warn: Callable[[str], None]) -> Metadata:
    """What the file cannot say is refused or, if it matters only for long texts, warned of."""
    family, config, sizes = gguf_family(model), model.live_config().get_text_config(), model.table.sizes
    refuse(
        f"llama.cpp runs every {family.architecture} with {key}={value}, and this model has {getattr(config, key)}. "
        "Use another export."
        for key, value in family.assumed.items()
        if (getattr(config, key, value) or None) != (value or None)
    )
    implied = {"head_dim": sizes.hidden // sizes.heads, "n_inner": sizes.ffn}
    values = {key: getattr(config, name, None) or implied.get(name) for key, name in family.keys.items()}
    settings: Metadata = {
        key: float(value) if key.endswith(("epsilon", "scale", "capping")) else value
        for key, value in values.items()
        if value is not None
    }
    if not family.ropes:
        return settings
    settings["attention.value_length"] = head_size = settings["attention.key_length"]
    parameters, window = config.rope_parameters, getattr(config, "sliding_window", None)
    if family.has_windows:
        settings |= _window_settings(config, settings)
        parameters = parameters["full_attention"]
    elif (
        window
        and window < sizes.positions
        and "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    ):
        warn(f"llama.cpp ignores this model's sliding window. Past {window} tokens, it computes otherwise.")
    return settings | rope.rope_settings(family, config, parameters, head_size, warn)


def _window_settings(config: Any, settings: Metadata) -> Metadata:
    """Gemma 3's."""
    kinds, local = config.layer_types, config.rope_parameters["sliding_attention"]
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else max(6, len(kinds) + 1)
    scalar, assumed = config.query_pre_attn_scalar, _query_scalar(settings)
    unsaid = {
        "irregular layer_types": kinds != _layer_types(len(kinds), period),
        "scaled RoPE in sliding layers": local.get("rope_type", "default") != "default",
        f"query_pre_attn_scalar={scalar}, where llama.cpp takes {assumed},": scalar != assumed,
    }
    refuse(f"GGUF cannot say {what} for a gemma3. Use another export." for what, is_so in unsaid.items() if is_so)
    if period == 1:
        return {_WINDOW: 0}
    return {_WINDOW: config.sliding_window, _PERIOD: period, _LOCAL_BASE: float(local["rope_theta"])}


def _layer_types(count: int, period: int) -> list[str]:
    return ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(count)]


def _query_scalar(settings: Metadata) -> int:
    """llama.cpp knows the one Gemma 3 that differs by its depth."""
    narrow = settings["embedding_length"] // settings["attention.head_count"]
    return int(narrow if settings["block_count"] == 62 else settings["attention.key_length"])


def settings_in(metadata: Metadata, tensors: Mapping[str, Entry]) -> tuple[GgufFamily, Metadata]:
    """A file's, with the defaults that llama.cpp fills in."""
    name = metadata["general.architecture"]
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.items() if key.startswith(f"{name}.")}
    families = (each for each in GGUF_FAMILIES if ("expert_count" in each.keys) == bool(own.get("expert_count")))
    if not (family := next((each for each in families if each.architecture == name), None)):
        known = listed(dict.fromkeys(each.architecture for each in GGUF_FAMILIES), "and", limit=20)
        raise UserError(f"This GGUF file is a {name!r}. That is past our limit: quantkiln reads {known}.")
    if own["block_count"] > MODULE_LIMIT:
        raise ValueError(f"it describes more than the limit of {MODULE_LIMIT} modules")
    head_size = own.get("attention.key_length") or own["embedding_length"] // own["attention.head_count"]
    defaults = {
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), head_size),
        **dict.fromkeys(("rope.freq_base", _LOCAL_BASE), 10000.0),
        **dict.fromkeys(("embedding_scale", "residual_scale"), 1.0),
        "attention.head_count_kv": own["attention.head_count"],
        "attention.scale": head_size**-0.5,
        "final_logit_softcapping": None,
        _WINDOW: 0,
        _PERIOD: 6,
    }
    factors = {name: tensors[name].read().tolist() for name in rope.TENSORS if name in tensors}
    return family, defaults | own | factors


def config_for(family: GgufFamily, settings: Metadata, tensors: Mapping[str, Entry]) -> dict[str, Any]:
    """With which transformers computes what llama.cpp does."""
    config = {"model_type": family.model_types[0], **family.assumed}
    config |= {name: settings[key] for key, name in family.keys.items()}
    config["vocab_size"] = weight_shape(tensors["token_embd.weight"])[0]
    config |= {"tie_word_embeddings": "output.weight" not in tensors, "pad_token_id": None}
    if not family.ropes:
        return config
    config |= {"attention_bias": "blk.0.attn_output.bias" in tensors, "mlp_bias": "blk.0.ffn_down.bias" in tensors}
    config |= {"sliding_window": None, "rope_parameters": (parameters := rope.rope_parameters(settings))}
    config |= {key: value for key, value in parameters.items() if key.startswith("original")}  # Phi-3 has it here
    if family.has_windows:
        local = {"rope_type": "default", "rope_theta": settings[_LOCAL_BASE]}
        config |= {
            "sliding_window": settings[_WINDOW] or settings["context_length"],
            "layer_types": _layer_types(settings["block_count"], settings[_PERIOD] if settings[_WINDOW] else 1),
            "rope_parameters": {"full_attention": parameters, "sliding_attention": local},
            "query_pre_attn_scalar": _query_scalar(settings),
        }
    return config
