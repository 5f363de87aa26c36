"""The solutions of one layer, as they are found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from pipeline.entry import Entry
from pipeline.errors import UserError, is_out_of_memory
from stages.models.table import FusedSet, WeightInfo
from stages.numerics.compact import compacted
from stages.numerics.gptq import Note, Problem, Solver
from stages.numerics.grids import Encoding
from stages.numerics.hessian import Factors
from stages.numerics.moments import Moments, Target
from stages.numerics.quantized import Parts
from stages.passes.footprint import TABLE_RUN
from stages.passes.input_squares import InputSquares
from stages.passes.method import Request
from stages.passes.solutions import Solutions, solved_weight
from stages.runtime.layer import Layer
from stages.runtime.linear import ReferenceLinear
from stages.runtime.runner import Runner

TOKEN_POWER = 0.25  # half of what the theory asks for, so that a few tokens do not decide


@dataclass(frozen=True)
class _Task:
    """The part of a request that one step can solve. Its sets are solved as a batch."""

    request: Request
    sets: list[FusedSet]


class LayerSolutions:
    """It solves what the walk lacks of a layer, and puts each request's solution into the cache once it is whole."""

    def __init__(self, solutions: Solutions, layer: int, runner: Runner) -> None:
        self.method, self._solutions, self._layer, self._runner = (
            solutions.method,
            solutions,
            layer,
            runner,
        )
        self._device, self._peers = solutions.walk.ctx.device, solutions.walk.ctx.peers
        self._open = solutions.missing(layer)
        self._found: dict[Request, dict[str, Parts]] = defaultdict(
            dict
        )  # compact, and by the names of weights
        self._notes: dict[Request, list[Note]] = defaultdict(list)
        self._uninstalled: dict[WeightInfo, tuple[Parts, Encoding]] = {}
        self.is_recorded = solutions.record(layer) is not None
        self._measures = not (self.is_recorded or self.method.sequential)
        self._squares = InputSquares()
        if self.method.sequential:
            self._read_cached()

    @property
    def is_complete(self) -> bool:
        """Whether the layer has only to be passed through."""
        return not (self._open or self._measures)

    @property
    def unsolved(self) -> list[WeightInfo]:
        names = (
            name
            for request in self._open
            for name in request.names
            if name not in self._found[request]
        )
        return [self._solutions.infos[name] for name in dict.fromkeys(names)]

    def unsolved_among(self, infos: Iterable[WeightInfo]) -> list[WeightInfo]:
        unsolved = set(self.unsolved)
        return [info for info in infos if info in unsolved]

    def wants_inputs_of(self, infos: Iterable[WeightInfo]) -> bool:
        return self._measures or bool(self.unsolved_among(infos))

    def see(self, infos: Sequence[WeightInfo], inputs: torch.Tensor) -> None:
        """Is shown each batch's inputs [tokens, K] of weights that share them."""
        if self._measures:
            self._squares.add(infos, inputs)

    def moments(self, width: int, target: Target, count: int = 1) -> Moments:
        """`count` such sums are held at once."""
        target = target if self.method.drift else None
        home = self._runner.budget.home_for_sums(count * Moments.size(width, target))
        return Moments(width, target, home, self._runner.dtype, self._solutions.token_worth)

    def token_emphasis(
        self, infos: Sequence[WeightInfo], batch: int, tokens: int
    ) -> torch.Tensor | None:
        """[tokens, 1]: by the gradients at some layers' outputs or, without any, at the layer's."""
        if not self.method.tokens:
            return None
        squares = self._solutions.sensitivity.of_tokens(self._layer, infos, batch)
        if len(squares) != tokens:  # a routed layer sees other tokens
            return None
        return squares[:, None].to(self._device) ** TOKEN_POWER

    def solve(
        self, moments: Mapping[WeightInfo, Moments], weights: Mapping[WeightInfo, ReferenceLinear]
    ) -> None:
        """Solves those weights in every way that is asked for. Solvers that can share a factorization do."""
        for sums in dict.fromkeys(moments.values()):
            sums.finish(self._peers)
        sharing = defaultdict(list)
        for task in self._tasks(moments):
            hessians = tuple(moments[members[0]] for members in task.sets)
            sharing[task.request.solver.factorization, hessians].append(task)
        for tasks in sharing.values():
            self._solve_with_one_factorization(tasks, moments, weights)

    def _tasks(self, moments: Mapping[WeightInfo, Moments]) -> list[_Task]:
        tasks = []
        for request in self._open:
            by_shapes = defaultdict(list)
            for names in request.sets:
                by_input = defaultdict(list)  # engines may fuse layers that do not read the same
                for info in (
                    self._solutions.infos[name]
                    for name in names
                    if name not in self._found[request]
                ):
                    if info in moments:
                        by_input[moments[info]].append(info)
                for members in by_input.values():
                    by_shapes[tuple(info.shape for info in members)].append(tuple(members))
            tasks += [_Task(request, sets) for sets in by_shapes.values()]
        return tasks

    def _solve_with_one_factorization(
        self,
        tasks: Sequence[_Task],
        moments: Mapping[WeightInfo, Moments],
        weights: Mapping[WeightInfo, ReferenceLinear],
    ) -> None:
        factors: Factors | None = None
        for task in tasks:
            solver = task.request.solver
            problems = [
                self._problem(solver, members, moments[members[0]], weights)
                for members in task.sets
            ]
            try:
                factors = factors or solver.factorize(problems, self._device)
                self._solve_task(task, problems, factors)
            except Exception as error:
                self._give_up(task.request, error)

    def _problem(
        self,
        solver: Solver,
        members: FusedSet,
        moments: Moments,
        weights: Mapping[WeightInfo, ReferenceLinear],
    ) -> Problem:
        output_moments = []
        if solver.rows and members[0].float_reason is None:
            sensitivity = self._solutions.sensitivity
            output_moments = [sensitivity.output_moments(info).to(self._device) for info in members]
        return Problem(
            members[0].name, [weights[info].weight for info in members], moments, output_moments
        )

    def _solve_task(self, task: _Task, problems: Sequence[Problem], factors: Factors) -> None:
        request, encoding = task.request, task.request.solver.rounding.encoding
        solution = request.solver.solve(problems, factors, self._peers)
        for infos, stacked in zip(zip(*task.sets, strict=True), solution.members, strict=True):
            compact = _on_host(compacted(encoding, stacked))
            for index, info in enumerate(infos):
                self._found[request][info.name] = {
                    name: part[index] for name, part in compact.items()
                }
                if self.method.sequential:
                    self._uninstalled[info] = (
                        {name: part[index] for name, part in stacked.items()},
                        encoding,
                    )
        self._notes[request] += solution.notes
        self._keep_if_whole(request)

    def solve_table(self, moments: Moments, weight: Entry) -> None:
        """A weight with a row for each token is larger than a layer, so it is solved a run of rows at a time."""
        moments.finish(self._peers)
        sharing = defaultdict(list)
        for request in self._open:
            sharing[request.solver.factorization].append(request)
        for requests in sharing.values():
            factors: Factors | None = None
            for request in requests:
                problem = Problem(request.names[0], [], moments)
                try:
                    factors = factors or request.solver.factorize([problem], self._device)
                    self._solve_runs(request, problem, factors, weight)
                except Exception as error:
                    self._give_up(request, error)

    def _solve_runs(
        self, request: Request, problem: Problem, factors: Factors, weight: Entry
    ) -> None:
        encoding = request.solver.rounding.encoding
        height, width = weight.shape
        length = max(TABLE_RUN // width, width)
        runs = []
        for first in range(0, height, length):
            rows = weight.narrow(0, first, min(length, height - first)).read().to(self._device)
            solution = request.solver.solve(
                [replace(problem, members=[rows])], factors, self._peers
            )
            runs.append(
                {
                    name: part[0]
                    for name, part in _on_host(compacted(encoding, solution.members[0])).items()
                }
            )
            self._notes[request] = list(dict.fromkeys([*self._notes[request], *solution.notes]))
        joined = {name: torch.cat([run[name] for run in runs]) for name in encoding.parts_by_row}
        self._found[request][problem.name] = runs[0] | joined
        self._keep_if_whole(request)

    def _keep_if_whole(self, request: Request) -> None:
        if len(self._found[request]) == len(request.names):
            self._open.remove(request)
            self._solutions.keep_solution(
                request, self._found.pop(request), self._notes.pop(request)
            )

    def _give_up(self, request: Request, error: Exception) -> None:
        """What only another job wishes for must not stop this one. That job will meet the error itself."""
        is_met_by_all = isinstance(error, UserError) or (
            is_out_of_memory(error) and self._peers.count == 1
        )
        if self._solutions.is_own(request) or not is_met_by_all:
            raise error
        if request in self._open:
            self._open.remove(request)

    def record(self, warnings: Sequence[Note]) -> None:
        """Keeps what was seen in the layer, unless the cache has that."""
        if not self.is_recorded:
            self._solutions.keep_record(self._layer, self._squares.tensors(self._peers), warnings)

    def _read_cached(self) -> None:
        for request, part in self._solutions.cached_solutions(self._layer).items():
            for name in request.names:
                info = self._solutions.infos[name]
                weight = solved_weight(info, request.solver, part.tensors.__getitem__)
                parts = {key: entry.read() for key, entry in weight.parts.items()}
                self._uninstalled[info] = parts, weight.encoding

    def install(self, layer: Layer) -> None:
        """In a sequential walk, gives the layer the weights that have been found since. Its activations stay float."""
        while self._uninstalled:
            info, (parts, encoding) = self._uninstalled.popitem()
            needed = {
                name: part.to(self._device)
                for name, part in parts.items()
                if not name.startswith("super_")
            }
            bias = {
                name: part for name, part in layer.weights[info].parts.items() if name == "bias"
            }
            layer.weights[info] = ReferenceLinear(needed | bias, replace(encoding, inputs=None))


def _on_host(parts: Parts) -> Parts:
    return {name: part.contiguous().cpu() for name, part in parts.items()}
