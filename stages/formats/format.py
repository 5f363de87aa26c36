"""What a checkpoint format does."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from pipeline.context import Context
from pipeline.errors import UserError, listed, reading
from pipeline.files import read_json
from pipeline.lazy import torch
from pipeline.ranks import Rank
from pipeline.store import Store
from pipeline.tensorfile import dtype_name
from stages.formats.parallel import Parallel, Sharding
from stages.models.architecture import Architecture
from stages.models.families import FAMILIES
from stages.models.model import Model, model_of
from stages.models.spec import EMBEDDING, HEAD, Module, Spec
from stages.numerics.grids import Encoding
from stages.numerics.quantized import Quantized

_COMPANIONS = (
    "tokenizer*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json", "*.model", "*.tiktoken",
    "chat_template*", "additional_chat_templates/*", "generation_config.json", "*.py",
)  # fmt: skip
DTYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Source:
    """A folder to read, and what its files cannot say."""

    folder: Path
    config: dict[str, Any]
    dtype: str = "auto"
    architecture: Architecture | None = None
    gpu_arch: str | None = None
    trust_remote_code: bool = False

    @staticmethod
    def at(folder: Path, **options: Any) -> Source:
        if not (folder / "config.json").is_file():
            raise UserError(f"{folder} has no config.json. Name the folder that holds the model's files.")
        return Source(folder, read_json(folder / "config.json"), **options)

    def family(self, config: dict[str, Any]) -> tuple[Architecture, Spec]:
        kind = config.get("model_type")
        family = self.architecture or next((each() for each in FAMILIES if each.model_type == kind), None)
        if family is None:
            raise UserError(
                f"{self.folder} has the model_type {kind!r}, which is not supported. "
                f"The families are {listed((each.model_type for each in FAMILIES), 'and', limit=20)}; "
                "model.architecture adds your own, which inspect and verify import with --trust."
            )
        with reading(self.folder / "config.json", "Restore the model's own file."):
            return family, family.spec(config)

    def model(self, family: Architecture, spec: Spec, config: dict[str, Any] | None, stored: object) -> Model:
        """`stored` is the dtype that the weights have."""
        name = self.dtype if self.dtype != "auto" else stored if stored in DTYPES else "float32"
        companions = sorted({path for pattern in _COMPANIONS for path in self.folder.glob(pattern) if path.is_file()})
        return Model(
            family, spec, getattr(torch, str(name)), self.folder, config, tuple(companions), self.trust_remote_code
        )


@dataclass(frozen=True)
class Destination:
    """Where in the output a checkpoint goes."""

    ctx: Context
    folder: str

    def path(self, name: str) -> str:
        return str(PurePosixPath(self.folder) / name)

    def finish(self, store: Store, name: str, command: str, **facts: Any) -> None:
        """Adds the tokenizer, and tells the manifest what was written and how to use it."""
        model, session = model_of(store), self.ctx.session
        for path in model.companions:
            self.ctx.save(self.path(str(path.relative_to(model.folder))), path)
        session.checkpoints[self.path(".")] = {"format": name, "solved": store.facts.get("solved", False), **facts}
        session.commands.append(command.replace("DIR", shlex.quote(str(session.settings.output / self.folder))))


class Format:
    name: ClassVar[str]

    # Writing.

    def sharding(self, store: Store, parallel: Parallel) -> Sharding:
        """The layout asked for or, if the engine's rules refuse it, an error that names those that fit."""
        return parallel.resolve(
            model_of(store).spec, store.facts.get("source_sharding"), lambda s: self.misfit(store, s)
        )

    def misfit(self, store: Store, sharding: Sharding) -> str | None:
        """What cannot be split so, worded to follow "cannot split"."""
        return None

    def ranks(self, store: Store, parallel: Parallel) -> list[Rank]:
        return []

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        raise NotImplementedError

    def write(self, store: Store, to: Destination) -> None:
        raise NotImplementedError

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        raise NotImplementedError

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        """The weight files, and any others that describe them. None at all if the folder has only its config."""
        raise NotImplementedError

    @classmethod
    def model(cls, source: Source) -> Model:
        """From the config alone."""
        raise NotImplementedError

    @classmethod
    def read(cls, source: Source) -> Store:
        raise NotImplementedError


def encodings_of(store: Store) -> dict[Module, Encoding]:
    weights = ((module, store.get(module.weight)) for module in model_of(store).spec.modules)
    return {module: weight.encoding for module, weight in weights if isinstance(weight, Quantized)}


def is_tied(store: Store) -> bool:
    return store[HEAD.weight] is store[EMBEDDING.weight]


def float_config(store: Store) -> dict[str, Any]:
    """The source's config, true to the store's dtype and head, and silent on quantization."""
    model = model_of(store)
    config = {key: value for key, value in model.config.items() if key != "quantization_config"}
    config |= dict.fromkeys(
        [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"], dtype_name(model.dtype)
    )
    return config | ({"tie_word_embeddings": False} if model.spec.tied and not is_tied(store) else {})
