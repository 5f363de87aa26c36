"""A vision model as mlx-vlm has it: a float tower, and a config around that of the language model."""

from __future__ import annotations

import json
import re
from typing import Any, ClassVar

from pipeline.errors import refuse
from stages.models.model import Model
from stages.sources.companions import PROCESSOR_CONFIGS
from stages.targets.family_layout import Config
from stages.targets.layout import Spot, TargetTensor, To, target_tensors
from stages.targets.transforms import ChannelsLast

PREFIX = "language_model."
TANH_GELU = "gelu_pytorch_tanh"
_NOT_WRITTEN = ("_name_or_path", "architectures", "auto_map", "audio_config")

Assumed = dict[str, tuple[Any, Any]]
"""Values of the config, each with the one that mlx-vlm takes for granted."""


class MlxTower:
    renames: ClassVar[
        dict[str, str]
    ] = {}  # from a pattern at the start of a name, after `model.`, to mlx-vlm's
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
            placed.append(
                (info, Spot(None, name), To(name, ChannelsLast()) if is_convolution else To(name))
            )
        return target_tensors(placed)

    def language_name(self, name: str) -> str:
        """In the folder, for a tensor or a module of the language model."""
        return PREFIX + name

    @staticmethod
    def own_name(name: str) -> str:
        """The reverse."""
        return name.removeprefix(PREFIX)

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
        return {"the tower's hidden_act": (self.vision.hidden_act, TANH_GELU)}


def tower_of(model: Model) -> MlxTower | None:
    """None if mlx-vlm's form of it is not known, or if the model has no processor to say how pictures are scaled."""
    has_processor = any(name in model.companions for name in PROCESSOR_CONFIGS)
    if not (model.vision and model.vision.mlx and has_processor) or model.table.lacks_tower:
        return None
    tower: MlxTower = model.vision.mlx(model)
    return tower
