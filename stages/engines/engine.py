"""An engine as data: what it is known to load, and what it is known not to.

Of all else, nothing is known. Formats, kinds, forms and families are given as globs, separated by
spaces. A *kind* is a sort of layer, such as "head". A *form* is an encoding in three words, such as
"int4/group/float". A *family* is a model_type. names.py has the words.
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

Evidence = Literal["run", "source"]
"""A test has had the engine load a tiny checkpoint, or its loader's source was read."""

# What a message calls each kind of layer. All other kinds are experts.
_NOUNS = {"linear": "layers", "transposed": "layers", "head": "head", "embedding": "embedding"}


def among(name: str, globs: str) -> bool:
    """Whether one of the globs, which spaces separate, matches the name."""
    return any(fnmatchcase(name, glob) for glob in globs.split())


@dataclass(frozen=True)
class Known:
    """Layers that an engine is known to load.

    Beside the kinds of layer, "model" is a family in floats, "kv" its KV scales, and "drafter" its
    MTP.
    """

    evidence: Evidence
    formats: str
    kinds: str
    forms: str = "*"
    families: str = "*"  # for a layer, by the type of the language model

    def covers(self, format: str, kind: str, form: str, family: str) -> bool:
        return (
            among(format, self.formats)
            and among(kind, self.kinds)
            and among(form, self.forms)
            and among(family, self.families)
        )


Outcome = Literal["refuses", "misreads", "may not load", "departs", "note"]
"""What becomes of a checkpoint in an engine.

An engine *misreads* files that another export would spare it. It *departs* from a model whoever
has converted it.
"""


@dataclass(frozen=True)
class Limit:
    """Something that an engine does differently. It holds where all its conditions do.

    It reads as a sentence: the engine, the outcome, `what`, and the remedy. For "departs" and
    "note", `what` has a verb of its own. In the texts, {} stands for the value that `whole` finds.
    """

    outcome: Outcome
    what: str
    remedy: str = ""
    source: str = ""  # the file of the engine that says so
    formats: str = "*"
    families: str = "*"
    # One and the same quantized layer must meet these three.
    kinds: str = "*"
    forms: str = "*"
    layer: Callable[[KernelCall], object] = bool  # by default, true of any layer
    # A test of the checkpoint as a whole. The limit holds if it gives any true value.
    whole: Callable[[CheckpointView], object] = bool
    fixed_in: str | None = None  # the first version for which it no longer holds
    flags: str = ""  # what every command to serve the files must have
    variable: str = ""  # what its environment must have, as NAME=VALUE

    def found_in(self, written: CheckpointView) -> Limit | None:
        """The limit with its texts filled in, or None if it does not hold for the checkpoint."""
        if not among(written.format, self.formats):
            return None
        if not among(written.model.text_type, self.families):
            return None
        if not self._has_layer(written):
            return None
        value = self.whole(written)
        if not value:
            return None
        return replace(
            self,
            what=self.what.format(value),
            remedy=self.remedy.format(value),
            flags=self.flags.format(value),
        )

    def _has_layer(self, written: CheckpointView) -> bool:
        """Whether some layer meets the conditions on layers, if there are any."""
        if self.kinds == "*" and self.forms == "*" and self.layer is bool:
            return True
        for call in written.calls:
            is_named = among(call.kind, self.kinds) and among(form_of(call.encoding), self.forms)
            if is_named and self.layer(call):
                return True
        return False


@dataclass(frozen=True)
class Engine:
    """What is known of one engine, and the command that serves a checkpoint with it."""

    name: str  # the value of the key `engine`
    title: str
    versions: str  # those that its lists speak of
    known: Sequence[Known]
    limits: Sequence[Limit]
    command: Callable[[CheckpointView], str]  # with DIR for the folder
    has_converter: bool = False  # if so, it loads any file that its own converter has laid out
    # From a family and its sliding window, the tokens that the KV cache holds in a layer with that
    # window. None if it holds the whole context there too.
    held_for_window: Callable[[str, int], int | None] = lambda family, window: window

    @property
    def formats(self) -> list[str]:
        """The formats that it reads, in the order of `known`."""
        names = []
        for known in self.known:
            names += known.formats.split()
        return list(dict.fromkeys(names))

    def knows(self, format: str, kind: str, form: str, family: str) -> bool:
        return any(known.covers(format, kind, form, family) for known in self.known)

    def limits_on(self, written: CheckpointView) -> list[Limit]:
        """The limits that hold for a checkpoint. Whatever the lists lack is a limit too."""
        if written.format not in self.formats:
            remedy = f"Use export={self.formats[0]}."
            return [Limit("refuses", f"export={written.format}", remedy)]
        limits = []
        for limit in self.limits:
            if holding := limit.found_in(written):
                limits.append(holding)
        for what in self._unknown(written):
            limits.append(Limit("may not load", what))
        return limits

    def settings_among(self, flags: str, variables: str) -> tuple[list[str], dict[str, str]]:
        """Those of a verdict's flags and variables that the engine's notes call for.

        They come from a manifest, which anyone may have written, and are used to start the engine.
        So all others are dropped.
        """
        words: list[str] = []
        environment = {}
        for limit in of_outcome(self.limits, "note"):
            # The limit's flags, with any number in the place of {}.
            pattern = re.escape(limit.flags).replace(r"\{\}", r"[\d.]+")
            match = re.search(pattern, flags)
            if limit.flags and match:
                words += match[0].split()
            if limit.variable in variables.split():
                name, _, value = limit.variable.partition("=")
                environment[name] = value
        return words, environment

    def _unknown(self, written: CheckpointView) -> Iterator[str]:
        """Names the parts of a checkpoint that the engine is not known to load."""
        if written.is_converted and self.has_converter:
            return
        for what, (kind, form, family) in _parts_of(written).items():
            if not self.knows(written.format, kind, form, family):
                yield what
        added = [name for name in unknown_tensors(written.store) if name in written.tensors]
        if added:
            yield f"a checkpoint with {added[0]}, which is no part of the model"


def _parts_of(written: CheckpointView) -> dict[str, tuple[str, str, str]]:
    """All that an engine must load, by its name in a message: its kind, form and family."""
    model = written.model
    family = written.family or model.model_type
    parts = {f"a {family}": ("model", "", family)}
    if model.sees_later_tokens:
        parts["a model whose tokens see the later ones"] = ("bidirectional", "", model.text_type)
    for call in written.calls:
        what = f"this family's {_NOUNS.get(call.kind, 'experts')} as {call.encoding}"
        parts[what] = (call.kind, form_of(call.encoding), model.text_type)
    if kv := KV.get(written.store):
        parts[f"this family's {kv.grid} KV scales"] = ("kv", str(kv.grid), model.text_type)
    return parts


def of_outcome(limits: Iterable[Limit], *outcomes: Outcome) -> list[Limit]:
    return [limit for limit in limits if limit.outcome in outcomes]


def flags_for(limits: Iterable[Limit]) -> str:
    return " ".join(limit.flags for limit in limits if limit.flags)


def gpt_oss_as_published(evidence: Evidence) -> tuple[Known, Known]:
    """The entries of an engine that loads gpt-oss with its experts in MXFP4."""
    model = Known(evidence, "mxfp4", "model", families="gpt_oss")
    experts = Known(evidence, "mxfp4", "unstacked", forms="mxfp4/*", families="gpt_oss")
    return model, experts


def flags(**values: object) -> str:
    """Command-line flags, each after a space. True is a switch, and False and None are left out."""
    text = ""
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            text += f" {flag}"
        elif value:
            text += f" {flag} {value}"
    return text


def above_one(size: int) -> int | None:
    """The size, or None in place of 1, so that `flags` leaves it out."""
    return size if size > 1 else None
