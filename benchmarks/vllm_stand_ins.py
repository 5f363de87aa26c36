"""Plain products in place of the kernels that vLLM's CPU build lacks.

Its config parsers and loaders stay its own.

So a cell that needs these shows that names, shapes and scales are read rightly. It says nothing of
a GPU kernel.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch.nn import functional
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt4
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8, modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors import (
    compressed_tensors_embedding as packed_table,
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


def _integers(words: Tensor, scales: Tensor, bits: int, zeros: Tensor | None = None) -> Tensor:
    """Zero points are packed along the outputs."""
    levels = _fields(words, bits)
    levels = levels - (
        2 ** (bits - 1) if zeros is None else _spread(_fields(zeros.mT, bits).mT, levels)
    )
    return levels * _spread(scales, levels)


def _rounded(inputs: Tensor, dtype: torch.dtype, group: int = 0) -> Tensor:
    """Dynamic activations, by token or in groups."""
    blocks = inputs.float().unflatten(-1, (-1, group or inputs.shape[-1]))
    steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20) / (
        127 if dtype == torch.int8 else 448
    )
    levels = (
        (blocks / steps).round()
        if dtype == torch.int8
        else (blocks / steps).clamp(-448, 448).to(dtype).float()
    )
    return (levels * steps).flatten(-2)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return functional.linear(inputs.float(), weight, None if bias is None else bias.float()).to(
        dtype
    )


class PackedIntegers(kernels.MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str]:
        return True, ""

    def process_weights_after_loading(self, layer: Any) -> None:
        names = (self.w_q_name, self.w_s_name, *[self.w_zp_name] * self.config.zero_points)
        words, scales, *zeros = (
            each.data.T if each.output_dim else each.data for each in map(layer.__getattr__, names)
        )
        layer.plain = _integers(words, scales, self.config.weight_type.size_bits, *zeros)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _product(x, layer.plain, bias, x.dtype)


def _replace_linear(
    kernel: Any, weight: Callable[[Any], Tensor], inputs: Callable[[Tensor], Tensor]
) -> None:
    kernel.is_supported = kernel.can_implement = classmethod(lambda *_: (True, None))
    kernel.process_weights_after_loading = lambda *_: None
    kernel.apply_weights = lambda _, layer, x, bias=None, **__: _product(
        inputs(x), weight(layer), bias, x.dtype
    )


def _replace_experts(method: Any, weight: Callable[[Any, Any, str], Tensor]) -> None:
    """Activations stay float."""

    def apply(
        self: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        total = torch.zeros(x.shape)
        matrices = zip(weight(self, layer, "w13"), weight(self, layer, "w2"), strict=True)
        for expert, (inward, down) in enumerate(matrices):
            share = topk_weights.where(topk_ids == expert, 0).sum(-1, keepdim=True)
            before, after = (share, 1) if layer.apply_router_weight_on_input else (1, share)
            inner, outer = (getattr(layer, f"{name}_bias", None) for name in ("w13", "w2"))
            if inner is None:
                gate, up = (before * x.float() @ inward.T).chunk(2, -1)
                total += after * ((functional.silu(gate) * up) @ down.T)
            else:  # gpt-oss
                gate, up = (x.float() @ inward.T + inner[expert]).unflatten(-1, (-1, 2)).unbind(-1)
                gate, up = gate.clamp(max=7), up.clamp(-7, 7)
                total += share * (
                    (gate * (1.702 * gate).sigmoid() * (up + 1)) @ down.T + outer[expert]
                )
        return total.to(x.dtype)

    method.apply, method.is_monolithic = apply, False
    method.process_weights_after_loading = method.get_fused_moe_quant_config = lambda *_: None


def _scaled(weight: Tensor, scales: Tensor) -> Tensor:
    return weight.float() * _spread(scales, weight)


def _blocks(layer: Any) -> Tensor:
    inverse = getattr(layer, "weight_scale_inv", None)
    return _scaled(layer.weight, layer.weight_scale if inverse is None else inverse)


def _fp4(pairs: Tensor, scales: Tensor) -> Tensor:
    levels = _FP4[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2).long()]
    return _scaled(
        levels, (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    )


def _integer_experts(method: Any, layer: Any, name: str) -> Tensor:
    words, scales, zeros = (
        getattr(layer, f"{name}_weight_{part}", None) for part in ("packed", "scale", "zero_point")
    )
    return _integers(words, scales, method.num_bits, zeros)


def _scaled_experts(_: Any, layer: Any, name: str) -> Tensor:
    """FP8, INT8 and FP4.

    A scale for a whole tensor is [experts], or [experts, 2] for gate and up.
    """

    def part(*suffixes: str) -> Any:
        found = (getattr(layer, f"{name}_weight{suffix}", None) for suffix in suffixes)
        each = next((each.data for each in found if each is not None), None)
        return each if each is None or each.ndim == 3 else each.view(len(each), -1, 1)

    codes, scales = part("_packed", ""), part("_scale", "_scale_inv")
    weight = _fp4(codes, scales) if codes.dtype == torch.uint8 else _scaled(codes, scales)
    if (divisor := part("_global_scale")) is not None:
        return _scaled(weight, 1 / divisor)
    return weight if part("_scale_2") is None else _scaled(weight, part("_scale_2"))


def _gptq_experts(method: Any, layer: Any, name: str) -> Tensor:
    words, scales = (getattr(layer, f"{name}_{part}").mT for part in ("qweight", "scales"))
    return _integers(words, scales, method.quant_config.weight_bits)


def _awq_experts(_: Any, layer: Any, name: str) -> Tensor:
    codes, zeros = (
        _fields(getattr(layer, f"{name}_{part}"), 4)
        .unflatten(-1, (-1, 8))[..., _AWQ_PLACES]
        .flatten(-2)
        .mT
        for part in ("qweight", "qzeros")
    )
    return _scaled(codes - _spread(zeros, codes), getattr(layer, f"{name}_scales").mT)


def _static_fp8(
    inputs: Tensor, scale: Tensor | None = None, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    scale = inputs.float().abs().max().reshape(1) / 448 if scale is None else scale
    return (inputs.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _rows(ids: Tensor, words: Tensor, scales: Tensor, _hidden: int, bits: int) -> Tensor:
    return _integers(words[ids], scales[ids], bits).to(scales.dtype)


def install() -> None:
    cpu = PlatformEnum.CPU
    kernels._POSSIBLE_KERNELS[cpu] = [PackedIntegers]
    kernels._POSSIBLE_NVFP4_KERNELS[cpu] = [kernels.EmulationNvFp4LinearKernel]
    kernels._POSSIBLE_MXFP4_KERNELS[cpu] = [kernels.EmulationMxfp4LinearKernel]
    kernels._POSSIBLE_FP8_BLOCK_KERNELS[cpu] = [kernels.CPUFp8BlockScaledMMKernel]
    packed_table._dequant_gather_triton = _rows
    fused_act_quant._FUSED_ACT_QUANT.clear()
    _custom_ops.scaled_fp8_quant = _static_fp8
    _replace_linear(
        kernels.EmulationMxfp4LinearKernel,
        lambda layer: _fp4(layer.weight, layer.weight_scale),
        Tensor.float,
    )
    _replace_linear(
        kernels.CPUFp8BlockScaledMMKernel, _blocks, lambda x: _rounded(x, torch.float8_e4m3fn, 128)
    )
    _replace_linear(kernels.CPUInt8ScaledMMLinearKernel, _blocks, lambda x: _rounded(x, torch.int8))
    # On a CPU, vLLM refuses 8 bits before it looks for a kernel. Its rule for groups still applies.
    check = auto_gptq.verify_marlin_supported
    auto_gptq.verify_marlin_supported = lambda quant_type, group_size: check(
        scalar_types.uint4b8, group_size
    )
    packed, *scaled = (
        import_module(
            f"{packed_table.__package__}.compressed_tensors_moe.compressed_tensors_moe_{scheme}"
        )
        for scheme in ("wna16", "w8a8_fp8", "w8a8_int8", "w4a4_nvfp4", "w4a4_mxfp4")
    )
    for module in (packed, auto_awq, auto_gptq):
        module.select_wna16_moe_backend = lambda *_, **__: (
            packed.WNA16MoEBackend.CPU,
            CPUExpertsInt4,
        )
    _replace_experts(auto_awq.AutoAWQMoEMethod, _awq_experts)
    _replace_experts(auto_gptq.AutoGPTQMoEMethod, _gptq_experts)
    _replace_experts(packed.CompressedTensorsWNA16MoEMethod, _integer_experts)
    for module in (*scaled, fp8, modelopt, mxfp4):
        for name, member in list(vars(module).items()):
            if name.startswith("select_") and name.endswith("_moe_backend"):
                setattr(module, name, lambda *_, **__: (None, CPUExpertsInt4))
            elif (
                hasattr(member, "get_fused_moe_quant_config")
                and member.__module__ == module.__name__
            ):
                _replace_experts(member, _scaled_experts)
