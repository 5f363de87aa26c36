"""From the store's weights to an MLX folder's tensors, and back.

A quantized module has its codes packed into uint32 words as `weight`, and its `scales`. In the
affine mode it has `biases` too, which are our offsets: a weight is scale * code + bias. A
`TargetTensor` has one matrix, or one for each expert. Its *pieces* are the blocks of rows in which
an embedding or a head is handled, to bound memory.
"""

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

BITS = (2, 3, 4, 5, 6, 8)
GROUPS = (128, 64, 32)  # the largest first
_WORD_BITS = 32  # codes are packed into uint32
_NVFP4_RANGE = 448 * 6  # the largest scale in E4M3, times the largest code in FP4
FP4_MODES = {
    "mxfp4": MXFP4,
    "nvfp4": Encoding(FP4, (1, 16), "e4m3", has_global_scale=False),
}


def affine(bits: int, group: int) -> BlockType:
    """Unsigned codes, with a scale and an offset in the model's dtype for each group."""
    return BlockType(Grid("unsigned", bits), (1, group))


def settings_of(weight: Quantized) -> dict[str, Any] | None:
    """A weight's settings as config.json has them, or None if MLX cannot hold the same values."""
    encoding = weight.encoding
    grid = encoding.grid
    length = encoding.group or weight.shape[1]  # how many weights of a row share a scale
    for mode, fp4 in FP4_MODES.items():
        if fp4 == encoding:
            return {"group_size": length, "bits": 4, "mode": mode}
    is_affine = grid.is_uniform and grid.bits in BITS and encoding.block[0] == 1
    has_other_parts = weight.parts.keys() - {"codes", "scales", "offsets"}
    if not is_affine or encoding.inputs or has_other_parts:
        return None
    for group in GROUPS:
        if length % group == 0:
            return {"group_size": group, "bits": grid.bits, "mode": "affine"}
    return None


def in_folder(
    tensor: TargetTensor, store: Mapping[str, Entry], dtype: torch.dtype
) -> tuple[dict[str, Entry], dict[str, Any] | None]:
    """The entries that a folder stores for a tensor, and their settings if they are quantized."""
    parts = tensor.parts(store)
    weights = [part for part in parts if isinstance(part, Quantized)]
    if not weights:
        values = stack(parts) if tensor.is_stacked else parts[0]
        values = values.reshape(*tensor.shape)
        # A transform may give float32, with which MLX would widen all that is computed after it.
        if tensor.transforms:
            values = values.to(dtype)
        return {tensor.name: values}, None
    encodings = {weight.encoding for weight in weights}
    if len(weights) < len(parts) or len(encodings) > 1:
        raise UserError(f"mlx-lm stores the experts in {tensor.name} as one. Quantize them alike.")
    settings = settings_of(weights[0])
    if not settings:
        raise UserError(
            f"export=mlx cannot hold {tensor.name} as it is quantized. Start from the float model."
        )
    pieces = []
    for weight in weights:
        pieces += [piece for piece in tensor.pieces(weight) if isinstance(piece, Quantized)]
    packed = [_packed(piece, settings, dtype, tensor.name) for piece in pieces]
    entries = {}
    for suffix in packed[0]:
        rows = concat([piece[suffix] for piece in packed])
        entries[f"{module_of(tensor)}.{suffix}"] = rows.reshape(*tensor.shape[:-1], rows.shape[1])
    return entries, settings


def _packed(
    weight: Quantized, settings: Mapping[str, Any], dtype: torch.dtype, name: str
) -> dict[str, Entry]:
    """One matrix as MLX stores it, by suffix: "weight", "scales" and, if affine, "biases"."""
    grid = weight.encoding.grid
    rows, columns = weight.shape
    scales = weight.parts["scales"]

    def as_words(codes: torch.Tensor) -> torch.Tensor:
        values = unsigned(codes, grid.bits) if grid.kind == "int" else codes.view(torch.uint8)
        return pack_words(values, grid.bits).contiguous().view(torch.uint32)

    def as_e4m3_bytes(values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.float8_e4m3fn).view(torch.uint8)

    words_shape = (rows, columns * grid.bits // _WORD_BITS)
    words = weight.parts["codes"].map(as_words, shape=words_shape, dtype=torch.uint32)
    if settings["mode"] == "mxfp4":
        return {"weight": words, "scales": exponents_of(scales)}
    if settings["mode"] == "nvfp4":
        return {"weight": words, "scales": scales.map(as_e4m3_bytes, dtype=torch.uint8)}

    groups = columns // settings["group_size"]

    def for_each_group(values: Entry) -> Entry:
        """Casts scales or offsets exactly, and repeats them where MLX's groups are smaller."""
        # `scales_as` checks the part named "scales", so offsets go in under that name too.
        as_scales = Quantized(weight.encoding, weight.parts | {"scales": values})
        return scales_as(as_scales, dtype, name).map(
            lambda exact: exact.repeat_interleave(groups // exact.shape[1], 1), shape=(rows, groups)
        )

    # Signed codes are stored from zero up, so the lowest one's value is their offset.
    offsets = weight.parts.get("offsets") or scales.map(lambda values: values * grid.low)
    return {"weight": words, "scales": for_each_group(scales), "biases": for_each_group(offsets)}


def read_weights(
    layout: Sequence[TargetTensor],
    tensors: Tensors,
    quantization: Mapping[str, Any],
    dtype: torch.dtype | None,
) -> dict[str, Entry]:
    """Turns a folder's tensors back into the store's weights.

    `quantization` is the config's section of that name. Encodings are told from the tensors, and
    checked against a module's entry there. Floats keep their stored dtype, unless one is given.
    """
    parts = {}
    for tensor in layout:
        module = module_of(tensor)
        if f"{module}.scales" in tensors:
            parts[tensor] = _unpacked(tensor, tensors, quantization.get(module))
        else:
            parts[tensor] = tensor.floats_in(tensors.take(tensor.name, tensor.shape))
    weights = {}
    for name, entry in restored(parts).items():
        if dtype and not isinstance(entry, Quantized):
            entry = finite(entry, name, dtype)
        weights[name] = entry
    return weights


def _unpacked(tensor: TargetTensor, tensors: Tensors, declared: Any) -> list[Entry]:
    """The quantized matrices in a tensor. `declared` is what the config says of its module."""
    module = module_of(tensor)
    encoding = _encoding_of(tensor, tensors)
    if _contradicts(declared, encoding):
        raise UserError(
            f"{module} in {tensors.source} is not packed as its config says. "
            "Restore its config.json."
        )

    *leading, columns = tensor.shape
    words_shape = (*leading, columns * encoding.grid.bits // _WORD_BITS)
    scales_shape = (*leading, columns // encoding.group)
    stored = {"codes": tensors.take(tensor.name, words_shape, ("uint32",))}
    if encoding in FP4_MODES.values():
        stored["scales"] = tensors.take(f"{module}.scales", scales_shape, ("uint8",))
    else:
        stored["scales"] = tensors.take(f"{module}.scales", scales_shape)
        stored["offsets"] = tensors.take(f"{module}.biases", scales_shape)

    # NVFP4's global scale is 1, unless the module has a `global_scale`. That holds each matrix's
    # largest magnitude, where a `Quantized` has the factor that multiplies its blocks' scales.
    is_nvfp4 = encoding.precision == "e4m3"
    count = len(tensor.groups)
    global_scales = full([count], 1, torch.float32)
    if is_nvfp4 and f"{module}.global_scale" in tensors:
        encoding = replace(encoding, has_global_scale=True)
        peaks = tensors.take(f"{module}.global_scale", (count,))
        global_scales = peaks.map(lambda peak: peak / _NVFP4_RANGE)

    matrices_by_part = [tensor.matrices_in(entry) for entry in stored.values()]
    weights: list[Entry] = []
    for index, matrices in enumerate(zip(*matrices_by_part, strict=True)):
        parts = _decoded(dict(zip(stored, matrices, strict=True)), tensor, encoding)
        if is_nvfp4:
            parts["global_scale"] = global_scales.narrow(0, index, 1)
        weights.append(Quantized(encoding, parts))
    return weights


def _encoding_of(tensor: TargetTensor, tensors: Tensors) -> Encoding:
    """Tells a stored tensor's encoding from its shapes and its scales' dtype, as mlx-lm does."""
    module = module_of(tensor)
    columns = tensor.shape[-1]
    words = tensors.entries[tensor.name].shape[-1]
    scales = tensors.entries[f"{module}.scales"]
    bits = _WORD_BITS * words // columns
    group = columns // scales.shape[-1]
    if scales.dtype != torch.uint8 and 1 <= bits <= 8:
        return affine(bits, group)
    for fp4 in FP4_MODES.values():
        if bits == 4 and group == fp4.group:
            return fp4
    raise UserError(
        f"{tensors.source} has {module} in {bits} bits, in a mode that quantkiln cannot read. "
        "It reads affine, mxfp4 and nvfp4."
    )


def _contradicts(declared: Any, encoding: Encoding) -> bool:
    """Whether a module's entry in the config says otherwise than its tensors do."""
    if declared is False:  # the config calls it float
        return True
    if not declared:
        return False
    bits = declared.get("bits", encoding.grid.bits)
    group = declared.get("group_size", encoding.group)
    return bool(bits != encoding.grid.bits or group != encoding.group)


def _decoded(
    stored: Mapping[str, Entry], tensor: TargetTensor, encoding: Encoding
) -> dict[str, Entry]:
    """The parts of a `Quantized`, from one matrix's words, scales and offsets as stored."""
    grid = encoding.grid
    columns = tensor.shape[-1]

    def as_codes(words: torch.Tensor) -> torch.Tensor:
        return unpack_words(words.view(torch.int32), grid.bits, columns).view(grid.code_dtype)

    scales = stored["scales"]
    if encoding.precision == "e8m0":
        scales = powers_of_two(scales)
    elif encoding.precision == "e4m3":
        scales = scales.map(
            lambda value: value.view(torch.float8_e4m3fn).float(), dtype=torch.float32
        )
    codes = [
        words.map(as_codes, shape=(words.shape[0], columns), dtype=grid.code_dtype)
        for words in tensor.pieces(stored["codes"])
    ]
    parts = {"codes": concat(codes), "scales": finite(scales, tensor.name, torch.float32)}
    if "offsets" in stored:
        parts["offsets"] = finite(stored["offsets"], tensor.name, torch.float32)
    return parts
