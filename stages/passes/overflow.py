"""Notices activations that the model's own dtype cannot hold, as passes compute in float32."""

from pipeline.lazy import torch
from stages.models.model import Model


def overflow(peak: float, model: Model) -> list[str]:
    """A list with one warning if `peak` overflows the model's dtype, and else an empty one."""
    if peak <= torch.finfo(model.dtype).max:
        return []
    return [
        f"Activations reach {peak:.3g}, which overflows the model's dtype when served. "
        "Use dtype=bfloat16."
    ]
