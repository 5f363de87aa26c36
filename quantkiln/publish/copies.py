"""A file that goes into a repository as it is, or with a new header."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from pipeline.digest import copy_with_digests
from pipeline.errors import UserError
from pipeline.manifest import FileRecord
from stages.formats.gguf.publishing import NewHeader


@dataclass(frozen=True)
class Copy:
    source: Path
    record: FileRecord  # of the source
    header: NewHeader | None = None
    is_published: bool = False  # it lies in the repository that is being updated

    def write(self, target: Path) -> FileRecord:
        """Copies the file, checks its source's digest on the way, and returns the copy's record."""
        if self.is_published:
            carry_over(self.source, target)
            return self.record
        header = self.header or NewHeader(0, b"")
        source_digest, digest = copy_with_digests(
            self.source, target, header.replaced, header.content
        )
        if source_digest != self.record.digest:
            raise UserError(
                f"{self.source} has changed since it was written: its digest differs. "
                "Run the recipe again."
            )
        return FileRecord(target.stat().st_size, digest)


def carry_over(source: Path, target: Path) -> None:
    """Puts a file of a repository into that repository's next version.

    A hard link takes no time and no room, but not every disk has them.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(source.readlink())
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
