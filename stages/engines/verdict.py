"""Holds a checkpoint against the engine that the user named, or else against all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.errors import listed, refuse
from stages.engines import ENGINES
from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Limit, flags_for, of_outcome

# The answers that a verdict may have.
LOADS = "loads"
DEPARTS = "departs"
FAILS = "does not load"
UNKNOWN = "not known"
HEADINGS = {
    LOADS: "Loads in",
    DEPARTS: "Loads, with a difference, in",
    FAILS: "Does not load in",
    UNKNOWN: "Not known to load in",
}
Verdicts = dict[str, dict[str, Any]]
"""A verdict for each engine, by its name.

It has the "answer" and its "reasons". Where they apply, it also has the version that it "needs",
and the "flags" and "variables" to serve with.
"""


def answering(verdicts: Verdicts, *answers: str) -> list[str]:
    """The engines whose verdict has one of these answers."""
    return [name for name, verdict in verdicts.items() if verdict["answer"] in answers]


def loaders(verdicts: Verdicts) -> list[str]:
    """The engines that load the checkpoint, with or without a difference."""
    return answering(verdicts, LOADS, DEPARTS)


def title_of(name: str, verdict: Mapping[str, Any]) -> str:
    """An engine's title, with the version that the verdict needs."""
    title = ENGINES[name].title
    return f"{title} {verdict['needs']} or later" if "needs" in verdict else title


def main_reasons(verdict: Mapping[str, Any]) -> list[str]:
    """The reasons that are worth showing.

    One is enough to keep a user away from an engine. Of one that they may use, they should know
    all.
    """
    reasons = list(verdict["reasons"])
    return reasons if verdict["answer"] in (LOADS, DEPARTS) else reasons[:1]


def with_flags(command: str, verdict: Mapping[str, Any]) -> str:
    """The command, with the verdict's variables before it and its flags after it."""
    parts = [verdict.get("variables"), command, verdict.get("flags")]
    return " ".join(part for part in parts if part)


@dataclass(frozen=True)
class Judge:
    """Gives the engines' verdicts on one checkpoint, and refuses it where they call for that."""

    written: CheckpointView
    would_hold: Callable[[str], bool]  # whether another format has room for the weights
    warn: Callable[[str], None]

    def of_named(self, name: str) -> Verdicts:
        """The named engine's verdict. What that engine would refuse or misread is refused."""
        verdicts = self.verdicts([ENGINES[name]])
        if verdicts[name]["answer"] == FAILS:
            refuse(f"engine={name}: {reason}" for reason in verdicts[name]["reasons"])
        return verdicts

    def of_all(self, usual: str) -> Verdicts:
        """The verdict of each engine that reads the format.

        What the format's `usual` engine would silently misread is refused.
        """
        engine = ENGINES[usual]
        misread = of_outcome(engine.limits_on(self.written), "misreads")
        refuse(
            f"{self._explained(engine, limit)} For another engine, name it in engine=."
            for limit in misread
        )
        readers = [reader for reader in ENGINES.values() if self.written.format in reader.formats]
        return self.verdicts(readers)

    def verdicts(self, engines: list[Engine]) -> Verdicts:
        """The verdicts of these engines. It warns if none of them loads the checkpoint."""
        verdicts = {engine.name: self._verdict(engine) for engine in engines}
        if not loaders(verdicts):
            reasons = (verdict["reasons"][0] for verdict in verdicts.values())
            self.warn(" ".join(["No engine is known to load this.", *reasons]))
        return verdicts

    def _verdict(self, engine: Engine) -> dict[str, Any]:
        """One engine's verdict. A limit that a later version mends only calls for that version."""
        limits = engine.limits_on(self.written)
        lasting = [limit for limit in limits if not limit.fixed_in]
        fixed = [limit for limit in limits if limit.fixed_in]
        if objections := of_outcome(lasting, "refuses", "misreads"):
            reasons = [self._explained(engine, limit) for limit in objections]
            return {"answer": FAILS, "reasons": reasons}
        for note in of_outcome(lasting, "note"):
            self.warn(self._explained(engine, note))

        doubts = of_outcome(lasting, "may not load")
        departures = of_outcome(lasting, "departs")
        if doubts:
            answer = UNKNOWN
        elif departures:
            answer = DEPARTS
        else:
            answer = LOADS
        reasons = [self._explained(engine, limit) for limit in (*doubts, *departures, *fixed)]

        verdict = {"answer": answer, "reasons": reasons}
        if fixed:
            versions = [str(limit.fixed_in) for limit in fixed]
            verdict["needs"] = max(versions, key=_version_numbers)
        if flags := flags_for(lasting):
            verdict["flags"] = flags
        if variables := [limit.variable for limit in lasting if limit.variable]:
            verdict["variables"] = " ".join(variables)
        return verdict

    def _explained(self, engine: Engine, limit: Limit) -> str:
        """A limit as a sentence and a remedy. Another export that loads is the best remedy."""
        subject = f"{engine.title} before {limit.fixed_in}" if limit.fixed_in else engine.title
        if limit.outcome in ("departs", "note"):
            return f"{subject} {limit.what}. {limit.remedy}".strip()
        better = list(self._exports_for(engine))
        remedy = f"Use {listed(better)}." if better else limit.remedy
        return f"{subject} {limit.outcome} {limit.what}. {remedy}".strip()

    def _exports_for(self, engine: Engine) -> Iterator[str]:
        """The other formats that the engine is known to load these weights from."""
        for name in engine.formats:
            if name == self.written.format or not self.would_hold(name):
                continue
            in_that_format = replace(self.written, format=name, config={}, tensors=())
            limits = engine.limits_on(in_that_format)
            if not of_outcome(limits, "refuses", "misreads", "may not load"):
                yield f"export={name}"


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]
