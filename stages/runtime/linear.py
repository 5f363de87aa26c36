"""Reference linear layers: what an engine computes from a stored layer, in plain arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pipeline.devices import home_of
from pipeline.lazy import torch
from stages.numerics.grids import Encoding, Grid, in_blocks
from stages.numerics.products import linear
from stages.numerics.quantized import dequantize
from stages.numerics.rounding import Rounding, peak_of, storable


@dataclass(frozen=True)
class ReferenceLinear:
    """Keeps the weight as it is stored, and *widens* it for each call: dequantizes and casts it."""

    parts: Mapping[str, torch.Tensor]  # a Quantized's parts, or "weight"; and "bias"
    encoding: Encoding | None = None
    # [inputs]: the layer acts as if the weight's columns were multiplied by these. Only the trial
    # of whether a norm can be smoothed sets them.
    input_factors: torch.Tensor | None = None

    @property
    def weight(self) -> torch.Tensor:
        if self.encoding and "weight" not in self.parts:
            return dequantize(self.encoding, self.parts)
        return self.parts["weight"]

    def to(self, device: torch.device) -> ReferenceLinear:
        """Moves the parts to the device.

        On MPS, FP8 codes stay on the CPU. `dequantize` decodes them there, and moves the result to
        the scales' device.
        """
        parts = {name: part.to(home_of(part.dtype, device)) for name, part in self.parts.items()}
        return replace(self, parts=parts)

    def widened(self, dtype: torch.dtype) -> ReferenceLinear:
        """The same layer with its weight dequantized once, in `dtype`."""
        return replace(self, parts={**self.parts, "weight": self.weight.to(dtype)})

    def __call__(self, inputs: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or inputs.dtype
        if self.input_factors is not None:
            inputs = inputs * self.input_factors
        if self.encoding and self.encoding.inputs:
            inputs = round_inputs(inputs.float(), self.encoding, self.parts.get("input_scale"))
        bias = self.parts.get("bias")
        if bias is not None:
            bias = bias.to(dtype)
        return linear(inputs.to(dtype), self.weight.to(dtype), bias)


def on_grid(values: torch.Tensor, grid: Grid, scale: torch.Tensor) -> torch.Tensor:
    """Rounds values to the nearest points of a scaled grid."""
    return grid.snap_(values / scale).mul_(scale)


def round_inputs(
    inputs: torch.Tensor, encoding: Encoding, static: torch.Tensor | None
) -> torch.Tensor:
    """Rounds activations as an engine would. `static` is their calibrated scale, if any.

    They go on the weight's grid. A static scale serves the whole tensor, except in NVFP4 ("e4m3"):
    there it is the global scale, and each group of each token gets an FP8 scale under it. MXFP4
    ("e8m0") gives each such group a power of two. Any other scale is dynamic: the group's largest
    magnitude over the grid's.
    """
    grid = encoding.grid
    if static is not None and encoding.precision != "e4m3":
        return on_grid(inputs, grid, static)
    rows = inputs.flatten(0, -2)
    # [tokens, 1, groups, group size], in the weight's groups. Without any, a token is one group.
    blocks = in_blocks(rows, (1, encoding.group))
    if encoding.precision == "e8m0":
        scales = Rounding(encoding).fit(rows)[0]
    elif static is not None:
        scales = storable(peak_of(blocks, 1, 3) / (grid.high * static), "e4m3") * static
    else:
        scales = storable(peak_of(blocks, 1, 3) / grid.high, "float32")
    rounded = on_grid(blocks, grid, scales[:, None, :, None])
    without_padding = rounded.flatten(1)[:, : rows.shape[1]]
    return without_padding.reshape(inputs.shape)
