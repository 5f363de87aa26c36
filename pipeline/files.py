"""Small files and locks."""

from __future__ import annotations

import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.filesize import decimal as size

from pipeline.errors import UserError, reading

JSON_LIMIT = 100_000_000  # bytes; the safetensors library allows a header the same


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "Correct or restore the file."):
        if path.stat().st_size > JSON_LIMIT:
            raise UserError(f"{path} is larger than the limit of {size(JSON_LIMIT)} for a JSON file.")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        return content


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def flush(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, has reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, shared: bool = False, busy: str | None = None) -> Iterator[None]:
    """Hold a lock that dies with the process. Waits for it, unless `busy` gives the error to raise instead."""
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (fcntl.LOCK_NB if busy else 0)
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+") as file:
            try:
                fcntl.flock(file, mode)
            except BlockingIOError:
                raise UserError(busy) from None
            if os.fstat(file.fileno()).st_nlink:  # or else its last holder removed it while we waited
                yield
                return
