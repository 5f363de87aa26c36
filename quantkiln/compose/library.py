"""Where recipes and presets are found, and how they reach Hydra."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
from collections.abc import Collection, Iterator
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
        """Returns the folder's YAML files by name. Of two with one name, the first is taken."""
        paths = []
        if self.revision:
            names = self._git("ls-tree", "-z", "--name-only", self.revision, f"{folder}/")
            paths = [Path(name) for name in names.decode().split("\0")]
        elif folder.is_dir():
            paths = system.listing(folder)
        files = {}
        for path in reversed(paths):
            if _is_yaml(path):
                files[path.stem] = folder / path.name
        return files

    def root(self) -> Path:
        """Returns the repository's root, as a path from the working folder."""
        return Path(self._git("rev-parse", "--show-cdup").decode().strip())

    def read(self, path: Path) -> bytes:
        """Reads a YAML file, but only as far as shows that it is past the limit."""
        if self.revision:
            return self._git("cat-file", "blob", f"{self.revision}:./{path}", most=FILE_BYTES + 1)
        with path.open("rb") as file:
            return file.read(FILE_BYTES + 1)

    def listing(self, path: Path) -> list[Path]:
        """Returns the file, or those in the folder. A revision has none outside its repository."""
        if not self.revision:
            return super().listing(path)
        if not path.resolve().is_relative_to(self.root().resolve()):
            return []
        command = ["--literal-pathspecs", "ls-tree", "-r", "-z", "--name-only", self.revision]
        names = self._git(*command, "--", os.path.relpath(path))
        return [Path(os.fsdecode(name)) for name in names.split(b"\0") if name]

    def source(self, path: Path) -> bytes:
        if not self.revision:
            return super().source(path)
        return self._git("cat-file", "blob", f"{self.revision}:./{path}")

    def digest(self, path: Path) -> str:
        """Hashes the file as a checkout would have it, so with Git LFS and line endings applied."""
        if not self.revision:
            return super().digest(path)
        command = ["git", "cat-file", "--filters", f"{self.revision}:./{path}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as git:
            return hashlib.file_digest(git.stdout, hasher).hexdigest()  # type: ignore[call-overload]

    def _git(self, *arguments: str, most: int = -1) -> bytes:
        """Runs git, and returns what it prints: all of it, or up to `most` bytes."""
        command = ["git", *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as git:
            assert git.stdout and git.stderr
            output = git.stdout.read(most)
            is_cut_off = len(output) == most
            if not is_cut_off and git.wait():
                reason = git.stderr.read().decode().strip()
                raise UserError(f"git cannot read {self.revision}: {reason}")
            return output


@dataclass(frozen=True)
class File:
    """The YAML file of a recipe or a preset."""

    tree: Tree
    path: Path

    @property
    def built_in(self) -> bool:
        if self.tree.revision:
            return False
        path = self.path.absolute()
        return any(path.is_relative_to(BUILT_IN / folder) for folder in ("recipes", "configs"))

    def load(self) -> dict[str, Any]:
        name = f"{self.tree.revision}:{self.path}" if self.tree.revision else self.path
        return load_yaml(self.tree.read(self.path), name)

    def purpose(self) -> str:
        """Returns the comment on its first line, if it has one."""
        first_line = self._text().partition("\n")[0]
        if not first_line.startswith("#"):
            return ""
        return first_line.lstrip("# ").strip()

    def explained_keys(self) -> Iterator[tuple[str, str, str]]:
        """Yields each key that has a comment beside it: its dotted name, value and comment."""
        section = ""
        for line in self._text().splitlines():
            if heading := re.fullmatch(r"(\w+):", line):
                section = f"{heading[1]}."
            elif setting := re.fullmatch(r"( *)(\w+): (.+?) +# (.+)", line):
                indent, key, value, comment = setting.groups()
                dotted_name = section + key if indent else key
                yield dotted_name, value, comment

    def _text(self) -> str:
        return self.tree.read(self.path).decode("utf-8-sig", "replace")


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _files_in(tree: Tree, folder: Path) -> dict[str, File]:
    return {name: File(tree, path) for name, path in tree.files(folder).items()}


@dataclass
class Library:
    """All recipes and presets. Those in the user's `recipes` and `configs` hide built-in ones."""

    tree: Tree = Tree()
    trusted: bool = True
    used: list[File] = field(default_factory=list)
    _defaults: str = ""  # the defaults lists of those files

    def recipes(self, beside: Path | None = None) -> list[dict[str, File]]:
        """Returns each folder's recipes by name, in the order in which folders are searched.

        `beside` comes first, and the built-in folder last.
        """
        folders = []
        if beside:
            folders.append(_files_in(self.tree, beside))
        folders.append(_files_in(self.tree, Path("recipes")))
        folders.append(_files_in(Tree(), BUILT_IN / "recipes"))
        return folders

    def recipe_names(self) -> dict[str, File]:
        """Returns the file that each name stands for, sorted by name."""
        files: dict[str, File] = {}
        for in_folder in reversed(self.recipes()):
            files |= in_folder
        return dict(sorted(files.items()))

    def recipe(self, name: str) -> File:
        """Finds a recipe by its path or its name."""
        path = Path(name).expanduser()
        if _is_yaml(path) and (self.tree.revision or path.is_file()):
            return File(self.tree, path)
        known = self.recipe_names()
        is_name_with_suffix = _is_yaml(path) and len(path.parts) == 1
        stem = path.stem if is_name_with_suffix else name
        if stem not in known:
            raise UserError(f"recipe={name} is no recipe and no file. {choices(name, known)}")
        return known[stem]

    def presets(self, group: str, recipe: File | None = None) -> dict[str, File]:
        """Returns the group's presets, sorted by name, with those that lie near the recipe."""
        files = _files_in(Tree(), BUILT_IN / "configs" / group)
        for folder in self._config_folders(recipe):
            files |= _files_in(self.tree, folder / group)
        return dict(sorted(files.items()))

    def register(
        self, recipe: File | None, overrides: str = "", everything: bool = False
    ) -> str | None:
        """Fills the store of a `hydra_session`, and returns the name that the recipe has in it.

        Loading takes most of a short command's time, so a preset that nothing mentions is left out,
        unless `everything` is asked for.
        """
        ConfigStore.instance().store("config", self._content(self._primary(recipe)))
        names: dict[File, str] = {}
        if everything:
            for file in self.recipe_names().values():
                self._register(file, names, ())
        name = self._register(recipe, names, ()) if recipe else None
        self._register_presets(recipe, overrides, everything)
        return name

    def _register_presets(self, recipe: File | None, overrides: str, everything: bool) -> None:
        """Stores presets in rounds, as the defaults list of one may mention another."""
        waiting = {}
        for group in GROUPS:
            for name, file in self.presets(group, recipe).items():
                waiting[group, name] = file

        def is_wanted(name: str) -> bool:
            return everything or name in overrides or name in self._defaults

        while wanted := [(group, name) for group, name in waiting if is_wanted(name)]:
            for group, name in wanted:
                file = waiting.pop((group, name))
                text = file.tree.read(file.path)
                header = re.search(rb"^#\s*@package\s+(\S+)", text, re.MULTILINE)
                content = self._content(file)
                package = header[1].decode() if header else None
                ConfigStore.instance().store(name, content, group=group, package=package)

    def _register(self, file: File, names: dict[File, str], children: tuple[File, ...]) -> str:
        """Stores a recipe and its parents, and returns its name in the store.

        `names` has those that are stored already, and `children` those that inherit from this one.
        Each gets a name of its own, so that a recipe can inherit the built-in one that it hides.
        """
        if len(children) > DEPTH:
            raise UserError(f"{file.path} inherits through more than the limit of {DEPTH} recipes.")
        if file in names:
            return names[file]
        name = _free_name(file.path.stem, names.values())
        names[file] = name
        content = self._content(file)
        if isinstance(content.get("defaults"), list):
            defaults = []
            for item in content["defaults"]:
                if parent_name := _parent_in(item):
                    parent = self._parent(parent_name, file, children)
                    defaults.append(self._register(parent, names, (*children, file)))
                else:
                    defaults.append(item)
            content["defaults"] = defaults
        ConfigStore.instance().store(name, content, group="recipe", package="_global_")
        return name

    def _parent(self, name: str, child: File, children: tuple[File, ...]) -> File:
        """Finds the first recipe of that name which is neither `child` nor one of its children."""
        wanted = Path(name)
        if _is_yaml(wanted):
            wanted = wanted.with_suffix("")
        if child.built_in:
            folders = Library().recipes()[-1:]  # the built-in folder alone
        else:
            folders = self.recipes(child.path.parent / wanted.parent)
        candidates = [files[wanted.name] for files in folders if wanted.name in files]
        heirs = {(file.tree, file.path.resolve()) for file in (*children, child)}
        for file in candidates:
            if (file.tree, file.path.resolve()) not in heirs:
                return file
        if candidates:
            raise UserError(
                f"{child.path} inherits {name}, which forms a cycle. Remove it from its defaults."
            )
        raise UserError(
            f"{child.path} inherits {name}, which is no recipe. "
            f"{choices(name, self.recipe_names())}"
        )

    def _primary(self, recipe: File | None) -> File:
        """Finds the config.yaml that Hydra starts from.

        One whose defaults name no recipe is another program's, and is passed over.
        """
        for folder in reversed(self._config_folders(recipe)):
            path = self.tree.files(folder).get("config")
            if path and re.search(rb"^\s*- recipe:", self.tree.read(path), re.MULTILINE):
                return File(self.tree, path)
        return File(Tree(), BUILT_IN / "configs" / "config.yaml")

    def _config_folders(self, recipe: File | None) -> list[Path]:
        """Returns ./configs, and the `configs` beside the `recipes` folder of a user's recipe."""
        folders = [Path("configs")]
        if recipe and not recipe.built_in and recipe.path.absolute().parent.name == "recipes":
            folders.append(Path(os.path.normpath(recipe.path.parent / ".." / "configs")))
        return list(dict.fromkeys(folders))

    def _content(self, file: File) -> dict[str, Any]:
        """Loads a file for Hydra, and notes that it was used."""
        content = file.load()
        self.used.append(file)
        self._defaults += str(content.get("defaults"))
        if not self.trusted:
            # Hydra's keys can import packages and read variables, so only the sweeper's stay.
            hydra = content.pop("hydra", None)
            if isinstance(hydra, dict) and "sweeper" in hydra:
                content["hydra"] = {"sweeper": hydra["sweeper"]}
        return content


def _free_name(stem: str, taken: Collection[str]) -> str:
    """Makes a name for the store that is not taken, and that Hydra reads as plain text."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", stem)
    is_read_as_text = name[0].isalpha() and typed(name) == name
    if not is_read_as_text:
        name = f"_{name}"
    while name in taken:
        name += "_"
    return name


def _parent_in(item: Any) -> str | None:
    """Returns the recipe that an item of a defaults list names, if it names one."""
    if isinstance(item, dict):
        for key in ("recipe", "/recipe"):
            if key in item:
                return str(item[key])
        return None
    name = str(item).removeprefix("/recipe/")
    if name == "_self_" or name.startswith("/"):
        return None
    return name
