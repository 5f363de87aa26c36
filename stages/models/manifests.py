"""Where a manifest lies, and what it says of its checkpoints. Only `_upgraded` knows how earlier releases said it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pipeline.errors import reading
from pipeline.graph import stages_of, targets_of
from pipeline.manifest import NAME, Manifest
from pipeline.options import Builder
from stages.models.provenance import ROTATED, Provenance
from stages.sources.companions import WHOLE_MODELS, matches
from stages.sources.hub import hub_model, located

# A ladder is one folder with a model's files at several sizes. Each one's manifest lies in a folder of its own under
# RUNS, and its note LADDER lists its files. A *place* is an output's folder, or such a file.
RUNS, LADDER = "runs", "ladder"


def _rungs(folder: Path) -> dict[Path, list[str]]:
    """By the folder of each one's manifest."""
    found = {path.parent: Manifest.read(path.parent).notes.get(LADDER) for path in folder.glob(f"{RUNS}/*/{NAME}")}
    return {inner: names for inner, names in sorted(found.items()) if names}


def outputs_in(folder: Path) -> list[Path]:
    """The places of a sweep's or a ladder's outputs, or else the folder itself."""
    if (folder / NAME).exists():
        return [folder]
    rungs = [folder / Path(names[0]).name for names in _rungs(folder).values()]
    points = [] if (folder / "config.json").exists() else sorted(path.parent for path in folder.glob(f"[!.]*/{NAME}"))
    return rungs or points or [folder]


def unlisted_models(folder: Path) -> list[str]:
    """The models' files in a ladder that none of its manifests knows."""
    listed = {name for inner in _rungs(folder) for name in Manifest.read(inner).files}
    names = sorted(path.name for path in folder.iterdir()) if listed else []
    return [name for name in names if matches(name.lower(), WHOLE_MODELS) and name not in listed]


def manifest_folder(place: Path) -> Path:
    rungs = {} if place.is_dir() else _rungs(place.parent)
    return next((inner for inner, names in rungs.items() if place.name in names), place)


def files_folder(place: Path) -> Path:
    """That its manifest's files are named from."""
    return place if place.is_dir() else place.parent


def read_manifest(place: Path) -> Manifest:
    """As today's release would have written it."""
    folder = manifest_folder(place)
    with reading(folder / NAME, "Restore it, or run the recipe again."):
        manifest = Manifest.read(folder)
        upgraded = _upgraded(manifest) if "source" in manifest.notes else manifest
        for facts in upgraded.checkpoints.values():
            recorded(facts)  # for its refusal
    return upgraded.sealed() if upgraded is not manifest and manifest == manifest.sealed() else upgraded


def find_manifest(place: Path) -> Manifest | None:
    return read_manifest(place) if (manifest_folder(place) / NAME).exists() else None


def recorded(facts: Mapping[str, Any]) -> Provenance:
    """Of one of a manifest's checkpoints."""
    provenance: Provenance | None = (builder := Builder(imports=False)).instance(Provenance, facts["provenance"], "")
    if provenance is None:
        raise ValueError(builder.problems[0])
    return provenance


def _upgraded(old: Manifest) -> Manifest:
    """Up to 9d0d84a, a run's notes spoke for all its checkpoints, and engines were judged by their limits alone."""
    notes, model, source = old.notes, old.config.get("model") or {}, old.notes["source"]
    loaded = (hub_model(each.path) for each in old.inputs if each.stage == "load")
    provenance = Provenance(
        source=(next(loaded, None) or [None])[0],
        adapters=(located(model["adapter"], Path(old.working_dir)),) if model.get("adapter") else (),
        rotation=next((kind for kind, words in ROTATED.items() if words in notes.get("rotated", "")), None),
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
        own = {"engines": engines, "provenance": asdict(replace(provenance, solved=facts.get("solved")))}
        kept = {key: value for key, value in facts.items() if key != "solved"}
        return {"tp": 1, "dtype": "auto", "parameters": source["parameters"]} | kept | own

    def scores(metrics: dict[str, Any]) -> dict[str, Any]:
        if "kl" not in metrics:
            return {stage: scores(each) for stage, each in metrics.items()}
        figures: dict[str, Any] = {"kl_error": None, "kl_p99": None, "kl_p999": None, "windows": []} | metrics
        loaded = {"parameters": source["parameters"], "bytes": None if old.config.get("quant") else source.get("bytes")}
        return {"kinds": {"text": figures}} | figures | loaded

    return replace(
        old,
        checkpoints={folder: checkpoint(facts) for folder, facts in old.checkpoints.items()},
        metrics=scores(old.metrics),
        notes={
            key: each for key, each in notes.items() if key not in ("source", "rules", "chosen", "float", "rotated")
        },
    )
