"""Rotary position embeddings, between transformers' parameters and GGUF's keys and tensors."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from pipeline.errors import UserError
from pipeline.lazy import torch

Metadata = dict[str, Any]  # a file's keys
# Tensors with a factor on each wavelength: LongRoPE's two, by transformers' keys, and a fixed one.
# Among a file's settings they are lists under these names.
FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
FREQUENCIES = "rope_freqs.weight"
TENSORS = (FREQUENCIES, *FACTORS.values())
ORIGINAL = "rope.scaling.original_context_length"
GAIN = "rope.scaling.attn_factor"  # transformers' attention_factor, on RoPE's cosines and sines
MSCALE = "rope.scaling.yarn_log_multiplier"
_ORIGINAL_LENGTH = "original_max_position_embeddings"  # transformers' name for ORIGINAL
_USUAL_BETAS = {"beta_fast": 32, "beta_slow": 1}  # of YaRN


def settings_for(
    config: Any, head_size: int, abilities: Collection[str], layer_type: str | None = None
) -> Metadata:
    """Returns the keys that tell llama.cpp a config's RoPE, or refuses one that they cannot say.

    `abilities` has the values of `rope_type` that llama.cpp takes for the family, and any of these:

    - "frequencies": a tensor with a factor on each wavelength, as Llama 3's scaling needs
    - "partial": `partial_rotary_factor`
    - "mscale": YaRN's `mscale_all_dim`, which the family itself writes under MSCALE
    - "betas": YaRN's `beta_fast` and `beta_slow`
    - "untruncated": YaRN with `truncate` off
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = rope.get("rope_type", "default")
    base = float(rope["rope_theta"])
    # A family without "partial" turns the whole head whatever its config says, as in transformers.
    turned = head_size
    if "partial" in abilities:
        turned = int(head_size * rope.get("partial_rotary_factor", 1))
    settings: Metadata = {"rope.freq_base": base, "rope.dimension_count": turned}
    if kind in ("default", "dynamic"):
        return settings  # a dynamic one changes only past the file's context length
    # A proportional RoPE has the frequencies of the whole head, and turns only its first pairs.
    if kind == "proportional" and kind in abilities and rope.get("factor", 1) == 1:
        return settings  # the family's layout adds factors that keep the other pairs from turning

    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if "frequencies" in abilities and _only_scales_wavelengths(kind, rope, gain):
        exponents = torch.arange(0, turned, 2, dtype=torch.float64) / turned
        plain_frequencies = base**-exponents
        return settings | {FREQUENCIES: (plain_frequencies / frequencies).tolist()}
    if kind not in abilities or kind == "proportional" or 2 * len(frequencies) != turned:
        raise unsaid(f"such a {kind} RoPE")

    if kind == "longrope":
        for key, tensor in FACTORS.items():
            settings[tensor] = [float(value) for value in rope[key]]
        return settings | {ORIGINAL: rope[_ORIGINAL_LENGTH], GAIN: float(gain)}
    factor = float(rope.get("factor") or config.max_position_embeddings / rope[_ORIGINAL_LENGTH])
    settings |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind == "yarn":
        settings |= _yarn(rope, factor, gain, abilities)
    return settings


def _only_scales_wavelengths(kind: str, rope: dict[str, Any], gain: float) -> bool:
    """Whether a RoPE is the plain one with a fixed factor on each wavelength."""
    if kind == "longrope":
        return bool(rope["long_factor"] == rope["short_factor"] and gain == 1)
    return kind == "llama3"


def _yarn(rope: dict[str, Any], factor: float, gain: float, abilities: Collection[str]) -> Metadata:
    """Returns the keys that YaRN needs besides its factor."""
    unusual_betas = {}
    for key, usual in _USUAL_BETAS.items():
        if rope.get(key) not in (None, usual):
            unusual_betas[key] = float(rope[key])
    # No gain is written for YaRN, so the config's must be the one that llama.cpp works out itself.
    if "mscale" in abilities and rope.get("mscale_all_dim"):
        usual_gain = 1.0
    else:
        usual_gain = 1 + 0.1 * math.log(max(factor, 1))

    if not math.isclose(gain, usual_gain, rel_tol=1e-4):
        raise unsaid("YaRN with its own attention factor")
    if unusual_betas and "betas" not in abilities:
        raise unsaid(f"YaRN with its own {next(iter(unusual_betas))}")
    if not rope.get("truncate", True) and "untruncated" not in abilities:
        raise unsaid("YaRN without truncation")

    settings = {ORIGINAL: rope[_ORIGINAL_LENGTH]}
    for key, value in unusual_betas.items():
        settings[f"rope.scaling.yarn_{key}"] = value
    return settings


def unsaid(what: str) -> UserError:
    """Returns the error for something of a model that GGUF's keys cannot say."""
    return UserError(f"GGUF cannot say {what} for this family. Use another export.")


def parameters_for(settings: Metadata) -> dict[str, Any]:
    """Reverses `settings_for`, and returns transformers' `rope_parameters`.

    Llama 3's scaling is known only by its factors, which transformers takes as LongRoPE's.
    """
    kind = settings.get("rope.scaling.type", "linear")  # llama.cpp's default
    parameters = {"rope_type": kind, "rope_theta": settings["rope.freq_base"]}
    turned_share = settings["rope.dimension_count"] / settings["attention.key_length"]
    if turned_share != 1:
        parameters["partial_rotary_factor"] = turned_share
    original_length = settings.get(ORIGINAL, settings["context_length"])

    if any(tensor in settings for tensor in TENSORS):
        for key, tensor in FACTORS.items():
            parameters[key] = settings.get(tensor) or settings[FREQUENCIES]
        return parameters | {
            "rope_type": "longrope",
            "attention_factor": settings.get(GAIN, 1.0),
            "factor": settings["context_length"] / original_length,
            _ORIGINAL_LENGTH: original_length,
        }
    if kind == "none" or not settings.get("rope.scaling.factor"):
        return parameters | {"rope_type": "default"}

    parameters["factor"] = settings["rope.scaling.factor"]
    if kind == "yarn":
        parameters[_ORIGINAL_LENGTH] = original_length
        for beta in _USUAL_BETAS:
            key = f"rope.scaling.yarn_{beta}"
            if key in settings:
                parameters[beta] = settings[key]
    return parameters
