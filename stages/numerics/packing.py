"""Codes as a little-endian bit stream: value i takes bits i*b to i*b+b-1."""

from __future__ import annotations

import math

from pipeline.lazy import torch


def per_word(bits: int) -> int:
    """The fewest values that fill whole 32-bit words."""
    return 32 // math.gcd(32, bits)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unsigned(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return codes.view(torch.uint8) + (1 << bits - 1)  # wraps round


def signed(values: torch.Tensor, bits: int) -> torch.Tensor:
    return (values - (1 << bits - 1)).view(torch.int8)


def pack_bytes(values: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [..., K] to uint8 [..., K*bits/8]."""
    run = 8 // math.gcd(8, bits)  # values that fill whole bytes
    lanes = values.unflatten(-1, (-1, run)).unbind(-1)
    packed: dict[int, torch.Tensor] = {}
    for index, lane in enumerate(lanes):
        byte, shift = divmod(index * bits, 8)
        part = lane << shift if shift else lane
        packed[byte] = packed[byte] | part if byte in packed else part
        if shift + bits > 8:
            packed[byte + 1] = lane >> 8 - shift
    return (
        packed[0].contiguous()
        if len(packed) == 1
        else torch.stack(list(packed.values()), -1).flatten(-2)
    )


def unpack_bytes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    run = 8 // math.gcd(8, bits)
    stream = packed.unflatten(-1, (-1, run * bits // 8)).unbind(-1)
    lanes = []
    for index in range(run):
        byte, shift = divmod(index * bits, 8)
        lane = stream[byte] >> shift
        if shift + bits > 8:
            lane = lane | stream[byte + 1] << 8 - shift
        lanes.append(lane & (1 << bits) - 1)
    return torch.stack(lanes, -1).flatten(-2)


def pack_words(values: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [rows, K] to int32 [rows, ceil(K*bits/32)]."""
    count = values.shape[1]
    if spare := -count % per_word(bits):
        values = torch.nn.functional.pad(values, (0, spare))
    return (
        pack_bytes(values, bits)
        .flatten()
        .view(torch.int32)
        .view(len(values), -1)[:, : words_for(count, bits)]
    )


def unpack_words(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    if spare := -words.shape[1] % words_for(per_word(bits), bits):
        words = torch.nn.functional.pad(words, (0, spare))
    stream = words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)
    return unpack_bytes(stream, bits)[:, :count]
