"""A GPU is used only once it has solved a small layer as the CPU does."""

from __future__ import annotations

from functools import cache

from pipeline.devices import FailedTrial, on_trial
from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.numerics.block_rounding import rounding_for
from stages.numerics.block_types import BLOCK_TYPES
from stages.numerics.gptq import Problem, Solver
from stages.numerics.grids import Encoding, Grid
from stages.numerics.moments import Moments
from stages.numerics.products import fast_dtype, linear
from stages.numerics.quantized import dequantize
from stages.numerics.rounding import round_to

TOKENS, INPUTS, OUTPUTS = 1024, 512, 96
# Of the relative difference. TF32 gives 3e-4. Codes differ at ties, so solutions are compared by their error.
TOLERANCES = {
    "float32 sums": 2e-5,
    "bfloat16 products": 1e-2,
    "a solved layer": 0.05,
    "searched scales": 0.05,
}


@cache
def checked(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return device
    with on_trial(device):
        own = _results(device)
    expected = _results(torch.device("cpu"))
    for what, tolerance in TOLERANCES.items():
        gap = float((own[what] - expected[what]).norm() / expected[what].norm())
        if not gap <= tolerance:
            finding = f"In a trial of {what}, {device} is {gap:.2g} from the CPU, where {tolerance:g} is allowed."
            raise FailedTrial(finding)
    return device


def _results(device: torch.device) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = (TOKENS, 32), (32, INPUTS), (TOKENS, INPUTS), (OUTPUTS, INPUTS)
    causes, mixing, noise, weight = (torch.randn(shape, generator=generator) for shape in shapes)
    inputs = (
        causes @ mixing + noise
    )  # related to each other, so that the solver is far ahead of plain rounding
    there, own_weight, dtype = inputs.to(device), weight.to(device), fast_dtype(device)
    exact, fast = (Moments(INPUTS, "inputs", device, each) for each in (torch.float32, dtype))
    for moments in (exact, fast):
        for rows in there.chunk(2):
            moments.add(rows, rows, None)
        moments.finish(Peers())

    def error(encoding: Encoding, parts: dict[str, torch.Tensor]) -> torch.Tensor:
        return (inputs @ (dequantize(encoding, parts).cpu() - weight).T).norm()

    integers, blocks = Encoding(Grid("int", 4), (1, 64)), BLOCK_TYPES["Q4_K"]
    solver, problems = (
        Solver(rounding_for(integers, True)),
        [Problem("a trial", [own_weight], fast)],
    )
    (solved,) = solver.solve(problems, solver.factorize(problems, device), Peers()).members
    scales = dict(zip(blocks.parameters, rounding_for(blocks, True).fit(own_weight), strict=True))
    return {
        "float32 sums": exact.gram.cpu(),
        "bfloat16 products": linear(there.to(dtype), own_weight.to(dtype)).float().cpu(),
        "a solved layer": error(integers, {name: stacked[0] for name, stacked in solved.items()}),
        "searched scales": error(blocks, scales | {"codes": round_to(own_weight, blocks, scales)}),
    }
