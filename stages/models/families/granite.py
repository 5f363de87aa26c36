"""Granite and GraniteMoe."""

from collections.abc import Mapping
from typing import Any

from stages.models.architecture import Stored
from stages.models.families.llama import ATTENTION, Llama
from stages.models.spec import MLP


class Granite(Llama):
    model_type = "granite"
    served_as = "GraniteForCausalLM"

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "embedding_multiplier": config.get("embedding_multiplier", 1.0),
            "residual_multiplier": config.get("residual_multiplier", 1.0),
            "attention_scale": config.get("attention_multiplier", 1.0),
            "logits_divisor": config.get("logits_scaling", 1.0),
        }


class GraniteMoe(Granite):
    model_type = "granitemoe"
    served_as = "GraniteMoeForCausalLM"
    mlp = "block_sparse_moe"
    inside = (
        *ATTENTION,
        Stored("block_sparse_moe.router.layer", "router", live="block_sparse_moe.router"),
        Stored("block_sparse_moe.input_linear", "gate up", experts="stacked"),
        Stored("block_sparse_moe.output_linear", "down", experts="stacked"),
    )
    unstacked = tuple(Stored(f"block_sparse_moe.experts.{{expert}}.{role}_proj", role) for role in MLP)

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        experts = {"experts": config.get("num_local_experts", 8), "top_k": config.get("num_experts_per_tok", 2)}
        return super().differences(config) | experts
