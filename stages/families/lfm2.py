"""LFM2, in which most layers have a convolution in place of attention.

The layouts' attributes are explained in `FamilyLayout`, `GgufLayout` and `MlxLayout`.
"""

from __future__ import annotations

from typing import Any

from stages.models.family import Family
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import (
    DENSE,
    EPSILON,
    EXPERT_WIDTH,
    EXPERTS,
    SIGMOID,
    WIDTH,
    HybridGguf,
    Shapes,
    mlp,
)
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places, To
from stages.targets.mlx_layout import EXPERT_KEYS, EvenHeadsMlx, channels_last, stacked_experts
from stages.targets.transforms import View


class Lfm2Gguf(HybridGguf):
    architecture = "lfm2"
    model_type = "lfm2"
    other = "conv"  # in `layer_types`, a layer without attention
    has_head_size = False  # llama.cpp takes it to be the hidden size over the heads
    keys = DENSE | {EPSILON: "norm_eps", "shortconv.l_cache": "conv_L_cache"}
    # A file has the MLP's final width, which transformers must not adjust again on reading it back.
    assumed = {"block_auto_adjust_ff_dim": False}
    # These may differ when read back: the file's MLP width and KV heads by layer have their effect.
    inert = (
        "intermediate_size",
        "full_attn_idxs",
        "block_multiple_of",
        "block_ffn_dim_multiplier",
        *assumed,
    )

    def outside(self, config: Any) -> Places:
        return {**super().outside(config), "embedding_norm": "token_embd_norm"}

    def inside(self, config: Any) -> Places:
        return {
            **super().inside(config),
            "operator_norm": "attn_norm",
            "ffn_norm": "ffn_norm",
            "self_attn.out_proj": "attn_output",
            "self_attn.q_layernorm": "attn_q_norm",
            "self_attn.k_layernorm": "attn_k_norm",
            "conv.in_proj": "shortconv.in_proj",
            "conv.out_proj": "shortconv.out_proj",
            "conv.conv": To("shortconv.conv", View((-1, config.conv_L_cache))),
            "feed_forward.w1": "ffn_gate",
            "feed_forward.w2": "ffn_down",
            "feed_forward.w3": "ffn_up",
            **mlp("feed_forward.experts", "_exps"),
            "feed_forward.gate": "ffn_gate_inp",
            "feed_forward.expert_bias": "exp_probs_b.bias",
        }

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        # transformers may adjust the config's width, so the tensor's own counts.
        up_shape = shapes.get("blk.0.ffn_up.weight")
        width = up_shape[0] if up_shape else config.intermediate_size
        return super().settings(config, shapes) | {WIDTH: width}


class Lfm2MoeGguf(Lfm2Gguf):
    architecture = "lfm2moe"
    model_type = "lfm2_moe"
    assumed = {}  # this family never adjusts its MLP's width
    keys = {
        **Lfm2Gguf.keys,
        **EXPERTS,
        **EXPERT_WIDTH,
        "expert_count": "num_experts",
        "leading_dense_block_count": "num_dense_layers",
    }

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        return super().settings(config, shapes) | SIGMOID


class Lfm2Mlx(EvenHeadsMlx):
    model_type = "lfm2"
    head = "never"  # mlx-lm always takes the head from the embedding
    ropes = ("default",)
    rope_keys = "either"  # it reads rope_theta at the config's top, or in rope_parameters
    # The config keys that mlx-lm obeys as transformers does, besides the usual sizes.
    reads = """norm_eps conv_bias conv_L_cache block_multiple_of block_ffn_dim_multiplier
        block_auto_adjust_ff_dim full_attn_idxs"""

    def inside(self, config: Any) -> Places:
        return channels_last("conv.conv", config.conv_L_cache)

    def keys(self, config: Any) -> Config:
        return {"block_dim": config.hidden_size}


class Lfm2MoeMlx(Lfm2Mlx):
    model_type = "lfm2_moe"
    reads = f"""{Lfm2Mlx.reads} {EXPERT_KEYS} num_dense_layers use_expert_bias
        routed_scaling_factor norm_topk_prob"""

    def inside(self, config: Any) -> Places:
        return {
            **super().inside(config),
            "feed_forward.w1": "feed_forward.gate_proj",
            "feed_forward.w3": "feed_forward.up_proj",
            "feed_forward.w2": "feed_forward.down_proj",
            **stacked_experts("feed_forward.experts", "feed_forward.switch_mlp"),
        }


class Lfm2Family(Family):
    model_types = ("lfm2",)
    gguf = (Lfm2Gguf,)
    mlx = Lfm2Mlx


class Lfm2MoeFamily(Family):
    model_types = ("lfm2_moe",)
    gguf = (Lfm2MoeGguf,)
    mlx = Lfm2MoeMlx
