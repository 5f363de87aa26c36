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
# The files that describe a model and its tokenizer.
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
_MODULES = "[0-9]_*/*"  # the files of sentence-transformers' modules, such as 2_Dense
# The patterns of each kind of weights, in the order of preference.
_KINDS_OF_WEIGHTS = (
    ("model*.safetensors", "rank*.safetensors"),
    ("pytorch_model*.bin", "model.pt", "*rank*.npz"),
)


def local_folder(name: str, key: str) -> Path | None:
    """Returns the local path that a name means, or None if it can only be a Hub id.

    `key` is the option that gave the name, for messages.
    """
    path = Path(name).expanduser()
    if path.is_file() and not matches(path.name.lower(), WHOLE_MODELS):
        raise UserError(f"{key}={name} is a file. Name the folder that holds it.")
    if path.exists():
        return with_its_folder(path)
    if not re.fullmatch(HUB_ID, name, re.ASCII):
        raise UserError(
            f"{key}={name} does not exist. Check the path; a relative one starts at {Path.cwd()}."
        )
    return None


def with_its_folder(path: Path) -> Path:
    """Returns the output folder for a model's file that we wrote, and any other path as it is.

    The folder has that model's tokenizer and its manifest.
    """
    is_whole_model = matches(path.name.lower(), WHOLE_MODELS) and path.is_file()
    if not is_whole_model or not (path.parent / NAME).exists():
        return path
    is_ours = path.name in Manifest.read(path.parent).files
    return path.parent if is_ours else path


def located(name: object, start: Path) -> str:
    """Joins a local name to `start`, so that it is found from anywhere. A Hub id stays as it is."""
    path = start / Path(str(name)).expanduser()
    return str(path) if path.exists() else str(name)


def hub_model(path: object) -> tuple[str, str] | None:
    """Returns the id and the revision of a file or folder in the Hub's cache, or else None.

    The Hub's API cannot tell: a manifest's path may be of a cache that is gone or on another
    machine, and `scan_cache_dir` passes over a whole model if one of its branches was never
    downloaded.
    """
    match = re.search(r"/models--([\w.-]+)/snapshots/(\w+)", any_path(path).as_posix())
    if not match:
        return None
    folder_name, revision = match.groups()
    return folder_name.replace("--", "/"), revision


def public_name(path: object) -> str:
    """Returns the id of a model's folder in the Hub's cache, or the last name of any other path."""
    if model := hub_model(path):
        model_id, revision = model
        if any_path(path).name == revision:  # the model's folder itself, and nothing inside it
            return model_id
    return place(path).public


def at_hand(name: str, revision: str | None, key: str) -> Path:
    """Returns a model's folder, or refuses if that would take a download."""
    from huggingface_hub import try_to_load_from_cache

    if folder := local_folder(name, key):
        return folder
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if not (isinstance(config, str) and weight_files(Path(config).parent)):
        raise UserError(f"{name} is not on this machine.")
    return Path(config).parent


def fetched(name: str, revision: str | None, key: str, only: Sequence[str] | None = None) -> Path:
    """Downloads a Hub model, and returns its folder in the local cache.

    That has one kind of weights and their companions, or just the files that match `only`.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars

    try:
        if only:
            with disable_progress_bars():
                return Path(snapshot_download(name, revision=revision, allow_patterns=list(only)))
        return _fetch_with_weights(name, revision)
    except GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its terms on its Hub page, then run `hf auth login`."
        ) from error
    except Exception as error:
        raise UserError(
            f"{key}={name} is no folder here, "
            f"and cannot be fetched from the Hub ({shorten(cause(error), 160)}). "
            "Check the name and the network, or download the model and name its folder."
        ) from error


def _fetch_with_weights(name: str, revision: str | None) -> Path:
    """Downloads all but a model's weights, and then the first kind of weights that it has."""
    from huggingface_hub import snapshot_download

    ignored = [*WEIGHTS, *_OTHER_RUNTIMES]
    folder = Path(snapshot_download(name, revision=revision, ignore_patterns=ignored))
    index = folder / "model.safetensors.index.json"
    shards = []
    if index.exists():
        shards = sorted(set(read_json(index)["weight_map"].values()))
    for kind in _KINDS_OF_WEIGHTS:
        patterns = [*kind, *shards]
        allowed = [*patterns, _MODULES]
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=allowed))
        for pattern in patterns:
            if any(folder.glob(pattern)):
                return folder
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
        """The bytes still to come of each file. It is empty if the Hub cannot be reached."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        with suppress(Exception), disable_progress_bars():
            to_come = {}
            for file in snapshot_download(self.name, revision=self.revision, dry_run=True):
                size = file.file_size or 0
                to_come[file.filename] = size if file.will_download else 0
            return to_come
        return {}

    def size_of_companions(self) -> int:
        """Returns the bytes to download besides the weights."""
        ignored = (*WEIGHTS, *_OTHER_RUNTIMES)
        return sum(size for name, size in self._files.items() if not matches(name, ignored))

    def size(self) -> int:
        """Returns the bytes to download in all."""
        patterns = (*self._kind_of_weights(), _MODULES)
        weights = sum(size for name, size in self._files.items() if matches(name, patterns))
        return self.size_of_companions() + weights

    def _kind_of_weights(self) -> tuple[str, ...]:
        """Returns the patterns of the first kind of weights that the model has."""
        any_shards = ("*.safetensors",)  # an index may give its shards any names
        for kind in (*_KINDS_OF_WEIGHTS, any_shards):
            if any(matches(name, kind) for name in self._files):
                return kind
        return ()


def folder_of(name: str, key: str, revision: str | None = None) -> Path:
    """Returns the folder of a local or a Hub model, which is downloaded if need be."""
    return local_folder(name, key) or fetched(name, revision, key)
