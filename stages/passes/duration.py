"""How long a pass over the model takes: its arithmetic, at a rate that a short probe measures on the device."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from pipeline.context import Context
from pipeline.devices import on_trial
from pipeline.estimates import ASSUMED_GPU_RATE, timed
from pipeline.lazy import torch
from stages.data.samples import Samples
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.numerics.block_types import BlockType
from stages.numerics.grids import Encoding
from stages.numerics.products import fast_dtype, linear
from stages.numerics.vectors import VectorGrid
from stages.passes.footprint import run_length
from stages.passes.method import Method, Request

EFFICIENCY = 0.8  # the share of a pass that goes into matrix products at the probe's rate
START_SECONDS = 3  # to import transformers, and to build and probe the model
# What other work costs, in operations of a float32 matrix product. These are from profiles on a CPU.
SOFTMAX_OPERATIONS = 400  # to compare two logits
SWEEP_OPERATIONS = 900  # for a weight, besides the products that carry errors from block to block
SEARCH_OPERATIONS = 800  # for a weight, to try scales on a plain grid
TABLE_OPERATIONS = 10  # for a weight, and each row of a table of vectors


@dataclass(frozen=True)
class Duration:
    """Each public method gives seconds."""

    ctx: Context
    model: Model
    samples: Samples

    def forward(self) -> float:
        return self._of_pass(self._forward)

    def tower(self) -> float:
        pictures, vision = self.samples.pictures, self.model.live_config().vision_config
        weights = sum(math.prod(info.shape) for info in self.model.table.stacks["tower"])
        blocks = getattr(vision, "num_hidden_layers", None) or vision.depth
        attention = 4 * pictures.attended_patches * vision.hidden_size * blocks
        return _seconds(pictures.all_patches * (2 * weights + attention), self.ctx)

    def scoring(self) -> float:
        """Of a model's layers, and of its head and its reference's."""
        return _seconds(self._forward + 2 * self._head(), self.ctx)

    def sensitivity(self) -> float:
        moments = 0.0
        for members in self.model.table.fused_sets:
            of_outputs = sum(2 * info.shape[0] * run_length(info) for info in members)
            moments += self._tokens(members[0]) * (members[0].shape[1] ** 2 + of_outputs)
        return self._of_pass(3 * self._forward + 2 * self._head() + moments)

    def solve(
        self, method: Method, requests: Iterable[Request], infos: Mapping[str, WeightInfo]
    ) -> dict[Hashable, float]:
        """By the pieces that other jobs may share: the walk, each set's sums and factors, and each solution."""
        pieces: dict[Hashable, float] = {}
        pieces["walk"] = self._of_pass((2 if method.drift else 1) * self._forward, method.bfloat16)
        for request in requests:
            members, count = [infos[name] for name in request.sets[0]], len(request.sets)
            first, solver = members[0], request.solver
            rows, width, tokens = (
                sum(info.shape[0] for info in members),
                first.shape[1],
                self._tokens(first),
            )
            sums = tokens * width**2
            solving = (
                rows
                * width
                * (width + SWEEP_OPERATIONS + search_operations(solver.rounding.encoding))
            )
            if method.drift:
                sums += 2 * tokens * width * min(self._heights.get(first.fused_name, rows), width)
                solving += 4 * rows * width**2 + width**3 / 3
            pieces[first.fused_name] = _seconds(count * sums, self.ctx, method.bfloat16)
            pieces[first.fused_name, solver.factorization] = _seconds(
                count * width**3 / 3, self.ctx
            )
            pieces[request] = _seconds(count * solving, self.ctx)
        return pieces

    @cached_property
    def _heights(self) -> dict[str, int]:
        return {
            members[0].fused_name: sum(info.shape[0] for info in members)
            for members in self.model.table.fused_sets
        }

    def _tokens(self, info: WeightInfo) -> float:
        return self.samples.all_tokens * (self.model.routed_share if info.kind == "expert" else 1)

    @cached_property
    def _forward(self) -> float:
        table, sizes = self.model.table, self.model.table.sizes
        infos = (info for members in table.fused_sets for info in members)
        attention = 4 * self.samples.all_tokens * self.samples.length * sizes.hidden * sizes.layers
        return sum(2 * self._tokens(info) * math.prod(info.shape) for info in infos) + attention

    def _head(self) -> float:
        return (
            self.samples.all_tokens
            * self.model.vocab
            * (2 * self.model.table.sizes.hidden + SOFTMAX_OPERATIONS)
        )

    def _of_pass(self, operations: float, is_fast: bool = False) -> float:
        start = 0 if self.ctx.settings.lacks_its_gpu else START_SECONDS
        return start + _seconds(operations, self.ctx, is_fast)


def search_operations(encoding: Encoding) -> float:
    """For each weight."""
    grid = encoding.grid
    if isinstance(grid, VectorGrid):
        return TABLE_OPERATIONS * len(grid.table(torch.device("cpu")))
    is_slow = grid.kind == "nonlinear" or (isinstance(encoding, BlockType) and encoding.has_offsets)
    return SEARCH_OPERATIONS * (2 if is_slow else 1)


def rounding_seconds(encoding: Encoding, weights: int, ctx: Context) -> float:
    """Of the search for scales."""
    return _seconds(weights * search_operations(encoding), ctx)


def _seconds(operations: float, ctx: Context, is_fast: bool = False) -> float:
    """A plan for a GPU can be made where there is none, and then has a stated rate."""
    if ctx.settings.lacks_its_gpu:
        return operations / ASSUMED_GPU_RATE
    rate = product_rate(ctx.device, fast_dtype(ctx.device) if is_fast else torch.float32)
    return operations / (EFFICIENCY * rate * ctx.peers.count)


@cache
def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second."""
    size = 8192 if device.type == "cuda" and torch.cuda.is_available() else 1024
    with on_trial(device):
        matrix = torch.ones(size, size, device=device, dtype=dtype)
        return 2 * size**3 / timed(lambda: float(linear(matrix, matrix)[0, 0]), 4)
