"""The passes of a score: the reference's, which many models share, and the scored model's.

The *reference* is the model that a score is measured against, and `exact` means the reference's.
The cache holds its head's inputs and not its logits, so `Scoring` runs its head again. A sample's
*place* is its index among all that were drawn.
"""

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
from stages.passes.footprint import rows_of_logits
from stages.passes.layer_pass import Pass
from stages.passes.scores import COMPARED_TOKENS, WindowScore, metrics_of
from stages.passes.walk import Findings, Step, Walk

if TYPE_CHECKING:
    from stages.passes.visits import HeadVisit, LayerVisit
    from stages.runtime.runner import Runner

_NO_LABEL = -1  # in place of the token after a sample's last


@dataclass(frozen=True)
class ReferenceStates:
    """What the cache has of the reference's run."""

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
        """Caches the head's inputs, a part for each batch: all together may not fit in memory."""
        walk = head.walk
        for number, name in enumerate(self.part_names(walk, head.step)):
            if walk.part(name):
                continue
            findings = {}
            if number in head.streams[0].ids:  # or else another process has the batch
                findings["states"] = _scored_states(head, number)
            walk.keep(name, walk.combined(findings))

    def part_names(self, walk: Walk, step: Step) -> Sequence[str]:
        if step.method == "forward":
            return [step.name]
        return [f"batch{number}" for number in range(walk.samples.batch_count(walk.ctx))]

    def cost(self, walk: Walk) -> Cost:
        sizes = walk.model.table.sizes
        tokens = walk.samples.all_tokens
        # The stride in `_compared_states` is rounded down, so it keeps up to twice as many tokens.
        compared_tokens = min(tokens, 2 * COMPARED_TOKENS)
        cached_bytes = 4 * sizes.hidden * (tokens + sizes.layers * compared_tokens)
        cost = walk.footprint.evaluate(has_vectors=False, seconds=walk.duration.forward)
        return replace(cost, cached=lambda: cached_bytes)

    def result(self, walk: Walk) -> ReferenceStates:
        *layer_steps, head_step = walk.steps
        layers = []
        for step in layer_steps:
            (part,) = walk.parts_of(step)
            layers.append(part)
        return ReferenceStates(walk.store, layers, batches=walk.parts_of(head_step))


@dataclass(frozen=True)
class Scoring(Pass):
    """Compares a model with the store's `REFERENCE`, layer by layer and then logit by logit.

    Its result is the figures.
    """

    label = "evaluate"
    kind = "evaluations"

    def needs(self, walk: Walk) -> Sequence[Work[Any]]:
        return [REFERENCE.require(walk.store)]

    def forward(self, layer: LayerVisit) -> Findings:
        """Sums |output - reference's output| / |reference's output| over the compared tokens.

        "peak" is the largest magnitude in the layer's outputs and, for a float16 model, in its
        linear layers' inputs and outputs.
        """
        device = layer.runner.budget.device
        reference = REFERENCE.require(layer.walk.store).result().layers[layer.index]
        is_rotated = layer.walk.state(_ReferenceEnds).is_rotated(layer)
        # The sum of the errors, and the number of tokens.
        errors = torch.zeros(2, dtype=widest_float(device), device=device)
        for number, states in _compared_states(layer).items():
            exact = reference.tensors[str(number)].read().to(device)
            expected = rotate_vectors(exact) if is_rotated else exact
            gap = states - expected
            errors[0] += (gap.norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)).sum()
            errors[1] += len(gap)
        return {"errors": errors, "peak": layer.layer.peak}

    def at_head(self, head: HeadVisit) -> Findings:
        """For each sample, by its place: the scores [5, tokens] of its scored positions."""
        walk = head.walk
        reference = REFERENCE.require(walk.store).result()
        drawn = walk.samples.drawn.result()
        exact_runner = walk.state(_ReferenceEnds).runner(head.runner)
        scores: dict[str, torch.Tensor] = {}
        for number, places in walk.samples.members(walk.ctx).items():
            exact = reference.batches[number].tensors["states"].read()
            exact = exact.to(head.runner.budget.device)
            by_sample = _sample_scores(
                members=[drawn[place] for place in places],
                exact_runner=exact_runner,
                exact_states=exact,
                runner=head.runner,
                states=_scored_states(head, number),
            )
            for place, sample_scores in zip(places, by_sample, strict=True):
                scores[str(place)] = sample_scores
        return scores

    def combine(self, name: str, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        if name == "peak":
            return one.maximum(other)
        return one + other

    def cost(self, walk: Walk) -> Cost:
        encodings = set(encodings_of(walk.store).values())
        has_vectors = any(encoding.grid.width > 1 for encoding in encodings)
        cost = walk.footprint.evaluate(has_vectors, seconds=walk.duration.scoring)
        bytes_per_token = 5 * 4  # five scores in float32
        return replace(cost, cached=lambda: bytes_per_token * walk.samples.all_tokens)

    def result(self, walk: Walk) -> dict[str, Any]:
        *layers, head = (part.tensors for part in walk.all_parts())
        windows = []
        for place, sample in enumerate(walk.samples.drawn.result()):
            windows.append(_window_score(sample, head[str(place)].read()))
        totals, tokens = torch.stack([layer["errors"].read() for layer in layers]).T
        return metrics_of(windows) | {
            "layer_error": (totals / tokens).tolist(),
            "peak_activation": max(float(layer["peak"].read()) for layer in layers),
        }


class _ReferenceEnds:
    """The reference's embedding and head, which compute while the scored model runs."""

    def __init__(self, walk: Walk) -> None:
        self._store = REFERENCE.require(walk.store).result().store
        self._runner: Runner | None = None
        self._is_rotated: bool | None = None

    def runner(self, scored: Runner) -> Runner:
        """The reference's runner, which shares the scored model's budget."""
        if self._runner is None:
            from stages.runtime.runner import Runner

            self._runner = Runner(self._store, scored.budget)
        return self._runner

    def is_rotated(self, layer: LayerVisit) -> bool:
        """Whether the scored model's stream is a rotation of the reference's.

        The rotation is fixed for each hidden size, so the embeddings tell, without a manifest.
        """
        if self._is_rotated is None:
            exact = _embedded_probe(self.runner(layer.runner))
            rounded = _embedded_probe(layer.runner)
            gap_if_rotated = (rounded - rotate_vectors(exact)).norm()
            gap_if_not = (rounded - exact).norm()
            self._is_rotated = bool(gap_if_rotated < gap_if_not)
        return self._is_rotated


def _embedded_probe(runner: Runner) -> torch.Tensor:
    return runner.embed(runner.probe.ids).hidden[0]


def _compared_states(layer: LayerVisit) -> dict[int, torch.Tensor]:
    """Runs the layer, and gives its outputs [tokens, hidden] for some tokens of each batch."""
    stride = layer.walk.samples.tokens // COMPARED_TOKENS
    # An odd stride meets every position of samples whose length is a power of two, and is not 0.
    if stride % 2 == 0:
        stride += 1
    states = {}

    def keep(number: int, hidden: torch.Tensor) -> None:
        first = number % stride
        states[number] = hidden.flatten(0, -2)[first::stride].clone()

    with layer.layer.for_many_batches():
        layer.run(outputs=keep)
    return states


def _scored_states(head: HeadVisit, number: int) -> torch.Tensor:
    """The head's inputs [tokens, width] at the scored positions of one batch."""
    samples = head.walk.samples
    places = samples.members(head.walk.ctx)[number]
    drawn = samples.drawn.result()
    states = head.runner.head_inputs(head.streams[0], number)
    is_scored = torch.tensor([drawn[place].scored for place in places], device=states.device)
    return states[is_scored.flatten()]


def _sample_scores(
    members: Sequence[Sample],
    exact_runner: Runner,
    exact_states: torch.Tensor,
    runner: Runner,
    states: torch.Tensor,
) -> Sequence[torch.Tensor]:
    """The scores [5, tokens] of each sample of a batch, from both models' scored states."""
    is_scored = torch.tensor([sample.scored for sample in members]).flatten()
    next_ids = torch.tensor([[*sample.ids[1:], _NO_LABEL] for sample in members]).flatten()
    next_ids = next_ids[is_scored].to(exact_states.device)

    together = rows_of_logits(exact_runner.model.vocab)
    pieces = zip(
        exact_states.split(together), states.split(together), next_ids.split(together), strict=True
    )
    by_token = []
    for exact, rounded, labels in pieces:
        exact_logits = exact_runner.logits(exact)
        logits = runner.logits(rounded)
        for rows in row_chunks(exact_logits):
            by_token.append(_token_scores(exact_logits[rows], logits[rows], labels[rows]))
    lengths = [sum(sample.scored) for sample in members]
    return torch.cat(by_token, 1).split(lengths, 1)


def _token_scores(
    exact_logits: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """The scores [5, tokens], in the order of WindowScore's fields.

    The first is KL(p || q), where p is the reference's prediction and q the model's.
    """
    log_p = exact_logits.log_softmax(-1)
    log_q = logits.log_softmax(-1)
    nll_loss = torch.nn.functional.nll_loss
    loss = nll_loss(log_q, labels, ignore_index=_NO_LABEL, reduction="none")
    reference_loss = nll_loss(log_p, labels, ignore_index=_NO_LABEL, reduction="none")
    agreed = log_p.argmax(-1) == log_q.argmax(-1)
    predicted = labels >= 0

    # Some models rule tokens out with minus infinity. From here on, both tensors are overwritten.
    log_q.clamp_(min=-1e30)
    log_p.clamp_(min=-1e30)
    gaps = log_q.sub_(log_p)
    divergences = 0 - gaps.mul_(log_p.exp_()).sum(-1)  # a bare minus would turn 0.0 into -0.0
    return torch.stack([divergences, agreed, predicted, loss, reference_loss])


def _window_score(sample: Sample, scores: torch.Tensor) -> WindowScore:
    divergences, agreed, predicted, loss, reference_loss = scores.double()
    return WindowScore(
        kind=sample.kind,
        divergences=divergences.tolist(),
        agreed=int(agreed.sum()),
        predicted=int(predicted.sum()),
        loss=float(loss.sum()),
        reference_loss=float(reference_loss.sum()),
    )
