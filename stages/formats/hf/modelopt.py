"""ModelOpt's Hugging Face export, which TensorRT-LLM's PyTorch backend reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.files import json_bytes, read_json
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.format import Destination, Source
from stages.formats.hf.codes import paired, unpaired
from stages.formats.hf.folder import HuggingFace, quantization_of
from stages.formats.hf.module_names import ListedLinear, float_names
from stages.formats.hf.stored_linear import StoredLinear
from stages.models.kv_scales import KV
from stages.models.model import Model
from stages.numerics.grids import FP4, FP8, INT8, Encoding
from stages.numerics.quantized import Quantized

SIDE_FILE = "hf_quant_config.json"
_ALGORITHMS = {
    (FP8, (0, 0), "static"): "FP8",
    (FP8, (0, 0), "dynamic"): "FP8",
    (FP8, (1, 0), "dynamic"): "FP8_PER_CHANNEL_PER_TOKEN",
    (INT8, (1, 0), None): "W8A16",
    (FP4, (1, 16), "static"): "NVFP4",
}


def _algorithm(encoding: Encoding) -> str | None:
    return _ALGORITHMS.get((encoding.grid, encoding.block, encoding.inputs))


@dataclass(frozen=True)
class ModelOpt(HuggingFace):
    name = method = "modelopt"
    usual_engine = "trtllm"
    extras = ("kv",)

    def holds(self, encoding: Encoding) -> bool:
        return _algorithm(encoding) is not None

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        parts = weight.parts
        tensors = {"input_scale": parts["input_scale"].reshape()} if "input_scale" in parts else {}
        if weight.encoding.grid == FP4:
            scales = {
                "weight_scale": parts["scales"].to(torch.float8_e4m3fn),
                "weight_scale_2": parts["global_scale"].reshape(),
            }
            return {"weight": paired(parts["codes"])} | scales | tensors
        shape = weight.shape[:1] if weight.encoding.block[0] else ()
        return {"weight": parts["codes"], "weight_scale": parts["scales"].reshape(*shape)} | tensors

    def kv_tensor(self, model: Model, layer: int, which: str, scale: Entry) -> tuple[str, Entry]:
        owner = f"{model.table.attention[layer].stored}.{which}_proj"
        if any(model.table.stored_names[info] == owner for info in model.table.by_layer[layer]):
            return f"{owner}.{which}_scale", scale.reshape()
        return super().kv_tensor(model, layer, which, scale)

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        encoding = next(each.weight.encoding for each in linears if each.weight)
        algorithm, floats = _algorithm(encoding), float_names(linears)
        producer, group = (
            {"name": "modelopt", "version": "0.47.0"},
            {"group_size": 16} if encoding.group else {},
        )
        kv = "FP8" if KV.get(store) else None
        quantization = {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": kv,
            "exclude_modules": floats,
            **group,
        }
        to.ctx.save(
            to.path(SIDE_FILE), json_bytes({"producer": producer, "quantization": quantization})
        )
        config: dict[str, Any] = {
            "quant_method": "modelopt",
            "quant_algo": algorithm,
            "ignore": floats,
            "producer": producer,
        }
        if algorithm in ("FP8", "NVFP4"):
            grid = {"dynamic": False, "num_bits": encoding.grid.bits, "type": "float", **group}
            inputs = grid | {"dynamic": encoding.inputs == "dynamic"}
            config["config_groups"] = {
                "group_0": {"targets": ["Linear"], "weights": grid, "input_activations": inputs}
            }
        return config | (
            {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}} if kv else {}
        )

    @classmethod
    def claims(cls, source: Source) -> bool:
        return super().claims(source) or (
            not quantization_of(source) and (source.folder / SIDE_FILE).exists()
        )

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        weights, side = super().files(source), source.folder / SIDE_FILE
        return [*weights, side] if weights and side.exists() else weights

    @classmethod
    def read(cls, source: Source) -> Store:
        if (side := source.folder / SIDE_FILE).exists():
            source = replace(
                source,
                config=source.config | {"quantization_config": read_json(side)["quantization"]},
            )
        return super().read(source)

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not linear.has("weight_scale"):
            return None
        algorithm, (rows, columns) = quantization_of(source)["quant_algo"], linear.shape
        static = linear.has("input_scale")
        forms = [
            form
            for form, name in _ALGORITHMS.items()
            if name == algorithm and (form[2] == "static") == static
        ]
        if not forms:
            raise UserError(
                f"{source.folder} is already quantized as {algorithm}, which cannot be read. Use the float model."
            )
        grid, block, inputs = forms[0]
        parts = {"input_scale": linear.scale("input_scale", 1)} if static else {}
        if grid == FP4:
            parts["codes"] = unpaired(linear.take("weight", (rows, columns // 2), ("uint8",)))
            parts["scales"] = linear.take(
                "weight_scale", (rows, columns // 16), ("float8_e4m3fn",)
            ).to(torch.float32)
            parts["global_scale"] = linear.scale("weight_scale_2", 1)
        else:
            parts["codes"] = linear.take(
                "weight", linear.shape, ("int8" if grid == INT8 else "float8_e4m3fn",)
            )
            parts["scales"] = linear.scale("weight_scale", rows if block[0] else 1).reshape(
                rows if block[0] else 1, 1
            )
        return Quantized(Encoding(grid, block, "e4m3" if grid == FP4 else "float32", inputs), parts)  # type: ignore[arg-type]
