"""The load stage."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pipeline import Context, Stage, Store
from pipeline.errors import UserError, listed, refuse
from pipeline.manifest import Manifest
from pipeline.options import Builder, Location, Revision
from pipeline.text import private, sentence
from pipeline.work import Cost, Work
from stages.families.demo import NOTICE, demo_model
from stages.formats.checkpoint import format_of, no_weights, open_checkpoint
from stages.formats.format import Source
from stages.formats.gguf.converted import lay_out_like
from stages.formats.hf.folder import HuggingFace
from stages.formats.statistics_files import SAVED_STATISTICS, file_name
from stages.formats.trtllm.format import TrtLlm
from stages.models.architecture import Architecture
from stages.models.family import Family
from stages.models.merging import merge_adapter, trained_vocabulary
from stages.models.model import (
    BEFORE_ADAPTER,
    FILES_READ,
    LOADER,
    MODEL,
    SOURCE,
    change_model,
    is_tied,
    model_of,
    refuse_quantized,
)
from stages.models.provenance import provenance_of, record
from stages.sources import hub
from stages.sources.adapter import CONFIG, WEIGHTS, Adapter, read_adapter, refuse_mlx_adapter
from stages.sources.cards import CARD, card_facts
from stages.sources.companions import (
    TOKENIZER,
    companions_in,
    is_linked_out,
    others_in,
    tokenizer_files,
)
from stages.sources.shards import weight_sets

Dtype = Literal["auto", "float16", "bfloat16", "float32"]


@dataclass(frozen=True)
class Checkpoint:
    """The `model` options."""

    path: Location = None
    revision: Revision = None
    trust_remote_code: bool = False
    architecture: Architecture | None = None
    gpu_arch: str | None = None
    adapter: Location = None
    dequantize: bool = False
    family: Family | None = None

    def open(self, ctx: Context, dtype: str, key: str) -> Store:
        """A Hub model is planned from its config first, and downloaded only once the whole job has been checked."""
        folder = (
            demo_model(ctx.settings.cache.root)
            if self.path is None
            else hub.local_folder(self.path, key)
        )
        if folder and self.revision:
            ctx.warn(f"{key} is no Hub id, so model.revision had no effect.")
        folder = folder or self._downloaded(ctx, key)
        later = folder is None
        first = [*hub.CONFIG, *["*.py"] * self.trust_remote_code]
        folder = ctx.input(folder or hub.fetched(str(self.path), self.revision, key, first))
        if (folder / file_name("key")).exists() and not (folder / "config.json").exists():
            for kind in ("key", "value"):
                ctx.input(folder / file_name(kind))
            SAVED_STATISTICS.set(store := Store(), folder)
            return store
        if (folder / CONFIG).exists() and not self.adapter:
            refuse_mlx_adapter(folder)
            raise UserError(
                f"{folder} holds a PEFT adapter. To merge it, name it in model.adapter and its base in model.path. "
                f"To leave it out, move {CONFIG} away."
            )
        options = (
            self.architecture,
            self.gpu_arch,
            self.trust_remote_code,
            self.dequantize,
            self.family,
        )
        source = Source.at(folder, dtype, *options)
        store = open_checkpoint(source, with_weights=not later)
        if self.gpu_arch and format_of(source) is not TrtLlm:
            raise UserError(
                f"model.gpu_arch is for rank files, and {folder} has none. Did you mean export.gpu_arch?"
            )
        if model_of(store).absent:
            raise UserError(
                f"{folder} was laid out by llama.cpp's converter, so only its matrices can be read back. "
                "Start from the float model. The run that made it has scored it."
            )
        if self.family and (text_type := model_of(store).text_type) not in self.family.model_types:
            raise UserError(
                f"model.family is not for a {text_type}. Add that to its model_types, or leave it out."
            )
        self._warn_of(source, store, ctx)
        if not model_of(store).files and not later:
            ctx.report.blockers.append(no_weights(folder))
        _record_source(store, ctx)
        files = [*model_of(store).files, *([folder / "config.json"] if source.config else [])]
        BEFORE_ADAPTER.set(store, store.copy())
        if self.adapter:
            adapter = find_adapter(self.adapter)
            ctx.input(adapter.folder)
            files += adapter.files
            store = with_adapter(store, adapter, hub.located(self.adapter, Path.cwd()))
            if model_of(store).table.tied and not is_tied(store):
                ctx.warn(
                    "The adapter changes the embedding or the head, which were tied. The output holds both."
                )
        companions = model_of(store).companions
        for path in (*files, *companions.values()):
            ctx.input(path)
        FILES_READ.set(store, tuple(path.absolute() for path in files))
        linked = {name for name, path in companions.items() if is_linked_out(name, path)}
        record(store, linked=tuple(sorted(linked.union(provenance_of(store).linked))))
        return store

    def _downloaded(self, ctx: Context, key: str) -> Path | None:
        """The Hub model's folder. It is None in a plan, and until a run has checked the rest of its job."""
        download = hub.Download(str(self.path), self.revision)
        cost = Cost(download=(download.place, download.size), copied=download.size_of_companions)
        fetch = partial(hub.fetched, download.name, download.revision, key)
        work = Work[Path | None]("download", fetch, cost=cost, key=lambda: str(download))
        return ctx.decided(work, None, caveats=())

    def _warn_of(self, source: Source, store: Store, ctx: Context) -> None:
        folder, model = source.folder, model_of(store)
        if source.config and len(sets := weight_sets(folder)) > 1:
            message = "{} has two sets of weights. As in transformers, {} counts, and not {}."
            ctx.warn(sentence(message, folder, sets[0].name, sets[1].name))
        if self.dequantize and format_of(source) is HuggingFace:
            ctx.warn(sentence("{} is not quantized, so model.dequantize had no effect.", folder))
        if model.unread:
            ctx.warn(
                sentence(
                    "Of {}, only the language model is read, and not {}.",
                    folder,
                    listed(model.unread),
                )
            )
        if model.table.lacks_tower:
            ctx.warn(
                sentence(
                    "{} has no weights for its vision tower, so it is taken as a language model.",
                    folder,
                )
            )

    @staticmethod
    def recorded(manifest: Manifest) -> Checkpoint:
        """What a finished run read, without any of the user's code."""
        settings = manifest.config.get("model")
        settings = settings if isinstance(settings, dict) else {}
        path, adapter = (
            settings.get(key) and hub.located(settings[key], Path(manifest.working_dir))
            for key in ("path", "adapter")
        )
        return Checkpoint(
            path,
            settings.get("revision"),
            adapter=adapter,
            dequantize=bool(settings.get("dequantize")),
        )


def _record_source(store: Store, ctx: Context) -> None:
    """The card itself goes into outputs only if it is public already, since a trainer's own names its data."""
    model, before = model_of(store), provenance_of(store)
    on_hub = hub.hub_model(model.folder.absolute())
    source, facts = on_hub[0] if on_hub else before.source, before.card
    if CARD in model.companions and not facts:
        try:
            facts = card_facts(ctx.input(model.companions[CARD]))
        except UserError as error:
            ctx.warn(
                sentence("The source's licence and tags are not carried over. {}", private(error))
            )
    companions = {name: path for name, path in model.companions.items() if source or name != CARD}
    MODEL.set(store, replace(model, companions=companions))
    record(store, source=source, card=facts, unneeded=tuple(others_in(model.folder, companions)))


def find_adapter(name: str) -> Adapter:
    key = "model.adapter"
    return read_adapter(
        hub.local_folder(name, key) or hub.fetched(name, None, key, [CONFIG, *WEIGHTS, *TOKENIZER])
    )


def with_adapter(base: Store, adapter: Adapter, name: str) -> Store:
    """With the vocabulary and the tokenizer that it was trained with."""
    refuse_quantized(base, "an adapter is merged into floats")
    store, before = base.copy(), provenance_of(base)
    trained_on, folder = str(adapter.config.get("base_model_name_or_path")), model_of(base).folder
    places = [
        (start / trained_on).resolve() for start in (Path(), *adapter.folder.resolve().parents)
    ]
    if (
        before.transform
        and folder.resolve() not in places
        and trained_on != (hub.hub_model(folder) or [""])[0]
    ):
        raise UserError(
            f"{folder} is {before.transform}, and {adapter.folder} was trained on {trained_on}, so they do not fit. "
            f"Name the adapter's own base in model.path or, if that is this model, correct its {CONFIG}."
        )
    if (vocab := trained_vocabulary(adapter, model_of(base).table)) != model_of(base).vocab:
        change_model(store, vocab_size=vocab)
    record(store, adapters=(*before.adapters, name))
    model = model_of(store)
    if tokenizer := tokenizer_files(companions_in(adapter.folder)):
        replaced = tokenizer_files(model.companions) if "tokenizer_config.json" in tokenizer else {}
        kept = {name: path for name, path in model.companions.items() if name not in replaced}
        MODEL.set(store, replace(model, companions=kept | tokenizer))
    merge_adapter(store, adapter)
    return store


@dataclass(frozen=True)
class Load(Stage):
    """Opens a checkpoint of any format. Tensors get Llama's names in a declared family, and transformers' in others."""

    model: Checkpoint
    dtype: Dtype = "auto"
    like: Location = None  # a float GGUF file of the model, which is to be the layout of the output

    def run(self, store: Store, ctx: Context) -> None:
        if self.model.path is None:
            ctx.warn(NOTICE)
        opened = self.model.open(ctx, self.dtype, "model.path")
        store.update(opened)
        store.facts.update(opened.facts)
        LOADER.set(store, ctx)
        exact = opened if self.dtype == "auto" else self.model.open(ctx, "auto", "model.path")
        SOURCE.set(store, exact)
        if self.like:
            path = Path(self.like).expanduser()
            lay_out_like(
                path, store, BEFORE_ADAPTER.require(opened), BEFORE_ADAPTER.require(exact), ctx
            )


def trusted_code(manifest: Manifest | None) -> dict[str, Any]:
    """Options of `Source` that run the model's own code, and the family that a user declared for a finished run."""
    if manifest is None:
        return {"trust_remote_code": True}
    sys.path += [manifest.recipe_dir] if manifest.recipe_dir else []
    builder = Builder()
    checkpoint: Checkpoint = builder.instance(
        Checkpoint, manifest.config.get("model") or {}, "model"
    )
    refuse(builder.problems)
    return {
        "trust_remote_code": True,
        "architecture": checkpoint.architecture,
        "family": checkpoint.family,
    }
