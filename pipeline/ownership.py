"""The one place that decides what may be deleted: what we wrote, and a checkpoint that the user asks us to replace."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pipeline.digest import file_digest
from pipeline.errors import UserError
from pipeline.manifest import ANSWERS, NAME, FileRecord, Manifest
from pipeline.system import listing

# The names that the cache gives its files. Each holds a digest, so no file of a user's has one by chance.
_CACHED = re.compile(
    r"digests/[0-9a-f]{32}|results/\w+/[0-9a-f]{32}/(lock|users|partial|\w+\.[0-9a-f]{32}\.safetensors)"
)


def foreign_files(output: Path, checkpoint_files: str) -> list[str]:
    """What an output folder holds besides one run's result. A folder with nothing of ours is named as a whole.

    `checkpoint_files` is the pattern of `Job`.
    """
    is_of_checkpoint = re.compile(checkpoint_files).fullmatch
    try:
        manifest = Manifest.read(output)
        unedited = (
            name
            for name, record in manifest.files.items()
            if is_of_checkpoint(Path(name).name) or not _is_edited(output / name, record)
        )
        ours = {*unedited, NAME, ANSWERS, *(f"{inner}/{NAME}" for inner in manifest.checkpoints)}
    except UserError:
        names = (
            [path.name for path in output.iterdir()] if (output / "config.json").is_file() else []
        )
        ours = set(filter(is_of_checkpoint, names))
    return list(_others(output, {Path(name) for name in ours}, Path()))


def _is_edited(path: Path, record: FileRecord) -> bool:
    """A README or a licence that the user changed is theirs now. A changed file of the checkpoint is damage."""
    if not path.is_file() or record.size > 1 << 24:
        return False
    return file_digest(path) != record.digest


def _others(root: Path, ours: set[Path], inner: Path) -> Iterator[str]:
    for path in listing(root / inner):
        name, is_folder = inner / path.name, path.is_dir() and not path.is_symlink()
        if is_folder and any(name in each.parents for each in ours):
            yield from _others(root, ours, name)
        elif is_folder or name not in ours:
            yield name.as_posix()


def cached_files(root: Path) -> list[Path]:
    paths = (*root.glob("digests/*"), *root.glob("results/*/*/*"))
    return [
        path
        for path in paths
        if _CACHED.fullmatch(path.relative_to(root).as_posix()) and path.is_file()
    ]


def remove_cached_files(root: Path) -> None:
    """And the folders that this leaves empty."""
    for path in cached_files(root):
        path.unlink()
        for folder in path.relative_to(root).parents[:-1]:
            with suppress(OSError):
                os.rmdir(root / folder)
