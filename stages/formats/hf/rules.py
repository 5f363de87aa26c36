"""What vLLM and SGLang demand of a quantized folder, whatever its format."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.errors import UserError
from pipeline.store import Store
from stages.models.fusion import SPLIT_AXIS
from stages.models.model import encodings_of, model_of
from stages.models.sharding import Sharding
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
    kinds = dict.fromkeys((row.part, row.kind, row.shape, each) for row, each in encodings_of(store).items())
    for part, kind, shape, encoding in kinds:
        ranks = (
            layout.moe_tp if kind == "expert" else min(layout.tp, sizes.kv_heads) if part in ("k", "v") else layout.tp
        )
        if ranks == 1 or (axis := SPLIT_AXIS.get(part)) is None:
            continue
        length = -(-shape[axis] // ranks)
        what = f"the {part} projection, whose {length} {('outputs', 'inputs')[axis]} per rank are no multiple of"
        if length % (size := encoding.block[axis] or 1):
            fitting = [group for group in (128, 64, 32) if length % group == 0 and sizes.hidden % group == 0]
            advice = f" (quant.group_size={fitting[0]} fits)" if fitting and encoding.grid.kind == "int" else ""
            return f"{what} its groups of {size}{advice}"
        if encoding.grid.kind == "int" and not encoding.inputs and length % per_word(encoding.grid.bits):
            return f"{what} the {per_word(encoding.grid.bits)} values that fill whole words"
    return None


def cautions(store: Store) -> Iterator[str]:
    table, encodings = model_of(store).table, encodings_of(store)
    if any(encoding.negative for encoding in encodings.values()):
        yield "With negative scales, vLLM's opt-in Marlin path with INT8 activations computes garbage. Keep it off."
    if any(place.first in encodings for place in table.places if place.transposed or place.experts):
        yield (
            "This family's stacked experts or transposed layers are written as vLLM reads them. "
            "Do not load the result with transformers, which skips them and computes wrong results."
        )
