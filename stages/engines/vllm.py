"""vLLM, on CUDA. Sources are under vllm/model_executor/, and Q/ is layers/quantization/."""

from __future__ import annotations

from stages.engines.engine import Engine, Limit, above_one, any_layer, flags
from stages.engines.written import Written
from stages.models.model import encodings_of, is_tied
from stages.numerics.grids import FP4, FP8, INT8

MARLIN_GROUPS = (0, 32, 64, 128)
_FLOAT_HEADS = ("bloom", "dory", "falcon_h1", "gpt_oss", "mamba2", "opt", "qwen3_next", "zamba2", "zaya")


def _command(written: Written) -> str:
    layout = written.layout
    return "vllm serve DIR" + flags(
        tensor_parallel_size=layout.tp,
        pipeline_parallel_size=above_one(layout.pp),
        enable_expert_parallel=layout.moe_ep > 1,
        kv_cache_dtype=written.has_kv_scales and "fp8",
    )


_LIMITS = (
    Limit(
        "refuses",
        "zero points in a packed embedding",
        "Give the embedding a rule with symmetric: true.",
        "Q/compressed_tensors/",
        lambda written: any(
            row.kind == "embedding" and not each.grid.symmetric for row, each in encodings_of(written.store).items()
        ),
    ),
    Limit(
        "refuses",
        "a packed embedding that is tied to the head",
        "Untie it with quant.head=true, or use quant.embedding=null.",
        "vLLM's pull request 45535",
        lambda written: written.has_packed_embedding and is_tied(written.store),
    ),
    Limit(
        "refuses",
        "a quantized head in this family",
        "Use quant.head=false.",
        "models/",
        lambda written: written.model_type in _FLOAT_HEADS and any(call.kind == "head" for call in written.calls),
    ),
    Limit(
        "refuses",
        "DBRX, since its release 0.35",
        "Serve it with vLLM 0.34, or use export=trtllm.",
        "models/registry.py",
        lambda written: written.model_type == "dbrx",
    ),
    Limit(
        "misreads",
        "gpt-oss with quantized experts, whose tensors it skips",
        "Use 'quant.exclude=[*experts*]'.",
        "models/gpt_oss.py",
        lambda written: written.model_type == "gpt_oss" and any(call.kind == "expert" for call in written.calls),
    ),
    Limit(
        "refuses",
        "GPTQ files of 2 or 3 bits",
        "Use quant.bits=4.",
        "Q/auto_gptq.py",
        any_layer(lambda call: call.encoding.grid.bits < 4),
        "gptq",
    ),
    Limit(
        "refuses",
        "zero points in GPTQ files",
        "Use quant.symmetric=true.",
        "Q/auto_gptq.py",
        any_layer(lambda call: not call.encoding.grid.symmetric),
        "gptq",
    ),
    Limit(
        "refuses",
        "desc_act",
        "Use quant.desc_act=false: columns are still solved in that order.",
        "Q/auto_gptq.py",
        any_layer(lambda call: call.shuffled),
        "gptq",
    ),
    Limit(
        "refuses",
        "GPTQ groups other than 32, 64 and 128",
        "Use quant.group_size=128, 64 or 32.",
        "Q/utils/marlin_utils.py",
        any_layer(lambda call: call.encoding.group not in MARLIN_GROUPS),
        "gptq",
    ),
    Limit(
        "refuses",
        "ModelOpt's W8A16",
        "Use export=compressed_tensors.",
        "Q/modelopt.py",
        any_layer(lambda call: call.encoding.grid == INT8),
        "modelopt",
    ),
    Limit(
        "misreads",
        "ModelOpt's per-tensor FP8 without input scales",
        "Use quant=fp8_static.",
        "Q/modelopt.py",
        any_layer(lambda call: call.encoding.block == (0, 0) and call.encoding.inputs == "dynamic"),
        "modelopt",
    ),
    Limit(
        "refuses",
        "input scales under the name act_scale, which only 0.4 read",
        "Use export.act_scale=false.",
        "Q/fp8.py",
        lambda written: any(name.endswith("act_scale") for name in written.tensors),
        "fp8",
    ),
    Limit(
        "note",
        "has no Marlin kernel for these integers, and whether its fallback takes them is unconfirmed",
        "Marlin runs 4 bits and symmetric 8 bits, in groups of 32, 64 or 128.",
        "kernels/linear/mixed_precision/",
        any_layer(
            lambda call: (
                call.is_weight_only_int
                and (
                    call.encoding.group not in MARLIN_GROUPS
                    or not (call.encoding.grid.bits == 4 or call.encoding.grid == INT8)
                )
            )
        ),
        "compressed_tensors awq",
    ),
    Limit(
        "note",
        "computes garbage from negative scales on its opt-in Marlin path with INT8 activations",
        "Keep that off.",
        "vLLM's issue 48905",
        any_layer(lambda call: call.encoding.negative and call.encoding.grid.bits >= 4),
    ),
    Limit(
        "note",
        "rounds FP8 blocks again where it uses DeepGEMM, on Hopper and later",
        "VLLM_USE_DEEP_GEMM_E8M0=0 keeps them as they are.",
        "Q/utils/fp8_utils.py",
        any_layer(lambda call: call.encoding.grid == FP8 and call.encoding.block[0] > 1),
    ),
    Limit(
        "note",
        "picks a kernel for W8A8 that Blackwell GPUs lack",
        "For those, use recipe=fp8.",
        "kernels/linear/scaled_mm/cutlass.py",
        any_layer(lambda call: call.is_w8a8),
    ),
    Limit(
        "note",
        "rounds MXFP4's activations to 4 bits on Blackwell, which this run's score leaves out",
        "For those GPUs, use quant.activations=true.",
        "kernels/linear/mxfp4/flashinfer.py",
        any_layer(
            lambda call: call.encoding.grid == FP4 and call.encoding.precision == "e8m0" and not call.encoding.inputs
        ),
    ),
)

VLLM = Engine("vllm", "vLLM", "0.35", ("compressed_tensors", "gptq", "awq", "fp8", "modelopt", "hf"), _LIMITS, _command)
