"""Schemes whose activations can go on the weights' grid too."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.store import Store
from stages.models.model import model_of
from stages.numerics.efforts import Effort
from stages.numerics.grids import FP4, FP8, INT8, MXFP4, Encoding
from stages.schemes.scheme import Solvable
from stages.schemes.selection import Sets

# The rows and the columns that share a scale. 0 is all of them.
_BLOCKS = {"channel": (1, 0), "tensor": (0, 0), "block": (128, 128)}


@dataclass(frozen=True)
class Fp8(Solvable):
    """8-bit floats, for the weights and the activations."""

    weights: Literal["channel", "tensor", "block"] = "channel"
    activations: Literal["dynamic", "static"] = "dynamic"

    usual_encoding = Encoding(FP8, inputs="dynamic")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights == "block" and self.activations == "static":
            raise UserError(
                "FP8 blocks are served with dynamic activations only. "
                "Use quant.activations=dynamic."
            )

    def encodings(self, store: Store, ctx: Context) -> Sets:
        encoding = Encoding(FP8, _BLOCKS[self.weights], inputs=self.activations)
        return dict.fromkeys(model_of(store).table.fused_sets, encoding)


@dataclass(frozen=True)
class W8A8(Solvable):
    """8-bit integers, for the weights and the activations."""

    usual_encoding = Encoding(INT8, inputs="dynamic")

    def encodings(self, store: Store, ctx: Context) -> Sets:
        return dict.fromkeys(model_of(store).table.fused_sets, self.usual_encoding)


@dataclass(frozen=True)
class Nvfp4(Solvable):
    """4-bit floats, with an FP8 scale for each 16 weights."""

    activations: bool = True
    effort: Effort = "full"

    usual_encoding = Encoding(FP4, block=(1, 16), precision="e4m3", inputs="static")

    def encodings(self, store: Store, ctx: Context) -> Sets:
        encoding = replace(self.usual_encoding, inputs="static" if self.activations else None)
        return dict.fromkeys(model_of(store).table.fused_sets, encoding)


@dataclass(frozen=True)
class Mxfp4(Solvable):
    """4-bit floats, with a power of two as the scale of each 32 weights."""

    activations: bool = False
    effort: Effort = "full"

    usual_encoding = MXFP4

    def encodings(self, store: Store, ctx: Context) -> Sets:
        encoding = replace(MXFP4, inputs="dynamic" if self.activations else None)
        return dict.fromkeys(model_of(store).table.fused_sets, encoding)
