"""From the store's weights to a file's tensors, and back.

A `TargetTensor` describes one tensor of the file. Its *parts* here are its matrices: one, or one
for each expert if it stacks them. Its *pieces* are the blocks of rows in which an embedding or a
head is handled, to bound memory.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from pipeline.entry import Entry, concat, stack
from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.gguf.blocks import MXFP4_BLOCKS, TYPES, packed, unpacked
from stages.formats.gguf.container import Blocks, weight_shape
from stages.formats.scales import scales_as
from stages.numerics.block_types import BLOCK_TYPES, BlockType
from stages.numerics.grids import Encoding, spread
from stages.numerics.quantized import Quantized, fuse
from stages.sources.weights import Tensors, finite
from stages.targets.layout import TargetTensor, restored

# Parts of the names of the tensors that llama.cpp takes only as floats.
_ALWAYS_FLOAT = re.compile(
    r"norm|ffn_gate_inp|ffn_gate_tid2eid|position_embd|token_types|ssm_conv1d|shortconv\.conv"
    r"|per_layer_model_proj|altup|laurel|indexer\.[kq]_proj|attn_rel_b"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)"
)
_PLAIN_TYPES = ("Q4_0", "Q5_0", "Q8_0")  # signed integers and a scale, the smallest first
_PLAIN_BLOCK = 32  # weights


def is_matrix_named(name: str) -> bool:
    """Whether llama.cpp takes a tensor of this name quantized."""
    return name.endswith(".weight") and not _ALWAYS_FLOAT.search(name)


def is_matrix(tensor: TargetTensor) -> bool:
    """Whether a tensor can be quantized. llama.cpp wants all others as float32."""
    return len(tensor.shape) > 1 and is_matrix_named(tensor.name)


def exact_type(weight: Quantized) -> BlockType | None:
    """The smallest block type that holds a weight's very values, or None if none does."""
    encoding = weight.encoding
    grid = encoding.grid
    if isinstance(encoding, BlockType):
        return encoding if encoding.name else None  # MLX's affine encodings have no name
    if encoding.inputs or "g_idx" in weight.parts:
        return None
    # A group of 0 means one scale for a whole row. That passes, since each block can repeat it.
    if encoding.block[0] != 1 or encoding.group % _PLAIN_BLOCK:
        return None
    if encoding.precision == "e8m0":
        return MXFP4_BLOCKS
    if grid.kind != "int" or weight.shape[1] % _PLAIN_BLOCK:
        return None
    # Zero points go into the codes, which takes one more bit.
    bits = grid.bits if grid.symmetric else grid.bits + 1
    for name in _PLAIN_TYPES:
        if BLOCK_TYPES[name].grid.bits >= bits:
            return BLOCK_TYPES[name]
    return None


def in_file(tensor: TargetTensor, store: Store) -> Entry:
    """What a file stores for a tensor: floats, or `Blocks` if its weights are quantized."""
    parts = tensor.parts(store)
    weights = [part for part in parts if isinstance(part, Quantized)]
    if not weights:
        values = stack(parts) if tensor.is_stacked else parts[0]
        if is_matrix(tensor):
            return values.reshape(*tensor.shape)
        return values.to(torch.float32)
    kinds = {exact_type(weight) for weight in weights}
    if len(weights) < len(parts) or len(kinds) > 1:
        raise UserError(f"GGUF stores the experts in {tensor.name} as one. Quantize them alike.")
    kind = kinds.pop()
    if kind is None or not is_matrix(tensor):
        raise UserError(
            f"export=gguf cannot hold {tensor.name} as it is quantized. Start from the float model."
        )
    rows = concat([_packed(kind, weight, tensor) for weight in weights])
    return Blocks(kind.name, rows.reshape(*tensor.shape[:-1], rows.shape[1]))


def read_weights(
    layout: Sequence[TargetTensor], tensors: Tensors, dtype: torch.dtype | None
) -> dict[str, Entry]:
    """Turns a file's tensors back into the store's weights.

    Floats keep the dtype that they are stored in, unless one is given.
    """
    parts = {tensor: _parts(tensor, tensors) for tensor in layout}
    weights = {}
    for name, entry in restored(parts).items():
        if dtype and not isinstance(entry, Quantized):
            entry = finite(entry, name, dtype)
        weights[name] = entry
    return weights


def _parts(tensor: TargetTensor, tensors: Tensors) -> list[Entry]:
    """Takes a tensor from the file, as one entry or one for each expert."""
    stored = tensors.entries.get(tensor.name)
    if isinstance(stored, Blocks):
        return _quantized_parts(tensor, stored, tensors)
    shape = tensor.shape
    # A file may lack leading axes of length one.
    if stored and math.prod(stored.shape) == math.prod(shape) and stored.shape[-1] == shape[-1]:
        shape = stored.shape
    whole = tensors.take(tensor.name, shape).reshape(*tensor.shape)
    return tensor.floats_in(whole)


def _quantized_parts(tensor: TargetTensor, blocks: Blocks, tensors: Tensors) -> list[Entry]:
    if blocks.type not in TYPES:
        raise UserError(
            f"{tensors.source} has {tensor.name} as {blocks.type}, which quantkiln cannot read. "
            f"It reads floats and {listed(TYPES, 'and', limit=30)}."
        )
    # `take` is called to mark the tensor as read, and to refuse a wrong shape. But the shape of
    # `Blocks` counts bytes, and the tensor's counts weights. So they are compared here, and `take`
    # gets the blocks' own shape to pass, or the wanted one to raise an error that names it.
    is_right = weight_shape(blocks) == tensor.shape
    tensors.take(tensor.name, blocks.shape if is_right else tensor.shape, ("uint8",))
    kind = TYPES[blocks.type]
    parts: list[Entry] = []
    for matrix in tensor.matrices_in(blocks.stored):
        pieces = [unpacked(kind, piece, tensor.name) for piece in tensor.pieces(matrix)]
        parts.append(fuse(pieces, tensor.name))
    return parts


def _packed(kind: BlockType, weight: Quantized, tensor: TargetTensor) -> Entry:
    """The blocks of one of a tensor's matrices: uint8 [rows, bytes of a row]."""
    if weight.encoding != kind and kind != MXFP4_BLOCKS:
        weight = _as_type(kind, weight, tensor.name)
    # Every piece of a `Quantized` is one too. The test only narrows the type.
    pieces = [piece for piece in tensor.pieces(weight) if isinstance(piece, Quantized)]
    return concat([packed(kind, piece.parts) for piece in pieces])


def _as_type(kind: BlockType, weight: Quantized, name: str) -> Quantized:
    """Restates a weight on an integer grid in a plain block type, with the same values."""
    encoding: Encoding = weight.encoding
    shape = kind.scale_shape(weight.shape)

    def for_each_block(scales: torch.Tensor) -> torch.Tensor:
        return scales.float().repeat_interleave(shape[1] // scales.shape[1], 1)

    def less_zero_points(codes: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
        return codes - spread(zeros, encoding.block, codes.shape)

    exact = scales_as(weight, torch.float16, name)
    scales = exact.map(for_each_block, shape=shape, dtype=torch.float32)
    codes = weight.parts["codes"]
    if "zeros" in weight.parts:
        codes = codes.map(less_zero_points, weight.parts["zeros"])
    return Quantized(kind, {"codes": codes, "scales": scales})


def expert_bytes(tensors: Mapping[str, Entry]) -> int:
    """The size of those of a file's tensors that llama.cpp's --cpu-moe leaves in RAM."""
    experts = [name for name in tensors if re.search(r"\.ffn_\w+_(ch)?exps", name)]
    return sum(tensors[name].nbytes for name in experts)
