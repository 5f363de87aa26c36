"""From the store's weights to a file's tensors, and back."""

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
    r"norm|ffn_gate_inp|ffn_gate_tid2eid|position_embd|token_types|ssm_conv1d|shortconv\.conv|per_layer_model_proj"
    r"|altup|laurel|indexer\.[kq]_proj|attn_rel_b|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)"
)


def is_matrix_named(name: str) -> bool:
    return name.endswith(".weight") and not _ALWAYS_FLOAT.search(name)


def is_matrix(tensor: TargetTensor) -> bool:
    """llama.cpp wants all others as float32."""
    return len(tensor.shape) > 1 and is_matrix_named(tensor.name)


def exact_type(weight: Quantized) -> BlockType | None:
    """The smallest that holds the same values. Zero points go into the codes, which takes one more bit."""
    encoding, grid = weight.encoding, weight.encoding.grid
    if isinstance(encoding, BlockType):
        return encoding if encoding.name else None
    if encoding.inputs or "g_idx" in weight.parts or encoding.block[0] != 1 or encoding.group % 32:
        return None
    if encoding.precision == "e8m0":
        return MXFP4_BLOCKS
    kinds = (
        BLOCK_TYPES[name]
        for name in ("Q4_0", "Q5_0", "Q8_0")
        if grid.kind == "int" and not weight.shape[1] % 32
    )
    return next(
        (kind for kind in kinds if kind.grid.bits >= grid.bits + (not grid.symmetric)), None
    )


def in_file(tensor: TargetTensor, store: Store) -> Entry:
    parts = tensor.parts(store)
    kinds = {exact_type(each) if isinstance(each, Quantized) else "float" for each in parts}
    if kinds == {"float"}:
        values = stack(parts) if tensor.is_stacked else parts[0]
        return values.reshape(*tensor.shape) if is_matrix(tensor) else values.to(torch.float32)
    if len(kinds) > 1:
        raise UserError(f"GGUF stores the experts in {tensor.name} as one. Quantize them alike.")
    if not (isinstance(kind := kinds.pop(), BlockType) and is_matrix(tensor)):
        raise UserError(
            f"export=gguf cannot hold {tensor.name} as it is quantized. Start from the float model."
        )
    rows = concat([_packed(kind, each, tensor) for each in parts if isinstance(each, Quantized)])
    return Blocks(kind.name, rows.reshape(*tensor.shape[:-1], rows.shape[1]))


def read_weights(
    layout: Sequence[TargetTensor], tensors: Tensors, dtype: torch.dtype | None
) -> dict[str, Entry]:
    """Floats keep the dtype that they are stored in, unless one is given."""
    weights = restored({tensor: _parts(tensor, tensors) for tensor in layout})
    return {
        name: entry if not dtype or isinstance(entry, Quantized) else finite(entry, name, dtype)
        for name, entry in weights.items()
    }


def _parts(tensor: TargetTensor, tensors: Tensors) -> list[Entry]:
    found = tensors.entries.get(tensor.name)
    if not isinstance(found, Blocks):
        # A file may lack leading axes of length one.
        is_alike = (
            found
            and math.prod(found.shape) == math.prod(tensor.shape)
            and found.shape[-1] == tensor.shape[-1]
        )
        whole = tensors.take(
            tensor.name, found.shape if found and is_alike else tensor.shape
        ).reshape(*tensor.shape)
        return tensor.floats_in(whole)
    if found.type not in TYPES:
        raise UserError(
            f"{tensors.source} has {tensor.name} as {found.type}, which quantkiln cannot read. "
            f"It reads floats and {listed(TYPES, 'and', limit=30)}."
        )
    tensors.take(
        tensor.name,
        found.shape if weight_shape(found) == tensor.shape else tensor.shape,
        ("uint8",),
    )
    return [
        fuse(
            [unpacked(TYPES[found.type], piece, tensor.name) for piece in tensor.pieces(part)],
            tensor.name,
        )
        for part in tensor.matrices_in(found.stored)
    ]


def _packed(kind: BlockType, weight: Quantized, tensor: TargetTensor) -> Entry:
    if weight.encoding != kind and kind != MXFP4_BLOCKS:
        weight = _as_type(kind, weight, tensor.name)
    return concat(
        [
            packed(kind, piece.parts)
            for piece in tensor.pieces(weight)
            if isinstance(piece, Quantized)
        ]
    )


def _as_type(kind: BlockType, weight: Quantized, name: str) -> Quantized:
    encoding: Encoding = weight.encoding
    shape, codes = kind.scale_shape(weight.shape), weight.parts["codes"]
    scales = scales_as(weight, torch.float16, name).map(
        lambda values: values.float().repeat_interleave(shape[1] // values.shape[1], 1),
        shape=shape,
        dtype=torch.float32,
    )
    if "zeros" in weight.parts:
        codes = codes.map(
            lambda each, zeros: each - spread(zeros, encoding.block, each.shape),
            weight.parts["zeros"],
        )
    return Quantized(kind, {"codes": codes, "scales": scales})


def expert_bytes(tensors: Mapping[str, Entry]) -> int:
    """Of a file's tensors that llama.cpp's --cpu-moe leaves in RAM."""
    return sum(
        entry.nbytes for name, entry in tensors.items() if re.search(r"\.ffn_\w+_(ch)?exps", name)
    )
