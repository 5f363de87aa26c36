"""The one place that decides what may be deleted.

That is what we wrote, and a checkpoint that the user asks us to replace.
"""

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

# The names that the cache gives its files. Each holds a digest, so no file of a user's has one by
# chance.
_CACHED = re.compile(
    r"digests/[0-9a-f]{32}"
    r"|results/\w+/[0-9a-f]{32}/(lock|users|partial|\w+\.[0-9a-f]{32}\.safetensors)"
)
_LARGEST_EDITED = 1 << 24  # bytes; a larger file is taken to be as we wrote it


def foreign_files(output: Path, checkpoint_files: str) -> list[str]:
    """Names what an output folder holds besides one run's result.

    A folder with nothing of ours is named as a whole. `checkpoint_files` is the pattern of `Job`.
    """
    checkpoint_pattern = re.compile(checkpoint_files)
    try:
        ours = _files_of_run(output, checkpoint_pattern)
    except UserError:  # it has no manifest that we can read
        ours = _files_of_checkpoint(output, checkpoint_pattern)
    return list(_others(output, {Path(name) for name in ours}, subfolder=Path()))


def _files_of_run(output: Path, checkpoint_pattern: re.Pattern[str]) -> set[str]:
    """Names the files that the output's manifest accounts for, but for those the user has edited.

    A README or a licence that the user changed is theirs now. A changed file of the checkpoint is
    damage, and stays ours.
    """
    manifest = Manifest.read(output)
    names = {NAME, ANSWERS}
    names.update(f"{subfolder}/{NAME}" for subfolder in manifest.checkpoints)
    for name, record in manifest.files.items():
        is_of_checkpoint = checkpoint_pattern.fullmatch(Path(name).name)
        if is_of_checkpoint or not _is_edited(output / name, record):
            names.add(name)
    return names


def _files_of_checkpoint(output: Path, checkpoint_pattern: re.Pattern[str]) -> set[str]:
    """Names a checkpoint's own files in a folder without a manifest, if it holds a checkpoint."""
    if not (output / "config.json").is_file():
        return set()
    return {path.name for path in output.iterdir() if checkpoint_pattern.fullmatch(path.name)}


def _is_edited(path: Path, record: FileRecord) -> bool:
    if not path.is_file() or record.size > _LARGEST_EDITED:
        return False
    return file_digest(path) != record.digest


def _others(root: Path, ours: set[Path], subfolder: Path) -> Iterator[str]:
    """Yields what a subfolder holds that is not in `ours`. All names are relative to `root`."""
    for path in listing(root / subfolder):
        name = subfolder / path.name
        is_folder = path.is_dir() and not path.is_symlink()
        if is_folder and any(name in our_file.parents for our_file in ours):
            yield from _others(root, ours, name)
        elif is_folder or name not in ours:
            yield name.as_posix()


def cached_files(root: Path) -> list[Path]:
    """Returns the files under a cache's root that the cache itself has put there."""
    files = []
    for path in (*root.glob("digests/*"), *root.glob("results/*/*/*")):
        name = path.relative_to(root).as_posix()
        if _CACHED.fullmatch(name) and path.is_file():
            files.append(path)
    return files


def remove_cached_files(root: Path) -> None:
    """Removes the cache's own files, and the folders that this leaves empty."""
    for path in cached_files(root):
        path.unlink()
        folders_below_root = path.relative_to(root).parents[:-1]
        for folder in folders_below_root:
            with suppress(OSError):  # it is not empty
                os.rmdir(root / folder)
