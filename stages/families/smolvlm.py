"""The tower of SmolVLM and Idefics3, whose language model is a Llama."""

from __future__ import annotations

from stages.models.family import Vision
from stages.models.obeyed import full_attention_rope
from stages.targets.gguf_rope import Metadata
from stages.targets.gguf_tower import SiglipTowerGguf
from stages.targets.layout import Places
from stages.targets.mlx_tower import PREFIX, Assumed, MlxTower


class SmolVlmTowerGguf(SiglipTowerGguf):
    projector = "idefics3"

    def places(self) -> Places:
        return {**super().places(), "connector.modality_projection.proj": "mm.model.fc"}

    def settings(self) -> Metadata:
        longest = self.processor.get("size", {}).get("longest_edge", self.vision.image_size)
        return super().settings() | {
            "projector.scale_factor": self.config.scale_factor,
            "preproc_image_size": longest,
        }


class SmolVlmTowerMlx(MlxTower):
    needs_head = True

    def language_name(self, name: str) -> str:
        return PREFIX + name.removeprefix("model.")

    @staticmethod
    def own_name(name: str) -> str:
        """Reverses `language_name`."""
        is_head = name.startswith(f"{PREFIX}lm_head")
        return name.replace(PREFIX, "" if is_head else "model.")

    def assumed(self) -> Assumed:
        text = self.text
        even_head_size = text.hidden_size // text.num_attention_heads
        return super().assumed() | {
            "the language model's model_type": (text.model_type, "llama"),
            "rope_type": (full_attention_rope(text)["rope_type"], "default"),
            "head_dim": (getattr(text, "head_dim", None), even_head_size),
            "attention_bias": (getattr(text, "attention_bias", False), False),
            "mlp_bias": (getattr(text, "mlp_bias", False), False),
        }


class SmolVlmVision(Vision):
    model_types = ("idefics3", "smolvlm")
    processor = ("idefics3", "Idefics3Processor")  # its own class differs only in videos
    projectors = r"\.modality_projection\.proj\."
    gguf = SmolVlmTowerGguf
    mlx = SmolVlmTowerMlx
