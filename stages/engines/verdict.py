"""Holds a checkpoint against the engine that the user named or, if they named none, against all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pipeline.context import Context
from pipeline.errors import listed, refuse
from stages.engines import ENGINES
from stages.engines.engine import Engine, Limit
from stages.engines.written import Written


def judge(written: Written, named: str | None, other_formats: Sequence[str], ctx: Context) -> dict[str, list[str]]:
    """Each engine that reads the format, with its objections. One that has none takes the checkpoint.

    `other_formats` could hold the same weights. Silent misreadings are warned of, as is a checkpoint that none takes.
    """

    def explained(engine: Engine, limit: Limit) -> str:
        better = [
            name
            for name in other_formats
            if not engine.objections(replace(written, format=name, config={}, tensors=()))
        ]
        nearest = f"Use {listed(f'export={name}' for name in better)}."
        return f"{limit.sentence(engine)} {nearest if better and limit.outcome != 'note' else limit.remedy}".strip()

    if named:
        refuse(f"engine={named}: {explained(ENGINES[named], limit)}" for limit in ENGINES[named].objections(written))
    engines = [ENGINES[named]] if named else [each for each in ENGINES.values() if written.format in each.formats]
    is_taken = any(not engine.objections(written) for engine in engines)
    for engine in engines:
        objections = engine.objections(written)
        for limit in objections or engine.limits_on(written):
            if limit.outcome != "refuses" or not is_taken:
                ctx.warn(explained(engine, limit))
    return {engine.name: [explained(engine, limit) for limit in engine.objections(written)] for engine in engines}
