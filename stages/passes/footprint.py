"""The memory that a pass over the model may use, and an estimate of what it will."""

from __future__ import annotations

import math
from itertools import starmap
from operator import itemgetter
from typing import Any

from pipeline.context import Context
from stages.data.samples import BATCH_TOKENS, Samples
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.numerics.device_check import checked
from stages.runtime.hidden_states import MemoryBudget

LIBRARY_BYTES = 330_000_000  # transformers and a tokenizer
CONTEXT_BYTES = 700_000_000  # that CUDA itself takes of the GPU's memory
EXPERT_BYTES = {"cpu": 1 << 28, "cuda": 1 << 31}
_LONGEST_RUN, _EXPERT_RUN = 1024, 128  # one expert sees too few tokens to tell more


def outputs_of(info: WeightInfo) -> str:
    """Names a layer's outputs. A layer's experts all write to the same ones, so their gradients are pooled."""
    return f"{info.live}.down" if (info.kind, info.part) == ("expert", "down") else info.name


def run_length(info: WeightInfo) -> int:
    """Outputs are related to each other in runs of this many. All with all would take more room than the weights."""
    is_starved = info.kind == "expert" and outputs_of(info) == info.name
    longest = _EXPERT_RUN if is_starved else _LONGEST_RUN if info.kind in ("linear", "expert") else 1
    return max(size for size in range(1, longest + 1) if info.shape[0] % size == 0)


def experts_together(hidden: int, width: int, device: str) -> int:
    """As many experts are solved in one batch as their sums fit in EXPERT_BYTES."""
    return max(1, EXPERT_BYTES[device] // (16 * (hidden + width) ** 2))


def layers_with_saved_streams(ctx: Context, model: Model) -> list[int]:
    """The states at one layer take the room of several layers' solutions, so they are kept at two, and late."""
    count = model.table.sizes.layers
    return [count // 2, 3 * count // 4] if ctx.settings.cache.enabled and count >= 8 else []


def budget_for(ctx: Context) -> MemoryBudget:
    return MemoryBudget(ctx.settings.memory.hidden_gb * 1e9, ctx.scratch, checked(ctx.device))


def widest_input(model: Model) -> int:
    return max((members[0].shape[1] for members in model.table.fused_sets), default=model.table.sizes.hidden)


def footprint(
    ctx: Context, model: Model, samples: Samples, per_token: int, layers: float, extra: int = 0, between: int = 0
) -> dict[str, Any]:
    """Bytes of memory and of disk for a pass that holds `layers` layers, and `per_token` bytes of hidden states.

    `extra` bytes are held throughout, and `between` only while no batch is being run.
    """
    table, states, widest = model.table, samples.most_tokens * per_token, widest_input(model)
    held = min(states, int(ctx.settings.memory.hidden_gb * 1e9))
    layer = max(sum(math.prod(info.shape) for info in table.by_layer[index]) for index in range(table.sizes.layers))
    batch = (
        4 * BATCH_TOKENS[ctx.settings.device_type] * 6 * (table.sizes.hidden + widest) + 8 * table.sizes.hidden * widest
    )
    computing = int(held + layers * layer * model.dtype.itemsize + extra + max(batch, between))
    return placed(ctx, model, computing, layer) | {"disk": states - held}


def placed(ctx: Context, model: Model, computing: int, layer: int) -> dict[str, Any]:
    """Beside a GPU, the host holds the weights of the layer that is being read and of the one before, or a table."""
    if ctx.settings.device_type == "cpu":
        return {"memory": LIBRARY_BYTES + computing, "gpu_memory": 0}
    reading = 2 * max(layer, model.vocab * model.table.sizes.hidden) * model.dtype.itemsize
    return {"memory": LIBRARY_BYTES + reading, "gpu_memory": CONTEXT_BYTES + computing}


def solver_footprint(ctx: Context, model: Model, samples: Samples, drift: bool) -> dict[str, Any]:
    """The costliest step decides. It holds its sums, and then a factor and some float32 copies of its weights."""
    sizes = model.table.sizes
    together = min(sizes.experts, experts_together(sizes.hidden, sizes.ffn, ctx.settings.device_type))
    streams = (4 if drift else 2) + (3 if sizes.experts else 0)  # a model's input and one block's output, each
    per_token = 4 * sizes.hidden * streams + (6 if drift else 4) * widest_input(model)

    def of_step(outputs: int, inputs: int, count: int) -> dict[str, Any]:
        sums = 2 * inputs + 2 * min(outputs, inputs) if drift else inputs
        solving = inputs + (9 if drift else 5) * outputs
        return footprint(ctx, model, samples, per_token, 1.5, *(4 * count * inputs * each for each in (sums, solving)))

    steps = {
        (sum(info.shape[0] for info in infos), infos[0].shape[1], together if infos[0].kind == "expert" else 1)
        for infos in model.table.fused_sets
    }
    return max(starmap(of_step, steps or {(sizes.hidden, sizes.hidden, 1)}), key=itemgetter("gpu_memory", "memory"))
