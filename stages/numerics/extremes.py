"""Per-channel statistics of activations."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.devices import widest_float
from pipeline.lazy import torch


@dataclass(frozen=True)
class Extremes:
    """The range of each channel over all the tokens seen, and the sums that give its means.

    `table` is [5, *channels]. Its first two rows are the maximum and minus the minimum, so that
    both are joined by a maximum. The other three are sums: of the values, of their magnitudes, and
    of the number of tokens.
    """

    table: torch.Tensor

    @staticmethod
    def of(values: torch.Tensor, means: bool = False) -> Extremes:
        """Measures values [tokens, *channels]. Without `means`, the means will read as zero."""
        device = values.device
        table = torch.zeros(5, *values.shape[1:], dtype=widest_float(device), device=device)
        table[0] = values.amax(0)
        table[1] = -values.amin(0)
        if means:
            table[2] = values.sum(0, dtype=torch.float32)
            table[3] = values.abs().sum(0, dtype=torch.float32)
        table[4] = len(values)
        return Extremes(table)

    def __or__(self, other: Extremes | None) -> Extremes:
        """Returns the statistics of both sets of tokens together."""
        if other is None:
            return self
        maxima = torch.maximum(self.table[:2], other.table[:2])
        sums = self.table[2:] + other.table[2:]
        return Extremes(torch.cat([maxima, sums]))

    @property
    def absmax(self) -> torch.Tensor:
        return self.table[:2].amax(0).float()

    def named(self) -> dict[str, torch.Tensor]:
        top, minus_bottom, total, total_magnitude, count = self.table
        return {
            "max": top,
            "min": -minus_bottom,
            "absmax": self.absmax,
            "mean": total / count,
            "absmean": total_magnitude / count,
        }
