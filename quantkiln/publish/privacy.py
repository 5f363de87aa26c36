"""A manifest and a config as the public may read them. A run marks its paths, and here each gives way to its name."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from pipeline.manifest import PUBLIC, Manifest
from pipeline.recipe_file import with_keys
from pipeline.text import any_path, place, user_names
from stages.models.manifests import recorded
from stages.sources.hub import hub_model, public_name

# In a model's configs: keys that name a file, and keys whose text only looks like a path.
_PLACE_KEY = re.compile(r"(.*_)?(path|dir|file)")
_TEXT_KEY = re.compile(r"id2label|added_tokens_decoder|prompts|.*tokens?")

# Their names come from inside the user's data. One may have no ending.
_PICTURE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)$|[/\\][^./\\]+$", re.IGNORECASE)


class Privacy:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._start = manifest, any_path(manifest.working_dir)

    def manifest(self, left_out: Collection[str]) -> Manifest:
        """`left_out` are the output's files that are not published."""
        old, texts = self._manifest, self._manifest.notes[PUBLIC]
        config = self.config(old.config)
        hidden = {
            old.files[name].digest for name in left_out
        }  # their digests stay, so that replay knows them
        names = {
            each.path: "left out" if each.digest in hidden else place(each.path).public
            for each in old.inputs
        }
        names |= {
            each.path: "picture"
            for each in old.inputs
            if each.stage != "load" and _PICTURE.search(each.path)
        }
        notes = {key: note for key, note in old.notes.items() if key not in texts["unpublished"]}
        facts = old.checkpoints["."]
        return replace(
            old,
            config=with_keys(config, {"model.revision": self.revision})
            if self.revision
            else config,
            inputs=[
                replace(each, path=f"<{each.stage}>/{names[each.path]}") for each in old.inputs
            ],
            checkpoints={".": facts | {"provenance": asdict(recorded(facts).for_the_public())}},
            working_dir=".",
            recipe_dir=None,
            commands=texts["commands"],
            warnings=texts["warnings"],
            notes=notes | {PUBLIC: texts | {"places": [], "unpublished": []}},
            metrics=_with_kinds_renamed(old.metrics),
        )

    @cached_property
    def revision(self) -> str | None:
        """Of the model, if that was read from the Hub's cache."""
        loaded = (
            hub_model(record.path) for record in self._manifest.inputs if record.stage == "load"
        )
        hub, model = next(loaded, None), self.config(self._manifest.config.get("model") or {})
        return hub[1] if hub and model.get("path") == hub[0] and "revision" in model else None

    def config(self, value: Any) -> Any:
        """Of a job, or any part of it. A user's stage may take a path as plain text, and declare what it reads."""
        if isinstance(value, dict):
            return {key: self.config(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.config, value))
        if not isinstance(value, str) or value in self._hub_ids:
            return value
        is_place = (
            value in self._manifest.notes[PUBLIC]["places"]
            or _is_rooted(value)
            or self._was_read(value)
        )
        return public_name(value) if is_place else value

    def finds_place_in(self, content: bytes) -> bool:
        """For files that others wrote, whose paths nobody has marked.

        It finds the run's own folders, and any that goes through one of the user's name. The end of a URL is none.
        """
        folders = {self._start, *(any_path(record.path).parent for record in self._manifest.inputs)}
        known = [re.escape(folder.as_posix()) for folder in folders if folder.root and folder.name]
        places = "|".join([*known, *(rf"(/[\w.-]+)*/{re.escape(name)}" for name in user_names())])
        with_slashes = re.sub(rb"\\+", b"/", content)  # JSON doubles Windows' backslashes
        place_in = re.compile(rf"(?<![\w./-])(?<!\w:/)({places})/".encode())
        return bool(place_in.search(content) or place_in.search(with_slashes))

    @cached_property
    def _hub_ids(self) -> set[str]:
        return {found[0] for record in self._manifest.inputs if (found := hub_model(record.path))}

    def _was_read(self, value: str) -> bool:
        path = self._start / value
        return _has_slash(value) and any(
            any_path(each.path).is_relative_to(path) for each in self._manifest.inputs
        )


def model_config(value: Any, key: str = "") -> Any:
    """A model's own config, with the last name of each path that it has as a value."""
    if _TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        return {name: model_config(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [model_config(item, key) for item in value]
    is_place = (
        isinstance(value, str)
        and _has_slash(value)
        and (_is_rooted(value) or _PLACE_KEY.fullmatch(key))
    )
    return public_name(value) if is_place else value


def _has_slash(value: str) -> bool:
    return "/" in value or "\\" in value


def _is_rooted(value: str) -> bool:
    on_posix = r"(~|\.\.?|/[\w.][^/\n]*)(/[^/\n]+)+/?"
    first_folder = (
        r"[A-Za-z]:|~|\.\.?|\\\\[\w.$?-]+|\\Users"  # a drive, a relative start, or a host
    )
    on_windows = rf"({first_folder})([/\\]+[^/\\\n]+)+[/\\]?"
    return bool(re.fullmatch(f"{on_posix}|{on_windows}", value))


def _with_kinds_renamed(metrics: dict[str, Any]) -> dict[str, Any]:
    """A kind has the name of its file."""
    if "kl" not in metrics:
        return {stage: _with_kinds_renamed(each) for stage, each in metrics.items()}
    return metrics | {
        "kinds": {place(kind).public: figures for kind, figures in metrics["kinds"].items()}
    }
