import gguf
import pytest
import torch

from pipeline.entry import Entry
from pipeline.peers import Peers
from stages.formats.gguf.blocks import packed
from stages.numerics import gptq
from stages.numerics.block_rounding import BlockRounding
from stages.numerics.block_types import BLOCK_TYPES
from stages.numerics.compact import compact_layout, compacted, expanded
from stages.numerics.gptq import Problem, Solver
from stages.numerics.grids import FP4, FP8, Encoding, Grid, spread
from stages.numerics.hessian import Damping, Factors, Hessian
from stages.numerics.moments import Moments
from stages.numerics.products import linear
from stages.numerics.quantized import dequantize
from stages.numerics.rounding import Rounding, round_to

INT4 = Encoding(Grid("int", 4), (1, 32))
WIDTH = 320
CPU = torch.device("cpu")


def example(seed=0, tokens=2048):
    generator = torch.Generator().manual_seed(seed)
    mixing = (
        torch.randn(WIDTH, WIDTH, generator=generator) * torch.logspace(0, -1.5, WIDTH)[:, None]
    )
    return torch.randn(24, WIDTH, generator=generator), torch.randn(
        tokens, WIDTH, generator=generator
    ) @ mixing


def problem(weight, inputs, target=None):
    moments = Moments(weight.shape[1], None if target is None else len(weight), CPU, torch.float32)
    moments.add(inputs, target, None)
    moments.finish(Peers())
    return Problem("layer", [weight], moments)


def solve_batch(solver, tasks):
    return solver.solve(tasks, solver.factorize(tasks, CPU), Peers())


def solve(task, encoding=INT4, **options):
    rounding = encoding if isinstance(encoding, Rounding) else Rounding(encoding)
    solution = solve_batch(Solver(rounding, **options), [task])
    return {name: stacked[0] for name, stacked in solution.members[0].items()}, dict(solution.notes)


def published_gptq(weight, inputs, steps):
    """Frantar et al.'s update through the inverse Hessian, a column at a time, in float64."""
    hessian = (inputs.T @ inputs).double()
    hessian += 0.01 * hessian.diag().mean() * torch.eye(WIDTH)
    inverse, weight, codes = hessian.inverse(), weight.double().clone(), torch.zeros_like(weight)
    for column in hessian.diag().argsort(descending=True):
        codes[:, column] = (weight[:, column] / steps[:, column]).round().clamp(-8, 7)
        error = weight[:, column] - codes[:, column] * steps[:, column]
        weight -= error[:, None] * inverse[column] / inverse[column, column]
        inverse -= torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    return codes


def test_the_blocked_solver_makes_the_codes_of_the_published_algorithm():
    weight, inputs = example()
    parts, _ = solve(problem(weight, inputs), damping=Damping(0.01, guard=0))
    expected = published_gptq(weight, inputs, spread(parts["scales"], INT4.block, weight.shape))
    assert (parts["codes"] == expected).all(
        1
    ).float().mean() > 0.9  # a near tie changes the rest of its row


def test_a_batch_is_solved_as_its_members_are_alone():
    tasks = [problem(*example(seed)) for seed in range(3)]
    for task, codes in zip(
        tasks, solve_batch(Solver(Rounding(INT4)), tasks).members[0]["codes"], strict=True
    ):
        assert (solve(task)[0]["codes"] == codes).all(1).float().mean() > 0.9


@pytest.mark.parametrize("desc_act", [False, True])
@pytest.mark.parametrize(
    "grid", [Grid("int", 2), Grid("int", 3, False), Grid("int", 8), FP4], ids=str
)
def test_it_beats_rounding_on_every_grid(grid, desc_act):
    (weight, inputs), encoding = example(), Encoding(grid, (1, 32))
    plain = dict(zip(encoding.parameters, Rounding(encoding).fit(weight), strict=True))
    plain["codes"] = round_to(weight, encoding, plain)
    solved, _ = solve(problem(weight, inputs), encoding, desc_act=desc_act)
    errors = [
        (inputs @ (dequantize(encoding, parts) - weight).T).norm() for parts in (solved, plain)
    ]
    assert errors[0] < 0.8 * errors[1]


def test_a_real_drift_is_corrected_and_noise_mostly_is_not():
    (weight, inputs), encoding = example(), Encoding(Grid("int", 8), (1, 32))
    seen, unseen = inputs[:256], inputs[256:]

    def shift(target, **options):
        solved, _ = solve(problem(weight, seen, target), encoding, **options)
        return unseen @ (dequantize(encoding, solved) - weight).T

    clean, drift = seen @ weight.T, 0.2 * unseen @ weight.T
    assert (shift(1.2 * clean) - drift).norm() < 0.7 * drift.norm()
    noisy = (
        clean
        + torch.randn(clean.shape, generator=torch.Generator().manual_seed(5)) * 0.2 * clean.std()
    )
    assert shift(noisy).norm() < 0.3 * shift(noisy, damping=Damping(guard=0)).norm()


def test_the_share_of_the_mean_keeps_the_solver_from_serving_a_few_huge_tokens_alone():
    weight, usual = example()
    seen = usual.clone()
    seen[::512, 7] = 1e5
    damped, by_the_median_alone = (
        output_error(INT4, weight, usual, solve(problem(weight, seen), damping=Damping(share))[0])
        for share in (0.01, 1e-6)
    )
    assert damped < 0.5 * by_the_median_alone


def test_the_guard_lets_inputs_that_are_always_large_make_up_for_each_other():
    weight, inputs = example()
    inputs[:, :16] += 100
    seen, unseen = inputs[:128], inputs[128:]
    solved, _ = solve(problem(weight, seen))
    plain = solved | {"codes": round_to(weight, INT4, solved)}
    assert output_error(INT4, weight, unseen, solved) < 0.55 * output_error(
        INT4, weight, unseen, plain
    )


def test_troubles_are_handled_and_named():
    weight, inputs = example()
    inputs[:, 7] = 0
    parts, notes = solve(problem(weight, inputs))
    assert "1 inputs that were always zero" in notes["dead channels"] and parts["codes"][:, 7].any()
    assert (
        "0 tokens for 320 inputs, so it was rounded plainly"
        in solve(problem(weight, inputs[:0]))[1]["starved"]
    )
    broken = problem(weight, inputs)
    broken.moments.gram[0, 1] = broken.moments.gram[1, 0] = 1.5 * broken.moments.gram.diag().mean()
    assert "needed a damping of" in solve(broken)[1]["failed factorization"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_product_runs_in_a_dtype_that_the_processor_may_lack(dtype):
    inputs, weight = torch.eye(4, dtype=dtype), torch.arange(12, dtype=dtype).view(3, 4)
    assert torch.equal(linear(inputs, weight), weight.T)


def test_factors_of_a_batch_become_feedback_in_place_and_only_the_failed_one_is_damped_further():
    width = 1025  # odd, and more than one run of rows
    inputs = torch.randn(2, 2 * width, width, generator=torch.Generator().manual_seed(0))
    grams = inputs.mT @ inputs
    grams[1, 0, 1] = grams[1, 1, 0] = 1.5 * grams[1].diag().mean()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    factors = Factors.of(
        [Hessian("layer", gram, 0.01 * gram.diag().mean().expand(width)) for gram in grams],
        torch.device(device),
    )
    assert factors.rescues == [0, 1]
    each = zip(grams, factors.order.cpu(), factors.rescues, factors.feedback.cpu(), strict=True)
    for gram, order, rescue, feedback in each:
        damped = gram[order][:, order].double() + (0.01 + rescue) * gram.diag().mean() * torch.eye(
            width
        )
        upper = torch.linalg.cholesky(
            damped.inverse(), upper=True
        )  # as the published algorithm has it
        assert torch.allclose(
            feedback.double(), (upper / upper.diag()[:, None]).inverse().T, atol=1e-4
        )


def output_error(encoding, weight, inputs, parts):
    return float((inputs @ (dequantize(encoding, parts) - weight).T).norm())


@pytest.mark.parametrize("desc_act", [False, True])
@pytest.mark.parametrize("grid", [Grid("int", 2), Grid("int", 3, False)], ids=str)
def test_descent_lowers_the_sweeps_error_with_scales_that_can_be_stored(grid, desc_act):
    (weight, inputs), encoding = example(), Encoding(grid, (1, 32), "bfloat16")
    swept, descended = (
        solve(problem(weight, inputs), encoding, desc_act=desc_act, descent=each)[0]
        for each in (False, True)
    )
    assert output_error(encoding, weight, inputs, descended) < 0.98 * output_error(
        encoding, weight, inputs, swept
    )
    assert torch.equal(descended["scales"], descended["scales"].bfloat16().float())
    assert torch.equal(descended["scales"], swept["scales"]) != grid.symmetric


@pytest.mark.parametrize(
    "name", [name for name, kind in BLOCK_TYPES.items() if kind.grid.width > 1]
)
def test_a_solution_of_vectors_beats_rounding_and_is_on_the_grid(name):
    (weight, inputs), kind = (each[:, :256] for each in example()), BLOCK_TYPES[name]
    solved, _ = solve(problem(weight, inputs), BlockRounding(kind, search=True))
    plain = solved | {"codes": round_to(weight, kind, solved)}
    assert output_error(kind, weight, inputs, solved) < 0.8 * output_error(
        kind, weight, inputs, plain
    )
    stored = packed(kind, {part: Entry.of(values) for part, values in solved.items()}).read()
    decoded = gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[name])
    assert torch.equal(torch.from_numpy(decoded), dequantize(kind, solved))


@pytest.mark.parametrize(
    "encoding", [INT4, Encoding(FP8, (0, 0)), Encoding(FP8, (8, 128))], ids=str
)
def test_a_device_that_runs_out_of_memory_solves_smaller_pieces(encoding, monkeypatch):
    weight, inputs = example()
    task = problem(weight, inputs, 1.1 * inputs @ weight.T)
    whole, _ = solve(task, encoding)
    room, sweep = 8, gptq.sweep

    def with_little_room(weights, *others):
        if weights.shape[2] > room:
            raise torch.OutOfMemoryError
        return sweep(weights, *others)

    monkeypatch.setattr(gptq, "sweep", with_little_room)
    pieces, notes = solve(task, encoding)
    assert "smaller pieces" in notes and torch.allclose(
        pieces["scales"], whole["scales"], rtol=0.01
    )
    assert (dequantize(encoding, pieces) == dequantize(encoding, whole)).all(1).float().mean() > 0.8
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        solve(task, encoding)
    monkeypatch.setattr(
        Factors, "times_inverse", lambda _, __, rows: with_little_room(rows[None])
    )  # before any piece
    with pytest.raises(torch.OutOfMemoryError):
        solve(task, encoding)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_cache_holds_a_solution_whole_in_about_the_bytes_of_a_file(name):
    (weight, inputs), kind = (each[:, :256] for each in example()), BLOCK_TYPES[name]
    solved, _ = solve(problem(weight, inputs), BlockRounding(kind, search=True))
    compact = {key: Entry.of(part) for key, part in compacted(kind, solved).items()}
    assert {key: (part.shape, part.dtype) for key, part in compact.items()} == compact_layout(
        kind, weight.shape
    )
    for key, part in expanded(kind, compact, weight.shape).items():
        assert torch.equal(part.read(), solved[key]), key
    in_file = packed(kind, {key: Entry.of(part) for key, part in solved.items()}).nbytes
    assert sum(part.nbytes for part in compact.values()) <= in_file + 0.2 * weight.numel()
