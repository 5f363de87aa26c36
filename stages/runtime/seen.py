"""A sample whose pictures have been through the vision tower."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.lazy import torch

# What a language model reads of its tower's output: the features that stand for a picture's tokens,
# and those that a model such as Qwen3-VL adds between its layers.
_FEATURES = ("pooler_output", "deepstack_features")
_FEATURE = "feature"  # the prefix of their names in `Seen.tensors`


@dataclass(frozen=True)
class Seen:
    """A sample's inputs and its tower's output, in a form that the cache can hold."""

    # The model's inputs besides ids and pixels, and the features.
    tensors: Mapping[str, torch.Tensor]
    # The tower's output, with each tensor replaced by its name in `tensors`.
    features: Mapping[str, Any]

    @staticmethod
    def of(inputs: Mapping[str, torch.Tensor], tower_output: Any) -> Seen:
        tensors = {}
        for name, value in inputs.items():
            if name != "input_ids" and "pixel" not in name:
                tensors[name] = value

        def named(value: Any) -> Any:
            """Moves each tensor of a nested list to `tensors`, and leaves its name there."""
            if not isinstance(value, torch.Tensor):
                return [named(item) for item in value]
            name = f"{_FEATURE}{len(tensors)}"
            tensors[name] = value.cpu().contiguous()
            return name

        features = {}
        for key in _FEATURES:
            feature = getattr(tower_output, key, None)
            if feature is not None:
                features[key] = named(feature)
        return Seen(tensors, features)

    def model_inputs(self, device: torch.device) -> dict[str, torch.Tensor]:
        """The model's inputs besides the token ids."""
        inputs = {}
        for name, value in self.tensors.items():
            if not name.startswith(_FEATURE):
                inputs[name] = value.to(device)
        # These pixels only tell the model that there are pictures.
        inputs["pixel_values"] = torch.zeros(1, device=device)
        return inputs

    def tower_output(self, device: torch.device) -> Any:
        """The features, in the form in which the tower gave them."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        def filled(names: Any) -> Any:
            if isinstance(names, str):
                return self.tensors[names].to(device)
            return [filled(name) for name in names]

        output = BaseModelOutputWithPooling()
        for key, names in self.features.items():
            output[key] = filled(names)
        return output
