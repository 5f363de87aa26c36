"""The `data` options, and the rows that they name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path
from typing import Any

from pipeline.context import Context
from pipeline.errors import UserError, cause
from pipeline.options import Count, Location
from pipeline.work import Work
from stages.data.columns import Columns
from stages.data.demo_text import TEXT
from stages.data.files import data_files, is_of_split, kind_of, read_rows, text_prefix
from stages.data.samples import Samples
from stages.data.sampling import Sampler, TextModel


@dataclass(frozen=True)
class Data:
    path: Location = None
    column: str | None = None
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
        files = self._local_files(ctx, key)

        def sample() -> list[list[int]]:
            sampler = Sampler(
                model, self.samples, length, ctx.seed if self.shuffle else None, f"{key}.path={self.path}"
            )
            if self.path is None:
                return sampler.consecutive(lambda count: (TEXT * 16)[:count])
            if len(files) == 1 and kind_of(files[0]) == ".txt" and not self.shuffle:
                found = sampler.consecutive(lambda count: text_prefix(files[0], count))
            else:
                found = sampler.from_rows(self._rows(files, Columns(self.column, self.separator, key), key))
            if len(found) < self.samples:
                ctx.warn(
                    f"{self.path} gives only {len(found)} of the {self.samples} samples asked for: "
                    f"{sum(map(len, found))} tokens of {self.samples * length}. Add text, or lower {key}.samples."
                )
            return found

        return Samples(Work(f"read {key}", sample), self.samples * length)

    def _local_files(self, ctx: Context, key: str) -> list[Path]:
        if self.cache_dir and Path(self.cache_dir).expanduser().exists():
            ctx.input(Path(self.cache_dir).expanduser())
        if self.path is None:
            return []
        path = Path(self.path).expanduser()
        if not (path.exists() or kind_of(path) or self.path.startswith((".", "/", "~")) or len(path.parts) > 2):
            ctx.remote.append(self.path)
            for file in sorted(glob(self.files or "", recursive=True)):  # the path may name a loader, such as json
                ctx.input(Path(file))
            return []
        files = data_files(ctx.input(path), self.files, key)
        chosen = [file for file in files if is_of_split(file.relative_to(path), self.split)] or files
        if len(chosen) < len(files):
            ctx.warn(f"Of the {len(files)} files in {path}, only the {len(chosen)} named for {self.split} are read.")
        return [ctx.input(file) for file in chosen]

    def _rows(self, files: list[Path], columns: Columns, key: str) -> Iterator[Any]:
        for file in files:
            yield from read_rows(file, columns)
        if not files:
            yield from columns.of_dataset(self._download(key), str(self.path))

    def _download(self, key: str) -> Any:
        import datasets

        cache = self.cache_dir and str(Path(self.cache_dir).expanduser())
        try:
            return datasets.load_dataset(self.path, self.name, data_files=self.files, split=self.split, cache_dir=cache)
        except Exception as error:
            raise UserError(
                f"Cannot fetch the dataset {self.path} ({cause(error)}). "
                f"Name a local file instead: {key}.path=my_text.txt (or .jsonl, .json, .csv, .parquet)."
            ) from error
