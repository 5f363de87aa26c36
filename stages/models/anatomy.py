"""What the modules of a model from transformers are: its layers, its linear layers, its experts, its attention."""

from __future__ import annotations

import copy
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UserError
from pipeline.lazy import torch

VISION = re.compile(r"vision|visual")  # in the name of each tensor of a vision tower
AUDIO = re.compile(r"audio|speech")
_TOWER = re.compile(r"vision|visual|image|audio|speech")


def layer_list(model: Any) -> str:
    """The name of the language model's list of layers: the largest list in the decoder that is no tower."""
    decoder = set(model.get_decoder().modules())
    lists = {
        name: (
            module in decoder,
            not _TOWER.search(name),
            sum(each.numel() for each in module.parameters()),
        )
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not re.search(r"\.\d+(\.|$)", name)
    }
    if not lists:
        raise UserError(
            f"quantkiln finds no list of layers in a {type(model).__name__}. That is a limit of ours."
        )
    return max(lists, key=lambda name: lists[name])


def is_transposed_linear(module: Any) -> bool:
    return type(module).__name__ == "Conv1D"


def is_plain_linear(module: Any) -> bool:
    """Subclasses of Linear also route, group or normalize, so one is tried on a small weight."""
    if type(module) is torch.nn.Linear or is_transposed_linear(module):
        return True
    if isinstance(module, torch.nn.Linear):
        with suppress(Exception):
            small, (inputs, weight) = copy.copy(module), torch.arange(24.0).view(2, 3, 4)
            small._parameters = {"weight": weight, "bias": None}
            return torch.equal(small.forward(inputs), inputs @ weight.T)
    return False


def adds_one(norm: Any) -> bool:
    """Whether a norm's gains are one plus its weights. With weights of zero, any other gives zeros."""
    trial = copy.copy(norm)
    trial._parameters = {**norm._parameters, "weight": torch.zeros(norm.weight.shape)}
    return bool(trial.forward(torch.ones(1, *norm.weight.shape)).any())


@dataclass(frozen=True)
class ExpertLayout:
    """How a module holds routed experts, in two parameters of three axes."""

    count: int
    hidden: int
    width: int
    parts: dict[str, tuple[str, ...]]  # what each parameter holds
    transposed: bool  # [experts, inputs, outputs]
    interleaved: bool

    def shape(self, part: str) -> tuple[int, int]:
        return (self.hidden, self.width) if part == "down" else (self.width, self.hidden)


def expert_layout(module: Any) -> ExpertLayout | None:
    shapes = {
        name: tuple(each.shape)
        for name, each in module.named_parameters(recurse=False)
        if each.ndim == 3
    }
    inward = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    if shapes.keys() != {inward, "down_proj"}:
        return None
    parts, (count, *down) = tuple(inward.split("_")[:-1]), shapes["down_proj"]
    for transposed in [module.is_transposed] if hasattr(module, "is_transposed") else [False, True]:
        step = -1 if transposed else 1
        hidden, width = down[::step]
        if shapes[inward] == (count, *(len(parts) * width, hidden)[::step]):
            interleaved = len(parts) > 1 and not getattr(module, "is_concatenated", True)
            return ExpertLayout(
                count,
                hidden,
                width,
                {inward: parts, "down_proj": ("down",)},
                transposed,
                interleaved,
            )
    return None


def caches_keys_and_values(module: Any) -> bool:
    """Latent attention caches something else than the keys and values that it attends to."""
    return getattr(module, "is_causal", False) is True and not hasattr(module, "kv_b_proj")
