"""Qwen3 and Qwen3-VL, with and without experts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from stages.families.llama import Llama
from stages.families.qwen2 import QWEN_EXPERTS, Qwen2, window_of
from stages.models.family import Family, Vision
from stages.targets.family_layout import Config
from stages.targets.gguf_layout import DENSE, GgufLayout, Shapes
from stages.targets.gguf_rope import Metadata
from stages.targets.gguf_tower import GgufTower, in_blocks
from stages.targets.layout import Places, To
from stages.targets.mlx_layout import EXPERT_KEYS, MlxLayout
from stages.targets.mlx_tower import Assumed, MlxTower
from stages.targets.transforms import Pick, View

_SECTIONS = "rope.dimension_sections"


class Qwen3(Llama):
    model_type = "qwen3"
    served_as = "Qwen3ForCausalLM"
    defaults: ClassVar = {**Qwen2.defaults, "head_dim": 128}

    def differences(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"qk_norm": True, "sliding_window": window_of(config)}


class Qwen3Gguf(GgufLayout):
    architecture = "qwen3"
    model_type = "qwen3"


class Qwen3MoeGguf(GgufLayout):
    architecture = "qwen3moe"
    keys = DENSE | QWEN_EXPERTS
    model_type = "qwen3_moe"
    assumed = {"norm_topk_prob": True}


class SectionedGguf(GgufLayout):
    """The base of families whose RoPE gives a picture's rows and columns their own wavelengths.

    That is M-RoPE. Its *sections* count the frequencies for time, rows and columns. On text it is
    the plain RoPE.
    """

    sections: tuple[int, ...] = (24, 20, 20)  # for a config that has none

    def rope_settings(self, config: Any) -> Metadata:
        sections = config.rope_parameters.get("mrope_section", self.sections)
        four_sections = [*sections, 0][:4]  # llama.cpp has one more than transformers' three
        return super().rope_settings(config) | {_SECTIONS: four_sections}

    def config(self, settings: Metadata, shapes: Shapes) -> Config:
        config = super().config(settings, shapes)
        config["rope_parameters"]["mrope_section"] = settings[_SECTIONS][:3]
        return config


class Qwen3VlGguf(SectionedGguf):
    """The language model of Qwen3-VL.

    transformers has no such model without its tower, so a file is read as a Qwen3.
    """

    architecture = "qwen3vl"
    model_type = "qwen3"

    def fits(self, config: Any) -> bool:
        return "_vl" in config.model_type or "mrope_section" in config.rope_parameters


class Qwen3VlMoeGguf(Qwen3VlGguf, Qwen3MoeGguf):
    architecture = "qwen3vlmoe"
    model_type = "qwen3_moe"


class Qwen3Mlx(MlxLayout):
    model_type = "qwen3"
    rope_keys = "either"

    def assumed(self, config: Any) -> Config:
        return super().assumed(config) | {"attention_bias": False}


class Qwen3MoeMlx(Qwen3Mlx):
    model_type = "qwen3_moe"
    ropes = ("default",)
    rope_keys = "flat"
    reads = f"{EXPERT_KEYS} decoder_sparse_step mlp_only_layers norm_topk_prob"

    def keys(self, config: Any) -> Config:
        size = vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads
        is_normed = vars(config).get("norm_topk_prob", True)  # Qwen3-VL's always are
        return {"num_experts": config.num_experts, "head_dim": size, "norm_topk_prob": is_normed}


class Qwen3VlTowerGguf(GgufTower):
    projector = "qwen3vl_merger"

    @property
    def taps(self) -> list[int]:
        """DeepStack's blocks, whose outputs are added to the language model's first layers."""
        if "_vl" not in self.config.model_type:  # later families have this tower without taps
            return []
        return list(self.vision.deepstack_visual_indexes)

    def places(self) -> Places:
        block = {
            "norm1": "ln1",
            "norm2": "ln2",
            "attn.qkv": "attn_qkv",
            "attn.proj": "attn_out",
            "mlp.linear_fc1": "ffn_up",
            "mlp.linear_fc2": "ffn_down",
        }
        # The patches' kernel is [width, channels, 2 frames, rows, columns]. llama.cpp has a tensor
        # for each frame.
        patch = self.vision.patch_size
        one_frame = View((self.vision.hidden_size, -1, patch, patch))
        frames = (
            To("v.patch_embd.weight", Pick((0,), axis=2), one_frame),
            To("v.patch_embd.weight.1", Pick((1,), axis=2), one_frame),
        )
        return {
            **in_blocks("blocks", block),
            "patch_embed.proj.weight": frames,
            "patch_embed.proj.bias": "v.patch_embd.bias",
            "pos_embed": "v.position_embd",
            "merger.norm": "v.post_ln",
            "merger.linear_fc1": "mm.0",
            "merger.linear_fc2": "mm.2",
            "deepstack_merger_list.#.norm": "v.deepstack.#.norm",
            "deepstack_merger_list.#.linear_fc1": "v.deepstack.#.fc1",
            "deepstack_merger_list.#.linear_fc2": "v.deepstack.#.fc2",
        }

    def numbered(self, name: str, number: int) -> str:
        if "deepstack" in name:  # llama.cpp numbers such a merger by the block that it taps
            number = self.taps[number]
        return super().numbered(name, number)

    def settings(self) -> Metadata:
        return {
            "image_size": math.isqrt(self.vision.num_position_embeddings) * self.vision.patch_size,
            "block_count": self.vision.depth,
            "attention.head_count": self.vision.num_heads,
            "attention.layer_norm_epsilon": 1e-6,
            "spatial_merge_size": self.vision.spatial_merge_size,
            "is_deepstack_layers": [block in self.taps for block in range(self.vision.depth)],
        }

    def assumed(self) -> dict[str, tuple[Any, Any]]:
        return {
            "temporal_patch_size": (self.vision.temporal_patch_size, 2),
            "spatial_merge_size": (self.vision.spatial_merge_size, 2),
            "rope_theta": (self.vision.rope_parameters["rope_theta"], 10000),
        }

    def text_settings(self) -> Metadata:
        return {"n_deepstack_layers": len(self.taps)} if self.taps else {}


class QwenTowerMlx(MlxTower):
    renames: ClassVar[dict[str, str]] = {r"visual\.": "vision_tower."}

    def config_around(self, text_config: Config) -> Config:
        config = super().config_around(text_config)
        config["vision_config"]["model_type"] = self.config.model_type
        return config

    def assumed(self) -> Assumed:
        return super().assumed() | {
            "the tower's rope_theta": (self.vision.rope_parameters["rope_theta"], 10000)
        }


class Qwen3VlTowerMlx(QwenTowerMlx):
    def text_keys(self) -> Config:
        sections = self.text.rope_parameters.get("mrope_section", [24, 20, 20])
        return {
            "rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": sections}
        }

    def assumed(self) -> Assumed:
        return super().assumed() | {
            "rope_type": (self.text.rope_parameters["rope_type"], "default")
        }


class Qwen3VlMoeTowerMlx(Qwen3VlTowerMlx):
    needs_head = True


class Qwen3Family(Family):
    model_types = ("qwen3", "qwen3_vl_text")
    rank_files = Qwen3
    gguf = (Qwen3Gguf, Qwen3VlGguf)
    mlx = Qwen3Mlx


class Qwen3MoeFamily(Family):
    model_types = ("qwen3_moe", "qwen3_vl_moe_text")
    gguf = (Qwen3MoeGguf, Qwen3VlMoeGguf)
    mlx = Qwen3MoeMlx


class Qwen3VlVision(Vision):
    model_types = ("qwen3_vl",)
    processor = ("qwen3_vl", "Qwen3VLProcessor")
    projectors = r"\.(merger|deepstack_merger_list\.\d+)\.linear_fc2\."
    gguf = Qwen3VlTowerGguf
    mlx = Qwen3VlTowerMlx


class Qwen3VlMoeVision(Qwen3VlVision):
    model_types = ("qwen3_vl_moe",)
    mlx = Qwen3VlMoeTowerMlx
