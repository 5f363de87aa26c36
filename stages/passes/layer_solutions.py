"""The solutions of one layer, as they are found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from pipeline.cache import Part
from pipeline.entry import Entry
from pipeline.peers import Peers
from stages.models.table import FusedSet, WeightInfo
from stages.numerics.gptq import Method, Problem, Solver
from stages.numerics.hessian import Moments
from stages.passes.sensitivity import Sensitivity
from stages.runtime.layer import Layer
from stages.runtime.linear import ReferenceLinear

TABLE_RUN = 1 << 23  # weights
TOKEN_POWER = 0.25  # half of what the theory asks for, so that a few tokens do not decide


@dataclass(frozen=True)
class Task:
    members: FusedSet  # or those of a fused set that one step holds
    moments: Moments  # which several tasks may share
    target_is_input: bool = True


class LayerSolutions:
    def __init__(
        self,
        solvers: Mapping[WeightInfo, Solver],
        method: Method,
        peers: Peers,
        dtype: torch.dtype,
        device: torch.device,
        cached: Part | None,
        sensitivity: Sensitivity | None = None,
    ) -> None:
        self.sensitivity = sensitivity
        self.method, self._peers, self._dtype, self._device = method, peers, dtype, device
        self._solvers = solvers
        self._found: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        self._installed: set[WeightInfo] = set()
        self.notes: list[tuple[str, str]] = []
        for key, entry in cached.tensors.items() if cached else ():
            name, _, part = key.rpartition(".")
            self._found[name][part] = entry.read()

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {f"{name}.{part}": value for name, parts in self._found.items() for part, value in parts.items()}

    @property
    def unsolved(self) -> list[FusedSet]:
        return self.unsolved_among(self._solvers.keys())

    def is_unsolved(self, info: WeightInfo) -> bool:
        return info in self._solvers and info.name not in self._found

    def unsolved_among(self, infos: Iterable[WeightInfo]) -> list[FusedSet]:
        """Each fused set's members that have one solver."""
        sets = defaultdict(list)
        for info in filter(self.is_unsolved, infos):
            sets[info.fused_name, self._solvers[info]].append(info)
        return [tuple(members) for members in sets.values()]

    def moments(self, width: int, target_width: int) -> Moments:
        return Moments(width, target_width if self.method.drift else 0, self._device, self._dtype)

    def solve(self, tasks: Sequence[Task], weights: Mapping[WeightInfo, ReferenceLinear]) -> None:
        """Tasks of one shape and solver are solved as a batch."""
        for moments in dict.fromkeys(task.moments for task in tasks):
            moments.reduce(self._peers)
        batches = defaultdict(list)
        for task in tasks:
            batches[self._solvers[task.members[0]], tuple(info.shape for info in task.members)].append(task)
        for (solver, _), batch in batches.items():
            problems = [self._problem(task, weights) for task in batch]
            for task, solution in zip(batch, solver.solve(problems, self._peers), strict=True):
                self.notes += solution.notes.items()
                for info, parts in zip(task.members, solution.members, strict=True):
                    self._found[info.name] = parts

    def _problem(self, task: Task, weights: Mapping[WeightInfo, ReferenceLinear]) -> Problem:
        known = self.sensitivity if self.method.across_rows and task.members[0].float_reason is None else None
        outputs = [known.output_moments(info).to(self._device) for info in task.members] if known else []
        members = [weights[info].weight for info in task.members]
        return Problem(task.members[0].name, members, task.moments, task.target_is_input, outputs)

    def token_emphasis(self, layer: int, infos: Sequence[WeightInfo], batch: int, tokens: int) -> torch.Tensor | None:
        """[tokens, 1]: by the gradients at some layers' outputs or, without any, at the layer's."""
        if not (self.sensitivity and self.method.gradient_emphasis):
            return None
        squares = self.sensitivity.of_tokens(layer, infos, batch)
        # A routed layer sees other tokens.
        return squares[:, None].to(self._device) ** TOKEN_POWER if len(squares) == tokens else None

    def solve_table(self, info: WeightInfo, moments: Moments, weight: Entry) -> None:
        """A weight with a row for each token is larger than a layer, so it is solved a run of rows at a time."""
        moments.reduce(self._peers)
        (height, width), runs = weight.shape, []
        length = max(TABLE_RUN // width, width)
        pieces = (weight.narrow(0, first, min(length, height - first)) for first in range(0, height, length))
        rows = (piece.read().to(self._device) for piece in pieces)
        for solution in self._solvers[info].solve_in_runs(Problem(info.name, [], moments, True), rows, self._peers):
            runs.append({name: value.cpu() for name, value in solution.members[0].items()})
        self.notes += solution.notes.items()
        self._found[info.name] = runs[0] | {
            name: torch.cat([run[name] for run in runs]) for name in runs[0] if name != "g_idx"
        }

    def install(self, layer: Layer) -> None:
        """Gives the layer the weights that have been found since. Its activations stay as they are."""
        for info, solver in self._solvers.items():
            if info.name in self._found and info not in self._installed:
                self._installed.add(info)
                parts = {name: value.to(self._device) for name, value in self._found[info.name].items()}
                bias = {name: value for name, value in layer.weights[info].parts.items() if name == "bias"}
                layer.weights[info] = ReferenceLinear(parts | bias, replace(solver.rounding.encoding, inputs=None))
