"""The load stage."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pipeline import Context, Stage, Store
from pipeline.errors import UserError, refuse
from pipeline.manifest import Manifest
from pipeline.options import Builder, Location
from stages.formats.checkpoint import format_of, no_weights, open_checkpoint, shapes_only
from stages.formats.format import Source
from stages.formats.hf.folder import HuggingFace
from stages.formats.statistics_files import SAVED_STATISTICS, file_name
from stages.formats.trtllm.format import TrtLlm
from stages.models.architecture import Architecture
from stages.models.demo import NOTICE, demo_model
from stages.models.live import with_text_settings
from stages.models.merging import merge_adapter, trained_vocabulary
from stages.models.model import MODEL, SOURCE, is_tied, model_of, refuse_quantized
from stages.sources import hub
from stages.sources.adapter import CONFIG, WEIGHTS, Adapter, read_adapter
from stages.sources.companions import TOKENIZER, companions_in, tokenizer_files
from stages.sources.shards import weight_sets

Dtype = Literal["auto", "float16", "bfloat16", "float32"]


@dataclass(frozen=True)
class Checkpoint:
    """The `model` options."""

    path: Location = None
    revision: Location = None
    trust_remote_code: bool = False
    architecture: Architecture | None = None
    gpu_arch: str | None = None
    adapter: Location = None
    dequantize: bool = False

    def open(self, ctx: Context, dtype: str, key: str) -> Store:
        """A Hub model is planned from its config first, and downloaded only once the whole job has been checked."""
        session = ctx.session
        folder = demo_model(session.settings.cache.root) if self.path is None else hub.local_folder(self.path, key)
        if folder and self.revision:
            ctx.warn(f"{key} is no Hub id, so model.revision had no effect.")
        later = folder is None and not session.may_download
        folder = ctx.input(folder or hub.fetched(str(self.path), self.revision, key, hub.CONFIG if later else None))
        if (folder / file_name("key")).exists() and not (folder / "config.json").exists():
            for kind in ("key", "value"):
                ctx.input(folder / file_name(kind))
            SAVED_STATISTICS.set(store := Store(), folder)
            return store
        if (folder / CONFIG).exists() and not self.adapter:
            raise UserError(
                f"{folder} holds a PEFT adapter. To merge it, name it in model.adapter and its base in model.path. "
                f"To leave it out, move {CONFIG} away."
            )
        source = self.source(folder, dtype)
        if not source.gguf and len(sets := weight_sets(folder)) > 1:
            ctx.warn(
                f"{folder} has two sets of weights. As in transformers, {sets[0].name} counts, and not {sets[1].name}."
            )
        store, files = (shapes_only(source), []) if later else open_checkpoint(source)
        if self.gpu_arch and format_of(source) is not TrtLlm:
            raise UserError(f"model.gpu_arch is for rank files, and {folder} has none. Did you mean export.gpu_arch?")
        if self.dequantize and format_of(source) is HuggingFace:
            ctx.warn(f"{folder} is not quantized, so model.dequantize had no effect.")
        session.awaits_download |= later
        if not files and not later:
            session.blockers.append(no_weights(folder))
        if self.adapter:
            adapter = find_adapter(self.adapter)
            for path in (adapter.folder, *adapter.files):
                ctx.input(path)
            store = with_adapter(store, source, adapter)
            if model_of(store).table.tied and not is_tied(store):
                ctx.warn("The adapter changes the embedding or the head, which were tied. The output holds both.")
        model = model_of(store)
        for path in (source.gguf or folder / "config.json", *files, *model.companions.values()):
            ctx.input(path)
        session.report.notes.setdefault(
            "source", {"parameters": model.table.parameters, "bytes": sum(path.stat().st_size for path in files)}
        )
        return store

    def source(self, folder: Path, dtype: str = "auto") -> Source:
        return Source.at(
            folder,
            dtype=dtype,
            architecture=self.architecture,
            gpu_arch=self.gpu_arch,
            trust_remote_code=self.trust_remote_code,
            dequantize=self.dequantize,
        )

    @staticmethod
    def recorded(manifest: Manifest) -> Checkpoint:
        """What a finished run read, without any of the user's code."""
        settings = manifest.config.get("model")
        settings = settings if isinstance(settings, dict) else {}

        def located(key: str) -> str | None:
            local = (name := settings.get(key)) and Path(manifest.working_dir) / Path(str(name)).expanduser()
            return str(local) if local and local.exists() else name

        dequantize = bool(settings.get("dequantize"))
        return Checkpoint(located("path"), settings.get("revision"), adapter=located("adapter"), dequantize=dequantize)


def find_adapter(name: str) -> Adapter:
    key = "model.adapter"
    return read_adapter(hub.local_folder(name, key) or hub.fetched(name, None, key, [CONFIG, *WEIGHTS, *TOKENIZER]))


def with_adapter(base: Store, source: Source, adapter: Adapter) -> Store:
    """With the vocabulary and the tokenizer that it was trained with."""
    refuse_quantized(base, "an adapter is merged into floats")
    store, model = base.copy(), model_of(base)
    if (vocab := trained_vocabulary(adapter, model.table)) != model.vocab:
        config = with_text_settings(model.config, {"vocab_size": vocab})
        shapes = {place.tensor: place.shape for place in model.table.places}
        model = replace(source.model(source.declaration(config), config, None, shapes), dtype=model.dtype)
    if tokenizer := tokenizer_files(companions_in(adapter.folder)):
        replaced = tokenizer_files(model.companions) if "tokenizer_config.json" in tokenizer else {}
        kept = {name: path for name, path in model.companions.items() if name not in replaced}
        model = replace(model, companions=kept | tokenizer)
    MODEL.set(store, model)
    merge_adapter(store, adapter)
    return store


@dataclass(frozen=True)
class Load(Stage):
    """Opens a checkpoint of any format. Tensors get Llama's names in a declared family, and transformers' in others."""

    model: Checkpoint
    dtype: Dtype = "auto"

    def run(self, store: Store, ctx: Context) -> None:
        if self.model.path is None:
            ctx.warn(NOTICE)
        opened = self.model.open(ctx, self.dtype, "model.path")
        store.update(opened)
        store.facts.update(opened.facts)
        SOURCE.set(store, opened if self.dtype == "auto" else self.model.open(ctx, "auto", "model.path"))


def trusted_code(manifest: Manifest | None) -> dict[str, Any]:
    """Options of `Source` that run the model's own code, and the family that a user declared for a finished run."""
    if manifest is None:
        return {"trust_remote_code": True}
    sys.path += [manifest.recipe_dir] if manifest.recipe_dir else []
    builder = Builder()
    checkpoint: Checkpoint = builder.instance(Checkpoint, manifest.config.get("model") or {}, "model")
    refuse(builder.problems)
    return {"trust_remote_code": True, "architecture": checkpoint.architecture}
