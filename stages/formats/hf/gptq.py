"""quant_method "gptq"."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.entry import Entry, full
from pipeline.errors import UserError, listed
from pipeline.files import json_bytes
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.format import Destination, Source, encodings_of
from stages.formats.hf.folder import HuggingFace, Stock, quantization_of
from stages.formats.hf.integers import packed, unpacked
from stages.formats.weights import scales_as
from stages.models.model import Model, model_of
from stages.models.spec import HEAD, Module
from stages.numerics.grids import Encoding, Grid
from stages.numerics.packing import per_word, words_for
from stages.numerics.quantized import Quantized, common

BITS = (2, 3, 4, 8)


@dataclass(frozen=True)
class GptqFolder(HuggingFace):
    zero_points: Literal["v1", "v2"] = "v1"

    name = method = "gptq"
    holds_head = holds_mixed = True

    def holds(self, encoding: Encoding) -> bool:
        plain = encoding.grid.kind == "int" and encoding.block[0] == 1 and not encoding.inputs
        return plain and encoding.grid.bits in BITS

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        encoding, bits, scales = weight.encoding, weight.encoding.grid.bits, weight.parts["scales"]
        if any(length % per_word(bits) for length in weight.shape):
            raise UserError(
                f"{name} is {list(weight.shape)}, and export=gptq needs multiples of {per_word(bits)} at {bits} bits. "
                "Leave it float, or use export=compressed_tensors."
            )
        if encoding.precision == "float32":
            raise UserError(
                "export=gptq stores scales as float16. Use dtype=float16, or another quant.scale_precision."
            )
        zeros = weight.parts.get("zeros") or full(scales.shape, 0, torch.int8)
        if self.zero_points == "v1":
            if not encoding.least_zero:
                raise UserError(_NO_ZERO)
            zeros = zeros.map(lambda value: _minus_one(value, encoding.grid))
        return {
            "qweight": packed(weight.parts["codes"], bits).transpose(),
            "qzeros": packed(zeros.transpose(), bits),
            "scales": scales_as(weight, torch.float16, name).transpose(),
            "g_idx": weight.parts.get("g_idx") or _in_order(weight.shape[1], encoding.group),
        }

    def describe(self, layers: Mapping[str, Quantized | None], store: Store, to: Destination) -> dict[str, Any]:
        settings = {name: _settings(weight) for name, weight in layers.items() if weight}
        usual = Counter(tuple(each.items()) for each in settings.values()).most_common(1)[0][0]
        config: dict[str, Any] = {"quant_method": "gptq", **dict(usual), "lm_head": HEAD in encodings_of(store)}
        config["checkpoint_format"] = "gptq" if self.zero_points == "v1" else "gptq_v2"
        config |= {"pack_dtype": "int32", "meta": {"quantizer": ["quantkiln:1"]}}
        rules: dict[str, Any] = {}
        for name, patterns in _patterns(model_of(store), layers).items():
            if name not in settings:
                rules[f"-:{patterns}"] = {}
            elif tuple(settings[name].items()) != usual:
                rules[f"+:{patterns}"] = settings[name]
        config |= {"dynamic": rules} if rules else {}
        if reasons := {reason for each in settings.values() for reason in _unserved(each)}:
            to.ctx.warn(
                f"Today's vLLM refuses GPTQ files with {listed(sorted(reasons))}; Aphrodite and GPTQModel read them. "
                "export=compressed_tensors takes asymmetric grids to vLLM."
            )
        if self.zero_points == "v1" and not all(each["sym"] for each in settings.values()):
            to.ctx.warn("GPTQModel reads asymmetric files only with export.zero_points=v2.")
        to.ctx.save(to.path("quantize_config.json"), json_bytes(config))
        return config

    @classmethod
    def unpack(cls, stock: Stock, source: Source) -> Quantized | None:
        if not stock.has("qweight"):
            return None
        config, name, (rows, columns) = quantization_of(source), stock.place.name, stock.shape
        rules = (config.get("dynamic") or {}).items()
        config |= next((rule for pattern, rule in rules if re.match(pattern.removeprefix("+:"), name)), {})
        bits, group = config["bits"], max(config["group_size"], 0)
        if bits not in BITS:
            raise ValueError(f"it has {bits!r} bits")
        encoding = Encoding(Grid("int", bits, bool(config["sym"])), (1, group), "float16")
        groups = encoding.scale_shape(stock.shape)[1]
        codes = unpacked(stock.take("qweight", (words_for(columns, bits), rows), ("int32",)).transpose(), bits, columns)
        zeros = unpacked(stock.take("qzeros", (groups, words_for(rows, bits)), ("int32",)), bits, rows).transpose()
        if config.get("checkpoint_format", config.get("format")) != "gptq_v2":
            zeros = zeros.map(lambda value: torch.where(value == encoding.grid.high, encoding.grid.low, value + 1))
        parts, implied = {"codes": codes, "scales": stock.scale("scales", groups, rows).transpose()}, []
        order = stock.take("g_idx", (columns,), ("int32",)) if stock.has("g_idx") else _in_order(columns, group)
        problem = (
            f"The zero points or g_idx of {name} contradict sym or desc_act in the config, and engines would differ."
        )
        if config.get("desc_act") and group:
            parts["g_idx"] = order.map(lambda value: _within(value, groups, name))
        else:
            implied.append(common([order, _in_order(columns, group)], problem))
        if encoding.grid.symmetric:
            implied.append(common([zeros, full(zeros.shape, 0, torch.int8)], problem))
        else:
            parts["zeros"] = zeros
        return Quantized(encoding, parts | {"scales": parts["scales"].map(lambda scales, *_: scales, *implied)})


_NO_ZERO = "GPTQ v1 cannot store a zero point of 0. Use export.zero_points=v2."


def _minus_one(zeros: torch.Tensor, grid: Grid) -> torch.Tensor:
    if (zeros == grid.low).any():
        raise UserError(_NO_ZERO)
    return zeros - 1


def _within(order: torch.Tensor, groups: int, name: str) -> torch.Tensor:
    if order.min() < 0 or order.max() >= groups:
        raise UserError(f"The g_idx of {name} names groups that it does not have. The checkpoint is damaged.")
    return order


def _in_order(columns: int, group: int) -> Entry:
    return Entry([columns], torch.int32, lambda: torch.arange(columns, dtype=torch.int32) // (group or columns))


def _settings(weight: Quantized) -> dict[str, Any]:
    grid = weight.encoding.grid
    return {
        "bits": grid.bits,
        "group_size": weight.encoding.group or -1,
        "desc_act": "g_idx" in weight.parts,
        "sym": grid.symmetric,
    }


def _patterns(model: Model, layers: Mapping[str, Quantized | None]) -> dict[str, str]:
    """For each layer that engines would quantize by default, a pattern for it and for the name it has once fused."""
    fused = {"q": "qkv_proj", "k": "qkv_proj", "v": "qkv_proj", "gate": "gate_up_proj", "up": "gate_up_proj"}
    patterns = {}
    for module, name in model.family_names.items():
        if name in layers and module.role != "router" and (module != HEAD or layers[name]):
            patterns[name] = "^(" + "|".join(map(re.escape, _aliases(module, name, fused))) + ")$"
    return patterns


def _aliases(module: Module, name: str, fused: Mapping[str, str]) -> list[str]:
    if module.expert is not None:
        return [name, name.partition(".experts.")[0] + ".experts"]
    return [name, f"{name.rpartition('.')[0]}.{fused[module.role]}"] if module.role in fused else [name]


def _unserved(settings: Mapping[str, Any]) -> list[str]:
    reasons = {
        "2 or 3 bits": settings["bits"] < 4,
        "an asymmetric grid": not settings["sym"],
        "desc_act": settings["desc_act"],
        "groups other than 32, 64 and 128": settings["group_size"] not in (-1, 32, 64, 128),
    }
    return [reason for reason, applies in reasons.items() if applies]
