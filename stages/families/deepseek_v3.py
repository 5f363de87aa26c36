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
from stages.targets.mlx_layout import ROUTING_KEYS, MlxLayout
from stages.targets.transforms import latent_halves

# GGUF's keys for the router and the experts, each with the config's key that has its value.
ROUTING = EXPERT_WIDTH | {
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
}
# What llama.cpp assumes where a file lacks those keys.
UNGROUPED = {
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": False,
}
DENSE_LAYERS = "leading_dense_block_count"
_RANKS = {"attention.q_lora_rank": "q_lora_rank", "attention.kv_lora_rank": "kv_lora_rank"}


def routing(config: Any) -> Metadata:
    """Returns the routing's settings that cannot be copied from the config as they are."""
    settings: Metadata = {}
    if config.topk_group == config.n_group:
        # A router that takes all groups of experts is not limited by them. llama.cpp accepts
        # that only as a single group.
        settings["expert_group_count"] = 1
        settings["expert_group_used_count"] = 1
    settings["expert_weights_norm"] = bool(config.norm_topk_prob)
    return settings


def _is_lite(settings: Metadata, shapes: Shapes) -> bool:
    """Says whether llama.cpp takes the file, by its sizes, for a model without a q_lora_rank."""
    layers = settings["block_count"]
    if layers in (26, 27):
        return True
    vocab = shapes["token_embd.weight"][0]
    return layers == 48 and vocab == 128256


class RoutedGguf(GgufLayout):
    """The base of families with DeepSeek-V3's routing, shared experts and leading dense layers."""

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
    # An expert_gating_func of 1 is softmax, and 2 is sigmoid.
    defaults = RoutedGguf.defaults | {"attention.q_lora_rank": 0, "expert_gating_func": 1}
    ropes = ("default", "yarn")

    def inside(self, config: Any) -> Places:
        keys, values = latent_halves(config)
        return {
            **super().inside(config),
            "self_attn.q_a_proj": "attn_q_a",
            "self_attn.q_b_proj": "attn_q_b",
            "self_attn.q_a_layernorm": "attn_q_a_norm",
            "self_attn.kv_a_layernorm": "attn_kv_a_norm",
            "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
            "self_attn.kv_b_proj": (To("attn_k_b", *keys), To("attn_v_b", *values)),
        }

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        # llama.cpp caches multi-head latent attention (MLA) as one KV head: the latent, and for
        # keys also the part with RoPE. The keys that end in _mla have the real heads' sizes.
        return super().settings(config, shapes) | {
            KV_HEADS: 1,
            HEAD_SIZE: config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }

    def rope_settings(self, config: Any) -> Metadata:
        abilities = (*self.ropes, "mscale", "betas")
        settings = gguf_rope.settings_for(config, config.qk_rope_head_dim, abilities)
        mscale = config.rope_parameters.get("mscale_all_dim")
        if mscale and "rope.scaling.factor" in settings:
            settings[gguf_rope.MSCALE] = 0.1 * mscale  # the file has a tenth of it
        return settings

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        rope_size = settings["rope.dimension_count"]
        is_lite = _is_lite(settings, shapes)
        config = super().config(settings | {HEAD_SIZE: rope_size}, shapes)
        config["num_key_value_heads"] = settings[HEADS]
        if is_lite:
            config["q_lora_rank"] = None
        else:
            config["q_lora_rank"] = settings["attention.q_lora_rank"] or None
        config["qk_rope_head_dim"] = rope_size
        config["qk_nope_head_dim"] = settings["attention.key_length_mla"] - rope_size
        config["v_head_dim"] = settings["attention.value_length_mla"]
        mscale = round(10 * settings.get(gguf_rope.MSCALE, 0), 6)
        if mscale:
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
