"""The load stage."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Literal

from pipeline import Context, Stage, Store
from pipeline.errors import refuse
from pipeline.manifest import Manifest
from pipeline.options import Builder, Location
from stages.formats import hub
from stages.formats.checkpoint import no_weights, open_checkpoint, shapes_only
from stages.formats.format import Source
from stages.formats.statistics_files import file_name
from stages.models.architecture import Architecture
from stages.models.demo import NOTICE, demo_model
from stages.models.model import model_of

Dtype = Literal["auto", "float16", "bfloat16", "float32"]


@dataclass(frozen=True)
class Checkpoint:
    """The `model` options."""

    path: Location = None
    revision: Location = None
    trust_remote_code: bool = False
    architecture: Architecture | None = None
    gpu_arch: str | None = None

    def open(self, ctx: Context, dtype: str, key: str) -> Store:
        """A Hub model is planned from its config first, and downloaded only once the whole job has been checked."""
        session = ctx.session
        folder = demo_model(session.settings.cache.root) if self.path is None else hub.local_folder(self.path, key)
        later = folder is None and not session.may_download
        folder = ctx.input(folder or hub.fetched(str(self.path), self.revision, key, hub.CONFIG if later else None))
        if (folder / file_name("key")).exists() and not (folder / "config.json").exists():
            for kind in ("key", "value"):
                ctx.input(folder / file_name(kind))
            return Store(facts={"saved_statistics": folder})
        options = {
            "architecture": self.architecture,
            "gpu_arch": self.gpu_arch,
            "trust_remote_code": self.trust_remote_code,
        }
        source = Source.at(folder, dtype=dtype, **options)
        store, files = (shapes_only(source), []) if later else open_checkpoint(source)
        session.awaits_download |= later
        if not files and not later:
            session.blockers.append(no_weights(folder))
        model = store.facts["model"] = replace(model_of(store), is_demo=self.path is None)
        for path in (folder / "config.json", *files, *model.companions):
            ctx.input(path)
        session.notes.setdefault(
            "source", {"parameters": model.spec.parameters, "bytes": sum(path.stat().st_size for path in files)}
        )
        return store


@dataclass(frozen=True)
class Load(Stage):
    """Opens a checkpoint of any format. Whatever the family, its tensors get Llama's names."""

    model: Checkpoint
    dtype: Dtype = "auto"

    def run(self, store: Store, ctx: Context) -> None:
        if self.model.path is None:
            ctx.warn(NOTICE)
        opened = self.model.open(ctx, self.dtype, "model.path")
        store.update(opened)
        store.facts.update(opened.facts, source=opened)


def own_family(manifest: Manifest | None) -> Architecture | None:
    """The family that a user declared for a finished run. This imports the user's code."""
    if manifest is None:
        return None
    sys.path += [manifest.recipe_dir] if manifest.recipe_dir else []
    builder = Builder()
    checkpoint: Checkpoint = builder.instance(Checkpoint, manifest.config.get("model") or {}, "model")
    refuse(builder.problems)
    return checkpoint.architecture
