"""An orthogonal map of any size that spreads each channel over all, in n log n steps."""

from __future__ import annotations

import random
from functools import cache

from pipeline.lazy import torch


def rotate_vectors(values: torch.Tensor) -> torch.Tensor:
    """Rotates along the last axis, in float32: fixed random signs, then the Hartley transform."""
    signs = _signs(values.shape[-1]).to(values.device)
    spectrum = torch.fft.fft(values.float() * signs, norm="ortho")
    return torch.sub(spectrum.real, spectrum.imag)


@cache
def _signs(length: int) -> torch.Tensor:
    """Returns random signs, the same ones each time.

    Python promises this sequence for all its versions, so verify can follow any release's rotation.
    """
    generator = random.Random(0)
    return torch.tensor([1.0 if generator.random() < 0.5 else -1.0 for _ in range(length)])
