"""Pulls what the stages declared into the staging folder."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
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

_Piece = tuple[str, str, Entry]  # the name of its file, the name of its tensor, and the piece


def write_tensor_files(session: Session) -> dict[str, FileRecord]:
    """Writes the output's files of tensors, and returns a record of each.

    Every process takes part in all costly work, and then writes its share of the files.
    """
    files = session.outputs.tensor_files
    if not files:
        return {}
    entries: list[Entry] = []
    for file in files.values():
        entries += file.tensors.values()
    finish_work(entries)

    our_names = session.peers.share(list(files))
    groups: dict[Hashable, dict[str, TensorFile]] = defaultdict(dict)
    for name in our_names:
        file = files[name]
        groups[file.together][name] = file
    our_bytes = sum(files[name].nbytes for name in our_names)
    our_records: dict[str, FileRecord] = {}
    with session.progress.track("write", our_bytes) as advance:
        for group in groups.values():
            our_records |= _write_together(session, group, advance)

    all_records: dict[str, FileRecord] = {}
    for records in session.peers.gather(our_records):
        all_records |= records
    return {name: all_records[name] for name in files}


def _write_together(
    session: Session, files: dict[str, TensorFile], advance: Callable[[int], None]
) -> dict[str, FileRecord]:
    """Writes files side by side, so that what several of them slice is computed once."""
    with ExitStack() as opened:
        writers = {}
        for name, file in files.items():
            writer = TensorWriter(session.output.staging / name, file.container)
            writers[name] = opened.enter_context(closing(writer))

        order = list(_in_step(files))
        values = pull([piece for _, _, piece in order], session.settings.workers)
        opened.callback(values.close)
        for (file_name, tensor_name, _), value in zip(order, values, strict=True):
            writers[file_name].append(tensor_name, value)
            advance(value.nbytes)
        return {name: FileRecord(writer.size, writer.finish()) for name, writer in writers.items()}


def _in_step(files: dict[str, TensorFile]) -> Iterator[_Piece]:
    """Yields the files' pieces in the order in which they are written.

    The first tensors of all files come before their second ones. Among those tensors, likewise,
    the first pieces of all come before their second ones.
    """
    tensors_by_file = [_tensors_in_pieces(name, file) for name, file in files.items()]
    for nth_tensors in zip_longest(*tensors_by_file, fillvalue=[]):
        for nth_pieces in zip_longest(*nth_tensors):
            for piece in nth_pieces:
                if piece is not None:
                    yield piece


def _tensors_in_pieces(file_name: str, file: TensorFile) -> list[list[_Piece]]:
    """Returns a list of pieces for each tensor of a file."""
    tensors = []
    for tensor_name, entry in file.tensors.items():
        tensors.append([(file_name, tensor_name, piece) for piece in entry.pieces()])
    return tensors


def small_files(session: Session) -> dict[str, bytes]:
    """Returns the contents of the output's small files.

    All processes call this, as computing one may take them all.
    """
    computed: dict[str, bytes | Path] = {}
    for name, content in session.outputs.files.items():
        computed[name] = content.result() if isinstance(content, Work) else content
    contents = {}
    for name, content in computed.items():
        contents[name] = content.read_bytes() if isinstance(content, Path) else content
    return contents


def write_small_files(folder: Path, contents: dict[str, bytes]) -> dict[str, FileRecord]:
    """Writes the files into a folder, and returns a record of each."""
    for name, content in contents.items():
        write_atomically(folder / name, content)
    records = {}
    for name, content in contents.items():
        records[name] = FileRecord(len(content), file_digest(folder / name))
    return records
