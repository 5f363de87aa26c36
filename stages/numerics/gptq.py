"""The GPTQ solver, for a batch of layers of one shape. docs/solver.md explains the method."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from pipeline.errors import UserError, is_out_of_memory
from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.numerics.descent import Descent
from stages.numerics.grids import nonzero, spread
from stages.numerics.hessian import Damping, Factors, Hessian
from stages.numerics.moments import Moments
from stages.numerics.quantized import Parts, steps_and_offsets
from stages.numerics.rounding import Rounding, peak_of, row_chunks
from stages.numerics.row_stages import in_row_stages
from stages.numerics.sweep import block_routine, sweep

PIECE_WEIGHTS = {"cpu": 1 << 22, "cuda": 1 << 25, "mps": 1 << 24}  # that are solved at a time
PIECE_ROWS = 1024  # at the least, so that each product stays large
Note = tuple[str, str]  # a kind of trouble, and what happened


@dataclass(frozen=True)
class Problem:
    name: str
    members: Sequence[
        torch.Tensor
    ]  # float weights [N, K] that share the input, and any scale that is one per tensor
    moments: Moments  # finished
    output_moments: Sequence[
        torch.Tensor
    ] = ()  # of each member's gradients: [runs, length, length]


@dataclass(frozen=True)
class Solution:
    members: list[Parts]  # those of a Quantized, each stacked over the batch's problems
    notes: list[Note]


@dataclass(frozen=True)
class Solver:
    rounding: Rounding
    damping: Damping = Damping()
    desc_act: bool = False  # groups follow the processing order
    columns: tuple[int, ...] = ()  # groups follow this order
    descent: bool = False  # from the sweep's solution
    rows: bool = False  # later outputs make up for the errors of earlier ones, by their gradients

    @property
    def is_shuffled(self) -> bool:
        return bool((self.desc_act or self.columns) and self.rounding.encoding.group)

    @property
    def factorization(self) -> tuple[Damping, int]:
        """Solvers that agree in this can share their factors."""
        return self.damping, self.rounding.encoding.grid.width

    def factorize(self, problems: Sequence[Problem], device: torch.device) -> Factors:
        for problem, diagonal in zip(problems, _diagonals(problems), strict=True):
            if not diagonal.isfinite().all():
                raise UserError(
                    f"The input of {problem.name} holds NaN or infinity. Check the weights before it."
                )
        hessians = _hessians(problems, self.damping)
        return Factors.of(hessians, device, self.rounding.encoding.grid.width)

    def solve(self, problems: Sequence[Problem], factors: Factors, peers: Peers) -> Solution:
        """The device is waited for a few times for the batch, and never for one of its problems.

        If it runs out of memory, the rows are solved again in smaller pieces.
        """
        notes = self._troubles(problems, factors)
        batch = _Batch(self, problems, factors, peers, halvings=0)
        while True:
            try:
                return Solution(batch.solved_members(), notes)
            except Exception as error:
                # Several processes must take the same steps, so one of them cannot try again by itself.
                if not is_out_of_memory(error) or peers.count > 1 or not batch.can_be_halved:
                    raise
            if not batch.halvings:
                notes.append(
                    (
                        "smaller pieces",
                        f"{problems[0].name} ran out of memory, and was solved in pieces",
                    )
                )
            batch = replace(batch, halvings=batch.halvings + 1)

    def _troubles(self, problems: Sequence[Problem], factors: Factors) -> list[Note]:
        notes = []
        for problem, diagonal, rescue in zip(
            problems, _diagonals(problems), factors.rescues, strict=True
        ):
            name, tokens, width = problem.name, problem.moments.tokens, len(diagonal)
            if tokens < width:
                outcome = "" if tokens else ", so it was rounded plainly"
                notes.append(("starved", f"{name} saw {tokens} tokens for {width} inputs{outcome}"))
            if tokens and (dead := int((diagonal == 0).sum())):
                notes.append(
                    (
                        "dead channels",
                        f"{name} has {dead} inputs that were always zero, and rounded plainly",
                    )
                )
            if rescue:
                notes.append(("failed factorization", f"{name} needed a damping of {rescue:g}"))
        _, trouble = block_routine(factors.feedback.device, self.rounding.encoding.grid)
        if trouble:
            notes.append(("slow sweep", trouble))
        return notes


@dataclass
class _Batch:
    """One attempt at some problems. A weight's rows do not depend on each other, so they are solved in pieces."""

    solver: Solver
    problems: Sequence[Problem]
    factors: Factors
    peers: Peers
    halvings: int  # of the usual piece

    @property
    def can_be_halved(self) -> bool:
        smaller = replace(self, halvings=self.halvings + 1)
        return any(
            smaller._pieces(member) != self._pieces(member)
            for member in range(len(self.problems[0].members))
        )

    def solved_members(self) -> list[Parts]:
        targets = self._targets()
        peaks = torch.stack([peak_of(target, 1, 2) for target in targets]).amax(0)
        return [self._solved_member(member, target, peaks) for member, target in enumerate(targets)]

    def _pieces(self, member: int) -> list[slice]:
        """Each holds whole blocks of scales, and whole runs of the rows that make up for each other."""
        problem = self.problems[0]
        weight = problem.members[member]
        height, width = weight.shape
        multiple = self.solver.rounding.encoding.block[0] or 1
        if problem.output_moments:
            multiple = problem.output_moments[member].shape[1]
            if multiple % (self.solver.rounding.encoding.block[0] or 1):
                multiple = height
        usual = max(PIECE_WEIGHTS[weight.device.type] // (width * len(self.problems)), PIECE_ROWS)
        length = max((min(usual, height) >> self.halvings) // multiple, 1) * multiple
        return [slice(first, first + length) for first in range(0, height, length)]

    def _targets(self) -> list[torch.Tensor]:
        """For each member, [B, N, K]: the weights after a damped least-squares step toward their target."""
        members = range(len(self.problems[0].members))
        weights = [[problem.members[member] for problem in self.problems] for member in members]
        if self.problems[0].moments.target is None:
            return [_stacked(of_member) for of_member in weights]
        factors = Factors.of(
            _hessians(self.problems, self.solver.damping.for_drift()), self.factors.order.device
        )
        targets = [_stacked(of_member).to(torch.float32, copy=True) for of_member in weights]
        for member, index in product(members, range(len(self.problems))):
            for rows in self._pieces(member):
                pull = self.problems[index].moments.pull(weights[member][index], rows)
                targets[member][index, rows] += factors.times_inverse(index, pull)
        return targets

    def _solved_member(self, member: int, targets: torch.Tensor, peaks: torch.Tensor) -> Parts:
        output_moments = None
        if self.problems[0].output_moments:
            output_moments = _stacked([problem.output_moments[member] for problem in self.problems])
        pieces = []
        for rows in self._pieces(member):
            of_rows = None
            if output_moments is not None:
                length = output_moments.shape[2]
                of_rows = output_moments[:, rows.start // length : -(-rows.stop // length)]
            pieces.append(self._solved_piece(targets[:, rows].float(), peaks, of_rows))
        by_row = self.solver.rounding.encoding.parts_by_row
        return pieces[0] | {
            name: torch.cat([piece[name] for piece in pieces], 1) for name in by_row
        }

    def _solved_piece(
        self, weights: torch.Tensor, peaks: torch.Tensor, output_moments: torch.Tensor | None
    ) -> Parts:
        encoding = self.solver.rounding.encoding
        fitted = [self._fitted(index, weight, peaks[index]) for index, weight in enumerate(weights)]
        self.solver.rounding.check(fitted)
        batch, height, width = weights.shape
        columns, steps = weights.new_empty(2, batch, width, height)  # as the sweep takes them
        for index, parts in enumerate(fitted):
            block_steps, block_offsets = steps_and_offsets(parts)
            _transpose_in_order(weights[index], self.factors.order[index], columns[index])
            steps[index] = self._by_column(index, nonzero(block_steps), height)
            if block_offsets is not None:
                columns[index] -= self._by_column(index, block_offsets, height)
        if output_moments is None:
            levels, steps = self._swept(columns, steps)
        else:
            levels, steps = in_row_stages(columns, steps, output_moments, self._swept)
        for index, parts in enumerate(fitted):
            codes = encoding.grid.codes_of(levels[index])
            parts["codes"] = codes[self._places[index].to(codes.device)].T
            if self._descent and self._descent.groups is not None:
                parts["scales"] = steps[index, self._descent.groups[index, :, 0]].T
        return {name: _stacked([parts[name] for parts in fitted]) for name in fitted[0]}

    def _fitted(self, index: int, weight: torch.Tensor, peak: torch.Tensor) -> Parts:
        """All parts but the codes."""
        costs = self._roots[index].square()[self._places[index]]
        if self._grouping is None:
            return self.solver.rounding.parts(weight, peak, costs)
        grouping = self._grouping[index]
        parts = self.solver.rounding.parts(weight[:, grouping], peak, costs[grouping])
        return parts | {"g_idx": self._groups[index].int()}

    def _by_column(self, index: int, per_block: torch.Tensor, height: int) -> torch.Tensor:
        """[K, N], with the columns in processing order."""
        block_height = self.solver.rounding.encoding.block[0]
        per_row = spread(per_block, (block_height, 1), (height, 0)).expand(height, -1)
        return per_row.T.contiguous().index_select(
            0, self._groups[index][self.factors.order[index]]
        )

    def _swept(
        self, weights: torch.Tensor, steps: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The levels, and the steps as the descent leaves them. Each process takes a share of the rows."""
        encoding, peers = self.solver.rounding.encoding, self.peers
        routine, _ = block_routine(weights.device, encoding.grid)
        mine = (..., slice(peers.index, None, peers.count))
        own_weights, own_steps = weights[mine].contiguous(), steps[mine].contiguous()
        feedback = self.factors.feedback
        levels = sweep(
            own_weights,
            own_steps,
            feedback,
            self._roots,
            encoding.grid,
            encoding.lowest_level,
            routine,
        )

        def of_all(own: torch.Tensor) -> torch.Tensor:
            if peers.count == 1:
                return own
            whole = torch.zeros_like(weights, memory_format=torch.contiguous_format)
            whole[mine] = own
            return peers.reduce(whole)

        if not self._descent:
            return of_all(levels), steps
        self._descent.improve_(own_weights, levels, own_steps)
        return of_all(levels), of_all(own_steps)

    @cached_property
    def _roots(self) -> torch.Tensor:
        """[B, K], in processing order: the root of what a squared error costs in each column."""
        return self.factors.pivots / self.factors.pivots.amax(1, keepdim=True)

    @cached_property
    def _places(self) -> torch.Tensor:
        """[B, K]: each column's place in the processing order."""
        return self.factors.order.argsort(1)

    @cached_property
    def _grouping(self) -> torch.Tensor | None:
        """[B, K]: the columns in the order in which they make groups, unless that is their own."""
        order = self.factors.order
        if not self.solver.is_shuffled:
            return None
        return (
            order.new_tensor(self.solver.columns).expand_as(order) if self.solver.columns else order
        )

    @cached_property
    def _groups(self) -> torch.Tensor:
        """[B, K]: the group of each column."""
        order = self.factors.order
        width = order.shape[1]
        if self._grouping is None:
            places = torch.arange(width, device=order.device).expand_as(order)
        else:
            places = self._grouping.argsort(1)
        return places // (self.solver.rounding.encoding.group or width)

    @cached_property
    def _descent(self) -> Descent | None:
        if not self.solver.descent:
            return None
        encoding, feedback = self.solver.rounding.encoding, self.factors.feedback
        hessian = torch.empty_like(feedback)
        for rows in row_chunks(feedback[0], on_cpu=PIECE_WEIGHTS["cpu"]):
            hessian[:, rows] = (feedback[..., rows] * self._roots.square()[..., None]).mT @ feedback
        routine, _ = block_routine(feedback.device, encoding.grid)
        if not Descent.moves_scales(encoding, feedback.shape[1]):
            return Descent(encoding, hessian, None, routine)
        by_group = self._groups.take_along_dim(self.factors.order, 1).argsort(1)
        return Descent(encoding, hessian, by_group.unflatten(1, (-1, encoding.group)), routine)


def _hessians(problems: Sequence[Problem], damping: Damping) -> list[Hessian]:
    hessians = []
    for problem in problems:
        gram = problem.moments.gram
        tokens = problem.moments.tokens * problem.moments.worth
        hessians.append(Hessian(problem.name, gram, damping.added_to(gram.diagonal(), tokens)))
    return hessians


def _diagonals(problems: Sequence[Problem]) -> torch.Tensor:
    return torch.stack([problem.moments.gram.diagonal() for problem in problems]).cpu()


def _stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0][None]


def _transpose_in_order(matrix: torch.Tensor, order: torch.Tensor, out: torch.Tensor) -> None:
    """[K, N] from [N, K], a few rows at a time, so that the transposing stays in the processor's cache."""
    for rows in row_chunks(matrix, 16):
        out[:, rows] = matrix[rows].index_select(1, order).T
