"""The GPU's kernels, on a GPU if there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import ROOT

from stages.numerics.grids import INT8
from stages.numerics.sweep import checked_kernel, plain_block

COMPARISON = """
import sys
import torch
from stages.numerics.block_types import BLOCK_TYPES
from stages.numerics.grids import FP4, FP8, IQ4, Grid
from stages.numerics.sweep import checked_kernel, plain_block, sweep
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(1)
if sys.argv[1] == "scalars":
    cases = [(Grid("int", 3), (3, 290, 5)), (Grid("unsigned", 5), (1, 33, 70))]
    cases += [(grid, (2, 41, 70)) for grid in (FP4, FP8, IQ4)]
else:
    cases = [(BLOCK_TYPES[sys.argv[1]].grid, (2, 40, 19))]
for grid, (batch, width, height) in cases:
    routine, trouble = checked_kernel(device, grid)
    assert trouble is None, trouble
    weights = torch.randn(batch, width, height, device=device) * grid.high / 2
    steps = (torch.rand(batch, 1, height, device=device) + 0.3).repeat(1, width, 1)
    feedback = torch.randn(batch, width, width, device=device).tril(-1) / width**0.5 / 2
    roots = torch.rand(batch, width, device=device) + 0.2
    problem = weights, steps, feedback, roots, grid, max(grid.low, -grid.high)
    assert (sweep(*problem, routine) == sweep(*problem, plain_block)).float().mean() > 0.995, grid
"""

# The interpreter runs a kernel as Python, and takes much that the compiler refuses. This needs no
# GPU either.
COMPILATION = """
import triton
from triton.backends.compiler import GPUTarget
from stages.numerics.gpu import sweep
kinds = "int", "float", "nonlinear"
scalars = [(sweep._scalar_block, {"KIND": kind, "TILE": sweep.SCALAR_TILE}) for kind in kinds]
vectors = [
    (
        sweep._vector_block,
        {"ROWS": rows, "LENGTH": length, "HAS_PARITY": has_parity, "TILE": sweep.VECTOR_TILE},
    )
    for rows, length, has_parity in [(1024, 8, False), (256, 4, True)]
]
types = dict.fromkeys(["width", "height", "first", "count"], "i32")
types |= dict.fromkeys(["low", "high", "least_normal", "relative_spacing"], "fp32")
for kernel, constants in scalars + vectors:
    signature = {
        name: "constexpr" if name in constants else types.get(name, "*fp32")
        for name in kernel.arg_names
    }
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 89, 32)).asm["cubin"]
"""


def with_triton(program, *arguments, **without_a_gpu):
    variables = os.environ | {"TRITON_CACHE_DIR": os.getcwd()}
    if not torch.cuda.is_available():
        subprocess.run(
            ["make", ".engines/triton/installed"], cwd=ROOT, check=True, capture_output=True
        )
        variables |= {"PYTHONPATH": str(ROOT / ".engines/triton"), **without_a_gpu}
    subprocess.run([sys.executable, "-c", program, *arguments], env=variables, check=True)


@pytest.mark.slow
def test_the_kernels_compile_for_a_gpu():
    with_triton(COMPILATION)


@pytest.mark.slow
@pytest.mark.parametrize("grids", ["scalars", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_a_kernel_gives_the_plain_routines_levels(grids):
    with_triton(COMPARISON, grids, TRITON_INTERPRET="1")


def test_a_kernel_that_is_wrong_is_not_used(monkeypatch):
    def without_feedback(state, first, end):
        plain_block(replace(state, feedback=state.feedback * 0), first, end)

    monkeypatch.setattr("stages.numerics.sweep.fused_block", without_feedback)
    routine, trouble = checked_kernel.__wrapped__(torch.device("cpu"), INT8)
    assert routine is plain_block
    assert "gives other levels" in trouble
