"""Where recipes and presets are found, and how they reach Hydra."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from pipeline import system
from pipeline.digest import hasher
from pipeline.errors import UserError, choices
from pipeline.own_code import Disk
from quantkiln import HOME
from quantkiln.compose.limits import DEPTH, FILE_BYTES, load_yaml
from quantkiln.compose.overrides import typed

BUILT_IN = HOME if (HOME / "recipes").is_dir() else HOME.parent  # in a wheel, or in a checkout
GROUPS = ("model", "data", "quant", "kv", "export")
SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Tree(Disk):
    """The files on disk or, with a revision, as git has them there."""

    revision: str | None = None

    def files(self, folder: Path) -> dict[str, Path]:
        """The folder's YAML files by name."""
        if self.revision:
            names = self._git("ls-tree", "-z", "--name-only", self.revision, f"{folder}/")
            paths = list(map(Path, names.decode().split("\0")))
        else:
            paths = system.listing(folder) if folder.is_dir() else []
        return {
            path.stem: folder / path.name
            for path in reversed(paths)
            if path.suffix.lower() in SUFFIXES
        }

    def root(self) -> Path:
        """Of the repository, from the working folder."""
        return Path(self._git("rev-parse", "--show-cdup").decode().strip())

    def read(self, path: Path) -> bytes:
        if self.revision:
            return self._git("cat-file", "blob", f"{self.revision}:./{path}", most=FILE_BYTES + 1)
        with path.open("rb") as file:
            return file.read(FILE_BYTES + 1)

    def listing(self, path: Path) -> list[Path]:
        """The file, or those in the folder. A revision has none outside its repository."""
        if not self.revision:
            return super().listing(path)
        if not path.resolve().is_relative_to(self.root().resolve()):
            return []
        names = self._git(
            "--literal-pathspecs",
            "ls-tree",
            "-r",
            "-z",
            "--name-only",
            self.revision,
            "--",
            os.path.relpath(path),
        )
        return [Path(os.fsdecode(name)) for name in names.split(b"\0") if name]

    def source(self, path: Path) -> bytes:
        return (
            self._git("cat-file", "blob", f"{self.revision}:./{path}")
            if self.revision
            else super().source(path)
        )

    def digest(self, path: Path) -> str:
        """Of the file as a checkout would have it, so with Git LFS and line endings applied."""
        if not self.revision:
            return super().digest(path)
        command = ["git", "cat-file", "--filters", f"{self.revision}:./{path}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as git:
            return hashlib.file_digest(git.stdout, hasher).hexdigest()  # type: ignore[call-overload]

    def _git(self, *arguments: str, most: int = -1) -> bytes:
        with subprocess.Popen(
            ["git", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as git:
            assert git.stdout and git.stderr
            output = git.stdout.read(most)
            if len(output) != most and git.wait():
                raise UserError(
                    f"git cannot read {self.revision}: {git.stderr.read().decode().strip()}"
                )
            return output


@dataclass(frozen=True)
class File:
    tree: Tree
    path: Path

    @property
    def built_in(self) -> bool:
        return not self.tree.revision and any(
            self.path.absolute().is_relative_to(BUILT_IN / each) for each in ("recipes", "configs")
        )

    def load(self) -> dict[str, Any]:
        return load_yaml(
            self.tree.read(self.path),
            f"{self.tree.revision}:{self.path}" if self.tree.revision else self.path,
        )

    def purpose(self) -> str:
        first = self.tree.read(self.path).decode("utf-8-sig", "replace").partition("\n")[0]
        return first.lstrip("# ").strip() if first.startswith("#") else ""

    def explained_keys(self) -> Iterator[tuple[str, str, str]]:
        """Each key that has a comment beside it: its dotted name, its value, and the comment."""
        section = ""
        for line in self.tree.read(self.path).decode("utf-8-sig", "replace").splitlines():
            if heading := re.fullmatch(r"(\w+):", line):
                section = f"{heading[1]}."
            elif setting := re.fullmatch(r"( *)(\w+): (.+?) +# (.+)", line):
                indent, key, value, comment = setting.groups()
                yield (section + key if indent else key), value, comment


@dataclass
class Library:
    """The built-in files under those of the user's `recipes` and `configs` folders."""

    tree: Tree = Tree()
    trusted: bool = True
    used: list[File] = field(default_factory=list)
    _defaults: str = ""  # the defaults lists of those files

    def recipes(self, beside: Path | None = None) -> list[dict[str, File]]:
        """By name, in the order in which they are looked for."""
        own = [(self.tree, folder) for folder in (beside, Path("recipes")) if folder]
        folders = [*own, (Tree(), BUILT_IN / "recipes")]
        return [
            {name: File(tree, path) for name, path in tree.files(folder).items()}
            for tree, folder in folders
        ]

    def recipe_names(self) -> dict[str, File]:
        return dict(
            sorted(
                {
                    name: file for found in reversed(self.recipes()) for name, file in found.items()
                }.items()
            )
        )

    def recipe(self, name: str) -> File:
        path = Path(name).expanduser()
        if path.suffix.lower() in SUFFIXES and (self.tree.revision or path.is_file()):
            return File(self.tree, path)
        known = self.recipe_names()
        if (
            stem := path.stem if path.suffix.lower() in SUFFIXES and len(path.parts) == 1 else name
        ) not in known:
            raise UserError(f"recipe={name} is no recipe and no file. {choices(name, known)}")
        return known[stem]

    def presets(self, group: str, recipe: File | None = None) -> dict[str, File]:
        found = {
            name: File(Tree(), path)
            for name, path in Tree().files(BUILT_IN / "configs" / group).items()
        }
        for folder in self._config_folders(recipe):
            found |= {
                name: File(self.tree, path)
                for name, path in self.tree.files(folder / group).items()
            }
        return dict(sorted(found.items()))

    def register(
        self, recipe: File | None, overrides: str = "", everything: bool = False
    ) -> str | None:
        """Fills the store of a `hydra_session`, and returns the name under which the recipe is in it.

        Loading takes most of a short command's time, so a preset that nothing mentions is left out.
        """
        store, names = ConfigStore.instance(), dict[File, str]()
        store.store("config", self._content(self._primary(recipe)))
        for file in self.recipe_names().values() if everything else ():
            self._register(file, names, ())
        name = self._register(recipe, names, ()) if recipe else None
        left = {
            (group, name): file
            for group in GROUPS
            for name, file in self.presets(group, recipe).items()
        }
        while due := [
            key for key in left if everything or key[1] in overrides or key[1] in self._defaults
        ]:
            for group, preset in due:
                file = left.pop((group, preset))
                header = re.search(
                    rb"^#\s*@package\s+(\S+)", file.tree.read(file.path), re.MULTILINE
                )
                store.store(
                    preset,
                    self._content(file),
                    group=group,
                    package=header[1].decode() if header else None,
                )
        return name

    def _register(self, file: File, names: dict[File, str], children: tuple[File, ...]) -> str:
        """Each parent gets a name of its own, so that a recipe can inherit the built-in one that it hides."""
        if len(children) > DEPTH:
            raise UserError(f"{file.path} inherits through more than the limit of {DEPTH} recipes.")
        if file not in names:
            name = re.sub(r"[^A-Za-z0-9_]", "_", file.path.stem)
            name = (
                name if name[0].isalpha() and typed(name) == name else f"_{name}"
            )  # or Hydra reads another type
            while name in names.values():
                name += "_"
            names[file], content = name, self._content(file)
            if isinstance(defaults := content.get("defaults"), list):
                content["defaults"] = [
                    self._register(self._parent(parent, file, children), names, (*children, file))
                    if (parent := _parent_in(item))
                    else item
                    for item in defaults
                ]
            ConfigStore.instance().store(name, content, group="recipe", package="_global_")
        return names[file]

    def _parent(self, name: str, child: File, children: tuple[File, ...]) -> File:
        wanted = Path(name).with_suffix("") if Path(name).suffix.lower() in SUFFIXES else Path(name)
        folders = (
            Library().recipes()[-1:]
            if child.built_in
            else self.recipes(child.path.parent / wanted.parent)
        )
        found = [each[wanted.name] for each in folders if wanted.name in each]
        line = {(file.tree, file.path.resolve()) for file in (*children, child)}
        if fresh := [file for file in found if (file.tree, file.path.resolve()) not in line]:
            return fresh[0]
        if found:
            raise UserError(
                f"{child.path} inherits {name}, which forms a cycle. Remove it from its defaults."
            )
        raise UserError(
            f"{child.path} inherits {name}, which is no recipe. {choices(name, self.recipe_names())}"
        )

    def _primary(self, recipe: File | None) -> File:
        for folder in reversed(self._config_folders(recipe)):
            path = self.tree.files(folder).get("config")
            if path and re.search(
                rb"^\s*- recipe:", self.tree.read(path), re.MULTILINE
            ):  # or it is another program's
                return File(self.tree, path)
        return File(Tree(), BUILT_IN / "configs" / "config.yaml")

    def _config_folders(self, recipe: File | None) -> list[Path]:
        folders = [Path("configs")]
        if recipe and not recipe.built_in and recipe.path.absolute().parent.name == "recipes":
            folders.append(Path(os.path.normpath(recipe.path.parent / ".." / "configs")))
        return list(dict.fromkeys(folders))

    def _content(self, file: File) -> dict[str, Any]:
        content = file.load()
        self.used.append(file)
        self._defaults += str(content.get("defaults"))
        if (
            not self.trusted
            and isinstance(hydra := content.pop("hydra", None), dict)
            and "sweeper" in hydra
        ):
            content["hydra"] = {
                "sweeper": hydra["sweeper"]
            }  # its other keys can import packages and read variables
        return content


def _parent_in(item: Any) -> str | None:
    if isinstance(item, dict):
        return next((str(item[key]) for key in ("recipe", "/recipe") if key in item), None)
    name = str(item).removeprefix("/recipe/")
    return None if name == "_self_" or name.startswith("/") else name
