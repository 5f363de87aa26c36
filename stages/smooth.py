"""The smooth stage: SmoothQuant."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline import Context, Stage, Store, UserError
from stages.transforms.smoothing import smooth


@dataclass(frozen=True)
class Smooth(Stage):
    """Moves the range of outlying activations out of each norm and into the layers that read it.

    The factors are powers of two, so the float model computes what it did, even in bfloat16.
    """

    alpha: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.alpha <= 1:
            raise UserError(f"Smoothing needs an alpha from 0 to 1, not {self.alpha}.")

    def run(self, store: Store, ctx: Context) -> None:
        smooth(store, ctx, self.alpha)
