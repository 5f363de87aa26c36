"""Nemotron-H."""

from __future__ import annotations

from typing import Any

from stages.families.deepseek_v3 import ROUTING, UNGROUPED, routing
from stages.models.family import Family
from stages.models.obeyed import FULL, LINEAR
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import DENSE, EPSILON, WIDTH, HybridGguf, Shapes, mamba, mlp
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places
from stages.targets.mlx_layout import ROUTING_KEYS, MlxLayout, channels_last

_SHARED_WIDTH = "expert_shared_feed_forward_length"


class NemotronHGguf(HybridGguf):
    """The layout of a model in which each layer is only one of attention, a Mamba and an MLP."""

    architecture = "nemotron_h"
    model_type = "nemotron_h"
    feeds = "mlp"  # transformers' type for the layers that are an MLP
    keys = {key: name for key, name in DENSE.items() if key != "block_count"} | {
        EPSILON: "layer_norm_epsilon",
        "ssm.conv_kernel": "conv_kernel",
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
    }
    inert = (
        *ROUTING.values(),
        "moe_shared_expert_intermediate_size",
        "moe_shared_expert_overlap",
        "expand",
    )

    def outside(self, config: Any) -> Places:
        return {**super().outside(config), "norm_f": "output_norm"}

    def inside(self, config: Any) -> Places:
        return {
            "norm": "attn_norm",
            **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
            "mixer.o_proj": "attn_output",
            **mamba("mixer", config.conv_kernel, config.n_groups),
            **mlp("mixer"),
            **mlp("mixer.experts", "_exps"),
            **mlp("mixer.shared_experts", "_shexp"),
            "mixer.fc1_latent_proj": "ffn_latent_down",
            "mixer.fc2_latent_proj": "ffn_latent_up",
            "mixer.gate": "ffn_gate_inp",
            "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        }

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        settings = super().settings(config, shapes)
        width = config.intermediate_size
        return settings | {
            # Newer builds want the epsilon under this key too.
            "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
            "block_count": len(config.layer_types),
            WIDTH: [width if kind == self.feeds else 0 for kind in config.layer_types],
            "ssm.inner_size": config.mamba_num_heads * config.mamba_head_dim,
        }

    def rope_settings(self, config: Any) -> Metadata:
        return {}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        config = super().config(settings, shapes)
        widths = settings[WIDTH]
        kinds = config.pop("layer_types")
        del config["rope_parameters"]
        # Only a layer that is an MLP has a width.
        layers = [self.feeds if width else kind for width, kind in zip(widths, kinds, strict=True)]
        mamba_head_size = settings["ssm.inner_size"] // settings["ssm.time_step_rank"]
        return config | {
            "layers_block_type": layers,
            "intermediate_size": max(widths),
            "mamba_head_dim": mamba_head_size,
        }


class NemotronHMoeGguf(NemotronHGguf):
    architecture = "nemotron_h_moe"
    feeds = "moe"
    defaults = UNGROUPED | {"moe_latent_size": 0}
    keys = {
        **NemotronHGguf.keys,
        **ROUTING,
        _SHARED_WIDTH: "moe_shared_expert_intermediate_size",
        "moe_latent_size": "moe_latent_size",
    }

    def fits(self, config: Any) -> bool:
        return "moe" in config.layer_types

    def settings(self, config: Any, shapes: Shapes) -> Metadata:
        return super().settings(config, shapes) | routing(config)

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        return super().config(settings, shapes) | {
            "moe_latent_size": settings["moe_latent_size"] or None
        }


class NemotronHMlx(MlxLayout):
    model_type = "nemotron_h"
    layers = "backbone.layers"
    head = "required"
    reads = f"""{ROUTING_KEYS} layers_block_type mlp_bias ssm_state_size mamba_num_heads
        mamba_head_dim n_groups conv_kernel expand time_step_limit use_conv_bias layer_norm_epsilon
        moe_latent_size moe_shared_expert_intermediate_size moe_shared_expert_overlap"""

    def outside(self, config: Any) -> Places:
        return {"embedding": "backbone.embeddings", "norm_f": "backbone.norm_f", "head": "lm_head"}

    def inside(self, config: Any) -> Places:
        experts = {
            "mixer.experts.up_proj": "mixer.switch_mlp.fc1",
            "mixer.experts.down_proj": "mixer.switch_mlp.fc2",
        }
        return {**experts, **channels_last("mixer.conv1d", config.conv_kernel)}

    def keys(self, config: Any) -> Config:
        letters = {LINEAR: "M", FULL: "*", "mlp": "-", "moe": "E"}
        return {"hybrid_override_pattern": "".join(letters[kind] for kind in config.layer_types)}

    def assumed(self, config: Any) -> Config:
        return {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}


class NemotronHFamily(Family):
    model_types = ("nemotron_h",)
    gguf = (NemotronHGguf, NemotronHMoeGguf)  # the last that `fits` the config is taken
    mlx = NemotronHMlx
