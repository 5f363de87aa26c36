"""From the store's weights to an MLX folder's tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.entry import Entry, concat, full, stack
from pipeline.errors import UserError
from pipeline.lazy import torch
from stages.formats.mlx.layout import module_of
from stages.formats.scales import exponents_of, powers_of_two, scales_as
from stages.numerics.block_types import BlockType
from stages.numerics.grids import FP4, MXFP4, Encoding, Grid
from stages.numerics.packing import pack_words, unpack_words, unsigned
from stages.numerics.quantized import Quantized
from stages.sources.weights import Tensors, finite
from stages.targets.layout import TargetTensor, restored

BITS, GROUPS = (2, 3, 4, 5, 6, 8), (128, 64, 32)
FP4_MODES = {
    "mxfp4": MXFP4,
    "nvfp4": Encoding(FP4, (1, 16), "e4m3", has_global_scale=False),
}


def affine(bits: int, group: int) -> BlockType:
    """Unsigned codes, with a scale and an offset for each group that are floats of the model's dtype."""
    return BlockType(Grid("unsigned", bits), (1, group))


def settings_of(weight: Quantized) -> dict[str, Any] | None:
    """As config.json has them. None if MLX cannot hold the same values."""
    encoding, grid, length = (
        weight.encoding,
        weight.encoding.grid,
        weight.encoding.group or weight.shape[1],
    )
    if mode := next((name for name, each in FP4_MODES.items() if each == encoding), None):
        return {"group_size": length, "bits": 4, "mode": mode}
    is_affine = (
        grid.is_uniform and grid.bits in BITS and encoding.block[0] == 1 and not encoding.inputs
    )
    if not is_affine or weight.parts.keys() - {"codes", "scales", "offsets"} or length % GROUPS[-1]:
        return None
    return {
        "group_size": next(group for group in GROUPS if not length % group),
        "bits": grid.bits,
        "mode": "affine",
    }


def in_folder(
    tensor: TargetTensor, store: Mapping[str, Entry], dtype: torch.dtype
) -> tuple[dict[str, Entry], dict[str, Any] | None]:
    """Its tensors by name, and their settings if they are quantized."""
    parts = tensor.parts(store)
    weights = [each for each in parts if isinstance(each, Quantized)]
    if not weights:  # in a wider dtype, it would widen all that is computed after it
        values = (stack(parts) if tensor.is_stacked else parts[0]).reshape(*tensor.shape)
        return {tensor.name: values.to(dtype) if tensor.transforms else values}, None
    if len(weights) < len(parts) or len({each.encoding for each in weights}) > 1:
        raise UserError(f"mlx-lm stores the experts in {tensor.name} as one. Quantize them alike.")
    if not (settings := settings_of(weights[0])):
        raise UserError(
            f"export=mlx cannot hold {tensor.name} as it is quantized. Start from the float model."
        )
    pieces = [
        piece for each in weights for piece in tensor.pieces(each) if isinstance(piece, Quantized)
    ]
    packed = [_packed(piece, settings, dtype, tensor.name) for piece in pieces]
    joined = {suffix: concat([each[suffix] for each in packed]) for suffix in packed[0]}
    return {
        f"{module_of(tensor)}.{suffix}": rows.reshape(*tensor.shape[:-1], rows.shape[1])
        for suffix, rows in joined.items()
    }, settings


def _packed(
    weight: Quantized, settings: Mapping[str, Any], dtype: torch.dtype, name: str
) -> dict[str, Entry]:
    grid, parts, (rows, columns) = weight.encoding.grid, weight.parts, weight.shape

    def words(codes: torch.Tensor) -> torch.Tensor:
        values = unsigned(codes, grid.bits) if grid.kind == "int" else codes.view(torch.uint8)
        return pack_words(values, grid.bits).contiguous().view(torch.uint32)

    packed = {
        "weight": parts["codes"].map(
            words, shape=(rows, columns * grid.bits // 32), dtype=torch.uint32
        )
    }
    if settings["mode"] == "mxfp4":
        return packed | {"scales": exponents_of(parts["scales"])}
    if settings["mode"] == "nvfp4":
        scales = parts["scales"].map(
            lambda each: each.to(torch.float8_e4m3fn).view(torch.uint8), dtype=torch.uint8
        )
        return packed | {"scales": scales}
    offsets = parts.get("offsets") or parts["scales"].map(lambda each: each * grid.low)
    shape = rows, columns // settings["group_size"]
    for suffix, values in (("scales", parts["scales"]), ("biases", offsets)):
        exact = scales_as(Quantized(weight.encoding, parts | {"scales": values}), dtype, name)
        packed[suffix] = exact.map(
            lambda each: each.repeat_interleave(shape[1] // each.shape[1], 1), shape=shape
        )
    return packed


def read_weights(
    layout: Sequence[TargetTensor],
    tensors: Tensors,
    quantization: Mapping[str, Any],
    dtype: torch.dtype | None,
) -> dict[str, Entry]:
    """`quantization` has each module's settings. Floats keep the dtype that they are stored in, unless one is given."""
    found = {}
    for tensor in layout:
        if f"{module_of(tensor)}.scales" in tensors:
            found[tensor] = _unpacked(tensor, tensors, quantization.get(module_of(tensor)))
        else:
            found[tensor] = tensor.floats_in(tensors.take(tensor.name, tensor.shape))
    return {
        name: entry if not dtype or isinstance(entry, Quantized) else finite(entry, name, dtype)
        for name, entry in restored(found).items()
    }


def _unpacked(tensor: TargetTensor, tensors: Tensors, declared: Any) -> list[Entry]:
    """As in mlx-lm, the shapes tell the encoding."""
    module, (*leading, columns) = module_of(tensor), tensor.shape
    words, scales = tensors.entries[tensor.name].shape[-1], tensors.entries[f"{module}.scales"]
    bits, group, is_affine = (
        32 * words // columns,
        columns // scales.shape[-1],
        scales.dtype != torch.uint8,
    )
    fp4 = next((each for each in FP4_MODES.values() if (each.group, 4) == (group, bits)), None)
    if not (encoding := affine(bits, group) if is_affine and 1 <= bits <= 8 else fp4):
        raise UserError(
            f"{tensors.source} has {module} in {bits} bits, in a mode that quantkiln cannot read. "
            "It reads affine, mxfp4 and nvfp4."
        )
    if declared is False or (
        declared
        and (declared.get("bits", bits), declared.get("group_size", group)) != (bits, group)
    ):
        raise UserError(
            f"{module} in {tensors.source} is not packed as its config says. Restore its config.json."
        )
    stored = {"codes": tensors.take(tensor.name, (*leading, columns * bits // 32), ("uint32",))}
    for part, suffix in {
        "scales": "scales",
        **({"offsets": "biases"} if is_affine else {}),
    }.items():
        kinds = {} if is_affine else {"dtypes": ("uint8",)}
        stored[part] = tensors.take(f"{module}.{suffix}", (*leading, columns // group), **kinds)
    count = len(tensor.groups)
    outer = full([count], 1, torch.float32)
    if encoding.precision == "e4m3" and (name := f"{module}.global_scale") in tensors:
        encoding = replace(encoding, has_global_scale=True)
        outer = tensors.take(name, (count,)).map(lambda peak: peak / (448 * 6))
    weights: list[Entry] = []
    for index, matrices in enumerate(zip(*map(tensor.matrices_in, stored.values()), strict=True)):
        shared = {"global_scale": outer.narrow(0, index, 1)} if encoding.precision == "e4m3" else {}
        parts = dict(zip(stored, matrices, strict=True))
        weights.append(Quantized(encoding, _decoded(parts, tensor, encoding) | shared))
    return weights


def _decoded(
    stored: Mapping[str, Entry], tensor: TargetTensor, encoding: Encoding
) -> dict[str, Entry]:
    grid, columns, scales = encoding.grid, tensor.shape[-1], stored["scales"]

    def codes(value: torch.Tensor) -> torch.Tensor:
        return unpack_words(value.view(torch.int32), grid.bits, columns).view(grid.code_dtype)

    if encoding.precision == "e8m0":
        scales = powers_of_two(scales)
    elif encoding.precision == "e4m3":
        scales = scales.map(
            lambda value: value.view(torch.float8_e4m3fn).float(), dtype=torch.float32
        )
    floats = {"scales": scales, **({"offsets": stored["offsets"]} if "offsets" in stored else {})}
    pieces = tensor.pieces(stored["codes"])
    return {
        "codes": concat(
            [
                each.map(codes, shape=(each.shape[0], columns), dtype=grid.code_dtype)
                for each in pieces
            ]
        ),
        **{part: finite(each, tensor.name, torch.float32) for part, each in floats.items()},
    }
