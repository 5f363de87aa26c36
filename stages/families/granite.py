"""Granite, with and without experts, and Granite 4, which has Mamba layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stages.families.llama import ATTENTION, Llama, LlamaGguf
from stages.models.architecture import Stored
from stages.models.family import Family
from stages.models.obeyed import LINEAR
from stages.models.spec import MLP
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import DENSE, EXPERTS, WIDTH, HybridGguf, Shapes, mamba, mlp, paired
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places, To
from stages.targets.mlx_layout import EXPERT_KEYS, EvenHeadsMlx, channels_last, stacked_experts
from stages.targets.transforms import Pick

GRANITE = {
    "logit_scale": "logits_scaling",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
}
_SHARED_WIDTH = "expert_shared_feed_forward_length"
_HAS_ROPE = "rope.scaling.finetuned"  # for Granite, llama.cpp takes this to switch RoPE on or off
_MULTIPLIER_KEYS = (
    "attention_bias embedding_multiplier logits_scaling residual_multiplier attention_multiplier"
)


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
    unstacked = tuple(
        Stored(f"block_sparse_moe.experts.{{expert}}.{role}_proj", role) for role in MLP
    )

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        experts = {
            "experts": config.get("num_local_experts", 8),
            "top_k": config.get("num_experts_per_tok", 2),
        }
        return super().differences(config) | experts


class GraniteGguf(LlamaGguf):
    architecture = "granite"
    model_type = "granite"
    keys = DENSE | GRANITE


class GraniteMoeGguf(LlamaGguf):
    architecture = "granitemoe"
    model_type = "granitemoe"
    keys = DENSE | GRANITE | EXPERTS


class Granite4Gguf(HybridGguf):
    architecture = "granitehybrid"
    model_type = "granitemoehybrid"
    keys = DENSE | GRANITE | EXPERTS | {
        _SHARED_WIDTH: "shared_intermediate_size",
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.state_size": "mamba_d_state",
        "ssm.time_step_rank": "mamba_n_heads",
    }  # fmt: skip
    defaults = {_HAS_ROPE: True, "expert_count": 0, "expert_used_count": 0}
    inert = ("position_embedding_type", "intermediate_size", "num_experts_per_tok")

    def inside(self, config: Any) -> Places:
        width = config.shared_intermediate_size
        # Without experts, the shared MLP is stored as an ordinary one.
        ending = "_shexp" if config.num_local_experts else ""
        halves = (
            To(f"ffn_gate{ending}", Pick.run(0, width)),
            To(f"ffn_up{ending}", Pick.run(width, 2 * width)),
        )
        return {
            **super().inside(config),
            **paired(config),
            **mamba("mamba", config.mamba_d_conv, 1),
            **mlp("block_sparse_moe.experts", "_exps"),
            "block_sparse_moe.router": "ffn_gate_inp",
            "shared_mlp.input_linear": halves,
            "shared_mlp.output_linear": f"ffn_down{ending}",
        }

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        settings = super().settings(config, shapes)
        settings["ssm.inner_size"] = 2 * config.hidden_size
        # With several groups, llama.cpp would norm each by itself, and transformers does not.
        settings["ssm.group_count"] = 1
        if not config.num_local_experts:
            settings[WIDTH] = config.shared_intermediate_size
            settings["expert_used_count"] = 0
        settings[_HAS_ROPE] = config.position_embedding_type == "rope"
        return settings

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        # A file without experts has the shared MLP's width as the ordinary one.
        settings = {_SHARED_WIDTH: settings[WIDTH]} | settings
        return super().config(settings, shapes) | {
            "position_embedding_type": "rope" if settings[_HAS_ROPE] else "nope",
            "mamba_d_head": settings["ssm.inner_size"] // settings["ssm.time_step_rank"],
        }


class GraniteMlx(EvenHeadsMlx):
    model_type = "granite"
    reads = f"{_MULTIPLIER_KEYS} mlp_bias"


class GraniteMoeMlx(EvenHeadsMlx):
    model_type = "granitemoe"
    reads = f"{_MULTIPLIER_KEYS} {EXPERT_KEYS}"

    def inside(self, config: Any) -> Places:
        return {
            **stacked_experts("mlp.experts", "block_sparse_moe.switch_mlp"),
            "mlp.router": "block_sparse_moe.router.layer",
        }


class Granite4Mlx(EvenHeadsMlx):
    model_type = "granitemoehybrid"
    ropes = ("default",)
    rope_keys = "either"
    reads = f"""{_MULTIPLIER_KEYS} {EXPERT_KEYS} shared_intermediate_size position_embedding_type
        mamba_n_heads mamba_d_head mamba_d_state mamba_d_conv mamba_expand mamba_conv_bias
        mamba_proj_bias time_step_limit"""

    def inside(self, config: Any) -> Places:
        places: Places = {
            **stacked_experts("block_sparse_moe.experts", "block_sparse_moe.switch_mlp"),
            "block_sparse_moe.router": "block_sparse_moe.router.layer",
            **channels_last("mamba.conv1d", config.mamba_d_conv),
        }
        if config.num_local_experts:
            return places
        # Without experts, the shared MLP is stored as an ordinary one.
        width = config.shared_intermediate_size
        gate = To("mlp.gate_proj", Pick.run(0, width))
        up = To("mlp.up_proj", Pick.run(width, 2 * width))
        return {
            **places,
            "shared_mlp.input_linear": (gate, up),
            "shared_mlp.output_linear": "mlp.down_proj",
        }

    def keys(self, config: Any) -> Config:
        keys: Config = {}
        if not config.num_local_experts:
            keys["intermediate_size"] = config.shared_intermediate_size
        layer_types = ["mamba" if kind == LINEAR else "attention" for kind in config.layer_types]
        keys["layer_types"] = layer_types
        keys["position_embedding_type"] = config.position_embedding_type or "nope"
        return keys


class GraniteFamily(Family):
    model_types = ("granite",)
    rank_files = Granite
    gguf = (GraniteGguf,)
    mlx = GraniteMlx


class GraniteMoeFamily(Family):
    model_types = ("granitemoe",)
    rank_files = GraniteMoe
    gguf = (GraniteMoeGguf,)
    mlx = GraniteMoeMlx


class Granite4Family(Family):
    model_types = ("granitemoehybrid",)
    gguf = (Granite4Gguf,)
    mlx = Granite4Mlx
