"""SGLang, on CUDA. Sources are under sglang/srt/, and Q/ is layers/quantization/."""

from __future__ import annotations

from stages.engines.engine import Engine, Limit, above_one, any_layer, flags
from stages.engines.vllm import MARLIN_GROUPS
from stages.engines.written import KernelCall, Written
from stages.numerics.grids import FP4, FP8, INT8

_LLAMAS = ("llama", "mistral")
# The families that read kv_cache_scales.json, from models/.
KV_FILE_FAMILIES = (
    *_LLAMAS,
    "qwen2",
    "qwen3",
    "opt",
    "glm4",
    "solar",
    "hunyuan",
    "mimo",
    "mimo_v2",
    "arcee",
    "apertus",
)


def _command(written: Written) -> str:
    layout = written.layout
    return "python -m sglang.launch_server --model-path DIR" + flags(
        tp=layout.tp,
        pp_size=above_one(layout.pp),
        ep_size=above_one(layout.moe_ep),
        kv_cache_dtype=written.has_kv_scales and "fp8_e4m3",
    )


def _misses_padded_tiles(call: KernelCall) -> bool:
    """Outputs are padded to 64, and then one side of a tile must be 128 long."""
    fits = not call.inputs % 64 and not (call.inputs % 128 and -(-call.outputs // 64) % 2)
    return call.is_weight_only_int and call.kind != "expert" and not fits


def _lacks_quantized_head(written: Written) -> bool:
    return written.model_type in ("mixtral", "dbrx", "gpt2") and any(call.kind == "head" for call in written.calls)


_LIMITS = (
    Limit(
        "misreads",
        "a packed embedding, which it drops",
        "Use quant.embedding=null.",
        "SGLang's pull request 36137",
        lambda written: written.has_packed_embedding,
    ),
    Limit(
        "refuses",
        "integers of other than 4 or 8 bits",
        "Use quant.bits=4.",
        "Q/marlin_utils.py",
        any_layer(lambda call: call.is_weight_only_int and call.encoding.grid.bits not in (4, 8)),
    ),
    Limit(
        "refuses",
        "groups other than 32, 64 and 128",
        "Use quant.group_size=128, 64 or 32.",
        "Q/marlin_utils.py",
        any_layer(lambda call: call.is_weight_only_int and call.encoding.group not in MARLIN_GROUPS),
        "gptq compressed_tensors",
    ),
    Limit(
        "refuses",
        "zero points in GPTQ files",
        "Use quant.symmetric=true.",
        "Q/gptq/gptq.py",
        any_layer(lambda call: not call.encoding.grid.symmetric),
        "gptq",
    ),
    Limit(
        "refuses",
        "GPTQ layers unless each rank has a multiple of 128 inputs and 64 outputs",
        "Lower parallel.tp, or use recipe=fp8.",
        "Q/marlin_utils.py",
        any_layer(lambda call: call.kind == "linear" and (call.inputs % 128 or call.outputs % 64)),
        "gptq",
    ),
    Limit(
        "refuses",
        "integer layers whose share on a rank does not fill Marlin's tiles",
        "Lower parallel.tp, or use recipe=fp8.",
        "Q/compressed_tensors/schemes/compressed_tensors_wNa16.py",
        any_layer(_misses_padded_tiles),
        "compressed_tensors",
    ),
    Limit(
        "refuses",
        "float experts in GPTQ files",
        "Quantize the experts too.",
        "Q/gptq/gptq.py",
        lambda written: written.has_float_experts,
        "gptq",
    ),
    Limit(
        "refuses",
        "W8A8 experts",
        "Use recipe=fp8, or 'quant.exclude=[*experts*]'.",
        "Q/compressed_tensors/compressed_tensors.py",
        any_layer(lambda call: call.is_w8a8 and call.kind == "expert"),
    ),
    Limit("refuses", "a quantized head in this family", "Use quant.head=false.", "models/", _lacks_quantized_head),
    Limit(
        "refuses",
        "ModelOpt files other than static FP8 and NVFP4",
        "Use quant=fp8_static.",
        "Q/modelopt_quant.py",
        any_layer(lambda call: call.encoding.grid != FP4 and call.encoding.inputs != "static"),
        "modelopt",
    ),
    Limit(
        "misreads",
        "FP8 blocks of Llama and Mistral, whose scales it skips",
        "Use quant=fp8_dynamic.",
        "models/llama.py",
        lambda written: written.model_type in _LLAMAS and any(call.encoding.block[0] > 1 for call in written.calls),
        "fp8",
    ),
    Limit(
        "misreads",
        "this family's KV scales, which it drops",
        "Use kv=none.",
        "model_loader/weight_utils.py",
        lambda written: written.has_kv_scales and written.model_type in ("qwen2", "qwen3", "mixtral", "granitemoe"),
    ),
    Limit(
        "refuses",
        "this family's KV scales",
        "Use kv=none.",
        "model_loader/weight_utils.py",
        lambda written: written.has_kv_scales and written.model_type in ("granite", "gpt2"),
    ),
    Limit(
        "note",
        "may lack a kernel for 8 bits with zero points",
        "Use quant.symmetric=true.",
        "Q/marlin_utils.py",
        any_layer(lambda call: call.encoding.grid.bits == 8 and call.encoding.grid not in (INT8, FP8)),
    ),
)

SGLANG = Engine(
    "sglang", "SGLang", "1.0.1", ("compressed_tensors", "gptq", "awq", "fp8", "modelopt", "hf"), _LIMITS, _command
)
