"""Plain products in place of the kernels that vLLM's CPU build lacks. Its config parsers and loaders stay its own.

So a cell that needs these shows that names, shapes and scales are read rightly. It says nothing of a GPU kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt4
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as packed_experts,
)
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

Tensor = torch.Tensor
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs lies
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned values that lie along the last axis."""
    stream = (words[..., None] >> torch.arange(32) & 1).flatten(-2)
    return stream.unflatten(-1, (-1, bits)).float() @ torch.arange(bits).float().exp2()


def _spread(scales: Tensor, like: Tensor) -> Tensor:
    for axis in (-2, -1):
        scales = scales.repeat_interleave(-(-like.shape[axis] // scales.shape[axis]), axis)
    return scales.float()


def _symmetric(words: Tensor, scales: Tensor, bits: int) -> Tensor:
    levels = _fields(words, bits) - 2 ** (bits - 1)
    return levels * _spread(scales, levels)


def _rounded(inputs: Tensor, dtype: torch.dtype, group: int = 0) -> Tensor:
    """Dynamic activations, by token or in groups."""
    blocks = inputs.float().unflatten(-1, (-1, group or inputs.shape[-1]))
    steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20) / (127 if dtype == torch.int8 else 448)
    levels = (blocks / steps).round() if dtype == torch.int8 else (blocks / steps).clamp(-448, 448).to(dtype).float()
    return (levels * steps).flatten(-2)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return functional.linear(inputs.float(), weight, None if bias is None else bias.float()).to(dtype)


class PackedIntegers(kernels.MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str]:
        return not config.zero_points, "the stand-in has no zero points"

    def process_weights_after_loading(self, layer: Any) -> None:
        words, scales = getattr(layer, self.w_q_name), getattr(layer, self.w_s_name)
        outputs_first = [each.data.T if each.output_dim else each.data for each in (words, scales)]
        layer.plain = _symmetric(*outputs_first, self.config.weight_type.size_bits)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _product(x, layer.plain, bias, x.dtype)


def _replace_linear(kernel: Any, weight: Callable[[Any], Tensor], inputs: Callable[[Tensor], Tensor]) -> None:
    kernel.is_supported = kernel.can_implement = classmethod(lambda *_: (True, None))
    kernel.process_weights_after_loading = lambda *_: None
    kernel.apply_weights = lambda _, layer, x, bias=None, **__: _product(inputs(x), weight(layer), bias, x.dtype)


def _replace_experts(
    method: Any, weight: Callable[[Any, Any, str], Tensor], inputs: Callable[[Tensor], Tensor]
) -> None:
    def apply(self: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        total = torch.zeros(x.shape)
        matrices = zip(weight(self, layer, "w13"), weight(self, layer, "w2"), strict=True)
        for expert, (inward, down) in enumerate(matrices):
            gate, up = (inputs(x) @ inward.T).chunk(2, -1)
            share = topk_weights.where(topk_ids == expert, 0).sum(-1, keepdim=True)
            total += share * (inputs(functional.silu(gate) * up) @ down.T)
        return total.to(x.dtype)

    method.apply, method.is_monolithic = apply, False
    method.process_weights_after_loading = method.get_fused_moe_quant_config = lambda *_: None


def _scaled(weight: Tensor, scales: Tensor) -> Tensor:
    return weight.float() * _spread(scales, weight)


def _blocks(layer: Any) -> Tensor:
    inverse = getattr(layer, "weight_scale_inv", None)
    return _scaled(layer.weight, layer.weight_scale if inverse is None else inverse)


def _mxfp4(layer: Any) -> Tensor:
    nibbles = torch.stack([layer.weight % 16, layer.weight // 16], -1).flatten(-2)
    return _scaled(_FP4[nibbles.long()], (layer.weight_scale.float() - 127).exp2())


def _awq_experts(_: Any, layer: Any, name: str) -> Tensor:
    codes, zeros = (
        _fields(getattr(layer, f"{name}_{part}"), 4).unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2).mT
        for part in ("qweight", "qzeros")
    )
    return _scaled(codes - _spread(zeros, codes), getattr(layer, f"{name}_scales").mT)


def _static_fp8(inputs: Tensor, scale: Tensor | None = None, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    scale = inputs.float().abs().max().reshape(1) / 448 if scale is None else scale
    return (inputs.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def install() -> None:
    cpu, fp8 = PlatformEnum.CPU, torch.float8_e4m3fn
    kernels._POSSIBLE_KERNELS[cpu].append(PackedIntegers)
    kernels._POSSIBLE_NVFP4_KERNELS[cpu] = [kernels.EmulationNvFp4LinearKernel]
    kernels._POSSIBLE_MXFP4_KERNELS[cpu] = [kernels.EmulationMxfp4LinearKernel]
    kernels._POSSIBLE_FP8_BLOCK_KERNELS[cpu] = [kernels.CPUFp8BlockScaledMMKernel]
    fused_act_quant._FUSED_ACT_QUANT.clear()
    _custom_ops.scaled_fp8_quant = _static_fp8
    _replace_linear(kernels.EmulationMxfp4LinearKernel, _mxfp4, Tensor.float)
    _replace_linear(kernels.CPUFp8BlockScaledMMKernel, _blocks, lambda x: _rounded(x, fp8, 128))
    _replace_linear(kernels.CPUInt8ScaledMMLinearKernel, _blocks, lambda x: _rounded(x, torch.int8))
    for module in (packed_experts, auto_awq, auto_gptq):
        module.select_wna16_moe_backend = lambda *_, **__: (packed_experts.WNA16MoEBackend.CPU, CPUExpertsInt4)
    # On a CPU, vLLM refuses 8 bits before it looks for a kernel. Its rule for groups still applies.
    check = auto_gptq.verify_marlin_supported
    auto_gptq.verify_marlin_supported = lambda quant_type, group_size: check(scalar_types.uint4b8, group_size)
    fp8_experts.select_fp8_moe_backend = lambda *_, **__: (None, CPUExpertsInt4)
    _replace_experts(auto_awq.AutoAWQMoEMethod, _awq_experts, Tensor.float)
    _replace_experts(
        packed_experts.CompressedTensorsWNA16MoEMethod,
        lambda self, layer, name: _symmetric(
            getattr(layer, f"{name}_weight_packed"), getattr(layer, f"{name}_weight_scale"), self.num_bits
        ),
        Tensor.float,
    )
    _replace_experts(
        fp8_experts.CompressedTensorsW8A8Fp8MoEMethod,
        lambda _, layer, name: _scaled(getattr(layer, f"{name}_weight"), getattr(layer, f"{name}_weight_scale")),
        lambda x: _rounded(x, fp8),
    )
