"""Samples of a model's inputs, and the batches that a model gets them in."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pipeline.context import Context
from pipeline.decisions import DECIDED
from pipeline.digest import digest_of
from pipeline.entry import upstream
from pipeline.lazy import torch
from pipeline.store import Fact, Store
from pipeline.work import Work

BATCH_TOKENS = {"cpu": 2048, "cuda": 4096, "mps": 2048}
# A *run* is this many consecutive tokens. Two texts do not share one by chance, so a shared run
# shows that the scored text overlaps the calibration text.
RUN = 32


@dataclass(frozen=True)
class Pictures:
    """The pictures of one sample.

    Their pixels are large, so they are made only while the tower runs.
    """

    digest: str  # of all that the inputs depend on
    # Makes all of the model's inputs, as its processor gives them.
    inputs: Callable[[], Mapping[str, torch.Tensor]]


@dataclass(frozen=True)
class PictureAmount:
    """What a plan expects of the samples with pictures.

    `count`, `all_tokens` and `all_patches` are totals. The other fields are those of the largest
    sample. A patch is one position of the vision tower's input.
    """

    count: int = 0
    all_tokens: int = 0
    longest: int = 0  # in tokens
    all_patches: int = 0
    patches: int = 0
    attended_patches: int = 0  # the number of patches that one patch attends to
    pixel_bytes: int = 0

    def __add__(self, other: PictureAmount) -> PictureAmount:
        return PictureAmount(
            count=self.count + other.count,
            all_tokens=self.all_tokens + other.all_tokens,
            longest=max(self.longest, other.longest),
            all_patches=self.all_patches + other.all_patches,
            patches=max(self.patches, other.patches),
            attended_patches=max(self.attended_patches, other.attended_patches),
            pixel_bytes=max(self.pixel_bytes, other.pixel_bytes),
        )


@dataclass(frozen=True)
class Sample:
    """One sequence of tokens that a model is run on."""

    ids: list[int]
    # For each position, whether what it predicts counts in a score. In a chat, the assistant's do.
    scored: list[bool]
    kind: str = ""  # the name that it is scored under, or "pictures" or "variation"
    pictures: Pictures | None = None

    @staticmethod
    def of(ids: list[int]) -> Sample:
        """A sample in which every position is scored."""
        return Sample(ids, [True] * len(ids))

    @staticmethod
    def joined(parts: Sequence[Sample]) -> Sample:
        ids = []
        scored = []
        for part in parts:
            ids += part.ids
            scored += part.scored
        return Sample(ids, scored)

    @property
    def content(self) -> object:
        """What tells it from any other."""
        if self.pictures:
            return self.ids, self.scored, self.pictures.digest
        if all(self.scored):
            return self.ids
        return self.ids, self.scored

    def runs(self, step: int) -> Iterator[int]:
        """Yields hashes of its runs of tokens, which start `step` apart.

        Runs with a position that is not scored are left out, as every chat may have those: a
        system prompt, for example.
        """
        for start in range(0, len(self.ids) - RUN + 1, step):
            run = slice(start, start + RUN)
            if all(self.scored[run]):
                yield hash(tuple(self.ids[run]))


@dataclass(frozen=True)
class Samples:
    """Samples that are drawn when they are first needed, and what a plan knows of them before.

    The plan's figures are upper bounds or estimates. Whatever uses `drawn.result()`, such as
    `tokens`, `digest` and the batches, reads the data. A sample's *place* is its index in that
    list.
    """

    drawn: Work[list[Sample]]
    most_tokens: int  # in the samples of text alone
    length: int  # of the longest of those
    names: tuple[str, ...] = ()  # of the texts, for the public
    is_bounded: bool = False  # data.samples=auto took fewer than the model could use, to save time
    # The options that chose the samples. A plan compares these in place of the samples' digest.
    options: object = None
    expected_pictures: Callable[[], PictureAmount] = PictureAmount

    @property
    def pictures(self) -> PictureAmount:
        return self.expected_pictures()

    @property
    def all_tokens(self) -> int:
        """The tokens that a plan expects, with those of the samples with pictures."""
        return self.most_tokens + self.pictures.all_tokens

    @property
    def longest(self) -> int:
        return max(self.length, self.pictures.longest)

    @property
    def most(self) -> int:
        """The most samples of text that a plan expects or, if there are none, of pictures."""
        return self.most_tokens // self.length or self.pictures.count

    @property
    def tokens(self) -> int:
        """The number of tokens that were really drawn."""
        return sum(len(sample.ids) for sample in self.drawn.result())

    def digest(self) -> str:
        return digest_of([sample.content for sample in self.drawn.result()])

    def overlap_with(self, other: Samples) -> dict[str, float]:
        """The share of each kind's samples that have tokens or pictures in common with `other`.

        Tokens count only as a whole run. A kind without any such sample is left out.
        """
        their_runs: set[int] = set()
        their_pictures = set()
        for sample in other.drawn.result():
            their_runs.update(sample.runs(step=RUN))
            if sample.pictures:
                their_pictures.add(sample.pictures.digest)
        overlaps = defaultdict(list)
        for sample in self.drawn.result():
            is_same = bool(sample.pictures and sample.pictures.digest in their_pictures)
            overlaps[sample.kind].append(is_same or not their_runs.isdisjoint(sample.runs(step=1)))
        return {kind: sum(flags) / len(flags) for kind, flags in overlaps.items() if any(flags)}

    def batch_count(self, ctx: Context) -> int:
        """The number of batches, of all processes together."""
        return len(self._batched(ctx))

    def members(self, ctx: Context) -> dict[int, list[int]]:
        """This process's batches by their number among all, each as the places of its samples."""
        numbered = list(enumerate(self._batched(ctx)))
        return dict(ctx.peers.share(numbered))

    def _batched(self, ctx: Context) -> list[list[int]]:
        """All batches, as the places of their samples. A sample with pictures is one by itself."""
        drawn = self.drawn.result()
        of_text = [place for place, sample in enumerate(drawn) if not sample.pictures]
        lengths = [len(drawn[place].ids) for place in of_text]
        together = []
        for batch in batched(lengths, BATCH_TOKENS[ctx.device.type]):
            together.append([of_text[number] for number in batch])
        alone = [[place] for place, sample in enumerate(drawn) if sample.pictures]
        return together + alone

    def batches(self, ctx: Context) -> dict[int, torch.Tensor]:
        """This process's batches, each as token ids [samples, length]."""
        drawn = self.drawn.result()
        batches = {}
        for number, places in self.members(ctx).items():
            batches[number] = torch.tensor([drawn[place].ids for place in places])
        return batches


SAMPLES = Fact[Samples]("samples", "calibrate")
# Set by a budget, and by a scheme that solves. The job then counts as calibrated, and is scored,
# even if no tensor came to depend on the samples.
MEASURED = Fact[bool]("measured", "quantize")


def samples_behind(store: Store) -> Samples | None:
    """The samples, if any of the store's tensors depends on them."""
    samples = SAMPLES.get(store)
    if not samples:
        return None
    decided = DECIDED.get(store)
    deciding_works = decided.works if decided else ()
    if samples.drawn in upstream([*store.values(), *deciding_works]):
        return samples
    return None


def calibration_of(store: Store) -> Samples | None:
    """The samples, if the job calibrates."""
    if MEASURED.get(store):
        return SAMPLES.get(store)
    return samples_behind(store)


def batched(lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Groups the places of samples with those lengths into batches of up to `tokens` tokens.

    Only samples of one length go together, so that there is never any padding.
    """
    by_length = defaultdict(list)
    for place, length in enumerate(lengths):
        by_length[length].append(place)
    batches = []
    for length, alike in by_length.items():
        quarter = math.ceil(len(alike) / 4)  # so that several processes each get a batch
        size = max(1, min(tokens // length, quarter))
        batches += [alike[first : first + size] for first in range(0, len(alike), size)]
    return batches
