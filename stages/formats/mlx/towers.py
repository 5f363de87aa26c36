"""A vision model as mlx-vlm has it: a float tower, and a config around that of the language model."""

from __future__ import annotations

import json
import re
from typing import Any, ClassVar

from pipeline.errors import refuse
from stages.formats.mlx.families import Config
from stages.models.model import Model
from stages.models.obeyed import FULL, full_attention_rope
from stages.sources.companions import PROCESSOR_CONFIGS
from stages.targets.layout import Spot, TargetTensor, To, target_tensors
from stages.targets.transforms import ChannelsLast

PREFIX = "language_model."
_TANH_GELU = "gelu_pytorch_tanh"
_NOT_WRITTEN = ("_name_or_path", "architectures", "auto_map", "audio_config")

Assumed = dict[str, tuple[Any, Any]]
"""Values of the config, each with the one that mlx-vlm takes for granted."""


class Tower:
    model_types: ClassVar[tuple[str, ...]]
    renames: ClassVar[dict[str, str]]  # from a pattern at the start of a name, after `model.`, to mlx-vlm's start
    needs_head: ClassVar[bool] = False  # even where it is the embedding

    def __init__(self, model: Model) -> None:
        self.model, self.config = model, model.live_config()
        self.vision, self.text = self.config.vision_config, self.config.get_text_config()

    def layout(self) -> list[TargetTensor]:
        placed = []
        for info in self.model.table.stacks["tower"]:
            name = info.weight.removeprefix("model.")
            for pattern, start in self.renames.items():
                name = re.sub(f"^{pattern}", start, name)
            is_convolution = len(info.shape) > 3
            placed.append((info, Spot(None, name), To(name, ChannelsLast()) if is_convolution else To(name)))
        return target_tensors(placed)

    def language_name(self, name: str) -> str:
        """In the folder, for a tensor or a module of the language model."""
        return PREFIX + name

    def config_around(self, text_config: Config) -> Config:
        """What mlx-vlm would compute otherwise is refused."""
        refuse(
            f"mlx-vlm would run this model with {key}={taken}, and it has {own}. "
            "To write the language model alone, use export.vision=false."
            for key, (own, taken) in self.assumed().items()
            if own != taken
        )
        resolved = json.loads(self.config.to_json_string(False))
        return {key: value for key, value in resolved.items() if key not in _NOT_WRITTEN} | {
            "text_config": text_config | self.text_keys(),
            "audio_config": None,
            **{key: text_config[key] for key in ("vocab_size", "dtype", "tie_word_embeddings")},
        }

    def text_keys(self) -> Config:
        """Those that mlx-vlm reads in the language model's config, and mlx-lm does not."""
        return {}

    def assumed(self) -> Assumed:
        return {"the tower's hidden_act": (self.vision.hidden_act, _TANH_GELU)}


class SmolVlm(Tower):
    model_types, renames, needs_head = ("idefics3", "smolvlm"), {}, True

    def language_name(self, name: str) -> str:
        return PREFIX + name.removeprefix("model.")

    def assumed(self) -> Assumed:
        text = self.text
        return super().assumed() | {
            "the language model's model_type": (text.model_type, "llama"),
            "rope_type": (full_attention_rope(text)["rope_type"], "default"),
            "head_dim": (getattr(text, "head_dim", None), text.hidden_size // text.num_attention_heads),
            **{key: (getattr(text, key, False), False) for key in ("attention_bias", "mlp_bias")},
        }


class Gemma3(Tower):
    model_types, renames = ("gemma3",), {r"vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}
    needs_head = True  # for its scales: mlx-vlm copies only the codes from the embedding

    def text_keys(self) -> Config:
        return {
            "mm_tokens_per_image": self.config.mm_tokens_per_image,
            "rope_global_base_freq": self.text.rope_parameters[FULL]["rope_theta"],
        }

    def assumed(self) -> Assumed:
        return super().assumed() | {"vision_use_head": (getattr(self.vision, "vision_use_head", True), False)}


class Gemma4(Tower):
    model_types, renames = ("gemma4",), {}

    def assumed(self) -> Assumed:
        assumed: Assumed = {"the tower's hidden_activation": (self.vision.hidden_activation, _TANH_GELU)}
        if self.text.hidden_size_per_layer_input:  # which is looked up for that token in a picture's places
            assumed["pad_token_id"] = self.text.pad_token_id, 0
        return assumed


class Pixtral(Tower):
    model_types, renames = ("mistral3",), {r"vision_tower\.": "vision_tower.vision_model."}

    def config_around(self, text_config: Config) -> Config:
        config = super().config_around(text_config)
        config["vision_config"]["rope_theta"] = self.vision.rope_parameters["rope_theta"]
        return config

    def assumed(self) -> Assumed:
        return {
            "the tower's hidden_act": (self.vision.hidden_act, "silu"),
            "projector_hidden_act": (self.config.projector_hidden_act, "gelu"),
            "vision_feature_layer": (self.config.vision_feature_layer, -1),
        }


class Qwen35(Tower):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_moe")
    renames: ClassVar[dict[str, str]] = {r"visual\.": "vision_tower."}

    def config_around(self, text_config: Config) -> Config:
        config = super().config_around(text_config)
        config["vision_config"]["model_type"] = self.config.model_type
        return config

    def assumed(self) -> Assumed:
        return super().assumed() | {"the tower's rope_theta": (self.vision.rope_parameters["rope_theta"], 10000)}


class Qwen3Vl(Qwen35):
    model_types = ("qwen3_vl",)

    def text_keys(self) -> Config:
        sections = self.text.rope_parameters.get("mrope_section", [24, 20, 20])
        return {"rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": sections}}

    def assumed(self) -> Assumed:
        return super().assumed() | {"rope_type": (self.text.rope_parameters["rope_type"], "default")}


class Qwen3VlMoe(Qwen3Vl):
    model_types, needs_head = ("qwen3_vl_moe",), True


TOWERS = {
    model_type: tower
    for tower in (SmolVlm, Gemma3, Gemma4, Pixtral, Qwen35, Qwen3Vl, Qwen3VlMoe)
    for model_type in tower.model_types
}


def tower_of(model: Model) -> Tower | None:
    """None if mlx-vlm's form of it is not known, or if the model has no processor to say how pictures are scaled."""
    has_processor = any(name in model.companions for name in PROCESSOR_CONFIGS)
    if model.model_type not in TOWERS or model.table.lacks_tower or not has_processor:
        return None
    return TOWERS[model.model_type](model)


def own_name(name: str, model_type: str) -> str:
    """The reverse of `language_name`."""
    if model_type in SmolVlm.model_types and not name.startswith(f"{PREFIX}lm_head"):
        return name.replace(PREFIX, "model.")
    return name.removeprefix(PREFIX)
