"""The folder with quant_method "gptq".

A layer is qweight, qzeros, scales and g_idx, with inputs first. Version 1 of the format stores
each zero point minus one, and version 2 stores it as it is.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.entry import Entry, full
from pipeline.errors import UserError
from pipeline.files import json_bytes
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.format import Destination, Source
from stages.formats.hf.codes import packed, unpacked
from stages.formats.hf.folder import HuggingFace, quantization_of
from stages.formats.hf.module_names import ListedLinear, outside_patterns
from stages.formats.hf.stored_linear import StoredLinear
from stages.formats.scales import scales_as
from stages.models.model import Model, encodings_of, model_of
from stages.models.table import Table
from stages.numerics.grids import Encoding, Grid
from stages.numerics.packing import per_word, words_for
from stages.numerics.quantized import Quantized, common

BITS = (2, 3, 4, 8)
_NO_ZERO = "GPTQ v1 cannot store a zero point of 0. Use export.zero_points=v2."


@dataclass(frozen=True)
class GptqFolder(HuggingFace):
    zero_points: Literal["v1", "v2"] = "v1"

    name = method = "gptq"
    extras = ("head", "mixed", "g_idx")

    def holds(self, encoding: Encoding) -> bool:
        return encoding.is_plain_integer and encoding.grid.bits in BITS

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        encoding = weight.encoding
        bits = encoding.grid.bits
        if any(length % per_word(bits) for length in weight.shape):
            raise UserError(
                f"{name} is {list(weight.shape)}, and export=gptq needs multiples of "
                f"{per_word(bits)} at {bits} bits. "
                "Leave it float, or use export=compressed_tensors."
            )
        if encoding.precision == "float32":
            raise UserError(
                "export=gptq stores scales as float16. "
                "Use dtype=float16, or another quant.scale_precision."
            )
        zeros = weight.parts.get("zeros") or full(weight.parts["scales"].shape, 0, torch.int8)
        if self.zero_points == "v1":
            # Such an encoding allows a zero point of 0 as an unsigned code, so it is refused
            # while planning. `_minus_one` checks the values themselves, where that is `grid.low`.
            if not encoding.least_zero:
                raise UserError(_NO_ZERO)
            zeros = zeros.map(lambda value: _minus_one(value, encoding.grid))
        return {
            "qweight": packed(weight.parts["codes"], bits).transpose(),
            "qzeros": packed(zeros.transpose(), bits),
            "scales": scales_as(weight, torch.float16, name).transpose(),
            "g_idx": weight.parts.get("g_idx") or _in_order(weight.shape[1], encoding.group),
        }

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        table = model_of(store).table
        settings = {linear.name: _settings(linear.weight) for linear in linears if linear.weight}
        usual = _most_common(settings.values())
        config: dict[str, Any] = {
            "quant_method": "gptq",
            **usual,
            "lm_head": table.head in encodings_of(store),
            "checkpoint_format": "gptq" if self.zero_points == "v1" else "gptq_v2",
            "pack_dtype": "int32",
            "meta": {"quantizer": ["quantkiln:1"]},
        }
        towers = outside_patterns(table, linears)
        if towers:  # transformers would take the first list of layers that it finds
            config["block_name_to_quantize"] = table.layers

        # A rule that begins with "-:" leaves layers float, and one with "+:" gives their settings.
        rules: dict[str, Any] = {f"-:{pattern}": {} for pattern in towers}
        for linear in linears:
            if linear.weight:
                if settings[linear.name] != usual:
                    rules[f"+:{_pattern(table, linear)}"] = settings[linear.name]
            elif linear.info.kind != "head":
                is_in_tower = any(re.match(pattern, linear.name) for pattern in towers)
                if not is_in_tower:
                    rules[f"-:{_pattern(table, linear)}"] = {}
        if rules:
            config["dynamic"] = rules

        is_symmetric = all(layer["sym"] for layer in settings.values())
        if self.zero_points == "v1" and not is_symmetric:
            to.ctx.warn("GPTQModel reads asymmetric files only with export.zero_points=v2.")
        to.ctx.save(to.path("quantize_config.json"), json_bytes(config))
        return config

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not linear.has("qweight"):
            return None
        name = linear.stored.name
        config = _config_of_layer(source, name)
        bits = config["bits"]
        group_size = max(config["group_size"], 0)
        if bits not in BITS:
            raise ValueError(f"it has {bits!r} bits")
        grid = Grid("int", bits, bool(config["sym"]))
        encoding = Encoding(grid, (1, group_size), "float16")
        rows, columns = linear.shape
        groups = encoding.scale_shape(linear.shape)[1]

        code_words = linear.take("qweight", (words_for(columns, bits), rows), ("int32",))
        codes = unpacked(code_words.transpose(), bits, columns)
        zero_words = linear.take("qzeros", (groups, words_for(rows, bits)), ("int32",))
        zeros = unpacked(zero_words, bits, rows).transpose()
        if config.get("checkpoint_format", config.get("format")) != "gptq_v2":
            zeros = zeros.map(lambda value: _plus_one(value, grid))
        scales = linear.scale("scales", groups, rows).transpose()
        if linear.has("g_idx"):
            g_idx = linear.take("g_idx", (columns,), ("int32",))
        else:
            g_idx = _in_order(columns, group_size)

        # What the config implies is not kept as a part, but the files must agree with it.
        problem = (
            f"The zero points or g_idx of {name} contradict sym or desc_act in the config, "
            "and engines would differ."
        )
        parts = {"codes": codes, "scales": scales}
        checks = []
        if config.get("desc_act") and group_size:
            parts["g_idx"] = g_idx.map(lambda value: _checked_g_idx(value, groups, name))
        else:
            checks.append(common([g_idx, _in_order(columns, group_size)], problem))
        if grid.symmetric:
            checks.append(common([zeros, full(zeros.shape, 0, torch.int8)], problem))
        else:
            parts["zeros"] = zeros
        # The checks become inputs of the scales, so that they run when those are read.
        parts["scales"] = scales.map(lambda value, *_: value, *checks)
        return Quantized(encoding, parts)


def _config_of_layer(source: Source, name: str) -> dict[str, Any]:
    """Returns the quantization_config, as changed by the first rule that matches the layer."""
    config = quantization_of(source)
    rules = config.get("dynamic") or {}
    for pattern, rule in rules.items():
        # A "-:" rule keeps its prefix, and so matches nothing. Its layers are float anyway.
        if re.match(pattern.removeprefix("+:"), name):
            config.update(rule)
            break
    return config


def _minus_one(zeros: torch.Tensor, grid: Grid) -> torch.Tensor:
    if (zeros == grid.low).any():
        raise UserError(_NO_ZERO)
    return zeros - 1


def _plus_one(zeros: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Reverses `_minus_one`. The highest code wraps round to the lowest."""
    return torch.where(zeros == grid.high, grid.low, zeros + 1)


def _checked_g_idx(g_idx: torch.Tensor, groups: int, name: str) -> torch.Tensor:
    if g_idx.min() < 0 or g_idx.max() >= groups:
        raise UserError(
            f"The g_idx of {name} names groups that it does not have. The checkpoint is damaged."
        )
    return g_idx


def _in_order(columns: int, group_size: int) -> Entry:
    """Returns the g_idx of groups of neighbouring columns. A size of 0 makes one group of all."""
    size = group_size or columns
    return Entry([columns], torch.int32, lambda: torch.arange(columns, dtype=torch.int32) // size)


def _settings(weight: Quantized) -> dict[str, Any]:
    grid = weight.encoding.grid
    return {
        "bits": grid.bits,
        "group_size": weight.encoding.group or -1,
        "desc_act": "g_idx" in weight.parts,
        "sym": grid.symmetric,
    }


def _most_common(settings: Iterable[dict[str, Any]]) -> dict[str, Any]:
    counts = Counter(tuple(layer.items()) for layer in settings)
    items, _ = counts.most_common(1)[0]
    return dict(items)


def _pattern(table: Table, linear: ListedLinear) -> str:
    """Returns a pattern that matches any of the layer's names, after any prefix.

    vLLM matches the name that a layer has once it is fused, under a prefix of its own.
    """
    layers_word = table.layers.rpartition(".")[2]
    prefix = rf"^.*?\.(?={layers_word}\.\d)"  # such as "model." before "layers.0"
    names = [name for name in (*linear.names, linear.fused_name) if name]
    endings = dict.fromkeys(re.sub(prefix, "", name) for name in names)
    alternatives = "|".join(re.escape(ending) for ending in endings)
    return rf"^(.*\.)?({alternatives})$"
