"""The tensors that stand for one quantized linear layer in a folder.

A *suffix* names one of them, such as "weight_scale". Experts that share a tensor are "stacked", as
[experts, outputs, inputs], or "flat", as [experts * outputs, inputs].
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.entry import Entry
from pipeline.lazy import torch
from stages.models.discovery import Shapes
from stages.models.table import StoredTensor
from stages.sources.weights import FLOATS, Tensors, finite

# The scales, zero points and the like that lie beside a quantized weight.
_QUANTIZATION_PARAMETER = re.compile(
    r"\.(weight_(scale|scale_inv|scale_2|global_scale|zero_point|shape|g_idx)"
    r"|(input|input_global|act|activation)_scale"
    r"|qzeros|scales|g_idx)$"
    r"|_proj_(scale_inv|scales)$"
)
# A tensor of an expert that is stored as `as_w13_and_w2` says.
_OF_ONE_EXPERT = re.compile(r"(?P<experts>.+)\.\d+\.(?P<matrix>w13|w2)_weight_(packed|scale)")


def as_w13_and_w2(stored: StoredTensor) -> tuple[StoredTensor, ...]:
    """Splits stacked experts into a tensor for each, as vLLM takes them when they are quantized.

    Gate and up are interleaved as w13, and down is w2.
    """
    module = stored.tensor.rpartition(".")[0]
    name = "w13_weight" if stored.interleaved else "w2_weight"
    return tuple(
        StoredTensor(f"{module}.{expert}.{name}", (group,), interleaved=stored.interleaved)
        for expert, group in enumerate(stored.groups)
    )


def is_w13_or_w2(name: str) -> bool:
    return name.endswith((".w13_weight", ".w2_weight"))


def tensor_name(stored: StoredTensor, suffix: str) -> str:
    """Returns the full name of one of a layer's tensors, such as its "weight_scale"."""
    if suffix == "weight":
        return stored.tensor
    if stored.experts == "stacked" or is_w13_or_w2(stored.tensor):
        # Its own name stands where "weight" would.
        return stored.tensor + suffix.removeprefix("weight")
    if stored.tensor.endswith(".weight"):
        return f"{stored.name}.{suffix}"
    return f"{stored.name}_{suffix}"


@dataclass(frozen=True)
class StoredLinear:
    """One linear layer of a folder that is being read."""

    tensors: Tensors
    stored: StoredTensor
    expert: int  # its number among those that the tensor holds

    @property
    def shape(self) -> tuple[int, ...]:
        """The float layer's shape, as [outputs, inputs]."""
        return self.stored.matrix_shape

    def has(self, suffix: str) -> bool:
        return tensor_name(self.stored, suffix) in self.tensors

    def dtype(self, suffix: str) -> torch.dtype | None:
        entry = self.tensors.entries.get(tensor_name(self.stored, suffix))
        return entry.dtype if entry else None

    def take(self, suffix: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> Entry:
        """Takes this layer's part of a tensor, and refuses another shape or dtype."""
        stored = self.stored
        name = tensor_name(stored, suffix)
        if suffix == "weight" or stored.experts == "stacked":  # laid out as the float weight is
            whole = self.tensors.take(name, stored.stored_shape(shape), dtypes)
            return stored.matrix(whole, self.expert)
        if stored.experts:  # flat experts, with one number for each
            whole = self.tensors.take(name, (len(stored.groups),), dtypes)
            return whole.narrow(0, self.expert, 1)
        return self.tensors.take(name, shape, dtypes)

    def scale(self, suffix: str, *shape: int) -> Entry:
        """Takes a float tensor as float32. NaN and infinity are refused when it is read."""
        return finite(self.take(suffix, shape), tensor_name(self.stored, suffix), torch.float32)


def shapes_before_packing(entries: Mapping[str, Entry]) -> Shapes:
    """Returns the names and shapes that a quantized folder's tensors would have as floats.

    A shape is None where the files do not tell it.
    """
    shapes: dict[str, tuple[int, ...] | None] = {}
    for name, entry in entries.items():
        module, _, suffix = name.rpartition(".")
        weight_name = f"{module}.weight"
        if suffix == "qweight":
            if g_idx := entries.get(f"{module}.g_idx"):  # GPTQ, which packs the inputs
                shapes[weight_name] = (entry.shape[-1], *g_idx.shape)
            else:  # AWQ, which packs eight outputs into a word
                shapes[weight_name] = (8 * entry.shape[-1], entry.shape[0])
        elif suffix in ("weight", "weight_packed") and entry.dtype == torch.uint8:
            shapes[weight_name] = (*entry.shape[:-1], 2 * entry.shape[-1])  # FP4, two in a byte
        elif suffix == "weight_packed":
            shape = entries.get(f"{module}.weight_shape")
            shapes[weight_name] = tuple(shape.read().tolist()) if shape else None
        elif match := _OF_ONE_EXPERT.fullmatch(name):
            projection = "gate_up_proj" if match["matrix"] == "w13" else "down_proj"
            shapes[f"{match['experts']}.{projection}"] = None
        elif name.endswith("_proj_blocks"):  # stacked experts as MXFP4
            shapes[name.removesuffix("_blocks")] = None
        elif not _QUANTIZATION_PARAMETER.search(name):
            shapes[name] = entry.shape
    return shapes
