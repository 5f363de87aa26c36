"""Judges an earlier release's GGUF files and MLX folders by what is known of the engines today."""

from __future__ import annotations

from dataclasses import replace

from pipeline.manifest import Manifest
from pipeline.ranks import Layout
from pipeline.store import Store
from stages.engines import ENGINES
from stages.engines.checkpoint_view import CheckpointView, TextHabits
from stages.engines.verdict import Judge, loaders, with_flags
from stages.formats.gguf.container import open_parts
from stages.formats.gguf.go_template import with_template
from stages.models.earlier_manifests import OLD_VERDICTS
from stages.models.model import model_of
from stages.sources.companions import is_imatrix


def judged_again(manifest: Manifest, store: Store) -> Manifest:
    """Returns the manifest with today's verdicts and command, if it has an earlier release's.

    `manifest` is the public one, and `store` was read from its files.
    """
    facts = manifest.checkpoints["."]
    model = model_of(store)
    if OLD_VERDICTS not in manifest.notes or facts["format"] not in ("gguf", "mlx"):
        return manifest
    written = CheckpointView(facts["format"], store, Layout(), family=model.text_type)
    if facts["format"] == "gguf":
        tensors, metadata = open_parts(model.files)
        files = [name for name in manifest.files if name.endswith(".gguf") and not is_imatrix(name)]
        habits = with_template(TextHabits(), metadata)
        written = replace(written, tensors=tensors, files=files, habits=habits)
    judge = Judge(written, would_hold=lambda _: False, warn=lambda _: None)
    verdicts = judge.verdicts([ENGINES[name] for name in facts["engines"]])
    commands = []
    if loading := loaders(verdicts):
        first = loading[0]
        command = with_flags(ENGINES[first].command(written), verdicts[first])
        commands.append(command.replace("DIR", "."))
    return replace(manifest, checkpoints={".": facts | {"engines": verdicts}}, commands=commands)
