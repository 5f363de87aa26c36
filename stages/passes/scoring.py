"""The passes of a score: the reference's, which many models share, and then the scored model's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline.cache import Part
from pipeline.devices import widest_float
from pipeline.lazy import torch
from pipeline.store import Fact, Store
from pipeline.work import Cost, Work
from stages.data.samples import Sample
from stages.models.model import encodings_of
from stages.numerics.rotation import rotate_vectors
from stages.numerics.rounding import row_chunks
from stages.passes.footprint import LOGITS
from stages.passes.layer_pass import Pass
from stages.passes.scores import COMPARED_TOKENS, WindowScore, metrics_of
from stages.passes.walk import Findings, Step, Walk

if TYPE_CHECKING:
    from stages.passes.visits import HeadVisit, LayerVisit
    from stages.runtime.runner import Runner


@dataclass(frozen=True)
class ReferenceStates:
    store: Store
    layers: Sequence[Part]  # some tokens' hidden states after each layer, by batch
    batches: Sequence[Part]  # the head's inputs at each one's scored positions


REFERENCE = Fact[Work[ReferenceStates]]("reference", "evaluate")


@dataclass(frozen=True)
class Referencing(Pass):
    """Keeps what the reference computes. Its result is `ReferenceStates`."""

    label = "reference"
    kind = "references"

    def forward(self, layer: LayerVisit) -> Findings:
        return {str(number): states for number, states in _compared_states(layer).items()}

    def at_head(self, head: HeadVisit) -> None:
        """Each batch has a part of its own, as all together may not fit in memory."""
        walk = head.walk
        for number, name in enumerate(self.part_names(walk, head.step)):
            if not walk.part(name):
                own = (
                    {"states": _scored_states(head, number)}
                    if number in head.streams[0].ids
                    else {}
                )
                walk.keep(name, walk.combined(own))

    def part_names(self, walk: Walk, step: Step) -> Sequence[str]:
        if step.method == "forward":
            return [step.name]
        return [f"batch{number}" for number in range(walk.samples.batch_count(walk.ctx))]

    def cost(self, walk: Walk) -> Cost:
        sizes, tokens = walk.model.table.sizes, walk.samples.all_tokens
        kept = 4 * sizes.hidden * (tokens + sizes.layers * min(tokens, 2 * COMPARED_TOKENS))
        return replace(
            walk.footprint.evaluate(False, seconds=walk.duration.forward), cached=lambda: kept
        )

    def result(self, walk: Walk) -> ReferenceStates:
        *layers, head = map(walk.parts_of, walk.steps)
        return ReferenceStates(walk.store, [part for (part,) in layers], head)


@dataclass(frozen=True)
class Scoring(Pass):
    """Compares a model with the store's `REFERENCE`, layer by layer and then logit by logit. It gives the figures."""

    label = "evaluate"
    kind = "evaluations"

    def needs(self, walk: Walk) -> Sequence[Work[Any]]:
        return [REFERENCE.require(walk.store)]

    def forward(self, layer: LayerVisit) -> Findings:
        device = layer.runner.budget.device
        reference = REFERENCE.require(layer.walk.store).result().layers[layer.index]
        is_rotated = layer.walk.state(_Beside).is_rotated(layer)
        errors = torch.zeros(
            2, dtype=widest_float(device), device=device
        )  # their sum, and the number of tokens
        for number, states in _compared_states(layer).items():
            exact = reference.tensors[str(number)].read().to(device)
            gap = states - (rotate_vectors(exact) if is_rotated else exact)
            errors[0] += (gap.norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)).sum()
            errors[1] += len(gap)
        return {"errors": errors, "peak": layer.layer.peak}

    def at_head(self, head: HeadVisit) -> Findings:
        """For each sample, by its place: the scores [5, tokens] of its scored positions."""
        walk = head.walk
        reference, drawn = REFERENCE.require(walk.store).result(), walk.samples.drawn.result()
        runners = walk.state(_Beside).runner(head.runner), head.runner
        scores: dict[str, torch.Tensor] = {}
        for number, places in walk.samples.members(walk.ctx).items():
            exact = reference.batches[number].tensors["states"].read().to(head.runner.budget.device)
            members = [drawn[place] for place in places]
            by_sample = _sample_scores(runners, (exact, _scored_states(head, number)), members)
            scores |= dict(zip(map(str, places), by_sample, strict=True))
        return scores

    def combine(self, name: str, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return one.maximum(other) if name == "peak" else one + other

    def cost(self, walk: Walk) -> Cost:
        has_vectors = any(
            encoding.grid.width > 1 for encoding in set(encodings_of(walk.store).values())
        )
        cost = walk.footprint.evaluate(has_vectors, seconds=walk.duration.scoring)
        return replace(cost, cached=lambda: 20 * walk.samples.all_tokens)

    def result(self, walk: Walk) -> dict[str, Any]:
        *layers, head = (part.tensors for step in walk.steps for part in walk.parts_of(step))
        drawn = walk.samples.drawn.result()
        windows = [
            _window_score(sample, head[str(place)].read()) for place, sample in enumerate(drawn)
        ]
        totals, tokens = torch.stack([layer["errors"].read() for layer in layers]).T
        return metrics_of(windows) | {
            "layer_error": (totals / tokens).tolist(),
            "peak_activation": max(float(layer["peak"].read()) for layer in layers),
        }


class _Beside:
    """The reference, while the scored model runs. Only its embedding and its head compute."""

    def __init__(self, walk: Walk) -> None:
        self._store = REFERENCE.require(walk.store).result().store
        self._runner: Runner | None = None
        self._is_rotated: bool | None = None

    def runner(self, scored: Runner) -> Runner:
        self._runner = self._runner or type(scored)(self._store, scored.budget)
        return self._runner

    def is_rotated(self, layer: LayerVisit) -> bool:
        """Whether the scored model's stream is a rotation of the reference's, with or without a manifest to say so."""
        if self._is_rotated is None:
            runners = self.runner(layer.runner), layer.runner
            exact, rounded = (runner.embed(runner.probe.ids).hidden[0] for runner in runners)
            self._is_rotated = bool(
                (rounded - rotate_vectors(exact)).norm() < (rounded - exact).norm()
            )
        return self._is_rotated


def _compared_states(layer: LayerVisit) -> dict[int, torch.Tensor]:
    """Runs the layer, and gives its outputs [tokens, hidden] for some tokens of each batch."""
    stride = (
        layer.walk.samples.tokens // COMPARED_TOKENS | 1
    )  # odd, so that it meets all positions of the windows
    states = {}

    def keep(number: int, hidden: torch.Tensor) -> None:
        states[number] = hidden.flatten(0, -2)[number % stride :: stride].clone()

    with layer.layer.for_many_batches():
        layer.run(outputs=keep)
    return states


def _scored_states(head: HeadVisit, number: int) -> torch.Tensor:
    """[tokens, width]: the head's inputs at the scored positions of one batch."""
    samples = head.walk.samples
    places, drawn = samples.members(head.walk.ctx)[number], samples.drawn.result()
    states = head.runner.head_inputs(head.streams[0], number)
    return states[
        torch.tensor([drawn[place].scored for place in places], device=states.device).flatten()
    ]


def _sample_scores(
    runners: Sequence[Runner], states: Sequence[torch.Tensor], members: Sequence[Sample]
) -> Sequence[torch.Tensor]:
    """For the samples of one batch, from the reference's scored states and the model's."""
    scored = torch.tensor([sample.scored for sample in members]).flatten()
    following = (
        torch.tensor([[*sample.ids[1:], -1] for sample in members])
        .flatten()[scored]
        .to(states[0].device)
    )
    together = max(64, LOGITS // runners[0].model.vocab)
    by_token = []
    for exact, rounded, labels in zip(
        *(rows.split(together) for rows in (*states, following)), strict=True
    ):
        p, q = runners[0].logits(exact), runners[1].logits(rounded)
        by_token += [_token_scores(p[rows], q[rows], labels[rows]) for rows in row_chunks(p)]
    return torch.cat(by_token, 1).split([sum(sample.scored) for sample in members], 1)


def _token_scores(p: torch.Tensor, q: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """[5, tokens] from both models' logits, in the order of WindowScore's fields: KL(p || q) comes first."""
    p, q = p.log_softmax(-1), q.log_softmax(-1)
    losses = [
        torch.nn.functional.nll_loss(each, labels, ignore_index=-1, reduction="none")
        for each in (q, p)
    ]
    agreed = p.argmax(-1) == q.argmax(-1)
    gaps = q.clamp_(min=-1e30).sub_(
        p.clamp_(min=-1e30)
    )  # some models rule tokens out with minus infinity
    return torch.stack([0 - gaps.mul_(p.exp_()).sum(-1), agreed, labels >= 0, *losses])


def _window_score(sample: Sample, scores: torch.Tensor) -> WindowScore:
    divergences, *others = scores.double()
    agreed, predicted, loss, reference_loss = (float(values.sum()) for values in others)
    return WindowScore(
        sample.kind, divergences.tolist(), int(agreed), int(predicted), loss, reference_loss
    )
