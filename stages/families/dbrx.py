"""DBRX."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stages.families.llama import rotary
from stages.models.architecture import Architecture, Stored
from stages.models.family import Family
from stages.models.spec import Spec

# The config of the model that demo.py generates.
MINIATURE = {
    "architectures": ["DbrxForCausalLM"],
    "model_type": "dbrx",
    "d_model": 256,
    "n_heads": 8,
    "n_layers": 2,
    "max_seq_len": 2048,
    "vocab_size": 256,
    "attn_config": {"kv_n_heads": 4, "clip_qkv": 8, "rope_theta": 500000},
    "ffn_config": {"ffn_hidden_size": 256, "moe_num_experts": 4, "moe_top_k": 2},
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
_NO_CLIP = 1e30  # a bound that no value reaches


class Dbrx(Architecture):
    model_type = "dbrx"
    served_as = "DbrxForCausalLM"
    layers = "transformer.blocks"
    attention = "norm_attn_norm.attn"
    mlp = "ffn"
    outside = (
        Stored("transformer.wte", "embedding"),
        Stored("transformer.norm_f", "norm"),
        Stored("lm_head", "head"),
    )
    inside = (
        Stored("norm_attn_norm.norm_1", "attention_norm"),
        Stored("norm_attn_norm.attn.Wqkv", "q k v"),
        Stored("norm_attn_norm.attn.out_proj", "out"),
        Stored("norm_attn_norm.norm_2", "mlp_norm"),
        Stored("ffn.router.layer", "router"),
        Stored("ffn.experts.mlp.w1", "gate", experts="flat", bare=True),
        Stored("ffn.experts.mlp.v1", "up", experts="flat", bare=True),
        Stored("ffn.experts.mlp.w2", "down", experts="flat", bare=True, transposed=True),
    )

    def spec(self, config: Mapping[str, Any]) -> Spec:
        attention = config["attn_config"]
        ffn = config["ffn_config"]
        activation = ffn.get("ffn_act_fn") or {}
        rope = rotary(config, 10000.0)
        return Spec(
            hidden=config["d_model"],
            layers=config["n_layers"],
            heads=config["n_heads"],
            kv_heads=attention.get("kv_n_heads", 1),
            head_size=config["d_model"] // config["n_heads"],
            ffn=ffn["ffn_hidden_size"],
            vocab=config["vocab_size"],
            positions=config.get("max_seq_len", 2048),
            experts=ffn.get("moe_num_experts", 4),
            top_k=ffn.get("moe_top_k", 1),
            router_norm=ffn.get("moe_normalize_expert_weights", 1.0),
            activation=str(activation.get("name", "silu")),
            norm="layer",
            rope_theta=attention.get("rope_theta") or rope["rope_theta"],
            rope_scaling=rope["rope_scaling"],
            clip_qkv=attention.get("clip_qkv"),
            tied=bool(config.get("tie_word_embeddings")),
        )

    def runnable(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Restates the config so that transformers runs it rightly.

        transformers ignores attn_config.rope_theta, fails without a clip, and refuses a router's
        norm that is a whole number.
        """
        spec = self.spec(config)
        scaling = spec.rope_scaling or {}
        rope = {"rope_type": "default", **scaling, "rope_theta": spec.rope_theta}
        attention = {"rope_theta": spec.rope_theta, "clip_qkv": spec.clip_qkv or _NO_CLIP}
        router_norm = float(spec.router_norm) if spec.router_norm else spec.router_norm
        ffn = {"moe_normalize_expert_weights": router_norm}

        runnable = dict(config)
        runnable.pop("rope_theta", None)
        runnable.pop("rope_scaling", None)
        runnable["rope_parameters"] = rope
        runnable["attn_config"] = config["attn_config"] | attention
        runnable["ffn_config"] = config["ffn_config"] | ffn
        return runnable


class DbrxFamily(Family):
    model_types = ("dbrx",)
    rank_files = Dbrx
