"""Rotary position embeddings, between transformers' parameters and GGUF's keys and tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.models.gguf_families import GgufFamily
from stages.sources.gguf_file import Metadata

FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
FREQUENCIES = "rope_freqs.weight"
TENSORS = (FREQUENCIES, *FACTORS.values())
_ORIGINAL = "original_max_position_embeddings"
_USUAL_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def rope_settings(
    family: GgufFamily, config: Any, parameters: Mapping[str, Any], head_size: int, warn: Callable[[str], None]
) -> Metadata:
    """Keys within the architecture's, and under the names of `TENSORS` a factor on each wavelength."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind, base = parameters.get("rope_type", "default"), float(parameters["rope_theta"])
    rotary_dims = int(head_size * parameters.get("partial_rotary_factor", 1))
    settings: Metadata = {"rope.freq_base": base, "rope.dimension_count": rotary_dims}
    unusual = [key for key, usual in _USUAL_YARN.items() if parameters.get(key) not in (None, usual)]
    if kind == "dynamic":
        warn(f"GGUF has no dynamic RoPE. Past {config.max_position_embeddings} tokens, llama.cpp computes otherwise.")
    elif kind not in family.ropes or (kind == "yarn" and unusual):
        what = f"YaRN with its own {unusual[0]}" if kind in family.ropes else f"{kind} RoPE"
        raise UserError(f"GGUF cannot say {what} for a {family.architecture}. Use another export.")
    if kind in ("linear", "yarn"):
        factor = parameters.get("factor") or config.max_position_embeddings / parameters[_ORIGINAL]
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    if kind in ("yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = parameters[_ORIGINAL]
    if kind == "llama3":
        plain = base ** -(torch.arange(0, rotary_dims, 2, dtype=torch.float64) / rotary_dims)
        settings[FREQUENCIES] = (plain / ROPE_INIT_FUNCTIONS[kind](config)[0]).tolist()
    if kind == "longrope":
        settings["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
        settings |= {tensor: list(map(float, parameters[key])) for key, tensor in FACTORS.items()}
        warn(
            f"llama.cpp takes LongRoPE's long factors for any text if its context is above {parameters[_ORIGINAL]}. "
            "transformers does so only for a text that is as long."
        )
    return settings


def rope_parameters(settings: Metadata) -> dict[str, Any]:
    """The reverse. Llama 3's scaling is known only by its factors, which transformers takes as LongRoPE's."""
    parameters = {"rope_type": settings.get("rope.scaling.type", "none"), "rope_theta": settings["rope.freq_base"]}
    if (share := settings["rope.dimension_count"] / settings["attention.key_length"]) != 1:
        parameters["partial_rotary_factor"] = share
    original = settings.get("rope.scaling.original_context_length", settings["context_length"])
    if settings.keys() & TENSORS:
        parameters |= {key: settings.get(tensor) or settings[FREQUENCIES] for key, tensor in FACTORS.items()}
        gain, factor = settings.get("rope.scaling.attn_factor", 1.0), settings["context_length"] / original
        return parameters | {"rope_type": "longrope", "attention_factor": gain, "factor": factor, _ORIGINAL: original}
    if parameters["rope_type"] == "none":
        return parameters | {"rope_type": "default"}
    parameters["factor"] = settings["rope.scaling.factor"]
    return parameters | ({_ORIGINAL: original} if parameters["rope_type"] == "yarn" else {})
