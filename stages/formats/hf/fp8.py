"""quant_method "fp8"."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.entry import Entry
from pipeline.store import Store
from stages.formats.format import Destination, Source
from stages.formats.hf.folder import HuggingFace, Stock, quantization_of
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
    holds_kv = holds_joined_experts = True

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

    def describe(self, layers: Mapping[str, Quantized | None], store: Store, to: Destination) -> dict[str, Any]:
        encoding = next(weight.encoding for weight in layers.values() if weight)
        if self.act_scale and "kv" in store.facts:
            to.ctx.warn("The vLLM releases that read act_scale do not read KV scales from a checkpoint.")
        floats = [name for name, weight in layers.items() if not weight]
        config = {"quant_method": "fp8", "activation_scheme": encoding.inputs, "ignored_layers": floats}
        blocks = {
            "weight_block_size": list(encoding.block),
            "modules_to_not_convert": floats,
        }  # as transformers names them
        return config | (blocks if encoding.group else {})

    @classmethod
    def unpack(cls, stock: Stock, source: Source) -> Quantized | None:
        config = quantization_of(source)
        if stock.has("weight_scale_inv"):
            rows, columns = config["weight_block_size"]
            encoding = Encoding(FP8, (rows, columns), "float32", "dynamic")
            parts = {"scales": stock.scale("weight_scale_inv", *encoding.scale_shape(stock.shape))}
        elif stock.has("weight_scale"):
            static = config["activation_scheme"] == "static"
            encoding = Encoding(FP8, (0, 0), "float32", "static" if static else "dynamic")
            parts = {"scales": stock.scale("weight_scale", 1).reshape(1, 1)}
            if static:
                parts["input_scale"] = stock.scale("act_scale" if stock.has("act_scale") else "input_scale", 1)
        else:
            return None
        return Quantized(encoding, {"codes": stock.take("weight", stock.shape, E4M3), **parts})

    @classmethod
    def read(cls, source: Source) -> Store:
        """A layer that is float and not listed as ignored is quantized as vLLM does while loading it."""
        store, config = super().read(source), quantization_of(source)
        model = model_of(store)
        ignored = config.get("ignored_layers") or config.get("modules_to_not_convert") or []
        stored = {module: place.name for place in model.architecture.places(model.spec) for module in place.modules}
        rounding = Rounding(Encoding(FP8, (0, 0), "float32", "dynamic"))
        for members in model.spec.all_fused_sets:
            names = [member.weight for member in members]
            if not isinstance(store[names[0]], Quantized) and stored[members[0]] not in ignored:
                store.update(zip(names, rounded([store[name] for name in names], rounding), strict=True))
        return store
