"""What vLLM and SGLang demand of a quantized folder, whatever its format."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.errors import UserError
from pipeline.ranks import Rank
from pipeline.store import Store
from stages.formats.format import encodings_of
from stages.formats.parallel import Sharding
from stages.models.model import model_of
from stages.models.spec import HEAD, MLP
from stages.numerics.grids import FP8
from stages.numerics.packing import per_word
from stages.numerics.quantized import fuse


def check_layers(store: Store) -> None:
    spec, encodings = model_of(store).spec, encodings_of(store)
    for members in spec.all_fused_sets:
        if members[0].expert in (None, 0):
            fuse([store[member.weight] for member in members], f"the layer that {members[0].name} belongs to")
    for encoding in {each for module, each in encodings.items() if module.expert is not None}:
        if (encoding.grid, encoding.inputs) == (FP8, "static") and encoding.block != (0, 0):
            raise UserError("With static activations, FP8 experts need one scale per tensor. Use quant.weights=tensor.")
    for layer in range(spec.layers) if spec.experts else ():
        if len({encodings.get(module) for module in spec.modules_of(layer) if module.role in MLP}) > 1:
            raise UserError(f"Engines run the experts of layer {layer} as one. Quantize all their projections alike.")


def misfit(store: Store, sharding: Sharding) -> str | None:
    spec, rank = model_of(store).spec, Rank(0, sharding.layout)
    for role, encoding in dict.fromkeys((module.role, each) for module, each in encodings_of(store).items()):
        share = sharding.share(spec, role, rank)
        if role == HEAD.role or share.length == share.total:
            continue
        side = ("outputs", "inputs")[share.axis]
        what = f"the {role} projection, whose {share.length} {side} per rank are no multiple of"
        if share.length % (size := encoding.block[share.axis] or 1):
            fitting = [group for group in (128, 64, 32) if share.length % group == 0 and spec.hidden % group == 0]
            advice = f" (quant.group_size={fitting[0]} fits)" if fitting and encoding.grid.kind == "int" else ""
            return f"{what} its groups of {size}{advice}"
        if encoding.grid.kind == "int" and not encoding.inputs and share.length % per_word(encoding.grid.bits):
            return f"{what} the {per_word(encoding.grid.bits)} values that fill whole words"
    return None


def cautions(store: Store) -> Iterator[str]:
    model, encodings = model_of(store), encodings_of(store)
    if any(encoding.negative for encoding in encodings.values()):
        yield "With negative scales, vLLM's opt-in Marlin path with INT8 activations computes garbage. Keep it off."
    unusual = [each.roles.split() for each in model.architecture.inside if each.transposed or each.experts]
    if any(module.role in roles for module in encodings for roles in unusual):
        yield (
            "This family's stacked experts or transposed layers are written as vLLM reads them. "
            "Do not load the result with transformers, which skips them and computes wrong results."
        )
