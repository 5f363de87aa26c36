"""`package --update`: a repository is laid out again, from its own points and the new ones."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path, PurePosixPath

from huggingface_hub import ModelCard

from pipeline.digest import file_digest
from pipeline.errors import UserError, listed, reading, refuse
from pipeline.manifest import NAME, TENSOR_FILES, Manifest
from pipeline.output import Output
from pipeline.recipe_file import RECIPE
from pipeline.text import without_user
from quantkiln.publish.contents import (
    Contents,
    Options,
    Warn,
    card_metadata,
    label_of,
    opened,
    usual_name,
)
from quantkiln.publish.copies import Copy, carry_over
from quantkiln.publish.marked_part import with_new_part
from quantkiln.publish.repository import PUBLISHED_AS, Repository, by_name
from quantkiln.publish.sweep_card import PICTURE
from quantkiln.publish.traits import Traits
from stages.formats.gguf.modelfile import HUB_FILES, MODELFILE
from stages.formats.gguf.publishing import with_names
from stages.models.manifests import (
    LADDER,
    PACKAGED,
    POINTS,
    RENAMED,
    files_folder,
    find_manifest,
    is_package,
    manifest_folder,
    outputs_in,
)
from stages.models.model import model_of
from stages.sources.cards import CARD

_WRITTEN_AGAIN = (CARD, PICTURE, MODELFILE, *HUB_FILES)


def write_updated(
    source: Path, output: Output, options: Options, repo: str | None, warn: Warn
) -> list[str]:
    """Writes the updated repository into the output's staging folder, and says what changed.

    The repository itself is only read.
    """
    folder = output.path
    manifests = {place: _published_manifest(place) for place in outputs_in(folder)}
    first_place, first_manifest = next(iter(manifests.items()))
    options = _with_facts_of_the_card(options, folder / CARD)
    old_points = [_published(place, manifest, options) for place, manifest in manifests.items()]
    name = old_points[0].name
    if options.name not in (None, name):
        raise UserError(
            f"The model in {folder} is named {name}. Leave --name out, or package it anew."
        )
    options = replace(options, name=name)
    new_points = [Contents.of(place, options, warn) for place in outputs_in(source)]

    has_folders = first_place.is_dir() and first_place != folder
    as_ladder = not has_folders and all(point.label for point in [*old_points, *new_points])
    if as_ladder:
        points = _in_a_ladder(old_points, new_points)
    elif has_folders:
        points = by_name(old_points, as_ladder) | by_name(new_points, as_ladder)
    else:
        points = {".": _sole_replacement(old_points, new_points, folder)}
    repo = repo or first_manifest.notes.get(PUBLISHED_AS, {}).get("repo")
    repository = Repository.of(points, as_ladder, repo)

    ours = _files_of_ours(manifests, folder)
    for file, content in repository.written.items():
        path = folder / file
        is_users_card = PurePosixPath(file).name == CARD and path.exists() and path not in ours
        if is_users_card:
            repository.written[file] = with_new_part(path, content)
            ours.add(path)
    users_files = [path for path in folder.rglob("*") if path not in ours]
    _refuse_files_in_the_way(users_files, repository, folder)
    repository.write(output.staging)
    _carry_over_users_files(users_files, output, warn)
    return _changes(old_points, points, warn)


def _carry_over_users_files(users_files: list[Path], output: Output, warn: Warn) -> None:
    for path in users_files:
        target = output.staging / path.relative_to(output.path)
        if path.is_symlink() or path.is_file():
            carry_over(path, target)
        elif not any(path.iterdir()):  # git needs its empty folders
            target.mkdir(parents=True, exist_ok=True)
    strays = [path.name for path in users_files if path.name.endswith(TENSOR_FILES)]
    if strays:
        warn(
            f"No type of the package has {listed(strays, 'and')}. "
            "Delete that, unless it is yours to publish."
        )


def _changes(old_points: list[Contents], points: dict[str, Contents], warn: Warn) -> list[str]:
    """Returns a line for each point that was added or replaced, and warns of lost answers."""
    kept_places = {point.place for point in points.values()}
    replaced = [point for point in old_points if point.place not in kept_places]
    old_places = {point.place for point in old_points}
    new_points = [point for point in points.values() if point.place not in old_places]
    if any(point.answers for point in replaced) and not all(point.answers for point in new_points):
        warn(
            "What was replaced had answers on the card. "
            "For new ones, run quantkiln ask, and update again."
        )
    lines = [f"Added: {point.label or point.place.name}" for point in new_points]
    return lines + [f"Replaced: {point.place.name}" for point in replaced]


def _published_manifest(place: Path) -> Manifest:
    """Reads the manifest of a point in a repository, and refuses one whose files are damaged."""
    manifest = find_manifest(place)
    if not (manifest and is_package(manifest)):
        raise UserError(
            f"{place} is no package. Give --update a folder that quantkiln package wrote."
        )
    weights = [name for name in manifest.files if name.endswith(TENSOR_FILES)]
    damage = manifest.damage(files_folder(place), unread=weights)
    # The card is the user's to edit, though earlier releases kept its digest.
    problems = [problem for problem in damage if not problem.startswith(CARD)]
    refuse(
        f"In {files_folder(place)}, {problem} Restore it, or package all into a new folder."
        for problem in problems
    )
    return manifest


def _with_facts_of_the_card(options: Options, card: Path) -> Options:
    """Takes the base model and the licence from the card's top, which is the user's and stays."""
    if not card.exists():
        return options
    with reading(card, "Correct the metadata at its top."):
        data = ModelCard(card.read_text("utf-8-sig", errors="replace")).data
    for key in ("base_model", "license"):
        if getattr(options, key) not in (None, data.get(key)):
            raise UserError(
                f"An update leaves the top of {card} alone. "
                f"Set {key} there, and leave its option out."
            )
    return replace(options, base_model=data.get("base_model"), license=data.get("license"))


def _published(place: Path, manifest: Manifest, options: Options) -> Contents:
    """Reads a point of a repository back, as it was before its files were named."""
    folder = files_folder(place)
    renamed = manifest.notes.get(RENAMED, {})
    sources = {}
    written = {}
    for file, record in manifest.files.items():
        last_name = PurePosixPath(file).name
        if file not in manifest.notes[PACKAGED]:
            sources[renamed.get(file, file)] = Copy(folder / file, record, is_published=True)
        elif last_name not in _WRITTEN_AGAIN:
            written[RECIPE if last_name == RECIPE else file] = (folder / file).read_bytes()
    store = opened(place, manifest, options.trust)
    format_name = manifest.checkpoints["."]["format"]
    name = manifest.notes.get(PUBLISHED_AS, {}).get("name")
    label = None
    if format_name == "gguf":
        first = model_of(store).files[0]
        is_rung = LADDER in manifest.notes
        label = manifest_folder(place).name if is_rung else label_of(first, manifest)
        name = name or first.name.rpartition(f"-{label}")[0]
    as_of_the_run = replace(
        manifest,
        files={file: copy.record for file, copy in sources.items()},
        commands=[with_names(command, renamed) for command in manifest.commands],
        notes={key: note for key, note in manifest.notes.items() if key not in (LADDER, POINTS)},
    )
    return Contents(
        place=place,
        manifest=as_of_the_run,
        sources=sources,
        copied={file: file for file in sources},
        written=written,
        name=name or usual_name(manifest, options.base_model),
        label=label,
        base_model=options.base_model,
        metadata=card_metadata(folder, manifest, options.license),
        traits=Traits.of(store, format_name),
    )


def _in_a_ladder(old_points: list[Contents], new_points: list[Contents]) -> dict[str, Contents]:
    """Joins the points of a ladder, by label.

    A new point replaces the one of its type or, where several have that type, the one with its
    own run's name.
    """
    points = {str(point.label): point for point in old_points}
    for label, point in by_name(new_points, as_ladder=True).items():
        with_run = f"{without_user(point.place.name)}-{point.label}"
        key = with_run if with_run in points else label
        points[key] = point
    return points


def _sole_replacement(
    old_points: list[Contents], new_points: list[Contents], folder: Path
) -> Contents:
    """Returns the point that replaces a repository's only one, and refuses any other change.

    Only GGUF files can lie side by side, and moving a checkpoint into a folder would break its
    users' commands.
    """
    old = old_points[0]
    new = new_points[0]
    is_one_for_one = len(old_points) == len(new_points) == 1
    is_alike = old.format_name == new.format_name and old.traits.layers == new.traits.layers
    if is_one_for_one and is_alike:
        return new
    raise UserError(
        f"{folder} has its weights at its top, where only GGUF files can join GGUF files, "
        "and only the same scheme can replace another. "
        "Package all as one sweep, into a new folder."
    )


def _files_of_ours(manifests: dict[Path, Manifest], folder: Path) -> set[Path]:
    """Returns the files that a package wrote.

    A card is among them only if it is an earlier release's, and was never edited.
    """
    ours = set()
    if any(POINTS in manifest.notes and manifest.metrics for manifest in manifests.values()):
        ours.add(folder / PICTURE)
    for place, manifest in manifests.items():
        ours.add(manifest_folder(place) / NAME)
        for file, record in manifest.files.items():
            path = files_folder(place) / file
            if file != CARD or (path.exists() and file_digest(path) == record.digest):
                ours.add(path)
    return ours


def _refuse_files_in_the_way(users_files: list[Path], repository: Repository, folder: Path) -> None:
    manifests = [f"{inner}/{NAME}" for inner in repository.manifests]
    needed = [*repository.copied, *repository.written, *manifests]
    in_the_way = {folder / file for file in needed}.intersection(users_files)
    if in_the_way:
        names = listed(sorted(in_the_way), "and")
        raise UserError(f"An update would replace {names}, which no package wrote. Move it.")
