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
RUN = 32  # tokens that two texts do not share by chance


@dataclass(frozen=True)
class Pictures:
    """Those of one sample. Their pixels are large, so they are made only while the tower runs."""

    digest: str  # of all that the inputs depend on
    inputs: Callable[
        [], Mapping[str, torch.Tensor]
    ]  # all of the model's, as its processor gives them


@dataclass(frozen=True)
class PictureAmount:
    """What a plan expects of the samples with pictures. The sizes are those of the largest."""

    count: int = 0
    all_tokens: int = 0
    longest: int = 0  # in tokens
    all_patches: int = 0
    patches: int = 0
    attended_patches: int = 0  # that one patch attends to
    pixel_bytes: int = 0

    def __add__(self, other: PictureAmount) -> PictureAmount:
        return PictureAmount(
            self.count + other.count,
            self.all_tokens + other.all_tokens,
            max(self.longest, other.longest),
            self.all_patches + other.all_patches,
            max(self.patches, other.patches),
            max(self.attended_patches, other.attended_patches),
            max(self.pixel_bytes, other.pixel_bytes),
        )


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    scored: list[
        bool
    ]  # for each position, whether what it predicts counts in a score. In a chat, the assistant's
    kind: str = ""
    pictures: Pictures | None = None

    @staticmethod
    def of(ids: list[int]) -> Sample:
        return Sample(ids, [True] * len(ids))

    @staticmethod
    def joined(parts: Sequence[Sample]) -> Sample:
        return Sample(
            [n for part in parts for n in part.ids],
            [flag for part in parts for flag in part.scored],
        )

    @property
    def content(self) -> object:
        """What tells it from any other."""
        if self.pictures:
            return self.ids, self.scored, self.pictures.digest
        return self.ids if all(self.scored) else (self.ids, self.scored)

    def runs(self, step: int) -> Iterator[int]:
        """Hashes of its runs of tokens, but for those that every chat may have, such as a system prompt."""
        starts = range(0, len(self.ids) - RUN + 1, step)
        return (
            hash(tuple(self.ids[at : at + RUN])) for at in starts if all(self.scored[at : at + RUN])
        )


@dataclass(frozen=True)
class Samples:
    drawn: Work[list[Sample]]
    most_tokens: int  # in those of text alone
    length: int  # of the longest of those
    names: tuple[str, ...] = ()  # of the texts, for the public
    is_bounded: bool = False  # by time: the model could use more
    options: object = None  # that named them, which stand for them in a plan
    expected_pictures: Callable[[], PictureAmount] = PictureAmount

    @property
    def pictures(self) -> PictureAmount:
        return self.expected_pictures()

    @property
    def all_tokens(self) -> int:
        """That a plan expects."""
        return self.most_tokens + self.pictures.all_tokens

    @property
    def longest(self) -> int:
        return max(self.length, self.pictures.longest)

    @property
    def most(self) -> int:
        """Of text or, if there are none, with pictures."""
        return self.most_tokens // self.length or self.pictures.count

    @property
    def tokens(self) -> int:
        return sum(len(sample.ids) for sample in self.drawn.result())

    def digest(self) -> str:
        return digest_of([sample.content for sample in self.drawn.result()])

    def overlap_with(self, other: Samples) -> dict[str, float]:
        """For each kind, the share of its samples that have a run of tokens in common with the others."""
        theirs, overlaps = (
            {run for sample in other.drawn.result() for run in sample.runs(RUN)},
            defaultdict(list),
        )
        pictured = {sample.pictures.digest for sample in other.drawn.result() if sample.pictures}
        for sample in self.drawn.result():
            is_same = bool(sample.pictures and sample.pictures.digest in pictured)
            overlaps[sample.kind].append(is_same or not theirs.isdisjoint(sample.runs(1)))
        return {kind: sum(each) / len(each) for kind, each in overlaps.items() if any(each)}

    def batch_count(self, ctx: Context) -> int:
        """Of all processes."""
        return len(self._batched(ctx))

    def members(self, ctx: Context) -> dict[int, list[int]]:
        """This process's batches, each as the places of its samples."""
        return dict(ctx.peers.share(list(enumerate(self._batched(ctx)))))

    def _batched(self, ctx: Context) -> list[list[int]]:
        """A sample with pictures is a batch by itself."""
        drawn = self.drawn.result()
        of_text = [place for place, sample in enumerate(drawn) if not sample.pictures]
        batches = batched(
            [len(drawn[place].ids) for place in of_text], BATCH_TOKENS[ctx.device.type]
        )
        together = [[of_text[number] for number in batch] for batch in batches]
        alone = [[place] for place, sample in enumerate(drawn) if sample.pictures]
        return together + alone

    def batches(self, ctx: Context) -> dict[int, torch.Tensor]:
        """This process's batches, each as token ids [samples, length]."""
        drawn = self.drawn.result()
        return {
            number: torch.tensor([drawn[at].ids for at in places])
            for number, places in self.members(ctx).items()
        }


SAMPLES = Fact[Samples]("samples", "calibrate")
MEASURED = Fact[bool](
    "measured", "quantize"
)  # by a scheme that takes samples, even if no value depends on them


def samples_behind(store: Store) -> Samples | None:
    """The samples, if any of the store's tensors depends on them."""
    samples, decided = SAMPLES.get(store), DECIDED.get(store)
    if samples and samples.drawn in upstream(
        [*store.values(), *(decided.works if decided else ())]
    ):
        return samples
    return None


def calibration_of(store: Store) -> Samples | None:
    """The samples, if the job calibrates."""
    return SAMPLES.get(store) if MEASURED.get(store) else samples_behind(store)


def batched(lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Only samples of one length go together, so that there is never any padding."""
    by_length = defaultdict(list)
    for place, length in enumerate(lengths):
        by_length[length].append(place)
    batches = []
    for length, alike in by_length.items():
        quarter = math.ceil(len(alike) / 4)  # so that several processes each get a batch
        size = max(1, min(tokens // length, quarter))
        batches += [alike[first : first + size] for first in range(0, len(alike), size)]
    return batches
