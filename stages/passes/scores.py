"""From the scores of tokens to the figures of each kind of text, and of all kinds together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, NamedTuple

Windows = Sequence[Sequence[float]]  # the scored tokens and the mean KL of each

COMPARED_TOKENS = (
    2048  # about as many give each layer's error, so that the reference's states are small to keep
)


class WindowScore(NamedTuple):
    kind: str
    divergences: list[float]  # for each scored token
    agreed: int  # tokens for which both models like the same next one best
    predicted: int  # tokens whose next one is known
    loss: float  # summed over those
    reference_loss: float


@dataclass(frozen=True)
class Against:
    """The model that a score was measured against."""

    digest: str  # of its weights, its config and any adapter
    is_original: bool  # a float model that was never quantized
    name: str | None  # for the public, unless it is simply the model's source


@dataclass(frozen=True)
class ScoredText:
    digest: str  # of the token ids
    tokens: int  # that count
    names: tuple[str, ...]  # for the public


@dataclass(frozen=True)
class Score:
    """Figures mean nothing without what they were measured against and on, so whoever reads them reads this."""

    against: Against
    text: ScoredText
    figures: Mapping[str, Any]  # as `metrics_of` gives them

    @staticmethod
    def of(metrics: Mapping[str, Any]) -> Score:
        """From the form that a manifest has."""
        text = ScoredText(metrics["text"], metrics["tokens"], tuple(metrics["text_names"]))
        return Score(Against(**metrics["reference"]), text, metrics)

    def as_metrics(self) -> dict[str, Any]:
        text = {
            "text": self.text.digest,
            "tokens": self.text.tokens,
            "text_names": list(self.text.names),
        }
        return {**self.figures, **text, "reference": asdict(self.against)}

    def compares_with(self, other: Score) -> bool:
        return (self.against.digest, self.text.digest) == (other.against.digest, other.text.digest)

    @property
    def worst_kind(self) -> tuple[str, float]:
        """And its KL. One that is not a number is the worst."""
        scores = ((kind, float(figures["kl"])) for kind, figures in self.figures["kinds"].items())
        return max(scores, key=lambda score: (math.isnan(score[1]), score[1]))


def metrics_of(windows: Sequence[WindowScore]) -> dict[str, Any]:
    """Every kind counts alike in the means, however many tokens it has."""
    by_kind = defaultdict(list)
    for window in windows:
        by_kind[window.kind].append(window)
    kinds = {kind: _figures(some) for kind, some in by_kind.items()}
    means = {key: fmean(each[key] for each in kinds.values()) for key in ("kl", "top1")}
    for key in ("perplexity", "reference_perplexity"):
        means[key] = math.exp(fmean(math.log(each[key]) for each in kinds.values()))
    error = standard_error([each["windows"] for each in kinds.values()])
    return _figures(windows) | means | {"kl_error": error, "kinds": kinds}


def _figures(windows: Sequence[WindowScore]) -> dict[str, Any]:
    divergences = sorted(each for window in windows for each in window.divergences)
    tokens, predicted = len(divergences), max(1, sum(window.predicted for window in windows))
    means = [[len(window.divergences), fmean(window.divergences)] for window in windows]
    return {
        "perplexity": math.exp(min(sum(window.loss for window in windows) / predicted, 700)),
        "reference_perplexity": math.exp(
            min(sum(window.reference_loss for window in windows) / predicted, 700)
        ),
        "kl": max(fmean(divergences), 0.0),
        "kl_error": standard_error([means]),
        "kl_p99": max(divergences[math.ceil(0.99 * tokens) - 1], 0.0),
        "kl_p999": max(divergences[math.ceil(0.999 * tokens) - 1], 0.0),
        "top1": sum(window.agreed for window in windows) / tokens,
        "tokens": tokens,
        "windows": means,
    }


def standard_error(kinds: Sequence[Windows]) -> float | None:
    """Of the mean of the kinds' means. Tokens of one window are alike, so the windows are what counts as drawn."""
    if max(map(len, kinds), default=0) < 2:
        return None
    variance = 0.0
    for windows in kinds:
        count, total = len(windows), sum(tokens for tokens, _ in windows)
        mean = sum(tokens * kl for tokens, kl in windows) / total
        squares = sum((tokens * (kl - mean) / total) ** 2 for tokens, kl in windows)
        variance += (
            squares * count / (count - 1) if count > 1 else mean**2
        )  # one window may be off by all of itself
    return math.sqrt(variance) / len(kinds)
