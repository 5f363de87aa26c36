"""Qwen3.5, with and without experts."""

from __future__ import annotations

from typing import Any

from stages.families.qwen3 import Qwen3VlVision, QwenTowerMlx, SectionedGguf
from stages.families.qwen3_next import RECURRENCE, DeltaNetGguf, Qwen3NextGguf, Qwen3NextMlx
from stages.models.family import Family, Vision
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import DENSE, WIDTH, plus_one
from stages.targets.layout import Places, To
from stages.targets.transforms import Decay, Pick, View, regrouped


class Qwen35Gguf(SectionedGguf, DeltaNetGguf):
    architecture = "qwen35"
    model_type = "qwen3_5_text"
    keys = DENSE | RECURRENCE
    sections = (11, 11, 10)
    drafts = True

    def inside(self, config: Any) -> Places:
        """Returns a layer's places, with the delta net's value heads in llama.cpp's order.

        It wants the first value head of each key head, then the second of each, and so on.
        """
        key_heads = config.linear_num_key_heads
        values_per_key = config.linear_num_value_heads // key_heads
        value_size = config.linear_value_head_dim
        head_order = regrouped(key_heads, values_per_key)
        value_order = regrouped(key_heads, values_per_key, value_size)
        # The rows of q and k come before those of v, and stay as they are.
        qk_rows = 2 * key_heads * config.linear_key_head_dim
        v_order = regrouped(key_heads, values_per_key, value_size, start=qk_rows)
        qkv = Pick((*range(qk_rows), *v_order))
        heads = Pick(head_order)
        output: To | str = "ssm_out"
        if values_per_key > 1:
            output = To("ssm_out", Pick(value_order, axis=1))
        drafter_norms = {
            "pre_fc_norm_embedding": "nextn.enorm",
            "pre_fc_norm_hidden": "nextn.hnorm",
            "norm": "nextn.shared_head_norm",
        }
        return {
            **super().inside(config),
            **plus_one(drafter_norms),
            "fc": "nextn.eh_proj",
            "linear_attn.in_proj_qkv": To("attn_qkv", qkv),
            "linear_attn.in_proj_z": To("attn_gate", Pick(value_order)),
            "linear_attn.in_proj_a": To("ssm_alpha", heads),
            "linear_attn.in_proj_b": To("ssm_beta", heads),
            "linear_attn.conv1d": To("ssm_conv1d", qkv, View((-1, config.linear_conv_kernel_dim))),
            "linear_attn.dt_bias": To("ssm_dt.bias", heads),
            "linear_attn.A_log": To("ssm_a", heads, Decay()),
            "linear_attn.out_proj": output,
        }


class Qwen35MoeGguf(Qwen35Gguf):
    architecture = "qwen35moe"
    model_type = "qwen3_5_moe_text"
    keys = {key: name for key, name in Qwen3NextGguf.keys.items() if key != WIDTH}
    inert = ("intermediate_size",)

    def inside(self, config: Any) -> Places:
        # A drafter's experts may come stacked, as [experts, gate and up, inputs].
        width = config.moe_intermediate_size
        gate = To("ffn_gate_exps.weight", Pick.run(0, width, axis=1))
        up = To("ffn_up_exps.weight", Pick.run(width, 2 * width, axis=1))
        return {**super().inside(config), "mlp.experts.gate_up_proj": (gate, up)}


class Qwen35Mlx(Qwen3NextMlx):
    model_type = "qwen3_5_text"
    wrapper = "qwen3_5"
    rope_keys = "nested"

    def keys(self, config: Any) -> Config:
        # mlx-vlm wants the sections for pictures, even of a model without a tower.
        usual = {"mrope_section": [11, 11, 10], "partial_rotary_factor": 1.0}
        return super().keys(config) | {"rope_parameters": usual | config.rope_parameters}


class Qwen35MoeMlx(Qwen35Mlx):
    model_type = "qwen3_5_moe_text"
    wrapper = "qwen3_5_moe"


class Qwen35Family(Family):
    model_types = ("qwen3_5_text",)
    gguf = (Qwen35Gguf,)
    mlx = Qwen35Mlx


class Qwen35MoeFamily(Family):
    model_types = ("qwen3_5_moe_text",)
    gguf = (Qwen35MoeGguf,)
    mlx = Qwen35MoeMlx


class Qwen35Vision(Vision):
    model_types = ("qwen3_5", "qwen3_5_moe")
    processor = Qwen3VlVision.processor
    projectors = Qwen3VlVision.projectors
    gguf = Qwen3VlVision.gguf
    mlx = QwenTowerMlx
