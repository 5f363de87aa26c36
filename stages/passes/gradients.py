"""The pass that measures sensitivity. It keeps each layer's input, and differentiates a layer at a time going back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from pipeline.cache import CachedResult, Part
from pipeline.context import Context
from pipeline.peers import Peers
from pipeline.store import Store
from stages.data.samples import SAMPLES
from stages.models.table import WeightInfo
from stages.numerics.hessian import column_costs
from stages.numerics.products import add_gram, evened, fast_dtype, mirrored
from stages.passes.footprint import LOGITS, budget_for, outputs_of, run_length, sensitivity_sums
from stages.runtime.hidden_states import HiddenStates
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.modules import first_of
from stages.runtime.runner import Runner

INPUT_DAMPING = 0.2  # of each input's own moment, as other text leaves a solver less to make up errors with


@torch.enable_grad()  # type: ignore[no-untyped-call]
def measure_gradients(store: Store, ctx: Context, cached: CachedResult, parts: list[Part | None]) -> None:
    """Fills `parts`: one for each layer, and one for the embedding and the head."""
    samples = SAMPLES.require(store)
    runner = Runner(store, budget_for(ctx), fast_dtype(ctx.device))
    table, tokens = runner.model.table, samples.tokens
    inputs, kept, gradients = runner.embed(samples.batches(ctx)), [], HiddenStates(runner.budget)
    ends = _Sums([[info] for info in (table.embedding, table.head) if info], runner)
    with ctx.progress.track("sensitivity", 2 * table.sizes.layers + 1) as advance:
        for layer in runner.layers():
            kept.append(inputs.copy())
            for number in inputs:
                layer.track(layer.advance(inputs, number))
            layer.check()
            advance(1)
        for number in inputs:
            gradients[number] = _from_predictions(runner, inputs, number, ends, ctx.seed)
        advance(1)
        for index in reversed(range(table.sizes.layers)):
            layer, inputs = runner.layer(index), kept.pop()
            sums = _Sums([infos for infos in table.input_sets if infos[0].layer == index], runner)
            for number in inputs:
                sums.of_tokens[f"stream.tokens{number}"] = gradients[number].square().sum(-1).flatten().cpu()
                layer.watch_gradients = None if parts[index] else partial(sums.add, number)
                inputs.hidden[number] = hidden = inputs.hidden[number].detach().requires_grad_()
                with runner.trying():
                    (gradients[number],) = torch.autograd.grad(
                        first_of(layer.run(inputs, number)), hidden, gradients[number]
                    )
                inputs.hidden.discard(number)
            parts[index] = parts[index] or cached.put(str(index), sums.tensors(ctx.peers, tokens))
            layer.close()
            del sums  # before the next layer's are made
            advance(1)
    multiplier = runner.embedding_multiplier()
    for number, ids in inputs.ids.items():
        ends.add_lookups(table.embedding, ids, gradients[number] * multiplier)
    parts[-1] = parts[-1] or cached.put(str(table.sizes.layers), ends.tensors(ctx.peers, tokens))


def _from_predictions(runner: Runner, inputs: LayerInputs, number: int, ends: _Sums, seed: int) -> torch.Tensor:
    """The gradient at the last layer's output of a random loss, whose second moment is the KL's curvature.

    The loss is the sum over the vocabulary of sqrt(p) log(p), each with a random sign and sqrt(p) held fixed. It has
    the same moment as a label drawn from p, with far less noise.
    """
    head, generator = runner.model.table.head, torch.Generator(runner.budget.device).manual_seed(seed + number)
    assert head
    inputs.hidden[number] = final = inputs.hidden[number].detach().requires_grad_()
    states, found = runner.head_inputs(inputs, number), []
    for some in states.detach().split(max(64, LOGITS // runner.model.vocab)):
        products: list[torch.Tensor] = []
        logits = runner.logits(some.requires_grad_(), products.append)
        chances = logits.detach().softmax(-1)
        signs = torch.randint(2, chances.shape, generator=generator, dtype=torch.int8, device=chances.device)
        pull = chances.sqrt().mul_(signs.mul_(2).sub_(1))
        pull.addcmul_(chances, pull.sum(-1, keepdim=True), value=-1)
        at_inputs, at_outputs = torch.autograd.grad(logits, [some, *products], pull)
        ends.add(number, head, some.detach(), at_outputs)
        found.append(at_inputs)
    inputs.hidden.discard(number)
    return torch.autograd.grad(states, final, torch.cat(found))[0]


class _Sums:
    """G for each weight, and H for each set. A token counts in either by its squared length in the other."""

    def __init__(self, sets: Sequence[Sequence[WeightInfo]], runner: Runner) -> None:
        self._sets, self._dtype, self._device = sets, runner.dtype, runner.budget.device
        zeros = partial(torch.zeros, device=runner.budget.home_for_sums(sensitivity_sums(sets)))
        self._outputs, self._inputs = dict[str, torch.Tensor](), dict[WeightInfo, torch.Tensor]()
        for infos in sets:
            first = infos[0]
            for name, info in {outputs_of(info): info for info in infos}.items():
                self._outputs[name] = zeros(info.shape[0] // (size := run_length(info)), size, size)
            # A fused set's first member stands for all, and a layer's experts add to one H.
            adding = [info for info in infos if info is first or (info.expert and info.part == first.part)]
            self._inputs |= dict.fromkeys(adding, zeros(first.shape[1], first.shape[1]))
        self.of_tokens: dict[str, torch.Tensor] = {}

    def add(self, number: int, info: WeightInfo, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        if outputs_of(info) not in self._outputs:
            return
        inputs, gradients = inputs.flatten(0, -2).float(), gradients.flatten(0, -2)
        lengths, total = gradients.norm(dim=-1, keepdim=True), self._outputs[outputs_of(info)]
        if info.kind == "linear":
            self.of_tokens[f"{info.name}.tokens{number}"] = lengths.square().flatten().cpu()
        if info in self._inputs:
            add_gram(self._inputs[info], evened(inputs * lengths), self._dtype)
        if total.shape[1] == 1:
            total += (inputs.square().sum(-1) @ gradients.square()).view_as(total).to(total.device)
            return
        weighted = evened(gradients * inputs.norm(dim=-1, keepdim=True))
        for moments, run in zip(total, weighted.chunk(len(total), 1), strict=True):
            add_gram(moments, run, self._dtype)

    def add_lookups(self, info: WeightInfo, ids: torch.Tensor, gradients: torch.Tensor) -> None:
        """An embedding is a linear layer turned round: a token picks a row, and the gradient runs along it."""
        gradients = gradients.flatten(0, -2)
        add_gram(self._inputs[info], evened(gradients), self._dtype)
        total = self._outputs[info.name].view(-1)
        # A GPU would add a token's occurrences in any order.
        by_token = torch.zeros(len(total)).index_add_(0, ids.flatten(), gradients.square().sum(-1).cpu())
        total += by_token.to(total.device)

    def tensors(self, peers: Peers, tokens: int) -> Mapping[str, torch.Tensor]:
        found = {name: value for share in peers.gather(self.of_tokens) for name, value in share.items()}
        for members in self._sets:
            moments = mirrored(peers.reduce(self._inputs[members[0]]))
            moments /= moments.trace().clamp(min=1e-30)
            if members[0].kind == "embedding":  # which is only ever rounded
                costs = moments.diagonal().clone()
            else:
                costs = column_costs(moments, self._device, INPUT_DAMPING)
            found |= {f"{info.name}.inputs": costs.cpu() for info in members}
            for name, count in Counter(map(outputs_of, members)).items():
                found[f"{name}.outputs"] = mirrored(peers.reduce(self._outputs[name])).cpu() / (tokens * count)
        return found
