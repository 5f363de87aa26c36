"""How llama.cpp lays out a vision model's tower and projector, which it takes from a second file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from pipeline.entry import Entry
from pipeline.errors import refuse
from pipeline.store import Store
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.targets.gguf_rope import Metadata
from stages.targets.layout import Places, Spot, TargetTensor, To, places_of, target_tensors

_GELU = ("gelu", "gelu_pytorch_tanh", "gelu_new")


def in_blocks(module: str, places: Places) -> Places:
    each = {name: To(to) if isinstance(to, str) else to for name, to in places.items()}
    return {
        f"{module}.#.{name}": To(f"v.blk.#.{to.name}", *to.transforms)
        for name, to in each.items()
        if type(to) is To
    }


class GgufTower:
    """In `places`, # stands for the number of a block."""

    projector: ClassVar[str]
    in_float32: ClassVar[tuple[str, ...]] = (
        "_embd",
    )  # parts of the names of tensors that llama.cpp takes only so

    def __init__(self, model: Model, processor: dict[str, Any]) -> None:
        self.model, self.processor, self.config = model, processor, model.live_config()
        self.vision = self.config.vision_config

    def places(self) -> Places:
        raise NotImplementedError

    def settings(self) -> Metadata:
        """Under clip.vision."""
        return {
            "image_size": self.vision.image_size,
            "block_count": self.vision.num_hidden_layers,
            "attention.head_count": self.vision.num_attention_heads,
        }

    def assumed(self) -> dict[str, tuple[Any, Any]]:
        """Values of the config, with those that llama.cpp takes for granted."""
        return {}

    def layout(self) -> list[TargetTensor]:
        def placed() -> Iterator[tuple[WeightInfo, Spot, To]]:
            for info in self.model.table.stacks["tower"]:
                name = re.sub(r"^model\.(visual\.|vision_(tower|model)\.)?", "", info.weight)
                number = re.search(r"\.(\d+)\.", name)
                spot = Spot(number and int(number[1]), re.sub(r"\.\d+\.", ".#.", name, count=1))
                for to in places_of(spot, places):
                    yield info, spot, To(self.numbered(to.name, spot.layer or 0), *to.transforms)

        places = self.places()
        return target_tensors(placed())

    def numbered(self, name: str, number: int) -> str:
        return name.replace("#", str(number))

    def text_settings(self) -> Metadata:
        return {}

    def further_tensors(self, store: Store) -> dict[str, Entry]:
        """Those that are not the tower's own weights."""
        return {}

    def metadata(self) -> Metadata:
        vision = self.vision
        activation = "gelu" if vision.hidden_act in _GELU else "silu"
        refuse(
            f"llama.cpp would run this vision tower with {key}={value}, and the model has {own}. "
            "To write the language model alone, use export.vision=false."
            for key, (own, value) in (
                self.assumed() | {"hidden_act": (vision.hidden_act, activation)}
            ).items()
            if own != value and not (own in _GELU and value == "gelu")
        )
        settings = self.settings() | {
            "patch_size": vision.patch_size,
            "embedding_length": vision.hidden_size,
            "feed_forward_length": vision.intermediate_size,
            "projection_dim": self.model.table.sizes.hidden,
            **{
                key: [float(each) for each in self.processor[key]]
                for key in ("image_mean", "image_std")
            },
        }
        return {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.projector_type": self.projector,
            f"clip.use_{activation}": True,
            **{f"clip.vision.{key}": value for key, value in settings.items()},
        }


class SiglipTowerGguf(GgufTower):
    def places(self) -> Places:
        # llama.cpp takes an MLP that is as wide as the tower for one of its own old files, which had the names swapped.
        up, down = (
            ("down", "up")
            if self.vision.intermediate_size == self.vision.hidden_size
            else ("up", "down")
        )
        block = {f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")}
        block |= {
            "layer_norm1": "ln1",
            "layer_norm2": "ln2",
            "mlp.fc1": f"ffn_{up}",
            "mlp.fc2": f"ffn_{down}",
        }
        return {
            **in_blocks("encoder.layers", block),
            "embeddings.patch_embedding": "v.patch_embd",
            "embeddings.position_embedding": "v.position_embd",
            "post_layernorm": "v.post_ln",
        }

    def settings(self) -> Metadata:
        return super().settings() | {"attention.layer_norm_epsilon": self.vision.layer_norm_eps}
