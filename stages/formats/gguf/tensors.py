"""From the store's weights to a file's tensors, and back."""

from __future__ import annotations

from pipeline.entry import Entry, concat, stack
from pipeline.errors import UserError, listed
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.gguf.blocks import packed, unpacked
from stages.formats.scales import scales_as
from stages.models.gguf_families import can_be_quantized, gguf_family, role_of
from stages.models.model import Model, model_of
from stages.models.table import StoredTensor
from stages.numerics.block_types import BLOCK_TYPES, BlockType
from stages.numerics.grids import Encoding, spread
from stages.numerics.quantized import Quantized, fuse
from stages.sources.gguf_file import Blocks, weight_shape
from stages.sources.weights import Tensors, finite, in_row_blocks


def exact_type(weight: Quantized) -> BlockType | None:
    """The smallest that holds the same values. Zero points go into the codes, which takes one more bit."""
    encoding, grid = weight.encoding, weight.encoding.grid
    if isinstance(encoding, BlockType):
        return encoding
    has_whole_blocks = encoding.block[0] == 1 and not encoding.group % 32 and not weight.shape[1] % 32
    if grid.kind != "int" or encoding.inputs or "g_idx" in weight.parts or not has_whole_blocks:
        return None
    kinds = (BLOCK_TYPES[name] for name in ("Q4_0", "Q5_0", "Q8_0"))
    return next((kind for kind in kinds if kind.grid.bits >= grid.bits + (not grid.symmetric)), None)


def stored_tensor(stored: StoredTensor, store: Store) -> Entry:
    model, matrices = model_of(store), stored.fused(store)
    if not can_be_quantized(stored):
        if isinstance(matrices[0], Quantized):
            raise UserError(f"export=gguf cannot hold a quantized {stored.tensor}. Start from the float model.")
        values = _paired(stored, model, matrices[0].to(torch.float32))
        return values.map(lambda value: value + 1) if _adds_one(stored, model) else values
    kinds = {exact_type(each) if isinstance(each, Quantized) else None for each in matrices}
    if len(kinds) > 1:
        raise UserError(f"GGUF stores the experts in {stored.tensor} as one. Quantize them alike.")
    if not (kind := kinds.pop()):
        return stored.joined([_paired(stored, model, matrix) for matrix in matrices])
    rows = [_paired(stored, model, _packed(kind, each, stored)) for each in matrices if isinstance(each, Quantized)]
    return Blocks(kind.name, stack(rows) if stored.experts else rows[0])


def read_tensor(stored: StoredTensor, tensors: Tensors, model: Model, dtype: torch.dtype | None) -> dict[str, Entry]:
    """Its weights. Floats keep the dtype that they are stored in, unless one is given."""
    found = tensors.entries.get(stored.tensor)
    if not isinstance(found, Blocks):
        in_file = tensors.take(stored.tensor, stored.shape)
        matrices = [_paired(stored, model, matrix, back=True) for matrix in stored.matrices(in_file)]
        if _adds_one(stored, model):
            matrices = [matrix.map(lambda value: value - 1) for matrix in matrices]
        matrices = [concat(_pieces(stored, matrix)) for matrix in matrices]
        return stored.cut([finite(matrix, stored.tensor, dtype or in_file.dtype) for matrix in matrices])
    if found.type not in BLOCK_TYPES:
        raise UserError(
            f"{tensors.source} has {stored.tensor} as {found.type}, which quantkiln cannot read. "
            f"It reads floats and {listed(BLOCK_TYPES, 'and', limit=20)}."
        )
    tensors.take(stored.tensor, found.shape if weight_shape(found) == stored.shape else stored.shape, ("uint8",))
    rows = [_paired(stored, model, matrix, back=True) for matrix in stored.matrices(found.stored)]
    kind = BLOCK_TYPES[found.type]
    return stored.cut(
        [fuse([unpacked(kind, piece, stored.tensor) for piece in _pieces(stored, each)], stored.name) for each in rows]
    )


def _pieces(stored: StoredTensor, matrix: Entry) -> list[Entry]:
    """A table is larger than a layer."""
    return in_row_blocks(matrix) if stored.first.layer is None and len(matrix.shape) == 2 else [matrix]


def _packed(kind: BlockType, weight: Quantized, stored: StoredTensor) -> Entry:
    if weight.encoding != kind:
        weight = _as_type(kind, weight, stored.name)
    return concat([packed(kind, piece.parts) for piece in _pieces(stored, weight) if isinstance(piece, Quantized)])


def _as_type(kind: BlockType, weight: Quantized, name: str) -> Quantized:
    encoding: Encoding = weight.encoding
    shape, codes = kind.scale_shape(weight.shape), weight.parts["codes"]
    scales = scales_as(weight, torch.float16, name).map(
        lambda values: values.float().repeat_interleave(shape[1] // values.shape[1], 1),
        shape=shape,
        dtype=torch.float32,
    )
    if "zeros" in weight.parts:
        codes = codes.map(lambda each, zeros: each - spread(zeros, encoding.block, each.shape), weight.parts["zeros"])
    return Quantized(kind, {"codes": codes, "scales": scales})


def _adds_one(stored: StoredTensor, model: Model) -> bool:
    return gguf_family(model).norms_add_one and role_of(stored).endswith("norm")


def _paired(stored: StoredTensor, model: Model, rows: Entry, back: bool = False) -> Entry:
    """Puts the two rows that RoPE turns together side by side. Whole rows move, so they may be packed already."""
    heads = {"attn_q": model.table.sizes.heads, "attn_k": model.table.sizes.kv_heads}.get(role_of(stored))
    if not (heads and gguf_family(model).pairs_adjacent):
        return rows
    split = (heads, -1, 2) if back else (heads, 2, -1)
    return rows.map(lambda value: value.unflatten(0, split).transpose(1, 2).flatten(0, 2))
