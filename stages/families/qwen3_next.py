"""Qwen3-Next, in which most layers have a gated delta net in place of attention."""

from __future__ import annotations

from typing import Any

from stages.families.qwen2 import QWEN_EXPERTS, SHARED, SHARED_WIDTH
from stages.families.qwen3 import Qwen3MoeMlx
from stages.models.family import Family
from stages.models.obeyed import LINEAR
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import DENSE, GgufLayout, Shapes, period_of, periodic, plus_one
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places, To
from stages.targets.mlx_layout import MlxLayout, channels_last, period_and_layers
from stages.targets.transforms import Decay, Pick, PlusOne, View

RECURRENCE = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_INTERVAL = "full_attention_interval"


class DeltaNetGguf(GgufLayout):
    """The base of families with gated delta nets.

    Their norms multiply by one plus their weight, except for the delta net's own.
    """

    defaults = {_INTERVAL: 4}
    ropes = (*GgufLayout.ropes, "partial")

    def outside(self, config: Any) -> Places:
        return plus_one(super().outside(config))

    def inside(self, config: Any) -> Places:
        places: Places = {
            **super().inside(config),
            **SHARED,
            "post_attention_layernorm": "post_attention_norm",
        }
        return {**plus_one(places), "linear_attn.norm": "ssm_norm"}

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        width = config.linear_num_value_heads * config.linear_value_head_dim
        return super().settings(config, shapes) | {
            "ssm.inner_size": width,
            _INTERVAL: period_of(config),
        }

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        layer_types = periodic(settings, settings[_INTERVAL], LINEAR)
        # This is the key heads' size. A model whose value heads have another is refused, as its
        # config does not come back from the file's keys.
        value_size = settings["ssm.state_size"]
        config = super().config(settings, shapes)
        config["layer_types"] = layer_types
        config["linear_value_head_dim"] = value_size
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return config


def _rows_of_qkvz(config: Any) -> dict[str, list[int]]:
    """Returns which rows of in_proj_qkvz are those of q, k, v and z.

    The source has the rows of all four for each key head in turn.
    """
    key_heads = config.linear_num_key_heads
    key_rows = config.linear_key_head_dim
    value_rows = config.linear_num_value_heads // key_heads * config.linear_value_head_dim
    lengths = {"q": key_rows, "k": key_rows, "v": value_rows, "z": value_rows}
    rows: dict[str, list[int]] = {part: [] for part in lengths}
    start = 0
    for _ in range(key_heads):
        for part, length in lengths.items():
            rows[part] += range(start, start + length)
            start += length
    return rows


class Qwen3NextGguf(DeltaNetGguf):
    architecture = "qwen3next"
    model_type = "qwen3_next"
    keys = DENSE | QWEN_EXPERTS | SHARED_WIDTH | RECURRENCE

    def inside(self, config: Any) -> Places:
        rows = _rows_of_qkvz(config)
        qkv = To("attn_qkv", Pick(tuple(rows["q"] + rows["k"] + rows["v"])))
        gate = To("attn_gate", Pick(tuple(rows["z"])))
        return {
            **super().inside(config),
            "linear_attn.in_proj_qkvz": (qkv, gate),
            "linear_attn.in_proj_ba": "ssm_ba",
            "linear_attn.conv1d": To("ssm_conv1d", View((-1, config.linear_conv_kernel_dim))),
            "linear_attn.dt_bias": "ssm_dt.bias",
            "linear_attn.A_log": To("ssm_a", Decay()),
            "linear_attn.out_proj": "ssm_out",
        }


class Qwen3NextMlx(MlxLayout):
    """The layout for mlx-lm. Norms multiply by one plus their weight, and it stores that sum."""

    model_type = "qwen3_next"
    has_partial_rope = True
    reads = f"""{Qwen3MoeMlx.reads} shared_expert_intermediate_size attention_bias
        linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
        linear_num_value_heads"""

    def outside(self, config: Any) -> Places:
        return {**super().outside(config), "norm": To("model.norm", PlusOne())}

    def inside(self, config: Any) -> Places:
        norms = (
            "input_layernorm",
            "post_attention_layernorm",
            "self_attn.q_norm",
            "self_attn.k_norm",
        )
        return {
            **super().inside(config),
            **{name: To(name, PlusOne()) for name in norms},
            **channels_last("linear_attn.conv1d", config.linear_conv_kernel_dim),
        }

    def keys(self, config: Any) -> Config:
        period, _ = period_and_layers(config, LINEAR)
        return {"full_attention_interval": period}

    def assumed(self, config: Any) -> Config:
        _, layer_types = period_and_layers(config, LINEAR)
        return super().assumed(config) | {"layer_types": layer_types}


class Qwen3NextFamily(Family):
    model_types = ("qwen3_next",)
    gguf = (Qwen3NextGguf,)
    mlx = Qwen3NextMlx
