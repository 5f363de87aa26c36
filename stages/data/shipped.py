"""The model-written corpus that ships with the package: a part to calibrate on, and one held out to score on."""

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
CALIBRATION, HELD_OUT = (
    Path(__file__).with_name("corpus") / part for part in ("calibration", "held_out")
)
SHARES = {
    "chat": 0.35,
    "code": 0.15,
    "languages": 0.3,
    "math": 0.05,
    "prose": 0.15,
}  # of the calibration samples
SCORED_TOKENS = 2560  # of each kind, unless a number of samples is asked for
BYTES_PER_TOKEN, SHORTEST_EXCERPT = 4, 256
_PAUSE = re.compile(r"\n|[.!?] |[。।]")  # the end of a line or of a sentence


@cache
def rows(part: Path, kind: str) -> list[str | Chat]:
    lines = (
        line for file in sorted(part.glob("*.jsonl")) for line in file.read_bytes().splitlines()
    )
    records = (record for record in map(json.loads, lines) if record["kind"] == kind)
    return [
        record.get("text") or Chat(record["messages"], record.get("tools")) for record in records
    ]


@cache
def digest(part: Path) -> str:
    return digest_of([file_digest(file) for file in sorted(part.glob("*.jsonl"))])


def calibration_samples(sampler: Sampler) -> list[Sample]:
    """The kinds take turns by their shares, so that any run of samples is a mix. If one runs out, the rest go on."""
    turns, in_order = [], replace(sampler, seed=None)
    for kind, share in SHARES.items():
        pieces = rows(CALIBRATION, kind)
        if sampler.seed is not None:
            pieces = random.Random(sampler.seed).sample(pieces, len(pieces))
        wanted = share * sampler.count * sampler.length * BYTES_PER_TOKEN
        samples = in_order.from_rows(
            _beginnings_first(pieces, max(SHORTEST_EXCERPT, wanted / len(pieces)))
        )
        turns += [((number + 0.5) / share, sample) for number, sample in enumerate(samples)]
    return [sample for _, sample in sorted(turns, key=lambda turn: turn[0])[: sampler.count]]


def _beginnings_first(pieces: Sequence[str | Chat], size: float) -> Iterator[str | Chat]:
    """A little of many languages and registers teaches more than all of a few. A beginning has about `size` bytes."""
    rests = []
    for piece in pieces:
        if isinstance(piece, str):
            ends = (
                end.end()
                for end in _PAUSE.finditer(piece)
                if len(piece[: end.end()].encode()) >= size
            )
            cut = next(ends, len(piece))
            piece, rest = piece[:cut], piece[cut:]
            rests.append(rest)
        yield piece
    yield from rests


def usual_scored_samples(length: int) -> int:
    """Of each kind. It takes two to tell a standard error."""
    return max(2, math.ceil(SCORED_TOKENS / length))


def held_out_samples(sampler: Sampler, kind: str) -> list[Sample]:
    """The same whatever the job's seed, so that all scores of a model compare."""
    return replace(sampler, seed=0).from_rows(rows(HELD_OUT, kind))


def some_prose() -> str:
    """A page of ordinary text, for trying a model."""
    return "\n\n".join(map(str, rows(HELD_OUT, "prose")[:2]))
