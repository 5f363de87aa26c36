"""The model-written corpus that ships with the package.

One part is to calibrate on, and one is held out to score on.

A `part` is the folder of one of those. A `kind` is one of the keys of `SHARES`.
"""

from __future__ import annotations

import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from pipeline.digest import digest_of, file_digest
from stages.data.chats import Chat
from stages.data.samples import Sample
from stages.data.sampling import Sampler

MIXED = "mixed"  # its name in a list of paths
_CORPUS = Path(__file__).with_name("corpus")
CALIBRATION = _CORPUS / "calibration"
HELD_OUT = _CORPUS / "held_out"
# Each kind's share of the calibration samples.
SHARES = {"chat": 0.35, "code": 0.15, "languages": 0.3, "math": 0.05, "prose": 0.15}
SCORED_TOKENS = 2560  # of each kind, unless a number of samples is asked for
BYTES_PER_TOKEN = 4
SHORTEST_EXCERPT = 256  # bytes
_PAUSE = re.compile(r"\n|[.!?] |[。।]")  # the end of a line or of a sentence


@cache
def rows(part: Path, kind: str) -> list[str | Chat]:
    """The texts and chats of one kind, in one part of the corpus."""
    of_kind = []
    for file in sorted(part.glob("*.jsonl")):
        for line in file.read_bytes().splitlines():
            record = json.loads(line)
            if record["kind"] == kind:
                of_kind.append(record.get("text") or Chat(record["messages"], record.get("tools")))
    return of_kind


@cache
def digest(part: Path) -> str:
    return digest_of([file_digest(file) for file in sorted(part.glob("*.jsonl"))])


def calibration_samples(sampler: Sampler) -> list[Sample]:
    """Draws samples of all kinds.

    The kinds take turns by their shares, so that any stretch of the samples is a mix. If one runs
    out, the rest go on.
    """
    in_order = replace(sampler, seed=None)
    turns = []
    for kind, share in SHARES.items():
        pieces = rows(CALIBRATION, kind)
        if sampler.seed is not None:
            pieces = random.Random(sampler.seed).sample(pieces, len(pieces))
        wanted_bytes = share * sampler.count * sampler.length * BYTES_PER_TOKEN
        excerpt_bytes = max(SHORTEST_EXCERPT, wanted_bytes / len(pieces))
        # Each kind draws up to the whole count, so that it can make up for one that runs out.
        samples = in_order.from_rows(_beginnings_first(pieces, excerpt_bytes))
        for number, sample in enumerate(samples):
            due = (number + 0.5) / share  # a kind's samples lie 1 / share apart
            turns.append((due, sample))
    turns.sort(key=lambda turn: turn[0])
    return [sample for _, sample in turns[: sampler.count]]


def _beginnings_first(pieces: Sequence[str | Chat], size: float) -> Iterator[str | Chat]:
    """Yields the chats and about `size` bytes of each text, and then the rest of each text.

    A little of many languages and registers teaches more than all of a few.
    """
    rests = []
    for piece in pieces:
        if isinstance(piece, str):
            cut = _first_pause_after(piece, size)
            rests.append(piece[cut:])
            yield piece[:cut]
        else:
            yield piece
    yield from rests


def _first_pause_after(text: str, size: float) -> int:
    """The end of the first line or sentence that reaches `size` bytes, or else of the text."""
    for pause in _PAUSE.finditer(text):
        if len(text[: pause.end()].encode()) >= size:
            return pause.end()
    return len(text)


def usual_scored_samples(length: int) -> int:
    """The number of samples to score of each kind. It takes two to tell a standard error."""
    return max(2, math.ceil(SCORED_TOKENS / length))


def held_out_samples(sampler: Sampler, kind: str) -> list[Sample]:
    """Draws the same samples whatever the job's seed, so that all scores of a model compare."""
    return replace(sampler, seed=0).from_rows(rows(HELD_OUT, kind))


def some_prose() -> str:
    """A page of ordinary text, for trying a model."""
    return "\n\n".join(map(str, rows(HELD_OUT, "prose")[:2]))
