"""Passes compute in float32, so they must notice for themselves what the model's own dtype cannot hold."""

from pipeline.lazy import torch
from stages.models.model import Model


def overflow(peak: float, model: Model) -> list[str]:
    """A warning, or none."""
    if peak <= torch.finfo(model.dtype).max:
        return []
    return [
        f"Activations reach {peak:.3g}, which overflows the model's dtype when served. Use dtype=bfloat16."
    ]
