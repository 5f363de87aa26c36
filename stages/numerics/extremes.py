"""Per-channel statistics of activations."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.devices import widest_float
from pipeline.lazy import torch


@dataclass(frozen=True)
class Extremes:
    """Over all the tokens seen. `table` is [5, *channels]: maximum, minus the minimum, and three sums."""

    table: torch.Tensor

    @staticmethod
    def of(values: torch.Tensor, means: bool = False) -> Extremes:
        """`values` is [tokens, *channels]. The sums of values and of magnitudes are taken only for `means`."""
        table = torch.zeros(
            5, *values.shape[1:], dtype=widest_float(values.device), device=values.device
        )
        table[0], table[1], table[4] = values.amax(0), -values.amin(0), len(values)
        if means:
            table[2], table[3] = (
                values.sum(0, dtype=torch.float32),
                values.abs().sum(0, dtype=torch.float32),
            )
        return Extremes(table)

    def __or__(self, other: Extremes | None) -> Extremes:
        if other is None:
            return self
        return Extremes(
            torch.cat(
                [torch.maximum(self.table[:2], other.table[:2]), self.table[2:] + other.table[2:]]
            )
        )

    @property
    def absmax(self) -> torch.Tensor:
        return self.table[:2].amax(0).float()

    def named(self) -> dict[str, torch.Tensor]:
        top, bottom, total, magnitude, count = self.table
        return {
            "max": top,
            "min": -bottom,
            "absmax": self.absmax,
            "mean": total / count,
            "absmean": magnitude / count,
        }
