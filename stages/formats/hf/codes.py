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
    """Packs signed codes [rows, count] into int32 words along the last axis.

    Each is stored unsigned, as code + 2 ** (bits - 1).
    """
    shape = (codes.shape[0], words_for(codes.shape[1], bits))
    return codes.map(
        lambda value: pack_words(unsigned(value, bits), bits), shape=shape, dtype=torch.int32
    )


def unpacked(words: Entry, bits: int, count: int) -> Entry:
    """Reverses `packed`, for rows of `count` codes."""
    shape = (words.shape[0], count)
    return words.map(
        lambda value: signed(unpack_words(value, bits, count), bits), shape=shape, dtype=torch.int8
    )


def paired(codes: Entry) -> Entry:
    """Packs FP4 codes two to a byte, with the even column in the low nibble."""
    shape = (codes.shape[0], codes.shape[1] // 2)
    return codes.map(lambda value: pack_bytes(value, 4), shape=shape)


def unpaired(pairs: Entry) -> Entry:
    """Reverses `paired`."""
    shape = (pairs.shape[0], pairs.shape[1] * 2)
    return pairs.map(lambda value: unpack_bytes(value, 4), shape=shape)
