"""The `data` options, and the rows that they name."""

from __future__ import annotations

from dataclasses import dataclass, replace
from glob import glob
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pipeline.context import Context
from pipeline.errors import UserError, cause
from pipeline.options import Count, Location, Locations
from pipeline.work import Work
from stages.data.columns import Columns
from stages.data.demo_text import TEXT
from stages.data.files import data_files, is_of_split, kind_of, read_rows, text_prefix
from stages.data.samples import Samples
from stages.data.sampling import Sampler, TextModel

_SPLITS = ("train", "validation", "valid", "test")


@dataclass(frozen=True)
class Data:
    """The `data` options."""

    path: Locations = None
    column: str | tuple[str, ...] | None = None
    samples: Count = 128
    seq_len: Count | None = None
    shuffle: bool = True
    separator: str | None = None
    name: str | None = None
    split: str = "train"
    files: str | None = None
    cache_dir: Location = None

    def plan(self, model: TextModel, ctx: Context, key: str, usual_length: int = 512) -> Samples:
        """Checks what it can without reading any data. `key` is where these options are in the recipe."""
        if self.path is None and not model.is_demo:
            preset = replace(
                self, path="abisee/cnn_dailymail", name=self.name or "3.0.0", column=self.column or "article"
            )
            return preset.plan(model, ctx, key, usual_length)
        length = self.seq_len or min(usual_length, model.positions)
        if length > model.positions:
            raise UserError(f"{key}.seq_len={length} is more than the model's {model.positions} positions.")
        if self.separator not in (None, "tab") and len(self.separator or "") != 1:
            raise UserError(f"{key}.separator must be one character, or the word tab.")
        paths = self.path if isinstance(self.path, tuple) else (self.path,)
        if not 0 < len(paths) <= self.samples:
            raise UserError(f"{key}.path names {len(paths)} sources. Name at least one, and at most {key}.samples.")
        if self.cache_dir and Path(self.cache_dir).expanduser().exists():
            ctx.input(Path(self.cache_dir).expanduser())
        sources = [(path, self._local_files(path, ctx, key)) for path in paths]

        if self.separator and not any(kind_of(file) in (".csv", ".tsv") for _, files in sources for file in files):
            raise UserError(f"{key}.separator is for .csv and .tsv files, and {key}.path has none. Leave it out.")

        asked = (self.column,) if isinstance(self.column, str) else self.column or ()

        def sample() -> list[list[int]]:
            found = []
            for number, (path, files) in enumerate(sources):
                count = len(range(number, self.samples, len(sources)))
                sampler = Sampler(model, count, length, ctx.seed if self.shuffle else None, f"{key}.path={path}")
                found.append(self._drawn(sampler, path, files, Columns(asked, self.separator, key, len(sources) > 1)))
                if path:
                    _warn_of_poor_samples(found[-1], sampler, path, key, ctx)
            return [ids for turn in zip_longest(*found) for ids in turn if ids]

        return Samples(Work(f"read {key}", sample), self.samples * length)

    def _local_files(self, name: str | None, ctx: Context, key: str) -> list[Path]:
        if name is None:
            return []
        path = Path(name).expanduser()
        if not (path.exists() or kind_of(path) or name.startswith((".", "/", "~")) or len(path.parts) > 2):
            ctx.remote.append(name)
            for file in sorted(glob(self.files or "", recursive=True)):  # the path may name a loader, such as json
                ctx.input(Path(file))
            return []
        if not path.exists() and "," in name:
            raise UserError(f"{name} does not exist. For several sources write '{key}.path=[{name}]'; -m sweeps them.")
        files = data_files(ctx.input(path), self.files, key)
        chosen = [file for file in files if is_of_split(file.relative_to(path), self.split)]
        # `evaluate` has no key for its split, and the default one asks for no particular files.
        if not chosen and path.is_dir() and self.split != "train" and key == "data" and not self.files:
            raise UserError(f"No file in {path} is named for {key}.split={self.split}. Correct it, or name a file.")
        if 0 < len(chosen) < len(files):
            ctx.warn(f"Of the {len(files)} files in {path}, only the {len(chosen)} named for {self.split} are read.")
        named = (split for split in _SPLITS for file in files if is_of_split(file.relative_to(path), split))
        if not chosen and not self.files and (other := next(named, None)):
            raise UserError(
                f"{path} has files named for {other}, and none for {self.split}. Name a file in {key}.path."
            )
        return [ctx.input(file) for file in chosen or files]

    def _drawn(self, sampler: Sampler, path: str | None, files: list[Path], columns: Columns) -> list[list[int]]:
        if path is None:
            return sampler.consecutive(lambda count: (TEXT * 16)[:count])
        if not files:
            return sampler.from_rows(columns.of_dataset(self._download(path, columns.key), path))
        if len(files) == 1 and kind_of(files[0]) == ".txt" and not self.shuffle:
            columns.refuse_without_columns(path)
            return sampler.consecutive(lambda count: text_prefix(files[0], count))
        return sampler.from_rows(row for file in files for row in read_rows(file, columns))

    def _download(self, path: str, key: str) -> Any:
        import datasets

        cache = self.cache_dir and str(Path(self.cache_dir).expanduser())
        try:
            return datasets.load_dataset(path, self.name, data_files=self.files, split=self.split, cache_dir=cache)
        except Exception as error:
            raise UserError(
                f"Cannot fetch the dataset {path} ({cause(error)}). "
                f"Name a local file instead: {key}.path=my_text.txt (or .jsonl, .json, .csv, .parquet)."
            ) from error


def _warn_of_poor_samples(found: list[list[int]], sampler: Sampler, path: str, key: str, ctx: Context) -> None:
    if len(found) < sampler.count:
        ctx.warn(
            f"{path} gives only {len(found)} of the {sampler.count} samples asked for: {sum(map(len, found))} tokens "
            f"of {sampler.count * sampler.length}. Add text, or lower {key}.samples."
        )
    if 2 * (distinct := len(set(map(tuple, found)))) <= len(found):
        ctx.warn(
            f"The samples of {path} are alike: {len(found)} of them hold {distinct} different texts. "
            f"If they share a long beginning, such as a system prompt, raise {key}.seq_len."
        )
