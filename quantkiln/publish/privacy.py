"""Takes local paths, and the user's name with them, out of what is to be published."""

from __future__ import annotations

import getpass
import re
import shlex
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.manifest import Manifest
from pipeline.recipe_file import with_keys
from stages.sources.hub import hub_model

_PLACE_KEY = re.compile(r"(^|_)(path|dir|file|reference|adapter|output|imatrix|like)$")
_ABSOLUTE = re.compile(r"""(?<![^\s='"(\[])~?/[^\s'"]*[^\s'".,:]""")


class Privacy:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._start = manifest, Path(manifest.working_dir)

    def manifest(self, left_out: Collection[str]) -> Manifest:
        old, config = self._manifest, self.scrubbed(self._manifest.config)
        config = with_keys(config, {"model.revision": self.revision}) if self.revision else config
        output = re.escape(shlex.quote(str(Path(str(old.config.get("output"))).expanduser() / old.folder)))
        hidden = {old.files[name].digest for name in left_out}  # their digests stay, so that replay knows them
        names = {each.path: "left out" if each.digest in hidden else self._name(each.path) for each in old.inputs}
        facts, done = old.checkpoints["."], old.checkpoints["."]["provenance"]
        adapters = [self.scrubbed(each, "adapter") for each in done["adapters"]]
        return replace(
            old,
            config=config,
            inputs=[replace(each, path=f"<{each.stage}>/{names[each.path]}") for each in old.inputs],
            checkpoints={".": facts | {"provenance": done | {"adapters": adapters, "linked": []}}},
            working_dir=".",
            recipe_dir=None,
            commands=[self._sentence(_from_within(each, output)) for each in old.commands],
            warnings=[without_user(self._sentence(each)) for each in old.warnings],  # which may name a kind of text
            notes=self.scrubbed(old.notes),
            metrics=self._with_kinds_renamed(old.metrics),
        )

    @cached_property
    def revision(self) -> str | None:
        """Of the model, if that was read from the Hub's cache."""
        loaded = (hub_model(record.path) for record in self._manifest.inputs if record.stage == "load")
        hub, model = next(loaded, None), self.scrubbed(self._manifest.config.get("model") or {})
        return hub[1] if hub and model.get("path") == hub[0] and "revision" in model else None

    def scrubbed(self, value: Any, key: str = "") -> Any:
        """A local place becomes its last name, or the Hub id that it stands for."""
        if key in ("id2label", "added_tokens_decoder", "prompts") or key.endswith(
            ("token", "tokens")
        ):  # text that only looks like a place
            return value
        if isinstance(value, dict):
            return {name: self.scrubbed(item, str(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self.scrubbed(item, key) for item in value]
        if not isinstance(value, str) or not self._is_place(value, key):
            return value
        hub = hub_model(value)
        return hub[0] if hub and value.rstrip("/").endswith(hub[1]) else self._name(value)

    def finds_place_in(self, content: bytes) -> bool:
        """One of the run's own, or any that goes through a folder of the user's name. The end of a URL is none."""
        places = "|".join([*map(re.escape, self._places), rf"(/[\w.-]+)*/{re.escape(getpass.getuser())}"])
        return bool(re.search(rf"(?<![\w./:-])({places})/".encode(), content))

    def _with_kinds_renamed(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """A kind has the name of its file."""
        if "kl" not in metrics:
            return {stage: self._with_kinds_renamed(each) for stage, each in metrics.items()}
        return metrics | {"kinds": {self._name(kind): figures for kind, figures in metrics["kinds"].items()}}

    def _is_place(self, value: str, key: str) -> bool:
        if _PLACE_KEY.search(key):
            return value.startswith(("/", "~", "./", "../")) or key in ("output", "dir") or self._was_read(value)
        return bool(re.fullmatch(r"~?(/[\w.][^/\n]*){2,}/?", value))

    @cached_property
    def _places(self) -> list[str]:
        """The longest first."""
        folders = {Path.home(), self._start, *(Path(record.path).parent for record in self._manifest.inputs)}
        return sorted((str(each) for each in folders if each.is_absolute() and each.name), key=len, reverse=True)

    def _was_read(self, value: str) -> bool:
        first = self._start / re.split(r"[/*?\[]", value)[0]
        return first != self._start and any(Path(record.path).is_relative_to(first) for record in self._manifest.inputs)

    def _name(self, path: str) -> str:
        return without_user(Path(path).name or "folder")

    def _sentence(self, text: str) -> str:
        for place in self._places:  # which may hold spaces
            text = text.replace(place, f"/{self._name(place)}")
        return _ABSOLUTE.sub(lambda found: self._name(found[0]), text)


def _from_within(command: str, folder: str) -> str:
    """`folder` is a pattern. A later word may happen to equal it, and is a path only if a file's name follows."""
    return re.sub(rf"(?<= ){folder}(?=/)", ".", re.sub(rf"(?<= ){folder}(?=[/ ]|$)", ".", command, count=1))


def without_user(text: str) -> str:
    users = "|".join(re.escape(name) for name in (getpass.getuser(), Path.home().name) if name)
    return re.sub(rf"(?i)(?<![a-z])({users})(?![a-z])", "user", text)
