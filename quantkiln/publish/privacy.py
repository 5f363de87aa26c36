"""Takes local paths, and the user's name with them, out of what is to be published."""

from __future__ import annotations

import getpass
import re
import shlex
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.manifest import Manifest
from pipeline.recipe_file import with_keys

_IN_HUB_CACHE = re.compile(r"/models--([\w.-]+)/snapshots/(\w+)")
_PLACE_KEY = re.compile(r"(^|_)(path|dir|file|reference|adapter|output)$")
_ABSOLUTE = re.compile(r"""(?<![^\s='"(\[])~?/[^\s'"]*[^\s'".,:]""")


def hub_model(path: str) -> tuple[str, str] | None:
    """The id and the revision of a file or folder in the Hub's cache."""
    found = _IN_HUB_CACHE.search(path)
    return (found[1].replace("--", "/"), found[2]) if found else None


class Privacy:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._start = manifest, Path(manifest.working_dir)

    def manifest(self) -> Manifest:
        old, config = self._manifest, self.scrubbed(self._manifest.config)
        loaded = (hub_model(record.path) for record in old.inputs if record.stage == "load")
        model = config.get("model") or {}
        if (hub := next(loaded, None)) and model.get("path") == hub[0] and "revision" in model:
            config = with_keys(config, {"model.revision": hub[1]})
        output = re.escape(shlex.quote(str(Path(str(old.config.get("output"))).expanduser() / old.folder)))
        return replace(
            old,
            config=config,
            inputs=[replace(each, path=f"<{each.stage}>/{self._name(each.path)}") for each in old.inputs],
            working_dir=".",
            recipe_dir=None,
            commands=[
                self._sentence(re.sub(rf"(?<= ){output}(?=[/ ]|$)", ".", each, count=1)) for each in old.commands
            ],
            warnings=list(map(self._sentence, old.warnings)),
            notes=self.scrubbed(old.notes),
        )

    def scrubbed(self, value: Any, key: str = "", by_key_only: bool = False) -> Any:
        """A local place becomes its last name, or the Hub id that it stands for."""
        if isinstance(value, dict):
            return {name: self.scrubbed(item, str(name), by_key_only) for name, item in value.items()}
        if isinstance(value, list):
            return [self.scrubbed(item, key, by_key_only) for item in value]
        if not isinstance(value, str):
            return value
        is_rooted = value.startswith(("/", "~", "./", "../"))
        if not _PLACE_KEY.search(key):
            return self._name(value) if is_rooted and not by_key_only and value.count("/") > 1 else value
        if (hub := hub_model(value)) and value.rstrip("/").endswith(hub[1]):
            return hub[0]
        return self._name(value) if is_rooted or key in ("output", "dir") or self._was_read(value) else value

    def finds_place_in(self, content: bytes) -> bool:
        return any(f"{place}/".encode() in content for place in self._places)

    @cached_property
    def _places(self) -> list[str]:
        """The longest first."""
        folders = {Path.home(), self._start, *(Path(record.path).parent for record in self._manifest.inputs)}
        return sorted((str(each) for each in folders if each.is_absolute() and each.name), key=len, reverse=True)

    def _was_read(self, value: str) -> bool:
        first = self._start / re.split(r"[/*?\[]", value)[0]
        return first != self._start and any(Path(record.path).is_relative_to(first) for record in self._manifest.inputs)

    def _name(self, path: str) -> str:
        users = "|".join(re.escape(name) for name in (getpass.getuser(), Path.home().name) if name)
        return re.sub(rf"(?i)(?<![a-z])({users})(?![a-z])", "user", Path(path).name or "folder")

    def _sentence(self, text: str) -> str:
        for place in self._places:  # which may hold spaces
            text = text.replace(place, f"/{self._name(place)}")
        return _ABSOLUTE.sub(lambda found: self._name(found[0]), text)
