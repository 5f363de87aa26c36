"""What differs between two recipes or outputs, and what follows from it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError, listed
from pipeline.graph import Job, build, needs_of, stages_of, targets_of
from pipeline.lazy import torch
from pipeline.manifest import NAME, TENSOR_FILES, Manifest
from pipeline.plan import make_plan
from quantkiln.compose.job import compose
from quantkiln.compose.keys import flattened, settings_of
from quantkiln.compose.library import Library, Tree
from quantkiln.compose.overrides import parse, quoted
from quantkiln.compose.trust import foreign_code


@dataclass
class Side:
    config: dict[str, Any]
    files: dict[str, dict[str, Entry]] | None = None  # each file's tensors, if they are known
    manifest: Manifest | None = None
    idle: set[str] = field(default_factory=set)
    code: dict[str, bytes] = field(default_factory=dict)  # the files of the user's own classes, by target
    refusal: str | None = None
    remark: str | None = None


def side(text: str, shared: Sequence[str], trusted: bool) -> Side:
    path = Path(text).expanduser()
    if (path / NAME).is_file() or (path.is_dir() and text not in Library().recipe_names()):
        from stages.sources.weights import open_weights

        manifest = Manifest.read(path)
        return Side(
            manifest.config,
            {name: open_weights(path / name) for name in manifest.files if name.endswith(TENSOR_FILES)},
            manifest,
        )
    first, *rest = [text] if path.is_file() else shlex.split(text) or [text]
    tree = Tree()
    if "=" not in first or Path(first).is_file():
        revision, colon, file = first.partition(":")
        if colon and not Path(first).exists():
            tree, first = _at_revision(revision, file)
        first = f"recipe={quoted(first)}"
    composed = compose(parse([first, *shared, *rest]), Library(tree, trusted))
    found = Side(composed.job.config | ({"sweep": composed.sweep} if composed.sweep else {}))
    foreign = foreign_code(found.config)
    folder = Path() if composed.recipe.built_in else composed.recipe.path.parent
    for target in foreign:
        with suppress(OSError, UserError):  # it may be an installed package's
            found.code[target] = tree.read(folder / f"{target.rpartition('.')[0].replace('.', '/').lstrip('/')}.py")
    if foreign and not trusted:
        found.remark = f"Not planned, as that would run {listed(foreign, 'and')}. If you trust that code, add --trust."
    else:
        _plan(found, composed.job)
    return found


def _at_revision(revision: str, file: str) -> tuple[Tree, str]:
    """As in git, a path starts at the repository's root unless it starts with a dot."""
    if not revision or revision.startswith("-"):
        raise UserError(f"{revision!r} is no git revision. Write a side as REV:path, such as HEAD~1:recipes/mine.yaml.")
    tree = Tree(revision)
    return tree, file if file.startswith(("./", "../")) or not Path(file).suffix else os.path.normpath(
        tree.root() / file
    )


def _plan(found: Side, job: Job) -> None:
    try:
        found.idle = {node.name for node in build(job)[1] if node.idle}
        if flattened(job.config).get("model.path") is None:
            found.remark = "Add model.path=... to see what follows for the tensors."
        else:
            found.files = {name: file.tensors for name, file in make_plan(job).session.outputs.tensor_files.items()}
    except UserError as error:
        found.refusal = str(error)


def changes(old: Side, new: Side) -> dict[str, Any]:
    keys = _pairs(settings_of(old.config), settings_of(new.config))
    keys.pop("output", None)  # where a result lies is no part of it
    stages = {
        name: "changed" if len(pair) == 2 else "added" if "new" in pair else "removed"
        for name, pair in _pairs(stages_of(old.config), stages_of(new.config)).items()
    }
    edited = {target for target, pair in _pairs(old.code, new.code).items() if len(pair) == 2}
    stages |= {name: "code changed" for name, spec in stages_of(new.config).items() if edited & {*targets_of(spec)}}
    result: dict[str, Any] = {"keys": keys, "stages": stages, "rerun": _rerun(new, stages, "seed" in keys)}
    result |= {"bytes": {}, "tensors": {}, "values": [], "metrics": {}}
    if old.files is not None and new.files is not None:
        result["bytes"] = _pairs(
            *({name: sum(e.nbytes for e in each.values()) for name, each in s.items()} for s in (old.files, new.files))
        )
        result["tensors"] = _pairs(
            *({name: entry.describe() for name, entry in _by_name(files).items()} for files in (old.files, new.files))
        )
        if old.manifest and new.manifest:
            result["values"] = _other_values(old.files, new.files)
            result["metrics"] = _pairs(*(_numbers(manifest.metrics) for manifest in (old.manifest, new.manifest)))
    result["refused"] = {which: each.refusal for which, each in (("old", old), ("new", new)) if each.refusal}
    result["remarks"] = list(dict.fromkeys(each.remark for each in (old, new) if each.remark))
    result["different"] = any(result[part] for part in ("keys", "stages", "bytes", "tensors", "values", "metrics"))
    if old.manifest and new.manifest:
        small = [name for name in _pairs(old.manifest.files, new.manifest.files) if not name.endswith(TENSOR_FILES)]
        if small:
            result["remarks"].append(f"These files differ too: {listed(small, 'and')}.")
        if len({each.metrics["text"] for each in (old.manifest, new.manifest) if "text" in each.metrics}) > 1:
            result["remarks"].append("The metrics were taken on different text, and cannot be ranked.")
        result["different"] |= bool(small)
    return result


def _pairs(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    pairs = {
        key: {which: each[key] for which, each in (("old", old), ("new", new)) if key in each} for key in {**old, **new}
    }
    return {key: pair for key, pair in pairs.items() if len(pair) == 1 or pair["old"] != pair["new"]}


def _rerun(new: Side, changed: Mapping[str, str], everything: bool) -> list[str]:
    specs = stages_of(new.config)
    stale = {name for name in specs if everything or name in changed}
    while more := {name for name, spec in specs.items() if name not in stale and stale.intersection(needs_of(spec))}:
        stale |= more
    return [name for name in specs if name in stale - new.idle]


def _by_name(files: Mapping[str, Mapping[str, Entry]]) -> dict[str, Entry]:
    """The first file that has a name stands for all: ranks are alike."""
    return {name: entry for tensors in reversed(list(files.values())) for name, entry in tensors.items()}


def _other_values(old: Mapping[str, Mapping[str, Entry]], new: Mapping[str, Mapping[str, Entry]]) -> list[str]:
    def raw(entry: Entry) -> torch.Tensor:
        return entry.read().flatten().view(torch.uint8)

    anywhere, differing = _by_name(old), dict[str, None]()
    for file, tensors in new.items():
        for name, entry in tensors.items():
            before = old.get(file, {}).get(name) or anywhere.get(name)
            if before and before.describe() == entry.describe() and not torch.equal(raw(before), raw(entry)):
                differing[name] = None
    return list(differing)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in flattened(metrics).items() if isinstance(value, float)}
