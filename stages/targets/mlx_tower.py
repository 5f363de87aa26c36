"""A vision model as mlx-vlm has it: a float tower, and a config around the language model's."""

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
"""By a setting's name: the model's value, and the one that mlx-vlm takes for granted."""


class MlxTower:
    """A family's vision tower in mlx-vlm: its tensors' names, and the whole model's config."""

    # From a pattern at the start of a name, after `model.`, to what mlx-vlm has in its place.
    renames: ClassVar[dict[str, str]] = {}
    needs_head: ClassVar[bool] = False  # mlx-vlm needs the head written even if it is tied

    def __init__(self, model: Model) -> None:
        self.model = model
        self.config = model.live_config()
        self.vision = self.config.vision_config
        self.text = self.config.get_text_config()

    def layout(self) -> list[TargetTensor]:
        """Returns the tensors that the folder holds of the tower's weights."""
        placed = []
        for info in self.model.table.stacks["tower"]:
            name = info.weight.removeprefix("model.")
            for pattern, start in self.renames.items():
                name = re.sub(f"^{pattern}", start, name)
            is_convolution = len(info.shape) > 3
            to = To(name, ChannelsLast()) if is_convolution else To(name)
            placed.append((info, Spot(None, name), to))
        return target_tensors(placed)

    def language_name(self, name: str) -> str:
        """Returns the folder's name for a tensor or a module of the language model."""
        return PREFIX + name

    @staticmethod
    def own_name(name: str) -> str:
        """Reverses `language_name`."""
        return name.removeprefix(PREFIX)

    def config_around(self, text_config: Config) -> Config:
        """Returns the whole model's config, around that of its language model.

        A model that mlx-vlm would compute otherwise is refused.
        """
        problems = []
        for key, (actual, taken) in self.assumed().items():
            if actual != taken:
                problems.append(
                    f"mlx-vlm would run this model with {key}={taken}, and it has {actual}. "
                    "To write the language model alone, use export.vision=false."
                )
        refuse(problems)

        resolved = json.loads(self.config.to_json_string(use_diff=False))
        config = {key: value for key, value in resolved.items() if key not in _NOT_WRITTEN}
        config["text_config"] = text_config | self.text_keys()
        config["audio_config"] = None
        for key in ("vocab_size", "dtype", "tie_word_embeddings"):
            config[key] = text_config[key]
        return config

    def text_keys(self) -> Config:
        """Returns the keys that mlx-vlm reads in the language model's config, and mlx-lm not."""
        return {}

    def assumed(self) -> Assumed:
        return {"the tower's hidden_act": (self.vision.hidden_act, TANH_GELU)}


def tower_of(model: Model) -> MlxTower | None:
    """Returns the model's tower as mlx-vlm has it.

    It returns None if that form is not known, if the model lacks its tower, or if it has no
    processor to say how pictures are scaled.
    """
    has_processor = any(name in model.companions for name in PROCESSOR_CONFIGS)
    if not (model.vision and model.vision.mlx and has_processor) or model.table.lacks_tower:
        return None
    tower: MlxTower = model.vision.mlx(model)
    return tower
