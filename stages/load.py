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
        """Gives the checkpoint as a store. `key` is the option that names it, for messages.

        A Hub model is planned from its config first, and downloaded only once the whole job has
        been checked.
        """
        whole_folder = self._whole_folder(ctx, key)
        is_downloaded = whole_folder is not None
        folder = ctx.input(whole_folder or self._config_folder(key))
        # A folder with key_stats.pth and no model holds the statistics that an earlier run saved.
        if (folder / file_name("key")).exists() and not (folder / "config.json").exists():
            return _saved_statistics(folder, ctx)
        self._refuse_adapter_in(folder)

        source = Source.at(
            folder,
            dtype,
            self.architecture,
            self.gpu_arch,
            self.trust_remote_code,
            self.dequantize,
            self.family,
        )
        store = open_checkpoint(source, with_weights=is_downloaded)
        self._refuse_misfit(source, store, folder)
        self._warn_of(source, store, ctx)
        if is_downloaded and not model_of(store).files:
            ctx.report.blockers.append(no_weights(folder))
        _record_source(store, ctx)

        files = list(model_of(store).files)
        if source.config:
            files.append(folder / "config.json")
        BEFORE_ADAPTER.set(store, store.copy())
        if self.adapter:
            adapter = find_adapter(self.adapter)
            ctx.input(adapter.folder)
            files += adapter.files
            store = with_adapter(store, adapter, hub.located(self.adapter, Path.cwd()))
            if model_of(store).table.tied and not is_tied(store):
                ctx.warn(
                    "The adapter changes the embedding or the head, which were tied. "
                    "The output holds both."
                )
        _record_files(store, files, ctx)
        return store

    def _whole_folder(self, ctx: Context, key: str) -> Path | None:
        """The folder with all of the model's files, or None if they are still on the Hub."""
        folder: Path | None
        if self.path is None:
            folder = demo_model(ctx.settings.cache.root)
        else:
            folder = hub.local_folder(self.path, key)
        if folder and self.revision:
            ctx.warn(f"{key} is no Hub id, so model.revision had no effect.")
        return folder or self._downloaded(ctx, key)

    def _config_folder(self, key: str) -> Path:
        """Fetches what a plan needs of a Hub model, and gives the folder that has it."""
        patterns = list(hub.CONFIG)
        if self.trust_remote_code:
            patterns.append("*.py")
        return hub.fetched(str(self.path), self.revision, key, patterns)

    def _refuse_adapter_in(self, folder: Path) -> None:
        if (folder / CONFIG).exists() and not self.adapter:
            refuse_mlx_adapter(folder)
            raise UserError(
                f"{folder} holds a PEFT adapter. "
                "To merge it, name it in model.adapter and its base in model.path. "
                f"To leave it out, move {CONFIG} away."
            )

    def _refuse_misfit(self, source: Source, store: Store, folder: Path) -> None:
        """Refuses a checkpoint that is only partly readable, or that the options do not suit."""
        if self.gpu_arch and format_of(source) is not TrtLlm:
            raise UserError(
                f"model.gpu_arch is for rank files, and {folder} has none. "
                "Did you mean export.gpu_arch?"
            )
        model = model_of(store)
        if model.absent:
            raise UserError(
                f"{folder} was laid out by llama.cpp's converter, "
                "so only its matrices can be read back. "
                "Start from the float model. The run that made it has scored it."
            )
        if self.family and model.text_type not in self.family.model_types:
            raise UserError(
                f"model.family is not for a {model.text_type}. "
                "Add that to its model_types, or leave it out."
            )

    def _downloaded(self, ctx: Context, key: str) -> Path | None:
        """The Hub model's folder.

        It is None in a plan, and until a run has checked the rest of its job.
        """
        download = hub.Download(str(self.path), self.revision)
        cost = Cost(download=(download.place, download.size), copied=download.size_of_companions)
        fetch = partial(hub.fetched, download.name, download.revision, key)
        work = Work[Path | None]("download", fetch, cost=cost, key=lambda: str(download))
        return ctx.decided(work, None, caveats=())

    def _warn_of(self, source: Source, store: Store, ctx: Context) -> None:
        """Warns of what is not read from the folder, and of an option that has no effect."""
        folder = source.folder
        model = model_of(store)
        sets = weight_sets(folder) if source.config else []
        if len(sets) > 1:
            message = "{} has two sets of weights. As in transformers, {} counts, and not {}."
            ctx.warn(sentence(message, folder, sets[0].name, sets[1].name))
        if self.dequantize and format_of(source) is HuggingFace:
            ctx.warn(sentence("{} is not quantized, so model.dequantize had no effect.", folder))
        if model.unread:
            message = "Of {}, only the language model is read, and not {}."
            ctx.warn(sentence(message, folder, listed(model.unread)))
        if model.table.lacks_tower:
            message = "{} has no weights for its vision tower, so it is taken as a language model."
            ctx.warn(sentence(message, folder))

    @staticmethod
    def recorded(manifest: Manifest) -> Checkpoint:
        """The checkpoint that a finished run read, without any of the user's code."""
        section = manifest.config.get("model")
        settings = section if isinstance(section, dict) else {}

        def located(key: str) -> Location:
            if not settings.get(key):
                return settings.get(key)
            return hub.located(settings[key], Path(manifest.working_dir))

        return Checkpoint(
            path=located("path"),
            revision=settings.get("revision"),
            adapter=located("adapter"),
            dequantize=bool(settings.get("dequantize")),
        )


def _saved_statistics(folder: Path, ctx: Context) -> Store:
    """A store without tensors, which only says where the keys' and values' statistics are."""
    for kind in ("key", "value"):
        ctx.input(folder / file_name(kind))
    store = Store()
    SAVED_STATISTICS.set(store, folder)
    return store


def _record_source(store: Store, ctx: Context) -> None:
    """Records the Hub model that the weights come from, and what its card says.

    The card itself goes into outputs only if it is public already, since a trainer's own names
    its data.
    """
    model = model_of(store)
    before = provenance_of(store)
    on_hub = hub.hub_model(model.folder.absolute())
    source = on_hub[0] if on_hub else before.source
    facts = before.card
    if CARD in model.companions and not facts:
        try:
            facts = card_facts(ctx.input(model.companions[CARD]))
        except UserError as error:
            message = "The source's licence and tags are not carried over. {}"
            ctx.warn(sentence(message, private(error)))
    companions = dict(model.companions)
    if not source:
        companions.pop(CARD, None)
    MODEL.set(store, replace(model, companions=companions))
    record(store, source=source, card=facts, unneeded=tuple(others_in(model.folder, companions)))


def _record_files(store: Store, files: list[Path], ctx: Context) -> None:
    """Declares the files and their companions as inputs, and records which are links."""
    companions = model_of(store).companions
    for path in (*files, *companions.values()):
        ctx.input(path)
    FILES_READ.set(store, tuple(path.absolute() for path in files))
    linked = {name for name, path in companions.items() if is_linked_out(name, path)}
    linked.update(provenance_of(store).linked)
    record(store, linked=tuple(sorted(linked)))


def find_adapter(name: str) -> Adapter:
    """Reads the adapter in the folder of that name, or else fetches it from the Hub."""
    key = "model.adapter"
    folder = hub.local_folder(name, key)
    if folder is None:
        folder = hub.fetched(name, None, key, [CONFIG, *WEIGHTS, *TOKENIZER])
    return read_adapter(folder)


def with_adapter(base: Store, adapter: Adapter, name: str) -> Store:
    """A copy of the base with the adapter merged in.

    It has the vocabulary and the tokenizer that the adapter was trained with.
    """
    refuse_quantized(base, "an adapter is merged into floats")
    _refuse_transformed_base(base, adapter)
    store = base.copy()
    vocab = trained_vocabulary(adapter, model_of(base).table)
    if vocab != model_of(base).vocab:
        change_model(store, vocab_size=vocab)
    record(store, adapters=(*provenance_of(base).adapters, name))
    _take_tokenizer(store, adapter)
    merge_adapter(store, adapter)
    return store


def _refuse_transformed_base(base: Store, adapter: Adapter) -> None:
    """Refuses a base whose weights were transformed, unless the adapter was trained on it."""
    transform = provenance_of(base).transform
    folder = model_of(base).folder
    trained_on = str(adapter.config.get("base_model_name_or_path"))
    # A relative path may start here, or in any folder above the adapter.
    starts = (Path(), *adapter.folder.resolve().parents)
    places = [(start / trained_on).resolve() for start in starts]
    if not transform or folder.resolve() in places:
        return
    on_hub = hub.hub_model(folder)
    hub_id = on_hub[0] if on_hub else ""
    if trained_on != hub_id:
        raise UserError(
            f"{folder} is {transform}, and {adapter.folder} was trained on {trained_on}, "
            "so they do not fit. Name the adapter's own base in model.path or, "
            f"if that is this model, correct its {CONFIG}."
        )


def _take_tokenizer(store: Store, adapter: Adapter) -> None:
    """Gives the model the adapter's tokenizer files. With a config, they replace all its own."""
    tokenizer = tokenizer_files(companions_in(adapter.folder))
    if not tokenizer:
        return
    model = model_of(store)
    replaced = tokenizer_files(model.companions) if "tokenizer_config.json" in tokenizer else {}
    kept = {name: path for name, path in model.companions.items() if name not in replaced}
    MODEL.set(store, replace(model, companions=kept | tokenizer))


@dataclass(frozen=True)
class Load(Stage):
    """Opens a checkpoint of any format.

    Tensors get Llama's names in a declared family, and transformers' in others.
    """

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
        exact = opened  # the model in the dtype of its files
        if self.dtype != "auto":
            exact = self.model.open(ctx, "auto", "model.path")
        SOURCE.set(store, exact)
        if self.like:
            path = Path(self.like).expanduser()
            lay_out_like(
                path, store, BEFORE_ADAPTER.require(opened), BEFORE_ADAPTER.require(exact), ctx
            )


def trusted_code(manifest: Manifest | None) -> dict[str, Any]:
    """The options of `Source` that run the model's own code.

    With the manifest of a finished run, they include the family that its user declared.
    """
    if manifest is None:
        return {"trust_remote_code": True}
    if manifest.recipe_dir:
        sys.path.append(manifest.recipe_dir)
    builder = Builder()
    settings = manifest.config.get("model") or {}
    checkpoint: Checkpoint = builder.instance(Checkpoint, settings, "model")
    refuse(builder.problems)
    return {
        "trust_remote_code": True,
        "architecture": checkpoint.architecture,
        "family": checkpoint.family,
    }
