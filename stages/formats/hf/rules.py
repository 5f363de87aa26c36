"""What every engine demands of a quantized folder: fused layers alike, and whole groups on each rank."""

from __future__ import annotations

from pipeline.errors import UserError
from pipeline.store import Store
from stages.models.fusion import SPLIT_AXIS
from stages.models.model import encodings_of, model_of
from stages.models.sharding import Sharding, rank_shape
from stages.numerics.packing import per_word
from stages.numerics.quantized import fuse


def check_layers(store: Store) -> None:
    table, encodings = model_of(store).table, encodings_of(store)
    for members in table.fused_sets:
        if members[0].expert in (None, 0):
            fuse(
                [store[member.weight] for member in members],
                f"the layer that {members[0].name} belongs to",
            )
    for layer, infos in table.by_layer.items():
        if len({encodings.get(info) for info in infos if info.kind == "expert"}) > 1:
            raise UserError(
                f"Engines run the experts of layer {layer} as one. Quantize all their projections alike."
            )


def misfit(store: Store, sharding: Sharding) -> str | None:
    sizes, layout = model_of(store).table.sizes, sharding.layout
    for info, encoding in encodings_of(store).items():
        if info.expert or (share := rank_shape(info, sizes, layout)) == info.shape:
            continue
        part, axis = info.part, SPLIT_AXIS[info.part]
        length = share[axis]
        what = f"the {part} projection, whose {length} {('outputs', 'inputs')[axis]} per rank are no multiple of"
        if length % (size := encoding.block[axis] or 1):
            fitting = [
                group
                for group in (128, 64, 32)
                if length % group == 0 and sizes.hidden % group == 0
            ]
            advice = (
                f" (quant.group_size={fitting[0]} fits)"
                if fitting and encoding.grid.kind == "int"
                else ""
            )
            return f"{what} its groups of {size}{advice}"
        if (
            encoding.grid.kind == "int"
            and not encoding.inputs
            and length % per_word(encoding.grid.bits)
        ):
            return f"{what} the {per_word(encoding.grid.bits)} values that fill whole words"
    return None
