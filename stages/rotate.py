"""The rotate stage."""

from dataclasses import dataclass

from pipeline import Context, Stage, Store
from stages.transforms.rotation import Rotation, rotate


@dataclass(frozen=True)
class Rotate(Stage):
    """Folds rotations of each attention head's values, and of the residual stream, into weights.

    The float model computes what it did before.
    """

    what: Rotation = "auto"

    def run(self, store: Store, ctx: Context) -> None:
        rotate(store, ctx, self.what)
