"""From the scores of tokens to the figures of each kind of text, and of all kinds together.

A *window* is one scored sample, and its *kind* the sort of text that it is. A loss is the negative
log-likelihood of the next token, in nats.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, NamedTuple

Windows = Sequence[Sequence[float]]  # for each window: its number of scored tokens, its mean KL

# Each layer's error is measured on about this many tokens, so that the cache need not hold the
# reference's hidden states for all.
COMPARED_TOKENS = 2048
_LARGEST_LOSS = 700  # `math.exp` overflows a little above it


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
    """Figures, with the model that they were measured against and the text that they are of.

    They mean nothing without those, so whoever reads them reads this.
    """

    against: Against
    text: ScoredText
    figures: Mapping[str, Any]  # as `metrics_of` gives them

    @staticmethod
    def of(metrics: Mapping[str, Any]) -> Score:
        """Reads a score from the form that a manifest has."""
        text = ScoredText(metrics["text"], metrics["tokens"], tuple(metrics["text_names"]))
        return Score(Against(**metrics["reference"]), text, metrics)

    def as_metrics(self) -> dict[str, Any]:
        """The score in the form that a manifest has."""
        text = {
            "text": self.text.digest,
            "tokens": self.text.tokens,
            "text_names": list(self.text.names),
        }
        return {**self.figures, **text, "reference": asdict(self.against)}

    def compares_with(self, other: Score) -> bool:
        """Whether both were measured against the same model, and on the same text."""
        return self.against.digest == other.against.digest and self.text.digest == other.text.digest

    @property
    def worst_kind(self) -> tuple[str, float]:
        """The kind of text with the highest KL, and that KL. NaN counts as the highest."""
        scores = [(kind, float(figures["kl"])) for kind, figures in self.figures["kinds"].items()]
        return max(scores, key=lambda score: (math.isnan(score[1]), score[1]))


def metrics_of(windows: Sequence[WindowScore]) -> dict[str, Any]:
    """The figures of all windows together, with those of each kind under "kinds".

    Every kind counts alike in the means, however many tokens it has.
    """
    by_kind = defaultdict(list)
    for window in windows:
        by_kind[window.kind].append(window)
    kinds = {kind: _figures(kind_windows) for kind, kind_windows in by_kind.items()}

    means = {}
    for key in ("kl", "top1"):
        means[key] = fmean(figures[key] for figures in kinds.values())
    for key in ("perplexity", "reference_perplexity"):
        mean_loss = fmean(math.log(figures[key]) for figures in kinds.values())
        means[key] = math.exp(mean_loss)
    error = standard_error([figures["windows"] for figures in kinds.values()])
    return _figures(windows) | means | {"kl_error": error, "kinds": kinds}


def _figures(windows: Sequence[WindowScore]) -> dict[str, Any]:
    """The figures of some windows, in which every token counts alike."""
    divergences: list[float] = []
    for window in windows:
        divergences += window.divergences
    divergences.sort()
    tokens = len(divergences)
    predicted = max(1, sum(window.predicted for window in windows))
    loss = sum(window.loss for window in windows) / predicted
    reference_loss = sum(window.reference_loss for window in windows) / predicted
    means = [[len(window.divergences), fmean(window.divergences)] for window in windows]

    def quantile(share: float) -> float:
        return max(divergences[math.ceil(share * tokens) - 1], 0.0)

    return {
        "perplexity": math.exp(min(loss, _LARGEST_LOSS)),
        "reference_perplexity": math.exp(min(reference_loss, _LARGEST_LOSS)),
        "kl": max(fmean(divergences), 0.0),
        "kl_error": standard_error([means]),
        "kl_p99": quantile(0.99),
        "kl_p999": quantile(0.999),
        "top1": sum(window.agreed for window in windows) / tokens,
        "tokens": tokens,
        "windows": means,
    }


def standard_error(kinds: Sequence[Windows]) -> float | None:
    """The standard error of the mean of the kinds' mean KLs, if any kind has two windows.

    The tokens of one window are correlated, so the windows count as the independent draws. For a
    kind with n windows, the variance is n / (n - 1) times the sum of (s (kl - mean))^2, where s is
    a window's share of the kind's tokens.
    """
    if all(len(windows) < 2 for windows in kinds):
        return None
    variance = 0.0
    for windows in kinds:
        count = len(windows)
        total = sum(tokens for tokens, _ in windows)
        mean = sum(tokens * kl for tokens, kl in windows) / total
        if count > 1:
            squares = sum((tokens * (kl - mean) / total) ** 2 for tokens, kl in windows)
            variance += squares * count / (count - 1)
        else:
            variance += mean**2  # one window may be off by all of itself
    return math.sqrt(variance) / len(kinds)
