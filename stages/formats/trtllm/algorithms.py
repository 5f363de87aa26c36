"""TensorRT-LLM's quant_algo values: which encoding each holds, and its tensors for one layer or expert."""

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

SHARED = "activation_scaling_factor"  # one for all experts
Take = Callable[..., Entry]  # (suffix, shape, dtypes=FLOATS)


@dataclass(frozen=True)
class Kernel:
    """What the stored form of a layer depends on, besides its algorithm."""

    dtype: torch.dtype
    gpu_arch: str | None
    plugin: bool = True
    experts: bool = False
    name: str = ""

    def stream(self, codes: Entry, bits: int) -> Entry:
        if self.gpu_arch is None:
            raise UserError(
                "export.gpu_arch is required: integer weights are laid out for one kind of GPU, and the wrong layout "
                f"computes garbage. Choose from {', '.join(ARCHITECTURES)}, or {ANY} for a form that suits every GPU."
            )
        interleaved, (rows, columns) = interleaves(self.gpu_arch, self.experts), codes.shape
        return codes.map(
            lambda value: lay_out(value, bits, interleaved), shape=(columns, rows * bits // 8)
        )

    def codes(self, stream: Entry, bits: int) -> Entry:
        def read(value: torch.Tensor) -> torch.Tensor:
            if self.gpu_arch in (None, ANY):
                raise UserError(
                    "The rank files do not say which GPU they are laid out for. Name it: model.gpu_arch=sm80."
                )
            return read_out(value, bits, interleaves(str(self.gpu_arch), self.experts))

        return stream.map(read, shape=(stream.shape[1] * 8 // bits, stream.shape[0]))


@dataclass(frozen=True)
class Algorithm:
    """Float weights. Subclasses hold the quantized ones."""

    name: str | None = None

    @property
    def multiple(self) -> int:
        """Both dimensions of each rank's share must be multiples of this."""
        return 1

    @property
    def adds_bias_on_every_rank(self) -> bool:
        return False

    def settings(self) -> dict[str, Any]:
        return {}

    def pack(self, weight: Quantized, kernel: Kernel) -> dict[str, Entry]:
        raise NotImplementedError

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored: torch.dtype
    ) -> Entry:
        def unreadable() -> torch.Tensor:
            raise UserError(
                f"Rank files quantized as {self.name} can be passed on unchanged, but not read."
            )

        return Entry(shape, kernel.dtype, unreadable)


@dataclass(frozen=True)
class PerChannel(Algorithm):
    bits: int = 8

    @property
    def multiple(self) -> int:
        return KERNEL_TILE

    def pack(self, weight: Quantized, kernel: Kernel) -> dict[str, Entry]:
        codes = weight.parts["codes"]
        if not kernel.plugin and not kernel.experts:
            stored = codes.transpose()
        elif kernel.gpu_arch != ANY:
            stored = kernel.stream(codes, self.bits)
        elif isinstance(
            weight, WithOriginal
        ):  # the builder rounds it, and lays it out for its own GPU
            return {"weight": weight.original}
        else:
            raise UserError(
                f"With export.gpu_arch={ANY} these codes would be rounded again. Name the GPU, or use groups."
            )
        scales = scales_as(weight, kernel.dtype, kernel.name)
        return {"weight": stored, "per_channel_scale": scales.reshape(weight.shape[0])}

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored: torch.dtype
    ) -> Entry:
        encoding, (rows, columns) = (
            Encoding(Grid("int", self.bits), (1, 0), dtype_name(kernel.dtype)),
            shape,
        )  # type: ignore[arg-type]
        if stored != torch.int8:
            return rounded_like_tensorrt(take("weight", shape), encoding)
        stream = take("weight", (columns, rows * self.bits // 8), ("int8",))
        codes = (
            kernel.codes(stream, self.bits)
            if kernel.plugin or kernel.experts
            else stream.transpose()
        )
        return Quantized(
            encoding,
            {"codes": codes, "scales": _scale(take, "per_channel_scale", rows).reshape(rows, 1)},
        )


@dataclass(frozen=True)
class Grouped(Algorithm):
    """GPTQ in a kernel layout or, under AWQ's name, in the plain form that the loader lays out."""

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
        (rows, columns), parts = weight.shape, weight.parts
        if kernel.dtype.itemsize != 2 or "g_idx" in parts:
            raise UserError(
                "TensorRT-LLM's group-wise layers need dtype=float16 or bfloat16, and quant.desc_act=false."
            )
        scales = scales_as(weight, kernel.dtype, kernel.name)
        zero = full(scales.shape, 0, kernel.dtype)
        if "zeros" in parts:
            zero = parts["scales"].map(
                lambda s, z: (0 - s * z).to(kernel.dtype), parts["zeros"], dtype=kernel.dtype
            )
        if self.name == "W4A16_AWQ":
            pairs = parts["codes"].map(
                lambda codes: pack_bytes(codes.T.view(torch.uint8) & 15, 4).T.view(torch.int8),
                shape=(rows // 2, columns),
            )
            return {"weight": pairs, "weights_scaling_factor": scales, "zero": zero.transpose()}
        stream = kernel.stream(parts["codes"], self.bits)
        words = stream.map(
            lambda value: value.view(kernel.dtype),
            shape=(columns, stream.shape[1] // 2),
            dtype=kernel.dtype,
        )
        return {
            "weight": words,
            "weights_scaling_factor": scales.transpose(),
            "zero": zero.transpose(),
        }

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored: torch.dtype
    ) -> Entry:
        (rows, columns), groups = shape, shape[1] // self.group
        if self.name == "W4A16_AWQ":
            pairs = take("weight", (rows // 2, columns), ("int8",))
            codes = pairs.map(
                lambda v: (unpack_bytes(v.T.view(torch.uint8), 4).T << 4).view(torch.int8) >> 4,
                shape=shape,
            )
            scales = _scale(take, "weights_scaling_factor", rows, groups)
        else:
            words = take("weight", (columns, rows * self.bits // 16))
            stream = words.map(
                lambda value: value.view(torch.int8),
                shape=(columns, rows * self.bits // 8),
                dtype=torch.int8,
            )
            codes, scales = (
                kernel.codes(stream, self.bits),
                _scale(take, "weights_scaling_factor", groups, rows).transpose(),
            )
        zero = _scale(take, "zero", groups, rows).transpose()
        zeros = zero.map(
            lambda z, s: (-z / s).nan_to_num(0, 0, 0).round().to(torch.int8),
            scales,
            dtype=torch.int8,
        )
        encoding = Encoding(
            Grid("int", self.bits, symmetric=False), (1, self.group), dtype_name(kernel.dtype)
        )  # type: ignore[arg-type]
        return Quantized(encoding, {"codes": codes, "scales": scales, "zeros": zeros})


@dataclass(frozen=True)
class StaticFp8(Algorithm):
    def pack(self, weight: Quantized, kernel: Kernel) -> dict[str, Entry]:
        parts = weight.parts
        return {
            "weight": parts["codes"],
            "weights_scaling_factor": parts["scales"].reshape(1),
            SHARED: parts["input_scale"],
        }

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored: torch.dtype
    ) -> Entry:
        parts = {
            "scales": _scale(take, "weights_scaling_factor", 1).reshape(1, 1),
            "input_scale": _scale(take, SHARED, 1),
        }
        return Quantized(
            Encoding(FP8, (0, 0), "float32", "static"), {"codes": _bytes(take, shape, FP8), **parts}
        )


@dataclass(frozen=True)
class PerToken(Algorithm):
    """Weights per channel and activations per token, through plugins with attention classes of their own."""

    grid: Grid = FP8

    def _scale_shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.grid == FP8 else (1, rows)

    def _smooths(self, kernel: Kernel) -> bool:
        return self.grid == INT8 and kernel.name.endswith(("attention.dense", "mlp.proj"))

    def pack(self, weight: Quantized, kernel: Kernel) -> dict[str, Entry]:
        rows, columns = weight.shape
        tensors = {
            "weight": weight.parts["codes"],
            "per_channel_scale": weight.parts["scales"].reshape(*self._scale_shape(rows)),
        }
        return tensors | (
            {"smoother": full((1, columns), 1, torch.float32)} if self._smooths(kernel) else {}
        )

    def unpack(
        self, take: Take, shape: tuple[int, int], kernel: Kernel, stored: torch.dtype
    ) -> Entry:
        def unsmoothed(scales: torch.Tensor, smoother: torch.Tensor) -> torch.Tensor:
            if (smoother != 1).any():
                raise UserError(
                    f"{kernel.name} has a smoother, which no other layout holds. Start from the float model."
                )
            return scales

        scales = _scale(take, "per_channel_scale", *self._scale_shape(shape[0])).reshape(
            shape[0], 1
        )
        if self._smooths(kernel):
            scales = scales.map(unsmoothed, take("smoother", (1, shape[1])))
        return Quantized(
            Encoding(self.grid, (1, 0), "float32", "dynamic"),
            {"codes": _bytes(take, shape, self.grid), "scales": scales},
        )


def _scale(take: Take, suffix: str, *shape: int) -> Entry:
    return take(suffix, shape, FLOATS, finite_as=torch.float32)


def _bytes(take: Take, shape: tuple[int, int], grid: Grid) -> Entry:
    stored = take("weight", shape, (dtype_name(grid.code_dtype), "int8"))
    return stored.map(lambda value: value.view(grid.code_dtype), dtype=grid.code_dtype)


SMOOTH_QUANT = PerToken("W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", INT8)
_FIXED = (
    PerChannel("W8A16", 8),
    PerChannel("W4A16", 4),
    StaticFp8("FP8"),
    PerToken("FP8_PER_CHANNEL_PER_TOKEN"),
    SMOOTH_QUANT,
)


def algorithm_for(encoding: Encoding, gpu_arch: str | None) -> Algorithm:
    grid = encoding.grid
    forms = [
        (INT8, (1, 0), None),
        (Grid("int", 4), (1, 0), None),
        (FP8, (0, 0), "static"),
        (FP8, (1, 0), "dynamic"),
    ]
    for form, algorithm in zip([*forms, (INT8, (1, 0), "dynamic")], _FIXED, strict=True):
        if form == (grid, encoding.block, encoding.inputs):
            return algorithm
    if (
        grid.kind == "int"
        and grid.bits in (4, 8)
        and encoding.block in ((1, 64), (1, 128))
        and not encoding.inputs
    ):
        if gpu_arch == ANY and grid.bits == 8:
            raise UserError(f"No form of {encoding} suits every GPU. Name one in export.gpu_arch.")
        return Grouped(
            "W4A16_AWQ" if gpu_arch == ANY else f"W{grid.bits}A16_GPTQ", grid.bits, encoding.group
        )
    raise UserError(
        f"export=trtllm cannot hold {encoding}. It takes 4 or 8 bits, symmetric per channel or in groups of 64 or 128; "
        "W8A8; and static or per-channel FP8. Or use export=compressed_tensors."
    )


def algorithm_named(settings: Mapping[str, Any]) -> Algorithm:
    name = settings.get("quant_algo")
    if (
        name in ("W4A16_GPTQ", "W8A16_GPTQ", "W4A16_AWQ")
        and settings.get("has_zero_point")
        and not settings.get("pre_quant_scale")
    ):
        return Grouped(name, int(name[1]), settings.get("group_size", 128))
    return next((algorithm for algorithm in _FIXED if algorithm.name == name), Algorithm(name))
