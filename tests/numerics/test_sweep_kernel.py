"""The GPU's kernel, on a GPU if there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from support import ROOT

from stages.numerics.sweep import checked_kernel, plain_block

COMPARISON = """
import torch
from stages.numerics.grids import Grid
from stages.numerics.sweep import checked_kernel, sweep
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
routine, trouble = checked_kernel(device)
assert trouble is None, trouble
torch.manual_seed(1)
for grid, balanced, shape in [(Grid("int", 3), True, (3, 290, 5)), (Grid("unsigned", 5), False, (1, 33, 70))]:
    weights, steps = torch.randn(shape, device=device) * 3, torch.rand(shape, device=device) + 0.3
    problem = weights, (torch.randn(*shape[:2], shape[1], device=device) / 20).tril(), steps, grid, balanced
    assert (sweep(*problem, routine) == sweep(*problem)).float().mean() > 0.995
"""


@pytest.mark.slow
def test_the_kernel_gives_the_plain_routines_levels():
    variables = dict(os.environ)
    if not torch.cuda.is_available():
        subprocess.run(["make", ".engines/triton/installed"], cwd=ROOT, check=True, capture_output=True)
        variables |= {"PYTHONPATH": str(ROOT / ".engines/triton"), "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", COMPARISON], env=variables, check=True)


def test_a_kernel_that_is_wrong_is_not_used(monkeypatch):
    wrong = type(sys)("kernel")
    wrong.fused_block = lambda weights, feedback, *others: plain_block(weights, feedback * 0, *others)
    monkeypatch.setitem(sys.modules, "stages.numerics.sweep_kernel", wrong)
    routine, trouble = checked_kernel.__wrapped__(torch.device("cpu"))
    assert routine is plain_block
    assert "gives other levels" in trouble
