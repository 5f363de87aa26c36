"""The folder with quant_method "compressed-tensors".

Its config has groups of layers, each with one encoding. A group's `targets` name its layers: by
name, by a pattern after "re:", or by class, such as "Linear".
"""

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
_KV_SCHEME = {
    "num_bits": 8,
    "type": "float",
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
}


@dataclass(frozen=True)
class CompressedTensors(HuggingFace):
    name = "compressed_tensors"
    method = "compressed-tensors"
    menu = INTEGERS
    extras = ("kv", "head", "embedding", "mixed")

    def holds(self, encoding: Encoding) -> bool:
        return encoding.is_plain_integer or encoding.grid in (FP8, FP4) or bool(encoding.inputs)

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        encoding = weight.encoding
        parts = weight.parts
        if encoding.grid == FP4:
            return _pack_fp4(weight)

        # Engines keep the scales of packed layers in the model's dtype, and the others in float32.
        dtype = model.dtype
        if encoding.precision == "float32" and encoding.inputs:
            dtype = torch.float32
        scales = scales_as(weight, dtype, name)
        if encoding.block == (0, 0):
            scales = scales.reshape(1)

        if _storage(encoding) != "pack-quantized":
            tensors = {"weight": parts["codes"], "weight_scale": scales}
            if "input_scale" in parts:
                tensors["input_scale"] = parts["input_scale"].to(dtype)
            return tensors

        bits = encoding.grid.bits
        tensors = {"weight_packed": packed(parts["codes"], bits)}
        # An expert that is stored as w13 or w2 gets no weight_shape: vLLM would mistake that
        # tensor for the weights of all the experts.
        if not is_w13_or_w2(name):
            tensors["weight_shape"] = Entry.of(torch.tensor(weight.shape))
        tensors["weight_scale"] = scales
        if "zeros" in parts:
            tensors["weight_zero_point"] = packed(parts["zeros"].transpose(), bits).transpose()
        return tensors

    def unstacked(
        self, stored: StoredTensor, encoding: Encoding, model: Model
    ) -> Sequence[StoredTensor]:
        is_symmetric_integer = encoding.is_plain_integer and encoding.grid.symmetric
        if model.family.keeps_experts_stacked and is_symmetric_integer:
            return as_w13_and_w2(stored)
        return super().unstacked(stored, encoding, model)

    def kv_tensor(self, model: Model, layer: int, which: str, scale: Entry) -> tuple[str, Entry]:
        """Returns the usual name, with the scale as [1] in place of a scalar."""
        name, _ = super().kv_tensor(model, layer, which, scale)
        return name, scale

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        table = model_of(store).table
        # A tied head has no tensor of its own, so a quantized one is left to the embedding's group.
        linears = [linear for linear in linears if not _is_quantized_tied_head(linear, store)]
        groups = _linear_groups(table, linears)
        float_targets = _targets(table, [linear for linear in linears if not linear.weight])
        float_patterns = outside_patterns(table, linears)

        embedding = store[table.embedding.weight]
        if isinstance(embedding, Quantized):
            # vLLM finds it by its class alone, so the other embeddings have to be ignored.
            groups.append(_group(["Embedding"], embedding.encoding))
            float_patterns += _other_embedding_patterns(table)

        storages = {group["format"] for group in groups} or {"dense"}
        return {
            "quant_method": self.method,
            "format": storages.pop() if len(storages) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": float_targets + [f"re:{pattern}" for pattern in float_patterns],
            "kv_cache_scheme": dict(_KV_SCHEME) if KV.get(store) else None,
        }

    @classmethod
    def published(cls, source: Source, model: Model) -> Mapping[WeightInfo, Encoding]:
        config = quantization_of(source)
        table = model.table
        ignored = config.get("ignore") or ()

        def is_quantized(info: WeightInfo) -> bool:
            if not info.is_quantized_by_default:
                return False
            return not _exactness(ignored, table.stored_names[info], module_class="")

        if config.get("format") != "pack-quantized" or len(config["config_groups"]) != 1:
            return {}
        experts = [info for info in table.weights if info.kind == "expert"]
        others = [info for info in table.weights if info.kind != "expert"]
        if any(is_quantized(info) for info in others):
            return {}
        if not experts or not is_quantized(experts[0]):
            return {}
        encoding = _encoding(experts[0].name, "Linear", model.dtype, config)
        return dict.fromkeys(experts, encoding)

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not linear.has("weight_scale"):
            return None
        encoding = _encoding(
            name=linear.stored.name,
            module_class="Linear" if linear.stored.first.is_linear else "Embedding",
            scale_dtype=linear.dtype("weight_scale"),
            config=quantization_of(source),
        )
        if encoding.grid == FP4:
            return Quantized(encoding, _fp4_parts(linear, encoding))
        return Quantized(encoding, _integer_or_fp8_parts(linear, encoding))


def _pack_fp4(weight: Quantized) -> dict[str, Entry]:
    parts = weight.parts
    tensors = {"weight_packed": paired(parts["codes"])}
    if weight.encoding.precision == "e8m0":  # MXFP4
        tensors["weight_scale"] = exponents_of(parts["scales"])
        return tensors
    # NVFP4's global scales multiply in a `Quantized` and divide in this format, so they are
    # stored as reciprocals.
    tensors["weight_scale"] = parts["scales"].to(torch.float8_e4m3fn)
    tensors["weight_global_scale"] = parts["global_scale"].map(torch.reciprocal)
    if input_scale := parts.get("input_scale"):
        tensors["input_global_scale"] = input_scale.map(torch.reciprocal)
    return tensors


def _fp4_parts(linear: StoredLinear, encoding: Encoding) -> dict[str, Entry]:
    """Reverses `_pack_fp4`."""
    rows, columns = linear.shape
    scale_shape = encoding.scale_shape(linear.shape)
    pairs = linear.take("weight_packed", (rows, columns // 2), ("uint8",))
    parts = {"codes": unpaired(pairs)}
    if encoding.precision == "e8m0":
        parts["scales"] = powers_of_two(linear.take("weight_scale", scale_shape, ("uint8",)))
        return parts
    scales = linear.take("weight_scale", scale_shape, ("float8_e4m3fn",))
    parts["scales"] = scales.to(torch.float32)
    parts["global_scale"] = linear.scale("weight_global_scale", 1).map(torch.reciprocal)
    if encoding.inputs:
        parts["input_scale"] = linear.scale("input_global_scale", 1).map(torch.reciprocal)
    return parts


def _integer_or_fp8_parts(linear: StoredLinear, encoding: Encoding) -> dict[str, Entry]:
    rows, columns = linear.shape
    bits = encoding.grid.bits
    scale_shape = encoding.scale_shape(linear.shape)
    stored_shape = (1,) if encoding.block == (0, 0) else scale_shape
    parts = {"scales": linear.scale("weight_scale", *stored_shape).reshape(*scale_shape)}

    if linear.has("weight_packed"):
        words = linear.take("weight_packed", (rows, words_for(columns, bits)), ("int32",))
        parts["codes"] = unpacked(words, bits, columns)
        if not is_w13_or_w2(linear.stored.tensor):
            linear.take("weight_shape", (2,), ("int64", "int32"))  # so that it is not left over
    else:
        code_dtype = dtype_name(encoding.grid.code_dtype)
        parts["codes"] = linear.take("weight", linear.shape, (code_dtype,))

    if not encoding.grid.symmetric:
        groups = scale_shape[1]
        words = linear.take("weight_zero_point", (words_for(rows, bits), groups), ("int32",))
        parts["zeros"] = unpacked(words.transpose(), bits, rows).transpose()
    if linear.has("weight_g_idx"):
        parts["g_idx"] = linear.take("weight_g_idx", (columns,), ("int32",))
    if encoding.inputs == "static":
        parts["input_scale"] = linear.scale("input_scale", 1)
    return parts


def _is_quantized_tied_head(linear: ListedLinear, store: Store) -> bool:
    return bool(linear.weight) and linear.info is model_of(store).table.head and is_tied(store)


def _linear_groups(table: Table, linears: Sequence[ListedLinear]) -> list[dict[str, Any]]:
    """Returns the config's groups for the quantized linear layers.

    The largest comes first and targets every Linear, and the others name their layers. Where
    encodings are mixed, experts get groups of their own, which come last: transformers takes the
    first group that names experts for all of them.
    """
    is_mixed = len({linear.weight.encoding for linear in linears if linear.weight}) > 1
    ordinary: dict[Encoding, list[ListedLinear]] = {}
    experts: dict[Encoding, list[ListedLinear]] = {}
    for linear in linears:
        if not linear.weight:
            continue
        by_encoding = experts if is_mixed and linear.info.kind == "expert" else ordinary
        by_encoding.setdefault(linear.weight.encoding, []).append(linear)

    groups: list[dict[str, Any]] = []
    for encoding, members in _largest_first(ordinary):
        if groups:
            targets = _targets(table, members)
        else:
            # vLLM's head is no Linear, so it has to be named.
            heads = [linear for linear in members if linear.info.kind == "head"]
            targets = ["Linear", *_targets(table, heads)]
        groups.append(_group(targets, encoding))
    for encoding, members in _largest_first(experts):
        groups.append(_group(_targets(table, members), encoding))
    return groups


def _largest_first(
    by_encoding: Mapping[Encoding, list[ListedLinear]],
) -> list[tuple[Encoding, list[ListedLinear]]]:
    return sorted(by_encoding.items(), key=lambda item: -len(item[1]))


def _group(targets: list[str], encoding: Encoding) -> dict[str, Any]:
    return {"targets": targets, "format": _storage(encoding), **_arguments(encoding)}


def _other_embedding_patterns(table: Table) -> list[str]:
    """Returns a pattern for each embedding but that of the tokens."""
    patterns = []
    for info in table.weights:
        if info.kind == "embedding" and info is not table.embedding:
            last_word = table.stored_names[info].rpartition(".")[2]
            patterns.append(rf"(.*\.)?{re.escape(last_word)}$")
    return patterns


def _targets(table: Table, linears: Sequence[ListedLinear]) -> list[str]:
    """Returns the names and patterns by which every loader finds those layers."""
    targets = []
    for linear in linears:
        targets += linear.names
        if linear.weight and linear.fused_name:
            # SGLang would give the fused layer the scheme of any Linear.
            targets.append(linear.fused_name)
        if linear.info.kind == "expert":
            targets.append(f"re:{experts_pattern(table, linear.info)}")
        elif linear.info.kind == "head" and linear.weight:
            targets.append(r"re:.*lm_head$")
    return list(dict.fromkeys(targets))


def _storage(encoding: Encoding) -> str:
    """Returns the config's `format`, which says how the codes are stored."""
    if encoding.grid == FP4:
        return "nvfp4-pack-quantized" if encoding.precision == "e4m3" else "mxfp4-pack-quantized"
    if encoding.grid == FP8:
        return "float-quantized"
    if encoding.inputs:
        return "int-quantized"
    return "pack-quantized"


def _arguments(encoding: Encoding) -> dict[str, Any]:
    """Returns what a group says of its weights and activations."""
    grid = encoding.grid
    block_rows, group_size = encoding.block
    base: dict[str, Any] = {
        "num_bits": grid.bits,
        "type": grid.kind,
        "symmetric": grid.symmetric,
        "dynamic": False,
    }
    if encoding.precision in _SCALE_DTYPES:
        base["scale_dtype"] = _SCALE_DTYPES[encoding.precision]
    in_groups = base | {
        "strategy": "tensor_group" if encoding.precision == "e4m3" else "group",
        "group_size": group_size,
    }

    if block_rows > 1:
        weights = base | {"strategy": "block", "block_structure": [block_rows, group_size]}
    elif group_size:
        weights = in_groups
    elif block_rows:
        weights = base | {"strategy": "channel"}
    else:
        weights = base | {"strategy": "tensor"}

    if not encoding.inputs:
        inputs = None
    elif encoding.inputs == "dynamic" and group_size:
        inputs = in_groups | {"dynamic": True}
    elif encoding.inputs == "dynamic":
        inputs = base | {"strategy": "token", "dynamic": True}
    elif group_size:
        inputs = in_groups | {"dynamic": "local"}  # only the global scale is static
    else:
        inputs = base | {"strategy": "tensor"}
    return {"weights": weights, "input_activations": inputs, "output_activations": None}


def _exactness(targets: Sequence[str], name: str, module_class: str) -> int:
    """Ranks how targets name a layer: 3 by name, 2 by a pattern, 1 by class, 0 not at all."""
    patterns = (target.removeprefix("re:") for target in targets if target.startswith("re:"))
    is_matched = any(re.match(pattern, name) for pattern in patterns)
    if name in targets:
        return 3
    if is_matched:
        return 2
    if module_class in targets:
        return 1
    return 0


def _encoding(
    name: str, module_class: str, scale_dtype: Any, config: Mapping[str, Any]
) -> Encoding:
    """Reverses `_arguments`, for the group that names the layer most exactly."""
    groups = config["config_groups"].values()
    group = max(groups, key=lambda group: _exactness(group["targets"], name, module_class))
    weights = group["weights"]
    inputs = group.get("input_activations")

    grid = _grid(weights)
    is_known = grid in (FP8, FP4) or (grid.kind == "int" and grid.bits in range(2, 9))
    if not is_known or (inputs and _grid(inputs) != grid):
        raise UserError(
            f"{name} is already quantized, in a scheme that cannot be read. "
            "Start from the float model."
        )

    if block := weights.get("block_structure"):
        block_rows, group_size = block
    else:
        block_rows = 0 if weights["strategy"] == "tensor" else 1
        group_size = max(weights.get("group_size") or 0, 0)

    precision: Any = dtype_name(scale_dtype)
    precision = {"float8_e4m3fn": "e4m3", "uint8": "e8m0"}.get(precision, precision)
    if inputs:
        inputs = "dynamic" if inputs["dynamic"] is True else "static"
    return Encoding(grid, (int(block_rows), group_size), precision, inputs)


def _grid(arguments: Mapping[str, Any]) -> Grid:
    return Grid(arguments["type"], arguments["num_bits"], arguments.get("symmetric", True))
