"""Where a manifest lies, and what it says of its checkpoints."""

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

# A ladder is one folder with a model's files at several sizes. Each one's manifest lies in a folder of its own under
# RUNS, and its note LADDER lists its files. A *place* is an output's folder, or such a file.
RUNS, LADDER = "runs", "ladder"
POINTS = "points"  # in each manifest of a packaged sweep, the note that has the folders of them all
PACKAGED = "packaged"  # the note that has the files that `package` wrote itself
RENAMED = "renamed"  # and the one that has, by their published names, the run's names for files


def _rungs(folders: Iterable[Path]) -> dict[Path, list[str]]:
    """For those that have a manifest of a ladder: its model's files."""
    found = {
        folder: Manifest.read(folder).notes.get(LADDER)
        for folder in folders
        if (folder / NAME).exists()
    }
    return {folder: names for folder, names in sorted(found.items()) if names}


def outputs_in(folder: Path) -> list[Path]:
    """The places of a sweep's or a ladder's outputs, or else the folder itself."""
    if (folder / NAME).exists():
        return [folder]
    rungs = [folder / Path(names[0]).name for names in _rungs(folder.glob(f"{RUNS}/*")).values()]
    points = (
        []
        if (folder / "config.json").exists()
        else sorted(path.parent for path in folder.glob(f"[!.]*/{NAME}"))
    )
    return rungs or points or [folder]


def without_manifests(folder: Path) -> list[str]:
    """In a sweep or a ladder: the models that no manifest knows, and the points that the others' manifests miss."""
    if (places := outputs_in(folder)) == [folder]:
        return []
    manifests = [Manifest.read(manifest_folder(place)) for place in places]
    listed = {name for manifest in manifests for name in manifest.files}
    models = [path.name for path in listing(folder) if matches(path.name.lower(), WHOLE_MODELS)]
    unlisted = (
        [name for name in models if name not in listed] if LADDER in manifests[0].notes else []
    )
    expected = {name for manifest in manifests for name in manifest.notes.get(POINTS, ())}
    expected |= {
        path.parent.name for path in folder.glob("[!.]*/*") if path.name.endswith(TENSOR_FILES)
    }
    return sorted([*unlisted, *(name for name in expected if not (folder / name / NAME).exists())])


def manifest_folder(place: Path) -> Path:
    """In a ladder, a file's name holds that of its manifest's folder."""
    likely = (
        ()
        if place.is_dir()
        else (each for each in place.parent.glob(f"{RUNS}/*") if each.name in place.name)
    )
    return next((folder for folder, names in _rungs(likely).items() if place.name in names), place)


def files_folder(place: Path) -> Path:
    """That its manifest's files are named from."""
    return place if place.is_dir() else place.parent


def read_manifest(place: Path) -> Manifest:
    """As today's release would have written it."""
    folder = manifest_folder(place)
    with reading(folder / NAME, "Restore it, or run the recipe again."):
        manifest = Manifest.read(folder)
        upgraded = from_9d0d84a(manifest) if is_from_9d0d84a(manifest) else manifest
        upgraded = upgraded if PUBLIC in upgraded.notes else from_2dae3db(upgraded)
        for facts in upgraded.checkpoints.values():
            recorded(facts)  # for its refusal
    return (
        upgraded.sealed()
        if upgraded is not manifest and manifest == manifest.sealed()
        else upgraded
    )


def is_package(manifest: Manifest) -> bool:
    return PACKAGED in manifest.notes


def find_manifest(place: Path) -> Manifest | None:
    return read_manifest(place) if (manifest_folder(place) / NAME).exists() else None


def recorded(facts: Mapping[str, Any]) -> Provenance:
    """Of one of a manifest's checkpoints."""
    provenance: Provenance | None = (builder := Builder(imports=False)).instance(
        Provenance, facts["provenance"], ""
    )
    if provenance is None:
        raise ValueError(builder.problems[0])
    return provenance
