"""The memory that a pass over the model may use, and an estimate of what it will."""

from __future__ import annotations

import math

from pipeline.context import Context
from stages.data.samples import BATCH_TOKENS, Samples
from stages.models.model import Model
from stages.models.table import Row
from stages.runtime.stream import MemoryBudget

LIBRARY_BYTES = 330_000_000  # transformers and a tokenizer
_LONGEST_RUN = {"linear": 1024, "expert": 128}  # an expert sees too few tokens to tell more


def run_length(row: Row) -> int:
    """Outputs are related to each other in runs of this many. All with all would take more room than the weights."""
    return max(size for size in range(1, _LONGEST_RUN.get(row.kind, 1) + 1) if row.shape[0] % size == 0)


def budget_for(ctx: Context) -> MemoryBudget:
    session = ctx.session
    return MemoryBudget(session.settings.memory.hidden_gb * 1e9, session.output.scratch, session.device)


def widest_input(model: Model) -> int:
    return max((members[0].shape[1] for members in model.table.fused_sets), default=model.table.sizes.hidden)


def footprint(
    ctx: Context, model: Model, samples: Samples, per_token: int, layers: float, extra: int = 0
) -> dict[str, int]:
    """Bytes of memory and of disk for a pass that holds `layers` layers, and `per_token` bytes of hidden states."""
    table, states, widest = model.table, samples.most_tokens * per_token, widest_input(model)
    held = min(states, int(ctx.session.settings.memory.hidden_gb * 1e9))
    layer = max(sum(math.prod(row.shape) for row in table.by_layer[index]) for index in range(table.sizes.layers))
    batch = 4 * BATCH_TOKENS["cpu"] * 6 * (table.sizes.hidden + widest) + 8 * table.sizes.hidden * widest
    memory = LIBRARY_BYTES + held + layers * layer * model.dtype.itemsize + batch + extra
    return {"memory": int(memory), "disk": states - held}
