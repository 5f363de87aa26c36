"""The GPTQ solver, for a batch of layers of one shape. docs/solver.md explains the method."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.numerics.descent import Descent
from stages.numerics.hessian import DAMPING, Factors, Hessian, Moments
from stages.numerics.products import mirrored
from stages.numerics.quantized import steps_and_offsets
from stages.numerics.rounding import Rounding, peak_of, row_chunks
from stages.numerics.row_stages import in_row_stages
from stages.numerics.sweep import BlockRoutine, block_routine, sweep


@dataclass(frozen=True)
class Method:
    """What the pass over the model adds to plain GPTQ."""

    drift: bool = False  # aim at the float model's outputs, not at its weights
    residual: bool = False  # and at closing the gap between the residual streams
    emphasis: bool = False  # weigh tokens by how much their error matters
    fast_products: bool = True  # in bfloat16, where the device has it
    across_rows: bool = False  # later outputs make up for the errors of earlier ones, by their gradients
    gradient_emphasis: bool = False  # a token matters by its gradient
    tied: bool = False  # the head's solution will be the embedding too

    @property
    def needs_sensitivity(self) -> bool:
        return self.across_rows or self.gradient_emphasis


@dataclass(frozen=True)
class Problem:
    name: str
    members: Sequence[torch.Tensor]  # float weights [N, K] that share the input
    moments: Moments
    target_is_input: bool  # T is the float model's input, or else the wanted output
    output_moments: Sequence[torch.Tensor] = ()  # of each member's gradients: [runs, length, length]


@dataclass(frozen=True)
class Solution:
    members: list[dict[str, torch.Tensor]]  # the parts of a Quantized each
    notes: dict[str, str]  # by kind of trouble


@dataclass(frozen=True)
class Solver:
    rounding: Rounding
    damping: float = DAMPING  # of the Hessian's mean diagonal
    desc_act: bool = False  # groups follow the processing order
    guarded: bool = True  # damp further where tokens are few
    cautious: bool = False  # and for text that is unlike the samples
    columns: tuple[int, ...] = ()  # groups follow this order
    descends: bool = False  # from the sweep's solution

    @property
    def is_shuffled(self) -> bool:
        return bool((self.desc_act or self.columns) and self.rounding.encoding.group)

    def solve(self, problems: Sequence[Problem], peers: Peers) -> list[Solution]:
        """The device is waited for a few times for the batch, and never for one of its problems."""
        return self._solve(problems, *self._factorized(problems), peers)

    def solve_in_runs(self, problem: Problem, runs: Iterable[torch.Tensor], peers: Peers) -> Iterator[Solution]:
        """For a weight that comes as runs of its rows, in place of the problem's members. They share one factor."""
        hessians, factors, notes = self._factorized([problem])
        for rows in runs:
            yield from self._solve([replace(problem, members=[rows])], hessians, factors.copy(), notes, peers)

    def _factorized(self, problems: Sequence[Problem]) -> tuple[list[Hessian], Factors, list[dict[str, str]]]:
        hessians = [self._hessian(problem) for problem in problems]
        notes = _troubles(problems, hessians)
        factors = Factors.of(hessians, self.damping, self.rounding.encoding.grid.width)
        for problem, own, damping in zip(problems, notes, factors.dampings, strict=True):
            if damping != self.damping:
                own["failed factorization"] = f"{problem.name} needed a damping of {damping:g}"
        return hessians, factors, notes

    def _solve(
        self,
        problems: Sequence[Problem],
        hessians: Sequence[Hessian],
        factors: Factors,
        notes: Sequence[dict[str, str]],
        peers: Peers,
    ) -> list[Solution]:
        grid, balanced = self.rounding.encoding.grid, bool(self.rounding.encoding.inputs)
        prepared = [
            self._prepare(*each) for each in zip(problems, hessians, factors.rising, factors.lower, strict=True)
        ]
        self.rounding.check([parts for each in prepared for parts in each.parts])
        weights, steps = _stacked([each.weights for each in prepared]), _stacked([each.steps for each in prepared])
        feedback = factors.into_feedback()
        if grid.width > 1:
            feedback.diagonal(dim1=1, dim2=2).copy_(_stacked([each.importance for each in prepared]))
        routine, trouble = block_routine(weights.device, grid)

        descent = self._descent(feedback, prepared, routine) if self.descends else None

        def solve_rows(weights: torch.Tensor, steps: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            mine = (..., slice(peers.index, None, peers.count))  # the rows of one sweep are independent
            own_weights, own_steps = weights[mine].contiguous(), steps[mine].contiguous()
            levels = sweep(own_weights, feedback, own_steps, grid, balanced, routine)
            if descent:
                descent.improve_(own_weights, levels, own_steps)

            def of_all(own: torch.Tensor) -> torch.Tensor:
                if peers.count == 1:
                    return own
                (whole := torch.zeros_like(weights))[mine] = own
                return peers.reduce(whole)

            return of_all(levels), of_all(own_steps) if descent else steps

        if problems[0].output_moments:
            moments = [_stacked(each) for each in zip(*(problem.output_moments for problem in problems), strict=True)]
            levels, steps = in_row_stages(weights, steps, moments, solve_rows)
        else:
            levels, steps = solve_rows(weights, steps)
        solutions = []
        for index, (problem, each, own) in enumerate(zip(problems, prepared, notes, strict=True)):
            found = {"codes": grid.codes_of(levels[index])[each.order.argsort()]}
            if descent and descent.groups is not None:
                found["scales"] = steps[index, descent.groups[index, :, 0]]
            members = [dict(parts) for parts in each.parts]
            for name, values in found.items():
                for parts, rows in zip(members, values.T.split([*map(len, problem.members)]), strict=True):
                    parts[name] = rows.contiguous()
            solutions.append(Solution(members, own | ({"slow sweep": trouble} if trouble else {})))
        return solutions

    def _descent(self, feedback: torch.Tensor, prepared: Sequence[_Prepared], routine: BlockRoutine) -> Descent:
        encoding, width = self.rounding.encoding, feedback.shape[1]
        hessian = feedback.mT @ (_stacked([each.importance for each in prepared])[..., None] * feedback)
        if not Descent.moves_scales(encoding, width):
            return Descent(encoding, hessian, None, routine)
        usual = torch.arange(width, device=feedback.device) // encoding.group
        groups = _stacked([each.parts[0].get("g_idx", usual)[each.order].argsort() for each in prepared])
        return Descent(encoding, hessian, groups.unflatten(1, (-1, encoding.group)), routine)

    def _hessian(self, problem: Problem) -> Hessian:
        folds, tokens = mirrored(problem.moments.gram), max(problem.moments.tokens, 1)
        damping = DAMPING_PER_MISSING_TOKEN * folds.shape[1] / tokens if self.guarded else 0.0
        return Hessian(problem.name, folds, min(damping + (RELATIVE_DAMPING if self.cautious else 0.0), 1.0))

    def _prepare(self, problem: Problem, hessian: Hessian, rising: torch.Tensor, lower: torch.Tensor) -> _Prepared:
        weight, folds, cross = torch.cat(list(problem.members)).float(), hessian.folds, problem.moments.cross
        if cross.numel():
            pulls = weight @ (cross - folds) if problem.target_is_input else cross - weight @ folds
            weight[:, rising] += _correction(pulls[:, :, rising], lower)
            del pulls

        # From here on columns are in processing order, the most important first.
        order, pivots = rising.flip(0), lower.diagonal().flip(0)
        back, importance = order.argsort(), (pivots / pivots.max()).square()
        grouped = order.new_tensor(self.columns) if self.columns else order if self.is_shuffled else slice(None)
        fitted, costs = weight[:, grouped], importance[back][grouped]
        peak, heights = peak_of(weight), [len(member) for member in problem.members]
        parts = [self.rounding.parts(member, peak, costs) for member in fitted.split(heights)]
        if isinstance(grouped, torch.Tensor):
            parts = [each | {"g_idx": (grouped.argsort() // self.rounding.encoding.group).int()} for each in parts]
        steps = torch.empty_like(weight)
        for each, member, own_steps in zip(parts, weight.split(heights), steps.split(heights), strict=True):
            own_steps[:], offsets = steps_and_offsets(self.rounding.encoding, each, member.shape)
            if offsets is not None:
                member -= offsets
        return _Prepared(_columns(weight, order), _columns(steps, order), order, importance, parts)


# The share of its own diagonal that a Hessian gains for each input that a token must account for, and in any case.
DAMPING_PER_MISSING_TOKEN, RELATIVE_DAMPING = 0.25, 0.2


@dataclass(frozen=True)
class _Prepared:
    weights: torch.Tensor  # [K, N], as `sweep` takes them
    steps: torch.Tensor
    order: torch.Tensor
    importance: torch.Tensor  # of a squared error in each column
    parts: list[dict[str, torch.Tensor]]


def _troubles(problems: Sequence[Problem], hessians: Sequence[Hessian]) -> list[dict[str, str]]:
    found = []
    for problem, diagonal in zip(problems, torch.stack([each.diagonal for each in hessians]).cpu(), strict=True):
        if not diagonal.isfinite().all():
            raise UserError(f"The input of {problem.name} holds NaN or infinity. Check the weights before it.")
        tokens, width, notes = problem.moments.tokens, len(diagonal), {}
        if tokens < width:
            rounded = "" if tokens else ", so it was rounded plainly"
            notes["starved"] = f"{problem.name} saw {tokens} tokens for {width} inputs{rounded}"
        if tokens and (dead := int((diagonal == 0).sum())):
            notes["dead channels"] = f"{problem.name} has {dead} inputs that were always zero, and rounded plainly"
        found.append(notes)
    return found


def _stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0][None]


def _columns(matrix: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """[K, N] from [N, K], a few rows at a time, so that the transposing stays in the processor's cache."""
    result = matrix.new_empty(matrix.shape[::-1])
    for rows in row_chunks(matrix, 16):
        result[:, rows] = matrix[rows].index_select(1, order).T
    return result


def _correction(pulls: torch.Tensor, lower: torch.Tensor) -> torch.Tensor:
    """The least-squares step toward the target, shrunk to the share of it that both folds [2, N, K] agree on."""
    first, second = torch.linalg.solve_triangular(lower.T, pulls.flatten(0, 1), upper=True, left=False).chunk(2)
    return torch.linalg.solve_triangular(lower, (first + second) * _trust(first, second), upper=False, left=False)


def _trust(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """1 if the two steps are the same, and 0 if they are unrelated."""
    return (4 * (first * second).sum() / (first + second).square().sum().clamp(min=1e-30)).clamp(0, 1)
