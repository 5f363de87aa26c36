"""Codes as folders pack them: integers in int32 words, and FP4 in bytes."""

from __future__ import annotations

from pipeline.entry import Entry
from pipeline.lazy import torch
from stages.numerics.packing import (
    pack_bytes,
    pack_words,
    signed,
    unpack_bytes,
    unpack_words,
    unsigned,
    words_for,
)


def packed(codes: Entry, bits: int) -> Entry:
    """Signed [rows, count] to words along the last axis."""
    shape = (codes.shape[0], words_for(codes.shape[1], bits))
    return codes.map(
        lambda value: pack_words(unsigned(value, bits), bits), shape=shape, dtype=torch.int32
    )


def unpacked(words: Entry, bits: int, count: int) -> Entry:
    shape = (words.shape[0], count)
    return words.map(
        lambda value: signed(unpack_words(value, bits, count), bits), shape=shape, dtype=torch.int8
    )


def paired(codes: Entry) -> Entry:
    """FP4 codes, two to a byte with the even column in the low nibble."""
    return codes.map(
        lambda value: pack_bytes(value, 4), shape=(codes.shape[0], codes.shape[1] // 2)
    )


def unpaired(pairs: Entry) -> Entry:
    return pairs.map(
        lambda value: unpack_bytes(value, 4), shape=(pairs.shape[0], pairs.shape[1] * 2)
    )
