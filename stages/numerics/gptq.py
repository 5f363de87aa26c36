"""The GPTQ solver, for a batch of layers of one shape. docs/solver.md explains the method.

In shapes, B counts the problems of a batch, N a weight's rows (outputs), and K its columns
(inputs). The *processing order* is that in which the columns are rounded. A batch has several
problems where experts are solved together.

A weight is level * step + offset, so its *step* is its block's whole scale. The scales are fitted
first. The *sweep*, GPTQ's loop over the columns, then chooses the levels, and the *descent* may
improve on both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pipeline.errors import UserError, is_out_of_memory
from pipeline.lazy import torch
from pipeline.peers import Peers
from stages.numerics.descent import Descent
from stages.numerics.grids import Encoding, nonzero, spread
from stages.numerics.hessian import Damping, Factors, Hessian
from stages.numerics.moments import Moments
from stages.numerics.quantized import Parts, steps_and_offsets
from stages.numerics.rounding import Rounding, peak_of, row_chunks
from stages.numerics.row_stages import in_row_stages
from stages.numerics.sweep import block_routine, sweep

# How many weights are solved at a time, by the kind of device.
PIECE_WEIGHTS = {"cpu": 1 << 22, "cuda": 1 << 25, "mps": 1 << 24}
PIECE_ROWS = 1024  # at the least, so that each product stays large
Note = tuple[str, str]  # a kind of trouble, and what happened


@dataclass(frozen=True)
class Problem:
    """Some weights that read the same input, with the moments of that input."""

    name: str
    # Float weights [N, K]. They also share any scale that is one per tensor.
    members: Sequence[torch.Tensor]
    moments: Moments  # after `Moments.finish`
    # For each member, the moments of its outputs' gradients: [runs, length, length], with a
    # block for each run of neighbouring rows. If they are given, `row_stages.py` solves the rows.
    output_moments: Sequence[torch.Tensor] = ()


@dataclass(frozen=True)
class Solution:
    # For each member, the parts of a Quantized. Each part is stacked over the batch's problems.
    members: list[Parts]
    notes: list[Note]


@dataclass(frozen=True)
class Solver:
    """Chooses codes that keep a layer's outputs near the float layer's."""

    rounding: Rounding
    damping: Damping = Damping()
    # Columns are always rounded by falling diagonal. These two say only which share a scale: the
    # neighbours in the processing order, or in the order that a format will store. Both make a
    # g_idx.
    desc_act: bool = False
    columns: tuple[int, ...] = ()
    descent: bool = False  # improve on the sweep's solution
    # Asks the caller to fill `Problem.output_moments`. The solver itself looks only at those.
    rows: bool = False

    @property
    def is_shuffled(self) -> bool:
        """Whether groups are made of columns that are not neighbours in the weight."""
        reorders_columns = bool(self.desc_act or self.columns)
        return reorders_columns and bool(self.rounding.encoding.group)

    @property
    def factorization(self) -> tuple[Damping, int]:
        """What the factors depend on. Solvers that agree in this can share theirs."""
        return self.damping, self.rounding.encoding.grid.width

    def factorize(self, problems: Sequence[Problem], device: torch.device) -> Factors:
        """Damps and factorizes each problem's Hessian."""
        for problem, diagonal in zip(problems, _diagonals(problems), strict=True):
            if not diagonal.isfinite().all():
                raise UserError(
                    f"The input of {problem.name} holds NaN or infinity. "
                    "Check the weights before it."
                )
        hessians = _hessians(problems, self.damping)
        return Factors.of(hessians, device, self.rounding.encoding.grid.width)

    def solve(self, problems: Sequence[Problem], factors: Factors, peers: Peers) -> Solution:
        """Solves a batch of problems. If memory runs out, it tries again in smaller pieces.

        `factors` come from `factorize`, of this solver or one with the same `factorization`. It
        synchronizes with a GPU a few times for the whole batch, and never for each problem.
        """
        notes = self._troubles(problems, factors)
        batch = _Batch(self, problems, factors, peers, halvings=0)
        while True:
            try:
                return Solution(batch.solved_members(), notes)
            except Exception as error:
                # Several processes must take the same steps, so none can try again by itself.
                if not is_out_of_memory(error) or peers.count > 1 or not batch.can_be_halved:
                    raise
            if batch.halvings == 0:
                message = f"{problems[0].name} ran out of memory, and was solved in pieces"
                notes.append(("smaller pieces", message))
            batch = replace(batch, halvings=batch.halvings + 1)

    def _troubles(self, problems: Sequence[Problem], factors: Factors) -> list[Note]:
        """Notes what will make the solution worse, or slower, than usual."""
        notes = []
        diagonals = _diagonals(problems)
        for problem, diagonal, rescue in zip(problems, diagonals, factors.rescues, strict=True):
            name = problem.name
            tokens = problem.moments.tokens
            width = len(diagonal)
            if tokens < width:
                message = f"{name} saw {tokens} tokens for {width} inputs"
                if not tokens:
                    message += ", so it was rounded plainly"
                notes.append(("starved", message))
            dead = int((diagonal == 0).sum())
            if tokens and dead:
                message = f"{name} has {dead} inputs that were always zero, and rounded plainly"
                notes.append(("dead channels", message))
            if rescue:
                notes.append(("failed factorization", f"{name} needed a damping of {rescue:g}"))
        _, kernel_trouble = block_routine(factors.feedback.device, self.rounding.encoding.grid)
        if kernel_trouble:
            notes.append(("slow sweep", kernel_trouble))
        return notes


@dataclass
class _Batch:
    """One attempt at solving some problems.

    A weight's rows do not depend on each other, so they are solved in pieces. In the methods,
    `member` numbers a weight within its problem, and `index` a problem within the batch.
    """

    solver: Solver
    problems: Sequence[Problem]
    factors: Factors
    peers: Peers
    halvings: int  # how often the usual piece is halved

    @property
    def _encoding(self) -> Encoding:
        return self.solver.rounding.encoding

    @property
    def can_be_halved(self) -> bool:
        smaller = replace(self, halvings=self.halvings + 1)
        members = range(len(self.problems[0].members))
        return any(smaller._pieces(member) != self._pieces(member) for member in members)

    def solved_members(self) -> list[Parts]:
        targets = self._targets()
        member_peaks = [peak_of(target, 1, 2) for target in targets]
        peaks = torch.stack(member_peaks).amax(0)  # [B]: over all members of each problem
        return [self._solved_member(member, target, peaks) for member, target in enumerate(targets)]

    def _pieces(self, member: int) -> list[slice]:
        """Cuts a member's rows into the pieces that are solved at a time.

        Each holds whole blocks of scales, and whole runs of the rows that make up for each other.
        """
        problem = self.problems[0]
        weight = problem.members[member]
        height, width = weight.shape

        block_height = self._encoding.block[0] or 1
        rows_together = block_height
        if problem.output_moments:
            run_length = problem.output_moments[member].shape[1]
            rows_together = run_length if run_length % block_height == 0 else height

        fitting_rows = PIECE_WEIGHTS[weight.device.type] // (width * len(self.problems))
        usual_rows = min(max(fitting_rows, PIECE_ROWS), height)
        wanted_rows = usual_rows >> self.halvings
        length = max(wanted_rows // rows_together, 1) * rows_together
        return [slice(first, first + length) for first in range(0, height, length)]

    def _targets(self) -> list[torch.Tensor]:
        """Returns, for each member, the weights [B, N, K] that are to be rounded.

        If the moments have a target T, as with the part "drift", each weight W is replaced by
        W + (T - Z W')' Z (Z'Z + damping)^-1, for the inputs Z.
        """
        members = range(len(self.problems[0].members))
        weights = []  # by member, and then by problem
        for member in members:
            weights.append([problem.members[member] for problem in self.problems])
        if self.problems[0].moments.target is None:
            return [_stacked(member_weights) for member_weights in weights]

        hessians = _hessians(self.problems, self.solver.damping.for_drift())
        factors = Factors.of(hessians, self.factors.order.device)
        targets = [
            _stacked(member_weights).to(torch.float32, copy=True) for member_weights in weights
        ]
        for member in members:
            for index, problem in enumerate(self.problems):
                for rows in self._pieces(member):
                    pull = problem.moments.pull(weights[member][index], rows)
                    targets[member][index, rows] += factors.times_inverse(index, pull)
        return targets

    def _solved_member(self, member: int, targets: torch.Tensor, peaks: torch.Tensor) -> Parts:
        output_moments = None
        if self.problems[0].output_moments:
            output_moments = _stacked([problem.output_moments[member] for problem in self.problems])

        pieces = []
        for rows in self._pieces(member):
            piece_moments = None
            if output_moments is not None:
                run_length = output_moments.shape[2]
                runs = slice(rows.start // run_length, math.ceil(rows.stop / run_length))
                piece_moments = output_moments[:, runs]
            pieces.append(self._solved_piece(targets[:, rows].float(), peaks, piece_moments))

        parts = dict(pieces[0])  # what is not by row is the same in every piece
        for name in self._encoding.parts_by_row:
            parts[name] = torch.cat([piece[name] for piece in pieces], 1)
        return parts

    def _solved_piece(
        self, weights: torch.Tensor, peaks: torch.Tensor, output_moments: torch.Tensor | None
    ) -> Parts:
        """Fits the scales of some rows [B, N, K], and then chooses their codes."""
        fitted = [self._fitted(index, weight, peaks[index]) for index, weight in enumerate(weights)]
        self.solver.rounding.check(fitted)

        columns, steps = self._sweep_inputs(weights, fitted)
        if output_moments is None:
            levels, steps = self._swept(columns, steps)
        else:
            levels, steps = in_row_stages(columns, steps, output_moments, self._swept)

        for index, parts in enumerate(fitted):
            codes = self._encoding.grid.codes_of(levels[index])
            places = self._places[index].to(codes.device)
            parts["codes"] = codes[places].T
            if self._descent and self._descent.groups is not None:  # it has changed the scales
                first_columns = self._descent.groups[index, :, 0]
                parts["scales"] = steps[index, first_columns].T

        stacked = {}
        for name in fitted[0]:
            stacked[name] = _stacked([parts[name] for parts in fitted])
        return stacked

    def _fitted(self, index: int, weight: torch.Tensor, peak: torch.Tensor) -> Parts:
        """Returns all of a weight's parts but the codes.

        `peak` is the largest magnitude in its problem, for a per-tensor or NVFP4 global scale.
        """
        costs = self._costs[index]
        if self._grouping is None:
            return self.solver.rounding.parts(weight, peak, costs)
        grouping = self._grouping[index]
        parts = self.solver.rounding.parts(weight[:, grouping], peak, costs[grouping])
        return parts | {"g_idx": self._groups[index].int()}

    def _sweep_inputs(
        self, weights: torch.Tensor, fitted: Sequence[Parts]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the weights less their offsets, and their steps, as the sweep takes them.

        Both are [B, K, N], with the columns in processing order.
        """
        batch, height, width = weights.shape
        columns, steps = weights.new_empty(2, batch, width, height)
        for index, parts in enumerate(fitted):
            block_steps, block_offsets = steps_and_offsets(parts)
            _transpose_in_order(weights[index], self.factors.order[index], out=columns[index])
            steps[index] = self._by_column(index, nonzero(block_steps), height)
            if block_offsets is not None:
                columns[index] -= self._by_column(index, block_offsets, height)
        return columns, steps

    def _by_column(self, index: int, per_block: torch.Tensor, height: int) -> torch.Tensor:
        """Spreads a value for each block to [K, N], with the columns in processing order."""
        block_height = self._encoding.block[0]
        per_row = spread(per_block, (block_height, 1), (height, 0)).expand(height, -1)
        groups_in_order = self._groups[index][self.factors.order[index]]
        return per_row.T.contiguous().index_select(0, groups_in_order)

    def _swept(
        self, weights: torch.Tensor, steps: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the levels, and the steps as the descent leaves them.

        Each process takes a share of the rows, and all get the whole result.
        """
        grid = self._encoding.grid
        low = self._encoding.lowest_level
        peers = self.peers
        routine, _ = block_routine(weights.device, grid)
        my_rows = slice(peers.index, None, peers.count)
        my_weights = weights[..., my_rows].contiguous()
        my_steps = steps[..., my_rows].contiguous()
        feedback = self.factors.feedback
        my_levels = sweep(my_weights, my_steps, feedback, self._roots, grid, low, routine)

        def gathered(my_share: torch.Tensor) -> torch.Tensor:
            if peers.count == 1:
                return my_share
            whole = torch.zeros_like(weights, memory_format=torch.contiguous_format)
            whole[..., my_rows] = my_share
            return peers.reduce(whole)  # a sum, to which the others give zeros for these rows

        if not self._descent:
            return gathered(my_levels), steps
        self._descent.improve_(my_weights, my_levels, my_steps)
        return gathered(my_levels), gathered(my_steps)

    @cached_property
    def _roots(self) -> torch.Tensor:
        """[B, K], in processing order: the root of what a squared error costs in each column."""
        return self.factors.pivots / self.factors.pivots.amax(1, keepdim=True)

    @cached_property
    def _costs(self) -> torch.Tensor:
        """[B, K], in the weight's own order: what a squared error costs in each column."""
        return self._roots.square().gather(1, self._places)

    @cached_property
    def _places(self) -> torch.Tensor:
        """[B, K]: each column's place in the processing order."""
        return self.factors.order.argsort(1)

    @cached_property
    def _grouping(self) -> torch.Tensor | None:
        """[B, K]: the columns in the order in which they make groups, or None if in their own."""
        if not self.solver.is_shuffled:
            return None
        order = self.factors.order
        if self.solver.columns:
            return order.new_tensor(self.solver.columns).expand_as(order)
        return order

    @cached_property
    def _groups(self) -> torch.Tensor:
        """[B, K]: the group of each column."""
        order = self.factors.order
        width = order.shape[1]
        if self._grouping is None:
            places = torch.arange(width, device=order.device).expand_as(order)
        else:
            places = self._grouping.argsort(1)
        return places // (self._encoding.group or width)

    @cached_property
    def _descent(self) -> Descent | None:
        if not self.solver.descent:
            return None
        encoding = self._encoding
        feedback = self.factors.feedback
        # The damped Hessian, in processing order and up to a factor, from its factors.
        hessian = torch.empty_like(feedback)
        costs = self._roots.square()[..., None]
        for rows in row_chunks(feedback[0], on_cpu=PIECE_WEIGHTS["cpu"]):
            hessian[:, rows] = (feedback[..., rows] * costs).mT @ feedback

        routine, _ = block_routine(feedback.device, encoding.grid)
        groups = None
        if Descent.moves_scales(encoding, feedback.shape[1]):
            groups_in_order = self._groups.take_along_dim(self.factors.order, 1)
            groups = groups_in_order.argsort(1).unflatten(1, (-1, encoding.group))
        return Descent(encoding, hessian, groups, routine)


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
    """Stacks the tensors, without a copy if there is only one."""
    if len(tensors) > 1:
        return torch.stack(list(tensors))
    return tensors[0][None]


def _transpose_in_order(matrix: torch.Tensor, order: torch.Tensor, out: torch.Tensor) -> None:
    """Writes a matrix [N, K] to `out` [K, N], with its columns in that order.

    It takes a few rows at a time, so that the transposing stays in the processor's cache.
    """
    for rows in row_chunks(matrix, multiple=16):
        out[:, rows] = matrix[rows].index_select(1, order).T
