"""Mistral and Mixtral."""

from collections.abc import Mapping
from typing import Any, ClassVar

from stages.models.architecture import Stored
from stages.models.families.llama import ATTENTION, Llama


class Mistral(Llama):
    model_type = "mistral"
    served_as = "MistralForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"sliding_window": config["sliding_window"], "biased": ()}


class Mixtral(Mistral):
    model_type = "mixtral"
    served_as = "MixtralForCausalLM"
    defaults: ClassVar = {**Mistral.defaults, "sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    inside = (
        *ATTENTION,
        Stored("block_sparse_moe.gate", "router", live="mlp.gate"),
        Stored("block_sparse_moe.experts.{expert}.w1", "gate"),
        Stored("block_sparse_moe.experts.{expert}.w3", "up"),
        Stored("block_sparse_moe.experts.{expert}.w2", "down"),
    )

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        experts = {"experts": config.get("num_local_experts", 8), "top_k": config.get("num_experts_per_tok", 2)}
        return super().differences(config) | experts
