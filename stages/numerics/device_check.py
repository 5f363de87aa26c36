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
from stages.numerics.quantized import Parts, dequantize
from stages.numerics.rounding import round_to

# The sizes of the trial's layer. Its inputs are noise, and a mix of a few causes that they share.
TOKENS = 1024
INPUTS = 512
OUTPUTS = 96
_CAUSES = 32
# The relative differences from the CPU that are allowed. TF32 gives 3e-4.
# Codes differ at ties, so solutions are compared by their error.
TOLERANCES = {
    "float32 sums": 2e-5,
    "bfloat16 products": 1e-2,
    "a solved layer": 0.05,
    "searched scales": 0.05,
}


@cache
def checked(device: torch.device) -> torch.device:
    """Returns the device if its results are near the CPU's, and raises `FailedTrial` if not."""
    if device.type == "cpu":
        return device
    with on_trial(device):
        actual = _results(device)
    expected = _results(torch.device("cpu"))
    for what, tolerance in TOLERANCES.items():
        gap = float((actual[what] - expected[what]).norm() / expected[what].norm())
        if not gap <= tolerance:  # NaN fails too
            raise FailedTrial(
                f"In a trial of {what}, {device} is {gap:.2g} from the CPU, "
                f"where {tolerance:g} is allowed."
            )
    return device


def _results(device: torch.device) -> dict[str, torch.Tensor]:
    """Runs each trial that `TOLERANCES` names on the device. The results are on the CPU."""
    cpu_inputs, cpu_weight = _trial_layer()
    inputs = cpu_inputs.to(device)
    weight = cpu_weight.to(device)
    dtype = fast_dtype(device)
    exact_moments = _moments(inputs, device, torch.float32)
    fast_moments = _moments(inputs, device, dtype)

    def output_error(encoding: Encoding, parts: Parts) -> torch.Tensor:
        weight_error = dequantize(encoding, parts).cpu() - cpu_weight
        return (cpu_inputs @ weight_error.T).norm()

    integers = Encoding(Grid("int", 4), (1, 64))
    solver = Solver(rounding_for(integers, search=True))
    problems = [Problem("a trial", [weight], fast_moments)]
    factors = solver.factorize(problems, device)
    (stacked_parts,) = solver.solve(problems, factors, Peers()).members
    solved = {name: stacked[0] for name, stacked in stacked_parts.items()}

    block_type = BLOCK_TYPES["Q4_K"]
    fitted = rounding_for(block_type, search=True).fit(weight)
    scales = dict(zip(block_type.parameters, fitted, strict=True))
    searched = scales | {"codes": round_to(weight, block_type, scales)}

    return {
        "float32 sums": exact_moments.gram.cpu(),
        "bfloat16 products": linear(inputs.to(dtype), weight.to(dtype)).float().cpu(),
        "a solved layer": output_error(integers, solved),
        "searched scales": output_error(block_type, searched),
    }


def _trial_layer() -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the same inputs and weight each time.

    The inputs are related to each other, so that the solver is far ahead of plain rounding.
    """
    generator = torch.Generator().manual_seed(0)
    causes = torch.randn(TOKENS, _CAUSES, generator=generator)
    mixing = torch.randn(_CAUSES, INPUTS, generator=generator)
    noise = torch.randn(TOKENS, INPUTS, generator=generator)
    weight = torch.randn(OUTPUTS, INPUTS, generator=generator)
    return causes @ mixing + noise, weight


def _moments(inputs: torch.Tensor, device: torch.device, dtype: torch.dtype) -> Moments:
    moments = Moments(INPUTS, target="inputs", home=device, dtype=dtype)
    for rows in inputs.chunk(2):
        moments.add(rows, rows, None)  # a drift of zero, which still runs the drift's correction
    moments.finish(Peers())
    return moments
