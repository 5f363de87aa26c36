"""How long a pass over the model takes: its arithmetic, at rates that short probes measure on the device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

from pipeline.context import Context
from pipeline.estimates import timed
from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.data.samples import Samples
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.numerics.gptq import Method, Problem, Solver
from stages.numerics.hessian import Moments
from stages.numerics.products import fast_dtype, linear
from stages.numerics.rounding import Rounding
from stages.numerics.row_stages import STAGES
from stages.passes.footprint import experts_together, run_length

EFFICIENCY = 0.8  # the share of a pass that goes into matrix products at the probe's rate
START_SECONDS = 3  # to import transformers, and to build and probe the model
SOFTMAX_OPERATIONS = 400  # what comparing two logits costs, in operations of a matrix product
PROBED_WIDTH, PROBED_HEIGHTS = 256, {"cpu": 512, "cuda": 16384}


@dataclass(frozen=True)
class Duration:
    """Each method gives seconds."""

    ctx: Context
    model: Model
    samples: Samples

    def calibrate(self) -> float:
        return self._products(self._forward())

    def evaluate(self) -> float:
        return self._products(2 * self._forward() + 2 * self._head())

    def sensitivity(self) -> float:
        moments = sum(
            self._tokens(members[0]) * (members[0].shape[1] ** 2 + sum(2 * m.shape[0] * run_length(m) for m in members))
            for members in self.model.table.fused_sets
        )
        return self._products(3 * self._forward() + 2 * self._head() + moments)

    def solve(self, solvers: Mapping[WeightInfo, Solver], method: Method) -> float:
        sizes, heights, firsts = self.model.table.sizes, Counter[str](), dict[str, WeightInfo]()
        for info in solvers:
            heights[info.fused_name] += info.shape[0]
            firsts.setdefault(info.fused_name, info)
        together = min(sizes.experts, experts_together(sizes.hidden, sizes.ffn, self._device.type))
        operations, sweeping = (2 if method.drift else 1) * self._forward(), 0.0
        for name, info in firsts.items():
            rows, width, tokens = heights[name], info.shape[1], self._tokens(info)
            operations += (tokens + width / 3 + rows) * width**2
            if method.drift:
                operations += 2 * tokens * width * min(rows, width) + 7 * rows * width**2
            per_column, per_weight = _solving_rates(replace(solvers[info], columns=()), self._device)
            sweeps = (STAGES if method.across_rows else 1) / (together if info.kind == "expert" else 1)
            sweeping += width * (sweeps * per_column + rows * per_weight / self.ctx.peers.count)
        return self._products(operations, method.fast_products) + sweeping

    @cached_property
    def _device(self) -> torch.device:
        return _probed_device(self.ctx)

    def _tokens(self, info: WeightInfo) -> float:
        return self.samples.most_tokens * (self.model.routed_share if info.kind == "expert" else 1)

    def _forward(self) -> float:
        table, sizes = self.model.table, self.model.table.sizes
        infos = (info for members in table.fused_sets for info in members)
        attention = 4 * self.samples.most_tokens * self.samples.length * sizes.hidden * sizes.layers
        return sum(2 * self._tokens(info) * info.shape[0] * info.shape[1] for info in infos) + attention

    def _head(self) -> float:
        return self.samples.most_tokens * self.model.vocab * (2 * self.model.table.sizes.hidden + SOFTMAX_OPERATIONS)

    def _products(self, operations: float, is_fast: bool = False) -> float:
        rate = product_rate(self._device, fast_dtype(self._device) if is_fast else torch.float32)
        return START_SECONDS + operations / (EFFICIENCY * rate * self.ctx.peers.count)


def rounding_seconds(rounding: Rounding, weights: int, ctx: Context) -> float:
    """Of the search for scales."""
    return weights * _rounding_rate(rounding, _probed_device(ctx))


def _probed_device(ctx: Context) -> torch.device:
    """A plan for a GPU can be made where there is none, and then has this processor's time."""
    return ctx.device if torch.cuda.is_available() else torch.device("cpu")


@cache
def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    return 2 * size**3 / timed(lambda: float(linear(matrix, matrix)[0, 0]), 4)


def _noise(rows: int) -> torch.Tensor:
    return torch.randn(rows, PROBED_WIDTH, generator=torch.Generator().manual_seed(0))


@cache
def _rounding_rate(rounding: Rounding, device: torch.device) -> float:
    weight = _noise(PROBED_HEIGHTS[device.type])
    return timed(lambda: rounding.fit(weight.to(device)).cpu(), 2) / weight.numel()


@cache
def _solving_rates(solver: Solver, device: torch.device) -> tuple[float, float]:
    """Seconds for each column and for each weight, from the solver itself on a short matrix and a tall one."""
    moments, height = Moments(PROBED_WIDTH, 0, device, torch.float32), PROBED_HEIGHTS[device.type]
    moments.add(0, _noise(2 * PROBED_WIDTH).to(device), None, None)

    def seconds(rows: int, times: int) -> float:
        problem = Problem("a probe", [_noise(rows).to(device)], moments, True)
        return timed(lambda: solver.solve([problem], Peers())[0].members[0]["codes"].cpu(), times)

    short, tall = seconds(8, 2), seconds(height, 1)
    return short / PROBED_WIDTH, max(tall - short, 0) / (height * PROBED_WIDTH)
