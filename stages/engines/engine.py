"""An engine as data: what it is known to load, and what it is known not to. Of all else, nothing is known.

Formats, kinds, forms and families are given as globs, separated by spaces. names.py has the words.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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

    evidence: Literal["run", "source"]  # it loaded a tiny checkpoint under `make engines`, or its loader was read
    formats: str
    kinds: str
    forms: str = "*"
    families: str = "*"  # for a layer, by the type of the language model

    def covers(self, format: str, kind: str, form: str, family: str) -> bool:
        return all(map(among, (format, kind, form, family), (self.formats, self.kinds, self.forms, self.families)))


@dataclass(frozen=True)
class Limit:
    """Reads as a sentence: the engine, the outcome, `what`, and the remedy. It holds where all its conditions do."""

    outcome: Literal["refuses", "misreads", "may not load", "note"]  # a note objects to nothing, and has its own verb
    what: str
    remedy: str
    source: str  # the file of the engine that says so
    formats: str = "*"
    families: str = "*"
    kinds: str = "*"  # these three are of one layer
    forms: str = "*"
    layer: Callable[[KernelCall], object] = bool
    whole: Callable[[CheckpointView], object] = bool

    def applies(self, written: CheckpointView) -> bool:
        if not (among(written.format, self.formats) and among(written.model.text_type, self.families)):
            return False
        calls = (call for call in written.calls if among(call.kind, self.kinds))
        has_layer = any(among(form_of(call.encoding), self.forms) and self.layer(call) for call in calls)
        return bool((has_layer or (self.kinds, self.forms, self.layer) == ("*", "*", bool)) and self.whole(written))


@dataclass(frozen=True)
class Engine:
    name: str  # the value of the key `engine`
    title: str
    known: Sequence[Known]
    limits: Sequence[Limit]
    command: Callable[[CheckpointView], str]  # with DIR for the folder

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.known for name in each.formats.split()))

    def knows(self, format: str, kind: str, form: str, family: str) -> bool:
        return any(each.covers(format, kind, form, family) for each in self.known)

    def limits_on(self, written: CheckpointView, *outcomes: str) -> list[Limit]:
        """Those with one of the outcomes. Whatever its lists lack is a limit too."""
        if written.format not in self.formats:
            found = [Limit("refuses", f"export={written.format}", f"Use export={self.formats[0]}.", "")]
        else:
            found = [limit for limit in self.limits if limit.applies(written)]
            found += [Limit("may not load", what, "", "") for what in self._unknown(written)]
        return [limit for limit in found if limit.outcome in outcomes]

    def _unknown(self, written: CheckpointView) -> Iterator[str]:
        model, kv = written.model, KV.get(written.store)
        parts = {f"a {model.model_type}": ("model", "", model.model_type)}
        for call in written.calls:
            layers = {"linear": "layers", "head": "head", "embedding": "embedding", "transposed": "layers"}
            what = f"this family's {layers.get(call.kind, 'experts')} as {call.encoding}"
            parts[what] = call.kind, form_of(call.encoding), model.text_type
        parts |= {f"this family's {kv.grid} KV scales": ("kv", str(kv.grid), model.text_type)} if kv else {}
        yield from (what for what, part in parts.items() if not self.knows(written.format, *part))
        if added := [name for name in unknown_tensors(written.store) if name in written.tensors]:
            yield f"a checkpoint with {added[0]}, which is no part of the model"


def gpt_oss_as_published(evidence: Literal["run", "source"]) -> tuple[Known, Known]:
    model = Known(evidence, "mxfp4", "model", "*", "gpt_oss")
    return model, Known(evidence, "mxfp4", "unstacked", "mxfp4/*", "gpt_oss")


def flags(**values: object) -> str:
    """Command-line flags, each after a space. True is a switch, and False and None are left out."""
    given = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    return "".join(f" {flag}" if value is True else f" {flag} {value}" for flag, value in given.items())


def above_one(size: int) -> int | None:
    return size if size > 1 else None
