"""TensorRT-LLM's own weight-only rounding. Its builder can do that too, and is then given the float weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pipeline.entry import Entry, concat
from pipeline.lazy import torch
from stages.numerics.grids import Encoding, in_blocks
from stages.numerics.quantized import Quantized
from stages.numerics.rounding import peak_of, round_half_away


class WithOriginal(Quantized):
    """The float weight follows as this one is cut, padded and joined."""

    __slots__ = ("original",)

    def __init__(self, encoding: Encoding, parts: Mapping[str, Entry], original: Entry) -> None:
        super().__init__(encoding, parts)
        self.original = original

    def derived(
        self, encoding: Encoding, parts: Mapping[str, Entry], how: Callable[[Entry], Entry]
    ) -> Quantized:
        return WithOriginal(encoding, parts, how(self.original))

    def joined(
        self,
        members: Sequence[Quantized],
        encoding: Encoding,
        parts: Mapping[str, Entry],
        axis: int,
    ) -> Quantized:
        originals = [member.original for member in members if isinstance(member, WithOriginal)]
        if len(originals) < len(members):
            return Quantized(encoding, parts)
        return WithOriginal(encoding, parts, concat(originals, axis))


def rounded_like_tensorrt(weight: Entry, encoding: Encoding) -> Quantized:
    """TensorRT-LLM's weight-only arithmetic: the peak over 2^(b-1), codes from that scale before it is stored."""
    shape = encoding.scale_shape(weight.shape)
    exact = weight.map(
        lambda w: peak_of(in_blocks(w, encoding.block), 1, 3) / -encoding.grid.low,
        shape=shape,
        dtype=torch.float32,
    )
    codes = weight.map(
        lambda w, scales: round_half_away(w, encoding, scales), exact, dtype=torch.int8
    )
    return WithOriginal(
        encoding, {"codes": codes, "scales": exact.to(weight.dtype).to(torch.float32)}, weight
    )
