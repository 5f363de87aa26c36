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

_BLOCKS = {"channel": (1, 0), "tensor": (0, 0), "block": (128, 128)}


@dataclass(frozen=True)
class Fp8(Solvable):
    weights: Literal["channel", "tensor", "block"] = "channel"
    activations: Literal["dynamic", "static"] = "dynamic"

    usual_encoding = Encoding(FP8, inputs="dynamic")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.weights, self.activations) == ("block", "static"):
            raise UserError(
                "FP8 blocks are served with dynamic activations only. Use quant.activations=dynamic."
            )

    def encodings(self, store: Store, ctx: Context) -> Sets:
        return dict.fromkeys(
            model_of(store).table.fused_sets,
            Encoding(FP8, _BLOCKS[self.weights], inputs=self.activations),
        )


@dataclass(frozen=True)
class W8A8(Solvable):
    usual_encoding = Encoding(INT8, inputs="dynamic")

    def encodings(self, store: Store, ctx: Context) -> Sets:
        return dict.fromkeys(model_of(store).table.fused_sets, self.usual_encoding)


@dataclass(frozen=True)
class Nvfp4(Solvable):
    activations: bool = True
    effort: Effort = "full"

    usual_encoding = Encoding(FP4, (1, 16), "e4m3", "static")

    def encodings(self, store: Store, ctx: Context) -> Sets:
        return dict.fromkeys(
            model_of(store).table.fused_sets,
            replace(self.usual_encoding, inputs="static" if self.activations else None),
        )


@dataclass(frozen=True)
class Mxfp4(Solvable):
    activations: bool = False
    effort: Effort = "full"

    usual_encoding = MXFP4

    def encodings(self, store: Store, ctx: Context) -> Sets:
        encoding = replace(MXFP4, inputs="dynamic" if self.activations else None)
        return dict.fromkeys(model_of(store).table.fused_sets, encoding)
