"""A run's scores for a reader: a row for each kind of text, and a sentence on what they mean."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from quantkiln.showing.terminal import print_table, say
from stages.passes.scores import Score

# The words for the KLs under each bound. They follow what a ladder of one small model answered,
# which docs/accuracy.md shows.
_SIZES = (
    (0.01, "very small, so expect equally good answers, often in other words"),
    (0.07, "small, so expect other words, and about as many right answers"),
    (0.3, "moderate, so expect some more wrong answers"),
    (0.5, "large, so expect clearly more wrong answers, and answers that loop"),
)
_LARGEST = "severe, so do not rely on this model"


def with_error(kl: float, error: float | None, form: str = "{:.3g}") -> str:
    """Returns a KL as text, with its standard error if it has one."""
    if error is None:
        return form.format(kl)
    return f"{form.format(kl)} ± {error:.2g}"


def header(*scores: Score) -> tuple[str, ...]:
    """Returns the header of a table that has the `score_rows` of these scores."""
    is_against_original = all(score.against.is_original for score in scores)
    whose = "the original's" if is_against_original else "the reference's"
    return "text", "KL", "99.9% under", "top-1", "perplexity", whose


def score_rows(score: Score) -> list[list[str]]:
    """Returns a row for each kind of text and, if there are several, one for their mean."""
    rows = [_row(kind, figures) for kind, figures in score.figures["kinds"].items()]
    if len(rows) > 1:
        rows.append(_row("(all)", score.figures))
    return rows


def _row(kind: str, figures: Mapping[str, Any]) -> list[str]:
    percentile = figures["kl_p999"]
    return [
        kind,
        with_error(figures["kl"], figures["kl_error"]),
        "" if percentile is None else f"{percentile:.3g}",
        f"{figures['top1']:.1%}",
        f"{figures['perplexity']:.4g}",
        f"{figures['reference_perplexity']:.4g}",
    ]


def reference_of(score: Score) -> str:
    """Names the model that a score was measured against."""
    against = score.against
    if against.is_original:
        return against.name or "the original"
    return f"{against.name or 'its source'}, which was quantized before"


def meaning(score: Score) -> str:
    """Says in a sentence what the score of the worst kind of text means."""
    kind, kl = score.worst_kind
    kinds = score.figures["kinds"]
    where = f"On {kind}, its worst kind of text," if len(kinds) > 1 else "On this text,"
    how_often = f"{1 - kinds[kind]['top1']:.1%} of the time"
    if not score.against.is_original:
        return (
            f"{where} it picks another next token than its reference {how_often}, "
            f"with a KL of {kl:.2g}. That reference was quantized before, "
            "so this does not say how far it is from the original."
        )
    return (
        f"{where} it picks another next token than the original {how_often}. "
        f"Its KL of {kl:.2g} is {_size_of(kl)}."
    )


def _size_of(kl: float) -> str:
    for bound, words in _SIZES:
        if kl < bound:
            return words
    return _LARGEST


def scores_in(metrics: Mapping[str, Any]) -> dict[str, Score]:
    """Returns a manifest's scores by the name of their stage, which is empty for a single one."""
    by_stage = {"": metrics} if "kl" in metrics else metrics
    return {stage: Score.of(figures) for stage, figures in by_stage.items()}


def print_scores(metrics: Mapping[str, Any]) -> None:
    for stage, score in scores_in(metrics).items():
        title = f"Scores by {stage}" if stage else "Scores"
        say(f"{title}, against {reference_of(score)}:")
        print_table(header(score), score_rows(score))
        say(meaning(score))
