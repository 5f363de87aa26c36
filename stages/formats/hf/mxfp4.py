"""quant_method "mxfp4", in which gpt-oss is published. It is only read."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.entry import Entry
from stages.formats.format import Source
from stages.formats.hf.codes import unpaired
from stages.formats.hf.folder import HuggingFace
from stages.formats.hf.stored_linear import StoredLinear
from stages.formats.scales import powers_of_two
from stages.models.table import WeightInfo
from stages.numerics.grids import FP4, Encoding
from stages.numerics.quantized import Quantized

GROUP = 32
MXFP4 = Encoding(FP4, (1, GROUP), "e8m0")


@dataclass(frozen=True)
class Mxfp4Folder(HuggingFace):
    name = method = "mxfp4"

    @classmethod
    def published(cls, source: Source, info: WeightInfo) -> Encoding | None:
        return MXFP4 if info.kind == "expert" else None

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not linear.has("weight_blocks"):
            return None
        (rows, columns), stored = linear.shape, linear.stored

        def take(suffix: str, *inner: int) -> Entry:
            """Outputs come first here, though the float tensor is transposed."""
            shape = (len(stored.groups), rows, columns // GROUP, *inner)
            return linear.tensors.take(f"{stored.tensor}_{suffix}", shape, ("uint8",)).narrow(0, linear.expert, 1)

        codes = unpaired(take("blocks", GROUP // 2).reshape(rows, columns // 2))
        exponents = take("scales").reshape(rows, columns // GROUP)
        return Quantized(MXFP4, {"codes": codes, "scales": powers_of_two(exponents)})
