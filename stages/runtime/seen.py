"""A sample whose pictures have been through the vision tower."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.lazy import torch

_FEATURES = (
    "pooler_output",
    "deepstack_features",
)  # what a language model reads of its tower's output
_FEATURE = "feature"


@dataclass(frozen=True)
class Seen:
    """In a form that the cache can hold."""

    tensors: Mapping[
        str, torch.Tensor
    ]  # the model's inputs besides ids and pixels, and the features
    features: Mapping[str, Any]  # the tower's output, with the name of each tensor in its place

    @staticmethod
    def of(inputs: Mapping[str, torch.Tensor], tower_output: Any) -> Seen:
        tensors = {
            name: value
            for name, value in inputs.items()
            if name != "input_ids" and "pixel" not in name
        }

        def named(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return [named(item) for item in value]
            name = f"{_FEATURE}{len(tensors)}"
            tensors[name] = value.cpu().contiguous()
            return name

        given = {key: getattr(tower_output, key, None) for key in _FEATURES}
        return Seen(
            tensors, {key: named(value) for key, value in given.items() if value is not None}
        )

    def model_inputs(self, device: torch.device) -> dict[str, torch.Tensor]:
        """The pixels only tell the model that there are pictures."""
        inputs = {
            name: value.to(device)
            for name, value in self.tensors.items()
            if not name.startswith(_FEATURE)
        }
        return inputs | {"pixel_values": torch.zeros(1, device=device)}

    def tower_output(self, device: torch.device) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        def filled(names: Any) -> Any:
            return (
                self.tensors[names].to(device)
                if isinstance(names, str)
                else [filled(name) for name in names]
            )

        output = BaseModelOutputWithPooling()
        for key, names in self.features.items():
            output[key] = filled(names)
        return output
