"""quant_method "gptq"."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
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


@dataclass(frozen=True)
class GptqFolder(HuggingFace):
    zero_points: Literal["v1", "v2"] = "v1"

    name = method = "gptq"
    extras = ("head", "mixed", "g_idx")

    def holds(self, encoding: Encoding) -> bool:
        return encoding.is_plain_integer and encoding.grid.bits in BITS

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

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        table = model_of(store).table
        settings = {each.name: _settings(each.weight) for each in linears if each.weight}
        usual = Counter(tuple(each.items()) for each in settings.values()).most_common(1)[0][0]
        config: dict[str, Any] = {
            "quant_method": "gptq",
            **dict(usual),
            "lm_head": table.head in encodings_of(store),
        }
        config["checkpoint_format"] = "gptq" if self.zero_points == "v1" else "gptq_v2"
        config |= {"pack_dtype": "int32", "meta": {"quantizer": ["quantkiln:1"]}}
        if towers := outside_patterns(
            table, linears
        ):  # transformers would take the first list of layers that it finds
            config["block_name_to_quantize"] = table.layers
        rules: dict[str, Any] = {f"-:{pattern}": {} for pattern in towers}
        for each in linears:
            if each.weight and tuple(settings[each.name].items()) != usual:
                rules[f"+:{_pattern(table, each)}"] = settings[each.name]
            elif (
                not each.weight
                and each.info.kind != "head"
                and not any(re.match(t, each.name) for t in towers)
            ):
                rules[f"-:{_pattern(table, each)}"] = {}
        config |= {"dynamic": rules} if rules else {}
        if self.zero_points == "v1" and not all(each["sym"] for each in settings.values()):
            to.ctx.warn("GPTQModel reads asymmetric files only with export.zero_points=v2.")
        to.ctx.save(to.path("quantize_config.json"), json_bytes(config))
        return config

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not linear.has("qweight"):
            return None
        config, name, (rows, columns) = quantization_of(source), linear.stored.name, linear.shape
        rules = (config.get("dynamic") or {}).items()
        config |= next(
            (rule for pattern, rule in rules if re.match(pattern.removeprefix("+:"), name)), {}
        )
        bits, group = config["bits"], max(config["group_size"], 0)
        if bits not in BITS:
            raise ValueError(f"it has {bits!r} bits")
        encoding = Encoding(Grid("int", bits, bool(config["sym"])), (1, group), "float16")
        groups = encoding.scale_shape(linear.shape)[1]
        codes = unpacked(
            linear.take("qweight", (words_for(columns, bits), rows), ("int32",)).transpose(),
            bits,
            columns,
        )
        zeros = unpacked(
            linear.take("qzeros", (groups, words_for(rows, bits)), ("int32",)), bits, rows
        ).transpose()
        if config.get("checkpoint_format", config.get("format")) != "gptq_v2":
            zeros = zeros.map(
                lambda value: torch.where(value == encoding.grid.high, encoding.grid.low, value + 1)
            )
        parts, implied = (
            {"codes": codes, "scales": linear.scale("scales", groups, rows).transpose()},
            [],
        )
        order = (
            linear.take("g_idx", (columns,), ("int32",))
            if linear.has("g_idx")
            else _in_order(columns, group)
        )
        problem = f"The zero points or g_idx of {name} contradict sym or desc_act in the config, and engines would differ."
        if config.get("desc_act") and group:
            parts["g_idx"] = order.map(lambda value: _within(value, groups, name))
        else:
            implied.append(common([order, _in_order(columns, group)], problem))
        if encoding.grid.symmetric:
            implied.append(common([zeros, full(zeros.shape, 0, torch.int8)], problem))
        else:
            parts["zeros"] = zeros
        return Quantized(
            encoding, parts | {"scales": parts["scales"].map(lambda scales, *_: scales, *implied)}
        )


_NO_ZERO = "GPTQ v1 cannot store a zero point of 0. Use export.zero_points=v2."


def _minus_one(zeros: torch.Tensor, grid: Grid) -> torch.Tensor:
    if (zeros == grid.low).any():
        raise UserError(_NO_ZERO)
    return zeros - 1


def _within(order: torch.Tensor, groups: int, name: str) -> torch.Tensor:
    if order.min() < 0 or order.max() >= groups:
        raise UserError(
            f"The g_idx of {name} names groups that it does not have. The checkpoint is damaged."
        )
    return order


def _in_order(columns: int, group: int) -> Entry:
    return Entry(
        [columns],
        torch.int32,
        lambda: torch.arange(columns, dtype=torch.int32) // (group or columns),
    )


def _settings(weight: Quantized) -> dict[str, Any]:
    grid = weight.encoding.grid
    return {
        "bits": grid.bits,
        "group_size": weight.encoding.group or -1,
        "desc_act": "g_idx" in weight.parts,
        "sym": grid.symmetric,
    }


def _pattern(table: Table, linear: ListedLinear) -> str:
    """vLLM matches the name that a layer has once it is fused, under a prefix of its own."""
    layers = table.layers.rpartition(".")[2]
    names = (
        re.sub(rf"^.*?\.(?={layers}\.\d)", "", name)
        for name in (*linear.names, linear.fused_name)
        if name
    )
    return r"^(.*\.)?(" + "|".join(map(re.escape, dict.fromkeys(names))) + ")$"
