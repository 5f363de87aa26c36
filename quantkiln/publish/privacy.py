"""A manifest and a config as the public may read them.

A run marks its paths, and here each of those gives way to its last name.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from pipeline.manifest import PUBLIC, InputRecord, Manifest
from pipeline.recipe_file import with_keys
from pipeline.text import any_path, place, user_names
from stages.models.manifests import recorded
from stages.sources.hub import hub_model, public_name

# In a model's configs: keys that name a file, and keys whose text only looks like a path.
_PLACE_KEY = re.compile(r"(.*_)?(path|dir|file)")
_TEXT_KEY = re.compile(r"id2label|added_tokens_decoder|prompts|.*tokens?")

# A picture's path. Its name comes from inside the user's data, and may have no ending.
_PICTURE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)$|[/\\][^./\\]+$", re.IGNORECASE)


class Privacy:
    """Takes local paths out of what is published of the run that has this manifest."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._working_dir = any_path(manifest.working_dir)

    def manifest(self, left_out: Collection[str]) -> Manifest:
        """Returns the public manifest. `left_out` are the output's files that are not published."""
        private = self._manifest
        public_forms = private.notes[PUBLIC]
        config = self.config(private.config)
        if self.revision:
            config = with_keys(config, {"model.revision": self.revision})
        inputs = self._public_inputs(left_out)

        unpublished = public_forms["unpublished"]
        notes = {key: note for key, note in private.notes.items() if key not in unpublished}
        notes[PUBLIC] = public_forms | {"places": [], "unpublished": []}
        facts = private.checkpoints["."]
        provenance = asdict(recorded(facts).for_the_public())
        return replace(
            private,
            config=config,
            inputs=inputs,
            checkpoints={".": facts | {"provenance": provenance}},
            working_dir=".",
            recipe_dir=None,
            commands=public_forms["commands"],
            warnings=public_forms["warnings"],
            notes=notes,
            metrics=_with_kinds_renamed(private.metrics),
        )

    def _public_inputs(self, left_out: Collection[str]) -> list[InputRecord]:
        """Gives each input a path like <stage>/name. Digests stay, so that replay knows them."""
        inputs = self._manifest.inputs
        hidden_digests = {self._manifest.files[name].digest for name in left_out}
        names = {}  # by path
        for record in inputs:
            is_hidden = record.digest in hidden_digests
            names[record.path] = "left out" if is_hidden else place(record.path).public
        for record in inputs:
            if record.stage != "load" and _PICTURE.search(record.path):
                names[record.path] = "picture"
        return [replace(record, path=f"<{record.stage}>/{names[record.path]}") for record in inputs]

    @cached_property
    def revision(self) -> str | None:
        """The model's revision, if the model was read from the Hub's cache."""
        loaded = [record for record in self._manifest.inputs if record.stage == "load"]
        in_cache = hub_model(loaded[0].path) if loaded else None
        model = self.config(self._manifest.config.get("model") or {})
        if not in_cache:
            return None
        hub_id, revision = in_cache
        if model.get("path") == hub_id and "revision" in model:
            return revision
        return None

    def config(self, value: Any) -> Any:
        """Returns a job's config, or any part of it, with each path replaced by its name.

        A user's stage may take a path as plain text, and declare what it reads.
        """
        if isinstance(value, dict):
            return {key: self.config(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.config, value))
        if not isinstance(value, str) or value in self._hub_ids:
            return value
        is_marked = value in self._manifest.notes[PUBLIC]["places"]
        if is_marked or _is_rooted(value) or self._was_read(value):
            return public_name(value)
        return value

    def finds_place_in(self, content: bytes) -> bool:
        """Searches for a local path in a file that others wrote, where nobody has marked any.

        It finds the run's own folders, and any path through a folder with the user's name.
        """
        folders = {any_path(record.path).parent for record in self._manifest.inputs}
        folders.add(self._working_dir)
        patterns = []
        for folder in folders:
            if folder.root and folder.name:
                patterns.append(re.escape(folder.as_posix()))
        for name in user_names():
            patterns.append(rf"(/[\w.-]+)*/{re.escape(name)}")
        not_within_a_url = r"(?<![\w./-])(?<!\w:/)"
        local_path = re.compile(f"{not_within_a_url}({'|'.join(patterns)})/".encode())
        with_slashes = re.sub(rb"\\+", b"/", content)  # JSON doubles Windows' backslashes
        return bool(local_path.search(content) or local_path.search(with_slashes))

    @cached_property
    def _hub_ids(self) -> set[str]:
        hub_ids = set()
        for record in self._manifest.inputs:
            if in_cache := hub_model(record.path):
                hub_ids.add(in_cache[0])
        return hub_ids

    def _was_read(self, value: str) -> bool:
        """Says whether the text is the path of an input, or of a folder that holds one."""
        if not _has_slash(value):
            return False
        path = self._working_dir / value
        return any(any_path(record.path).is_relative_to(path) for record in self._manifest.inputs)


def model_config(value: Any, key: str = "") -> Any:
    """Returns a model's own config, with each path among its values cut to its last name."""
    if _TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        return {name: model_config(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [model_config(item, key) for item in value]
    if not isinstance(value, str) or not _has_slash(value):
        return value
    is_place = _is_rooted(value) or _PLACE_KEY.fullmatch(key)
    return public_name(value) if is_place else value


def _has_slash(value: str) -> bool:
    return "/" in value or "\\" in value


def _is_rooted(value: str) -> bool:
    """Says whether the text is a path by its very form, such as /a/b, ~/a, ./a or C:/a."""
    on_posix = r"(~|\.\.?|/[\w.][^/\n]*)(/[^/\n]+)+/?"
    # A drive, a relative start, or a host.
    first_folder = r"[A-Za-z]:|~|\.\.?|\\\\[\w.$?-]+|\\Users"
    on_windows = rf"({first_folder})([/\\]+[^/\\\n]+)+[/\\]?"
    return bool(re.fullmatch(f"{on_posix}|{on_windows}", value))


def _with_kinds_renamed(metrics: dict[str, Any]) -> dict[str, Any]:
    """Gives each kind of text its public name, as a kind is named for its file."""
    if "kl" not in metrics:  # several evaluate stages have their metrics under their names
        return {stage: _with_kinds_renamed(inner) for stage, inner in metrics.items()}
    kinds = {place(kind).public: figures for kind, figures in metrics["kinds"].items()}
    return metrics | {"kinds": kinds}
