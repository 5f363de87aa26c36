"""Holds a checkpoint against the engine that the user named or, if they named none, against all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.errors import listed, refuse
from stages.engines import ENGINES
from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Limit, flags_for, of_outcome

LOADS, DEPARTS, FAILS, UNKNOWN = "loads", "departs", "does not load", "not known"
HEADINGS = {
    LOADS: "Loads in",
    DEPARTS: "Loads, with a difference, in",
    FAILS: "Does not load in",
    UNKNOWN: "Not known to load in",
}
Verdicts = dict[str, dict[str, Any]]
"""By engine: the "answer" and its "reasons". Where they apply: the version it "needs", "flags" and "variables"."""


def answering(verdicts: Verdicts, *answers: str) -> list[str]:
    return [name for name, verdict in verdicts.items() if verdict["answer"] in answers]


def loaders(verdicts: Verdicts) -> list[str]:
    return answering(verdicts, LOADS, DEPARTS)


def title_of(name: str, verdict: Mapping[str, Any]) -> str:
    title = ENGINES[name].title
    return f"{title} {verdict['needs']} or later" if "needs" in verdict else title


def main_reasons(verdict: Mapping[str, Any]) -> list[str]:
    """One reason is enough to keep a user away from an engine. Of one that they may use, they should know all."""
    return list(
        verdict["reasons"] if verdict["answer"] in (LOADS, DEPARTS) else verdict["reasons"][:1]
    )


def with_flags(command: str, verdict: Mapping[str, Any]) -> str:
    return " ".join(filter(None, [verdict.get("variables"), command, verdict.get("flags")]))


@dataclass(frozen=True)
class Judge:
    written: CheckpointView
    would_hold: Callable[[str], bool]  # whether another format has room for the weights
    warn: Callable[[str], None]

    def of_named(self, name: str) -> Verdicts:
        """What that engine would refuse or misread is refused."""
        verdicts = self.verdicts([ENGINES[name]])
        if verdicts[name]["answer"] == FAILS:
            refuse(f"engine={name}: {reason}" for reason in verdicts[name]["reasons"])
        return verdicts

    def of_all(self, usual: str) -> Verdicts:
        """Of each engine that reads the format. What its `usual` engine would silently misread is refused."""
        engine = ENGINES[usual]
        misread = of_outcome(engine.limits_on(self.written), "misreads")
        refuse(
            f"{self._explained(engine, limit)} For another engine, name it in engine=."
            for limit in misread
        )
        return self.verdicts(
            [each for each in ENGINES.values() if self.written.format in each.formats]
        )

    def verdicts(self, engines: list[Engine]) -> Verdicts:
        verdicts = {engine.name: self._verdict(engine) for engine in engines}
        if not loaders(verdicts):
            reasons = (verdict["reasons"][0] for verdict in verdicts.values())
            self.warn(" ".join(["No engine is known to load this.", *reasons]))
        return verdicts

    def _verdict(self, engine: Engine) -> dict[str, Any]:
        limits = engine.limits_on(self.written)
        lasting = [limit for limit in limits if not limit.fixed_in]
        fixed = [limit for limit in limits if limit.fixed_in]
        if objections := of_outcome(lasting, "refuses", "misreads"):
            return {
                "answer": FAILS,
                "reasons": [self._explained(engine, limit) for limit in objections],
            }
        for note in of_outcome(lasting, "note"):
            self.warn(self._explained(engine, note))
        doubts, departures = of_outcome(lasting, "may not load"), of_outcome(lasting, "departs")
        conditions = {
            "needs": max(
                (str(limit.fixed_in) for limit in fixed), key=_version_numbers, default=""
            ),
            "flags": flags_for(lasting),
            "variables": " ".join(limit.variable for limit in lasting if limit.variable),
        }
        return {
            "answer": UNKNOWN if doubts else DEPARTS if departures else LOADS,
            "reasons": [self._explained(engine, limit) for limit in (*doubts, *departures, *fixed)],
            **{key: value for key, value in conditions.items() if value},
        }

    def _explained(self, engine: Engine, limit: Limit) -> str:
        subject = f"{engine.title} before {limit.fixed_in}" if limit.fixed_in else engine.title
        if limit.outcome in ("departs", "note"):
            return f"{subject} {limit.what}. {limit.remedy}".strip()
        better = list(self._exports_for(engine))
        remedy = f"Use {listed(better)}." if better else limit.remedy
        return f"{subject} {limit.outcome} {limit.what}. {remedy}".strip()

    def _exports_for(self, engine: Engine) -> Iterator[str]:
        """The other formats that it is known to load these weights from."""
        for name in engine.formats:
            if name != self.written.format and self.would_hold(name):
                limits = engine.limits_on(replace(self.written, format=name, config={}, tensors=()))
                if not of_outcome(limits, "refuses", "misreads", "may not load"):
                    yield f"export={name}"


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]
