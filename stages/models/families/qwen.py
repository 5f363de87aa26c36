"""Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from stages.models.families.llama import Llama


def _window(config: Mapping[str, Any]) -> int | None:
    kinds = config.get("layer_types")
    slides = (
        "sliding_attention" in kinds if kinds else config.get("max_window_layers", 28) < config["num_hidden_layers"]
    )
    return config.get("sliding_window", 4096) if config.get("use_sliding_window") and slides else None


class Qwen2(Llama):
    model_type = "qwen2"
    served_as = "Qwen2ForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {"num_key_value_heads": 32, "max_position_embeddings": 32768}

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"biased": ("q", "k", "v"), "sliding_window": _window(config)}


class Qwen3(Llama):
    model_type = "qwen3"
    served_as = "Qwen3ForCausalLM"
    defaults: ClassVar = {**Qwen2.defaults, "head_dim": 128}

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"qk_norm": True, "sliding_window": _window(config)}
