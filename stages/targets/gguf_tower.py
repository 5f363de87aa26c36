"""How llama.cpp lays out a vision model's tower and projector, which are in a second file.

That is the mmproj file. A *block* here is one of the tower's layers, and a *place* is where a
weight goes in the file, as in `layout.py`.
"""

from __future__ import annotations

import re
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
    """Turns places within one block into those of every block under `module`.

    Each weight must have a single place. One with a tuple of them is left out.
    """
    numbered = {}
    for name, place in places.items():
        to = To(place) if isinstance(place, str) else place
        if type(to) is To:
            numbered[f"{module}.#.{name}"] = To(f"v.blk.#.{to.name}", *to.transforms)
    return numbered


def _spot_in_tower(info: WeightInfo) -> Spot:
    """Returns a weight's block, and its name within the tower with # for that block's number."""
    name = re.sub(r"^model\.(visual\.|vision_(tower|model)\.)?", "", info.weight)
    number = re.search(r"\.(\d+)\.", name)
    if not number:
        return Spot(None, name)
    return Spot(int(number[1]), name.replace(number[0], ".#.", 1))


class GgufTower:
    """A family's vision tower in llama.cpp: the names of its tensors, and the file's keys."""

    projector: ClassVar[str]  # llama.cpp's name for its kind
    # Parts of the names of the tensors that llama.cpp takes only in float32.
    in_float32: ClassVar[tuple[str, ...]] = ("_embd",)

    def __init__(self, model: Model, processor: dict[str, Any]) -> None:
        self.model = model
        self.processor = processor  # the image processor's config
        self.config = model.live_config()
        self.vision = self.config.vision_config

    def places(self) -> Places:
        """Returns the places of the tower's weights. In a name, # stands for a block's number."""
        raise NotImplementedError

    def settings(self) -> Metadata:
        """Returns the keys that go under clip.vision."""
        return {
            "image_size": self.vision.image_size,
            "block_count": self.vision.num_hidden_layers,
            "attention.head_count": self.vision.num_attention_heads,
        }

    def assumed(self) -> dict[str, tuple[Any, Any]]:
        """Returns, by key, the model's value and the one that llama.cpp takes for granted."""
        return {}

    def layout(self) -> list[TargetTensor]:
        """Returns the tensors that the file holds of the tower's weights."""
        places = self.places()
        placed = []
        for info in self.model.table.stacks["tower"]:
            spot = _spot_in_tower(info)
            for to in places_of(spot, places):
                name = self.numbered(to.name, spot.layer or 0)
                placed.append((info, spot, To(name, *to.transforms)))
        return target_tensors(placed)

    def numbered(self, name: str, number: int) -> str:
        return name.replace("#", str(number))

    def text_settings(self) -> Metadata:
        """Returns the keys that the tower adds to the language model's file."""
        return {}

    def further_tensors(self, store: Store) -> dict[str, Entry]:
        """Returns the file's tensors that are not the tower's own weights."""
        return {}

    def metadata(self) -> Metadata:
        """Returns all keys of the file. A tower that llama.cpp would run otherwise is refused."""
        vision = self.vision
        activation = "gelu" if vision.hidden_act in _GELU else "silu"
        refuse(self._departures(activation))

        settings = self.settings() | {
            "patch_size": vision.patch_size,
            "embedding_length": vision.hidden_size,
            "feed_forward_length": vision.intermediate_size,
            "projection_dim": self.model.table.sizes.hidden,
            "image_mean": [float(value) for value in self.processor["image_mean"]],
            "image_std": [float(value) for value in self.processor["image_std"]],
        }
        metadata: Metadata = {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.projector_type": self.projector,
            f"clip.use_{activation}": True,
        }
        for key, value in settings.items():
            metadata[f"clip.vision.{key}"] = value
        return metadata

    def _departures(self, activation: str) -> list[str]:
        """Describes each value that llama.cpp takes for granted, and the model does not have."""
        assumed = self.assumed() | {"hidden_act": (self.vision.hidden_act, activation)}
        problems = []
        for key, (actual, taken) in assumed.items():
            both_are_gelu = actual in _GELU and taken == "gelu"
            if actual != taken and not both_are_gelu:
                problems.append(
                    f"llama.cpp would run this vision tower with {key}={taken}, "
                    f"and the model has {actual}. "
                    "To write the language model alone, use export.vision=false."
                )
        return problems


class SiglipTowerGguf(GgufTower):
    def places(self) -> Places:
        block = {f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")}
        block |= {"layer_norm1": "ln1", "layer_norm2": "ln2"}
        if self.vision.intermediate_size == self.vision.hidden_size:
            # llama.cpp takes an MLP that is as wide as the tower for one of its own old files,
            # which had the names swapped.
            block |= {"mlp.fc1": "ffn_down", "mlp.fc2": "ffn_up"}
        else:
            block |= {"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}
        return {
            **in_blocks("encoder.layers", block),
            "embeddings.patch_embedding": "v.patch_embd",
            "embeddings.position_embedding": "v.position_embd",
            "post_layernorm": "v.post_ln",
        }

    def settings(self) -> Metadata:
        return super().settings() | {"attention.layer_norm_epsilon": self.vision.layer_norm_eps}
