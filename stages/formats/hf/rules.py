"""What every engine demands of a quantized folder: fused layers alike, and whole groups on each rank."""

from __future__ import annotations

from pipeline.errors import UserError
from pipeline.store import Store
from stages.models.fusion import SPLIT_AXIS
from stages.models.model import encodings_of, model_of
from stages.models.sharding import Sharding, rank_shape
from stages.numerics.grids import FP8
from stages.numerics.packing import per_word
from stages.numerics.quantized import fuse


def check_layers(store: Store) -> None:
    table, encodings = model_of(store).table, encodings_of(store)
    for members in table.fused_sets:
        if members[0].expert in (None, 0):
            fuse([store[member.weight] for member in members], f"the layer that {members[0].name} belongs to")
    for encoding in {each for row, each in encodings.items() if row.kind == "expert"}:
        if (encoding.grid, encoding.inputs) == (FP8, "static") and encoding.block != (0, 0):
            raise UserError("With static activations, FP8 experts need one scale per tensor. Use quant.weights=tensor.")
    for layer, rows in table.by_layer.items():
        if len({encodings.get(row) for row in rows if row.kind == "expert"}) > 1:
            raise UserError(f"Engines run the experts of layer {layer} as one. Quantize all their projections alike.")


def misfit(store: Store, sharding: Sharding) -> str | None:
    sizes, layout = model_of(store).table.sizes, sharding.layout
    for row, encoding in encodings_of(store).items():
        if row.expert or (share := rank_shape(row, sizes, layout)) == row.shape:
            continue
        part, axis = row.part, SPLIT_AXIS[row.part]
        length = share[axis]
        what = f"the {part} projection, whose {length} {('outputs', 'inputs')[axis]} per rank are no multiple of"
        if length % (size := encoding.block[axis] or 1):
            fitting = [group for group in (128, 64, 32) if length % group == 0 and sizes.hidden % group == 0]
            advice = f" (quant.group_size={fitting[0]} fits)" if fitting and encoding.grid.kind == "int" else ""
            return f"{what} its groups of {size}{advice}"
        if encoding.grid.kind == "int" and not encoding.inputs and length % per_word(encoding.grid.bits):
            return f"{what} the {per_word(encoding.grid.bits)} values that fill whole words"
    return None
