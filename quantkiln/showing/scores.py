"""A run's scores for a reader: a row for each kind of text, and a sentence on what they mean."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from quantkiln.showing.terminal import print_table, say
from stages.passes.scores import Score

# Rules of thumb, each for the KLs under its bound. docs/checks.md says what lies in each.
_SIZES = (
    (0.01, "very small, and unlikely to be noticed"),
    (0.05, "small, so expect other wording but seldom worse answers"),
    (0.2, "moderate, so expect some worse answers"),
    (0.5, "large, so expect clearly worse answers"),
    (math.inf, "severe, so do not rely on this model"),
)


def with_error(kl: float, error: float | None, form: str = "{:.3g}") -> str:
    return form.format(kl) + ("" if error is None else f" ± {error:.2g}")


def header(*scores: Score) -> tuple[str, ...]:
    whose = (
        "the original's"
        if all(score.against.is_original for score in scores)
        else "the reference's"
    )
    return "text", "KL", "99.9% under", "top-1", "perplexity", whose


def score_rows(score: Score) -> list[list[str]]:
    """Under its `header`. Several kinds are followed by their mean."""
    kinds = list(score.figures["kinds"].items())
    return [
        [
            kind,
            with_error(figures["kl"], figures["kl_error"]),
            "" if figures["kl_p999"] is None else f"{figures['kl_p999']:.3g}",
            f"{figures['top1']:.1%}",
            f"{figures['perplexity']:.4g}",
            f"{figures['reference_perplexity']:.4g}",
        ]
        for kind, figures in (kinds if len(kinds) == 1 else [*kinds, ("(all)", score.figures)])
    ]


def reference_of(score: Score) -> str:
    against = score.against
    if against.is_original:
        return against.name or "the original"
    return f"{against.name or 'its source'}, which was quantized before"


def meaning(score: Score) -> str:
    (kind, kl), kinds = score.worst_kind, score.figures["kinds"]
    where = f"On {kind}, its worst kind of text," if len(kinds) > 1 else "On this text,"
    differs = f"{1 - kinds[kind]['top1']:.1%} of the time"
    if not score.against.is_original:
        return (
            f"{where} it picks another next token than its reference {differs}, with a KL of {kl:.2g}. "
            "That reference was quantized before, so this does not say how far it is from the original."
        )
    verdict = next((words for bound, words in _SIZES if kl < bound), _SIZES[-1][1])
    return (
        f"{where} it picks another next token than the original {differs}, "
        f"and as a rule of thumb its KL of {kl:.2g} is {verdict}."
    )


def scores_in(metrics: Mapping[str, Any]) -> dict[str, Score]:
    """A recipe with several evaluate stages has its metrics under their names. A single one's name is empty."""
    by_stage = {"": metrics} if "kl" in metrics else metrics
    return {stage: Score.of(figures) for stage, figures in by_stage.items()}


def print_scores(metrics: Mapping[str, Any]) -> None:
    for stage, score in scores_in(metrics).items():
        say(f"Scores{stage and ' by ' + stage}, against {reference_of(score)}:")
        print_table(header(score), score_rows(score))
        say(meaning(score))
