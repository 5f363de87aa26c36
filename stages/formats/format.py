"""`Format`, the base of all checkpoint formats, with what it reads from and writes to."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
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
_DTYPE_KEYS = ("dtype", "torch_dtype")
# The settings of a ReDrafter head. A store has this fact only if it has such a head.
DRAFTER_SETTINGS = Fact[dict[str, Any]]("drafter", "add_drafter")


@dataclass(frozen=True)
class Source:
    """A folder to read, and what its files cannot say."""

    folder: Path
    config: dict[str, Any]
    dtype: str = "auto"
    architecture: Architecture | None = None  # a user's declaration, in the place of the family's
    gpu_arch: str | None = None  # the GPU that rank files were laid out for
    trust_remote_code: bool = False
    dequantize: bool = False
    family: Family | None = None  # a user's own

    @staticmethod
    def at(folder: Path, *fields: Any, **options: Any) -> Source:
        """The source in a folder, with the config that lies there. Other fields are passed on.

        A format whose files have their config within needs no config.json, and `folder` may be
        one of its files.
        """
        file = folder / "config.json"
        config = read_json(file) if file.is_file() else {}
        text_config = config.get("text_config")
        if isinstance(text_config, dict):
            nested = text_config.pop("quantization_config", None)
            if nested and not config.get("quantization_config"):
                config["quantization_config"] = nested
        return Source(folder, config, *fields, **options)

    def family_of(self, config: dict[str, Any]) -> Family:
        return self.family or family_for(config)

    def declaration(self, config: dict[str, Any]) -> Declaration | None:
        """The declared architecture of this config, or None if its table must be discovered."""
        declared = self.family_of(config).rank_files
        architecture = self.architecture
        # The types differ where the declared model lies within a vision model.
        if not architecture and declared and declared.model_type == config.get("model_type"):
            architecture = declared()
        if architecture is None:
            return None
        with reading(self.folder / "config.json", "Restore the model's own file."):
            spec = architecture.spec(config)
            if not self.architecture and not _predicts_tokens(config, spec.tied):
                return None  # a declaration always has such a head
            return Declaration(architecture, spec)

    def model(
        self,
        declaration: Declaration | None,
        config: dict[str, Any] | None,
        stored: object,
        shapes: Shapes | None = None,
    ) -> Model:
        """Describes the model. `stored` is the name of the dtype that the weights have."""
        known = config or {"model_type": declaration and declaration.architecture.model_type}
        family = self.family_of(known)
        with reading(self.folder / "config.json", "Restore the model's own file."):
            runnable = family.runnable(known)
        return Model(
            table=table_for(declaration, runnable, self.folder, self.trust_remote_code, shapes),
            declaration=declaration,
            dtype=self.dtype_for(stored),
            folder=self.folder,
            source_config=config,
            companions=companions_in(self.folder),
            trust_remote_code=self.trust_remote_code,
            family=family,
            vision=vision_for(known),
        )

    def dtype_for(self, stored: object) -> torch.dtype:
        """The dtype that the user asks for, or else the stored one, or else float32."""
        for name in (self.dtype, stored):
            if name in DTYPES:
                dtype: torch.dtype = getattr(torch, str(name))
                return dtype
        return torch.float32


def _predicts_tokens(config: dict[str, Any], is_tied: bool) -> bool:
    """Whether the model has a head that predicts tokens, by the class that it was saved as.

    A model that was saved without a head has one if it is tied.
    """
    saved_class = str((config.get("architectures") or [""])[0])
    if re.search(r"For(Sequence|Token)Classification$|ForQuestionAnswering$", saved_class):
        return False
    is_headless = re.search(r"(?<!Head)Model$", saved_class)
    return is_tied or not is_headless


@dataclass(frozen=True)
class Destination:
    """Where in the output a checkpoint goes."""

    ctx: Context
    folder: str

    def path(self, name: str) -> str:
        return str(PurePosixPath(self.folder) / name)


class Format:
    """The `export` options, and the writer and reader that they belong to.

    A subclass's fields are those options. Writing calls `check`, `ranks`, `shard` and `write` on an
    instance. Reading needs no options, so it calls the class: `claims`, `files`, and then `read`,
    or `model` if the folder has no weights.
    """

    name: ClassVar[str]
    usual_engine: ClassVar[str]  # a key of `ENGINES`
    menu: ClassVar[Menu | None] = None  # the encodings that a budget can choose from

    # Writing.

    def check(self, store: Store) -> None:
        """Refuses what the format cannot hold.

        Most formats have no place for what is particular to rank files.
        """
        if DRAFTER_SETTINGS.get(store):
            raise UserError(f"export={self.name} cannot hold a drafter.")
        if departures := provenance_of(store).departures:
            raise UserError(
                f"export={self.name} would lose the {listed(departures, 'and')} of the rank files."
            )

    def sharding(self, store: Store, parallel: Parallel) -> Sharding:
        """The layout asked for. If the engine's rules refuse it, the error names those that fit."""
        sizes = model_of(store).table.sizes
        return parallel.resolve(
            sizes, SOURCE_SHARDING.get(store), lambda sharding: self.misfit(store, sharding)
        )

    def misfit(self, store: Store, sharding: Sharding) -> str | None:
        """What this sharding cannot split, worded to follow "cannot split", or None if it fits."""
        return None

    def parameters(self, store: Store) -> int:
        """How many of the source's parameters the format's files hold."""
        return model_of(store).table.parameters

    @classmethod
    def kv_size(cls, store: Store) -> KvSize:
        """The size of the model's KV cache in the format's usual engine."""
        return KvSize.of(store, ENGINES[cls.usual_engine].held_for_window)

    def ranks(self, store: Store, parallel: Parallel) -> list[Rank]:
        """The ranks that are each written by themselves. Most formats have none."""
        return []

    def shard(self, store: Store, ctx: Context, parallel: Parallel) -> None:
        """Prepares the store for the parallel layout, or refuses that layout."""
        raise NotImplementedError

    def as_stored(self, store: Store) -> Mapping[str, Entry]:
        """The float weights that its files round further than the store has them.

        They are given by the store's names, with the values that the files will hold. A score is
        measured with these in the place of the store's.
        """
        return {}

    def write(self, store: Store, to: Destination) -> CheckpointView | None:
        """Declares the weight files, and returns the checkpoint as engines see it.

        Of several ranks, only the last one returns that view.
        """
        raise NotImplementedError

    # Reading.

    @classmethod
    def claims(cls, source: Source) -> bool:
        """Whether the source is in this format."""
        raise NotImplementedError

    @classmethod
    def files(cls, source: Source) -> list[Path]:
        """The weight files, and any others that describe them.

        The list is empty if the folder has only its config.
        """
        raise NotImplementedError

    @classmethod
    def tensors_in(cls, file: Path) -> dict[str, Entry] | None:
        """The tensors of a file whose container is this format's own, and None for any other."""
        return None

    @classmethod
    def published(cls, source: Source, model: Model) -> Mapping[WeightInfo, Encoding]:
        """The encodings of a model that is published with only its experts quantized.

        They come from the config alone, for a plan without weights. Any other model gives none.
        """
        return {}

    @classmethod
    def model(cls, source: Source) -> Model:
        """Describes the model from the config alone."""
        raise NotImplementedError

    @classmethod
    def read(cls, source: Source) -> Store:
        raise NotImplementedError

    @classmethod
    def align_with_source(cls, store: Store, source: Store) -> tuple[Store, Store, list[str]]:
        """Puts a checkpoint and its source in terms in which they can be compared.

        Returns both, and the differences that those terms would hide.
        """
        return store, source, []

    @classmethod
    def simulator(cls, store: Store) -> Simulation | None:
        """What runs the files that `store` was read from.

        It is None unless an engine runs them otherwise than transformers would.
        """
        return None


def refuse_bidirectional(store: Store, format: Format) -> None:
    """Refuses is_causal=false, for a format that does not keep the model's own config."""
    if model_of(store).sees_later_tokens:
        raise UserError(
            f"export={format.name} cannot say is_causal=false, by which tokens see the later ones."
        )


def record_left_out(store: Store, kept: Iterable[str], ctx: Context) -> None:
    """Warns of the tensors for which a format's layout has no place, and records them.

    `kept` has the store's names of those that are written.
    """
    model = model_of(store)
    written = {store[name] for name in kept}  # entries, as a tied one has two names
    left_out = [name for name, entry in store.items() if entry not in written]
    tower = {info.weight for info in model.table.stacks["tower"]}
    # `model.unread` names the parts of the source's checkpoint that never got into the store.
    is_tower_unread = any(VISION.search(part) or "mmproj" in part for part in model.unread)
    if is_tower_unread or (tower and tower <= set(left_out)):
        ctx.warn(f"The model's vision tower is left out, so {BLIND}.")
        record(store, is_blind=True)
    others = [name for name in left_out if name not in tower]
    if others:
        ctx.warn(
            f"The files have no place for {listed(others, 'and', limit=3)}, which is left out."
        )
    if left_out:
        record(store, left_out=tuple(left_out))
        forget_floats(store, set(left_out))
    if is_tower_unread:
        # `floats` lists the layers that stay float, by reason. A tower's are under OUTSIDE, and
        # this tower is not written.
        floats = dict(provenance_of(store).floats)
        floats.pop(OUTSIDE, None)
        record(store, floats=floats)


def forget_floats(store: Store, weights: Collection[str]) -> None:
    """Takes weights off the provenance's lists of floats, as they are not written as floats."""
    stored_tensors = model_of(store).table.stored
    gone = {stored.name for stored in stored_tensors if stored.first.weight in weights}
    floats = {}
    for reason, names in provenance_of(store).floats.items():
        remaining = [name for name in names if name not in gone]
        if remaining:
            floats[reason] = remaining
    record(store, floats=floats)


def float_config(store: Store) -> dict[str, Any]:
    """The source's config, true to the store's dtype and head.

    It is silent on how the source's weights were stored.
    """
    model = model_of(store)
    dtype = dtype_name(model.dtype)
    text_config = model.config.get("text_config") or model.config
    untied = {}
    if model.table.tied and not is_tied(store):
        untied["tie_word_embeddings"] = False
        if "tie_embedding" in text_config:  # LFM2's word for it, which would win
            untied["tie_embedding"] = False
    config = _as_float_config(model.config, dtype)
    if not any(key in config for key in _DTYPE_KEYS):
        config["dtype"] = dtype
    return with_text_settings(config, untied) | untied


def _as_float_config(source: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Copies a config and those within it, with `dtype` and without the keys on storage."""
    config: dict[str, Any] = {}
    for key, value in source.items():
        if key in _STORAGE_KEYS:
            continue
        if key in _DTYPE_KEYS:
            config[key] = dtype
        elif key.endswith("_config") and type(value) is dict:
            config[key] = _as_float_config(value, dtype)
        else:
            config[key] = value
    return config
