"""The GPTQ solver, for a batch of layers of one shape. docs/accuracy.md explains the method."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.numerics.products import add_gram, add_product, evened, mirrored
from stages.numerics.quantized import steps_and_offsets
from stages.numerics.rounding import Rounding, peak_of, row_chunks
from stages.numerics.row_stages import in_row_stages
from stages.numerics.sweep import block_routine, sweep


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


class Moments:
    """Sums over tokens: Z'Z of a layer's inputs and, if it has a target T, T'Z.

    With a target they are kept in two folds, whose agreement tells how much of a correction is more than noise.
    """

    def __init__(self, width: int, target_width: int, device: torch.device, dtype: torch.dtype) -> None:
        self.gram = torch.zeros(2 if target_width else 1, width, width, device=device)
        self.cross = torch.zeros(2, target_width, width, device=device)
        self.tokens = torch.zeros(1, dtype=torch.int64, device=device)
        self.dtype = dtype

    def add(self, fold: int, inputs: torch.Tensor, target: torch.Tensor | None, emphasis: torch.Tensor | None) -> None:
        """inputs [tokens, K], target [tokens, target width], emphasis [tokens, 1]: a factor on each token's error."""
        self.tokens += len(inputs)
        inputs = evened(inputs.float() if emphasis is None else inputs * emphasis)
        add_gram(self.gram[fold % len(self.gram)], inputs, self.dtype)
        if target is not None:
            target = evened(target.float() if emphasis is None else target * emphasis)
            add_product(self.cross[fold % 2], target, inputs, self.dtype)

    def reduce(self, peers: Peers) -> None:
        for total in (self.gram, self.cross, self.tokens):
            if total.numel():
                peers.reduce(total)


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
    damping: float = 0.01  # of the Hessian's mean diagonal
    desc_act: bool = False  # groups follow the processing order
    guarded: bool = True  # damp further where tokens are few
    cautious: bool = False  # and for text that is unlike the samples

    def solve(self, problems: Sequence[Problem], peers: Peers) -> list[Solution]:
        prepared = [self._prepare(problem) for problem in problems]
        weights, feedback, steps = map(_stacked, zip(*(each.arguments for each in prepared), strict=True))
        grid, balanced = self.rounding.encoding.grid, bool(self.rounding.encoding.inputs)
        routine, trouble = block_routine(weights.device, grid)

        def levels_for(weights: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
            mine = (..., slice(peers.index, None, peers.count))  # the rows of one sweep are independent
            own = sweep(weights[mine].contiguous(), feedback, steps[mine].contiguous(), grid, balanced, routine)
            if peers.count == 1:
                return own
            levels = torch.zeros_like(weights)
            levels[mine] = own
            return peers.reduce(levels)

        if problems[0].output_moments:
            moments = [_stacked(each) for each in zip(*(problem.output_moments for problem in problems), strict=True)]
            levels = in_row_stages(weights, steps, moments, levels_for)
        else:
            levels = levels_for(weights, steps)
        solutions = []
        for problem, each, solved in zip(problems, prepared, levels, strict=True):
            codes = grid.encode_(solved)[each.order.argsort()].T.split([len(member) for member in problem.members])
            members = [parts | {"codes": rows.contiguous()} for parts, rows in zip(each.parts, codes, strict=True)]
            solutions.append(Solution(members, each.notes | ({"slow sweep": trouble} if trouble else {})))
        return solutions

    def _prepare(self, problem: Problem) -> _Prepared:
        weight = torch.cat(list(problem.members)).float()
        folds = mirrored(problem.moments.gram)
        diagonal, notes = folds.diagonal(dim1=1, dim2=2).sum(0), {}
        if not diagonal.isfinite().all():
            raise UserError(f"The input of {problem.name} holds NaN or infinity. Check the weights before it.")
        tokens, width = int(problem.moments.tokens), weight.shape[1]
        if tokens < width:
            rounded = "" if tokens else ", so it was rounded plainly"
            notes["starved"] = f"{problem.name} saw {tokens} tokens for {width} inputs{rounded}"
        if tokens and (dead := int((diagonal == 0).sum())):
            notes["dead channels"] = f"{problem.name} has {dead} inputs that were always zero, and rounded plainly"
        rising = diagonal.argsort(stable=True)
        doubt = (SCARCITY * width / max(tokens, 1) if self.guarded else 0.0) + (CAUTION if self.cautious else 0.0)
        lower, damping = damped_factor(_summed_in_order(folds, rising), self.damping, min(doubt, 1.0), problem.name)
        if damping != self.damping:
            notes["failed factorization"] = f"{problem.name} needed a damping of {damping:g}"
        if problem.moments.cross.numel():
            cross = problem.moments.cross
            pulls = weight @ (cross - folds) if problem.target_is_input else cross - weight @ folds
            weight[:, rising] += _correction(pulls[:, :, rising], lower)

        # From here on columns are in processing order, the most important first. H = R R' with R upper triangular.
        order, factor = rising.flip(0), lower.flip(0, 1)
        del lower  # for wide layers these matrices are most of the memory
        back = order.argsort()
        importance = (factor.diagonal() / factor.diagonal().max()).square()
        shuffled = self.desc_act and bool(self.rounding.encoding.group)
        fitted, costs = (weight[:, order], importance) if shuffled else (weight, importance[back])
        peak, heights = peak_of(weight), [len(member) for member in problem.members]
        parts = [self.rounding.parts(member, peak, costs) for member in fitted.split(heights)]
        if shuffled:
            parts = [each | {"g_idx": (back // self.rounding.encoding.group).int()} for each in parts]
        steps = torch.empty_like(weight)
        for each, member, own_steps in zip(parts, weight.split(heights), steps.split(heights), strict=True):
            own_steps[:], offsets = steps_and_offsets(self.rounding.encoding, each, member.shape)
            if offsets is not None:
                member -= offsets
        feedback = factor.div_(factor.diagonal().clone()).T.contiguous()
        return _Prepared((_columns(weight, order), feedback, _columns(steps, order)), order, parts, notes)


SCARCITY = 0.25  # the share of its own diagonal that a Hessian gains, per input that each token must account for
CAUTION = 0.2  # and that it gains whatever the tokens


@dataclass(frozen=True)
class _Prepared:
    arguments: tuple[torch.Tensor, ...]  # of `sweep`
    order: torch.Tensor
    parts: list[dict[str, torch.Tensor]]
    notes: dict[str, str]


def _stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0][None]


def _summed_in_order(folds: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    total = torch.empty_like(folds[0])
    for rows in row_chunks(total):
        torch.index_select(folds[:, order[rows]].sum(0), 1, order, out=total[rows])
    return total


def _columns(matrix: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """[K, N] from [N, K], a few rows at a time, so that the transposing stays in the processor's cache."""
    result = matrix.new_empty(matrix.shape[::-1])
    for rows in row_chunks(matrix, 16):
        result[:, rows] = matrix[rows].index_select(1, order).T
    return result


def column_costs(hessian: torch.Tensor, is_solved: bool, doubt: float = 0) -> torch.Tensor:
    """Of a squared rounding error in each column: its pivot for a solver, and its diagonal for plain rounding."""
    if not is_solved:
        return hessian.diagonal().clone()
    rising = hessian.diagonal().argsort(stable=True)
    return (
        damped_factor(hessian[rising][:, rising], Solver.damping, doubt, "a layer")[0]
        .diagonal()
        .square()[rising.argsort()]
    )


def damped_factor(hessian: torch.Tensor, damping: float, doubt: float, name: str) -> tuple[torch.Tensor, float]:
    """The lower Cholesky factor, and the damping that it took. Overwrites the diagonal, which grows by `doubt` too."""
    diagonal = hessian.diagonal().clone()
    mean = float(diagonal.mean()) or 1.0
    while damping < 1e4:
        hessian.diagonal().copy_(diagonal * (1 + doubt) + damping * mean)
        lower, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            return lower, damping
        damping *= 10
    raise UserError(f"The Hessian of {name} cannot be factorized. Leave it float with quant.exclude.")


def _correction(pulls: torch.Tensor, lower: torch.Tensor) -> torch.Tensor:
    """The least-squares step toward the target, shrunk to the share of it that both folds [2, N, K] agree on."""
    first, second = torch.linalg.solve_triangular(lower.T, pulls.flatten(0, 1), upper=True, left=False).chunk(2)
    both = first + second
    trust = (4 * (first * second).sum() / both.square().sum().clamp(min=1e-30)).clamp(0, 1)
    return torch.linalg.solve_triangular(lower, both * trust, upper=False, left=False)
