"""quant_method "fp8"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.format import Destination, Source
from stages.formats.hf.codes import unpaired
from stages.formats.hf.folder import HuggingFace, quantization_of
from stages.formats.hf.module_names import ListedLinear, float_names, outside_roots
from stages.formats.hf.stored_linear import StoredLinear
from stages.formats.scales import powers_of_two
from stages.models.model import Model, model_of
from stages.numerics.grids import FP8, MXFP4, Encoding
from stages.numerics.lazy_rounding import rounded
from stages.numerics.quantized import Quantized
from stages.numerics.rounding import Rounding

E4M3 = ("float8_e4m3fn",)


@dataclass(frozen=True)
class Fp8Folder(HuggingFace):
    act_scale: bool = False

    name = method = "fp8"
    extras = ("kv", "joined")

    def holds(self, encoding: Encoding) -> bool:
        forms = (((0, 0), "static"), ((0, 0), "dynamic"), ((128, 128), "dynamic"))
        return encoding.grid == FP8 and (encoding.block, encoding.inputs) in forms

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        parts = weight.parts
        if weight.encoding.group:
            return {"weight": parts["codes"], "weight_scale_inv": parts["scales"]}
        tensors = {"weight": parts["codes"], "weight_scale": parts["scales"].reshape()}
        if "input_scale" in parts:
            tensors["act_scale" if self.act_scale else "input_scale"] = parts[
                "input_scale"
            ].reshape()
        return tensors

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        encoding = next(each.weight.encoding for each in linears if each.weight)
        if self.act_scale and encoding.inputs != "static":
            raise UserError(
                "export.act_scale renames static input scales. Leave it out, or use quant=fp8_static."
            )
        floats = [
            *float_names(linears),
            *outside_roots(model_of(store).table, linears),
        ]  # SGLang takes a root for all
        config = {
            "quant_method": "fp8",
            "activation_scheme": encoding.inputs,
            "ignored_layers": floats,
        }
        if encoding.group:  # transformers reads this form, and has a key of its own for the list
            return config | {
                "weight_block_size": list(encoding.block),
                "modules_to_not_convert": floats,
            }
        return config

    @classmethod
    def entries(cls, source: Source) -> dict[str, Entry]:
        """DeepSeek-V4 calls a weight's scales "scale", and has pairs of FP4 codes as int8."""
        entries = super().entries(source)
        for name, entry in list(entries.items()):
            scale = name.removesuffix("weight") + "scale"
            if entry.dtype.itemsize == 1 and scale in entries:
                entries[f"{name}_scale_inv"] = entries.pop(scale)
            if entry.dtype == torch.int8:
                entries[name] = entry.map(lambda value: value.view(torch.uint8), dtype=torch.uint8)
        return entries

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not (suffix := next(filter(linear.has, ("weight_scale_inv", "weight_scale")), None)):
            return None
        config, (rows, columns) = quantization_of(source), linear.shape
        if linear.dtype("weight") == torch.uint8:
            codes = unpaired(linear.take("weight", (rows, columns // 2), ("uint8",)))
            return Quantized(MXFP4, {"codes": codes, "scales": _block_scales(linear, MXFP4)})
        if suffix == "weight_scale_inv" and (block := config.get("weight_block_size")):
            encoding = Encoding(FP8, (block[0], block[1]), "float32", "dynamic")
            parts = {"scales": _block_scales(linear, encoding)}
        else:
            static = config["activation_scheme"] == "static"
            encoding = Encoding(FP8, (0, 0), "float32", "static" if static else "dynamic")
            parts = {"scales": linear.scale(suffix, 1).reshape(1, 1)}
            if static:
                name = next(filter(linear.has, ("act_scale", "activation_scale")), "input_scale")
                parts["input_scale"] = linear.scale(name, 1)
        return Quantized(encoding, {"codes": linear.take("weight", linear.shape, E4M3), **parts})

    @classmethod
    def read(cls, source: Source) -> Store:
        """Without blocks, a float layer that is not listed as ignored is quantized as vLLM does while loading it."""
        store, config = super().read(source), quantization_of(source)
        if source.dequantize or config.get("weight_block_size"):
            return store
        table = model_of(store).table
        ignored = {
            *(config.get("ignored_layers") or ()),
            *(config.get("modules_to_not_convert") or ()),
        }

        def is_listed(*names: object) -> bool:
            """vLLM wants the whole name. transformers also takes its beginning or its end."""
            return any(f".{each}." in f".{name}." for name in names for each in ignored)

        in_file = {info: stored.name for stored in table.stored for info in stored.weights}
        rounding = Rounding(Encoding(FP8, (0, 0), "float32", "dynamic"))
        for members in table.fused_sets:
            names = [member.weight for member in members]
            if not isinstance(store[names[0]], Quantized) and not is_listed(
                in_file[members[0]], members[0].module
            ):
                store.update(
                    zip(names, rounded([store[name] for name in names], rounding), strict=True)
                )
        return store


def _block_scales(linear: StoredLinear, encoding: Encoding) -> Entry:
    shape = encoding.scale_shape(linear.shape)
    if linear.dtype("weight_scale_inv") in (torch.uint8, torch.float8_e8m0fnu):
        return powers_of_two(linear.take("weight_scale_inv", shape, ("uint8", "float8_e8m0fnu")))
    return linear.scale("weight_scale_inv", *shape)
