"""Rotary position embeddings, between transformers' parameters and GGUF's keys and tensors."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from pipeline.errors import UserError
from pipeline.lazy import torch

Metadata = dict[str, Any]  # a file's keys
FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
FREQUENCIES = "rope_freqs.weight"
TENSORS = (FREQUENCIES, *FACTORS.values())
ORIGINAL, GAIN = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
MSCALE = "rope.scaling.yarn_log_multiplier"
_ORIGINAL = "original_max_position_embeddings"
_BETAS = {"beta_fast": 32, "beta_slow": 1}


def settings_for(
    config: Any, head_size: int, abilities: Collection[str], layer_type: str | None = None
) -> Metadata:
    """`abilities` are the kinds that llama.cpp can be told for a family, and what else it takes.

    Those are "frequencies", a factor on each wavelength; "partial", a share of each head; and for YaRN "mscale",
    "betas" and "untruncated".
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    own = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, base = own.get("rope_type", "default"), float(own["rope_theta"])
    # As in transformers, the other families turn the whole head whatever their config says.
    turned = (
        int(head_size * own.get("partial_rotary_factor", 1))
        if "partial" in abilities
        else head_size
    )
    settings: Metadata = {"rope.freq_base": base, "rope.dimension_count": turned}
    if kind in ("default", "dynamic") or (
        kind in abilities and kind == "proportional" and own.get("factor", 1) == 1
    ):
        return settings  # a dynamic one changes only past the file's context length
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    is_fixed = kind == "llama3" or (
        kind == "longrope" and own["long_factor"] == own["short_factor"] and gain == 1
    )
    if is_fixed and "frequencies" in abilities:
        plain = base ** -(torch.arange(0, turned, 2, dtype=torch.float64) / turned)
        return settings | {FREQUENCIES: (plain / frequencies).tolist()}
    if kind not in abilities or kind == "proportional" or 2 * len(frequencies) != turned:
        raise unsaid(f"such a {kind} RoPE")
    if kind == "longrope":
        factors = {tensor: list(map(float, own[key])) for key, tensor in FACTORS.items()}
        return settings | factors | {ORIGINAL: own[_ORIGINAL], GAIN: float(gain)}
    factor = float(own.get("factor") or config.max_position_embeddings / own[_ORIGINAL])
    settings |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    return settings | (_yarn(own, factor, gain, abilities) if kind == "yarn" else {})


def _yarn(own: dict[str, Any], factor: float, gain: float, abilities: Collection[str]) -> Metadata:
    betas = {
        key: float(own[key]) for key, usual in _BETAS.items() if own.get(key) not in (None, usual)
    }
    usual = (
        1
        if "mscale" in abilities and own.get("mscale_all_dim")
        else 1 + 0.1 * math.log(max(factor, 1))
    )
    if not math.isclose(gain, usual, rel_tol=1e-4):
        raise unsaid("YaRN with its own attention factor")
    if betas and "betas" not in abilities:
        raise unsaid(f"YaRN with its own {next(iter(betas))}")
    if not own.get("truncate", True) and "untruncated" not in abilities:
        raise unsaid("YaRN without truncation")
    return {
        ORIGINAL: own[_ORIGINAL],
        **{f"rope.scaling.yarn_{key}": value for key, value in betas.items()},
    }


def unsaid(what: str) -> UserError:
    return UserError(f"GGUF cannot say {what} for this family. Use another export.")


def parameters_for(settings: Metadata) -> dict[str, Any]:
    """The reverse. Llama 3's scaling is known only by its factors, which transformers takes as LongRoPE's."""
    parameters = {
        "rope_type": settings.get("rope.scaling.type", "linear"),
        "rope_theta": settings["rope.freq_base"],
    }
    if (share := settings["rope.dimension_count"] / settings["attention.key_length"]) != 1:
        parameters["partial_rotary_factor"] = share
    original = settings.get(ORIGINAL, settings["context_length"])
    if settings.keys() & TENSORS:
        parameters |= {
            key: settings.get(tensor) or settings[FREQUENCIES] for key, tensor in FACTORS.items()
        }
        gain, factor = settings.get(GAIN, 1.0), settings["context_length"] / original
        return parameters | {
            "rope_type": "longrope",
            "attention_factor": gain,
            "factor": factor,
            _ORIGINAL: original,
        }
    if parameters["rope_type"] == "none" or not settings.get("rope.scaling.factor"):
        return parameters | {"rope_type": "default"}
    parameters["factor"] = settings["rope.scaling.factor"]
    betas = {
        key: settings[name] for key in _BETAS if (name := f"rope.scaling.yarn_{key}") in settings
    }
    return parameters | (
        {_ORIGINAL: original, **betas} if parameters["rope_type"] == "yarn" else {}
    )
