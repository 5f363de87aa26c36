"""The tensors that stand for one quantized linear layer in a folder."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.entry import Entry
from pipeline.lazy import torch
from stages.models.discovery import Shapes
from stages.models.table import StoredTensor
from stages.sources.weights import FLOATS, Tensors, finite

_PARAMETER = re.compile(
    r"\.(weight_(scale|scale_inv|scale_2|global_scale|zero_point|shape|g_idx)|(input|input_global|act|activation)_scale"
    r"|qzeros|scales|g_idx)$|_proj_(scale_inv|scales)$"
)
_OF_ONE_EXPERT = re.compile(r"(.+)\.\d+\.w(13|2)_weight_(packed|scale)")


def as_w13_and_w2(stored: StoredTensor) -> tuple[StoredTensor, ...]:
    """Stacked experts as vLLM takes them quantized: gate and up interleaved as w13, and down as w2."""
    module, name = (
        stored.tensor.rpartition(".")[0],
        "w13_weight" if stored.interleaved else "w2_weight",
    )
    return tuple(
        StoredTensor(f"{module}.{expert}.{name}", (group,), interleaved=stored.interleaved)
        for expert, group in enumerate(stored.groups)
    )


def is_w13_or_w2(name: str) -> bool:
    return name.endswith((".w13_weight", ".w2_weight"))


def tensor_name(stored: StoredTensor, suffix: str) -> str:
    if suffix == "weight":
        return stored.tensor
    if stored.experts == "stacked" or is_w13_or_w2(
        stored.tensor
    ):  # its own name stands where "weight" would
        return stored.tensor + suffix.removeprefix("weight")
    return f"{stored.name}{'_' if stored.name == stored.tensor else '.'}{suffix}"


@dataclass(frozen=True)
class StoredLinear:
    """One linear layer of a folder that is being read."""

    tensors: Tensors
    stored: StoredTensor
    expert: int  # its number among those that the tensor holds

    @property
    def shape(self) -> tuple[int, ...]:
        """[N, K]"""
        return self.stored.matrix_shape

    def has(self, suffix: str) -> bool:
        return tensor_name(self.stored, suffix) in self.tensors

    def dtype(self, suffix: str) -> torch.dtype | None:
        entry = self.tensors.entries.get(tensor_name(self.stored, suffix))
        return entry.dtype if entry else None

    def take(self, suffix: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> Entry:
        stored, name, count = self.stored, tensor_name(self.stored, suffix), len(self.stored.groups)
        if suffix == "weight" or stored.experts == "stacked":  # laid out as the float weight is
            return stored.matrix(
                self.tensors.take(name, stored.stored_shape(shape), dtypes), self.expert
            )
        if stored.experts:
            return self.tensors.take(name, (count,), dtypes).narrow(0, self.expert, 1)
        return self.tensors.take(name, shape, dtypes)

    def scale(self, suffix: str, *shape: int) -> Entry:
        return finite(self.take(suffix, shape), tensor_name(self.stored, suffix), torch.float32)


def float_shapes(entries: Mapping[str, Entry]) -> Shapes:
    """The tensors that a quantized folder would have as floats."""
    shapes: dict[str, tuple[int, ...] | None] = {}
    for name, entry in entries.items():
        module, _, suffix = name.rpartition(".")
        if suffix == "qweight":
            order = entries.get(f"{module}.g_idx")  # GPTQ has one, and AWQ packs the other axis
            shapes[f"{module}.weight"] = (
                (entry.shape[-1], *order.shape) if order else (8 * entry.shape[-1], entry.shape[0])
            )
        elif (
            suffix in ("weight", "weight_packed") and entry.dtype == torch.uint8
        ):  # two FP4 codes in a byte
            shapes[f"{module}.weight"] = (*entry.shape[:-1], 2 * entry.shape[-1])
        elif suffix == "weight_packed":
            shape = entries.get(f"{module}.weight_shape")
            shapes[f"{module}.weight"] = tuple(shape.read().tolist()) if shape else None
        elif found := _OF_ONE_EXPERT.fullmatch(name):
            shapes[f"{found[1]}.{'gate_up' if found[2] == '13' else 'down'}_proj"] = None
        elif name.endswith("_proj_blocks"):
            shapes[name.removesuffix("_blocks")] = None
        elif not _PARAMETER.search(name):
            shapes[name] = entry.shape
    return shapes
