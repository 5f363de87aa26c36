"""Holds a checkpoint against the engine that the user named or, if they named none, against all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipeline.context import Context
from pipeline.errors import listed, refuse
from stages.engines import ENGINES
from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Limit

LOADS, FAILS, UNKNOWN = "loads", "does not load", "not known"
Verdicts = dict[str, dict[str, Any]]  # by engine: the "answer", and the "reasons" for any but the first
_OBJECTIONS = ("refuses", "misreads")


def loaders(verdicts: Verdicts, answer: str = LOADS) -> list[str]:
    return [name for name, verdict in verdicts.items() if verdict["answer"] == answer]


def judge(written: CheckpointView, named: str | None, would_hold: Callable[[str], bool], ctx: Context) -> Verdicts:
    """Of each engine that reads the format. `would_hold` tells whether another format has room for the weights."""

    def explained(engine: Engine, limit: Limit) -> str:
        names = (name for name in engine.formats if name != written.format and would_hold(name))
        others = (replace(written, format=name, config={}, tensors=()) for name in names)
        better = [
            f"export={each.format}" for each in others if not engine.limits_on(each, *_OBJECTIONS, "may not load")
        ]
        remedy = f"Use {listed(better)}." if better else limit.remedy
        return f"{engine.title} {limit.outcome} {limit.what}. {remedy}".strip()

    verdicts: Verdicts = {}
    for engine in [ENGINES[named]] if named else [each for each in ENGINES.values() if written.format in each.formats]:
        objections, doubts = engine.limits_on(written, *_OBJECTIONS), engine.limits_on(written, "may not load")
        reasons = [explained(engine, limit) for limit in objections or doubts]
        verdicts[engine.name] = {"answer": FAILS if objections else UNKNOWN if doubts else LOADS, "reasons": reasons}
        refuse(f"engine={named}: {reason}" for reason in reasons if named and objections)
        for note in () if objections else engine.limits_on(written, "note"):
            ctx.warn(f"{engine.title} {note.what}. {note.remedy}".strip())
    if not loaders(verdicts):
        ctx.warn(" ".join(["No engine is known to load this.", *(each["reasons"][0] for each in verdicts.values())]))
    return verdicts
