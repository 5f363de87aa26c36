"""Turns manifests of earlier releases into what the next release would have written.

Nothing else knows how they differ. A release is named by its commit.

`manifests.py` chains the upgrades: `from_9d0d84a` gives a manifest as 2dae3db wrote them, and
`from_2dae3db` gives today's. A manifest's *notes* are its free-form values by name, and a
checkpoint's *facts* are its dict under `checkpoints`.
"""

from __future__ import annotations

import re
import shlex
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.graph import stages_of, targets_of
from pipeline.manifest import PUBLIC, Manifest
from stages.data.shipped import MIXED
from stages.models.anatomy import VISION
from stages.models.provenance import ROTATED, Provenance
from stages.sources.companions import model_digest
from stages.sources.hub import HUB_ID, hub_model, located, public_name

# The options that may hold a path, by group.
_PLACES = {
    "model": ("path", "adapter"),
    "data": ("path", "files", "cache_dir"),
    "evaluate": ("path", "reference"),
    "quant": ("imatrix", "like"),
    "drafter": ("path",),
    "cache": ("dir",),
}
# The notes of 9d0d84a that later releases keep with each checkpoint.
_MOVED_NOTES = ("source", "rules", "chosen", "float", "rotated")
# The key of a note that marks an upgraded manifest. Its verdicts on engines say nothing of where an
# engine departs from the model, of flags to serve with, or of versions.
OLD_VERDICTS = "old verdicts"
UNPUBLISHED = (
    "The run gave warnings that are not published, as its release did not mark the paths in them."
)


def is_from_9d0d84a(manifest: Manifest) -> bool:
    """Whether that release, or an earlier one, wrote the manifest."""
    return "source" in manifest.notes


def from_9d0d84a(old: Manifest) -> Manifest:
    """Upgrades a manifest of 9d0d84a or before.

    Up to then, a run's notes spoke for all its checkpoints, and engines were judged by their limits
    alone.
    """
    provenance = _provenance_in_notes(old)
    checkpoints = {
        folder: _with_provenance(facts, provenance, old)
        for folder, facts in old.checkpoints.items()
    }
    notes = {key: note for key, note in old.notes.items() if key not in _MOVED_NOTES}
    return replace(old, checkpoints=checkpoints, metrics=_with_kinds(old.metrics, old), notes=notes)


def _provenance_in_notes(old: Manifest) -> Provenance:
    """The provenance that a run's inputs, config and notes tell."""
    source = None
    first_loaded = next((record for record in old.inputs if record.stage == "load"), None)
    if first_loaded is not None:
        on_the_hub = hub_model(first_loaded.path)
        source = on_the_hub[0] if on_the_hub else None
    model = old.config.get("model") or {}
    adapters = []
    if model.get("adapter"):
        adapters.append(located(model["adapter"], Path(old.working_dir)))
    rotated = old.notes.get("rotated", "")
    rotation = next((kind for kind, words in ROTATED.items() if words in rotated), None)
    return Provenance(
        source=source,
        adapters=tuple(adapters),
        rotation=rotation,
        smoothed="stages.Smooth" in targets_of(stages_of(old.config)),
        rules=old.notes.get("rules", {}),
        budgeted=old.notes.get("chosen", {}),
        floats=old.notes.get("float", {}),
    )


def _with_provenance(
    facts: dict[str, Any], provenance: Provenance, old: Manifest
) -> dict[str, Any]:
    """A checkpoint's facts, with its provenance and with an answer for each engine."""
    engines = {}
    for name, objections in facts.get("engines", {}).items():
        answer = "does not load" if objections else "not known"
        engines[name] = {"answer": answer, "reasons": objections}
    provenance = replace(provenance, solved=facts.get("solved"))
    added = {"engines": engines, "provenance": asdict(provenance)}
    kept = {key: value for key, value in facts.items() if key != "solved"}
    defaults = {"tp": 1, "dtype": "auto", "parameters": old.notes["source"]["parameters"]}
    return defaults | kept | added


def _with_kinds(metrics: dict[str, Any], old: Manifest) -> dict[str, Any]:
    """Adds to each score a breakdown by kind of text, with all under the one kind `text`.

    `metrics` is one score if it has the key `kl`, and else a score for each stage.
    """
    if "kl" not in metrics:
        return {stage: _with_kinds(score, old) for stage, score in metrics.items()}
    unmeasured: dict[str, Any] = {"kl_error": None, "kl_p99": None, "kl_p999": None, "windows": []}
    figures = unmeasured | metrics
    source = old.notes["source"]
    size = {
        "parameters": source["parameters"],
        "bytes": None if old.config.get("quant") else source.get("bytes"),
    }
    return {"kinds": {"text": figures}} | figures | size


def from_2dae3db(old: Manifest) -> Manifest:
    """Upgrades a manifest of 2dae3db.

    Up to then, a score did not name its reference, weights did not name their text, and no path was
    marked.
    """
    return replace(
        old,
        checkpoints={
            folder: _with_history(facts, old) for folder, facts in old.checkpoints.items()
        },
        metrics=_with_references(old.metrics, old),
        notes=old.notes | {PUBLIC: _for_the_public(old), OLD_VERDICTS: True},
    )


def _values(old: Manifest, group: str, key: str) -> list[str]:
    """The values of the option `group.key` as a list, which is empty if it was not set."""
    settings = old.config.get(group)
    if not isinstance(settings, dict):
        return []
    setting = settings.get(key)
    values = setting if isinstance(setting, list) else [setting]
    return [str(value) for value in values if value]


def _is_on_the_hub(old: Manifest, name: str) -> bool:
    """Whether a value of `data.path` or `evaluate.path` named a Hub dataset.

    It was if it has the form of a Hub id, no file under that name was read, and none is there now.
    """
    local = Path(old.working_dir, name)
    was_read = any(Path(record.path).is_relative_to(local) for record in old.inputs)
    return bool(re.fullmatch(HUB_ID, name)) and not (was_read or local.exists())


def _text_names(old: Manifest, group: str) -> list[str]:
    """The public names of the texts that `data` or `evaluate` read."""
    names = _values(old, group, "path") or [MIXED]
    return [name if _is_on_the_hub(old, name) else public_name(name) for name in names]


def _was_quantized_before(old: Manifest, stage: str, later: tuple[str, ...] = ()) -> bool:
    """Whether the model that a stage read had once been quantized.

    That is known only as far as its manifest and its config are still there. `later` has the
    manifests that led here, so that a circle ends.
    """
    if stage == "load" and _values(old, "model", "dequantize"):
        return True
    folders = {Path(record.path).parent for record in old.inputs if record.stage == stage}
    for folder in folders:
        with suppress(UserError):
            earlier = Manifest.read(folder)
            if earlier.identity in later:
                continue
            if _was_quantized_before(earlier, "load", (*later, earlier.identity)):
                return True
    if stage != "evaluate":
        return False
    for reference in _values(old, "evaluate", "reference"):
        config = Path(old.working_dir, reference, "config.json")
        if config.is_file() and b'"quantization_config"' in config.read_bytes():
            return True
    return False


def _with_history(facts: dict[str, Any], old: Manifest) -> dict[str, Any]:
    """A checkpoint's facts, with the fields that its provenance lacked."""
    provenance = facts["provenance"]
    quant = old.config.get("quant")
    was_solved = bool(quant and (provenance["solved"] or provenance["budgeted"]))
    # KV scales, static input scales and smoothing also depend on the calibration text.
    was_observed = (
        old.config.get("kv") or "static" in str(quant) or "stages.Smooth" in targets_of(old.config)
    )
    texts = []
    if was_solved or was_observed:
        texts = _text_names(old, "data")
    left_out_tower = any(VISION.search(name) for name in provenance.get("left_out", ()))
    has_tower_file = any("mmproj" in name for name in old.files)
    history = {
        "dequantized": _was_quantized_before(old, "load"),
        "texts": texts,
        "is_blind": left_out_tower and not has_tower_file,
    }
    return facts | {"provenance": provenance | history}


def _with_references(metrics: dict[str, Any], old: Manifest) -> dict[str, Any]:
    """A score, or one for each stage, with the model and the texts that it was measured on."""
    if "kl" not in metrics:
        return {stage: _with_references(score, old) for stage, score in metrics.items()}

    def digest_of_files_read_by(stage: str) -> str:
        records = [record for record in old.inputs if record.stage == stage]
        return model_digest((Path(record.path).name, record.digest) for record in records)

    named = _values(old, "evaluate", "reference")
    # If evaluate read no model's files itself, its reference was the model that load read.
    has_own_files = digest_of_files_read_by("evaluate") != model_digest([])
    reader = "evaluate" if has_own_files else "load"
    reference = {
        "digest": digest_of_files_read_by(reader),
        "is_original": not _was_quantized_before(old, reader),
        "name": public_name(named[0]) if named else None,
    }
    return metrics | {"reference": reference, "text_names": _text_names(old, "evaluate")}


def _for_the_public(old: Manifest) -> dict[str, list[str]]:
    """The note of what may be published: the warnings, the commands, and the paths to hide."""
    output = str(old.config.get("output"))
    folder = shlex.quote(str(Path(output).expanduser() / old.folder))
    places = {output}
    for group, keys in _PLACES.items():
        for key in keys:
            places.update(_values(old, group, key))
    commands = [command for command in old.commands if f" {folder}" in command]
    datasets = {name for name in _values(old, "data", "path") if _is_on_the_hub(old, name)}
    return {
        "warnings": [UNPUBLISHED] if old.warnings else [],
        "commands": [_from_within(command, folder) for command in commands],
        "unpublished": [],
        "places": sorted(places - datasets),
    }


def _from_within(command: str, folder: str) -> str:
    """Rewrites a command to be run from within the output folder.

    The first mention of the folder becomes `.`. A later word may equal the folder's name by chance,
    so it is replaced only if a slash follows.
    """
    command = re.sub(rf"(?<= ){re.escape(folder)}(?=[/ ]|$)", ".", command, count=1)
    return command.replace(f" {folder}/", " ./")
