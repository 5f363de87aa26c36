"""The solutions of one layer, as they are found.

A `LayerSolutions` lives for one visit to a layer or to the head. A request is *open* until all its
weights are solved and cached, or it is given up. At each step the caller fills the sums from
`moments`, hands them to `solve`, and calls `install`. At the end, `record` caches the layer's
*record*: its warnings and, unless the walk is sequential, the sums of its inputs' squares.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from pipeline.entry import Entry
from pipeline.errors import UserError, is_out_of_memory
from stages.models.table import FusedSet, WeightInfo
from stages.numerics.compact import compacted
from stages.numerics.gptq import Note, Problem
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

# The power of a gradient's squared length by which a token's error is multiplied. Theory asks for
# 0.5, and half of that keeps a few tokens from deciding.
TOKEN_POWER = 0.25


@dataclass(frozen=True)
class _Task:
    """The part of a request that one step can solve. Its sets are solved as a batch."""

    request: Request
    sets: list[FusedSet]


class LayerSolutions:
    """Solves what the walk lacks of a layer, and caches each request's solution when whole."""

    def __init__(self, solutions: Solutions, layer: int, runner: Runner) -> None:
        self.method = solutions.method
        self._solutions = solutions
        self._layer = layer
        self._runner = runner
        self._device = solutions.walk.ctx.device
        self._peers = solutions.walk.ctx.peers
        self._open = solutions.missing(layer)
        # What is solved of each open request, in compact form and by the names of weights.
        self._solved: dict[Request, dict[str, Parts]] = defaultdict(dict)
        self._unsolved = self._find_unsolved()
        self._notes: dict[Request, list[Note]] = defaultdict(list)
        # In a sequential walk, the solutions that `install` has not yet put into the layer.
        self._uninstalled: dict[WeightInfo, tuple[Parts, Encoding]] = {}
        self.is_recorded = solutions.record(layer) is not None
        self._measures = not (self.is_recorded or self.method.sequential)  # the inputs' squares
        self._squares = InputSquares()
        if self.method.sequential:
            self._read_cached()

    @property
    def is_complete(self) -> bool:
        """Whether the layer has only to be passed through."""
        return not (self._open or self._measures)

    @property
    def unsolved(self) -> Collection[WeightInfo]:
        """The weights that some open request still lacks."""
        return self._unsolved.keys()

    def _find_unsolved(self) -> dict[WeightInfo, None]:
        """The weights that the open requests lack, as an ordered set."""
        unsolved: dict[WeightInfo, None] = {}
        for request in self._open:
            for name in request.names:
                if name not in self._solved[request]:
                    unsolved[self._solutions.infos[name]] = None
        return unsolved

    def unsolved_among(self, infos: Iterable[WeightInfo]) -> list[WeightInfo]:
        return [info for info in infos if info in self._unsolved]

    def wants_inputs_of(self, infos: Iterable[WeightInfo]) -> bool:
        return self._measures or bool(self.unsolved_among(infos))

    def see(self, infos: Sequence[WeightInfo], inputs: torch.Tensor) -> None:
        """Measures a batch's inputs [tokens, K] of weights that share them, for the record."""
        if self._measures:
            self._squares.add(infos, inputs)

    def moments(self, width: int, target: Target, count: int = 1) -> Moments:
        """Makes empty moments, in a place with room for the `count` that are held at once.

        `target` counts only with `Method.drift`.
        """
        if not self.method.drift:
            target = None
        home = self._runner.budget.home_for_sums(count * Moments.size(width, target))
        return Moments(width, target, home, self._runner.dtype, self._solutions.token_worth)

    def token_emphasis(
        self, infos: Sequence[WeightInfo], batch: int, tokens: int
    ) -> torch.Tensor | None:
        """A factor [tokens, 1] on each token's error, from the gradients at the weights' outputs.

        Without `infos`, it goes by the gradients at the output of the whole layer.
        """
        if not self.method.tokens:
            return None
        squares = self._solutions.sensitivity.of_tokens(self._layer, infos, batch)
        if len(squares) != tokens:  # a routed layer sees other tokens
            return None
        return squares[:, None].to(self._device) ** TOKEN_POWER

    def solve(
        self, moments: Mapping[WeightInfo, Moments], weights: Mapping[WeightInfo, ReferenceLinear]
    ) -> None:
        """Solves the weights that `moments` has, in every way that is asked for.

        Solvers that can share a factorization do.
        """
        for sums in dict.fromkeys(moments.values()):
            sums.finish(self._peers)
        sharing = defaultdict(list)
        for task in self._tasks(moments):
            hessians = tuple(moments[members[0]] for members in task.sets)
            sharing[task.request.solver.factorization, hessians].append(task)
        problems_of = partial(self._problems, moments=moments, weights=weights)
        for tasks in sharing.values():
            self._solve_with_one_factorization(tasks, problems_of, self._solve_task)

    def solve_table(self, moments: Moments, weight: Entry) -> None:
        """Solves the head, whose weight has a row for each token, in every way that is asked."""
        moments.finish(self._peers)
        sharing = defaultdict(list)
        for request in self._open:
            head = self._solutions.infos[request.names[0]]
            sharing[request.solver.factorization].append(_Task(request, [(head,)]))

        def problems_of(task: _Task) -> list[Problem]:
            return [Problem(task.request.names[0], [], moments)]  # the rows are read later

        solve_in_runs = partial(self._solve_in_runs, weight=weight)
        for tasks in sharing.values():
            self._solve_with_one_factorization(tasks, problems_of, solve_in_runs)

    def _tasks(self, moments: Mapping[WeightInfo, Moments]) -> list[_Task]:
        """Splits what these moments can solve of each open request into batches of one shape."""
        tasks = []
        for request in self._open:
            by_shapes = defaultdict(list)
            for names in request.sets:
                # Engines may fuse layers that do not get the same input, so a set can have several
                # moments.
                by_input = defaultdict(list)
                for name in names:
                    info = self._solutions.infos[name]
                    if name not in self._solved[request] and info in moments:
                        by_input[moments[info]].append(info)
                for members in by_input.values():
                    shapes = tuple(info.shape for info in members)
                    by_shapes[shapes].append(tuple(members))
            tasks += [_Task(request, sets) for sets in by_shapes.values()]
        return tasks

    def _solve_with_one_factorization(
        self,
        tasks: Sequence[_Task],
        problems_of: Callable[[_Task], list[Problem]],
        solve: Callable[[_Task, Sequence[Problem], Factors], None],
    ) -> None:
        """Solves each task or gives it up. The first factors that are made serve all the rest."""
        factors: Factors | None = None
        for task in tasks:
            problems = problems_of(task)
            try:
                factors = factors or task.request.solver.factorize(problems, self._device)
                solve(task, problems, factors)
            except Exception as error:
                self._give_up(task.request, error)
            # Any other request for these weights has its task in the same step.
            for members in task.sets:
                for info in members:
                    self._unsolved.pop(info, None)

    def _problems(
        self,
        task: _Task,
        moments: Mapping[WeightInfo, Moments],
        weights: Mapping[WeightInfo, ReferenceLinear],
    ) -> list[Problem]:
        """What the solver is given for each of the task's sets."""
        problems = []
        for members in task.sets:
            first = members[0]
            output_moments = []
            # Gradients are kept only for the weights that schemes take by default.
            if task.request.solver.rows and first.float_reason is None:
                sensitivity = self._solutions.sensitivity
                for info in members:
                    output_moments.append(sensitivity.output_moments(info).to(self._device))
            matrices = [weights[info].weight for info in members]
            problems.append(Problem(first.name, matrices, moments[first], output_moments))
        return problems

    def _solve_task(self, task: _Task, problems: Sequence[Problem], factors: Factors) -> None:
        request = task.request
        encoding = request.solver.rounding.encoding
        solution = request.solver.solve(problems, factors, self._peers)
        # The solution has one stack for each place in a set, with an item for each set.
        infos_by_place = zip(*task.sets, strict=True)
        for infos, stacked in zip(infos_by_place, solution.members, strict=True):
            compact = _on_host(compacted(encoding, stacked))
            for index, info in enumerate(infos):
                self._solved[request][info.name] = _item_of(compact, index)
                if self.method.sequential:
                    self._uninstalled[info] = (_item_of(stacked, index), encoding)
        self._notes[request] += solution.notes
        self._keep_if_whole(request)

    def _solve_in_runs(
        self, task: _Task, problems: Sequence[Problem], factors: Factors, weight: Entry
    ) -> None:
        """Solves the head some rows at a time, since it is larger than a layer."""
        request = task.request
        (problem,) = problems
        encoding = request.solver.rounding.encoding
        height, width = weight.shape
        length = max(TABLE_RUN // width, width)
        runs = []
        for first in range(0, height, length):
            rows = weight.narrow(0, first, min(length, height - first)).read().to(self._device)
            solution = request.solver.solve(
                [replace(problem, members=[rows])], factors, self._peers
            )
            compact = _on_host(compacted(encoding, solution.members[0]))
            runs.append(_item_of(compact, 0))
            notes = [*self._notes[request], *solution.notes]
            self._notes[request] = list(dict.fromkeys(notes))

        whole = dict(runs[0])  # the parts that are not by row are the same in each run
        for name in encoding.parts_by_row:
            whole[name] = torch.cat([run[name] for run in runs])
        self._solved[request][problem.name] = whole
        self._keep_if_whole(request)

    def _keep_if_whole(self, request: Request) -> None:
        if len(self._solved[request]) == len(request.names):
            self._open.remove(request)
            weights = self._solved.pop(request)
            notes = self._notes.pop(request)
            self._solutions.keep_solution(request, weights, notes)

    def _give_up(self, request: Request, error: Exception) -> None:
        """Drops a failed request that only another job wishes for, and else raises the error.

        A wish must not stop this job. The job that wished will meet the error itself.
        """
        # All processes must drop a request together. Each meets a UserError, but one alone may run
        # out of memory.
        is_alone = self._peers.count == 1
        is_met_by_all = isinstance(error, UserError) or (is_out_of_memory(error) and is_alone)
        if self._solutions.is_own(request) or not is_met_by_all:
            raise error
        if request in self._open:
            self._open.remove(request)
        self._unsolved = self._find_unsolved()

    def record(self, warnings: Sequence[Note]) -> None:
        """Keeps what was seen in the layer, unless the cache has that."""
        if not self.is_recorded:
            self._solutions.keep_record(self._layer, self._squares.tensors(self._peers), warnings)

    def _read_cached(self) -> None:
        """Reads the layer's cached solutions, for `install`."""
        for request, part in self._solutions.cached_solutions(self._layer).items():
            for name in request.names:
                info = self._solutions.infos[name]
                weight = solved_weight(info, request.solver, part.tensors.__getitem__)
                parts = {key: entry.read() for key, entry in weight.parts.items()}
                self._uninstalled[info] = (parts, weight.encoding)

    def install(self, layer: Layer) -> None:
        """In a sequential walk, gives the layer the weights solved since the last call.

        Its activations stay float.
        """
        while self._uninstalled:
            info, (parts, encoding) = self._uninstalled.popitem()
            needed = {}
            for name, part in parts.items():
                # A block's own scale and offset already include its super-block's.
                if not name.startswith("super_"):
                    needed[name] = part.to(self._device)
            if "bias" in layer.weights[info].parts:
                needed["bias"] = layer.weights[info].parts["bias"]
            layer.weights[info] = ReferenceLinear(needed, replace(encoding, inputs=None))


def _item_of(stacked: Parts, index: int) -> Parts:
    """One weight's parts, out of those of a stack of weights."""
    return {name: part[index] for name, part in stacked.items()}


def _on_host(parts: Parts) -> Parts:
    return {name: part.contiguous().cpu() for name, part in parts.items()}
