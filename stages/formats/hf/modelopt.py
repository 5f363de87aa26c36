"""ModelOpt's Hugging Face export, which TensorRT-LLM's PyTorch backend reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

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
from stages.numerics.grids import FP4, FP8, INT8, Encoding, Grid
from stages.numerics.quantized import Quantized

SIDE_FILE = "hf_quant_config.json"
# ModelOpt's name for each grid, block that shares a scale, and way to scale activations.
# The block (0, 0) is the whole weight, and (1, 0) is one output channel.
_ALGORITHMS: dict[tuple[Grid, tuple[int, int], Literal["dynamic", "static"] | None], str] = {
    (FP8, (0, 0), "static"): "FP8",
    (FP8, (0, 0), "dynamic"): "FP8",
    (FP8, (1, 0), "dynamic"): "FP8_PER_CHANNEL_PER_TOKEN",
    (INT8, (1, 0), None): "W8A16",
    (FP4, (1, 16), "static"): "NVFP4",
}


def _algorithm(encoding: Encoding) -> str | None:
    return _ALGORITHMS.get((encoding.grid, encoding.block, encoding.inputs))


def _encoding(algorithm: str, is_static: bool) -> Encoding | None:
    """Reverses `_algorithm`. `is_static` says whether the layer has a scale for its inputs."""
    for (grid, block, inputs), name in _ALGORITHMS.items():
        if name == algorithm and (inputs == "static") == is_static:
            return Encoding(grid, block, "e4m3" if grid == FP4 else "float32", inputs)
    return None


@dataclass(frozen=True)
class ModelOpt(HuggingFace):
    name = method = "modelopt"
    usual_engine = "trtllm"
    extras = ("kv",)

    def holds(self, encoding: Encoding) -> bool:
        return _algorithm(encoding) is not None

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        parts = weight.parts
        if weight.encoding.grid == FP4:
            # weight_scale_2 is NVFP4's global scale, which multiplies the blocks' FP8 scales.
            tensors = {
                "weight": paired(parts["codes"]),
                "weight_scale": parts["scales"].to(torch.float8_e4m3fn),
                "weight_scale_2": parts["global_scale"].reshape(),
            }
        else:
            is_per_channel = weight.encoding.block[0] > 0
            shape = weight.shape[:1] if is_per_channel else ()
            tensors = {"weight": parts["codes"], "weight_scale": parts["scales"].reshape(*shape)}
        if "input_scale" in parts:
            tensors["input_scale"] = parts["input_scale"].reshape()
        return tensors

    def kv_tensor(self, model: Model, layer: int, which: str, scale: Entry) -> tuple[str, Entry]:
        """Puts the scale under k_proj or v_proj, if the layer has such a module."""
        table = model.table
        projection = f"{table.attention[layer].stored}.{which}_proj"
        if any(table.stored_names[info] == projection for info in table.by_layer[layer]):
            return f"{projection}.{which}_scale", scale.reshape()
        return super().kv_tensor(model, layer, which, scale)

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        encoding = next(linear.weight.encoding for linear in linears if linear.weight)
        algorithm = _algorithm(encoding)
        floats = float_names(linears)
        producer = {"name": "modelopt", "version": "0.47.0"}
        grouping = {"group_size": 16} if encoding.group else {}
        kv_algorithm = "FP8" if KV.get(store) else None

        quantization = {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": kv_algorithm,
            "exclude_modules": floats,
            **grouping,
        }
        side_config = {"producer": producer, "quantization": quantization}
        to.ctx.save(to.path(SIDE_FILE), json_bytes(side_config))

        config: dict[str, Any] = {
            "quant_method": "modelopt",
            "quant_algo": algorithm,
            "ignore": floats,
            "producer": producer,
        }
        if algorithm in ("FP8", "NVFP4"):
            weights = {
                "dynamic": False,
                "num_bits": encoding.grid.bits,
                "type": "float",
                **grouping,
            }
            inputs = weights | {"dynamic": encoding.inputs == "dynamic"}
            group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
            config["config_groups"] = {"group_0": group}
        if kv_algorithm:
            config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        return config

    @classmethod
    def claims(cls, source: Source) -> bool:
        if quantization_of(source):
            return super().claims(source)
        return (source.folder / SIDE_FILE).exists()

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        weight_files = super().files(source)
        side_file = source.folder / SIDE_FILE
        if weight_files and side_file.exists():
            return [*weight_files, side_file]
        return weight_files

    @classmethod
    def read(cls, source: Source) -> Store:
        """Reads the folder, with the side file's settings in place of config.json's."""
        side_file = source.folder / SIDE_FILE
        if side_file.exists():
            quantization = read_json(side_file)["quantization"]
            source = replace(source, config=source.config | {"quantization_config": quantization})
        return super().read(source)

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not linear.has("weight_scale"):
            return None
        algorithm = quantization_of(source)["quant_algo"]
        is_static = linear.has("input_scale")
        encoding = _encoding(algorithm, is_static)
        if encoding is None:
            raise UserError(
                f"{source.folder} is already quantized as {algorithm}, which cannot be read. "
                "Use the float model."
            )
        rows, columns = linear.shape
        parts = {}
        if is_static:
            parts["input_scale"] = linear.scale("input_scale", 1)
        if encoding.grid == FP4:
            parts["codes"] = unpaired(linear.take("weight", (rows, columns // 2), ("uint8",)))
            scales = linear.take("weight_scale", (rows, columns // 16), ("float8_e4m3fn",))
            parts["scales"] = scales.to(torch.float32)
            parts["global_scale"] = linear.scale("weight_scale_2", 1)
        else:
            code_dtype = "int8" if encoding.grid == INT8 else "float8_e4m3fn"
            parts["codes"] = linear.take("weight", linear.shape, (code_dtype,))
            is_per_channel = encoding.block[0] > 0
            count = rows if is_per_channel else 1
            parts["scales"] = linear.scale("weight_scale", count).reshape(count, 1)
        return Quantized(encoding, parts)
