"""quant_method "fp8"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.store import Store
from stages.formats.format import Destination, Source
from stages.formats.hf.folder import HuggingFace, quantization_of
from stages.formats.hf.module_names import ListedLinear, float_names, outside_roots
from stages.formats.hf.stored_linear import StoredLinear, tensor_name
from stages.formats.scales import powers_of_two
from stages.models.model import Model, model_of
from stages.numerics.grids import FP8, Encoding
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
            tensors["act_scale" if self.act_scale else "input_scale"] = parts["input_scale"].reshape()
        return tensors

    def describe(self, linears: Sequence[ListedLinear], store: Store, to: Destination) -> dict[str, Any]:
        encoding = next(each.weight.encoding for each in linears if each.weight)
        if self.act_scale and encoding.inputs != "static":
            raise UserError("export.act_scale renames static input scales. Leave it out, or use quant=fp8_static.")
        floats = [*float_names(linears), *outside_roots(model_of(store).table, linears)]  # SGLang takes a root for all
        config = {"quant_method": "fp8", "activation_scheme": encoding.inputs, "ignored_layers": floats}
        if encoding.group:  # transformers reads this form, and has a key of its own for the list
            return config | {"weight_block_size": list(encoding.block), "modules_to_not_convert": floats}
        return config

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        config = quantization_of(source)
        if linear.has("weight_scale_inv"):
            rows, columns = config["weight_block_size"]
            encoding = Encoding(FP8, (rows, columns), "float32", "dynamic")
            shape = encoding.scale_shape(linear.shape)
            if linear.tensors.entries[tensor_name(linear.stored, "weight_scale_inv")].dtype.itemsize == 1:
                parts = {"scales": powers_of_two(linear.take("weight_scale_inv", shape, ("uint8", "float8_e8m0fnu")))}
            else:
                parts = {"scales": linear.scale("weight_scale_inv", *shape)}
        elif linear.has("weight_scale"):
            static = config["activation_scheme"] == "static"
            encoding = Encoding(FP8, (0, 0), "float32", "static" if static else "dynamic")
            parts = {"scales": linear.scale("weight_scale", 1).reshape(1, 1)}
            if static:
                parts["input_scale"] = linear.scale("act_scale" if linear.has("act_scale") else "input_scale", 1)
        else:
            return None
        return Quantized(encoding, {"codes": linear.take("weight", linear.shape, E4M3), **parts})

    @classmethod
    def read(cls, source: Source) -> Store:
        """A layer that is float and not listed as ignored is quantized as vLLM does while loading it."""
        store, config = super().read(source), quantization_of(source)
        if source.dequantize:
            return store
        table = model_of(store).table
        ignored = {*(config.get("ignored_layers") or ()), *(config.get("modules_to_not_convert") or ())}

        def is_listed(*names: object) -> bool:
            """vLLM wants the whole name. transformers also takes its beginning or its end."""
            return any(f".{each}." in f".{name}." for name in names for each in ignored)

        in_file = {info: stored.name for stored in table.stored for info in stored.weights}
        rounding = Rounding(Encoding(FP8, (0, 0), "float32", "dynamic"))
        for members in table.fused_sets:
            names = [member.weight for member in members]
            if not isinstance(store[names[0]], Quantized) and not is_listed(in_file[members[0]], members[0].module):
                store.update(zip(names, rounded([store[name] for name in names], rounding), strict=True))
        return store
