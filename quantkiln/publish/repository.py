"""Lays out a repository: one output, a ladder, or a folder for each point of a sweep.

A ladder is one model's GGUF files of several types, side by side. Each type is a rung.
"""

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

# The manifest's note that has the model's "name" and the "repo", for a later update.
PUBLISHED_AS = "published_as"


def by_name(points: Sequence[Contents], as_ladder: bool) -> dict[str, Contents]:
    """Names each point for its folder or, in a ladder, its type. Those of one type get both."""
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
    """All files of a repository, by their paths in it. Nothing is on disk until `write`."""

    repo: str | None  # its id on the Hub
    copied: dict[str, Copy] = field(default_factory=dict)
    written: dict[str, bytes] = field(default_factory=dict)
    # By the folder that each goes into: a manifest, and each of its files' path in the repository.
    manifests: dict[str, tuple[Manifest, dict[str, str]]] = field(default_factory=dict)

    @staticmethod
    def of(points: Mapping[str, Contents], as_ladder: bool, repo: str | None) -> Repository:
        """Lays out the points, which are as `by_name` gives them."""
        repository = Repository(repo)
        _refuse_unlike(list(points.values()))
        if len(points) == 1:
            repository._add_whole(next(iter(points.values())), ".", repo)
        elif as_ladder:
            repository._add_ladder(points)
        else:
            added = {}
            for name, point in points.items():
                added[name] = repository._add_whole(point, name, None)
            repository.written |= sweep_files(added, repo)
        return repository

    def _add_ladder(self, points: Mapping[str, Contents]) -> None:
        """Puts all weights at the top, and each rung's manifest and recipe into its own folder."""
        imatrices = set()
        for point in points.values():
            if IMATRIX in point.sources:
                imatrices.add(point.sources[IMATRIX].record)
        rungs = {}
        for label, point in points.items():
            rung = point.named(label, f"{RUNS}/{label}")
            if len(imatrices) > 1:
                rung = _with_own_imatrix(rung, f"{RUNS}/{label}")
            rungs[label] = rung
        shared = sweep_files({rung.models[0]: rung for rung in rungs.values()}, self.repo)
        for label, rung in rungs.items():
            self._add(
                replace(rung, written=rung.written | shared),
                folder=".",
                manifest_folder=f"{RUNS}/{label}",
                notes={LADDER: rung.models},
            )

    def _add_whole(self, contents: Contents, folder: str, repo: str | None) -> Contents:
        """Puts a point into a folder, with a card of its own. Returns it with its files named."""
        contents = contents.named(contents.label)
        card = model_card(contents, repo)
        with_card = replace(contents, written=contents.written | {CARD: card})
        self._add(with_card, folder=folder, manifest_folder=folder, notes={})
        return contents

    def _add(
        self, contents: Contents, folder: str, manifest_folder: str, notes: Mapping[str, object]
    ) -> None:
        """Adds a point's files and its manifest. Points may share a file if it is the same."""
        names = [*contents.copied, *contents.written]
        places = {name: Path(folder, name).as_posix() for name in names}
        for name, place in places.items():
            if name in contents.written:
                content = contents.written[name]
                is_same = self.written.setdefault(place, content) == content
            else:
                copy = contents.sources[contents.copied[name]]
                is_same = self.copied.setdefault(place, copy).record == copy.record
            if not is_same:
                raise UserError(
                    f"{contents.place} has another {name} than the other points. "
                    "Package it by itself."
                )
        del places[CARD]  # which is the user's to edit, so no digest is kept of it
        renamed = {new: old for new, old in contents.copied.items() if new != old}
        all_notes = {
            **contents.manifest.notes,
            **notes,
            PACKAGED: list(contents.written),
            RENAMED: renamed,
            PUBLISHED_AS: {"name": contents.name, "repo": self.repo},
        }
        self.manifests[manifest_folder] = (replace(contents.manifest, notes=all_notes), places)

    def write(self, folder: Path) -> None:
        files = {name: copy.write(folder / name) for name, copy in self.copied.items()}
        files |= write_small_files(folder, self.written)
        shared_notes = {}
        if len(self.manifests) > 1:
            shared_notes[POINTS] = list(self.manifests)
        for inner, (manifest, places) in self.manifests.items():
            records = {name: files[place] for name, place in places.items()}
            published = replace(manifest, files=records, notes=manifest.notes | shared_notes)
            published.write(folder / inner)


def _with_own_imatrix(point: Contents, folder: str) -> Contents:
    """Moves the point's importance matrix into its own folder.

    Points that had other samples, or another machine, measured other sums, and cannot share one.
    """
    copied = {}
    for name, name_in_the_output in point.copied.items():
        published_name = f"{folder}/{name}" if name == IMATRIX else name
        copied[published_name] = name_in_the_output
    return replace(point, copied=copied)


def _refuse_unlike(points: Sequence[Contents]) -> None:
    """Refuses points of different models or scorings, as one card speaks of them all."""
    sources = {}
    scorings = {}
    for point in points:
        inputs = point.manifest.inputs
        sources[point.place] = {record.digest for record in inputs if record.stage == "load"}
        if score := point.score:
            scorings[point.place] = (score.against, score.text)
    _refuse_unequal(sources, "made from different models")
    _refuse_unequal(scorings, "scored in different ways")


def _refuse_unequal(by_place: Mapping[Path, object], how: str) -> None:
    for first, second in pairwise(by_place):
        if by_place[first] != by_place[second]:
            raise UserError(
                f"{first} and {second} were {how}, so they cannot share a card. "
                "Package each by itself."
            )
