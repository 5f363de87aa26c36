"""Qwen2, with and without experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from stages.families.llama import Llama
from stages.models.family import Family
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import DENSE, EXPERT_WIDTH, GgufLayout, Shapes, mlp
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places, To
from stages.targets.mlx_layout import EXPERT_KEYS, EvenHeadsMlx
from stages.targets.transforms import View

QWEN_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    **EXPERT_WIDTH,
}
SHARED_WIDTH = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
# The expert that every token goes through, and its gate.
SHARED: Places = {
    **mlp("mlp.shared_expert", "_shexp"),
    "mlp.shared_expert_gate": To("ffn_gate_inp_shexp", View((-1,))),
}


def window_of(config: Mapping[str, Any]) -> int | None:
    """Returns the size of the sliding window, or None if no layer slides."""
    if layer_types := config.get("layer_types"):
        slides = "sliding_attention" in layer_types
    else:  # the layers from that number on slide
        slides = config.get("max_window_layers", 28) < config["num_hidden_layers"]
    if config.get("use_sliding_window") and slides:
        return config.get("sliding_window", 4096)
    return None


class Qwen2(Llama):
    model_type = "qwen2"
    served_as = "Qwen2ForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
    }

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"biased": ("q", "k", "v"), "sliding_window": window_of(config)}


class Qwen2Gguf(GgufLayout):
    architecture = "qwen2"
    model_type = "qwen2"
    has_head_size = False


class Qwen2MoeGguf(Qwen2Gguf):
    architecture = "qwen2moe"
    model_type = "qwen2_moe"
    head = "required"
    keys = DENSE | QWEN_EXPERTS | SHARED_WIDTH

    def inside(self, config: Any) -> Places:
        return {**super().inside(config), **SHARED}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        return super().config(settings, shapes) | {"qkv_bias": "blk.0.attn_q.bias" in shapes}


class Qwen2Mlx(EvenHeadsMlx):
    model_type = "qwen2"


class Qwen2MoeMlx(EvenHeadsMlx):
    model_type = "qwen2_moe"
    ropes = ("default",)
    head = "required"
    reads = f"{EXPERT_KEYS} shared_expert_intermediate_size"

    def assumed(self, config: Any) -> Config:
        return super().assumed(config) | {
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "norm_topk_prob": False,
            "qkv_bias": True,
        }


class Qwen2Family(Family):
    model_types = ("qwen2",)
    gguf = (Qwen2Gguf,)
    mlx = Qwen2Mlx
    rank_files = Qwen2


class Qwen2MoeFamily(Family):
    model_types = ("qwen2_moe",)
    gguf = (Qwen2MoeGguf,)
    mlx = Qwen2MoeMlx
