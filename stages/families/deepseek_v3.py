"""DeepSeek-V3 and Kimi K2, and the routing that later families took from them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stages.models.family import Family
from stages.models.tokenizers import kimi_tokenizer
from stages.targets import gguf_rope
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import (
    DENSE,
    EXPERT_WIDTH,
    HEAD_SIZE,
    HEADS,
    KV_HEADS,
    SIGMOID,
    GgufLayout,
    Shapes,
    mlp,
)
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places, To
from stages.targets.mlx_layout import (
    ROUTING_KEYS,
    MlxLayout,
)
from stages.targets.transforms import latent_halves

ROUTING = EXPERT_WIDTH | {
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
}
UNGROUPED = {
    "expert_group_count": 1, "expert_group_used_count": 1, "expert_weights_scale": 1.0, "expert_weights_norm": False,
}  # fmt: skip
DENSE_LAYERS = "leading_dense_block_count"
_RANKS = {"attention.q_lora_rank": "q_lora_rank", "attention.kv_lora_rank": "kv_lora_rank"}


def routing(config: Any) -> Metadata:
    """To choose from all groups is to have none, and llama.cpp takes it only so."""
    ungrouped = (
        {"expert_group_count": 1, "expert_group_used_count": 1}
        if config.topk_group == config.n_group
        else {}
    )
    return ungrouped | {"expert_weights_norm": bool(config.norm_topk_prob)}


class RoutedGguf(GgufLayout):
    keys = DENSE | ROUTING | {DENSE_LAYERS: "first_k_dense_replace"}
    defaults = UNGROUPED | {DENSE_LAYERS: 0}

    def inside(self, config: Any) -> Places:
        bias = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
        return {**super().inside(config), **mlp("mlp.shared_experts", "_shexp"), **bias}

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        return super().settings(config, shapes) | SIGMOID | routing(config)


class DeepSeekV3Gguf(RoutedGguf):
    architecture = "deepseek2"
    model_type = "deepseek_v3"
    keys = {**RoutedGguf.keys, **_RANKS}
    defaults = RoutedGguf.defaults | {"attention.q_lora_rank": 0, "expert_gating_func": 1}
    ropes = ("default", "yarn")

    def inside(self, config: Any) -> Places:
        keys, values = latent_halves(config)
        return {
            **super().inside(config),
            **{f"self_attn.q_{part}_proj": f"attn_q_{part}" for part in "ab"},
            **{f"self_attn.{part}_a_layernorm": f"attn_{part}_a_norm" for part in ("q", "kv")},
            "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
            "self_attn.kv_b_proj": (To("attn_k_b", *keys), To("attn_v_b", *values)),
        }

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        return super().settings(config, shapes) | {
            KV_HEADS: 1,
            HEAD_SIZE: config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }

    def rope_settings(self, config: Any) -> Metadata:
        settings = gguf_rope.settings_for(
            config, config.qk_rope_head_dim, (*self.ropes, "mscale", "betas")
        )
        mscale = config.rope_parameters.get("mscale_all_dim")
        return settings | (
            {gguf_rope.MSCALE: 0.1 * mscale} if mscale and "rope.scaling.factor" in settings else {}
        )

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        turned, layers = settings["rope.dimension_count"], settings["block_count"]
        is_lite = layers in (26, 27) or (layers, shapes["token_embd.weight"][0]) == (48, 128256)
        config: Config = super().config(settings | {HEAD_SIZE: turned}, shapes) | {
            "num_key_value_heads": settings[HEADS],
            "q_lora_rank": None if is_lite else settings["attention.q_lora_rank"] or None,
            "qk_rope_head_dim": turned,
            "qk_nope_head_dim": settings["attention.key_length_mla"] - turned,
            "v_head_dim": settings["attention.value_length_mla"],
        }
        if mscale := round(10 * settings.get(gguf_rope.MSCALE, 0), 6):
            config["rope_parameters"] |= {"mscale": mscale, "mscale_all_dim": mscale}
        return config


class DeepSeekV3Mlx(MlxLayout):
    model_type = "deepseek_v3"
    head = "required"
    ropes = ("default", "yarn")
    reads = f"{ROUTING_KEYS} kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim"

    def inside(self, config: Any) -> Places:
        keys, values = latent_halves(config)
        halves = To("self_attn.embed_q", *keys), To("self_attn.unembed_out", *values)
        return {**super().inside(config), "self_attn.kv_b_proj": halves}

    def assumed(self, config: Any) -> Config:
        return super().assumed(config) | {"rope_interleave": True}


class DeepSeekV3Family(Family):
    model_types = ("deepseek_v3", "kimi_k2")
    gguf = (DeepSeekV3Gguf,)
    mlx = DeepSeekV3Mlx
    same_as = {"kimi_k2": "deepseek_v3"}

    def tokenizer(self, files: Mapping[str, Path]) -> Any:
        return kimi_tokenizer(files) if "tiktoken.model" in files else None
