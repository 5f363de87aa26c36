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
    path: str
    files: tuple[Path, ...]  # none for a Hub dataset
    columns: Columns
    selection: Selection

    @property
    def name(self) -> Text:
        return place(self.path) if self.files else Text(self.path, self.path)

    @property
    def may_hold_chats(self) -> bool:
        return not self.files or any(kind_of(file) != ".txt" for file in self.files)

    def draw(self, sampler: Sampler) -> list[Sample]:
        files = self.files
        if len(files) == 1 and kind_of(files[0]) == ".txt" and sampler.seed is None:
            self.columns.refuse_without_columns(self.path)
            return sampler.consecutive(lambda count: text_prefix(files[0], count))
        return sampler.from_rows(self.rows())

    def rows(self) -> Iterator[Any]:
        if not self.files:
            return self.columns.of_dataset(self._download(), self.path)
        return (row for file in self.files for row in read_rows(file, self.columns))

    def _download(self) -> Any:
        import datasets

        chosen = self.selection
        cache = chosen.cache_dir and str(Path(chosen.cache_dir).expanduser())
        try:
            return datasets.load_dataset(
                self.path, chosen.name, data_files=chosen.files, split=chosen.split, cache_dir=cache
            )
        except Exception as error:
            raise UserError(
                f"Cannot fetch the dataset {self.path} ({cause(error)}). "
                f"Name a local file instead: {self.columns.key}.path=my_text.txt (or .jsonl, .json, .csv, .parquet)."
            ) from error


def sources(
    path: str | tuple[str, ...] | None,
    column: str | tuple[str, ...] | None,
    separator: str | None,
    selection: Selection,
    ctx: Context,
    key: str,
) -> list[Source | None]:
    """One for each path, and None for the shipped corpus. It checks what it can without reading any data."""
    paths = path if isinstance(path, tuple) else (MIXED if path is None else path,)
    if not paths:
        raise UserError(f"{key}.path is an empty list. Name at least one source, or leave it out.")
    if path and MIXED in paths and Path(MIXED).exists():
        raise UserError(
            f"{key}.path={MIXED} is the shipped text, and ./{MIXED} exists too. "
            f"Write ./{MIXED} for that one. For the shipped text alone, name no {key}.path or preset."
        )
    if separator not in (None, "tab") and len(separator or "") != 1:
        raise UserError(f"{key}.separator must be one character, or the word tab.")
    columns = Columns(
        (column,) if isinstance(column, str) else column or (), separator, key, len(paths) > 1
    )
    found = [
        None
        if name == MIXED
        else Source(name, tuple(_local_files(name, selection, ctx, key)), columns, selection)
        for name in paths
    ]
    if separator and not any(
        kind_of(file) in (".csv", ".tsv") for each in found if each for file in each.files
    ):
        raise UserError(
            f"{key}.separator is for .csv and .tsv files, and {key}.path has none. Leave it out."
        )
    if column and not any(found):
        raise UserError(
            f"{key}.column selects nothing in the shipped text. Leave it out, or name yours in {key}.path."
        )
    return found


def _local_files(name: str, selection: Selection, ctx: Context, key: str) -> list[Path]:
    path, split = Path(name).expanduser(), selection.split
    looks_local = (
        name.startswith((".", "~")) or "\\" in name or is_anchored(name) or len(path.parts) > 2
    )
    if not (path.exists() or kind_of(path) or looks_local):
        local = sorted(
            glob(selection.files or "", recursive=True)
        )  # the path may name a loader, such as json
        ctx.remote += [name, selection.files] if selection.files and not local else [name]
        for file in local:
            ctx.input(Path(file))
        return []
    if not path.exists() and "," in name:
        raise UserError(
            f"{name} does not exist. For several sources write '{key}.path=[{name}]'; -m sweeps them."
        )
    files = data_files(ctx.input(path), selection.files, key)
    if key == "evaluate" and not all(
        any(is_of_split(file.relative_to(path), s) for s in _SPLITS) for file in files
    ):
        others = [
            each.name for each in sorted(path.glob("[!.]*")) if each.is_file() and not kind_of(each)
        ]
        if others:
            message = "Not scored, as their types are not read: {} in {}. Save text as .txt."
            ctx.warn(sentence(message, private(listed(others, "and"), "some files"), path))
        return [ctx.input(file) for file in files]  # kinds of text, and not the splits of a dataset
    chosen = [file for file in files if is_of_split(file.relative_to(path), split)]
    # `evaluate` has no key for its split, and the default one asks for no particular files.
    if not chosen and path.is_dir() and split != "train" and key == "data" and not selection.files:
        raise UserError(
            f"No file in {path} is named for {key}.split={split}. Correct it, or name a file."
        )
    if 0 < len(chosen) < len(files):
        message = "Of the {} files in {}, only the {} named for {} are read."
        ctx.warn(sentence(message, len(files), path, len(chosen), split))
    named = (
        each for each in _SPLITS for file in files if is_of_split(file.relative_to(path), each)
    )
    if not chosen and not selection.files and (other := next(named, None)):
        raise UserError(
            f"{path} has files named for {other}, and none for {split}. Name a file in {key}.path."
        )
    return [ctx.input(file) for file in chosen or files]


def names_of(named: Iterable[Source | None]) -> tuple[str, ...]:
    """For the public."""
    return tuple(source.name.public if source else MIXED for source in named)


def warn_of_poor_samples(
    found: list[Sample], sampler: Sampler, source: Source, ctx: Context
) -> None:
    key = source.columns.key

    def warn(message: str) -> None:
        ctx.warn(sentence("{} {}", source.name, message))

    for change in sampler.changes:
        warn(f"holds chats. {change}.")
    if lost := sampler.cut_off:
        warn(
            f"has {len(lost)} rows that are cut short, which leaves at least {sum(lost):,} tokens unscored. "
            f"A chat is scored up to {sampler.longest_chat:,} tokens, and a row of ids up to {key}.seq_len."
        )
    if (count := sampler.windows_in(found)) < sampler.count:
        warn(
            f"gives only {count} of the {sampler.count} samples asked for: "
            f"{sum(len(each.ids) for each in found)} tokens of {sampler.count * sampler.length}. "
            f"Add text, or lower {key}.samples."
        )
    if 2 * (distinct := len({tuple(each.ids) for each in found})) <= len(found):
        warn(
            f"gives samples that are alike: {len(found)} of them hold {distinct} different texts. "
            f"If they share a long beginning, raise {key}.seq_len."
        )
