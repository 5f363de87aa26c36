"""Gemma 4, and its unified models.

A unified model's language model has neither experts nor an embedding for each layer.
"""

from __future__ import annotations

from typing import Any

from pipeline.errors import UserError
from stages.families.gemma import CAP, NORMS, GemmaMlx
from stages.models.family import Family, Vision
from stages.models.obeyed import FULL, SLIDING
from stages.targets import gguf_rope
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import (
    DENSE,
    EXPERT_WIDTH,
    HEAD_SIZE,
    KV_HEADS,
    LOCAL_BASE,
    PERIOD,
    WIDTH,
    WINDOW,
    GgufLayout,
    Shapes,
)
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places
from stages.targets.mlx_layout import EXPERT_KEYS, stacked_experts
from stages.targets.mlx_tower import TANH_GELU, Assumed, MlxTower

_LOCAL_SIZE = "attention.key_length_swa"  # the head size of the layers that slide
# llama.cpp divides each RoPE frequency by a factor. This one leaves its dimensions unrotated.
_ENDLESS = 1e30


def _for_each_layer(setting: Any, layers: int) -> list[Any]:
    """Returns a list of a setting that a file has either once or for each layer."""
    return setting if type(setting) is list else [setting] * layers


class Gemma4Gguf(GgufLayout):
    architecture = "gemma4"
    model_type = "gemma4_text"
    keys = DENSE | EXPERT_WIDTH | {
        CAP: CAP,
        WINDOW: "sliding_window",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
    }  # fmt: skip
    defaults = {
        CAP: 30.0,
        LOCAL_BASE: 10000.0,
        "attention.shared_kv_layers": 0,
        "expert_count": 0,
        "expert_used_count": 0,
        **dict.fromkeys(EXPERT_WIDTH, 0),
    }
    inert = ("use_double_wide_mlp",)  # the tensors' shapes say it
    # Other tools' files hold these even in the layers that reuse an earlier layer's KV cache.
    unread = ("*.attn_[kv].weight", "*.attn_k_norm.weight")
    tokenizer_model = "gemma4"
    shown_tokens = (
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
    )

    def outside(self, config: Any) -> Places:
        return {
            **super().outside(config),
            "embed_tokens_per_layer": "per_layer_token_embd",
            "per_layer_model_projection": "per_layer_model_proj",
            "per_layer_projection_norm": "per_layer_proj_norm",
        }

    def inside(self, config: Any) -> Places:
        return {
            **super().inside(config),
            **NORMS,
            "layer_scalar": "layer_output_scale.weight",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "experts.gate_proj": "ffn_gate_up_exps",
            "experts.up_proj": "ffn_gate_up_exps",
            "experts.down_proj": "ffn_down_exps",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
        }

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        count = config.num_hidden_layers
        with_own_keys = config.layer_types[: count - config.num_kv_shared_layers]
        if config.num_kv_shared_layers and with_own_keys[-2:] != [SLIDING, FULL]:
            raise UserError(
                "llama.cpp shares the keys of a sliding layer and the full one after it. "
                "Use another export."
            )
        layers = [config.per_layer_config[index] for index in range(count)]
        full_head_size = layers[-1].head_dim
        local_head_size = vars(config)["head_dim"]
        return super().settings(config, shapes) | {
            PERIOD: [kind == SLIDING for kind in config.layer_types],
            KV_HEADS: [layer.num_key_value_heads for layer in layers],
            WIDTH: [shapes[f"blk.{index}.ffn_up.weight"][0] for index in range(count)],
            HEAD_SIZE: full_head_size,
            "attention.value_length": full_head_size,
            _LOCAL_SIZE: local_head_size,
            "attention.value_length_swa": local_head_size,
            "rope.dimension_count_swa": local_head_size,
        }

    def rope_settings(self, config: Any) -> Metadata:
        """Returns both kinds of layers' RoPE. In the full ones, only a part of a head may turn."""
        head_size = config.per_layer_config[config.num_hidden_layers - 1].head_dim
        full_rope = config.rope_parameters[FULL]
        pairs = head_size // 2
        if full_rope["rope_type"] == "default":
            turning = pairs
        else:
            turning = int(head_size * full_rope.get("partial_rotary_factor", 1) / 2)
        full = gguf_rope.settings_for(config, head_size, ("default", "proportional"), FULL)
        sliding = gguf_rope.settings_for(config, head_size, ("default",), SLIDING)
        return full | {
            gguf_rope.FREQUENCIES: [1.0] * turning + [_ENDLESS] * (pairs - turning),
            LOCAL_BASE: sliding["rope.freq_base"],
        }

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        count = settings["block_count"]
        factors = settings[gguf_rope.FREQUENCIES]
        kv_heads = _for_each_layer(settings[KV_HEADS], count)
        widths = _for_each_layer(settings[WIDTH], count)
        is_sliding = settings[PERIOD]  # for each layer
        first_full = is_sliding.index(False)
        turning_share = factors.count(1) / len(factors)
        return super().config(settings, shapes) | {
            CAP: settings[CAP] or None,
            "layer_types": [SLIDING if slides else FULL for slides in is_sliding],
            "head_dim": settings[_LOCAL_SIZE],
            "global_head_dim": settings[HEAD_SIZE],
            "num_key_value_heads": kv_heads[0],
            "num_global_key_value_heads": kv_heads[-1] if kv_heads[-1] != kv_heads[0] else None,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in shapes,
            "enable_moe_block": "blk.0.ffn_gate_inp.weight" in shapes,
            "vocab_size_per_layer_input": shapes["token_embd.weight"][0],
            "rope_parameters": {
                FULL: {
                    "rope_type": "proportional",
                    "partial_rotary_factor": turning_share,
                    "rope_theta": settings["rope.freq_base"],
                },
                SLIDING: {"rope_type": "default", "rope_theta": settings[LOCAL_BASE]},
            },
        }


class Gemma4Mlx(GemmaMlx):
    model_type = "gemma4_text"
    ropes = ("default", "proportional")
    has_partial_rope = True
    rope_keys = "nested"
    reads = f"""{EXPERT_KEYS} top_k_experts enable_moe_block final_logit_softcapping
        vocab_size_per_layer_input hidden_size_per_layer_input attention_k_eq_v
        num_kv_shared_layers use_double_wide_mlp per_layer_config"""

    def inside(self, config: Any) -> Places:
        return stacked_experts("experts", "experts.switch_glu")

    def keys(self, config: Any) -> Config:
        last = config.per_layer_config[config.num_hidden_layers - 1]
        return {
            "global_head_dim": last.head_dim,
            "num_global_key_value_heads": last.num_key_value_heads,
        }


class Gemma4TowerMlx(MlxTower):
    def assumed(self) -> Assumed:
        assumed: Assumed = {
            "the tower's hidden_activation": (self.vision.hidden_activation, TANH_GELU)
        }
        if self.text.hidden_size_per_layer_input:
            # At a picture's positions, the per-layer embedding is that of the padding token.
            assumed["pad_token_id"] = (self.text.pad_token_id, 0)
        return assumed


class Gemma4Family(Family):
    model_types = ("gemma4_text",)
    gguf = (Gemma4Gguf,)
    mlx = Gemma4Mlx


class UnifiedMlx(Gemma4Mlx):
    def keys(self, config: Any) -> Config:
        return super().keys(config) | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}


class UnifiedFamily(Family):
    model_types = ("gemma4_unified_text",)
    gguf = (Gemma4Gguf,)
    mlx = UnifiedMlx


class Gemma4Vision(Vision):
    model_types = ("gemma4",)
    processor = ("gemma4", "Gemma4Processor")
    mlx = Gemma4TowerMlx
