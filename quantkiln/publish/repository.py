"""The files of a repository: one output, a ladder of GGUF files, or a folder for each point of a sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from pipeline.errors import UserError
from pipeline.manifest import Manifest
from pipeline.text import without_user
from pipeline.writer import write_small_files
from quantkiln.publish.card import model_card
from quantkiln.publish.contents import Contents
from quantkiln.publish.copies import Copy
from quantkiln.publish.sweep_card import sweep_files
from stages.models.manifests import LADDER, PACKAGED, POINTS, RENAMED, RUNS
from stages.sources.cards import CARD
from stages.sources.companions import IMATRIX

PUBLISHED_AS = (
    "published_as"  # the note that has the model's "name" and the "repo", for a later update
)


def by_name(points: Sequence[Contents], as_ladder: bool) -> dict[str, Contents]:
    """Each under the name of its folder or, in a ladder, of its type. Points that share a type get both."""
    counts = Counter(point.label for point in points)
    named = {}
    for point in points:
        folder = without_user(point.place.name)
        if not as_ladder:
            named[folder] = point
        elif counts[point.label] > 1:
            named[f"{folder}-{point.label}"] = point
        else:
            named[str(point.label)] = point
    return named


@dataclass
class Repository:
    repo: str | None  # its id on the Hub
    copied: dict[str, Copy] = field(default_factory=dict)
    written: dict[str, bytes] = field(default_factory=dict)
    # By the folder that each goes into: a manifest, and for each of its files the name in the repository.
    manifests: dict[str, tuple[Manifest, dict[str, str]]] = field(default_factory=dict)

    @staticmethod
    def of(points: Mapping[str, Contents], as_ladder: bool, repo: str | None) -> Repository:
        """`points` are as `by_name` gives them."""
        repository = Repository(repo)
        _refuse_unlike(list(points.values()))
        if len(points) == 1:
            repository._add_whole(next(iter(points.values())), ".", repo)
        elif as_ladder:
            repository._add_ladder(points)
        else:
            whole = {
                name: repository._add_whole(point, name, None) for name, point in points.items()
            }
            repository.written |= sweep_files(whole, repo)
        return repository

    def _add_ladder(self, points: Mapping[str, Contents]) -> None:
        rungs = {label: point.named(label, f"{RUNS}/{label}") for label, point in points.items()}
        matrices = {
            point.sources[IMATRIX].record for point in points.values() if IMATRIX in point.sources
        }
        if len(matrices) > 1:
            rungs = {
                label: _with_own_imatrix(rung, f"{RUNS}/{label}") for label, rung in rungs.items()
            }
        shared = sweep_files({rung.models[0]: rung for rung in rungs.values()}, self.repo)
        for label, rung in rungs.items():
            self._add(
                replace(rung, written=rung.written | shared),
                ".",
                f"{RUNS}/{label}",
                {LADDER: rung.models},
            )

    def _add_whole(self, contents: Contents, folder: str, repo: str | None) -> Contents:
        contents = contents.named(contents.label)
        self._add(
            replace(contents, written=contents.written | {CARD: model_card(contents, repo)}),
            folder,
            folder,
            {},
        )
        return contents

    def _add(
        self, contents: Contents, folder: str, of_manifest: str, notes: Mapping[str, object]
    ) -> None:
        places = {
            name: Path(folder, name).as_posix() for name in contents.copied | contents.written
        }
        for name, place in places.items():
            if name in contents.written:
                is_same = (
                    self.written.setdefault(place, contents.written[name]) == contents.written[name]
                )
            else:
                copy = contents.sources[contents.copied[name]]
                is_same = self.copied.setdefault(place, copy).record == copy.record
            if not is_same:
                raise UserError(
                    f"{contents.place} has another {name} than the other points. Package it by itself."
                )
        del places[CARD]  # which is the user's to edit, so no digest is kept of it
        notes = {
            **contents.manifest.notes,
            **notes,
            PACKAGED: list(contents.written),
            RENAMED: {
                name: runs_name for name, runs_name in contents.copied.items() if name != runs_name
            },
            PUBLISHED_AS: {"name": contents.name, "repo": self.repo},
        }
        self.manifests[of_manifest] = replace(contents.manifest, notes=notes), places

    def write(self, folder: Path) -> None:
        files = {name: copy.write(folder / name) for name, copy in self.copied.items()}
        files |= write_small_files(folder, self.written)
        points = {POINTS: list(self.manifests)} if len(self.manifests) > 1 else {}
        for inner, (manifest, places) in self.manifests.items():
            own_files = {name: files[place] for name, place in places.items()}
            replace(manifest, files=own_files, notes=manifest.notes | points).write(folder / inner)


def _with_own_imatrix(point: Contents, folder: str) -> Contents:
    """Points that had other samples, or another machine, measured other sums."""
    copied = {
        f"{folder}/{name}" if name == IMATRIX else name: own for name, own in point.copied.items()
    }
    return replace(point, copied=copied)


def _refuse_unlike(points: Sequence[Contents]) -> None:
    """One card speaks of them all."""

    def source_of(point: Contents) -> set[str]:
        return {each.digest for each in point.manifest.inputs if each.stage == "load"}

    scorings = {
        point.place: (score.against, score.text) for point in points if (score := point.score)
    }
    sources = {point.place: source_of(point) for point in points}
    for what, values in (
        ("made from different models", sources),
        ("scored in different ways", scorings),
    ):
        for (first, own), (second, other) in pairwise(values.items()):
            if own != other:
                raise UserError(
                    f"{first} and {second} were {what}, so they cannot share a card. Package each by itself."
                )
