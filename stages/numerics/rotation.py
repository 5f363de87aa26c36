"""An orthogonal map of any size that spreads each channel over all, in n log n steps."""

from __future__ import annotations

import random
from functools import cache

from pipeline.lazy import torch


def rotate_vectors(values: torch.Tensor) -> torch.Tensor:
    """Along the last axis: fixed random signs, then the Hartley transform. As float32."""
    spectrum = torch.fft.fft(
        values.float() * _signs(values.shape[-1]).to(values.device), norm="ortho"
    )
    return torch.sub(spectrum.real, spectrum.imag)


@cache
def _signs(length: int) -> torch.Tensor:
    """Python promises this sequence for all its versions, so verify can follow any release's rotation."""
    generator = random.Random(0)
    return torch.tensor([1.0 if generator.random() < 0.5 else -1.0 for _ in range(length)])
