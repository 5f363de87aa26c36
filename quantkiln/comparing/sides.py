"""One side of a comparison: a recipe as it is or was, or a finished output."""

from __future__ import annotations

import ntpath
import os
from collections.abc import Iterator, Sequence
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
    """All that is known of one side. A recipe has what its plan shows, and no manifest."""

    config: dict[str, Any]
    tree: Tree = Tree()
    # The recipe exists only on the other side. The config is then the base recipe's.
    is_absent: bool = False
    files: dict[str, dict[str, Entry]] | None = None  # each file's tensors, if they are known
    checkpoints: dict[str, dict[str, Any]] = field(default_factory=dict)
    manifest: Manifest | None = None
    idle: set[str] = field(default_factory=set)  # the stages that have nothing to do
    # By stage: the digests of the user's modules.
    code: dict[str, dict[str, str]] = field(default_factory=dict)
    inputs: dict[Path, str] = field(default_factory=dict)  # the stage that reads each file
    recorded: dict[Path, str] = field(default_factory=dict)  # those files' digests, for an output
    is_guessed: bool = False  # a budget has yet to choose its tensors
    refusal: str | None = None
    remark: str | None = None


def side(text: str, shared: Sequence[str], trusted: bool) -> Side:
    """Reads an argument of `diff`: an output's folder, or a recipe and perhaps its overrides.

    `shared` are the overrides for both sides. The first of these that fits is taken:

    1. A folder, as an output. One without a manifest gives way to a recipe of the same name.
    2. A recipe's YAML file on disk, even if its name has a space, "=" or ":".
    3. Overrides alone, such as recipe=gguf, if the first word has "=".
    4. REV:path, if the first word has ":" and is no path on disk.
    5. A recipe's name.

    A YAML file that is missing, and is no recipe's name, gives a side that `is_absent`.
    """
    path = Path(text).expanduser()
    if (path / NAME).is_file() or (path.is_dir() and text not in Library().recipe_names()):
        return _output(path)
    words = [text] if path.is_file() else split_words(text)
    first, *rest = words or [text]
    tree = Tree()
    is_bare_recipe = "=" not in first or Path(first).is_file()
    if is_bare_recipe:
        revision, colon, file = first.partition(":")
        if colon and not Path(first).exists():
            tree, first = _at_revision(revision, file)
        if _is_missing_file(first, tree):
            base = compose(parse(["recipe=base"]), Library(tree, trusted))
            return Side(base.job.config, is_absent=True)
        first = f"recipe={quoted(first)}"
    return _recipe([first, *shared, *rest], tree, trusted)


def _is_missing_file(recipe: str, tree: Tree) -> bool:
    """Says whether the text names a YAML file that the tree does not have."""
    path = Path(recipe)
    if path.suffix.lower() not in SUFFIXES:
        return False
    without_suffix = recipe[: -len(path.suffix)]
    if not tree.revision and without_suffix in Library().recipe_names():
        return False
    return not tree.listing(path.expanduser())


def _recipe(words: Sequence[str], tree: Tree, trusted: bool) -> Side:
    """Composes a recipe, and plans it unless that would run code which is not trusted."""
    composed = compose(parse(words), Library(tree, trusted))
    config = dict(composed.job.config)
    if composed.sweep:
        config["sweep"] = composed.sweep
    folder = Path() if composed.recipe.built_in else composed.recipe.path.parent
    side = Side(config, tree, code=stages_code(config, folder, tree))
    foreign = foreign_code(config)
    if foreign and not trusted:
        side.remark = (
            f"Not planned, as that would run {listed(foreign, 'and')}. "
            "If you trust that code, add --trust."
        )
    else:
        _plan(side, composed.job)
    side.inputs |= _named_texts(config, tree)
    return side


def _output(folder: Path) -> Side:
    from stages.formats.checkpoint import tensors_in
    from stages.models.manifests import read_manifest

    manifest = read_manifest(folder)
    records = {_short(record.path, manifest.working_dir): record for record in manifest.inputs}
    weights = [name for name in manifest.files if name.endswith(TENSOR_FILES)]
    return Side(
        manifest.config,
        files={name: tensors_in(folder / name) for name in weights},
        checkpoints=manifest.checkpoints,
        manifest=manifest,
        code=manifest.notes.get("code", {}),
        inputs={path: record.stage for path, record in records.items()},
        recorded={path: record.digest for path, record in records.items()},
    )


def _short(path: object, start: object) -> Path:
    """Makes a path relative to `start`, if it lies within that.

    A file then has the same path in two checkouts, which may be on different systems.
    """
    folder = any_path(start)
    # A pure path keeps its "..". ntpath folds those away without asking the disk, and by Windows'
    # rules on every system, as `any_path` parses.
    normal = any_path(ntpath.normpath(folder / str(path)))
    if normal.is_relative_to(folder):
        normal = normal.relative_to(folder)
    return Path(normal.as_posix())


def _named_texts(config: dict[str, Any], tree: Tree) -> dict[Path, str]:
    """Returns the files of text that the config names, each with the stage that reads it.

    These are known without a plan, and also where a revision has other files in a folder.
    """
    readers = {}
    for stage, spec in stages_of(config).items():
        for path in _text_paths(spec):
            if path.is_file() or tree.revision:
                for file in tree.listing(path):
                    readers[_short(file, Path.cwd())] = stage
    return readers


def _text_paths(spec: Any) -> Iterator[Path]:
    """Yields the texts in a stage's spec: `Calibrate`'s data.path, or `Evaluate`'s options.path."""
    for key, value in flattened(spec).items():
        if key not in ("data.path", "options.path"):
            continue
        names = value if isinstance(value, list) else [value]
        for name in names:
            if isinstance(name, str):
                yield Path(name).expanduser()


def _at_revision(revision: str, file: str) -> tuple[Tree, str]:
    """Returns the revision's tree, and the recipe's name or its path from the working folder.

    As in git, `file` starts at the repository's root unless it starts with a dot.
    """
    if not revision or revision.startswith("-"):
        raise UserError(
            f"{revision!r} is no git revision. "
            "Write a side as REV:path, such as HEAD~1:recipes/mine.yaml."
        )
    tree = Tree(revision)
    if file.startswith(("./", "../")) or not Path(file).suffix:
        return tree, file
    return tree, os.path.normpath(tree.root() / file)


def _plan(side: Side, job: Job) -> None:
    """Adds to the side what the job's plan shows, or why the job is refused."""
    try:
        if flattened(job.config).get("model.path") is None:
            build(job)  # for its refusals
            side.remark = "Add model.path=... to see what follows for the tensors."
            return
        plan = make_plan(job)
        session = plan.session
        side.idle = {ctx.node.name for ctx in plan.contexts if ctx.is_idle}
        side.files = {name: file.tensors for name, file in session.outputs.tensor_files.items()}
        side.is_guessed = bool(session.report.guesses)
        side.checkpoints = session.report.checkpoints
        for path, declared in session.inputs.declared.items():
            if path.is_file():
                side.inputs[_short(path, Path.cwd())] = declared.stage
    except UserError as error:
        side.refusal = str(error)
