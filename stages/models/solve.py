"""The sequential pass of GPTQ: solves each layer on the inputs that the layers solved before it give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from pipeline.cache import Part, Shelf
from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.peers import Peers
from pipeline.store import Store
from stages.models.layer import Layer
from stages.models.passes import room_for
from stages.models.runner import Runner, checked
from stages.models.spec import HEAD, Module
from stages.models.stream import Stream
from stages.numerics.gptq import Method, Moments, Problem, Solver
from stages.numerics.products import fast_dtype
from stages.numerics.quantized import dequantize
from stages.numerics.served import Linear

EXPERT_BYTES = 1 << 28  # experts are solved together while their sums fit in this


def solve_model(
    store: Store, ctx: Context, solvers: Mapping[Module, Solver], method: Method, shelf: Shelf, parts: list[Part | None]
) -> None:
    """Fills `parts`: one for each layer and, if it has a solver, one for the head. Those present are replayed."""
    device = ctx.session.device
    runner = Runner(store, room_for(ctx), fast_dtype(device) if method.fast_products else torch.float32)
    quantized = runner.embed(store.facts["samples"].batches(ctx))
    streams = _Streams(quantized, quantized.map(torch.clone) if method.drift else None)

    def begin(index: int, weights: Mapping[Module, Linear]) -> _Solving:
        solving, part = _Solving(solvers, method, ctx.session.peers, runner.dtype, device, weights), parts[index]
        for key, entry in part.tensors.items() if part else ():
            name, _, field = key.rpartition(".")
            solving.found.setdefault(name, {})[field] = entry.read()
        return solving

    def finish(index: int, solving: _Solving) -> None:
        tensors = {f"{name}.{field}": value for name, found in solving.found.items() for field, value in found.items()}
        parts[index] = parts[index] or shelf.put(str(index), tensors, solving.notes)
        advance(1)

    with ctx.session.progress.track("solve", len(parts)) as advance:
        for layer in runner.layers():
            solving, copy = begin(layer.index, layer.weights), runner.layer(layer.index, layer.weights)
            _LayerPass(solving, streams, layer, copy).run()
            copy.close()
            finish(layer.index, solving)
        if HEAD in solvers:
            solving, norm = begin(len(parts) - 1, {HEAD: runner.head()}), runner.final_norm()
            solving.reading([HEAD], streams, norm)
            finish(len(parts) - 1, solving)


@dataclass(frozen=True)
class _Streams:
    """The residual stream of the model as quantized so far, and the float model's."""

    quantized: Stream
    exact: Stream | None


@dataclass
class _Solving:
    """The solutions of one layer, as they are found."""

    solvers: Mapping[Module, Solver]
    method: Method
    peers: Peers
    dtype: torch.dtype
    device: torch.device
    weights: Mapping[Module, Linear]
    found: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    notes: list[tuple[str, str]] = field(default_factory=list)

    def problem(self, members: Sequence[Module], reads: bool) -> Problem | None:
        """None for a fused set that stays float or is solved already. A set reads the stream, or writes to it."""
        if members[0] not in self.solvers or members[0].name in self.found:
            return None
        weights = [self.weights[member].weight for member in members]
        rows, columns = weights[0].shape
        moments = Moments(columns, (columns if reads else rows) * self.method.drift, self.device, self.dtype)
        return Problem(members[0].name, weights, moments, reads)

    def reading(
        self, members: Sequence[Module], streams: _Streams, norm: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        if problem := self.problem(members, reads=True):
            for number in streams.quantized:
                target = norm(streams.exact[number]).flatten(0, 1) if streams.exact else None
                problem.moments.add(number, norm(streams.quantized[number]).flatten(0, 1), target, None)
            self.solve([(members, problem)])

    def solve(self, tasks: Sequence[tuple[Sequence[Module], Problem | None]]) -> None:
        batches: dict[Solver, list[tuple[Sequence[Module], Problem]]] = {}
        for members, problem in tasks:
            if problem:
                problem.moments.reduce(self.peers)
                batches.setdefault(self.solvers[members[0]], []).append((members, problem))
        for solver, batch in batches.items():
            for (members, _), solution in zip(
                batch, solver.solve([task[1] for task in batch], self.peers), strict=True
            ):
                self.notes += solution.notes.items()
                for member, parts in zip(members, solution.members, strict=True):
                    self.found[member.name] = {name: value.cpu() for name, value in parts.items()}

    def install(self, members: Sequence[Module], layer: Layer) -> None:
        for member in members:
            if member in self.solvers:
                parts = {name: value.to(self.device) for name, value in self.found[member.name].items()}
                weight = dequantize(self.solvers[member].rounding.encoding, parts).to(self.dtype)
                layer.weights[member] = Linear({**self.weights[member].parts, "weight": weight})


@dataclass(frozen=True)
class _LayerPass:
    """Takes both streams through a layer. `copy` gets the quantized weights as they are solved."""

    solving: _Solving
    streams: _Streams
    layer: Layer
    copy: Layer

    def run(self) -> None:
        layer, hidden = self.layer, self.streams.quantized
        qkv, out, *mlp = layer.spec.fused_sets(layer.index)
        number = next(iter(hidden), None)
        probe = None if number is None or layer.index else hidden[number]
        self._half("attention_norm", qkv, Layer.attended, out[0])
        if layer.spec.experts:
            self._experts(list(zip(mlp[::2], mlp[1::2], strict=True)))
        else:
            self._half("mlp_norm", mlp[0], lambda each, x: each.activated(each.normed("mlp_norm", x)), mlp[1][0])
        for each in hidden:
            checked(hidden[each], layer.index)
        if number is not None and probe is not None and not layer.spec.experts:
            whole = self.copy(probe)
            if (whole - hidden[number]).norm() > 0.05 * (whole - probe).norm():
                raise UserError("This model's layers are not the attention and the MLP that its declaration says.")

    def _half(
        self, norm: str, first: Sequence[Module], middle: Callable[[Layer, torch.Tensor], torch.Tensor], last: Module
    ) -> None:
        """A norm, a fused set, something without weights, and a projection that is added to the stream."""
        solving, hidden, exact = self.solving, self.streams.quantized, self.streams.exact
        multiplier = self.layer.spec.residual_multiplier
        solving.reading(first, self.streams, lambda batch: self.layer.normed(norm, batch))
        solving.install(first, self.copy)
        inner, problem = Stream(hidden.room), solving.problem([last], reads=False)
        for number in hidden:
            z, target = hidden[number], None
            inner[number] = inputs = middle(self.copy, z)
            if exact:
                x = exact[number]
                output = self.layer.project(last, middle(self.layer, x))
                exact[number] = x.add(output, alpha=multiplier)
                target = self._target(last, output, x, z).flatten(0, 1)
            if problem:
                problem.moments.add(number, inputs.flatten(0, 1), target, self._emphasis(z.flatten(0, 1)))
        solving.solve([([last], problem)])
        solving.install([last], self.copy)
        for number in hidden:
            hidden[number] = hidden[number].add(self.copy.project(last, inner.pop(number)), alpha=multiplier)

    def _experts(self, experts: Sequence[tuple[Sequence[Module], Sequence[Module]]]) -> None:
        """Each expert sees the tokens that the quantized stream routes to it, weighed as their outputs will be."""
        hidden, exact, spec = self.streams.quantized, self.streams.exact, self.layer.spec
        routes = {number: self.copy.routed(hidden[number]) for number in hidden}
        total = hidden.map(torch.clone)
        together = max(1, EXPERT_BYTES // (16 * (spec.hidden + spec.ffn) ** 2))
        for first in range(0, len(experts), together):
            self._some_experts(experts[first : first + together], routes, total)
        for number in hidden:
            hidden[number] = total.pop(number)
            if exact:
                exact[number] = exact[number].add(self.layer.mixed(exact[number]), alpha=spec.residual_multiplier)

    def _some_experts(
        self,
        experts: Sequence[tuple[Sequence[Module], Sequence[Module]]],
        routes: Mapping[int, tuple[torch.Tensor, ...]],
        total: Stream,
    ) -> None:
        solving, hidden, exact, layer = self.solving, self.streams.quantized, self.streams.exact, self.layer

        def routed(number: int, module: Module) -> tuple[torch.Tensor, torch.Tensor]:
            chosen, weights = routes[number]
            rows, slots = torch.where(chosen == (module.expert or 0))
            return rows, weights[rows, slots, None]

        def normed(rows: torch.Tensor) -> torch.Tensor:
            return layer.normed("mlp_norm", rows)

        def emphasis(weights: torch.Tensor, z: torch.Tensor) -> torch.Tensor | None:
            factors = self._emphasis(z)
            return None if factors is None else weights * factors

        tasks = [(members, solving.problem(members, reads=True)) for members, _ in experts]
        for number in hidden:
            z, x = hidden[number].flatten(0, 1), exact[number].flatten(0, 1) if exact else None
            for members, problem in tasks:
                if problem:
                    rows, weights = routed(number, members[0])
                    target = None if x is None else normed(x[rows])
                    problem.moments.add(number, normed(z[rows]), target, weights if solving.method.emphasis else None)
        solving.solve(tasks)
        solving.install([member for members, _ in experts for member in members], self.copy)

        tasks = [(members, solving.problem(members, reads=False)) for _, members in experts]
        inner = {members[0]: Stream(hidden.room) for members, _ in tasks}
        for number in hidden:
            z, x = hidden[number].flatten(0, 1), exact[number].flatten(0, 1) if exact else None
            energy = routes[number][1].square().sum(1, keepdim=True)
            for (down,), problem in tasks:
                rows, weights = routed(number, down)
                inner[down][number] = inputs = self.copy.activated(normed(z[rows]), down.expert)
                if problem:
                    target = None
                    if x is not None:  # the least shares of the gap whose routed sum closes it
                        output = layer.project(down, layer.activated(normed(x[rows]), down.expert))
                        target = self._target(down, output, x[rows], z[rows], weights / energy[rows])
                    problem.moments.add(number, inputs, target, emphasis(weights, z[rows]))
        solving.solve(tasks)
        solving.install(list(inner), self.copy)

        for number in hidden:
            batch = total[number]
            for down, stream in inner.items():
                rows, weights = routed(number, down)
                outputs = self.copy.project(down, stream.pop(number)) * weights
                batch.view(-1, batch.shape[-1]).index_add_(0, rows, outputs, alpha=layer.spec.residual_multiplier)
            total[number] = batch
        for first, last in experts:
            for member in (*first, *last):
                del self.copy.weights[member]

    def _target(
        self, module: Module, output: torch.Tensor, x: torch.Tensor, z: torch.Tensor, share: torch.Tensor | None = None
    ) -> torch.Tensor:
        """What the weight should add: the float layer's output, and the gap between the streams so far."""
        if (bias := self.layer.weights[module].parts.get("bias")) is not None:
            output = output.float() - bias
        if not self.solving.method.residual:
            return output
        gap = x - z if share is None else (x - z).mul_(share)
        return output.add(gap, alpha=1 / self.layer.spec.residual_multiplier)

    def _emphasis(self, z: torch.Tensor) -> torch.Tensor | None:
        """Every reader of the stream normalizes it, so an error counts in proportion to its token's length."""
        return z.norm(dim=-1, keepdim=True).clamp_(min=1e-6).reciprocal_() if self.solving.method.emphasis else None
