"""What a checkpoint format does."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from pipeline.context import Context
from pipeline.entry import Entry
from pipeline.errors import UserError, listed, reading
from pipeline.files import read_json
from pipeline.lazy import torch
from pipeline.ranks import Rank
from pipeline.store import Fact, Store
from pipeline.tensorfile import dtype_name
from stages.engines import ENGINES
from stages.engines.checkpoint_view import CheckpointView
from stages.families import family_for, vision_for
from stages.models.anatomy import VISION
from stages.models.architecture import Architecture
from stages.models.discovery import OUTSIDE, Shapes
from stages.models.family import Family
from stages.models.kv_size import KvSize
from stages.models.live import with_text_settings
from stages.models.model import Declaration, Model, is_tied, model_of, table_for
from stages.models.provenance import BLIND, provenance_of, record
from stages.models.sharding import SOURCE_SHARDING, Parallel, Sharding
from stages.models.table import WeightInfo
from stages.numerics.grids import Encoding
from stages.passes.simulation import Simulation
from stages.schemes.menu import Menu
from stages.sources.companions import companions_in

DTYPES = ("float16", "bfloat16", "float32")
_STORAGE_KEYS = ("quantization_config", "transformers_weights", "expert_dtype")
DRAFTER_SETTINGS = Fact[dict[str, Any]]("drafter", "add_drafter")


@dataclass(frozen=True)
class Source:
    """A folder to read, and what its files cannot say."""

    folder: Path
    config: dict[str, Any]
    dtype: str = "auto"
    architecture: Architecture | None = None
    gpu_arch: str | None = None
    trust_remote_code: bool = False
    dequantize: bool = False
    family: Family | None = None  # a user's own

    @staticmethod
    def at(folder: Path, *given: Any, **options: Any) -> Source:
        """A format whose files have their config within needs no config.json, and one of them may be named."""
        file = folder / "config.json"
        config = read_json(file) if file.is_file() else {}
        if isinstance(text := config.get("text_config"), dict) and (
            nested := text.pop("quantization_config", None)
        ):
            config["quantization_config"] = config.get("quantization_config") or nested
        return Source(folder, config, *given, **options)

    def family_of(self, config: dict[str, Any]) -> Family:
        return self.family or family_for(config)

    def declaration(self, config: dict[str, Any]) -> Declaration | None:
        declared = self.family_of(config).rank_files
        is_bare = declared and declared.model_type == config.get(
            "model_type"
        )  # and not within a vision model
        family = self.architecture or (declared() if declared and is_bare else None)
        with reading(self.folder / "config.json", "Restore the model's own file."):
            if family is None:
                return None
            spec, saved = family.spec(config), str((config.get("architectures") or [""])[0])
            # A declaration has a head that predicts tokens. A model that was saved without it has one if it is tied.
            has_other_head = re.search(
                r"For(Sequence|Token)Classification$|ForQuestionAnswering$", saved
            )
            is_headless = re.search(r"(?<!Head)Model$", saved) and not spec.tied
            return (
                None
                if (has_other_head or is_headless) and not self.architecture
                else Declaration(family, spec)
            )

    def model(
        self,
        declaration: Declaration | None,
        config: dict[str, Any] | None,
        stored: object,
        shapes: Shapes | None = None,
    ) -> Model:
        """`stored` is the dtype that the weights have."""
        folder, trusted = self.folder, self.trust_remote_code
        known = config or {"model_type": declaration and declaration.architecture.model_type}
        family = self.family_of(known)
        with reading(folder / "config.json", "Restore the model's own file."):
            runnable = family.runnable(known)
        table = table_for(declaration, runnable, folder, trusted, shapes)
        model = Model(
            table,
            declaration,
            self.dtype_for(stored),
            folder,
            config,
            companions_in(folder),
            trusted,
        )
        return replace(model, family=family, vision=vision_for(known))

    def dtype_for(self, stored: object) -> torch.dtype:
        name = next((name for name in (self.dtype, stored) if name in DTYPES), "float32")
        dtype: torch.dtype = getattr(torch, str(name))
        return dtype


@dataclass(frozen=True)
class Destination:
    """Where in the output a checkpoint goes."""

    ctx: Context
    folder: str

    def path(self, name: str) -> str:
        return str(PurePosixPath(self.folder) / name)


class Format:
    """The `export` options, and the writer and reader that they belong to."""

    name: ClassVar[str]
    usual_engine: ClassVar[str]
    menu: ClassVar[Menu | None] = None  # for a budget

    # Writing.

    def check(self, store: Store) -> None:
        """Refuses what the format cannot hold. Most have no place for what is particular to rank files."""
        if DRAFTER_SETTINGS.get(store):
            raise UserError(f"export={self.name} cannot hold a drafter.")
        if departures := provenance_of(store).departures:
            raise UserError(
                f"export={self.name} would lose the {listed(departures, 'and')} of the rank files."
            )

    def sharding(self, store: Store, parallel: Parallel) -> Sharding:
        """The layout asked for or, if the engine's rules refuse it, an error that names those that fit."""
        return parallel.resolve(
            model_of(store).table.sizes, SOURCE_SHARDING.get(store), lambda s: self.misfit(store, s)
        )

    def misfit(self, store: Store, sharding: Sharding) -> str | None:
        """What cannot be split so, worded to follow "cannot split"."""
        return None

    def parameters(self, store: Store) -> int:
        """How many of the source's weights it keeps."""
        return model_of(store).table.parameters

    @classmethod
    def kv_size(cls, store: Store) -> KvSize:
        """In its usual engine."""
        return KvSize.of(store, ENGINES[cls.usual_engine].held_for_window)

    def ranks(self, store: Store, parallel: Parallel) -> list[Rank]:
        return []

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        raise NotImplementedError

    def as_stored(self, store: Store) -> Mapping[str, Entry]:
        """The float weights that its files round further than the store has them."""
        return {}

    def write(self, store: Store, to: Destination) -> CheckpointView | None:
        """The weight files. Of several ranks, only the last one gives the view of the whole."""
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
    def tensors_in(cls, file: Path) -> dict[str, Entry] | None:
        """Of a file whose container is this format's own."""
        return None

    @classmethod
    def published(cls, source: Source, model: Model) -> Mapping[WeightInfo, Encoding]:
        """The experts' encodings, where the config alone tells that nothing else is quantized."""
        return {}

    @classmethod
    def model(cls, source: Source) -> Model:
        """From the config alone."""
        raise NotImplementedError

    @classmethod
    def read(cls, source: Source) -> Store:
        raise NotImplementedError

    @classmethod
    def align_with_source(cls, store: Store, source: Store) -> tuple[Store, Store, list[str]]:
        """Both in terms in which they can be compared, and the differences that those terms would hide."""
        return store, source, []

    @classmethod
    def simulator(cls, store: Store) -> Simulation | None:
        """Runs the files that `store` was read from, where an engine does not run them as transformers would."""
        return None


def refuse_bidirectional(store: Store, format: Format) -> None:
    """For a format that does not keep the model's own config."""
    if model_of(store).sees_later_tokens:
        raise UserError(
            f"export={format.name} cannot say is_causal=false, by which tokens see the later ones."
        )


def record_left_out(store: Store, kept: Iterable[str], ctx: Context) -> None:
    """The tensors for which a format's layout has no place."""
    model, written = model_of(store), {store[name] for name in kept}
    left = [name for name, entry in store.items() if entry not in written]
    tower = {info.weight for info in model.table.stacks["tower"]}
    is_unread = any(VISION.search(part) or "mmproj" in part for part in model.unread)
    if is_unread or (tower and tower <= set(left)):
        ctx.warn(f"The model's vision tower is left out, so {BLIND}.")
        record(store, is_blind=True)
    if others := [name for name in left if name not in tower]:
        ctx.warn(
            f"The files have no place for {listed(others, 'and', limit=3)}, which is left out."
        )
    if left:
        record(store, left_out=tuple(left))
        forget_floats(store, set(left))
    if is_unread:
        record(
            store,
            floats={
                why: names for why, names in provenance_of(store).floats.items() if why != OUTSIDE
            },
        )


def forget_floats(store: Store, weights: Collection[str]) -> None:
    """Those that are not written as floats after all."""
    gone = {
        stored.name for stored in model_of(store).table.stored if stored.first.weight in weights
    }
    floats = {
        why: [name for name in names if name not in gone]
        for why, names in provenance_of(store).floats.items()
    }
    record(store, floats={why: names for why, names in floats.items() if names})


def float_config(store: Store) -> dict[str, Any]:
    """The source's config, true to the store's dtype and head, and silent on how its weights were stored."""
    model, dtype = model_of(store), dtype_name(model_of(store).dtype)
    text_config = model.config.get("text_config") or model.config
    ties = [
        "tie_word_embeddings",
        *text_config.keys() & {"tie_embedding"},
    ]  # LFM2's word for it, which would win
    untied = dict.fromkeys(ties, False) if model.table.tied and not is_tied(store) else {}

    def corrected(source: dict[str, Any]) -> dict[str, Any]:
        config = {key: value for key, value in source.items() if key not in _STORAGE_KEYS}
        inner = {
            key: corrected(value)
            for key, value in config.items()
            if key.endswith("_config") and type(value) is dict
        }
        return config | inner | {key: dtype for key in ("dtype", "torch_dtype") if key in config}

    config = corrected(model.config)
    config |= {} if config.keys() & {"dtype", "torch_dtype"} else {"dtype": dtype}
    return with_text_settings(config, untied) | untied
