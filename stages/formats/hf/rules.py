"""What every engine demands of a quantized folder.

Layers that it fuses must be quantized alike, and each rank must get whole groups.
"""

from __future__ import annotations

from pipeline.errors import UserError
from pipeline.store import Store
from stages.models.fusion import SPLIT_AXIS
from stages.models.model import encodings_of, model_of
from stages.models.sharding import Sharding, rank_shape
from stages.numerics.packing import per_word
from stages.numerics.quantized import fuse


def check_layers(store: Store) -> None:
    """Refuses layers that an engine runs as one, if they are not quantized alike."""
    table = model_of(store).table
    encodings = encodings_of(store)
    for members in table.fused_sets:
        first = members[0]
        if first.expert in (None, 0):  # the first expert stands for all
            weights = [store[member.weight] for member in members]
            fuse(weights, f"the layer that {first.name} belongs to")  # only for its refusal
    for layer, infos in table.by_layer.items():
        expert_encodings = {encodings.get(info) for info in infos if info.kind == "expert"}
        if len(expert_encodings) > 1:
            raise UserError(
                f"Engines run the experts of layer {layer} as one. "
                "Quantize all their projections alike."
            )


def misfit(store: Store, sharding: Sharding) -> str | None:
    """Returns the first layer that ranks cannot share, worded to follow "cannot split"."""
    sizes = model_of(store).table.sizes
    for info, encoding in encodings_of(store).items():
        if info.expert:  # the first expert stands for all
            continue
        share_shape = rank_shape(info, sizes, sharding.layout)
        if share_shape == info.shape:
            continue
        axis = SPLIT_AXIS[info.part]
        length = share_shape[axis]
        side = "inputs" if axis else "outputs"
        problem = f"the {info.part} projection, whose {length} {side} per rank are no multiple of"

        is_integer = encoding.grid.kind == "int"
        group_size = encoding.block[axis] or 1
        if length % group_size:
            advice = _group_size_advice(length, sizes.hidden) if is_integer else ""
            return f"{problem} its groups of {group_size}{advice}"
        # Integer codes are packed into words, unless the activations are quantized too.
        if is_integer and not encoding.inputs:
            count = per_word(encoding.grid.bits)
            if length % count:
                return f"{problem} the {count} values that fill whole words"
    return None


def _group_size_advice(length: int, hidden: int) -> str:
    """Names the largest usual group size that divides both, if there is one."""
    for group_size in (128, 64, 32):
        if length % group_size == 0 and hidden % group_size == 0:
            return f" (quant.group_size={group_size} fits)"
    return ""
