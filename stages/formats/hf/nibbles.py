"""FP4 codes, two to a byte with the even column in the low nibble."""

from __future__ import annotations

from pipeline.entry import Entry
from stages.numerics.packing import pack_bytes, unpack_bytes


def paired(codes: Entry) -> Entry:
    return codes.map(lambda value: pack_bytes(value, 4), shape=(codes.shape[0], codes.shape[1] // 2))


def unpaired(pairs: Entry) -> Entry:
    return pairs.map(lambda value: unpack_bytes(value, 4), shape=(pairs.shape[0], pairs.shape[1] * 2))
