"""One side of a comparison: a recipe as it is or was, or a finished output."""

from __future__ import annotations

import ntpath
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError, listed
from pipeline.graph import Job, build, stages_of
from pipeline.manifest import NAME, TENSOR_FILES, Manifest
from pipeline.own_code import stages_code
from pipeline.plan import make_plan
from pipeline.system import split_words
from pipeline.text import any_path
from quantkiln.compose.job import compose
from quantkiln.compose.keys import flattened
from quantkiln.compose.library import SUFFIXES, Library, Tree
from quantkiln.compose.overrides import parse, quoted
from quantkiln.compose.trust import foreign_code


@dataclass
class Side:
    config: dict[str, Any]
    tree: Tree = Tree()
    is_absent: bool = False  # a recipe that is new, or deleted, on the other side; its config is the base recipe's
    files: dict[str, dict[str, Entry]] | None = None  # each file's tensors, if they are known
    checkpoints: dict[str, dict[str, Any]] = field(default_factory=dict)
    manifest: Manifest | None = None
    idle: set[str] = field(default_factory=set)
    code: dict[str, dict[str, str]] = field(
        default_factory=dict
    )  # by stage: the digests of the user's modules
    inputs: dict[Path, str] = field(
        default_factory=dict
    )  # the files that it reads, each with its stage
    recorded: dict[Path, str] = field(default_factory=dict)  # their digests, for an output
    is_guessed: bool = False  # a budget has yet to choose its tensors
    refusal: str | None = None
    remark: str | None = None


def side(text: str, shared: Sequence[str], trusted: bool) -> Side:
    path = Path(text).expanduser()
    if (path / NAME).is_file() or (path.is_dir() and text not in Library().recipe_names()):
        return _output(path)
    first, *rest = [text] if path.is_file() else split_words(text) or [text]
    tree = Tree()
    if "=" not in first or Path(first).is_file():
        revision, colon, file = first.partition(":")
        if colon and not Path(first).exists():
            tree, first = _at_revision(revision, file)
        is_file = Path(first).suffix.lower() in SUFFIXES and (
            tree.revision or first[: -len(Path(first).suffix)] not in Library().recipe_names()
        )
        if is_file and not tree.listing(Path(first).expanduser()):
            return Side(
                compose(parse(["recipe=base"]), Library(tree, trusted)).job.config, is_absent=True
            )
        first = f"recipe={quoted(first)}"
    composed = compose(parse([first, *shared, *rest]), Library(tree, trusted))
    found = Side(composed.job.config | ({"sweep": composed.sweep} if composed.sweep else {}), tree)
    found.code = stages_code(
        found.config, Path() if composed.recipe.built_in else composed.recipe.path.parent, tree
    )
    if (foreign := foreign_code(found.config)) and not trusted:
        found.remark = f"Not planned, as that would run {listed(foreign, 'and')}. If you trust that code, add --trust."
    else:
        _plan(found, composed.job)
    found.inputs |= _named_texts(found.config, tree)
    return found


def _output(folder: Path) -> Side:
    from stages.formats.checkpoint import tensors_in
    from stages.models.manifests import read_manifest

    manifest = read_manifest(folder)
    records = {_short(each.path, manifest.working_dir): each for each in manifest.inputs}
    return Side(
        manifest.config,
        files={
            name: tensors_in(folder / name)
            for name in manifest.files
            if name.endswith(TENSOR_FILES)
        },
        checkpoints=manifest.checkpoints,
        manifest=manifest,
        code=manifest.notes.get("code", {}),
        inputs={path: record.stage for path, record in records.items()},
        recorded={path: record.digest for path, record in records.items()},
    )


def _short(path: object, start: object) -> Path:
    """So that a file is the same one in two checkouts, which may be on different systems."""
    folder = any_path(start)
    whole = any_path(ntpath.normpath(folder / str(path)))
    return Path((whole.relative_to(folder) if whole.is_relative_to(folder) else whole).as_posix())


def _named_texts(config: dict[str, Any], tree: Tree) -> dict[Path, str]:
    """Known also without a plan, and where a revision has other files in a folder."""
    found: dict[Path, str] = {}
    for stage, spec in stages_of(config).items():
        for key, value in flattened(spec).items():
            for name in (
                (value if isinstance(value, list) else [value])
                if key in ("data.path", "options.path")
                else ()
            ):
                if isinstance(name, str) and (
                    (path := Path(name).expanduser()).is_file() or tree.revision
                ):
                    found |= {_short(file, Path.cwd()): stage for file in tree.listing(path)}
    return found


def _at_revision(revision: str, file: str) -> tuple[Tree, str]:
    """As in git, a path starts at the repository's root unless it starts with a dot."""
    if not revision or revision.startswith("-"):
        raise UserError(
            f"{revision!r} is no git revision. Write a side as REV:path, such as HEAD~1:recipes/mine.yaml."
        )
    tree, is_as_typed = Tree(revision), file.startswith(("./", "../")) or not Path(file).suffix
    return tree, file if is_as_typed else os.path.normpath(tree.root() / file)


def _plan(found: Side, job: Job) -> None:
    try:
        if flattened(job.config).get("model.path") is None:
            build(job)  # for its refusals
            found.remark = "Add model.path=... to see what follows for the tensors."
        else:
            session = (plan := make_plan(job)).session
            found.idle = {ctx.node.name for ctx in plan.contexts if ctx.is_idle}
            found.files = {
                name: file.tensors for name, file in session.outputs.tensor_files.items()
            }
            found.is_guessed = bool(session.report.guesses)
            found.checkpoints = session.report.checkpoints
            files = (path for path in session.inputs.declared if path.is_file())
            found.inputs = {
                _short(path, Path.cwd()): session.inputs.declared[path].stage for path in files
            }
    except UserError as error:
        found.refusal = str(error)
