"""Where rows come from: local files, a Hub dataset, or the shipped corpus."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any

from pipeline.context import Context
from pipeline.errors import UserError, cause, listed
from pipeline.text import Text, is_anchored, place, private, sentence
from stages.data.columns import Columns
from stages.data.files import data_files, is_of_split, kind_of, read_rows, text_prefix
from stages.data.samples import Sample
from stages.data.sampling import Sampler
from stages.data.shipped import MIXED

_SPLITS = ("train", "validation", "valid", "test")


@dataclass(frozen=True)
class Selection:
    """What to read of a folder or a Hub dataset."""

    split: str
    name: str | None = None
    files: str | None = None
    cache_dir: str | None = None


@dataclass(frozen=True)
class Source:
    """One of a user's paths, with its files and what to read of them."""

    path: str
    files: tuple[Path, ...]  # none for a Hub dataset
    columns: Columns
    selection: Selection

    @property
    def name(self) -> Text:
        if self.files:
            return place(self.path)
        return Text(self.path, self.path)  # a Hub id is public

    @property
    def may_hold_chats(self) -> bool:
        return not self.files or any(kind_of(file) != ".txt" for file in self.files)

    def draw(self, sampler: Sampler) -> list[Sample]:
        """Makes samples of the rows.

        One text file that is not shuffled is read as one long text.
        """
        files = self.files
        if len(files) == 1 and kind_of(files[0]) == ".txt" and sampler.seed is None:
            self.columns.refuse_without_columns(self.path)
            return sampler.consecutive(lambda count: text_prefix(files[0], count))
        return sampler.from_rows(self.rows())

    def rows(self) -> Iterator[Any]:
        if not self.files:
            return self.columns.of_dataset(self._download(), self.path)
        return self._rows_of_files()

    def _rows_of_files(self) -> Iterator[Any]:
        for file in self.files:
            yield from read_rows(file, self.columns)

    def _download(self) -> Any:
        import datasets

        selection = self.selection
        cache_dir = selection.cache_dir
        if cache_dir:
            cache_dir = str(Path(cache_dir).expanduser())
        try:
            return datasets.load_dataset(
                self.path,
                selection.name,
                data_files=selection.files,
                split=selection.split,
                cache_dir=cache_dir,
            )
        except Exception as error:
            raise UserError(
                f"Cannot fetch the dataset {self.path} ({cause(error)}). Name a local file "
                f"instead: {self.columns.key}.path=my_text.txt (or .jsonl, .json, .csv, .parquet)."
            ) from error


def sources(
    path: str | tuple[str, ...] | None,
    column: str | tuple[str, ...] | None,
    separator: str | None,
    selection: Selection,
    ctx: Context,
    key: str,
) -> list[Source | None]:
    """Makes a source for each path, and None for the shipped corpus.

    It checks what it can without reading any data. `key` is the options' group.
    """
    paths = (MIXED,) if path is None else _as_tuple(path)
    if not paths:
        raise UserError(f"{key}.path is an empty list. Name at least one source, or leave it out.")
    if path and MIXED in paths and Path(MIXED).exists():
        raise UserError(
            f"{key}.path={MIXED} is the shipped text, and ./{MIXED} exists too. "
            f"Write ./{MIXED} for that one. "
            f"For the shipped text alone, name no {key}.path or preset."
        )
    if separator not in (None, "tab") and len(separator or "") != 1:
        raise UserError(f"{key}.separator must be one character, or the word tab.")
    asked = () if column is None else _as_tuple(column)
    columns = Columns(asked, separator, key, is_one_of_several=len(paths) > 1)
    named: list[Source | None] = []
    all_files = []
    for name in paths:
        if name == MIXED:
            named.append(None)
            continue
        files = _local_files(name, selection, ctx, key)
        all_files += files
        named.append(Source(name, tuple(files), columns, selection))
    if separator and not any(kind_of(file) in (".csv", ".tsv") for file in all_files):
        raise UserError(
            f"{key}.separator is for .csv and .tsv files, and {key}.path has none. Leave it out."
        )
    if column and not any(named):
        raise UserError(
            f"{key}.column selects nothing in the shipped text. "
            f"Leave it out, or name yours in {key}.path."
        )
    return named


def _as_tuple(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _local_files(name: str, selection: Selection, ctx: Context, key: str) -> list[Path]:
    """The files to read for a path, which are declared as inputs. A Hub dataset has none."""
    path = Path(name).expanduser()
    looks_local = (
        name.startswith((".", "~")) or "\\" in name or is_anchored(name) or len(path.parts) > 2
    )
    if not (path.exists() or kind_of(path) or looks_local):
        _declare_dataset(name, selection, ctx)
        return []
    if not path.exists() and "," in name:
        raise UserError(
            f"{name} does not exist. "
            f"For several sources write '{key}.path=[{name}]'; -m sweeps them."
        )
    files = data_files(ctx.input(path), selection.files, key)
    if key == "evaluate" and not all(_is_of_any_split(file.relative_to(path)) for file in files):
        # They are kinds of text, and not the splits of a dataset.
        _warn_of_unread_files(path, ctx)
    else:
        files = _files_of_split(path, files, selection, ctx, key)
    return [ctx.input(file) for file in files]


def _declare_dataset(name: str, selection: Selection, ctx: Context) -> None:
    """Declares what a Hub dataset reads.

    The name may also be that of one of datasets' loaders, such as json. The option `files` then
    names local files, which are inputs of the job.
    """
    local_files = sorted(glob(selection.files or "", recursive=True))
    ctx.remote.append(name)
    if selection.files and not local_files:
        ctx.remote.append(selection.files)
    for file in local_files:
        ctx.input(Path(file))


def _is_of_any_split(file: Path) -> bool:
    return any(is_of_split(file, split) for split in _SPLITS)


def _warn_of_unread_files(folder: Path, ctx: Context) -> None:
    visible = sorted(folder.glob("[!.]*"))
    unread = [file.name for file in visible if file.is_file() and not kind_of(file)]
    if unread:
        message = "Not scored, as their types are not read: {} in {}. Save text as .txt."
        ctx.warn(sentence(message, private(listed(unread, "and"), "some files"), folder))


def _files_of_split(
    path: Path, files: list[Path], selection: Selection, ctx: Context, key: str
) -> list[Path]:
    """Chooses the files under `path` that are named for the split, or all if none is."""

    def named_for(split: str) -> list[Path]:
        return [file for file in files if is_of_split(file.relative_to(path), split)]

    split = selection.split
    if chosen := named_for(split):
        if len(chosen) < len(files):
            message = "Of the {} files in {}, only the {} named for {} are read."
            ctx.warn(sentence(message, len(files), path, len(chosen), split))
        return chosen
    if selection.files:
        return files
    # A split that no file is named for is a mistake only if the user asked for it. `evaluate` has
    # no option for its split, and train is the default of `data`.
    if path.is_dir() and split != "train" and key == "data":
        raise UserError(
            f"No file in {path} is named for {key}.split={split}. Correct it, or name a file."
        )
    for other in _SPLITS:
        if named_for(other):
            raise UserError(
                f"{path} has files named for {other}, and none for {split}. "
                f"Name a file in {key}.path."
            )
    return files


def names_of(named: Iterable[Source | None]) -> tuple[str, ...]:
    """The sources' names for the public."""
    return tuple(source.name.public if source else MIXED for source in named)


def warn_of_poor_samples(
    samples: list[Sample], sampler: Sampler, source: Source, ctx: Context
) -> None:
    """Warns of chats that were changed, rows that were cut, and samples too few or too alike."""
    key = source.columns.key

    def warn(message: str) -> None:
        ctx.warn(sentence("{} {}", source.name, message))

    for change in sampler.changes:
        warn(f"holds chats. {change}.")
    if lost := sampler.cut_off:
        warn(
            f"has {len(lost)} rows that are cut short, which leaves at least {sum(lost):,} tokens "
            f"unscored. A chat is scored up to {sampler.longest_chat:,} tokens, and a row of ids "
            f"up to {key}.seq_len."
        )
    count = sampler.windows_in(samples)
    if count < sampler.count:
        tokens = sum(len(sample.ids) for sample in samples)
        warn(
            f"gives only {count} of the {sampler.count} samples asked for: "
            f"{tokens} tokens of {sampler.count * sampler.length}. "
            f"Add text, or lower {key}.samples."
        )
    distinct = len({tuple(sample.ids) for sample in samples})
    if 2 * distinct <= len(samples):
        warn(
            f"gives samples that are alike: {len(samples)} of them hold {distinct} different "
            f"texts. If they share a long beginning, raise {key}.seq_len."
        )
