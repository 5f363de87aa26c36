"""Manifests of earlier releases, as the next one would have written them. Nothing else knows how they differ."""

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

_PLACES = {
    "model": ("path", "adapter"),
    "data": ("path", "files", "cache_dir"),
    "evaluate": ("path", "reference"),
    "quant": ("imatrix", "like"),
    "drafter": ("path",),
    "cache": ("dir",),
}
OLD_VERDICTS = "old verdicts"  # a note: its engines' answers know no departures, flags or versions
UNPUBLISHED = (
    "The run gave warnings that are not published, as its release did not mark the paths in them."
)


def is_from_9d0d84a(manifest: Manifest) -> bool:
    """Or from before it."""
    return "source" in manifest.notes


def from_9d0d84a(old: Manifest) -> Manifest:
    """Up to 9d0d84a, a run's notes spoke for all its checkpoints, and engines were judged by their limits alone."""
    notes, model, source = old.notes, old.config.get("model") or {}, old.notes["source"]
    loaded = (hub_model(each.path) for each in old.inputs if each.stage == "load")
    provenance = Provenance(
        source=(next(loaded, None) or [None])[0],
        adapters=(located(model["adapter"], Path(old.working_dir)),)
        if model.get("adapter")
        else (),
        rotation=next(
            (kind for kind, words in ROTATED.items() if words in notes.get("rotated", "")), None
        ),
        smoothed="stages.Smooth" in targets_of(stages_of(old.config)),
        rules=notes.get("rules", {}),
        budgeted=notes.get("chosen", {}),
        floats=notes.get("float", {}),
    )

    def checkpoint(facts: dict[str, Any]) -> dict[str, Any]:
        engines = {
            name: {"answer": "does not load" if objections else "not known", "reasons": objections}
            for name, objections in facts.get("engines", {}).items()
        }
        own = {
            "engines": engines,
            "provenance": asdict(replace(provenance, solved=facts.get("solved"))),
        }
        kept = {key: value for key, value in facts.items() if key != "solved"}
        return {"tp": 1, "dtype": "auto", "parameters": source["parameters"]} | kept | own

    def scores(metrics: dict[str, Any]) -> dict[str, Any]:
        if "kl" not in metrics:
            return {stage: scores(each) for stage, each in metrics.items()}
        figures: dict[str, Any] = {
            "kl_error": None,
            "kl_p99": None,
            "kl_p999": None,
            "windows": [],
        } | metrics
        loaded = {
            "parameters": source["parameters"],
            "bytes": None if old.config.get("quant") else source.get("bytes"),
        }
        return {"kinds": {"text": figures}} | figures | loaded

    return replace(
        old,
        checkpoints={folder: checkpoint(facts) for folder, facts in old.checkpoints.items()},
        metrics=scores(old.metrics),
        notes={
            key: each
            for key, each in notes.items()
            if key not in ("source", "rules", "chosen", "float", "rotated")
        },
    )


def from_2dae3db(old: Manifest) -> Manifest:
    """Up to 2dae3db, a score did not name its reference, weights did not name their text, and no path was marked."""
    return replace(
        old,
        checkpoints={
            folder: _with_history(facts, old) for folder, facts in old.checkpoints.items()
        },
        metrics=_with_references(old.metrics, old),
        notes=old.notes | {PUBLIC: _for_the_public(old), OLD_VERDICTS: True},
    )


def _values(old: Manifest, group: str, key: str) -> list[str]:
    settings = old.config.get(group)
    value = settings.get(key) if isinstance(settings, dict) else None
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each]


def _is_on_the_hub(old: Manifest, name: str) -> bool:
    """Whether a name of text was a dataset's id. It was if it has that form, and nothing under it was read."""
    local = Path(old.working_dir, name)
    was_read = any(Path(record.path).is_relative_to(local) for record in old.inputs)
    return bool(re.fullmatch(HUB_ID, name)) and not (was_read or local.exists())


def _text_names(old: Manifest, group: str) -> list[str]:
    names = _values(old, group, "path") or [MIXED]
    return [name if _is_on_the_hub(old, name) else public_name(name) for name in names]


def _was_quantized_before(old: Manifest, stage: str, later: tuple[str, ...] = ()) -> bool:
    """Of the model that a stage read, as far as its manifest and its config are still there to tell."""
    if stage == "load" and _values(old, "model", "dequantize"):
        return True
    for folder in {Path(record.path).parent for record in old.inputs if record.stage == stage}:
        with suppress(UserError):
            earlier = Manifest.read(folder)
            if earlier.identity not in later and _was_quantized_before(
                earlier, "load", (*later, earlier.identity)
            ):
                return True
    named = [
        Path(old.working_dir, name, "config.json") for name in _values(old, "evaluate", "reference")
    ]
    return stage == "evaluate" and any(
        file.is_file() and b'"quantization_config"' in file.read_bytes() for file in named
    )


def _with_history(facts: dict[str, Any], old: Manifest) -> dict[str, Any]:
    done, quant = facts["provenance"], old.config.get("quant")
    was_solved = bool(quant and (done["solved"] or done["budgeted"]))
    was_observed = (
        old.config.get("kv") or "static" in str(quant) or "stages.Smooth" in targets_of(old.config)
    )
    texts = _text_names(old, "data") if was_solved or was_observed else []
    is_blind = any(map(VISION.search, done.get("left_out", ()))) and not any(
        "mmproj" in name for name in old.files
    )
    return facts | {
        "provenance": done
        | {"dequantized": _was_quantized_before(old, "load"), "texts": texts, "is_blind": is_blind}
    }


def _with_references(metrics: dict[str, Any], old: Manifest) -> dict[str, Any]:
    if "kl" not in metrics:
        return {stage: _with_references(each, old) for stage, each in metrics.items()}

    def digest_of_files_read_by(stage: str) -> str:
        return model_digest(
            (Path(each.path).name, each.digest) for each in old.inputs if each.stage == stage
        )

    named = _values(old, "evaluate", "reference")
    has_own_files = digest_of_files_read_by("evaluate") != model_digest([])
    reference = {
        "digest": digest_of_files_read_by("evaluate" if has_own_files else "load"),
        "is_original": not _was_quantized_before(old, "evaluate" if has_own_files else "load"),
        "name": public_name(named[0]) if named else None,
    }
    return metrics | {"reference": reference, "text_names": _text_names(old, "evaluate")}


def _for_the_public(old: Manifest) -> dict[str, list[str]]:
    output = str(old.config.get("output"))
    folder = shlex.quote(str(Path(output).expanduser() / old.folder))
    places = {
        value
        for group, keys in _PLACES.items()
        for key in keys
        for value in _values(old, group, key)
    }
    datasets = {name for name in _values(old, "data", "path") if _is_on_the_hub(old, name)}
    return {
        "warnings": [UNPUBLISHED] if old.warnings else [],
        "commands": [
            _from_within(command, folder) for command in old.commands if f" {folder}" in command
        ],
        "unpublished": [],
        "places": sorted({output, *places} - datasets),
    }


def _from_within(command: str, folder: str) -> str:
    """A later word may happen to equal the folder's name, and is a path only if a file's name follows."""
    command = re.sub(rf"(?<= ){re.escape(folder)}(?=[/ ]|$)", ".", command, count=1)
    return command.replace(f" {folder}/", " ./")
