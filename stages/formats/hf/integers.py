"""Integer codes in int32 words, as the GPTQ and compressed-tensors formats both pack them."""

from __future__ import annotations

from pipeline.entry import Entry
from pipeline.lazy import torch
from stages.numerics.packing import pack_words, signed, unpack_words, unsigned, words_for


def packed(codes: Entry, bits: int) -> Entry:
    """Signed [rows, count] to words along the last axis."""
    shape = (codes.shape[0], words_for(codes.shape[1], bits))
    return codes.map(lambda value: pack_words(unsigned(value, bits), bits), shape=shape, dtype=torch.int32)


def unpacked(words: Entry, bits: int, count: int) -> Entry:
    shape = (words.shape[0], count)
    return words.map(lambda value: signed(unpack_words(value, bits, count), bits), shape=shape, dtype=torch.int8)
