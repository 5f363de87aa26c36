"""Each compiled kernel gives the very bytes of its plain routine."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.numerics.block_types import BLOCK_TYPES
from stages.numerics.blocks import Blocks
from stages.numerics.grids import FP4, FP8, INT8, IQ4, Encoding, Grid
from stages.numerics.rounding import Rounding, plain_codes, round_to
from stages.numerics.sweep import compiled_block, plain_block, sweep

SCALARS = [Grid("int", 3), INT8, Grid("unsigned", 4), Grid("unsigned", 8), IQ4, FP4, FP8]
VECTORS = [kind.grid for kind in BLOCK_TYPES.values() if kind.grid.width > 1]
seeds = st.integers(0, 999)


def noise(seed, *shape):
    """With zeros, and with values that lie halfway between levels."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.where(values.abs() < 1, (2 * values).round() / 2).where(values.abs() > 0.05, 0)


def positive(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) + 0.01


@given(
    grid=st.sampled_from(SCALARS),
    group=st.sampled_from([16, 32, 75]),
    rows=st.integers(1, 13),
    seed=seeds,
)
def test_the_search_for_scales(grid, group, rows, seed):
    blocks = Blocks(grid, noise(seed, 3 * rows, group) * grid.high / 2, positive(seed, 3, group))
    blocks.values[0] = 0
    candidates = noise(seed + 1, 5, 2, 3 * rows)
    for fits_offsets in (False, True):
        assert torch.equal(
            blocks.refitted(candidates, fits_offsets),
            blocks.plainly_refitted(candidates, fits_offsets),
        )
    candidates[0, 0, -1] = torch.inf  # a scale that float16 cannot hold
    assert torch.equal(blocks.least_error(candidates), blocks.plain_least_error(candidates))


@settings(max_examples=25)
@given(grid=st.sampled_from(VECTORS), rows=st.integers(1, 13), seed=seeds)
def test_the_search_of_a_table_finds_the_nearest_row(grid, rows, seed):
    runs, costs = noise(seed, 3 * rows, 8) * grid.high / 2, positive(seed, 3, 8)
    levels = grid.nearest(runs, costs)
    assert torch.equal(levels, grid.plain_nearest(runs, costs))
    wanted, weights = (
        each.view(-1, 1, grid.length) for each in (runs * levels.sign(), costs.repeat(rows, 1))
    )
    of_every_row = ((grid.table(runs.device) - wanted).square() * weights).sum(-1)
    of_chosen = ((levels.abs().view_as(wanted) - wanted).square() * weights).sum(-1)
    assert (of_chosen <= 1.0001 * of_every_row).all()


@pytest.mark.parametrize(
    "grid", SCALARS + VECTORS, ids=lambda grid: getattr(grid, "name", str(grid))
)
@pytest.mark.parametrize("height", [32, 21])
def test_the_sweep(grid, height):
    weights, steps = (
        noise(0, 2, 72, height) * grid.high / 2,
        noise(1, 2, 1, height).sign().add(0.5).repeat(1, 72, 1),
    )
    feedback, roots = noise(2, 2, 72, 72).tril(-1) / 8, positive(3, 2, 72)
    problem = weights, steps, feedback, roots, grid, max(grid.low, -grid.high)
    assert torch.equal(sweep(*problem, compiled_block), sweep(*problem, plain_block))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "encoding",
    [
        Encoding(FP8),
        Encoding(FP8, (0, 0)),
        Encoding(FP8, (32, 32)),
        Encoding(INT8, inputs="dynamic"),
        Encoding(Grid("int", 4), (1, 32)),
        Encoding(Grid("int", 3, symmetric=False), (1, 32)),
    ],
    ids=str,
)
def test_plain_rounding(encoding, dtype):
    weight = (noise(0, 50, 80) * torch.logspace(-5, 1, 80)).to(dtype)
    parts = dict(zip(encoding.parameters, Rounding(encoding).fit(weight), strict=True))
    parts["scales"] *= 0.9  # so that some values lie past the grid's ends
    compiled, plain = (
        routine(weight, encoding, parts).view(torch.uint8) for routine in (round_to, plain_codes)
    )
    assert torch.equal(compiled, plain)


def test_every_bfloat16_gets_the_fp8_code_that_torch_gives_it():
    weight = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    weight = weight[weight.isfinite()][None]
    codes = round_to(weight, Encoding(FP8), {"scales": torch.ones(1, 1)})
    assert torch.equal(
        codes.view(torch.uint8), weight.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    )


def test_several_threads_may_call_kernels_at_once():
    weight, parts = noise(0, 256, 256), {"scales": torch.full((256, 1), 0.02)}
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: round_to(weight, Encoding(INT8), parts), range(40)))
    assert all(torch.equal(codes, plain_codes(weight, Encoding(INT8), parts)) for codes in results)


@pytest.mark.further
def test_a_plan_loads_no_compiler_and_a_kernel_keeps_torchs_thread_count(tiny):
    program = f"""
import sys, torch, quantkiln
torch.set_num_threads(1)
quantkiln.plan("gguf", {{"model.path": "{tiny()}"}})
assert "numba" not in sys.modules
quantkiln.run("fp8", {{"model.path": "{tiny()}", "workers": 1}})
assert "numba" in sys.modules and torch.get_num_threads() == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)
