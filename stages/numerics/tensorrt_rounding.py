"""TensorRT-LLM's own weight-only rounding.

With `export.gpu_arch=any`, a checkpoint may hold the float weight in place of the codes.
TensorRT-LLM's engine builder then rounds it in this way, and lays it out for its own GPU. That is
why the result keeps its float weight.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pipeline.entry import Entry, concat
from pipeline.lazy import torch
from stages.numerics.grids import Encoding, in_blocks
from stages.numerics.quantized import Quantized
from stages.numerics.rounding import peak_of, round_half_away


class WithOriginal(Quantized):
    """A quantized weight that keeps its float weight, which is cut, padded and joined with it."""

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
    """Rounds a weight with TensorRT-LLM's weight-only arithmetic.

    A scale is the peak over 2^(bits-1). The codes come from that scale before it is stored.
    """

    def scales_of(values: torch.Tensor) -> torch.Tensor:
        peaks = peak_of(in_blocks(values, encoding.block), 1, 3)
        return peaks / -encoding.grid.low

    def codes_of(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return round_half_away(values, encoding, scales)

    scale_shape = encoding.scale_shape(weight.shape)
    exact_scales = weight.map(scales_of, shape=scale_shape, dtype=torch.float32)
    codes = weight.map(codes_of, exact_scales, dtype=torch.int8)
    stored_scales = exact_scales.to(weight.dtype).to(torch.float32)
    return WithOriginal(encoding, {"codes": codes, "scales": stored_scales}, weight)
