"""An engine as data: what it is known to load, and what it is known not to. Of all else, nothing is known.

Formats, kinds, forms and families are given as globs, separated by spaces. names.py has the words.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from stages.engines.checkpoint_view import CheckpointView, KernelCall
from stages.engines.names import form_of
from stages.models.kv_scales import KV
from stages.models.model import unknown_tensors


def among(name: str, globs: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs.split())


@dataclass(frozen=True)
class Known:
    """Layers that it loads. The kind "model" is a family in floats, "kv" its KV scales, "drafter" its MTP."""

    evidence: Literal[
        "run", "source"
    ]  # a test has had it load a tiny checkpoint, or its loader was read
    formats: str
    kinds: str
    forms: str = "*"
    families: str = "*"  # for a layer, by the type of the language model

    def covers(self, format: str, kind: str, form: str, family: str) -> bool:
        return all(
            map(
                among,
                (format, kind, form, family),
                (self.formats, self.kinds, self.forms, self.families),
            )
        )


Outcome = Literal["refuses", "misreads", "may not load", "departs", "note"]
"""An engine *misreads* files that another export would spare it. It *departs* from a model whoever has converted it."""


@dataclass(frozen=True)
class Limit:
    """Something that an engine does differently. It holds where all its conditions do.

    It reads as a sentence: the engine, the outcome, `what`, and the remedy. For "departs" and "note", `what` has a verb
    of its own. In the texts, {} stands for the value that `whole` finds.
    """

    outcome: Outcome
    what: str
    remedy: str
    source: str  # the file of the engine that says so
    formats: str = "*"
    families: str = "*"
    kinds: str = "*"  # these three are of one layer
    forms: str = "*"
    layer: Callable[[KernelCall], object] = bool
    whole: Callable[[CheckpointView], object] = bool
    fixed_in: str | None = None  # the first version for which it no longer holds
    flags: str = ""  # that every command to serve the files must have
    variable: str = ""  # likewise, of the environment, as NAME=VALUE

    def found_in(self, written: CheckpointView) -> Limit | None:
        """With its texts filled in, or None if it does not hold."""
        if not (
            among(written.format, self.formats) and among(written.model.text_type, self.families)
        ):
            return None
        if not self._has_layer(written) or not (value := self.whole(written)):
            return None
        what, remedy, flags = (text.format(value) for text in (self.what, self.remedy, self.flags))
        return replace(self, what=what, remedy=remedy, flags=flags)

    def _has_layer(self, written: CheckpointView) -> bool:
        if (self.kinds, self.forms, self.layer) == ("*", "*", bool):
            return True
        calls = (call for call in written.calls if among(call.kind, self.kinds))
        return any(among(form_of(call.encoding), self.forms) and self.layer(call) for call in calls)


@dataclass(frozen=True)
class Engine:
    name: str  # the value of the key `engine`
    title: str
    versions: str  # that its lists speak of
    known: Sequence[Known]
    limits: Sequence[Limit]
    command: Callable[[CheckpointView], str]  # with DIR for the folder
    has_converter: bool = False  # so it loads whatever that has laid out
    # The tokens that it holds for a family's sliding window. None if it holds them all.
    held_for_window: Callable[[str, int], int | None] = lambda family, window: window

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.known for name in each.formats.split()))

    def knows(self, format: str, kind: str, form: str, family: str) -> bool:
        return any(each.covers(format, kind, form, family) for each in self.known)

    def limits_on(self, written: CheckpointView) -> list[Limit]:
        """Whatever its lists lack is a limit too."""
        if written.format not in self.formats:
            return [
                Limit("refuses", f"export={written.format}", f"Use export={self.formats[0]}.", "")
            ]
        listed = (limit.found_in(written) for limit in self.limits)
        unlisted = (Limit("may not load", what, "", "") for what in self._unknown(written))
        return [*filter(None, listed), *unlisted]

    def settings_among(self, flags: str, variables: str) -> tuple[list[str], dict[str, str]]:
        """Those of a verdict's flags and variables that its notes call for. A manifest could name any other."""
        words: list[str] = []
        environment = {}
        for limit in of_outcome(self.limits, "note"):
            pattern = re.escape(limit.flags).replace(r"\{\}", r"[\d.]+")
            if limit.flags and (given := re.search(pattern, flags)):
                words += given[0].split()
            if limit.variable in variables.split():
                name, _, value = limit.variable.partition("=")
                environment[name] = value
        return words, environment

    def _unknown(self, written: CheckpointView) -> Iterator[str]:
        if written.is_converted and self.has_converter:
            return
        model, kv = written.model, KV.get(written.store)
        family = written.family or model.model_type
        parts = {f"a {family}": ("model", "", family)}
        if model.sees_later_tokens:
            parts["a model whose tokens see the later ones"] = "bidirectional", "", model.text_type
        for call in written.calls:
            layers = {
                "linear": "layers",
                "head": "head",
                "embedding": "embedding",
                "transposed": "layers",
            }
            what = f"this family's {layers.get(call.kind, 'experts')} as {call.encoding}"
            parts[what] = call.kind, form_of(call.encoding), model.text_type
        parts |= (
            {f"this family's {kv.grid} KV scales": ("kv", str(kv.grid), model.text_type)}
            if kv
            else {}
        )
        yield from (what for what, part in parts.items() if not self.knows(written.format, *part))
        if added := [name for name in unknown_tensors(written.store) if name in written.tensors]:
            yield f"a checkpoint with {added[0]}, which is no part of the model"


def of_outcome(limits: Iterable[Limit], *outcomes: Outcome) -> list[Limit]:
    return [limit for limit in limits if limit.outcome in outcomes]


def flags_for(limits: Iterable[Limit]) -> str:
    return " ".join(limit.flags for limit in limits if limit.flags)


def gpt_oss_as_published(evidence: Literal["run", "source"]) -> tuple[Known, Known]:
    model = Known(evidence, "mxfp4", "model", "*", "gpt_oss")
    return model, Known(evidence, "mxfp4", "unstacked", "mxfp4/*", "gpt_oss")


def flags(**values: object) -> str:
    """Command-line flags, each after a space. True is a switch, and False and None are left out."""
    given = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    return "".join(
        f" {flag}" if value is True else f" {flag} {value}" for flag, value in given.items()
    )


def above_one(size: int) -> int | None:
    return size if size > 1 else None
