"""Small files and locks."""

from __future__ import annotations

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.filesize import decimal as size

from pipeline import system
from pipeline.errors import UserError, reading

RETRY_SECONDS = 0.05  # between tries for a lock
PARTIAL_NAME_LENGTH = 41  # of the file that `write_atomically` renames
JSON_LIMIT = 100_000_000  # bytes; the safetensors library allows a header the same


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "Correct or restore the file."):
        if path.stat().st_size > JSON_LIMIT:
            raise UserError(
                f"{path} is larger than the limit of {size(JSON_LIMIT)} for a JSON file."
            )
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        return content


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that it is whole or as it was, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        system.flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, shared: bool = False, busy: str | None = None) -> Iterator[None]:
    """Holds a lock that dies with the process.

    It waits for the lock, unless `busy` gives the error to raise instead.
    """
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            while not system.try_lock(file, shared):
                if busy:
                    raise UserError(busy)
                time.sleep(RETRY_SECONDS)
            # The last holder may have removed the file while we waited. Then we start again.
            still_has_a_name = os.fstat(file.fileno()).st_nlink > 0
            if still_has_a_name:
                yield
                return


@contextmanager
def locked_without_trace(path: Path, busy: str) -> Iterator[None]:
    """Holds a lock, and removes its file at the end.

    The file is removed in such a way that no two runs can hold a lock of that name.
    """
    with ExitStack() as afterwards, locked(path, busy=busy):
        try:
            yield
        finally:
            if system.CAN_REMOVE_OPEN_FILES:
                path.unlink()
            else:
                afterwards.callback(system.remove_unless_open, path)
