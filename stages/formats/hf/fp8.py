"""The folder with quant_method "fp8": a scale for each tensor, or for each block of 128 by 128."""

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
# The block that shares a scale, and how activations are scaled. (0, 0) is the whole tensor.
_FORMS = (((0, 0), "static"), ((0, 0), "dynamic"), ((128, 128), "dynamic"))


@dataclass(frozen=True)
class Fp8Folder(HuggingFace):
    act_scale: bool = False  # name input scales act_scale, as vLLM 0.4 wants, not input_scale

    name = method = "fp8"
    # It also holds an FP8 KV cache's scales, and quantized experts that lie in one tensor.
    extras = ("kv", "joined")

    def holds(self, encoding: Encoding) -> bool:
        return encoding.grid == FP8 and (encoding.block, encoding.inputs) in _FORMS

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        parts = weight.parts
        if weight.encoding.group:
            # Despite its name, weight_scale_inv multiplies the codes, as our scales do.
            return {"weight": parts["codes"], "weight_scale_inv": parts["scales"]}
        tensors = {"weight": parts["codes"], "weight_scale": parts["scales"].reshape()}
        if "input_scale" in parts:
            suffix = "act_scale" if self.act_scale else "input_scale"
            tensors[suffix] = parts["input_scale"].reshape()
        return tensors

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        encoding = next(linear.weight.encoding for linear in linears if linear.weight)
        if self.act_scale and encoding.inputs != "static":
            raise UserError(
                "export.act_scale renames static input scales. "
                "Leave it out, or use quant=fp8_static."
            )
        # To SGLang, a name such as "vision_tower" stands for all the modules below it.
        floats = float_names(linears) + outside_roots(model_of(store).table, linears)
        config: dict[str, Any] = {
            "quant_method": "fp8",
            "activation_scheme": encoding.inputs,
            "ignored_layers": floats,
        }
        if encoding.group:  # transformers reads this form, and has a key of its own for the list
            config["weight_block_size"] = list(encoding.block)
            config["modules_to_not_convert"] = floats
        return config

    @classmethod
    def entries(cls, source: Source) -> dict[str, Entry]:
        """Returns the files' tensors, with DeepSeek-V4's put in the usual terms.

        That model calls a weight's scales "scale", and has pairs of FP4 codes as int8.
        """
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
        scale_suffix = _first_present(linear, "weight_scale_inv", "weight_scale")
        if not scale_suffix:
            return None
        if linear.dtype("weight") == torch.uint8:  # pairs of FP4 codes
            rows, columns = linear.shape
            codes = unpaired(linear.take("weight", (rows, columns // 2), ("uint8",)))
            return Quantized(MXFP4, {"codes": codes, "scales": _block_scales(linear, MXFP4)})

        config = quantization_of(source)
        block = config.get("weight_block_size")
        if scale_suffix == "weight_scale_inv" and block:
            encoding = Encoding(FP8, (block[0], block[1]), "float32", "dynamic")
            parts = {"scales": _block_scales(linear, encoding)}
        else:
            is_static = config["activation_scheme"] == "static"
            encoding = Encoding(FP8, (0, 0), "float32", "static" if is_static else "dynamic")
            parts = {"scales": linear.scale(scale_suffix, 1).reshape(1, 1)}
            if is_static:
                suffix = _first_present(linear, "act_scale", "activation_scale") or "input_scale"
                parts["input_scale"] = linear.scale(suffix, 1)
        codes = linear.take("weight", linear.shape, E4M3)
        return Quantized(encoding, {"codes": codes, **parts})

    @classmethod
    def read(cls, source: Source) -> Store:
        store = super().read(source)
        config = quantization_of(source)
        # A float checkpoint can be marked as fp8, for vLLM to quantize as it loads. A checkpoint in
        # blocks is taken as it is, since DeepSeek-V4's has float layers that it does not list.
        if not source.dequantize and not config.get("weight_block_size"):
            _round_unlisted_layers(store, config)
        return store


def _round_unlisted_layers(store: Store, config: dict[str, Any]) -> None:
    """Quantizes the float layers that the config does not ignore, as vLLM does while loading.

    The files have no input scales for these layers, so their activations are scaled dynamically.
    """
    table = model_of(store).table
    ignored = set(config.get("ignored_layers") or ())
    ignored.update(config.get("modules_to_not_convert") or ())

    def is_ignored(name: str | None) -> bool:
        # vLLM wants the whole name. transformers also takes its beginning or its end.
        return any(f".{listed}." in f".{name}." for listed in ignored)

    name_in_file = {}
    for stored in table.stored:
        for info in stored.weights:
            name_in_file[info] = stored.name

    rounding = Rounding(Encoding(FP8, (0, 0), "float32", "dynamic"))
    for members in table.fused_sets:
        first = members[0]
        if isinstance(store[first.weight], Quantized):
            continue
        if is_ignored(name_in_file[first]) or is_ignored(first.module):
            continue
        names = [member.weight for member in members]
        weights = rounded([store[name] for name in names], rounding)
        store.update(zip(names, weights, strict=True))


def _first_present(linear: StoredLinear, *suffixes: str) -> str | None:
    return next((suffix for suffix in suffixes if linear.has(suffix)), None)


def _block_scales(linear: StoredLinear, encoding: Encoding) -> Entry:
    """Reads the scales of a layer's blocks, which are stored as floats or as exponents."""
    shape = encoding.scale_shape(linear.shape)
    if linear.dtype("weight_scale_inv") in (torch.uint8, torch.float8_e8m0fnu):
        return powers_of_two(linear.take("weight_scale_inv", shape, ("uint8", "float8_e8m0fnu")))
    return linear.scale("weight_scale_inv", *shape)
