"""From what a user names, a folder or a Hub id, to a folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from textwrap import shorten

from pipeline.errors import UserError, cause
from pipeline.files import read_json
from pipeline.manifest import NAME, Manifest
from pipeline.text import any_path, place
from stages.sources.companions import TOKENIZER, WEIGHTS, WHOLE_MODELS, matches
from stages.sources.shards import weight_files

HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"
CONFIG = (
    "config.json",
    "source_config.json",
    "adapter_config.json",
    "generation_config.json",
    NAME,
    *TOKENIZER,
    "*processor_config.json",
)
_OTHER_RUNTIMES = ("onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*", "checkpoint-*/*")
_MODULES = "[0-9]_*/*"  # an embedding model's further ones
_WEIGHTS = (
    ("model*.safetensors", "rank*.safetensors"),
    ("pytorch_model*.bin", "model.pt", "*rank*.npz"),
)


def local_folder(name: str, key: str) -> Path | None:
    """None if the name can only be a Hub id."""
    path = Path(name).expanduser()
    if path.is_file() and not matches(path.name.lower(), WHOLE_MODELS):
        raise UserError(f"{key}={name} is a file. Name the folder that holds it.")
    if not path.exists() and not re.fullmatch(HUB_ID, name, re.ASCII):
        raise UserError(
            f"{key}={name} does not exist. Check the path; a relative one starts at {Path.cwd()}."
        )
    return with_its_folder(path) if path.exists() else None


def with_its_folder(path: Path) -> Path:
    """A file of ours stands for its output, which has its tokenizer and its manifest."""
    is_ours = (
        matches(path.name.lower(), WHOLE_MODELS)
        and path.is_file()
        and (path.parent / NAME).exists()
    )
    return path.parent if is_ours and path.name in Manifest.read(path.parent).files else path


def located(name: object, start: Path) -> str:
    """So that a local folder is found from anywhere. A Hub id stays as it is."""
    return str(path if (path := start / Path(str(name)).expanduser()).exists() else name)


def hub_model(path: object) -> tuple[str, str] | None:
    """The id and the revision of a file or folder in the Hub's cache.

    The Hub's API cannot tell: a manifest's path may be of a cache that is gone or on another machine, and
    `scan_cache_dir` passes over a whole model if one of its branches was never downloaded.
    """
    found = re.search(r"/models--([\w.-]+)/snapshots/(\w+)", any_path(path).as_posix())
    return (found[1].replace("--", "/"), found[2]) if found else None


def public_name(path: object) -> str:
    """Of a model's folder in the Hub's cache, its id. Of any other path, its last name."""
    found = hub_model(path)
    return found[0] if found and any_path(path).name == found[1] else place(path).public


def at_hand(name: str, revision: str | None, key: str) -> Path:
    """A model's folder, if that takes no download."""
    from huggingface_hub import try_to_load_from_cache

    if folder := local_folder(name, key):
        return folder
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if not (isinstance(config, str) and weight_files(Path(config).parent)):
        raise UserError(f"{name} is not on this machine.")
    return Path(config).parent


def fetched(name: str, revision: str | None, key: str, only: Sequence[str] | None = None) -> Path:
    """A Hub model's folder in the local cache: with one kind of weights, or with `only` some files."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars

    try:
        if only:
            with disable_progress_bars():
                return Path(snapshot_download(name, revision=revision, allow_patterns=list(only)))
        folder = Path(
            snapshot_download(name, revision=revision, ignore_patterns=[*WEIGHTS, *_OTHER_RUNTIMES])
        )
        index = folder / "model.safetensors.index.json"
        shards = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else []
        for weights in _WEIGHTS:
            patterns = [*weights, *shards, _MODULES]
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
            if any(any(folder.glob(pattern)) for pattern in (*weights, *shards)):
                break
    except GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its terms on its Hub page, then run `hf auth login`."
        ) from error
    except Exception as error:
        raise UserError(
            f"{key}={name} is no folder here, and cannot be fetched from the Hub ({shorten(cause(error), 160)}). "
            "Check the name and the network, or download the model and name its folder."
        ) from error
    return folder


@dataclass(frozen=True)
class Download:
    """What `fetched` would add to the Hub's cache."""

    name: str
    revision: str | None

    @property
    def place(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE).absolute()

    @cached_property
    def _files(self) -> dict[str, int]:
        """With the bytes that are still to come. Where the Hub cannot be reached, none will."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        with suppress(Exception), disable_progress_bars():
            files = snapshot_download(self.name, revision=self.revision, dry_run=True)
            return {each.filename: (each.file_size or 0) * each.will_download for each in files}
        return {}

    def size_of_companions(self) -> int:
        return sum(
            count
            for name, count in self._files.items()
            if not matches(name, (*WEIGHTS, *_OTHER_RUNTIMES))
        )

    def size(self) -> int:
        kinds = (*_WEIGHTS, ("*.safetensors",))  # an index may give its shards any names
        patterns = next(
            (each for each in kinds if any(matches(name, each) for name in self._files)), ()
        )
        weights = (
            count for name, count in self._files.items() if matches(name, (*patterns, _MODULES))
        )
        return self.size_of_companions() + sum(weights)


def folder_of(name: str, key: str, revision: str | None = None) -> Path:
    return local_folder(name, key) or fetched(name, revision, key)
