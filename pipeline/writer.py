"""Pulls what the stages declared into the staging folder."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack, closing
from itertools import zip_longest
from pathlib import Path

from pipeline.digest import file_digest
from pipeline.entry import Entry
from pipeline.files import write_atomically
from pipeline.manifest import FileRecord
from pipeline.pull import finish_work, pull
from pipeline.results import TensorFile
from pipeline.session import Session
from pipeline.tensorfile import TensorWriter
from pipeline.work import Work


def write_tensor_files(session: Session) -> dict[str, FileRecord]:
    """Every process takes part in all costly work, and then writes its share of the files."""
    files = session.outputs.tensor_files
    if not files:
        return {}
    finish_work([entry for file in files.values() for entry in file.tensors.values()])
    groups: dict[Hashable, dict[str, TensorFile]] = defaultdict(dict)
    mine = session.peers.share(list(files))
    for name in mine:
        groups[files[name].together][name] = files[name]
    records: dict[str, FileRecord] = {}
    with session.progress.track("write", sum(files[name].nbytes for name in mine)) as advance:
        for group in groups.values():
            records |= _write_together(session, group, advance)
    written = {
        name: record for share in session.peers.gather(records) for name, record in share.items()
    }
    return {name: written[name] for name in files}


def _write_together(
    session: Session, files: dict[str, TensorFile], advance: Callable[[int], None]
) -> dict[str, FileRecord]:
    """The files advance in step, piece by piece, so that what several of them slice is computed once."""
    with ExitStack() as opened:
        writers = {
            name: opened.enter_context(
                closing(TensorWriter(session.output.staging / name, file.container))
            )
            for name, file in files.items()
        }
        columns = [
            [
                [(writers[name], key, piece) for piece in entry.pieces()]
                for key, entry in file.tensors.items()
            ]
            for name, file in files.items()
        ]
        steps = (
            step
            for tensors in zip_longest(*columns, fillvalue=[])
            for step in zip_longest(*tensors)
        )
        order: list[tuple[TensorWriter, str, Entry]] = [
            item for step in steps for item in step if item
        ]
        values = pull([piece for _, _, piece in order], session.settings.workers)
        opened.callback(values.close)
        for (writer, key, _), value in zip(order, values, strict=True):
            writer.append(key, value)
            advance(value.nbytes)
        return {name: FileRecord(writer.size, writer.finish()) for name, writer in writers.items()}


def small_files(session: Session) -> dict[str, bytes]:
    """Their contents. All processes call this, as computing one may take them all."""
    files = {
        name: each.result() if isinstance(each, Work) else each
        for name, each in session.outputs.files.items()
    }
    return {
        name: each.read_bytes() if isinstance(each, Path) else each for name, each in files.items()
    }


def write_small_files(folder: Path, contents: dict[str, bytes]) -> dict[str, FileRecord]:
    for name, content in contents.items():
        write_atomically(folder / name, content)
    return {
        name: FileRecord(len(content), file_digest(folder / name))
        for name, content in contents.items()
    }
