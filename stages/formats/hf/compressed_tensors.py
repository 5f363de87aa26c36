"""quant_method "compressed-tensors"."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from pipeline.tensorfile import dtype_name
from stages.formats.format import Destination, Source
from stages.formats.hf.codes import packed, paired, unpacked, unpaired
from stages.formats.hf.folder import HuggingFace, quantization_of
from stages.formats.hf.module_names import ListedLinear, experts_pattern, outside_patterns
from stages.formats.hf.stored_linear import StoredLinear, as_w13_and_w2, is_w13_or_w2
from stages.formats.scales import exponents_of, powers_of_two, scales_as
from stages.models.kv_scales import KV
from stages.models.model import Model, is_tied, model_of
from stages.models.table import StoredTensor, Table, WeightInfo
from stages.numerics.grids import FP4, FP8, Encoding, Grid
from stages.numerics.packing import words_for
from stages.numerics.quantized import Quantized
from stages.schemes.menu import INTEGERS

_SCALE_DTYPES = {"e4m3": "torch.float8_e4m3fn", "e8m0": "torch.uint8"}


@dataclass(frozen=True)
class CompressedTensors(HuggingFace):
    name = "compressed_tensors"
    method = "compressed-tensors"
    menu = INTEGERS
    extras = ("kv", "head", "embedding", "mixed")

    def holds(self, encoding: Encoding) -> bool:
        return encoding.is_plain_integer or encoding.grid in (FP8, FP4) or bool(encoding.inputs)

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        encoding, parts, bits = weight.encoding, weight.parts, weight.encoding.grid.bits
        if encoding.grid == FP4:
            tensors = {"weight_packed": paired(parts["codes"])}
            if encoding.precision == "e8m0":
                return tensors | {"weight_scale": exponents_of(parts["scales"])}
            divisors = {
                "weight_global_scale": parts["global_scale"],
                "input_global_scale": parts.get("input_scale"),
            }
            tensors["weight_scale"] = parts["scales"].to(torch.float8_e4m3fn)
            return tensors | {
                suffix: scale.map(torch.reciprocal) for suffix, scale in divisors.items() if scale
            }
        # Engines keep the scales of packed layers in the model's dtype, and the others in float32.
        dtype = (
            torch.float32 if encoding.precision == "float32" and encoding.inputs else model.dtype
        )
        scales = scales_as(weight, dtype, name)
        tensors = {"weight_scale": scales.reshape(1) if encoding.block == (0, 0) else scales}
        if _storage(encoding) != "pack-quantized":
            static = (
                {"input_scale": parts["input_scale"].to(dtype)} if "input_scale" in parts else {}
            )
            return {"weight": parts["codes"]} | tensors | static
        if "zeros" in parts:
            tensors["weight_zero_point"] = packed(parts["zeros"].transpose(), bits).transpose()
        # vLLM would take the shape of one such expert for the weights of them all.
        shape = {} if is_w13_or_w2(name) else {"weight_shape": Entry.of(torch.tensor(weight.shape))}
        return {"weight_packed": packed(parts["codes"], bits)} | shape | tensors

    def unstacked(
        self, stored: StoredTensor, encoding: Encoding, model: Model
    ) -> Sequence[StoredTensor]:
        if (
            model.family.keeps_experts_stacked
            and encoding.is_plain_integer
            and encoding.grid.symmetric
        ):
            return as_w13_and_w2(stored)
        return super().unstacked(stored, encoding, model)

    def kv_tensor(self, model: Model, layer: int, which: str, scale: Entry) -> tuple[str, Entry]:
        return super().kv_tensor(model, layer, which, scale)[0], scale

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        table, members = model_of(store).table, dict[tuple[Encoding, bool], list[ListedLinear]]()
        linears = [
            each
            for each in linears
            if not (each.weight and each.info is table.head and is_tied(store))
        ]
        is_mixed = len({each.weight.encoding for each in linears if each.weight}) > 1
        for each in linears:
            if each.weight:  # transformers takes the first group that names experts for all of them
                members.setdefault(
                    (each.weight.encoding, is_mixed and each.info.kind == "expert"), []
                ).append(each)
        groups: dict[str, dict[str, Any]] = {}
        for (encoding, are_experts), some in sorted(
            members.items(), key=lambda item: (item[0][1], -len(item[1]))
        ):
            heads = [
                each for each in some if each.info.kind == "head"
            ]  # vLLM's is no Linear, so it has to be named
            targets = (
                _targets(table, some)
                if groups or are_experts
                else ["Linear", *_targets(table, heads)]
            )
            groups[f"group_{len(groups)}"] = {
                "targets": targets,
                "format": _storage(encoding),
                **_arguments(encoding),
            }
        other_tables: list[str] = []
        if isinstance(
            embedding := store[table.embedding.weight], Quantized
        ):  # vLLM finds it by its class alone
            form = {"targets": ["Embedding"], "format": _storage(embedding.encoding)}
            groups[f"group_{len(groups)}"] = form | _arguments(embedding.encoding)
            others = (
                info
                for info in table.weights
                if info.kind == "embedding" and info is not table.embedding
            )
            other_tables = [
                rf"(.*\.)?{re.escape(table.stored_names[info].rpartition('.')[2])}$"
                for info in others
            ]
        storages = {group["format"] for group in groups.values()} or {"dense"}
        kv = {
            "num_bits": 8,
            "type": "float",
            "strategy": "tensor",
            "symmetric": True,
            "dynamic": False,
        }
        return {
            "quant_method": self.method,
            "format": storages.pop() if len(storages) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [
                *_targets(table, [each for each in linears if not each.weight]),
                *(
                    f"re:{pattern}"
                    for pattern in (*outside_patterns(table, linears), *other_tables)
                ),
            ],
            "kv_cache_scheme": kv if KV.get(store) else None,
        }

    @classmethod
    def published(cls, source: Source, model: Model) -> Mapping[WeightInfo, Encoding]:
        config, table = quantization_of(source), model.table
        ignored = config.get("ignore") or ()

        def is_taken(info: WeightInfo) -> bool:
            return info.is_quantized_by_default and not _exactness(
                ignored, table.stored_names[info], ""
            )

        if config.get("format") != "pack-quantized" or len(config["config_groups"]) != 1:
            return {}
        layers, experts = (
            [info for info in table.weights if (info.kind == "expert") == are_experts]
            for are_experts in (False, True)
        )
        if any(map(is_taken, layers)) or not (experts and is_taken(experts[0])):
            return {}
        return dict.fromkeys(experts, _encoding(experts[0].name, "Linear", model.dtype, config))

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not linear.has("weight_scale"):
            return None
        stored, (rows, columns) = linear.stored, linear.shape
        kind = "Linear" if stored.first.is_linear else "Embedding"
        encoding = _encoding(
            stored.name, kind, linear.dtype("weight_scale"), quantization_of(source)
        )
        shape, bits = encoding.scale_shape(linear.shape), encoding.grid.bits
        if encoding.grid == FP4:
            parts = {
                "codes": unpaired(linear.take("weight_packed", (rows, columns // 2), ("uint8",)))
            }
            if encoding.precision == "e8m0":
                parts["scales"] = powers_of_two(linear.take("weight_scale", shape, ("uint8",)))
                return Quantized(encoding, parts)
            parts["scales"] = linear.take("weight_scale", shape, ("float8_e4m3fn",)).to(
                torch.float32
            )
            parts["global_scale"] = linear.scale("weight_global_scale", 1).map(torch.reciprocal)
            if encoding.inputs:
                parts["input_scale"] = linear.scale("input_global_scale", 1).map(torch.reciprocal)
            return Quantized(encoding, parts)
        parts = {
            "scales": linear.scale(
                "weight_scale", *((1,) if encoding.block == (0, 0) else shape)
            ).reshape(*shape)
        }
        if linear.has("weight_packed"):
            parts["codes"] = unpacked(
                linear.take("weight_packed", (rows, words_for(columns, bits)), ("int32",)),
                bits,
                columns,
            )
            if not is_w13_or_w2(stored.tensor):
                linear.take("weight_shape", (2,), ("int64", "int32"))
        else:
            parts["codes"] = linear.take(
                "weight", linear.shape, (dtype_name(encoding.grid.code_dtype),)
            )
        if not encoding.grid.symmetric:
            words = linear.take("weight_zero_point", (words_for(rows, bits), shape[1]), ("int32",))
            parts["zeros"] = unpacked(words.transpose(), bits, rows).transpose()
        if linear.has("weight_g_idx"):
            parts["g_idx"] = linear.take("weight_g_idx", (columns,), ("int32",))
        if encoding.inputs == "static":
            parts["input_scale"] = linear.scale("input_scale", 1)
        return Quantized(encoding, parts)


def _targets(table: Table, linears: Sequence[ListedLinear]) -> list[str]:
    names = []
    for each in linears:
        names += each.names
        if (
            each.weight and each.fused_name
        ):  # SGLang would give the fused layer the scheme of any Linear
            names.append(each.fused_name)
        if each.info.kind == "expert":
            names.append(f"re:{experts_pattern(table, each.info)}")
        elif each.info.kind == "head" and each.weight:
            names.append(r"re:.*lm_head$")
    return list(dict.fromkeys(names))


def _storage(encoding: Encoding) -> str:
    if encoding.grid == FP4:
        return f"{'nv' if encoding.precision == 'e4m3' else 'mx'}fp4-pack-quantized"
    return (
        "float-quantized"
        if encoding.grid == FP8
        else "int-quantized"
        if encoding.inputs
        else "pack-quantized"
    )


def _arguments(encoding: Encoding) -> dict[str, Any]:
    grid, (rows, group) = encoding.grid, encoding.block
    base: dict[str, Any] = {
        "num_bits": grid.bits,
        "type": grid.kind,
        "symmetric": grid.symmetric,
        "dynamic": False,
    }
    if encoding.precision in _SCALE_DTYPES:
        base["scale_dtype"] = _SCALE_DTYPES[encoding.precision]
    grouped = {
        "strategy": "tensor_group" if encoding.precision == "e4m3" else "group",
        "group_size": group,
    }
    if rows > 1:
        weights = base | {"strategy": "block", "block_structure": [rows, group]}
    else:
        weights = base | (grouped if group else {"strategy": "channel" if rows else "tensor"})
    inputs = None
    if encoding.inputs == "dynamic":
        inputs = base | (grouped if group else {"strategy": "token"}) | {"dynamic": True}
    elif encoding.inputs:
        inputs = base | (grouped | {"dynamic": "local"} if group else {"strategy": "tensor"})
    return {"weights": weights, "input_activations": inputs, "output_activations": None}


def _exactness(targets: Sequence[str], name: str, kind: str) -> int:
    """A layer is named by its name, by a pattern, by its class, or not at all."""
    matched = any(target.startswith("re:") and re.match(target[3:], name) for target in targets)
    return 3 if name in targets else 2 if matched else kind in targets


def _encoding(name: str, kind: str, scale_dtype: Any, config: Mapping[str, Any]) -> Encoding:
    """The reverse of `_arguments`, for the group that names the layer most exactly."""
    group = max(
        config["config_groups"].values(), key=lambda each: _exactness(each["targets"], name, kind)
    )
    weights, inputs = group["weights"], group.get("input_activations")
    grid = Grid(weights["type"], weights["num_bits"], weights.get("symmetric", True))
    known = grid in (FP8, FP4) or (grid.kind == "int" and grid.bits in range(2, 9))
    if not known or (
        inputs and Grid(inputs["type"], inputs["num_bits"], inputs.get("symmetric", True)) != grid
    ):
        raise UserError(
            f"{name} is already quantized, in a scheme that cannot be read. Start from the float model."
        )
    rows, columns = weights.get("block_structure") or (
        weights["strategy"] != "tensor",
        max(weights.get("group_size") or 0, 0),
    )
    precision: Any = dtype_name(scale_dtype)
    precision = {"float8_e4m3fn": "e4m3", "uint8": "e8m0"}.get(precision, precision)
    return Encoding(
        grid,
        (int(rows), columns),
        precision,
        inputs and ("dynamic" if inputs["dynamic"] is True else "static"),
    )
