"""Where a manifest lies, and what it says of its checkpoints.

A *place* is where one output lies: its folder or, in a ladder, its file. A *ladder* is one packaged
folder with a model's GGUF files at several sizes, each of which is a *rung*. A sweep has a folder
for each of its *points*, or jobs. A manifest's *notes* are its free-form values by name.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import reading
from pipeline.manifest import NAME, PUBLIC, TENSOR_FILES, Manifest
from pipeline.options import Builder
from pipeline.system import listing
from stages.models.earlier_manifests import from_2dae3db, from_9d0d84a, is_from_9d0d84a
from stages.models.provenance import Provenance
from stages.sources.companions import WHOLE_MODELS, matches

# In a ladder, each rung's manifest lies in a folder of its own under this one.
RUNS = "runs"
# The keys of the notes that `package` adds to a manifest:
LADDER = "ladder"  # the names of a rung's files
POINTS = "points"  # the folders of all the points of a packaged sweep
PACKAGED = "packaged"  # the files that `package` wrote itself
RENAMED = "renamed"  # maps a file's published name to the name that the run gave it


def _rungs(folders: Iterable[Path]) -> dict[Path, list[str]]:
    """The names of the model's files, for each of the folders that has a ladder's manifest."""
    rungs = {}
    for folder in folders:
        if not (folder / NAME).exists():
            continue
        if names := Manifest.read(folder).notes.get(LADDER):
            rungs[folder] = names
    return dict(sorted(rungs.items()))


def outputs_in(folder: Path) -> list[Path]:
    """The places of a sweep's or a ladder's outputs, or else the folder itself."""
    if (folder / NAME).exists():
        return [folder]
    if rungs := _rungs(folder.glob(f"{RUNS}/*")):
        return [folder / Path(names[0]).name for names in rungs.values()]
    if (folder / "config.json").exists():
        return [folder]
    points = sorted(path.parent for path in folder.glob(f"[!.]*/{NAME}"))
    return points or [folder]


def without_manifests(folder: Path) -> list[str]:
    """Names a ladder's models that no manifest knows, and a sweep's points that have none."""
    places = outputs_in(folder)
    if places == [folder]:
        return []
    manifests = [Manifest.read(manifest_folder(place)) for place in places]
    known_files: set[str] = set()
    points: set[str] = set()
    for manifest in manifests:
        known_files.update(manifest.files)
        points.update(manifest.notes.get(POINTS, ()))
    models = [path.name for path in listing(folder) if matches(path.name.lower(), WHOLE_MODELS)]
    unknown_models = []
    if LADDER in manifests[0].notes:
        unknown_models = [name for name in models if name not in known_files]
    for path in folder.glob("[!.]*/*"):
        if path.name.endswith(TENSOR_FILES):
            points.add(path.parent.name)
    bare_points = [name for name in points if not (folder / name / NAME).exists()]
    return sorted(unknown_models + bare_points)


def manifest_folder(place: Path) -> Path:
    """The folder in which a place's manifest lies, or the place itself if none is known."""
    if place.is_dir():
        return place
    # In a ladder, a file's name holds that of its manifest's folder.
    likely = [run for run in place.parent.glob(f"{RUNS}/*") if run.name in place.name]
    for folder, names in _rungs(likely).items():
        if place.name in names:
            return folder
    return place


def files_folder(place: Path) -> Path:
    """The folder from which a place's manifest names its files."""
    return place if place.is_dir() else place.parent


def read_manifest(place: Path) -> Manifest:
    """Reads a place's manifest, as today's release would have written it."""
    return _read_upgraded(manifest_folder(place))


def _read_upgraded(folder: Path) -> Manifest:
    """Reads the manifest in a folder, and upgrades one of an earlier release.

    The seal is the manifest's digest of itself. An upgraded manifest is sealed again only if its
    seal was right, so that an upgrade hides no edit.
    """
    with reading(folder / NAME, "Restore it, or run the recipe again."):
        manifest = Manifest.read(folder)
        upgraded = manifest
        if is_from_9d0d84a(upgraded):
            upgraded = from_9d0d84a(upgraded)
        if PUBLIC not in upgraded.notes:
            upgraded = from_2dae3db(upgraded)
        for facts in upgraded.checkpoints.values():
            recorded(facts)  # raises if the provenance is damaged
    if upgraded is not manifest and manifest == manifest.sealed():
        return upgraded.sealed()
    return upgraded


def is_package(manifest: Manifest) -> bool:
    return PACKAGED in manifest.notes


def find_manifest(place: Path) -> Manifest | None:
    """Reads a place's manifest as `read_manifest` does, or returns None if it has none."""
    folder = manifest_folder(place)
    if not (folder / NAME).exists():
        return None
    return _read_upgraded(folder)


def recorded(facts: Mapping[str, Any]) -> Provenance:
    """The provenance that a manifest records among the facts of one checkpoint."""
    builder = Builder(imports=False)
    provenance: Provenance | None = builder.instance(Provenance, facts["provenance"], "")
    if provenance is None:
        raise ValueError(builder.problems[0])
    return provenance
