"""Tells apart the modules of a transformers model: layers, linear layers, experts, attention."""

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
    """The name of the language model's list of layers.

    Of the outermost ModuleLists, it prefers one in the decoder, then one that is not named as a
    vision or audio tower, and then the one with the most parameters.
    """
    decoder = set(model.get_decoder().modules())
    lists = {}  # by name: what it is ranked by, in order of importance
    for name, module in model.named_modules():
        is_within_a_list = re.search(r"\.\d+(\.|$)", name)
        if isinstance(module, torch.nn.ModuleList) and not is_within_a_list:
            size = sum(parameter.numel() for parameter in module.parameters())
            lists[name] = (module in decoder, not _TOWER.search(name), size)
    if not lists:
        raise UserError(
            f"quantkiln finds no list of layers in a {type(model).__name__}. "
            "That is a limit of ours."
        )
    return max(lists, key=lambda name: lists[name])


def is_transposed_linear(module: Any) -> bool:
    """Whether a module is a linear layer whose weight is [inputs, outputs], as GPT-2's are."""
    return type(module).__name__ == "Conv1D"


def is_plain_linear(module: Any) -> bool:
    """Whether a module computes only the product of its inputs and its weight.

    Subclasses of Linear also route, group or normalize, so one is tried on a small weight.
    """
    if type(module) is torch.nn.Linear or is_transposed_linear(module):
        return True
    if isinstance(module, torch.nn.Linear):
        with suppress(Exception):
            small = copy.copy(module)
            inputs, weight = torch.arange(24.0).view(2, 3, 4)
            small._parameters = {"weight": weight, "bias": None}
            return torch.equal(small.forward(inputs), inputs @ weight.T)
    return False


def adds_one(norm: Any) -> bool:
    """Whether a norm multiplies by `1 + weight`, as Gemma's does.

    The norm is tried with weights of zero, with which a norm that only multiplies gives zeros.
    """
    trial = copy.copy(norm)
    trial._parameters = {**norm._parameters, "weight": torch.zeros(norm.weight.shape)}
    return bool(trial.forward(torch.ones(1, *norm.weight.shape)).any())


@dataclass(frozen=True)
class ExpertLayout:
    """How a module holds routed experts, in two parameters of three axes."""

    count: int  # of experts
    hidden: int
    width: int  # one expert's intermediate size
    parts: dict[str, tuple[str, ...]]  # by parameter: which of gate, up and down it holds
    transposed: bool  # [experts, inputs, outputs]
    interleaved: bool  # the outputs of gate and up alternate

    def shape(self, part: str) -> tuple[int, int]:
        return (self.hidden, self.width) if part == "down" else (self.width, self.hidden)


def expert_layout(module: Any) -> ExpertLayout | None:
    """How a module holds routed experts, or None if it holds none in a way that is known."""
    shapes = {}
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.ndim == 3:
            shapes[name] = tuple(parameter.shape)
    is_gated = "gate_up_proj" in shapes
    inward = "gate_up_proj" if is_gated else "up_proj"
    inward_parts = ("gate", "up") if is_gated else ("up",)
    if shapes.keys() != {inward, "down_proj"}:
        return None
    orientations = [False, True]
    if hasattr(module, "is_transposed"):
        orientations = [module.is_transposed]
    for transposed in orientations:
        if transposed:
            count, width, hidden = shapes["down_proj"]
            inward_shape = (count, hidden, len(inward_parts) * width)
        else:
            count, hidden, width = shapes["down_proj"]
            inward_shape = (count, len(inward_parts) * width, hidden)
        if shapes[inward] == inward_shape:
            return ExpertLayout(
                count=count,
                hidden=hidden,
                width=width,
                parts={inward: inward_parts, "down_proj": ("down",)},
                transposed=transposed,
                interleaved=is_gated and not getattr(module, "is_concatenated", True),
            )
    return None


def caches_keys_and_values(module: Any) -> bool:
    """Whether a module is causal attention that caches the keys and values that it attends to.

    Latent attention (MLA), known by its `kv_b_proj`, caches a compressed latent in their place.
    """
    return getattr(module, "is_causal", False) is True and not hasattr(module, "kv_b_proj")
