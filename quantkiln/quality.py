"""A run's scores for a reader: a row for each kind of text, and a sentence on what they mean."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from quantkiln.show import print_table, say
from stages.passes.scores import worst_kind

HEADER = ("text", "KL", "99.9% under", "top-1", "perplexity", "the original's")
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


def score_rows(metrics: Mapping[str, Any]) -> list[list[str]]:
    """Under `HEADER`. Several kinds are followed by their mean."""
    kinds = list(metrics["kinds"].items())
    return [
        [
            kind,
            with_error(figures["kl"], figures["kl_error"]),
            "" if figures["kl_p999"] is None else f"{figures['kl_p999']:.3g}",
            f"{figures['top1']:.1%}",
            f"{figures['perplexity']:.4g}",
            f"{figures['reference_perplexity']:.4g}",
        ]
        for kind, figures in (kinds if len(kinds) == 1 else [*kinds, ("(all)", metrics)])
    ]


def meaning(metrics: Mapping[str, Any]) -> str:
    (kind, kl), kinds = worst_kind(metrics), metrics["kinds"]
    verdict = next((words for bound, words in _SIZES if kl < bound), _SIZES[-1][1])
    where = f"On {kind}, its worst kind of text," if len(kinds) > 1 else "On this text,"
    return (
        f"{where} it picks another next token than the original {1 - kinds[kind]['top1']:.1%} of the time, "
        f"and as a rule of thumb its KL of {kl:.2g} is {verdict}."
    )


def by_stage(metrics: Mapping[str, Any]) -> Mapping[str, Any]:
    """A recipe with several evaluate stages has its metrics under their names."""
    return {"": metrics} if "kl" in metrics else metrics


def print_scores(metrics: Mapping[str, Any]) -> None:
    for stage, scores in by_stage(metrics).items():
        say(f"Scores{stage and ' by ' + stage}, against the original:")
        print_table(HEADER, score_rows(scores))
        say(meaning(scores))
