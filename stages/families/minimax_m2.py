"""MiniMax-M2."""

from __future__ import annotations

from typing import Any

from stages.models.family import Family
from stages.models.obeyed import head_size
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import DENSE, EXPERTS, SIGMOID, GgufLayout, Shapes
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places
from stages.targets.mlx_layout import EXPERT_KEYS, MlxLayout, stacked_experts

_BIAS = "mlp.e_score_correction_bias"


class MiniMaxM2Gguf(GgufLayout):
    architecture = "minimax-m2"
    model_type = "minimax_m2"
    keys = DENSE | EXPERTS | {"expert_feed_forward_length": "intermediate_size"}
    head = "required"
    ropes = ("default", "partial")

    def inside(self, config: Any) -> Places:
        return {**super().inside(config), _BIAS: "exp_probs_b.bias"}

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        return super().settings(config, shapes) | SIGMOID


class MiniMaxM2Mlx(MlxLayout):
    model_type = "minimax_m2"
    ropes = ("default",)
    has_partial_rope = True
    reads = EXPERT_KEYS

    def inside(self, config: Any) -> Places:
        return {
            **stacked_experts("mlp.experts", "block_sparse_moe.switch_mlp"),
            "mlp.gate": "block_sparse_moe.gate",
            _BIAS: "block_sparse_moe.e_score_correction_bias",
        }

    def keys(self, config: Any) -> Config:
        turning_share = config.rope_parameters.get("partial_rotary_factor", 1)
        rotary_dim = int(head_size(config) * turning_share)
        return {"rotary_dim": rotary_dim, "shared_intermediate_size": 0, "use_qk_norm": True}


class MiniMaxM2Family(Family):
    model_types = ("minimax_m2",)
    gguf = (MiniMaxM2Gguf,)
    mlx = MiniMaxM2Mlx
