"""TensorRT-LLM's values of quant_algo.

Each says which encoding it holds, and which tensors store one layer or expert. In shapes, N is a
layer's outputs and K is its inputs.

A *stream* here is a layer's codes in the order that a GPU's kernel reads them (see layouts.py).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.entry import Entry, full
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.tensorfile import dtype_name
from stages.formats.scales import scales_as
from stages.formats.trtllm.layouts import ANY, ARCHITECTURES, interleaves, lay_out, read_out
from stages.models.sharding import KERNEL_TILE
from stages.numerics.grids import FP8, INT8, Encoding, Grid
from stages.numerics.packing import pack_bytes, unpack_bytes
from stages.numerics.quantized import Quantized
from stages.numerics.tensorrt_rounding import WithOriginal, rounded_like_tensorrt
from stages.sources.weights import FLOATS

INPUT_SCALE = "activation_scaling_factor"  # the one tensor that a layer's experts share
# Takes one of a layer's tensors from its file: (suffix, shape, dtypes=FLOATS, finite_as=None).
Take = Callable[..., Entry]


@dataclass(frozen=True)
class Kernel:
    """What the stored form of a layer depends on, besides its algorithm."""

    dtype: torch.dtype
    gpu_arch: str | None
    plugin: bool = True  # the engine is built with the plugin for weight-only layers
    experts: bool = False  # the layer is a stack of experts
    name: str = ""  # of the layer

    def stream(self, codes: Entry, bits: int) -> Entry:
        """Lays out signed codes [N, K] as the GPU's kernel reads them, in int8 [K, N*bits/8]."""
        if self.gpu_arch is None:
            raise UserError(
                "export.gpu_arch is required: integer weights are laid out for one kind of GPU, "
                f"and the wrong layout computes garbage. Choose from {', '.join(ARCHITECTURES)}, "
                f"or {ANY} for a form that suits every GPU."
            )
        interleaved = interleaves(self.gpu_arch, self.experts)
        rows, columns = codes.shape
        shape = (columns, rows * bits // 8)
        return codes.map(lambda value: lay_out(value, bits, interleaved), shape=shape)

    def codes(self, stream: Entry, bits: int) -> Entry:
        """Reverses `stream`. The GPU has to be known only when the codes are read."""

        def read(value: torch.Tensor) -> torch.Tensor:
            if self.gpu_arch in (None, ANY):
                raise UserError(
                    "The rank files do not say which GPU they are laid out for. "
                    "Name it: model.gpu_arch=sm80."
                )
            return read_out(value, bits, interleaves(str(self.gpu_arch), self.experts))

        return stream.map(read, shape=(stream.shape[1] * 8 // bits, stream.shape[0]))


@dataclass(frozen=True)
class Algorithm:
    """A quant_algo. Subclasses pack and unpack the ones that we know.

    This class itself stands for float weights if it has no name, and otherwise for an algorithm
    whose files can only be passed on.
    """

    name: str | None = None

    @property
    def multiple(self) -> int:
        """The number that both dimensions of each rank's share must be multiples of."""
        return 1

    @property
    def adds_bias_on_every_rank(self) -> bool:
        """Whether each rank adds its bias before the ranks' outputs are summed."""
        return False

    def settings(self) -> dict[str, Any]:
        """Returns its further keys for the config's `quantization`."""
        return {}

    def pack(self, weight: Quantized, kernel: Kernel) -> dict[str, Entry]:
        """Returns the tensors that store the weight, by the suffix of their names."""
        raise NotImplementedError

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored_dtype: torch.dtype
    ) -> Entry:
        """Reverses `pack`, for a weight [N, K] whose tensor in the file has `stored_dtype`."""

        def unreadable() -> torch.Tensor:
            raise UserError(
                f"Rank files quantized as {self.name} can be passed on unchanged, but not read."
            )

        return Entry(shape, kernel.dtype, unreadable)


@dataclass(frozen=True)
class PerChannel(Algorithm):
    """Integer weights with a scale for each output, and float activations."""

    bits: int = 8

    @property
    def multiple(self) -> int:
        return KERNEL_TILE

    def pack(self, weight: Quantized, kernel: Kernel) -> dict[str, Entry]:
        codes = weight.parts["codes"]
        # Without the plugin the codes are plain int8 [K, N], one to a byte. They have 8 bits,
        # as `TrtLlm._algorithm` refuses to write any other width without it.
        if not kernel.plugin and not kernel.experts:
            stored = codes.transpose()
        elif kernel.gpu_arch != ANY:
            stored = kernel.stream(codes, self.bits)
        elif isinstance(weight, WithOriginal):
            # The builder rounds the float weight, and lays it out for its own GPU.
            return {"weight": weight.original}
        else:
            raise UserError(
                f"With export.gpu_arch={ANY} these codes would be rounded again. "
                "Name the GPU, or use groups."
            )
        scales = scales_as(weight, kernel.dtype, kernel.name)
        return {"weight": stored, "per_channel_scale": scales.reshape(weight.shape[0])}

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored_dtype: torch.dtype
    ) -> Entry:
        precision: Any = dtype_name(kernel.dtype)
        encoding = Encoding(Grid("int", self.bits), (1, 0), precision)
        if stored_dtype != torch.int8:  # a float weight, left for the builder to round
            return rounded_like_tensorrt(take("weight", shape), encoding)
        rows, columns = shape
        stream = take("weight", (columns, rows * self.bits // 8), ("int8",))
        if kernel.plugin or kernel.experts:
            codes = kernel.codes(stream, self.bits)
        else:
            # This is right only for 8 bits. The reader does not check the width.
            codes = stream.transpose()
        scales = _scale(take, "per_channel_scale", rows).reshape(rows, 1)
        return Quantized(encoding, {"codes": codes, "scales": scales})


@dataclass(frozen=True)
class Grouped(Algorithm):
    """Integer weights in groups, with float activations.

    Under GPTQ's names they are in a kernel's layout. Under AWQ's they are in a plain form, which
    the loader lays out. The engine computes a weight as code * scale + zero, so its tensor
    `zero` holds float offsets: -scale * zero point.
    """

    bits: int = 4
    group: int = 128

    @property
    def multiple(self) -> int:
        return max(KERNEL_TILE, self.group)

    @property
    def adds_bias_on_every_rank(self) -> bool:
        return True

    def settings(self) -> dict[str, Any]:
        return {"group_size": self.group, "has_zero_point": True, "pre_quant_scale": False}

    def pack(self, weight: Quantized, kernel: Kernel) -> dict[str, Entry]:
        rows, columns = weight.shape
        parts = weight.parts
        if kernel.dtype.itemsize != 2 or "g_idx" in parts:
            raise UserError(
                "TensorRT-LLM's group-wise layers need dtype=float16 or bfloat16, "
                "and quant.desc_act=false."
            )

        def as_offsets(scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
            # Subtracting from 0 gives +0.0 for a zero point of 0, where negating gives -0.0.
            return (0 - scales * zeros).to(kernel.dtype)

        scales = scales_as(weight, kernel.dtype, kernel.name)
        if "zeros" in parts:
            offsets = parts["scales"].map(as_offsets, parts["zeros"], dtype=kernel.dtype)
        else:
            offsets = full(scales.shape, 0, kernel.dtype)

        if self.name == "W4A16_AWQ":
            pairs = parts["codes"].map(_paired_rows, shape=(rows // 2, columns))
            return {"weight": pairs, "weights_scaling_factor": scales, "zero": offsets.transpose()}

        # The stream's bytes are stored two at a time, as floats of the model's dtype.
        stream = kernel.stream(parts["codes"], self.bits)
        words = stream.map(
            lambda value: value.view(kernel.dtype),
            shape=(columns, stream.shape[1] // 2),
            dtype=kernel.dtype,
        )
        return {
            "weight": words,
            "weights_scaling_factor": scales.transpose(),
            "zero": offsets.transpose(),
        }

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored_dtype: torch.dtype
    ) -> Entry:
        rows, columns = shape
        groups = columns // self.group
        if self.name == "W4A16_AWQ":
            pairs = take("weight", (rows // 2, columns), ("int8",))
            codes = pairs.map(_unpaired_rows, shape=shape)
            scales = _scale(take, "weights_scaling_factor", rows, groups)
        else:
            words = take("weight", (columns, rows * self.bits // 16))
            stream = words.map(
                lambda value: value.view(torch.int8),
                shape=(columns, rows * self.bits // 8),
                dtype=torch.int8,
            )
            codes = kernel.codes(stream, self.bits)
            scales = _scale(take, "weights_scaling_factor", groups, rows).transpose()
        offsets = _scale(take, "zero", groups, rows).transpose()
        zeros = offsets.map(_zero_points, scales, dtype=torch.int8)
        precision: Any = dtype_name(kernel.dtype)
        encoding = Encoding(Grid("int", self.bits, symmetric=False), (1, self.group), precision)
        return Quantized(encoding, {"codes": codes, "scales": scales, "zeros": zeros})


def _paired_rows(codes: torch.Tensor) -> torch.Tensor:
    """Packs signed 4-bit codes [N, K] into int8 [N/2, K], with the even row in the low nibble."""
    nibbles = codes.T.view(torch.uint8) & 15
    return pack_bytes(nibbles, 4).T.view(torch.int8)


def _unpaired_rows(pairs: torch.Tensor) -> torch.Tensor:
    """Reverses `_paired_rows`."""
    nibbles = unpack_bytes(pairs.T.view(torch.uint8), 4).T
    return (nibbles << 4).view(torch.int8) >> 4  # the two shifts restore the sign


def _zero_points(offsets: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Returns the codes that stand for 0. A group whose scale is 0 gets the code 0."""
    zeros = (-offsets / scales).nan_to_num(0, 0, 0).round().to(torch.int8)
    # The offsets were rounded to 16 bits, which is all that may part them from whole steps.
    whole_steps = -zeros.float() * scales.float()
    if not torch.allclose(whole_steps, offsets.float(), rtol=2**-7, atol=1e-7):
        raise UserError(
            "These rank files have offsets that are no whole number of steps, which quantkiln "
            "cannot hold. Start from the float model."
        )
    return zeros


@dataclass(frozen=True)
class StaticFp8(Algorithm):
    """FP8, with one scale for the weight and a calibrated one for its inputs."""

    def pack(self, weight: Quantized, kernel: Kernel) -> dict[str, Entry]:
        parts = weight.parts
        return {
            "weight": parts["codes"],
            "weights_scaling_factor": parts["scales"].reshape(1),
            INPUT_SCALE: parts["input_scale"],
        }

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored_dtype: torch.dtype
    ) -> Entry:
        scales = _scale(take, "weights_scaling_factor", 1).reshape(1, 1)
        input_scale = _scale(take, INPUT_SCALE, 1)
        codes = _byte_codes(take, shape, FP8)
        parts = {"codes": codes, "scales": scales, "input_scale": input_scale}
        return Quantized(Encoding(FP8, (0, 0), "float32", "static"), parts)


@dataclass(frozen=True)
class PerToken(Algorithm):
    """Weights scaled per channel, and activations per token.

    TensorRT-LLM runs them through plugins, with attention classes other than its usual one. Those
    have no q/k norm, clip_qkv or attention scale, so `TrtLlm._algorithm` refuses a model that needs
    one of them. It refuses a model with experts too.
    """

    grid: Grid = FP8

    def _scale_shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.grid == FP8 else (1, rows)

    def _has_smoother(self, kernel: Kernel) -> bool:
        """Says whether the engine wants a tensor [1, K] by which it divides the layer's inputs.

        That is SmoothQuant's `smoother`. We write ones, and can read only ones.
        """
        return self.grid == INT8 and kernel.name.endswith(("attention.dense", "mlp.proj"))

    def pack(self, weight: Quantized, kernel: Kernel) -> dict[str, Entry]:
        rows, columns = weight.shape
        tensors = {
            "weight": weight.parts["codes"],
            "per_channel_scale": weight.parts["scales"].reshape(*self._scale_shape(rows)),
        }
        if self._has_smoother(kernel):
            tensors["smoother"] = full((1, columns), 1, torch.float32)
        return tensors

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored_dtype: torch.dtype
    ) -> Entry:
        def refuse_smoothing(scales: torch.Tensor, smoother: torch.Tensor) -> torch.Tensor:
            if (smoother != 1).any():
                raise UserError(
                    f"{kernel.name} has a smoother, which no other layout holds. "
                    "Start from the float model."
                )
            return scales

        rows, columns = shape
        scales = _scale(take, "per_channel_scale", *self._scale_shape(rows)).reshape(rows, 1)
        if self._has_smoother(kernel):
            scales = scales.map(refuse_smoothing, take("smoother", (1, columns)))
        codes = _byte_codes(take, shape, self.grid)
        encoding = Encoding(self.grid, (1, 0), "float32", "dynamic")
        return Quantized(encoding, {"codes": codes, "scales": scales})


def _scale(take: Take, suffix: str, *shape: int) -> Entry:
    return take(suffix, shape, FLOATS, finite_as=torch.float32)


def _byte_codes(take: Take, shape: tuple[int, int], grid: Grid) -> Entry:
    """Takes 8-bit codes, which are stored in their own dtype or as int8."""
    stored = take("weight", shape, (dtype_name(grid.code_dtype), "int8"))
    return stored.map(lambda value: value.view(grid.code_dtype), dtype=grid.code_dtype)


SMOOTH_QUANT = PerToken("W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", INT8)
# The algorithms without groups, by grid, block that shares a scale, and way to scale activations.
# The block (1, 0) is one output channel, and (0, 0) is the whole weight.
_UNGROUPED: dict[tuple[Grid, tuple[int, int], str | None], Algorithm] = {
    (INT8, (1, 0), None): PerChannel("W8A16", bits=8),
    (Grid("int", 4), (1, 0), None): PerChannel("W4A16", bits=4),
    (FP8, (0, 0), "static"): StaticFp8("FP8"),
    (FP8, (1, 0), "dynamic"): PerToken("FP8_PER_CHANNEL_PER_TOKEN"),
    (INT8, (1, 0), "dynamic"): SMOOTH_QUANT,
}


def algorithm_for(encoding: Encoding, gpu_arch: str | None) -> Algorithm:
    """Returns the algorithm that holds an encoding, and refuses one that none holds."""
    grid = encoding.grid
    if algorithm := _UNGROUPED.get((grid, encoding.block, encoding.inputs)):
        return algorithm

    is_weight_only = grid.kind == "int" and grid.bits in (4, 8) and not encoding.inputs
    if not is_weight_only or encoding.block not in ((1, 64), (1, 128)):
        raise UserError(
            f"export=trtllm cannot hold {encoding}. It takes 4 or 8 bits, symmetric per channel "
            "or in groups of 64 or 128; W8A8; and static or per-channel FP8. "
            "Or use export=compressed_tensors."
        )
    if gpu_arch != ANY:
        return Grouped(f"W{grid.bits}A16_GPTQ", grid.bits, encoding.group)
    if grid.bits == 8:
        raise UserError(f"No form of {encoding} suits every GPU. Name one in export.gpu_arch.")
    return Grouped("W4A16_AWQ", grid.bits, encoding.group)


def algorithm_named(settings: Mapping[str, Any]) -> Algorithm:
    """Returns the algorithm that a config's `quantization` describes."""
    name = settings.get("quant_algo")
    has_our_settings = settings.get("has_zero_point") and not settings.get("pre_quant_scale")
    if name in ("W4A16_GPTQ", "W8A16_GPTQ", "W4A16_AWQ") and has_our_settings:
        bits = 8 if name == "W8A16_GPTQ" else 4
        return Grouped(name, bits, settings.get("group_size", 128))
    for algorithm in _UNGROUPED.values():
        if algorithm.name == name:
            return algorithm
    return Algorithm(name)
