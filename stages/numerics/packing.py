"""Codes as a little-endian bit stream: value i takes bits i*b to i*b+b-1."""

from __future__ import annotations

import math

from pipeline.lazy import torch


def per_word(bits: int) -> int:
    """Returns the fewest values that fill whole 32-bit words."""
    return 32 // math.gcd(32, bits)


def words_for(count: int, bits: int) -> int:
    """Returns how many 32-bit words hold that many values."""
    return (count * bits + 31) // 32


def unsigned(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Shifts int8 codes to uint8 values that count from zero."""
    half_range = 1 << (bits - 1)
    return codes.view(torch.uint8) + half_range  # wraps round


def signed(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Reverses `unsigned`."""
    half_range = 1 << (bits - 1)
    return (values - half_range).view(torch.int8)


def pack_bytes(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs uint8 [..., K] into uint8 [..., K*bits/8]."""
    run = 8 // math.gcd(8, bits)  # values that fill whole bytes
    lanes = values.unflatten(-1, (-1, run)).unbind(-1)  # lane i has value i of every run
    packed: dict[int, torch.Tensor] = {}  # by the byte's place within a run
    for index, lane in enumerate(lanes):
        byte, shift = divmod(index * bits, 8)
        shifted = (lane << shift) if shift else lane
        if byte in packed:
            packed[byte] = packed[byte] | shifted
        else:
            packed[byte] = shifted
        if shift + bits > 8:  # the high bits spill into the next byte
            packed[byte + 1] = lane >> (8 - shift)
    if len(packed) == 1:
        return packed[0].contiguous()
    return torch.stack(list(packed.values()), -1).flatten(-2)


def unpack_bytes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Reverses `pack_bytes`."""
    run = 8 // math.gcd(8, bits)  # values that fill whole bytes
    run_bytes = packed.unflatten(-1, (-1, run * bits // 8)).unbind(-1)
    mask = (1 << bits) - 1
    lanes = []
    for index in range(run):
        byte, shift = divmod(index * bits, 8)
        lane = run_bytes[byte] >> shift
        if shift + bits > 8:  # the high bits are in the next byte
            lane = lane | (run_bytes[byte + 1] << (8 - shift))
        lanes.append(lane & mask)
    return torch.stack(lanes, -1).flatten(-2)


def pack_words(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs uint8 [rows, K] into int32 [rows, ceil(K*bits/32)]."""
    count = values.shape[1]
    if spare := -count % per_word(bits):
        values = torch.nn.functional.pad(values, (0, spare))
    stream = pack_bytes(values, bits).flatten()
    words = stream.view(torch.int32).view(len(values), -1)
    return words[:, : words_for(count, bits)]


def unpack_words(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Reverses `pack_words`, for rows of `count` values."""
    words_per_run = words_for(per_word(bits), bits)
    if spare := -words.shape[1] % words_per_run:
        words = torch.nn.functional.pad(words, (0, spare))
    stream = words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)
    return unpack_bytes(stream, bits)[:, :count]
