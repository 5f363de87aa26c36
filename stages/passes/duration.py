"""How long a pass takes: its arithmetic, at a rate that a short probe measures on the device.

*Operations* are floating-point ones, so a multiplication with its addition counts as two.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain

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
# What other work costs, in operations of a float32 matrix product, from profiles on a CPU.
SOFTMAX_OPERATIONS = 400  # to compare two logits
SWEEP_OPERATIONS = 900  # for a weight, besides the products that carry errors from block to block
SEARCH_OPERATIONS = 800  # for a weight, to try scales on a plain grid
TABLE_OPERATIONS = 10  # for a weight, and each row of a table of vectors


@dataclass(frozen=True)
class Duration:
    """Estimates the time of each kind of pass. Each public method returns seconds."""

    ctx: Context
    model: Model
    samples: Samples

    def forward(self) -> float:
        return self._pass_seconds(self._forward_operations)

    def tower(self) -> float:
        pictures = self.samples.pictures
        vision = self.model.live_config().vision_config
        weights = sum(math.prod(info.shape) for info in self.model.table.stacks["tower"])
        blocks = getattr(vision, "num_hidden_layers", None) or vision.depth
        attention = 4 * pictures.attended_patches * vision.hidden_size * blocks
        return _seconds(pictures.all_patches * (2 * weights + attention), self.ctx)

    def scoring(self) -> float:
        """The time for a model's layers, its head, and its reference's head."""
        return _seconds(self._forward_operations + 2 * self._head_operations(), self.ctx)

    def sensitivity(self) -> float:
        moments = 0.0
        for members in self.model.table.fused_sets:
            input_moments = members[0].shape[1] ** 2
            output_moments = sum(2 * info.shape[0] * run_length(info) for info in members)
            moments += self._tokens(members[0]) * (input_moments + output_moments)
        there_and_back = 3 * self._forward_operations + 2 * self._head_operations()
        return self._pass_seconds(there_and_back + moments)

    def solve(
        self, method: Method, requests: Iterable[Request], infos: Mapping[str, WeightInfo]
    ) -> dict[Hashable, float]:
        """The solver's time, split into the pieces that other jobs may share.

        Those are the walk, each fused set's moments and their factorization, and each solution. A
        sweep's plan counts the pieces that have one key once. `infos` are the weights by name.
        """
        streams = 2 if method.drift else 1
        pieces: dict[Hashable, float] = {}
        pieces["walk"] = self._pass_seconds(streams * self._forward_operations, method.bfloat16)
        for request in requests:
            members = [infos[name] for name in request.sets[0]]
            set_count = len(request.sets)
            solver = request.solver
            name = members[0].fused_name
            rows = sum(info.shape[0] for info in members)
            width = members[0].shape[1]
            tokens = self._tokens(members[0])

            summing = tokens * width**2
            per_weight = width + SWEEP_OPERATIONS + search_operations(solver.rounding.encoding)
            solving = rows * width * per_weight
            if method.drift:
                target_width = min(self._heights.get(name, rows), width)
                summing += 2 * tokens * width * target_width
                solving += 4 * rows * width**2 + width**3 / 3

            pieces[name] = _seconds(set_count * summing, self.ctx, method.bfloat16)
            pieces[name, solver.factorization] = _seconds(set_count * width**3 / 3, self.ctx)
            pieces[request] = _seconds(set_count * solving, self.ctx)
        return pieces

    @cached_property
    def _heights(self) -> dict[str, int]:
        """The number of rows of each fused set, by its name."""
        return {
            members[0].fused_name: sum(info.shape[0] for info in members)
            for members in self.model.table.fused_sets
        }

    def _tokens(self, info: WeightInfo) -> float:
        """How many tokens go through a weight."""
        share = self.model.routed_share if info.kind == "expert" else 1
        return self.samples.all_tokens * share

    @cached_property
    def _forward_operations(self) -> float:
        sizes = self.model.table.sizes
        infos = chain.from_iterable(self.model.table.fused_sets)
        products = sum(2 * self._tokens(info) * math.prod(info.shape) for info in infos)
        attention = 4 * self.samples.all_tokens * self.samples.length * sizes.hidden * sizes.layers
        return products + attention

    def _head_operations(self) -> float:
        logits = self.samples.all_tokens * self.model.vocab
        return logits * (2 * self.model.table.sizes.hidden + SOFTMAX_OPERATIONS)

    def _pass_seconds(self, operations: float, is_fast: bool = False) -> float:
        """The time for that many operations, and for starting the pass."""
        start = 0 if self.ctx.settings.lacks_its_gpu else START_SECONDS
        return start + _seconds(operations, self.ctx, is_fast)


def search_operations(encoding: Encoding) -> float:
    """What the search for scales costs for each weight."""
    grid = encoding.grid
    if isinstance(grid, VectorGrid):
        return TABLE_OPERATIONS * len(grid.table(torch.device("cpu")))
    has_offsets = isinstance(encoding, BlockType) and encoding.has_offsets
    if grid.kind == "nonlinear" or has_offsets:
        return 2 * SEARCH_OPERATIONS
    return SEARCH_OPERATIONS


def rounding_seconds(encoding: Encoding, weights: int, ctx: Context) -> float:
    """The time that the search for that many weights' scales takes."""
    return _seconds(weights * search_operations(encoding), ctx)


def _seconds(operations: float, ctx: Context, is_fast: bool = False) -> float:
    """The time for that many operations, in the device's fast dtype if `is_fast`.

    A plan for a GPU can be made where there is none, and then assumes a rate.
    """
    if ctx.settings.lacks_its_gpu:
        return operations / ASSUMED_GPU_RATE
    dtype = fast_dtype(ctx.device) if is_fast else torch.float32
    rate = product_rate(ctx.device, dtype)
    return operations / (EFFICIENCY * rate * ctx.peers.count)


@cache
def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measures the operations a second of a matrix product."""
    has_cuda = device.type == "cuda" and torch.cuda.is_available()
    size = 8192 if has_cuda else 1024
    with on_trial(device):
        matrix = torch.ones(size, size, device=device, dtype=dtype)

        def multiply() -> float:
            return float(linear(matrix, matrix)[0, 0])  # reading a value waits for the device

        return 2 * size**3 / timed(multiply, 4)
